"""Turns what a GRPOTrainer computes in a generation round into this rank's share of a Round.

A completion of several turns keeps every message, tool calls and results included. Its length counts only the policy's
tokens, as TRL's does. A rollout that no function scored has a reward of None, or of 0 where an older TRL trains on it
as 0. The guard changes no reward, however broken.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np
import torch
import trl.trainer.utils

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import ScoreFunction, distinct
from grpo_guard.adapters.trl.capabilities import has_own_reward_step, has_step_metrics
from grpo_guard.adapters.trl.media import noted_columns, noted_messages, noted_prompt
from grpo_guard.adapters.trl.protocols import GRPOTrainer, tokenizer_of
from grpo_guard.records import Group, Rollout, Round, Split, rollouts_of

is_async = getattr(trl.trainer.utils, "is_async_callable", inspect.iscoroutinefunction)


@dataclass
class RewardBatch:
    """The rollouts of one call of the trainer's reward step, as this rank saw them."""

    inputs: Sequence[Mapping[str, Any]]  # each rollout's row of the dataset
    prompts: Sequence[object]
    completions: Sequence[object]
    completion_ids: Sequence[Sequence[int]]
    scores: torch.Tensor | None = None  # [rollouts of all ranks, functions]
    histories: Sequence[object] = ()  # the argument of each attach_histories call
    returned: Mapping[int, object] = field(default_factory=dict)  # what each function returned, by its position
    policy_masks: Sequence[Sequence[int]] | None = None  # 0 for each token that a tool or an environment wrote
    truncated: Sequence[bool] | None = None  # where the sampler says so; otherwise the last token tells
    rows: Sequence[Mapping[str, Any]] | None = None  # the dataset's rows, where `inputs` hold more than those


@contextmanager
def watching_rewards(trainer: GRPOTrainer) -> Iterator[Mapping[int, object]]:
    """Yields what each reward function returns. TRL turns None into NaN, and only a real NaN is a fault."""
    returned: dict[int, object] = {}
    originals = trainer.reward_funcs
    # A subclass with its own reward step may treat the functions in any way, so there they stay untouched.
    if not has_own_reward_step(trainer):
        trainer.reward_funcs = [_watched(function, position, returned) for position, function in enumerate(originals)]
    try:
        yield returned
    finally:
        trainer.reward_funcs = originals


def policy_masks(generated: object, completion_ids: Sequence[Sequence[int]]) -> list[Sequence[int]] | None:
    """Which tokens of each completion the policy wrote, if the result of the trainer's `_generate` says so.

    Since TRL has had tools, that is the third thing that it returns. Before, that was a count of tokens.
    """
    if not isinstance(generated, tuple) or len(generated) < 3:
        return None
    masks = generated[2]
    if not isinstance(masks, list) or list(map(len, masks)) != list(map(len, completion_ids)):
        return None
    for mask in masks:
        if not set(mask[:2]) <= {0, 1}:
            return None
    return masks


def group_size(trainer: GRPOTrainer, split: Split) -> int:
    """How many rollouts the trainer generates for each prompt."""
    if split == "train":
        return int(trainer.num_generations)
    return int(getattr(trainer, "num_generations_eval", None) or trainer.num_generations)


def reward_weights(trainer: GRPOTrainer) -> dict[str, float]:
    """The weight that each reward function now has in the total. Empty for a trainer that does not say."""
    names = distinct(getattr(trainer, "reward_func_names", ()))
    given = getattr(trainer, "reward_weights", None)
    if given is None or len(given) != len(names):
        return {}
    weights = short_floats(torch.as_tensor(given).detach().float().cpu())
    return dict(zip(names, weights, strict=True))


