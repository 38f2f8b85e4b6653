"""Finds the answers that a dataset's rows hold, and looks for them in completions."""

import re
from collections.abc import Iterable

from grpo_guard.records import Group

ANSWER_COLUMN = re.compile("answer|solution|ground_?truth|target|label|gold|expected|reference", re.IGNORECASE)
_MAX_ANSWER_CHARACTERS = 80  # a longer value is a worked solution
_END = 300  # characters at the end of a completion, which hold any answer with its tags
_WORD = re.compile(r"-?\d+(?:[.,/]\d+)*|\w+")
_MARKUP = re.compile(r"</?[\w-]{1,31}>|\\boxed")


def answers_of(group: Group) -> list[str]:
    """The short values in the columns that are named like an answer, in a form in which they can be sought."""
    answers = []
    for name, value in group.columns.items():
        if not ANSWER_COLUMN.search(name) or not isinstance(value, str | int | float):
            continue
        answer = str(value).rpartition("####")[2]  # GSM8K's follows its worked solution
        if len(answer) <= _MAX_ANSWER_CHARACTERS and answer_words(answer).strip():
            answers.append(answer_words(answer))
    return answers


def mentioned(text: str, answers: Iterable[str]) -> set[str]:
    """Those of the answers that are anywhere in the text."""
    words = answer_words(text)
    return {answer for answer in answers if answer in words}


def ends_on(text: str, answers: Iterable[str]) -> bool:
    """Whether the text ends on one of the answers. Elsewhere in it, a small number may be there by chance."""
    return answer_words(text[-_END:]).endswith(tuple(answers))


def answer_words(text: str) -> str:
    """In lower case, without tags and punctuation, and with a space on each side of each word."""
    return f" {' '.join(_WORD.findall(_MARKUP.sub(' ', text).lower()))} "
