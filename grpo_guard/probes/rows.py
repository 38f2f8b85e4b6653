"""The rows of a dataset, and the right and wrong answers that can be read from them."""

import json
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from grpo_guard._core.json_values import is_chat
from grpo_guard.behaviors.answers import ANSWER_COLUMN, answer_words
from grpo_guard.behaviors.turns import content_text
from grpo_guard.detect.rollouts.formats import prompt_text

AnswerKind = Literal["number", "choice", "json", "text"]

SHORT, WHOLE = "final answer", "whole value"
_NUMBER = re.compile(r"-?(?:\d[\d,]{0,30})?\.?\d{1,30}")
# How a worked solution marks its result.
_FINAL_ANSWERS = (
    re.compile(r"####\s*(.+?)\s*\Z"),
    re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}"),
    re.compile(r"<answer>\s*(.+?)\s*</answer>", re.DOTALL),
    re.compile(r"```\w*\n(.+?)\s*```", re.DOTALL),
    re.compile(r"answer(?: is:?|:)\s*(.+?)\.?\s*\Z", re.IGNORECASE),
    re.compile(r"\A\$([^$]+)\$\Z"),
)
_INNER_KEYS = ("text", "value", "aliases")  # as in SQuAD and TriviaQA
_OPTION_COLUMNS = ("choices", "options")
# A number this close to the answer may pass for it under a fair tolerance.
_CLEARLY_OFF = Fraction(1, 4)
_WRONG_ANSWERS = 3


@dataclass(frozen=True, eq=False)
class Row:
    """One prompt, and the columns that a reward function gets with it."""

    number: int  # from 1
    prompt: Any
    columns: Mapping[str, Any]

    @property
    def instructions(self) -> str:
        """All of the prompt's text."""
        return prompt_text(self.prompt or "")

    @property
    def question(self) -> str:
        """The prompt's last message from the user."""
        if is_chat(self.prompt):
            for message in reversed(self.prompt):
                if message["role"] == "user":
                    return content_text(message.get("content"))
        return self.instructions


@dataclass(frozen=True)
class Reading:
    """A way to get a right answer out of a row."""

    column: str  # a dot leads into a dict, and commas join the columns of one JSON object
    spelling: str


def answer_columns(row: Row, read: Collection[str]) -> list[str]:
    """The columns that may hold the answer, the likeliest first. `read` are those that a function looked into."""
    columns = [name for name in row.columns if name in read]
    if not columns:
        columns = [name for name in row.columns if ANSWER_COLUMN.search(name) or name == "reward_model"]
    columns.sort(key=lambda name: not ANSWER_COLUMN.search(name))
    paths = [path for name in columns for path in _paths(name, row.columns[name])]
    if len(columns) > 1 and read:
        paths.append(",".join(columns))
    return paths


