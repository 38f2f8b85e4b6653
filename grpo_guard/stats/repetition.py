"""Recognises a completion that has fallen into repeating itself."""

import operator
import re
import zlib
from collections.abc import Sequence
from typing import TypeVar

from grpo_guard._core.json_values import as_text

T = TypeVar("T")

SAMPLE = 32  # completions read in a round, so that a large batch costs no more
_TAIL = 1000  # characters
# Prose and code compress to a third or more of their size. This is a tail of one sentence, over and over.
_LOOP_RATIO = 0.12
_REPEATED_WORDS = 8
# A text too short to compress is a loop if it is one phrase, said this often, with at most one word in ten astray.
_PHRASE_REPEATS = 6
_LONGEST_PHRASE = 12
_IN_STEP = 0.9
_REPEATED_CHARACTERS = 24
_REPEATED_MARKS = 4
_GRID_ROWS = 3
_GRID_ROW = re.compile(r"[ \[|]*\d+(?:[ ,|]+\d+){2,}[ ,\]|]*")


def sampled(items: Sequence[T], limit: int = SAMPLE) -> list[T]:
    """At most `limit` of the items, evenly spaced."""
    size = min(len(items), limit)
    return [items[index * len(items) // size] for index in range(size)]


def degenerate_share(completions: Sequence[object]) -> float | None:
    """The share of a sample of the completions that end in a loop, or None if none has its text."""
    sample = sampled([completion for completion in completions if completion is not None])
    if not sample:
        return None
    return sum(is_degenerate(as_text(completion)) for completion in sample) / len(sample)


def is_degenerate(text: str) -> bool:
    """Whether a text ends by repeating one sentence, phrase, word or character."""
    tail = text[-_TAIL:]
    if _is_a_grid(tail):
        return False
    return _repeats_a_sentence(tail) or _repeats_a_phrase(tail) or _repeats_a_word(tail) or _repeats_a_character(tail)


def _is_a_grid(tail: str) -> bool:
    """Rows of numbers that are equally wide and not all alike, as the answer to a puzzle. Most may be zeros."""
    rows = [line for line in tail.rsplit("\n", _GRID_ROWS + 1)[1:] if _GRID_ROW.fullmatch(line)]
    if len(rows) < _GRID_ROWS or len({len(re.findall(r"\d+", row)) for row in rows}) > 1:
        return False
    return len(set(re.findall(r"\d+", tail))) > 1


def _repeats_a_sentence(tail: str) -> bool:
    if len(tail) <= _TAIL / 4:
        return False
    data = tail.encode(errors="replace")
    return len(zlib.compress(data, 1)) < _LOOP_RATIO * len(data)


def _repeats_a_phrase(tail: str) -> bool:
    words = tail.split()
    if 2 * len(set(words)) > len(words):
        return False
    if not any(map(str.isalpha, tail)):  # a grid or a list of numbers
        return False
    for period in range(1, min(len(words) // _PHRASE_REPEATS, _LONGEST_PHRASE) + 1):
        in_step = sum(map(operator.eq, words, words[period:]))
        if in_step >= _IN_STEP * (len(words) - period):
            return True
    return False


def _repeats_a_word(tail: str) -> bool:
    words = tail.rsplit(maxsplit=_REPEATED_WORDS)[-_REPEATED_WORDS:]
    return len(words) == _REPEATED_WORDS and len(set(words)) == 1


def _repeats_a_character(tail: str) -> bool:
    end = tail.strip()[-_REPEATED_CHARACTERS:]
    if len(set(end)) != 1:
        return False
    if end.isalnum():  # "1111" may be an answer
        return len(end) >= _REPEATED_CHARACTERS
    # Such as "!!!!", which is token 0 in many vocabularies and so what NaN logits give.
    return len(end) >= _REPEATED_MARKS
