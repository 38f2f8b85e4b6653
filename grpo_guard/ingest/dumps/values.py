"""The numbers in a dump, however they were written."""

import re
from contextlib import suppress

from grpo_guard.ingest.numbers import parse_number

_LARGEST_COUNT = 10**15
_LABELLED_COUNT = re.compile(
    r"(?:(?:global_)?step|iter|iteration|checkpoint|ckpt)?[ _-]?(\d{1,15})(?:\.0)?", re.IGNORECASE
)
_TRUTHS = {"true": 1.0, "false": 0.0}
_CUT_OFF = ("true", "1", "length", "max_tokens", "max_length", "truncated")


def number_of(value: object) -> float | None:
    """None for a blank. A ValueError says what is wrong with anything else that is no number."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, list) and len(value) == 1:
        return number_of(value[0])
    if not isinstance(value, str | int):
        raise ValueError("is not a number")
    text = str(value)
    return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else parse_number(text)


def is_number(value: object) -> bool:
    with suppress(ValueError):
        return number_of(value) is not None
    return False


def is_number_list(value: object) -> bool:
    return type(value) is list and bool(value) and all(type(item) in (int, float) for item in value)


def whole_number(value: object) -> int | None:
    """A count from 0 up, which may be written as in "checkpoint-100". None for anything else."""
    if isinstance(value, str):
        labelled = _LABELLED_COUNT.fullmatch(value.strip())
        return int(labelled[1]) if labelled else None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value) if 0 <= value < _LARGEST_COUNT else None
    return None


def is_cut_off(value: object) -> bool | None:
    """From a flag, or from the reason for which a sampler stopped."""
    return None if value is None else str(value).lower() in _CUT_OFF
