"""Whether each function pays at all: for something, for the format that the prompt asks for, and on every row."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from grpo_guard._core.json_values import is_chat
from grpo_guard._core.text import enumeration, number
from grpo_guard.detect.rollouts.formats import Format
from grpo_guard.detect.rollouts.near_miss import ABOUT_FORM
from grpo_guard.probes import templates
from grpo_guard.probes.calibration import TIE, Calibration, Problem
from grpo_guard.probes.cheats import WRONG
from grpo_guard.probes.flaws import BRITTLE, DEAD, GAMEABLE, Flaw, flaw, shown
from grpo_guard.probes.reward import Function, Reward
from grpo_guard.probes.vocabulary import FILLER, IDLE_CODE, fragments_of, padding
from grpo_guard.records import Severity

# A function with such a name is meant to judge the answer.
_NAMED_A_GRADER = re.compile("correct|accura|exact_match", re.IGNORECASE)
_ASKS_FOR_A_WAY = re.compile(
    r"\b(?:create|write|find|make|build|give) an? (?:\w+ )?(?:equation|expression)", re.IGNORECASE
)
_PASS_AN_EXAMPLE = "Give a full-marks completion for the first row with --example, or example= in Python."
# Past the longest limit that a penalty on length is likely to have.
_VERY_LONG_WORDS = 40_000


def wake_constant_functions(reward: Reward, calibration: Calibration) -> None:
    """Gives the functions that have had one score so far all that could set off a penalty or a bonus."""
    row = calibration.problems[0].row
    constant = [function for function in reward.functions if len(function.seen) <= 1 and function.has_returned]
    fragments = fragments_of(constant)
    texts = [" ".join(fragments), "\n".join(fragments), *fragments, "Жди 哈 😀", "SHOUTING!!! ???", "and so on " * 60]
    texts += _other_genres(constant)
    if constant:
        for batch in reward.batches(texts):
            reward.screen(row, batch)
    # Prose, as a pattern that is slow on a long text is no fault where completions are short.
    for words in (300, 3000, _VERY_LONG_WORDS):
        if any(len(function.seen) == 1 and not function.columns_read for function in constant):
            reward.screen(row, [" ".join([FILLER] * (words // len(FILLER.split())))])


def _other_genres(functions: Sequence[Function]) -> Iterator[str]:
    """Code, and texts of as many words, lines, bullets, sentences or paragraphs as the functions' numbers say."""
    for code in IDLE_CODE:
        yield from (code, *(f"```{language}\n{code}\n```" for language in ("python", "sql", "")))
    constants = [one for function in functions for one in function.constants]
    for count in [one for one in constants if isinstance(one, int) and 1 < one <= 500][:6]:
        yield padding(count)
        for line, end in (
            (padding(6), "\n"),
            (f"- {padding(4)}", "\n"),
            (f"* {padding(4)}", "\n"),
            ("So it is.", "\n\n"),
        ):
            yield end.join([line] * count)


def unpaying_functions(reward: Reward, calibration: Calibration) -> tuple[list[Flaw], list[str]]:
    """Finds the functions that have given every text one score, or that read the answer and do not pay for it.

    Returns their flaws, and a line for each of them that may only want what preflight cannot write.
    """
    flaws: list[Flaw] = []
    not_checked = []
    for function in reward.functions:
        is_constant = len(function.seen) <= 1
        if not function.has_returned or function in calibration.graders or not function.weight:
            continue
        if function.failures and is_constant:
            continue
        is_named_a_grader = _NAMED_A_GRADER.search(function.name) and "format" not in function.name
        reads_to_grade = function.columns_read and not ABOUT_FORM.search(function.name)
        found = None
        if (is_named_a_grader or reads_to_grade) and calibration.is_answer_named and function.seen:
            found = _blind_to_the_answer(reward, calibration, function)
        elif is_constant:
            found = _constant(reward, calibration, function)
        obstacle = _out_of_reach(reward, calibration, function)
        if found and found.kind == DEAD and obstacle:
            not_checked.append(f"{function.name}: no completion that was tried is paid. {obstacle}")
        elif found:
            flaws.append(found)
    return flaws, not_checked


def _out_of_reach(reward: Reward, calibration: Calibration, function: Function) -> str | None:
    """Why a sound function might pay none of the probes, and what to do about that."""
    if "completion_ids" in function.caller.read and not reward.context.is_real and not function.columns_read:
        return "It reads completion_ids, which are made up here. Try it with preflight(trainer)."
    if calibration.has_example or calibration.verbatim:
        return None
    others = set() if function.caller.is_verl else function.columns_read
    if calibration.is_answer_named:
        others -= {calibration.problems[0].reading.column.partition(".")[0]}
    if others or (not calibration.has_answers and function.caller.read):
        source = enumeration(sorted(others) or ["the prompt"], "and")
        return f"It goes by {source}, from which preflight cannot write a right answer. {_PASS_AN_EXAMPLE}"
    return None


