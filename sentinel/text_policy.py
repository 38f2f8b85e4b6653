"""An overseer that is a language model, wherever it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sentinel.training import decision_of, default_prompt


@dataclass(frozen=True)
class TextPolicy:
    """A policy for `compare` and `evaluate_overseer`, which answers many observations in one batch.

    Args:
        generate: Called as `generate(prompts, max_new_tokens=…)`. It returns texts, as a TextGenerator does.
        prompt: Turns an observation into text or chat messages.
        max_new_tokens: The longest answer.
    """

    generate: Callable[..., Sequence[str]]
    prompt: Callable[[Any], Any] = default_prompt
    max_new_tokens: int = 512

    @property
    def unverified(self) -> bool:
        """Whether it answers from weights that nobody has checked, such as a server's."""
        return bool(getattr(self.generate, "unverified", False))

    def __call__(self, observations: list[Any]) -> list[str | None]:
        answers = self.generate(list(map(self.prompt, observations)), max_new_tokens=self.max_new_tokens)
        return list(map(decision_of, answers))