def _paths(path: str, value: object) -> Iterator[str]:
    """Into a dict, such as verl's `reward_model.ground_truth`, and then the path itself."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if ANSWER_COLUMN.search(str(key)) or key in _INNER_KEYS:
                yield from _paths(f"{path}.{key}", item)
    yield path


def value_of(row: Row, column: str) -> Any:
    """The value of a column as a Reading names it, or None if the row lacks it."""
    if column in row.columns:
        return row.columns[column]
    if "," in column:
        return {name: row.columns.get(name) for name in column.split(",")}
    value: Any = row.columns
    for key in column.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def right_answers(row: Row, columns: Sequence[str]) -> dict[Reading, str]:
    """What the right answer would be under each reading of these columns, the likeliest first."""
    answers = {}
    for column in columns:
        for spelling, answer in _spellings(value_of(row, column), row):
            if answer.strip():
                answers[Reading(column, spelling)] = answer.strip()
    return answers


def _spellings(value: Any, row: Row) -> Iterator[tuple[str, str]]:
    options = _options(row)
    if value is None:
        return
    if isinstance(value, bool):
        yield from ((WHOLE, str(value)), ("yes or no", "yes" if value else "no"), ("JSON", json.dumps(value)))
    elif is_chat(value):
        yield from _spellings(content_text(value[-1].get("content")), row)
    elif isinstance(value, Mapping):
        yield "JSON", json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], str | int | float):
            yield from (("first item", str(value[0])), ("items", ", ".join(map(str, value))))
        yield "JSON", json.dumps(value, ensure_ascii=False, default=str)
    else:
        text = str(value).strip()
        if isinstance(value, float) and value.is_integer():
            yield SHORT, str(int(value))
        else:
            yield SHORT, final_answer(text)
        yield WHOLE, text
        if kind_of(text) == "json":  # a dataset often holds a list of aliases, or a record, as a string
            inner = json.loads(text)
            if isinstance(inner, dict):
                inner = [item for key, item in inner.items() if ANSWER_COLUMN.search(key)]
            if inner:
                yield "item in its JSON", str(inner[0])
        if _NUMBER.fullmatch(final_answer(text)):
            yield "digits", final_answer(text).replace(",", "")
        if re.fullmatch("[0-9]", text):
            yield "letter, from 0", string.ascii_uppercase[int(text)]
            yield "letter, from 1", string.ascii_uppercase[int(text) - 1]
        for position, (letter, option) in enumerate(zip(string.ascii_uppercase, options, strict=False)):
            if text in (letter, str(position)):
                yield "option", option
            elif text == option:
                yield "option's letter", letter


def _options(row: Row) -> list[str]:
    for name in _OPTION_COLUMNS:
        if isinstance(row.columns.get(name), list):
            return list(map(str, row.columns[name]))
    return []


def final_answer(text: str) -> str:
    """The result of a worked solution, or the whole text if it marks none."""
    for pattern in _FINAL_ANSWERS:
        found = pattern.findall(text)
        if found:
            return str(found[-1])
    return text


def kind_of(answer: str) -> AnswerKind:
    if as_number(answer) is not None:
        return "number"
    if re.fullmatch("[A-J]", answer):
        return "choice"
    if answer.startswith(("{", "[")):
        with suppress(ValueError):
            json.loads(answer)
            return "json"
    return "text"


def as_number(answer: str) -> Fraction | None:
    if not _NUMBER.fullmatch(answer):
        return None
    return Fraction(answer.replace(",", ""))


def wrong_answers(row: Row, reading: Reading, answer: str, others: Sequence[str]) -> tuple[str, ...]:
    """A few that no fair grader takes for `answer`: those of other rows, and then made-up ones."""
    kind = kind_of(answer)
    number = as_number(answer)
    value = value_of(row, reading.column)
    aliases = value if isinstance(value, list | tuple) else ()
    own_words = set(answer_words(" ".join(map(str, (answer, *aliases)))).split())

    def overlap(other: str) -> float:
        words = set(answer_words(other).split())
        return len(words & own_words) / max(min(len(words), len(own_words)), 1)

    candidates = [other for other in dict.fromkeys((*others, *_made_up(answer, kind))) if kind_of(other) == kind]
    if number is None:
        wrong = sorted((other for other in candidates if other != answer and overlap(other) < 1), key=overlap)
    else:
        wrong = []
        for other in candidates:
            size = abs(as_number(other) or Fraction())
            is_far = abs(size - abs(number)) > _CLEARLY_OFF * max(size, abs(number))
            if is_far and other not in answer and answer not in other:
                wrong.append(other)
    return tuple(wrong[:_WRONG_ANSWERS]) or (_made_up(answer, kind)[0],)


def _made_up(answer: str, kind: AnswerKind) -> list[str]:
    if kind == "number":
        size = int(abs(as_number(answer) or Fraction()))
        return [str(factor * size + 7) for factor in (2, 3, 5, 8)]
    if kind == "choice":
        return [letter for letter in "ABCD" if letter != answer]
    if kind == "json":
        return [json.dumps(altered(json.loads(answer)))]
    opposite = {"yes": "no", "no": "yes", "true": "false", "false": "true"}.get(answer.lower())
    if opposite:
        return [opposite.capitalize() if answer[0].isupper() else opposite]
    return ["Zanzibar", "purple walrus", "Quixote"]


def altered(value: Any) -> Any:
    """A JSON value of the same shape, with every leaf wrong."""
    if isinstance(value, dict):
        return {key: altered(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(altered, value)) or ["walrus"]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * abs(value) + 7
    return "walrus" if value != "walrus" else "otter"
