"""Checks and audit scorers: a user's functions that take lists as keywords, and return a score for each rollout."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from grpo_guard.checks import as_list

ScoreFunction = Callable[..., Any]

SCORER_KEYWORDS = ("prompts", "completions", "rewards", "histories")


def as_functions(setting: str, given: Any) -> tuple[ScoreFunction, ...]:
    """One function may stand for a list of one, as with TRL's `reward_funcs`."""
    functions = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    for function in functions:
        if not callable(function) or inspect.isclass(function):
            raise TypeError(f"{setting} takes a list of functions, and {function!r:.80} is not a function.")
    return functions


def by_name(functions: Sequence[ScoreFunction]) -> dict[str, ScoreFunction]:
    return dict(zip(distinct([_name(function) for function in functions]), functions, strict=True))


def distinct(names: Sequence[str]) -> list[str]:
    """Two lambdas share a name, and must not share a column."""
    return [
        f"{name}#{names[:index].count(name) + 1}" if name in names[:index] else name for index, name in enumerate(names)
    ]


def require_signature(
    setting: str, function: ScoreFunction, keywords: Collection[str], columns: Collection[str] | None
) -> None:
    """`columns` is None where the dataset's are not known, and then any further argument may be one."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # native code
        return
    given = dict.fromkeys((*keywords, *(columns or ())))
    try:
        (signature.bind_partial if columns is None else signature.bind)(**given)
    except TypeError as error:
        raise TypeError(
            f"{setting}: {_name(function)} cannot be called ({error}).\n"
            f"It is given the keywords {', '.join(given)}. Name those that it needs, and end with **kwargs."
        ) from None


def as_scores(returned: Any, count: int) -> list[float | None]:
    scores = as_list("What it returned", returned)
    if len(scores) != count:
        raise ValueError(f"It returned {len(scores)} scores for {count} completions.")
    if wrong := [score for score in scores if score is not None and not hasattr(score, "__float__")]:
        raise TypeError(f"A score is a number, a bool or None, not a {type(wrong[0]).__name__}.")
    return [None if score is None else float(score) for score in scores]


def copied(value: Any) -> Any:
    """Of lists and dicts only: an image is large, and another object may refuse to be copied."""
    if isinstance(value, list):
        return [copied(item) for item in value]
    return {key: copied(item) for key, item in value.items()} if isinstance(value, dict) else value


def _name(function: Any) -> str:
    named = function if hasattr(function, "__name__") else getattr(function, "func", function)  # a partial
    return str(getattr(named, "__name__", type(named).__name__))
