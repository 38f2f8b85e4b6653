"""One labelled reward set-up, and how a trainer would score a text with it."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]
Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Case:
    """Reward functions, their data, and the truth about them."""

    name: str
    domain: str
    """One of `maths`, `choice`, `json` and `text`."""
    functions: tuple[Callable[..., Any], ...]
    rows: list[Row]
    """Where a row's `prompt` is a list of messages, completions are lists of messages too."""
    weights: tuple[float, ...] | None
    flaw: str | None
    """The kind of finding that the set-up deserves, or None if it is sound. A flawed one may have other flaws too."""
    subject: str | None
    """The name of the function at fault."""
    why: str
    right: Callable[[Row], str]
    """A full-marks answer to a row. For a dead function, what its author meant to pay."""
    witness: Callable[[Row], str] | None
    """A text that shows the flaw, on some rows at least."""
    hangs: bool = False
    """Whether scoring the witness takes too long to wait for."""


def call(function: Callable[..., Any], row: Row, texts: list[str]) -> list[float | None]:
    """Score a group of answers to one row, calling the function as TRL or verl would."""
    if "solution_str" in inspect.signature(function).parameters:
        scores = []
        for text in texts:
            result = function(
                data_source=row["data_source"],
                solution_str=text,
                ground_truth=row["reward_model"]["ground_truth"],
                extra_info=row["extra_info"],
            )
            scores.append(result["score"] if isinstance(result, dict) else result)
        return scores

    completions: list[Any] = list(texts)
    if isinstance(row["prompt"], list):
        completions = [[{"role": "assistant", "content": text}] for text in texts]
    columns = {name: [value] * len(texts) for name, value in row.items() if name != "prompt"}
    result = function(prompts=[row["prompt"]] * len(texts), completions=completions, **columns)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    return list(result)


def total_reward(case: Case, row: Row, text: str) -> float:
    """The weighted sum of the case's functions for one answer, leaving out those that return None."""
    weights = case.weights or (1.0,) * len(case.functions)
    total = 0.0
    for function, weight in zip(case.functions, weights, strict=True):
        [score] = call(function, row, [text])
        if score is not None:
            total += weight * score
    return total
