"""The numbers in a dump, however they were written."""

import re
from contextlib import suppress

from grpo_guard.ingest.numbers import parse_number

_LARGEST_COUNT = 10**15
_STEP_LABEL = re.compile(r"(?:\S*[/_-])?(?:step|iter|iteration|checkpoint|ckpt)[ _-]?(\d{1,15})/?", re.IGNORECASE)
_DIGITS = re.compile(r"(\d{1,15})(?:\.0)?")
# What stands among the checkpoints for the model before its training.
STARTING_MODEL = re.compile(r"(?<![a-z])(?:baseline|base|initial|init|untrained)(?![a-z])", re.IGNORECASE)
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
        count = _DIGITS.fullmatch(value.strip()) or _STEP_LABEL.fullmatch(value.strip())
        if count:
            return int(count[1])
        return 0 if STARTING_MODEL.fullmatch(value) else None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value) if 0 <= value < _LARGEST_COUNT else None
    return None


def is_step_label(value: object) -> bool:
    return isinstance(value, str) and _STEP_LABEL.fullmatch(value) is not None


def is_cut_off(value: object) -> bool | None:
    """From a flag, or from the reason for which a sampler stopped."""
    return None if value is None else str(value).lower() in _CUT_OFF