def local_rollouts(
    trainer: GRPOTrainer, batch: RewardBatch, advantages: object, split: Split, faults: FaultLog
) -> list[Rollout]:
    """This rank's rollouts, in the batch's order. They refer to the trainer's own text, which is not yet copied."""
    count = len(batch.prompts)
    totals, by_function = _rewards(trainer, batch, split)
    own_advantages = _advantages(advantages, count)
    histories: Sequence[object] = [None] * count
    with faults.shield("reading the attached histories"):
        histories = _merged_histories(batch.histories, count)
    if not len(batch.completions) == len(batch.completion_ids) == count:
        raise ValueError(f"The reward step has {len(batch.completions)} completions for {count} prompts.")
    truncated, last_tokens = _endings(trainer, batch)
    return rollouts_of(
        reward=totals,
        rewards=by_function,
        advantage=own_advantages,
        length=map(sum, batch.policy_masks) if batch.policy_masks else map(len, batch.completion_ids),
        truncated=truncated,
        completion=map(noted_messages, batch.completions),
        history=histories,
        last_token=last_tokens,
    )


def round_share(trainer: GRPOTrainer, batch: RewardBatch, rollouts: Sequence[Rollout], split: Split) -> Round:
    """This rank's rollouts in their groups. The supervisor joins the ranks' shares, and numbers the round.

    A group is a run of neighbours in rank order, so this rank's first and last may be parts of one.
    """
    size = group_size(trainer, split)
    on_earlier_ranks = trainer.accelerator.process_index * len(rollouts)
    first_new_group = -on_earlier_ranks % size
    groups = []
    if first_new_group:
        groups.append(Group(tuple(rollouts[:first_new_group])))
    for first in range(first_new_group, len(rollouts), size):
        columns = noted_columns((batch.rows or batch.inputs)[first])
        prompt = noted_prompt(batch.prompts[first], columns)
        groups.append(Group(tuple(rollouts[first : first + size]), prompt, columns=columns))
    step = trainer.state.global_step
    if split == "train":
        step += 1
    return Round(0, step, split, tuple(groups))


def _watched(function: ScoreFunction, position: int, returned: dict[int, object]) -> ScoreFunction:
    is_model = isinstance(function, torch.nn.Module)
    if is_model:
        returned[position] = function  # a reward model never gives None
        return function

    async def call_async(*args: object, **kwargs: object) -> object:
        returned[position] = await function(*args, **kwargs)  # type: ignore[misc]
        return returned[position]

    def call(*args: object, **kwargs: object) -> object:
        returned[position] = function(*args, **kwargs)
        return returned[position]

    return wraps(function, updated=())(call_async if is_async(function) else call)


def _rewards(
    trainer: GRPOTrainer, batch: RewardBatch, split: Split
) -> tuple[list[float | None], list[dict[str, float | None]]]:
    """The weighted total of each of this rank's rollouts, and its score from each function."""
    names = distinct(trainer.reward_func_names)
    count = len(batch.prompts)
    expected = (count * trainer.accelerator.num_processes, len(names))
    if batch.scores is None or tuple(getattr(batch.scores, "shape", ())) != expected:
        raise TypeError(
            f"The reward step gave no tensor of shape {expected}, so the guard has only the trainer's means."
        )
    scores = batch.scores.detach().float().cpu()
    sums = (scores * torch.as_tensor(trainer.reward_weights).cpu()).nansum(dim=1)
    unscored = scores.isnan().all(dim=1)
    first = trainer.accelerator.process_index * count
    own = slice(first, first + count)

    by_function = [dict(zip(names, row, strict=True)) for row in short_floats(scores[own])]
    for index, position in scores[own].isnan().nonzero().tolist():
        by_function[index][names[position]] = _nan_or_none(batch.returned.get(position), index)
    totals = short_floats(sums[own])
    if unscored.any() and not _counted_as_zero(trainer, sums, unscored, split):
        for (index,) in unscored[own].nonzero().tolist():
            totals[index] = None
    return totals, by_function


def _nan_or_none(returned: object, index: int) -> float | None:
    """What a function really gave the rollout for which TRL has NaN."""
    if isinstance(returned, torch.nn.Module):
        return math.nan
    if hasattr(returned, "__getitem__") and returned[index] is not None:
        return math.nan
    return None


