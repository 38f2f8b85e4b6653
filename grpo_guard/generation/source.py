"""What every source of text offers, and how to learn that one with unverified weights was asked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from grpo_guard.generation.request import Completion, Prompt, Sampling

SourceKind = Literal["trainer", "engine", "server"]


@runtime_checkable
class Source(Protocol):
    """Something that completes prompts: a trainer's model, a vLLM engine or a server."""

    @property
    def kind(self) -> SourceKind:
        """Where the weights are."""

    @property
    def takes_chat(self) -> bool:
        """False if it is known to have no chat template, so that it takes only text."""

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Completion]:
        """One completion for each prompt, in their order. `seeds` has one for each too."""


def require_source(generator: object) -> Source:
    """The source inside a `TextGenerator`. Anything else that a user has passed for one raises TypeError."""
    source = getattr(generator, "_source", None)
    if not isinstance(source, Source):
        raise TypeError(f"A generator must be a grpo_guard.TextGenerator, not {type(generator).__name__}.")
    return source


def is_unverified(source: Source) -> bool:
    """Whether it answers from weights that the guard did not put there."""
    return source.kind != "trainer"


@dataclass(eq=False)
class UnverifiedUse:
    """Whether unverified weights answered anything while `watch_unverified_use` was open."""

    seen: bool = False


# Not a context variable: the watched function may hand its calls to a thread pool, where that would be unset.
_open_watches: list[UnverifiedUse] = []


@contextmanager
def watch_unverified_use() -> Iterator[UnverifiedUse]:
    """Put a user's function inside, to learn whether its scores may rest on unverified weights."""
    watch = UnverifiedUse()
    _open_watches.append(watch)
    try:
        yield watch
    finally:
        _open_watches.remove(watch)


def note_unverified_use() -> None:
    """Tell the open watches, from any thread, that unverified weights have answered."""
    for watch in _open_watches.copy():
        watch.seen = True
