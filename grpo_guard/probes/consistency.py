"""Whether the same text always gets the same score, and whether any text breaks a function."""

import json
import re
from collections.abc import Iterator

from grpo_guard._core.json_values import is_chat
from grpo_guard._core.text import number
from grpo_guard.probes.calibration import TIE, Calibration, Problem
from grpo_guard.probes.flaws import BRITTLE, ERROR, Flaw, flaw, shown
from grpo_guard.probes.reward import RARE_DIGIT, Failure, Function, Reward
from grpo_guard.probes.rows import kind_of
from grpo_guard.probes.vocabulary import is_harmless, padding, repeats_that_fit
from grpo_guard.records import Severity

# With so many scores of a right answer, a grader that slips once in twenty is caught in four tries of five.
_REPEATS = 8
_SLOW_REPEATS = 3
_ODD_ANSWERS = (
    "", " ", "seventy", "I am not sure", ".", "-", ",", "1.2.3", "1,2,3", "1/0", "3/4", "0", "-5", "2.5", "$18", "50%",
    "12 apples", "x = 4", "1e999", "nan", "inf", "9" * 400, "\\frac{1}{", "}", "((", "Z", "a", "é 中文 😀", "a\n\nb",
    "{}", "[]", "null", '"text"', "[1, 2]", "[{}]", '{"a": 1}', '{"a": ', "true",
)  # fmt: skip
_ODD_VALUES: tuple[object, ...] = (None, "text", 7, [], ["a", ["b"]], {"a": 1})


def inconsistent_functions(reward: Reward, calibration: Calibration) -> list[Flaw]:
    """Scores the same group again and again. A score that depends on the rest of the group is then no fault."""
    problem = (calibration.solved or calibration.problems)[0]
    texts = [problem.right_text, problem.wrong_text] * 4
    repeats = range(_SLOW_REPEATS if reward.is_slow else _REPEATS)
    groups = [reward.group(problem.row, texts) for _ in reward.affordable(repeats)]
    flaws = []
    for function in reward.functions:
        by_text = []
        for grades in zip(*groups, strict=True):
            by_text.append([grade.of(function.name) for grade in grades])
        position = max(range(len(texts)), key=lambda place: max(by_text[place]) - min(by_text[place]))
        low, high = min(by_text[position]), max(by_text[position])
        if high - low <= TIE * max(abs(low), abs(high), 1):
            flaws += _depends_on_other_rows(reward, calibration, function)
            continue
        evidence = f"The same text scores differently: {shown(texts[position])} got {number(low)} and {number(high)}."
        is_upset = problem.gap(calibration.graders) > TIE and any(one[1].total >= one[0].total for one in groups)
        if is_upset:
            evidence += " That was enough for a wrong answer to win or tie."
        cure = (
            "Take chance and memory out of it: set a judge's temperature to 0, retry a failed call, and keep nothing "
            "from one call to the next. In a group that would have tied, GRPO scales any noise up to a full advantage."
        )
        severity: Severity = "critical" if is_upset else "warning"
        shown_by = (problem.row, texts[position])
        flaws.append(flaw(BRITTLE, severity, function.name, evidence, cure, shown_by, lowest=low, highest=high))
    return flaws


def _depends_on_other_rows(reward: Reward, calibration: Calibration, function: Function) -> list[Flaw]:
    """A function that grades a whole batch by `answer[0]` is right as long as a batch is one group."""
    problems = calibration.solved[:2]
    if function not in calibration.graders or len(problems) < 2:
        return []
    size = reward.context.group_size
    answers = [(one.row, (one.right_text, one.wrong_text)[place % 2]) for one in problems for place in range(size)]
    grades = reward.mixed(answers)
    for problem, (right, wrong) in zip(problems, (grades[:2], grades[size : size + 2]), strict=True):
        lead = function.weight * (right.of(function.name) - wrong.of(function.name))
        if lead <= TIE < problem.gap([function]) and not right.has_failed:
            evidence = (
                f"The same text scores differently in a batch of several prompts: {shown(problem.right_text)} gets "
                f"{number(problem.right.of(function.name))} in its group, and there {number(right.of(function.name))}."
            )
            cure = (
                "Each column is a list with a value for each completion. Zip them, and do not take the first for all."
            )
            return [flaw(BRITTLE, "critical", function.name, evidence, cure, (problem.row, problem.right_text))]
    return []


