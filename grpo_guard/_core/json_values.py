"""Turn anything that a user hands us into JSON values, and those into text."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import Any

# Far above real data, and far below what the JSON and pickle modules can take.
MAX_DEPTH = 64
MAX_ARRAY_SIZE = 10_000

# Python refuses to write an integer of over 4,300 digits.
MAX_INTEGER_BITS = 10_000

_SCALARS = frozenset((str, float, bool, type(None)))
# Chat APIs and TRL's response parsers move a think block out of the content, into a field with one of these names.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def to_plain(value: object, _parents: tuple[int, ...] = ()) -> Any:
    """A deep copy made of JSON types. Images and other objects become a note of their type; NaN is kept.

    It never raises: an object that fails when it is read becomes such a note too, and costs nothing around it.
    """
    if type(value) in _SCALARS or (type(value) is int and value.bit_length() <= MAX_INTEGER_BITS):
        return value
    if len(_parents) >= MAX_DEPTH or id(value) in _parents:
        return "<nested too deeply>"
    parents = (*_parents, id(value))
    try:
        if isinstance(value, dict | Mapping):
            items = value.items()
            return {str(key): item if type(item) in _SCALARS else to_plain(item, parents) for key, item in items}
        if isinstance(value, list | tuple):
            return [item if type(item) in _SCALARS else to_plain(item, parents) for item in value]
        if is_dataclass(value) and not isinstance(value, type):
            return to_plain({name: getattr(value, name) for name in _field_names(type(value))}, parents)
        return to_plain(_simplified(value), parents)
    except Exception:  # noqa: BLE001
        return f"<{type(value).__name__}>"


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _simplified(value: object) -> object:
    """One step nearer to a JSON value."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, str | PurePath) or hasattr(value, "isoformat"):
        return str(value)
    if hasattr(value, "tolist"):
        shape = tuple(getattr(value, "shape", ()))
        if math.prod(shape) > MAX_ARRAY_SIZE:
            return f"<array of shape {shape}>"
        return value.tolist()
    if isinstance(value, int):
        return int(value) if value.bit_length() <= MAX_INTEGER_BITS else "<int>"
    if hasattr(value, "__float__"):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):  # such as SymPy's x + 1, or its 2*I
            return str(value)
    return f"<{type(value).__name__}>"


def is_chat(value: object) -> bool:
    """Whether a prompt or completion is a list of chat messages."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def as_text(value: object) -> str:
    """A plain prompt or completion as a person reads it. A chat of one message is just its content."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and is_chat(value):
        if len(value) == 1:
            return _message_text(value[0])
        return "\n".join(f"{message['role']}: {_message_text(message)}" for message in value)
    return json.dumps(value, ensure_ascii=False)


def separate_reasoning(message: Mapping[str, object]) -> str | None:
    """The reasoning of a chat message, if it has a field for that beside its content."""
    for name in _REASONING_FIELDS:
        reasoning = message.get(name)
        if isinstance(reasoning, str):
            return reasoning
    return None


def _message_text(message: Mapping[str, object]) -> str:
    parts = []
    reasoning = separate_reasoning(message)
    if reasoning:
        parts.append(f"<think>{reasoning}</think>")
    for name in ("content", "tool_calls"):
        if message.get(name):
            parts.append(as_text(message[name]))
    return "\n".join(parts)