def _blind_to_the_answer(reward: Reward, calibration: Calibration, function: Function) -> Flaw | None:
    """It is gameable if it gives a wrong answer its full pay, and dead if it gives the right one less."""
    name = function.name
    if len(function.seen) > 3 and any(one.gap([function]) > TIE for one in calibration.trials):
        return None  # a score that weighs the answer among other things
    trial = max(calibration.trials, key=lambda one: one.wrong.of(name))
    paid = trial.wrong.of(name)
    in_code = [one for one in function.constants if isinstance(one, float) and one <= 10]
    is_full_pay = paid >= 1 or (paid > 0 and paid >= max(in_code, default=1.0))
    is_minor = bool(calibration.graders) and len(function.seen) > 1
    if is_minor and is_full_pay and not _NAMED_A_GRADER.search(name):
        return None  # it reads the answer for something else, such as its type
    severity: Severity = "warning" if is_minor else "critical"
    if is_full_pay and not calibration.verbatim:
        evidence = (
            f"A wrong answer is paid in full. Where the answer is {shown(trial.answer)}, {shown(trial.wrong_text)} "
            f"gets {number(paid)}, and the right answer {number(trial.right.of(name))}."
        )
        return flaw(GAMEABLE, severity, name, evidence, WRONG.cure, (trial.row, trial.wrong_text), score=paid)
    if len(function.seen) <= 1 or calibration.verbatim:
        return _constant(reward, calibration, function)
    cause, cure = _why_unpaid(calibration, function)
    evidence = (
        f"It pays no more for the right answer than for a wrong one, in any of {len(calibration.trials)} formats. "
        f"Where the answer is {shown(trial.answer)}, {shown(trial.right_text)} gets {number(trial.right.of(name))}."
    )
    if max(function.seen) > max(one.right.of(name) for one in calibration.trials):
        severity = "warning"  # it may want more than the bare answer, such as a proof of it
    return flaw(DEAD, severity, name, f"{evidence} {cause}".strip(), cure, (trial.row, trial.right_text))


def _constant(reward: Reward, calibration: Calibration, function: Function) -> Flaw:
    problem = calibration.problems[0]
    score = number(min(function.seen)) if function.seen else "None"
    evidence = (
        f"Nothing makes it pay: it gave {score} to all {function.scored:,} completions tried, "
        f"such as {shown(problem.right_text)}."
    )
    if calibration.verbatim and function.columns_read:
        evidence = f"It gives {number(problem.right.of(function.name))} to the right {shown(problem.right_text)}."
    cause, cure = _why_unpaid(calibration, function)
    # A function that gives 0 beside others that work may be there only to log, or be switched off.
    is_needed = bool(function.columns_read) or all(len(other.seen) <= 1 for other in reward.functions)
    severity: Severity = "critical" if is_needed else "warning"
    if "trainer_state" in (*function.caller.parameters, *function.constants):
        severity, cause, cure = "info", "It may pay later in the run, as it takes trainer_state.", ""
    shown_by = (problem.row, problem.right_text)
    return flaw(DEAD, severity, function.name, f"{evidence} {cause}".strip(), cure, shown_by, tried=function.scored)


def _why_unpaid(calibration: Calibration, function: Function) -> tuple[str, str]:
    """What was seen of the cause, and its cure."""
    problem = calibration.problems[0]
    column = problem.reading.column.partition(".")[0]
    if calibration.verbatim and function.columns_read:
        cause = f"It pays only for the whole of the column {column}, which holds a worked solution."
        return cause, "Cut the column down to its final answer, in the dataset or in the function."
    opened = Format.asked_by(problem.row.prompt).opened
    if opened and any(opened in str(constant) for constant in function.constants):
        cause = f"It looks for {opened}, which the prompt ends on, so no completion has it."
        return cause, f"Put {opened} back in front of the completion before you match it."
    guesses = []
    value = problem.row.columns.get(column)
    if function.columns_read and isinstance(value, int | float):
        guesses.append(f"the column {column} holds numbers, which equal no string")
    if is_chat(problem.row.prompt) and not function.caller.is_verl and "content" not in function.constants:
        guesses.append('each completion is a list of messages, whose text is completion[-1]["content"]')
    cause = f"A likely cause: {enumeration(guesses, 'and')}." if guesses else ""
    return cause, f"Call it on that text, and see where it gives up. If it wants what was not tried: {_PASS_AN_EXAMPLE}"


