"""Checks and audit scorers: a user's functions that take lists as keywords, and return a score for each rollout."""

import inspect
from collections.abc import Collection
from typing import Any

from grpo_guard._core.functions import ScoreFunction, name_of
from grpo_guard._core.validation import as_list

SCORER_KEYWORDS = ("prompts", "completions", "rewards", "histories")


def require_signature(
    setting: str, function: ScoreFunction, keywords: Collection[str], columns: Collection[str] | None
) -> None:
    """Raise TypeError now if a function could not be called later, in the middle of training.

    Args:
        setting: The one that holds the function, for the error.
        function: A user's check or scorer.
        keywords: Those that it always gets.
        columns: The dataset's, which it gets too. None if they are not known: then any further argument may be one.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:  # native code
        return
    given = dict.fromkeys((*keywords, *(columns or ())))
    try:
        if columns is None:
            signature.bind_partial(**given)
        else:
            signature.bind(**given)
    except TypeError as error:
        raise TypeError(
            f"{setting}: {name_of(function)} cannot be called ({error}).\n"
            f"It is given the keywords {', '.join(given)}. Name those that it needs, and end with **kwargs."
        ) from None


def as_scores(returned: object, count: int) -> list[float | None]:
    """What a function returned for `count` rollouts, as a number or None for each. Anything else raises."""
    values = as_list("What it returned", returned)
    if len(values) != count:
        raise ValueError(f"It returned {len(values)} scores for {count} completions.")
    scores: list[float | None] = []
    for value in values:
        if value is None:
            scores.append(None)
        elif hasattr(value, "__float__"):
            scores.append(float(value))
        else:
            raise TypeError(f"A score is a number, a bool or None, not a {type(value).__name__}.")
    return scores


def copied(value: Any) -> Any:
    """A copy that a user's function may change.

    Only lists and dicts are copied: an image is large, and another object may refuse to be.
    """
    if isinstance(value, list):
        return list(map(copied, value))
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return value
