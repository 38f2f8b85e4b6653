"""Runs the user's independent checks on a sample of this rank's rollouts, and leaves no trace in the training."""

import asyncio
import copy
import inspect
import math
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

import torch

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import ScoreFunction, by_name
from grpo_guard.adapters.trl.capture import RewardBatch
from grpo_guard.adapters.trl.dialects import is_swift
from grpo_guard.adapters.trl.eval_context import preserve_rng_and_mode
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.swift import SAMPLE_KEYWORDS
from grpo_guard.config import GuardSettings
from grpo_guard.records import Rollout
from grpo_guard.rewards.calling import exit_as_error, ignore, in_time, own_loop
from grpo_guard.rewards.functions import as_scores, copied, require_signature

_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_COLUMNS = ("prompt", "completion", "completion_ids")


def require_independent(trainer: GRPOTrainer, checks: Sequence[ScoreFunction], columns: Sequence[str] | None) -> None:
    """Raise for a check that the model is trained on, or that cannot be called with these columns of the dataset."""
    trained_on = []
    # ms-swift has one more weight, for the reward of its environment.
    for function, weight in zip(trainer.reward_funcs, trainer.reward_weights, strict=False):
        if weight:
            trained_on.append(function)
    keywords = list(_KEYWORDS)
    # Older TRL has only the second.
    if getattr(trainer, "environment_factories", None) or getattr(trainer, "environments", None):
        keywords.append("environments")
    if is_swift(trainer):
        keywords += SAMPLE_KEYWORDS
    for name, check in by_name(checks).items():
        if isinstance(check, torch.nn.Module):
            raise TypeError(f"checks: {name} is a model. Wrap it in a function that takes completions and **kwargs.")
        if check in trained_on:
            raise ValueError(f"checks: {name} is also a reward function, so it is not independent of the training.")
        require_signature("checks", check, keywords, columns)


def with_checks(
    trainer: GRPOTrainer, settings: GuardSettings, batch: RewardBatch, rollouts: Sequence[Rollout], faults: FaultLog
) -> list[Rollout]:
    """The batch's rollouts, a sample of them with their scores from the checks.

    A check that fails gives None for this round. Every rank calls each check once, with as many rollouts.
    """
    wanted = math.ceil(settings.check_samples / trainer.accelerator.num_processes)
    rng = random.Random(f"{trainer.state.global_step} {trainer.args.process_index}")
    chosen = _evenly_spaced(len(rollouts), wanted, rng)
    scores = score_rollouts(trainer, by_name(settings.checks), batch, chosen, faults)
    checked = list(rollouts)
    for number, index in enumerate(chosen):
        checks = {name: values[number] for name, values in scores.items()}
        checked[index] = replace(rollouts[index], checks=checks)
    return checked


def score_rollouts(
    trainer: GRPOTrainer,
    functions: Mapping[str, ScoreFunction],
    batch: RewardBatch,
    chosen: Sequence[int],
    faults: FaultLog,
) -> dict[str, list[float | None]]:
    """Call functions with TRL's reward signature on some of a batch's rollouts, and leave no trace in the trainer.

    Args:
        trainer: Gives the functions its state and its environments, as it does its reward functions.
        functions: By name. They may be async.
        batch: The rollouts of this rank.
        chosen: The positions in `batch` of those to score.
        faults: Where a function that fails is recorded. Its scores are then None.

    Returns:
        Each function's scores, in the order of `chosen`.
    """
    scores: dict[str, list[float | None]] = {}
    waiting: dict[str, Future[object]] = {}
    with preserve_rng_and_mode(trainer):
        for name, function in functions.items():
            scores[name] = [None] * len(chosen)
            with faults.shield(f"running the check {name}"), exit_as_error():
                returned = function(**_arguments(trainer, batch, chosen))
                if inspect.isawaitable(returned):
                    # The trainer's loop if it has one, since a client that a reward function shares is bound to it.
                    loop = getattr(trainer, "async_loop", None) or own_loop()
                    waiting[name] = asyncio.run_coroutine_threadsafe(in_time(returned), loop)
                else:
                    scores[name] = as_scores(returned, len(chosen))
        for name, future in waiting.items():
            with faults.shield(f"running the check {name}"):
                scores[name] = as_scores(future.result(), len(chosen))
    return scores


def _evenly_spaced(count: int, wanted: int, rng: random.Random) -> list[int]:
    """Positions that reach as many groups as possible. Each rollout has the same chance."""
    wanted = min(wanted, count)
    offset = rng.randrange(count)
    return [(number * count + offset) // wanted for number in range(wanted)]


def _arguments(trainer: GRPOTrainer, batch: RewardBatch, chosen: Sequence[int]) -> dict[str, object]:
    """What TRL gives a reward function, as copies. Its two loggers expect whole batches, so here they do nothing."""
    arguments: dict[str, object] = {}
    for name in batch.inputs[0]:
        if name not in _NOT_COLUMNS:
            arguments[name] = [copied(batch.inputs[index].get(name)) for index in chosen]
    generated = {"prompts": batch.prompts, "completions": batch.completions, "completion_ids": batch.completion_ids}
    for name, values in generated.items():
        arguments[name] = [copied(values[index]) for index in chosen]
    environments = getattr(trainer, "environments", None)
    if environments is not None:
        arguments["environments"] = [environments[index] for index in chosen]
    return arguments | {"trainer_state": copy.copy(trainer.state), "log_extra": ignore, "log_metric": ignore}