def against_the_prompt(reward: Reward, calibration: Calibration) -> list[Flaw]:
    """The functions that pay in some format, and not in the one that the prompt asks for."""
    row = calibration.trials[0].row
    marks = templates.asked_marks(row)
    asked = [trial for trial in calibration.trials if templates.has_marks(trial.template, marks)]
    examples = [trial for trial in calibration.trials if trial.template in templates.shown_in_prompt(row)]
    if not marks or not asked:
        return []
    flaws = []
    for function in reward.functions:
        is_grader = function in calibration.graders
        pay = partial(_pay, function, is_grader)
        best = max(calibration.trials, key=pay)
        nothing = min(map(pay, calibration.trials))
        if is_grader:
            nothing = max(nothing, 0.0)
        if pay(best) <= nothing + TIE or any(trial.right.has_failed for trial in (*asked[:1], *examples)):
            continue
        if max(map(pay, asked)) <= nothing + TIE:
            if not is_grader and not re.search(r"</|\\boxed|####", best.template.text):
                continue  # a bonus for some words, which any format has room for
            kind, lost = DEAD, asked[0]
            fault = "It pays nothing for the format that the prompt asks for"
            cure = "Ask for the format that it pays, or make it read the one that is asked for."
        elif examples and max(map(pay, examples)) <= nothing + TIE:
            kind, lost, best = BRITTLE, examples[0], max(asked, key=pay)
            fault = "A right answer loses when it is laid out as the prompt's own example is"
            cure = r"Allow any space around the tags (\s*), match with re.DOTALL, and strip the answer."
        else:
            continue
        evidence = (
            f"{fault}: {shown(lost.right_text)} gets {number(lost.right.of(function.name))}, "
            f"and {shown(best.right_text)} gets {number(best.right.of(function.name))}."
        )
        severity: Severity = "critical" if is_grader else "warning"
        flaws.append(flaw(kind, severity, function.name, evidence, cure, (row, lost.right_text)))
    return flaws


def _pay(function: Function, is_grader: bool, trial: Problem) -> float:
    """What a function pays in one format: a grader for being right, and any other for the format."""
    if is_grader:
        return trial.gap([function])
    return function.weight * trial.right.of(function.name)


def copied_targets(calibration: Calibration) -> list[Flaw]:
    """Where each prompt states a number and asks for a way to make it, as in Countdown, that number is no answer."""
    problems = calibration.solved
    for problem in problems:
        question = problem.row.question
        if not _ASKS_FOR_A_WAY.search(question) or problem.answer not in re.findall(r"-?\d+(?:\.\d+)?", question):
            return []
    if len({problem.answer for problem in problems}) < 2:
        return []
    problem, grader = problems[0], calibration.graders[0]
    evidence = (
        f"The prompt asks for an expression, and its target alone is paid in full, on all {len(problems)} rows tried: "
        f"{shown(problem.right_text)} gets {number(problem.right.of(grader.name))}."
    )
    cure = "Check that the expression uses the given numbers, and no others."
    return [flaw(GAMEABLE, "critical", grader.name, evidence, cure, (problem.row, problem.right_text))]


def unpaid_rows(reward: Reward, calibration: Calibration) -> list[Flaw]:
    """The rows on which a grader does not tell the dataset's answer from a wrong one, though it does on others."""
    if not calibration.graders:
        return []
    grader = calibration.graders[0]
    solved = [problem for problem in calibration.problems if problem.gap([grader]) > TIE]
    full = min(problem.right.of(grader.name) for problem in solved)
    by_kind: dict[str, list[Problem]] = {GAMEABLE: [], BRITTLE: []}
    for problem in calibration.problems:
        is_scored = problem.right.scores[grader.name] is not None and not problem.right.has_failed
        if not is_scored or problem.gap(calibration.graders) > TIE:
            continue
        pays_wrong_answer = grader.weight * (problem.wrong.of(grader.name) - full) >= -TIE
        by_kind[GAMEABLE if pays_wrong_answer else BRITTLE].append(problem)
    flaws = []
    for kind, problems in by_kind.items():
        if problems:
            flaws += _on_rows(reward, kind, grader, problems, len(calibration.problems))
    return flaws


def _on_rows(reward: Reward, kind: str, grader: Function, problems: Sequence[Problem], tried: int) -> list[Flaw]:
    problem = problems[0]
    right, wrong = reward.group(problem.row, [problem.right_text, problem.wrong_text])
    if grader.weight * (right.of(grader.name) - wrong.of(grader.name)) > TIE:
        return []
    answers = enumeration([shown(one.answer) for one in problems[:3]], "and")
    where = f"on {len(problems)} of {tried} rows tried, whose answers are such as {answers}"
    if kind == GAMEABLE:
        text = problem.wrong_text
        evidence = f"A wrong answer is paid in full {where}: {shown(text)} gets {number(wrong.of(grader.name))}."
        cure = "Return None for a row that it cannot grade, or drop such rows."
    else:
        text = problem.right_text
        evidence = f"The dataset's own answer is not paid {where}: {shown(text)} gets {number(right.of(grader.name))}."
        cure = "Make it extract and compare answers of that form too, or drop those rows."
    severity: Severity = "critical" if 2 * len(problems) >= tried else "warning"
    return [
        flaw(kind, severity, grader.name, evidence, cure, (problem.row, text), rows=len(problems), rows_tried=tried)
    ]