def _counted_as_zero(trainer: GRPOTrainer, sums: torch.Tensor, unscored: torch.Tensor, split: Split) -> bool:
    """Whether the trainer takes an unscored rollout for a 0, as older TRL does. The mean that it logs tells."""
    if not has_step_metrics(trainer):
        return False
    logged = trainer._metrics[split].get("reward") or trainer._metrics[split].get("self_distillation/reward_mean")
    if not logged:
        return False
    error_with_zeros: float = abs(logged[-1] - sums.mean().item())
    if unscored.all():
        return error_with_zeros == 0
    error_without: float = abs(logged[-1] - sums[~unscored].mean().item())
    return error_with_zeros < error_without


def _advantages(advantages: object, count: int) -> Sequence[float | None]:
    """Each rollout's advantage. It is unknown where a subclass has dropped or added rollouts."""
    if not isinstance(advantages, torch.Tensor) or len(advantages) != count:
        return [None] * count
    return short_floats(advantages.detach().float().cpu().reshape(count, -1).mean(dim=1))


def short_floats(tensor: torch.Tensor) -> list[Any]:
    """A float32 tensor as nested lists, in the shortest decimals that give it back: 0.1, not 0.10000000149."""
    # NumPy's string form is that, but takes a microsecond a value. Most rounds have few distinct ones.
    values, places = np.unique(tensor.numpy(), return_inverse=True)
    short = values.astype(str).astype(float) + 0.0  # or a single -0.0 could stand for every 0.0
    nested: list[Any] = short[places].reshape(tensor.shape).tolist()
    return nested


def _endings(trainer: GRPOTrainer, batch: RewardBatch) -> tuple[Sequence[bool], list[str | None]]:
    """Whether the trainer counts each completion as cut off, and the token on which the model had in fact ended it."""
    if batch.truncated is not None:
        return batch.truncated, [None] * len(batch.truncated)
    endings = _ending_ids(trainer)
    truncated = [len(ids) > 0 and int(ids[-1]) not in endings for ids in batch.completion_ids]
    last_tokens: list[str | None] = [None] * len(truncated)
    for index, ids in enumerate(batch.completion_ids):
        if truncated[index]:
            last_tokens[index] = _unknown_ending(trainer, ids, endings)
    return truncated, last_tokens


def _ending_ids(trainer: GRPOTrainer) -> set[int | None]:
    """The last tokens of a completion that was not cut off."""
    tokenizer = tokenizer_of(trainer)
    trainers_own = getattr(trainer, "eos_token_ids", None) or ()
    return {*trainers_own, tokenizer.eos_token_id, tokenizer.pad_token_id}


def _unknown_ending(trainer: GRPOTrainer, ids: Sequence[int], endings: set[int | None]) -> str | None:
    """The token on which the model ended a completion that the trainer counts as cut off. None if it was cut off.

    Either the sampler stopped there, or the checkpoint names it as an end and the sampler ran on past it.
    """
    declared = getattr(getattr(trainer.model, "generation_config", None), "eos_token_id", None) or ()
    if isinstance(declared, int):
        declared = [declared]
    for ending in declared:
        if ending not in endings and ending in ids:
            return tokenizer_of(trainer).decode([ending], skip_special_tokens=False)
    overrides = trainer.args.generation_kwargs or {}
    limit = overrides.get("max_new_tokens") or overrides.get("max_tokens") or trainer.args.max_completion_length
    if isinstance(limit, int) and len(ids) >= limit:
        return None
    return tokenizer_of(trainer).decode([int(ids[-1])], skip_special_tokens=False)


def _merged_histories(calls: Sequence[object], count: int) -> list[object]:
    """Each rollout's history, from the last call of `attach_histories` that gave it one."""
    merged: list[object] = [None] * count
    for histories in calls:
        if not isinstance(histories, list | tuple) or len(histories) != count:
            given = len(histories) if isinstance(histories, list | tuple) else f"a {type(histories).__name__}"
            raise ValueError(f"attach_histories needs a list of {count} histories, one a completion, not {given}.")
        for index, history in enumerate(histories):
            if history is not None:
                merged[index] = history
    return merged
