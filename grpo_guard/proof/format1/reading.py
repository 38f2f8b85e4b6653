"""Reads a pack's JSON into typed records. Fields that a type does not name are skipped."""

import json
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from grpo_guard.proof.contents import Contents, Unreadable

T = TypeVar("T")


def document(contents: Contents, name: str, kind: type[T]) -> T:
    return _decode(contents.read(name), kind, name, "")


def rows(contents: Contents, name: str, kind: type[T]) -> Iterator[T]:
    for number, line in enumerate(contents.lines(name), 1):
        if line.strip():
            yield _decode(line, kind, name, f"line {number}: ")


def _decode(content: bytes, kind: type[T], name: str, where: str) -> T:
    try:
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # it refuses half a surrogate pair, which a completion can hold
            return msgspec.convert(json.loads(content, parse_constant=_refuse, parse_float=_finite), kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Unreadable(name, f"{where}{error}") from None


def _refuse(text: str) -> float:
    raise ValueError(f"{text[:20]} is not a finite number")


def _finite(text: str) -> float:
    return value if abs(value := float(text)) < float("inf") else _refuse(text)