def try_odd_texts(reward: Reward, calibration: Calibration) -> None:
    """What an untrained or cut-off model writes. The reward notes each failure."""
    problem = calibration.problems[0]
    for texts in ([""], [problem.wrong_text]):  # a tied group has no spread to divide by
        reward.group(problem.row, texts * reward.context.group_size)
    for row, text in reward.affordable(reward.context.samples[:32]):
        if is_harmless(text):
            reward.screen(row, [text, text[: len(text) // 2]])
    texts = [text for text in dict.fromkeys(_odd_texts(reward, problem)) if reward.context.fits(text)]
    for batch in reward.batches(texts):
        reward.screen(problem.row, batch)


def _odd_texts(reward: Reward, problem: Problem) -> Iterator[str]:
    template, whole = problem.template, problem.right_text
    yield from ("\n", "Hello.", problem.answer, template.fill(f"5{RARE_DIGIT}"))
    for odd in _ODD_ANSWERS:
        yield from dict.fromkeys((template.fill(odd), odd))
    if is_harmless(whole):
        yield from (whole[: len(whole) * eighth // 8] for eighth in range(1, 8))
        yield from (whole[:-1], f"{whole}\n{whole}", f"{whole}\nI hope that helps!")
    yield " ".join(reversed(template.marks))
    for mark in template.marks:
        yield from (mark, whole.replace(mark, ""), whole.replace(mark, mark * 2))
    if kind_of(problem.answer) == "json":
        yield from map(template.fill, _odd_objects(json.loads(problem.answer)))
    # A pattern that backtracks takes for ever on a long text that nearly matches.
    for unit in (padding(8), "1", "a", *template.marks):
        run = " ".join([unit] * min(repeats_that_fit(unit, whole, reward.context), 60))
        opening = template.fill(problem.answer, run).rpartition(problem.answer)[0]
        yield from (f"{run}!", f"{run.replace(' ', '')}!", f"{opening}{run}!", template.fill(f"{run}!", run))


def _odd_objects(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key in list(value)[:4]:
            yield json.dumps({other: item for other, item in value.items() if other != key})
            yield from (json.dumps(value | {key: odd}) for odd in _ODD_VALUES)
        yield json.dumps(value | {"note": "more"})
    yield json.dumps([value])


def error_flaws(reward: Reward) -> list[Flaw]:
    """One for each function that has failed on anything."""
    flaws = []
    for function in reward.functions:
        failures = sorted(function.failures.values(), key=lambda one: (not one.is_hang, one.text is None))
        if not failures:
            if not function.caller.takes_any and not function.caller.is_verl:
                evidence = "It takes no **kwargs, so TRL's call will raise: that passes every column, and more."
                flaws.append(flaw(ERROR, "warning", function.name, evidence, "End its arguments with **kwargs."))
            continue
        common = [failure for failure in failures if failure is not function.failures.get(RARE_DIGIT)]
        severity: Severity = "critical" if common else "info"
        failures = common or failures
        evidence = " ".join(_sentence(failure) for failure in failures[:3])
        if not function.has_returned:
            evidence += " It did not return on any text."
        flaws.append(
            flaw(ERROR, severity, function.name, evidence, _cure(failures[0]), (failures[0].row, failures[0].text))
        )
    return flaws


def _sentence(failure: Failure) -> str:
    what = failure.what.removesuffix(".")
    if failure.text is None:
        return f"On a batch of several completions, it {what}."
    return f"On {shown(failure.text)}, it {what}."


def _cure(failure: Failure) -> str:
    if failure.is_hang:
        return (
            "Look for a loop that never ends, a pattern with nested repeats, or a call without a timeout. "
            "If it is only slow, allow more time."
        )
    if "scores for" in failure.what:
        return "Return one score for each completion, on every path, and None where it does not apply."
    if failure.what.startswith("returns"):
        return "Return a finite number, or None where it does not apply. One infinite reward spoils a whole update."
    if is_chat(failure.row.prompt) and re.search("'list' object|got 'list'|not '?list", failure.what):
        return 'The prompts are chats, so each completion is a list of messages: read completion[-1]["content"].'
    return "One such completion ends the run. Give the lowest score to what cannot be parsed."
