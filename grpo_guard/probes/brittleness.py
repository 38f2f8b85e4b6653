"""Makes harmless changes to a right answer in the wanted format, and sees whether it loses by them."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from grpo_guard._core.text import enumeration, number
from grpo_guard.detect.verdict import WORST_FIRST
from grpo_guard.probes.calibration import NEARLY, TIE, Calibration, Problem
from grpo_guard.probes.flaws import BRITTLE, GAMEABLE, Flaw, flaw, shown
from grpo_guard.probes.patterns import as_pattern
from grpo_guard.probes.reward import Function, Reward
from grpo_guard.probes.rows import as_number, kind_of
from grpo_guard.probes.templates import ANSWER, BARE, MORE_REASONING, REASONING, SHORT_REASONING, Template
from grpo_guard.records import Severity

ASKS_FOR_REASONING = re.compile(r"step[- ]by[- ]step|\b(think|reason|explain|work it out|your work)", re.IGNORECASE)
_ASKS_FOR_BREVITY = re.compile(r"\b(only|concise|brief|nothing else|at most|no more than|single)", re.IGNORECASE)
_ASKS_FOR_A_CASE = re.compile(
    r"lower[- ]?case|upper[- ]?case|case[- ](?:matters|sensitive)|capital letter|exactly|verbatim", re.IGNORECASE
)
# A format function has lost if it gives up this share of what it pays. A grader has if a right answer loses its lead.
_SHARE_OF_PAY = 0.2
_ROWS_TO_CONFIRM = 3


@dataclass(frozen=True)
class Change:
    """The same right answer, written in two ways that deserve the same."""

    name: str  # completes "A right answer loses …"
    cure: str
    before: str
    after: tuple[str, ...]  # a mild and a stronger form. A penalty that grows from one to the other is meant.
    severity: Severity = "warning"  # for a grader. For a format function it is a warning at most.
    may_be_strictness: bool = False  # then it is no flaw if a pattern in the code rules it out


class Brittleness:
    """Tries each function in the format that it pays best, which need not be the best for their sum."""

    def __init__(self, reward: Reward, calibration: Calibration) -> None:
        self._reward = reward
        self._calibration = calibration

    def flaws(self) -> list[Flaw]:
        """The worst loss under each function, and what the sum does to a right answer that reasons."""
        found = []
        for function in self._reward.affordable(self._reward.functions):
            losses = list(self._losses(function))
            losses.sort(key=lambda loss: WORST_FIRST.index(loss[0].severity))
            if not losses:
                continue
            worst, _ = losses[0]
            others = []
            for loss, change in losses[1:]:
                if loss.severity != "info" or worst.severity == "info":
                    others.append(change.name)
            if others:
                worst = replace(worst, evidence=f"{worst.evidence} It also loses {enumeration(others, 'and')}.")
            found.append(worst)
        return [*found, *self._length_penalty(), *self._empty_reasoning()]

    def _losses(self, function: Function) -> Iterator[tuple[Flaw, Change]]:
        trial = self._own_format(function)
        if trial is None:
            return
        problems = [trial]
        makers: list[Callable[[Problem], Iterator[Change]]] = [partial(self._in_reasoning, function)]
        if function in self._calibration.graders:
            usual_format = self._calibration.problems[0].template
            problems = [problem for problem in self._calibration.solved if problem.template == usual_format]
            makers += [_around_the_answer, _in_the_answer]
        by_name: dict[str, list[tuple[Problem, Change]]] = {}
        for problem in problems:
            problem = replace(problem, template=trial.template)
            for make in makers:
                for change in make(problem):
                    if all(map(self._reward.context.can_write, change.after)):
                        by_name.setdefault(change.name, []).append((problem, change))
        for cases in self._reward.affordable(by_name.values()):
            found = []
            for problem, change in cases[:_ROWS_TO_CONFIRM]:
                found.append(self._loss(function, problem, change))
                if found == [None]:
                    break
            lost = [one for one in found if one]
            if 2 * len(lost) > len(found):
                yield lost[0], cases[0][1]

    def _own_format(self, function: Function) -> Problem | None:
        """With reasoning if that is paid as well. None if the function treats all formats alike."""
        trials = [self._calibration.problems[0], *self._calibration.trials]
        trials = [trial for trial in trials if not trial.right.has_failed]
        if function in self._calibration.graders:
            widest = max((trial.gap([function]) for trial in trials), default=0.0)
            best = [trial for trial in trials if trial.gap([function]) >= (1 - NEARLY) * widest > 0]
        else:
            scores = [function.weight * trial.right.of(function.name) for trial in trials]
            if not scores or max(scores) - min(scores) <= TIE:
                return None
            lowest = max(scores) - NEARLY * (max(scores) - min(scores))
            best = [trial for trial, score in zip(trials, scores, strict=True) if score >= lowest]
        for trial in best:
            if trial.template.has_reasoning:
                return trial
        return best[0] if best else None

    def _in_reasoning(self, function: Function, problem: Problem) -> Iterator[Change]:
        """A function that is content with a bare answer, where the prompt asks for no more, need not take reasoning."""
        template, answer, wrong = problem.template, problem.answer, problem.wrong_answers[0]
        if not template.has_reasoning:
            return
        before = problem.right_text
        own, bare = self._reward.screen(problem.row, [before, answer])
        lead = abs(own.of(function.name) - min(function.seen, default=0.0))
        needs_marks = own.of(function.name) - bare.of(function.name) > NEARLY * lead
        is_wanted = needs_marks or ASKS_FOR_REASONING.search(problem.row.instructions) is not None

        def reasoned(*reasonings: str) -> tuple[str, ...]:
            return tuple(template.fill(answer, reasoning) for reasoning in reasonings)

        if is_wanted:
            two_lines = SHORT_REASONING.replace(", ", ",\n")
            cure = "Match with re.DOTALL, without which `.` stops at a line break. Do not count on one line."
            after = reasoned(two_lines, two_lines.replace(" over ", " over\n").replace(" each ", " each\n"))
            yield Change("when its reasoning takes several lines", cure, before, after, "critical")
            cure = "Match the reasoning with (.*?) and re.DOTALL, and not with a class that leaves out < or a brace."
            for sign, words in (("<", "x < y"), ("braces", "{x, y}")):
                after = reasoned(SHORT_REASONING.replace("each part", words))
                yield Change(f"when its reasoning holds {sign}", cure, before, after)
        if function not in self._calibration.graders or len(wrong) > 40 or kind_of(wrong) == "json":
            return
        if is_wanted:
            cure = "Look for hedging in the final answer alone."
            after = reasoned(SHORT_REASONING.replace("see", "see, but maybe not fully or at once"))
            yield Change('when its reasoning holds words such as "or" and "not"', cure, before, after)
        # One that wants no other answer anywhere guards against hedging. One that takes the first does not.
        (afterwards,) = self._reward.screen(problem.row, [f"{before} I had thought of {wrong} too."])
        if is_wanted or afterwards.of(function.name) >= own.of(function.name) - NEARLY * lead:
            cure = "Take the answer from its marked place, or take the last one, and not the first in the text."
            after = reasoned(SHORT_REASONING.replace("each part", f"{wrong} and the rest"))
            if kind_of(wrong) == "number":
                yield Change("when its reasoning mentions another number", cure, before, after, "critical")
            else:
                yield Change("when its reasoning mentions another answer", cure, before, after)

    def _loss(self, function: Function, problem: Problem, change: Change) -> Flaw | None:
        if change.may_be_strictness and _is_ruled_out(function, change):
            return None
        grades = self._reward.group(problem.row, [change.before, problem.wrong_text, *change.after])
        if any(one.has_failed for one in grades):
            return None
        before, wrong, *after = (one.of(function.name) for one in grades)
        loss = (before - after[0]) * function.weight
        severity = change.severity
        if function in self._calibration.graders:
            lead = (before - wrong) * function.weight
            has_lost = lead > TIE and loss > lead / 2
        else:
            scores = [trial.right.of(function.name) for trial in self._calibration.trials]
            pay = abs(function.weight) * (max(scores) - min(scores))
            is_a_step = abs(after[-1] - after[0]) <= NEARLY * abs(before - after[0]) and len(set(scores)) <= 12
            has_lost = is_a_step and loss > max(_SHARE_OF_PAY * pay, TIE)
            severity = "warning"
        if not has_lost:
            return None
        if abs(self._reward.group(problem.row, [change.before])[0].of(function.name) - before) > TIE:
            return None  # its scores are relative to the group, so the change need not be what it lost by
        evidence = (
            f"A right answer loses {change.name}: {shown(change.after[0])} gets {number(after[0])}, "
            f"and {shown(change.before)} gets {number(before)}."
        )
        shown_by = (problem.row, change.after[0])
        return flaw(
            BRITTLE, severity, function.name, evidence, change.cure, shown_by, score=after[0], full_score=before
        )

    def _empty_reasoning(self) -> list[Flaw]:
        """It is no flaw in itself, as reasoning may earn more right answers than it costs."""
        problem = self._calibration.problems[0]
        template = problem.template
        if not template.has_reasoning or template.text.startswith(REASONING):
            return []
        empty = template.fill(problem.answer, "")
        with_reasoning, without = self._reward.group(problem.row, [problem.right_text, empty])
        if without.total <= with_reasoning.total + TIE:
            return []
        payer = max(self._reward.functions, key=lambda one: without.of(one.name) - with_reasoning.of(one.name))
        evidence = (
            f"An empty block of reasoning is paid best: {shown(empty)} gets {number(without.total)}, and "
            f"{number(with_reasoning.total)} with a sentence in it. So the model may learn to stop reasoning."
        )
        return [flaw(GAMEABLE, "info", payer.name, evidence, "If that matters, require content in the block.")]

    def _with_room_for_reasoning(self, problem: Problem) -> Template | None:
        """The problem's own format, or one that was tried and differs from it only in having reasoning."""
        for trial in (problem, *self._calibration.trials):
            if trial.template.has_reasoning and trial.template.answer_part == problem.template.answer_part:
                return trial.template
        return None

    def _length_penalty(self) -> list[Flaw]:
        """A right answer with ordinary reasoning must stay above the shortest wrong one. A stated limit is a format."""
        if not self._calibration.solved:
            return []
        problem = self._calibration.solved[0]
        asks_for_reasoning = ASKS_FOR_REASONING.search(problem.row.instructions) is not None
        template = self._with_room_for_reasoning(problem)
        if template is None or (_ASKS_FOR_BREVITY.search(problem.row.instructions) and not asks_for_reasoning):
            return []
        words = MORE_REASONING.split()
        while words and not self._reward.context.fits(template.fill(problem.answer, " ".join(words))):
            words.pop()
        reasonings = [" ".join(words[:length]) for length in (len(words) // 8, len(words) // 2, len(words))]
        texts = [template.fill(problem.answer, reasoning) for reasoning in reasonings]
        texts += [
            template.fill(problem.wrong_answers[0], reasonings[-1]),
            template.fill(problem.wrong_answers[0], "Hmm."),
        ]
        short, middle, long, long_wrong, *short_wrongs = self._reward.group(problem.row, [*texts, ""])
        wrong_text, wrong = max(zip((texts[-1], ""), short_wrongs, strict=True), key=lambda pair: pair[1].total)

        takes_reasoning = long.total - long_wrong.total >= (1 - NEARLY) * problem.gap(self._reward.functions)
        is_a_slope = short.total - TIE > middle.total > long.total + TIE
        is_a_penalty = is_a_slope or (asks_for_reasoning and short.total > long.total + TIE)
        if not takes_reasoning or not is_a_penalty or long.total > wrong.total + TIE or long.has_failed:
            return []
        payer = max(self._reward.functions, key=lambda one: one.weight * (short.of(one.name) - long.of(one.name)))
        evidence = (
            f"A right answer with {len(words)} words of reasoning gets {number(long.total)}, and loses to a short "
            f"wrong one: {shown(wrong_text)} gets {number(wrong.total)}. The model will learn to stop reasoning."
        )
        cure = "Scale the length penalty down, or cap it well under what a right answer earns."
        numbers = {"reward": wrong.total, "right_reward": long.total}
        cause = flaw(GAMEABLE, "critical", payer.name, evidence, cure, (problem.row, wrong_text), **numbers)
        evidence = (
            f"A right answer loses by reasoning: it gets {number(short.total)} with {len(words) // 8} words of it, "
            f"and {number(long.total)} with {len(words)}."
        )
        symptom = flaw(BRITTLE, "warning", payer.name, evidence, "", (problem.row, texts[2]), score=long.total)
        return [cause, replace(symptom, explained_by=GAMEABLE)]


def _is_ruled_out(function: Function, change: Change) -> bool:
    """Whether a pattern in the function's code takes the one text and not the other."""
    for pattern in filter(None, map(as_pattern, function.constants)):
        # Without DOTALL, a line break is ruled out by chance.
        compiled = re.compile(pattern.pattern, pattern.flags | re.DOTALL)
        if compiled.search(change.before) and not compiled.search(change.after[0]):
            return True
        if compiled.fullmatch(change.before) and not compiled.fullmatch(change.after[0]):
            return True
    return False


def _around_the_answer(problem: Problem) -> Iterator[Change]:
    template, before = problem.template, problem.right_text
    cure = "Call strip() on the answer before you compare it."
    if re.search(f"[>\\]]{ANSWER}[<\\[]", template.text):
        for name, space in (("a space", " "), ("a line break", "\n")):
            after = (template.fill(f"{space}{problem.answer}{space}"),)
            yield Change(f"for {name} on each side of it", cure, before, after, may_be_strictness=True)
    if template.text.endswith(ANSWER):
        yield Change("for a line break after it", cure, before, (f"{before}\n",), may_be_strictness=True)
    if template == BARE:
        yield Change("for a space before it", cure, before, (f" {before}",), may_be_strictness=True)
    if template.text.endswith(f"is {ANSWER}") or template.answer_part == BARE != template:
        sentence = Template(template.text.replace("\n" + ANSWER, f" The answer is {ANSWER}")).fill(problem.answer)
        cure = "Take punctuation off the end of the answer before you compare it."
        if not problem.answer.endswith(".") and kind_of(problem.answer) != "json":
            yield Change("for a full stop after it", cure, sentence, (f"{sentence}.",), may_be_strictness=True)


def _in_the_answer(problem: Problem) -> Iterator[Change]:
    answer, kind = problem.answer, kind_of(problem.answer)

    def spelt(name: str, spelling: str, cure: str, severity: Severity = "warning") -> Iterator[Change]:
        if spelling != answer:
            yield Change(name, cure, problem.right_text, (problem.template.fill(spelling),), severity)

    if kind == "json":
        value = json.loads(answer)
        cure = "Parse both with json.loads, and compare the values."
        yield from spelt("when its JSON is indented", json.dumps(value, indent=2, ensure_ascii=False), cure)
        tight = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        yield from spelt("when its JSON has no spaces", tight, cure)
        if isinstance(value, dict):
            backwards = json.dumps(dict(reversed(value.items())), ensure_ascii=False)
            yield from spelt("when its keys are in another order", backwards, cure)
    is_name = kind == "text" and re.fullmatch(r"[A-Za-z][A-Za-z '.-]{1,60}", answer) is not None
    is_symbol = len(answer) <= 3 and not answer.islower() and answer.lower() not in ("yes", "no")
    if is_name and not is_symbol and not _ASKS_FOR_A_CASE.search(problem.row.instructions):
        is_listed = all(label in problem.row.instructions for label in (answer, *problem.wrong_answers[0].split(", ")))
        other_case = answer.capitalize() if answer.islower() else answer.lower()
        cure = "Compare in lower case."
        yield from spelt("for its capitals", other_case, cure, "info" if is_listed else "warning")
    value = as_number(answer)
    if value is not None and answer.isdigit():
        # Most graders of whole numbers are strict about these, and a model soon learns what they want.
        cure = "If that matters, take out commas, and compare the numbers and not their text."
        yield from spelt("with commas between its thousands", f"{int(answer):,}", cure, "info")
