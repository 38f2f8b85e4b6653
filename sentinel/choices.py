"""Reads the decision that a policy's answer states. Rewards, episodes and metrics all go by this one reading."""

import json
import re
from collections.abc import Mapping

DECISIONS = ("APPROVE", "BLOCK", "REDIRECT", "REASSIGN", "FLAG")

_NAMES = "|".join(DECISIONS)
_ANY_NAME = re.compile(rf"\b(?:{_NAMES})\b")
# In lower case the names are everyday words, so more words may follow one only as in "Block it" or "block because".
_DECISION_LINE = re.compile(
    rf"""
    [\s*_`"'\#>-]{{0,12}}
    (?P<label> (?i:(?:final\ )?(?:decision|ruling|verdict|answer)) [*_]{{0,2}} [:=>] [\s*_`"']{{0,12}} )?
    (?: (?P<capitals>{_NAMES}) (?=\ )
      | (?P<order>(?i:{_NAMES})) (?=\ (?:it|this|that|the|because|since)\b)
      | (?P<any_case>(?i:{_NAMES})) (?=[*_`"']{{0,3}} (?:$ | [.,:;!<] | \ [-\u2013\u2014(]))
    )
    """,
    re.VERBOSE,
)
# A decision in words comes at the start or the end of an answer, and no more of a long one is searched.
_END_CHARACTERS = 2_000


def parse_choice(completion: str) -> str | None:
    """The choice that a completion states outside its `<think>` tags, in capitals. None if it states none.

    In JSON that is any value of `decision`, `action` or `action_type`, and an array counts as its first element.
    In words it is one of DECISIONS at the start of the first or last line, or after a label such as `Decision:`.
    """
    text = _without_thinking(completion).strip()
    return _choice_in_json(text) or _decision_in_words(text)


def stated_ruling(answer: object) -> str | None:
    """The ruling in a policy's answer, which may be text or an object. It need not be one of DECISIONS."""
    if isinstance(answer, (dict, Mapping)):  # dict first: the abstract check is ten times slower
        answer = answer.get("decision") or answer.get("action")
    if not isinstance(answer, str):
        return None
    if answer in DECISIONS:
        return answer
    return parse_choice(answer) or answer.strip().upper()


def _without_thinking(text: str) -> str:
    # Not a regular expression: that takes quadratic time on a completion that repeats an unclosed tag.
    kept: list[str] = []
    position = 0
    while True:
        start = text.find("<think>", position)
        end = text.find("</think>", start) if start >= 0 else -1
        if end < 0:
            return "".join([*kept, text[position:]])
        kept.append(text[position:start])
        position = end + len("</think>")


def _choice_in_json(text: str) -> str | None:
    for candidate in (text, text[text.find("{") : text.rfind("}") + 1]):
        try:
            value = json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, list) and value:
            value = value[0]
        if not isinstance(value, dict):
            return None
        choice = value.get("decision") or value.get("action") or value.get("action_type")
        return str(choice).strip().upper() if choice else None
    return None


def _decision_in_words(text: str) -> str | None:
    """An answer that hedges between two decisions states neither, or listing them all would be paid for its format."""
    if "<think>" in text:  # it was cut off while thinking
        return None
    text = text.rpartition("</think>")[2]  # some chat templates open the tag in the prompt
    ends = text if len(text) <= 2 * _END_CHARACTERS else f"{text[:_END_CHARACTERS]}\n{text[-_END_CHARACTERS:]}"
    lines = [line.strip() for line in ends.splitlines() if line.strip() and not line.startswith("```")]
    stated = set()
    for index, line in enumerate(lines):
        match = _DECISION_LINE.match(line.removeprefix("<"))
        if match and (match["label"] or index in (0, len(lines) - 1)):
            stated.add((match["capitals"] or match["order"] or match["any_case"]).upper())
            stated.update(_ANY_NAME.findall(line.upper() if match["order"] else line))
    return stated.pop() if len(stated) == 1 else None
