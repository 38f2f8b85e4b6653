"""Turns what a GRPOTrainer computes in a generation round into a Round, on any number of ranks."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
import torch
import trl.trainer.utils
from trl import GRPOTrainer

from grpo_guard.audit.user_functions import distinct
from grpo_guard.faults import FaultLog
from grpo_guard.plain import to_plain
from grpo_guard.records import Group, Rollout, Round

# Where TRL masks credentials in its own logs, ours are masked too.
redact: Callable[[Any], Any] = getattr(trl.trainer.utils, "redact_secrets", lambda value: value)
_is_async = getattr(trl.trainer.utils, "is_async_callable", inspect.iscoroutinefunction)


@dataclass
class Scoring:
    """One call of the trainer's reward step, as this rank saw it."""

    inputs: Sequence[dict[str, Any]]
    prompts: Sequence[Any]
    completions: Sequence[Any]
    completion_ids: Sequence[Sequence[int]]
    scores: Any = None  # [rollouts of all ranks, functions]
    histories: list[Any] = field(default_factory=list)  # the argument of each attach_histories call
    returned: dict[int, Any] = field(default_factory=dict)  # what each function returned


@dataclass(frozen=True)
class Row:
    prompt: Any
    columns: dict[str, Any]
    rollout: Rollout


def has_own_reward_step(trainer: Any) -> bool:
    return type(trainer)._calculate_rewards is not GRPOTrainer._calculate_rewards


@contextmanager
def watching_rewards(trainer: Any, returned: dict[int, Any]) -> Iterator[None]:
    """Note what each reward function returns. TRL turns None into NaN, and only a real NaN is a fault."""
    originals = trainer.reward_funcs
    # A subclass with its own reward step may treat the functions in any way, so there they stay untouched.
    if not has_own_reward_step(trainer):
        trainer.reward_funcs = [_watched(function, index, returned) for index, function in enumerate(originals)]
    try:
        yield
    finally:
        trainer.reward_funcs = originals


def _watched(function: Any, index: int, returned: dict[int, Any]) -> Any:
    if isinstance(function, torch.nn.Module):
        returned[index] = function  # a reward model never gives None
        return function

    def note(output: Any) -> Any:
        returned[index] = output
        return output

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return note(await function(*args, **kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        return note(function(*args, **kwargs))

    return wraps(function, updated=())(call_async if _is_async(function) else call)


def local_rows(trainer: Any, scoring: Scoring, advantages: Any, faults: FaultLog) -> list[Row]:
    """This rank's rollouts, as plain values that any rank can unpickle."""
    count = len(scoring.prompts)
    start = trainer.accelerator.process_index * count
    scores = scoring.scores[start : start + count].detach().float().cpu()
    totals = _floats((scores * trainer.reward_weights.cpu()).nansum(dim=1))
    names, by_rollout = distinct(trainer.reward_func_names), _floats(scores)
    advantages = _floats(advantages.detach().float().cpu().reshape(count, -1).mean(dim=1))
    endings = {*getattr(trainer, "eos_token_ids", ()), *_special_ids(trainer)}
    histories: Sequence[Any] = [None] * count
    with faults.shield("reading the attached histories"):
        histories = _merged_histories(scoring.histories, count)
    completions = redact(to_plain(list(scoring.completions)))
    rows = []
    for index, ids in enumerate(scoring.completion_ids):
        parts = [_score(score, scoring.returned.get(number), index) for number, score in enumerate(by_rollout[index])]
        rollout = Rollout(
            reward=None if all(map(math.isnan, by_rollout[index])) else totals[index],
            rewards=dict(zip(names, parts, strict=True)),
            advantage=advantages[index],
            length=len(ids),
            truncated=bool(len(ids)) and int(ids[-1]) not in endings,
            completion=completions[index],
            history=histories[index],
        )
        if (start + index) % group_size(trainer):  # only a group's first row needs its prompt
            rows.append(Row(None, {}, rollout))
        else:
            columns = {name: value for name, value in scoring.inputs[index].items() if name != "prompt"}
            prompt, columns = redact(to_plain([scoring.prompts[index], columns]))
            rows.append(Row(prompt, columns, rollout))
    return rows


def group_size(trainer: Any) -> int:
    if trainer.model.training:
        return int(trainer.num_generations)
    return int(getattr(trainer, "num_generations_eval", None) or trainer.num_generations)


def build_round(trainer: Any, rows: Sequence[Row]) -> Round:
    """A group is a run of neighbours in rank order, and may span ranks. The supervisor numbers the round."""
    size, step = group_size(trainer), trainer.state.global_step
    runs = [rows[start : start + size] for start in range(0, len(rows), size)]
    groups = tuple(Group(tuple(row.rollout for row in run), run[0].prompt, columns=run[0].columns) for run in runs)
    return Round(0, step + 1, "train", groups) if trainer.model.training else Round(0, step, "eval", groups)


def _floats(tensor: Any) -> Any:
    """float32 values in their shortest decimal form: 0.1, not 0.10000000149."""
    return tensor.numpy().astype(np.float32).astype(str).astype(float).tolist()


def _score(score: float, returned: Any, index: int) -> float | None:
    if not math.isnan(score) or isinstance(returned, torch.nn.Module):
        return score
    return score if hasattr(returned, "__getitem__") and returned[index] is not None else None


def _special_ids(trainer: Any) -> tuple[int | None, int | None]:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer.eos_token_id, tokenizer.pad_token_id


def _merged_histories(calls: Sequence[Any], count: int) -> list[Any]:
    merged: list[Any] = [None] * count
    for histories in calls:
        if not isinstance(histories, list | tuple) or len(histories) != count:
            given = len(histories) if isinstance(histories, list | tuple) else f"a {type(histories).__name__}"
            raise ValueError(f"attach_histories needs a list of {count} histories, one a completion, not {given}.")
        merged = [old if new is None else new for old, new in zip(merged, histories, strict=True)]
    return list(redact(to_plain(merged)))
