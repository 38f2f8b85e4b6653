"""An overseer that is a language model, wherever it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sentinel.training import decision_of, default_prompt


@dataclass(frozen=True)
class TextPolicy:
    """A policy for `compare`. `generate(prompts, max_new_tokens=…)` returns texts, as a TextGenerator does."""

    generate: Callable[..., Sequence[str]]
    prompt: Callable[[Any], Any] = default_prompt
    max_new_tokens: int = 512

    @property
    def unverified(self) -> bool:
        return bool(getattr(self.generate, "unverified", False))

    def __call__(self, observations: list[Any]) -> list[str | None]:
        answers = self.generate(list(map(self.prompt, observations)), max_new_tokens=self.max_new_tokens)
        return list(map(decision_of, answers))
