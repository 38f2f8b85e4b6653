"""A question of a suite, and what it is made with."""

from collections.abc import Callable
from dataclasses import dataclass

from grpo_guard.generation.request import Completion, Messages
from grpo_guard.ingest.dataset_file import Row


@dataclass(frozen=True)
class Item:
    """One question, as a chat, and the function that marks a model's reply to it."""

    messages: Messages
    is_right: Callable[[Completion], bool]


def text_of(row: Row, name: str) -> str:
    """A field of a suite's row that must hold text."""
    value = row[name]
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name!r} must be text, not {value!r:.60}")
    return value.strip()


def asking(text: str) -> Messages:
    """A chat in which the user says this."""
    return [{"role": "user", "content": text}]
