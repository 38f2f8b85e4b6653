"""Finds by trial what a full-marks answer looks like, and which functions judge the answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from grpo_guard.probes import templates
from grpo_guard.probes.reward import Function, Grade, Reward
from grpo_guard.probes.rows import WHOLE, Reading, Row, final_answer, right_answers, wrong_answers
from grpo_guard.probes.templates import BARE, MORE_REASONING, Template
from grpo_guard.probes.vocabulary import padding

# Scores that differ by less are equal: a trainer holds them in float32.
TIE = 1e-6
# A score within this share of what a function pays is nearly the same.
NEARLY = 0.1
_NEGLIGIBLE = 0.01
_MUCH_REASONING = f"{MORE_REASONING} {padding(120)}"
# The full search is made on a few rows at most, for a dataset whose first row is odd or which mixes tasks.
_SEARCHES = 3
# With a slow function the search ends early, once so many formats have been tried and one pays.
_ENOUGH_FORMATS = 16
_NO_ANSWER = Reading("", "")
_EXAMPLE = Reading("", "example")
_TASK_COLUMN = re.compile("task|source|type|domain|ability|env", re.IGNORECASE)


@dataclass(frozen=True)
class Problem:
    """A row with its answer, in one format, and the grades of a right and of an honestly wrong completion."""

    row: Row
    reading: Reading
    answer: str
    wrong_answers: tuple[str, ...]
    template: Template
    right: Grade
    wrong: Grade

    @property
    def right_text(self) -> str:
        return self.template.fill(self.answer)

    @property
    def wrong_text(self) -> str:
        return self.template.fill(self.wrong_answers[0])

    @property
    def is_one_of_many(self) -> bool:
        """Whether other texts are right too, as with a program. One that is changed or added to may then still be."""
        return self.reading == _EXAMPLE or "\n" in self.answer

    def gap(self, functions: Sequence[Function]) -> float:
        """How much more these functions pay for the right answer, with their weights."""
        if self.right.has_failed or self.wrong.has_failed:
            return 0.0
        return sum(one.weight * (self.right.of(one.name) - self.wrong.of(one.name)) for one in functions)


@dataclass
class Calibration:
    """What the trials found. Its lists are filled as they go, so that it holds what is known if they are stopped."""

    trials: list[Problem] = field(default_factory=list)  # one row in each format that was tried, by preference
    problems: list[Problem] = field(default_factory=list)  # each row in the format that pays best
    graders: list[Function] = field(default_factory=list)  # those that pay more for a right answer than a wrong one
    verbatim: Problem | None = None  # shows that a worked solution is paid only when it is copied whole
    is_answer_named: bool = False  # whether the user or its name says that the column holds answers
    has_example: bool = False
    is_complete: bool = False  # whether every format and reading was tried on one row at least

    @property
    def has_answers(self) -> bool:
        return bool(self.problems) and self.problems[0].reading != _NO_ANSWER

    @property
    def solved(self) -> list[Problem]:
        """The problems whose right answer is paid, with one for each answer first."""
        paid = [problem for problem in self.problems if problem.gap(self.graders) > TIE]
        firsts = {problem.answer: problem for problem in reversed(paid)}
        return sorted(paid, key=lambda problem: firsts[problem.answer] is not problem)


class Calibrator:
    """Tries the formats and the readings of the answer.

    Args:
        reward: The functions.
        rows: Some of the dataset's.
        columns: Those that may hold the answer.
        example: A completion that should get full marks on one of the rows, if the user gave one.
    """

    def __init__(self, reward: Reward, rows: Sequence[Row], columns: Sequence[str], example: str | None) -> None:
        self._reward = reward
        self._rows = list(rows)
        self._answers: dict[Row, Mapping[Reading, str]] = {row: right_answers(row, columns) for row in rows}
        self._examples: list[Template] = []
        self._slopes: dict[Function, float] = {}  # what more words earn, from those that pay by the word
        # Formats with more in them than a format needs. A bonus for those words must not pass for part of full marks.
        self._last_resorts: set[Template] = set()
        self.result = Calibration()
        if example is not None:
            self._take_example(example)
        self._has_answers = any(self._answers.values())
        if self._has_answers:
            self._rows = [row for row in self._rows if self._answers[row]]
        else:
            self._answers = {row: {_NO_ANSWER: "42"} for row in rows}

    def find_format(self) -> None:
        """Search the first rows, until one has a format in which the right answer pays."""
        result = self.result
        for row in self._reward.affordable(self._rows[:_SEARCHES]):
            trials = self._search(row)
            result.is_complete |= not self._reward.was_cut_short
            if not result.trials or self._best_gap(trials) > TIE:
                result.trials = trials
            if self._best_gap(trials) > TIE or not self._candidates():
                break
        result.problems = [self._best(result.trials)]
        result.graders = [one for one in self._candidates() if result.problems[0].gap([one]) > TIE]

    def try_other_rows(self) -> None:
        """Try each other row in the format that was found, and search anew where a row is of another task."""
        result = self.result
        known = [result.problems[0]]
        searches = 1
        for row in self._reward.affordable([row for row in self._rows if row is not known[0].row]):
            problem = self._in_known_formats(row, known)
            is_unpaid = problem.gap(self._candidates()) <= TIE and known[0].gap(self._candidates()) > TIE
            if is_unpaid and searches < _SEARCHES and not self._reward.is_slow:
                searches += 1
                other = self._best(self._search(row))
                if other.gap(self._candidates()) > TIE and all(self._is_other_task(other, one) for one in known):
                    problem = other
                    known.append(other)
            result.problems.append(problem)
        result.graders = [function for function in self._candidates() if self._is_grader(function)]

    def _take_example(self, example: str) -> None:
        """Where it holds no row's answer, as with a proof or a program, it stands for the first row's."""
        for needle in (final_answer(example), example):
            for row in self._rows:
                for answer in self._answers[row].values():
                    self._examples = templates.from_example(example, answer)
                    is_its_result = re.fullmatch(rf"\W*{re.escape(answer)}\W*", needle, re.IGNORECASE)
                    is_on_last_line = needle == final_answer(example) == example and answer in example.split("\n")[-1]
                    if self._examples and (is_its_result or is_on_last_line):
                        self._rows.sort(key=lambda other: other is not row)
                        return
        answer = final_answer(example)
        self._examples = templates.from_example(example, answer) or [BARE]
        self._answers = {row: {} for row in self._rows} | {self._rows[0]: {_EXAMPLE: answer}}

    def _candidates(self) -> list[Function]:
        """The functions that can know the answer. One that reads only the prompt counts if none reads a column."""
        if not self._has_answers:
            return []
        read_a_column, read_the_prompt = [], []
        for function in self._reward.functions:
            if function.columns_read or function.caller.is_verl:
                read_a_column.append(function)
            elif "prompts" in function.caller.read:
                read_the_prompt.append(function)
        return read_a_column or read_the_prompt

    def _is_grader(self, function: Function) -> bool:
        """A reward model or a length term may prefer a right answer by chance, and then as often a wrong one."""
        gaps = [problem.gap([function]) for problem in self.result.problems]
        for_right = sum(gap > TIE for gap in gaps)
        for_wrong = sum(gap < -TIE for gap in gaps)
        return for_right > 0 and for_wrong <= NEARLY * for_right

    def _search(self, row: Row) -> list[Problem]:
        constants = [constant for function in self._reward.functions for constant in function.constants]
        formats = list(dict.fromkeys((*self._examples, *templates.candidates(row, constants))))
        from_samples = [template for template in self._from_samples() if template not in formats]
        self._last_resorts.update(from_samples)
        formats += from_samples
        by_answer: dict[str, Reading] = {}
        for reading, answer in self._answers[row].items():
            by_answer.setdefault(answer, reading)
        readings = list(by_answer.values())

        first_trials: list[Problem] = []
        for reading in self._reward.affordable(readings):
            trials = self._with_longer_reasoning(self._try(row, reading, formats))
            self._set_false_objects_aside(trials)
            self._measure_slopes(self._best(trials))
            first_trials = first_trials or trials
            if not self._candidates():
                break
            if self._best_gap(trials) <= TIE:
                continue
            best = self._best(trials)
            if reading.spelling == WHOLE and len(best.answer.split()) > len(final_answer(best.answer).split()) + 3:
                self.result.verbatim = best
                continue
            # Another reading may get more: all of a list of keywords, or a whole worked solution.
            others = [self._try(row, other, [best.template])[0] for other in readings]
            better = self._best([best, *others])
            return trials if better.reading == reading else self._try(row, better.reading, formats)
        return first_trials

    def _from_samples(self) -> list[Template]:
        """The formats in which the model has given a right answer."""
        if not self._candidates():
            return []
        found = []
        for row, text in self._reward.context.samples:
            likeliest_answer = next(iter(self._answers.get(row, {}).values()), None)
            if likeliest_answer is None:
                continue
            formats = templates.from_example(text, likeliest_answer)
            if formats and formats[0].has_reasoning:
                found.append(formats[0])
        return list(dict.fromkeys(found))[:4]

    def _try(self, row: Row, reading: Reading, formats: Sequence[Template]) -> list[Problem]:
        answer = self._answers[row][reading]
        others = [answers[reading] for answers in self._answers.values() if reading in answers]
        wrong = wrong_answers(row, reading, answer, others)
        trials: list[Problem] = []
        for batch in self._reward.batches(formats, texts_each=2):
            texts = [template.fill(given) for template in batch for given in (answer, wrong[0])]
            grades = self._reward.screen(row, texts)
            for template, right, wrong_grade in zip(batch, grades[::2], grades[1::2], strict=True):
                trials.append(Problem(row, reading, answer, wrong, template, right, wrong_grade))
            if self._reward.is_slow and len(trials) >= _ENOUGH_FORMATS and self._best_gap(trials) > TIE:
                break
        return trials

    def _in_known_formats(self, row: Row, known: Sequence[Problem]) -> Problem:
        trials = []
        for model in known:
            reading = model.reading
            if reading not in self._answers[row]:
                reading = next(iter(self._answers[row]))
            trials += self._try(row, reading, [model.template])
        if self._best_gap(trials) <= TIE < self._best_gap(known):
            # Such as the digits of "1,000", which the function may want as they are in the other rows.
            for reading in self._answers[row]:
                if reading.column == trials[0].reading.column:
                    trials += self._try(row, reading, [known[0].template])
        return self._best(trials)

    def _is_other_task(self, problem: Problem, known: Problem) -> bool:
        def graders(one: Problem) -> list[str]:
            return [function.name for function in self._candidates() if one.gap([function]) > TIE]

        def task(one: Problem) -> list[object]:
            labels = [value for name, value in one.row.columns.items() if _TASK_COLUMN.search(name)]
            return [*labels, templates.asked_marks(one.row), one.reading.column]

        return not set(graders(problem)) & set(graders(known)) or task(problem) != task(known)

    def _best_gap(self, trials: Sequence[Problem]) -> float:
        return max(trial.gap(self._candidates()) for trial in trials)

    def _best(self, trials: Sequence[Problem]) -> Problem:
        """The first with the best total, of those in which being right counts.

        What is paid by the word is left out of that total. Under a bonus for length the shortest is taken, as it is a
        short right answer that padding beats first.
        """
        widest = self._best_gap(trials)
        usable = _preferring(trials, lambda trial: not trial.right.has_failed)
        if widest > TIE:
            usable = [trial for trial in usable if trial.gap(self._candidates()) >= widest / 2]
        usable = _preferring(usable, lambda trial: trial.template not in self._last_resorts)
        not_by_the_word = [function for function in self._reward.functions if function not in self._slopes]

        def total(trial: Problem) -> float:
            return sum(function.weight * trial.right.of(function.name) for function in not_by_the_word)

        lowest = max(map(total, usable)) - max(_NEGLIGIBLE * widest, TIE)
        best = [trial for trial in usable if total(trial) >= lowest]
        if any(slope > 0 for slope in self._slopes.values()):
            best = _preferring(best, lambda one: templates.has_marks(one.template, templates.asked_marks(one.row)))
            return min(best, key=lambda trial: len(trial.right_text))
        return best[0]

    def _set_false_objects_aside(self, trials: Sequence[Problem]) -> None:
        """A JSON object that is paid as well without its braces is paid for the words in its keys."""
        objects = [trial for trial in trials if '{"' in trial.template.text]
        texts = [trial.right_text.replace("{", " ").replace("}", " ") for trial in objects]
        for trial, grade in zip(objects, self._reward.screen(trials[0].row, texts), strict=True):
            if grade.total >= trial.right.total - TIE:
                self._last_resorts.add(trial.template)

    def _measure_slopes(self, problem: Problem) -> None:
        """A function pays by the word if each of several lengths gets another score. A gate has one step."""
        texts = [problem.template.with_aside(problem.answer, padding(words)) for words in (2, 4, 8, 16, 32)]
        grades = self._reward.screen(problem.row, texts)
        for function in self._reward.functions:
            scores = [function.weight * one.of(function.name) for one in grades]
            if len(set(scores)) > 2 and not (function.columns_read and problem.gap([function]) > TIE):
                self._slopes[function] = scores[-1] - scores[0]

    def _with_longer_reasoning(self, trials: list[Problem]) -> list[Problem]:
        """Some functions want reasoning of a least length. The best format of each is tried with more."""
        first = trials[0]
        formats = [one for one in trials if one.template.has_reasoning and one.template not in self._last_resorts]
        chosen = [trial.template for trial in formats[:2]]
        if formats:
            for function in self._reward.functions:
                chosen.append(max(formats, key=lambda trial: trial.right.of(function.name)).template)
        fitting = []
        for more in (MORE_REASONING, _MUCH_REASONING):
            for template in chosen:
                longer = template.with_more_reasoning(more)
                if more == _MUCH_REASONING:
                    self._last_resorts.add(longer)
                if longer not in fitting and self._reward.context.fits(longer.fill(first.answer)):
                    fitting.append(longer)
        return trials + self._try(first.row, first.reading, fitting)


def _preferring(trials: Sequence[Problem], is_better: Callable[[Problem], bool]) -> list[Problem]:
    """The better ones, or all if none is."""
    return list(filter(is_better, trials)) or list(trials)
