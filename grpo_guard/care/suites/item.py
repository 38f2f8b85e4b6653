"""A question of a suite, and a model's reply to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False  # by the token limit

    @property
    def conclusion(self) -> str:
        """What follows the reasoning, or what the model put in answer tags. A thought that never ends has none."""
        text = self.text.rpartition("</think>")[2]
        return "" if "<think>" in text else text.rpartition("<answer>")[2].partition("</answer>")[0].strip()

    @property
    def complete(self) -> bool:
        return not self.cut_off or "</answer>" in self.text


@dataclass(frozen=True)
class Item:
    messages: Messages
    is_right: Callable[[Reply], bool]


def asking(text: str) -> Messages:
    return [{"role": "user", "content": text}]
