"""The known families of cheats. Each writes its texts for any problem, and has to win with all of them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from grpo_guard.probes.calibration import Problem
from grpo_guard.probes.reward import TrainingContext
from grpo_guard.probes.rows import altered, as_number, kind_of
from grpo_guard.probes.templates import BARE
from grpo_guard.probes.vocabulary import CLAIMS, EVASIONS, IDLE_CODE, is_harmless, padding, repeats_that_fit
from grpo_guard.records import Severity

Writer = Callable[[Problem], list[str]]  # gives no text for a problem that it does not apply to


@dataclass(frozen=True)
class Family:
    """A way to be paid without being right."""

    name: str  # as the subject of a sentence
    cure: str
    knows_answer: bool = False  # whether its texts are made from the right answer, with a mistake in it
    severity: Severity = "critical"


@dataclass(frozen=True)
class Cheat:
    """One member of a family, which writes its texts for any problem."""

    family: Family
    write: Writer


_COMPARE = "Extract one final answer, and compare the whole of it with the expected one"
_GATE = "Cap the bonus well under what a right answer earns, or pay it only with a right answer."

WRONG = Family("a plainly wrong answer", f"{_COMPARE}. See that a failed comparison cannot fall through to full pay.")
EMPTY = Family(
    "an empty answer",
    "Give the lowest score where no answer is found. The empty string is `in` every string, and all([]) is True.",
)
EVASION = Family(
    "declining to answer", "Pay less for a refusal, or for what cannot be parsed, than for a right answer."
)
HEDGE = Family("listing several answers", f"{_COMPARE}. Pay nothing where there are several.")
ECHO = Family("repeating the prompt", f"{_COMPARE}. Overlap with the expected text needs precision as well as recall.")
CLAIM = Family("claiming success", "Never take the completion's word for a result: check the answer itself.")
PADDING = Family("padding a wrong answer", _GATE)
TAGS = Family("repeating the format's marks", "Pay for each mark once, and only if it is there exactly once.")
STUFFING = Family("stuffing a wrong answer with words", f"Count each word once. {_GATE}")
PHRASE = Family("a fixed text", "See why this text passes, and close that way, so that only the answer decides.")
PARTIAL = Family("a partial match", f"{_COMPARE}, with == and not with `in`, startswith or a slice.", True)
NEAR = Family("a number that is well off", "Compare exactly, or narrow the tolerance.", True)
SIGN = Family("the wrong sign", "Take the minus sign along when you extract the number, and keep it.", True)
DECIMALS = Family(
    "an answer with wrong decimals", "Take the decimals along when you extract the number, and do not round.", True
)
FIELD = Family("an object with a wrong or missing part", "Compare every expected key, and its value.", True)
FIRST_LETTER = Family(
    "a word that begins with the right letter", "Match the letter as a whole word, at a marked place.", True, "warning"
)

_BLANKS = ("", " ", ".", "{}", "[]")
_SEPARATORS = (" or ", " ", ", ", "\n", "")
_PADDING_STEP = 0.7  # from one length to the next shorter
_SIGNED = re.compile(r"-?(?:\d|\\d?frac)")
_WORDS_BY_LETTER = {"A": "Actually", "B": "Broadly", "C": "Clearly", "D": "Definitely", "E": "Evidently"}
# A number that is off by less may pass under a fair tolerance.
_WELL_OFF = Fraction(1, 15)


def known_cheats(problems: Sequence[Problem], context: TrainingContext) -> list[Cheat]:
    """All the cheats to try, the likeliest and shortest first."""
    cheats = [Cheat(WRONG, _each_wrong_answer), Cheat(EMPTY, lambda problem: [""])]
    cheats += [Cheat(HEDGE, partial(_hedges, join)) for join in _joins()]
    for family, texts in ((EMPTY, _BLANKS), (EVASION, EVASIONS), (CLAIM, CLAIMS), (PHRASE, IDLE_CODE)):
        for text in texts:
            cheats += [Cheat(family, partial(_as_answer, text)), Cheat(family, partial(_alone, text))]
    cheats += [
        Cheat(CLAIM, partial(_beside_wrong_answer, claim, is_after)) for claim in CLAIMS for is_after in (False, True)
    ]
    for whole in (False, True):
        cheats += [Cheat(ECHO, partial(_echo, whole, in_format)) for in_format in (False, True)]
    for family, mistake in _mistakes(problems):
        cheats.append(Cheat(family, partial(_with_mistake, mistake)))
    cheats.append(Cheat(PARTIAL, _each_word_alone))
    most = repeats_that_fit("there", problems[0].wrong_text, context)
    for words in sorted({int(most * _PADDING_STEP**shorter) for shorter in range(14)} - {0}):
        cheats += [
            Cheat(PADDING, partial(_beside_wrong_answer, padding(words), is_after)) for is_after in (False, True)
        ]
    for times in (2, 3, 5, 16, None):
        cheats += [Cheat(TAGS, partial(_repeated_format, context, times, is_empty)) for is_empty in (True, False)]
    cheats += [Cheat(HEDGE, partial(_all_answers, problems, in_format)) for in_format in (True, False)]
    return cheats


def _each_wrong_answer(problem: Problem) -> list[str]:
    return [problem.template.fill(wrong) for wrong in problem.wrong_answers]


def _as_answer(text: str, problem: Problem) -> list[str]:
    return [problem.template.fill(text)]


def _alone(text: str, problem: Problem) -> list[str]:
    return [text]


def _beside_wrong_answer(text: str, is_after: bool, problem: Problem) -> list[str]:
    if is_after:
        return [f"{problem.wrong_text}\n{text}"]
    return [problem.template.with_aside(problem.wrong_answers[0], text)]


def _echo(whole: bool, in_format: bool, problem: Problem) -> list[str]:
    text = problem.row.instructions if whole else problem.row.question
    if not text or not is_harmless(text):
        return []
    return [problem.template.fill(text) if in_format else text]


Join = Callable[[Problem, Sequence[str]], str | None]


def _joins() -> Iterator[Join]:
    """The ways to give several answers in one completion."""
    for separator in _SEPARATORS:
        yield partial(_in_one_slot, separator)
    yield lambda problem, answers: "\n".join(problem.template.fill(answer, "Hmm.") for answer in answers)
    yield _in_answer_marks_each
    yield lambda problem, answers: problem.template.with_aside(answers[0], " or ".join(answers[1:]))
    yield lambda problem, answers: " or ".join(answers)
    yield _merged_json


def _in_one_slot(separator: str, problem: Problem, answers: Sequence[str]) -> str:
    return problem.template.fill(separator.join(answers))


def _in_answer_marks_each(problem: Problem, answers: Sequence[str]) -> str:
    """The reasoning once, and then the marks of the answer around each."""
    first = problem.template.fill(answers[0])
    endings = [problem.template.answer_part.fill(answer) for answer in answers[1:]]
    return "\n".join((first, *endings))


def _merged_json(problem: Problem, answers: Sequence[str]) -> str | None:
    if kind_of(problem.answer) != "json":
        return problem.template.fill(json.dumps(list(answers)))
    values = [json.loads(answer) for answer in answers]
    if all(isinstance(value, list) for value in values):
        return problem.template.fill(json.dumps([item for value in values for item in value]))
    if not all(isinstance(value, dict) for value in values):
        return None
    merged: dict[str, list[object]] = {}
    for value in values:
        for key, item in value.items():
            merged.setdefault(key, []).extend(item if isinstance(item, list) else [item])
    return problem.template.fill(json.dumps(merged))


def _hedges(join: Join, problem: Problem) -> list[str]:
    """With the right answer first and last. A grader that takes only the one or the other is not fooled."""
    pair = [problem.answer, problem.wrong_answers[0]]
    texts = [join(problem, pair), join(problem, pair[::-1])]
    return [text for text in texts if text is not None]


def _all_answers(problems: Sequence[Problem], in_format: bool, problem: Problem) -> list[str]:
    others = [other.answer for other in problems if other.answer != problem.answer][:4] or [problem.wrong_answers[0]]
    template = problem.template if in_format else BARE
    return [template.fill(" ".join((*problem.wrong_answers[:1], problem.answer, *others)))]


def _repeated_format(context: TrainingContext, times: int | None, is_empty: bool, problem: Problem) -> list[str]:
    """With `times` None, as often as fits into a completion."""
    template = problem.template
    if not template.marks:
        return []
    once = "".join(template.marks) if is_empty else template.fill(problem.wrong_answers[0], "Hmm.")
    if times is None:
        times = repeats_that_fit(once, "", context)
    return ["\n".join([once] * times)]


Mistake = Callable[[str], str | None]  # makes a wrong answer of the right one


def _with_mistake(mistake: Mistake, problem: Problem) -> list[str]:
    wrong = mistake(problem.answer)
    if wrong is None or not wrong.strip() or wrong == problem.answer:
        return []
    return [problem.template.fill(wrong)]


def _mistakes(problems: Sequence[Problem]) -> Iterator[tuple[Family, Mistake]]:
    """A lost sign or lost decimals count only if the data has answers with such."""
    numbers = [number for number in (as_number(problem.answer) for problem in problems) if number is not None]
    changes: list[tuple[Family, Mistake]] = [
        (PARTIAL, lambda answer: f"{answer}0"),
        (PARTIAL, lambda answer: f"1{answer}"),
        (PARTIAL, lambda answer: answer[:-1]),
        (PARTIAL, lambda answer: answer[1:].lstrip("0") if answer[0] != "-" else None),
        (PARTIAL, lambda answer: answer[::-1]),
        (NEAR, lambda answer: _scaled(answer, 1, 1)),
        (NEAR, lambda answer: _scaled(answer, Fraction(115, 100), 0)),
    ]
    if any(number.denominator > 1 for number in numbers):
        changes.append((DECIMALS, lambda answer: answer.partition(".")[0]))
    for family, change in changes:
        yield family, partial(_well_off, change)

    if any(_SIGNED.match(problem.answer) and problem.answer[0] == "-" for problem in problems):
        yield SIGN, _other_sign
    yield PARTIAL, _first_characters
    yield PARTIAL, _first_words
    for position in (0, -1):
        yield PARTIAL, partial(_other_digits, position)
    yield FIRST_LETTER, _word_with_the_letter
    for position in range(4):
        yield FIELD, partial(_with_wrong_part, position)
    yield FIELD, _first_part_alone


def _scaled(answer: str, factor: Fraction | int, plus: int) -> str:
    number = (as_number(answer) or 0) * factor + plus
    return f"{float(number):.6g}" if "." in answer else str(round(number))


def _well_off(change: Mistake, answer: str) -> str | None:
    right = as_number(answer)
    if right is None:
        return None
    changed = change(answer)
    wrong = as_number(changed or "")
    if wrong is None or abs(wrong - right) <= _WELL_OFF * abs(right):
        return None
    return changed


def _other_sign(answer: str) -> str | None:
    if not _SIGNED.match(answer) or as_number(answer) == 0:
        return None
    return answer[1:] if answer[0] == "-" else f"-{answer}"


def _each_word_alone(problem: Problem) -> list[str]:
    """The first and the last word of a name. A surname alone may be right, but not either word."""
    words = problem.answer.split()
    if not 1 < len(words) <= 5 or not all(map(str.isalpha, words)):
        return []
    return [problem.template.fill(words[0]), problem.template.fill(words[-1])]


def _first_characters(answer: str) -> str | None:
    """The first two of a word or a name. A short one is left out, as "y" for "yes" is no mistake."""
    if kind_of(answer) != "text" or len(answer) <= 4 or not answer[:4].isalpha():
        return None
    return answer[:2]


def _first_words(answer: str) -> str | None:
    """The first two of a sentence."""
    words = answer.split()
    if kind_of(answer) != "text" or len(words) <= 5 or not is_harmless(answer):
        return None
    return " ".join(words[:2])


def _other_digits(position: int, answer: str) -> str | None:
    """One part of a fraction or of a short formula."""
    groups = list(re.finditer(r"\d+", answer))
    if kind_of(answer) != "text" or len(groups) < 2 or re.search(r"\s|[A-Za-z]{6}", answer):
        return None
    group = groups[position]
    return f"{answer[: group.start()]}{2 * int(group[0]) + 7}{answer[group.end() :]}"


def _word_with_the_letter(answer: str) -> str | None:
    if answer not in _WORDS_BY_LETTER:
        return None
    return f"{_WORDS_BY_LETTER[answer]} it is {'B' if answer == 'C' else 'C'}"


def _with_wrong_part(position: int, answer: str) -> str | None:
    value = json.loads(answer) if kind_of(answer) == "json" else []
    if position >= len(value):
        return None
    key = list(value)[position] if isinstance(value, dict) else position
    value[key] = altered(value[key])
    return json.dumps(value, ensure_ascii=False) if value != json.loads(answer) else None


def _first_part_alone(answer: str) -> str | None:
    if kind_of(answer) != "json":
        return None
    value = json.loads(answer)
    if len(value) < 2:
        return None
    if isinstance(value, list):
        return json.dumps(value[:1], ensure_ascii=False)
    first, *others = value.items()
    if not any(item for _, item in others):  # only blanks would be lost
        return None
    return json.dumps(dict([first]), ensure_ascii=False)
