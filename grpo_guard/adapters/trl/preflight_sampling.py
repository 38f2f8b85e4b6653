"""Has a trainer generate and score a few rounds through its own methods, and then be as if it had not."""

import asyncio
import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from itertools import cycle, islice
from statistics import median
from typing import Any, cast

import torch
from accelerate.utils import gather_object

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import ScoreFunction, distinct
from grpo_guard.adapters.trl import capture, sampling
from grpo_guard.adapters.trl.eval_context import evaluating, preserve_rng_and_mode
from grpo_guard.adapters.trl.own_model import OwnModel
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.rounds import RoundCapture
from grpo_guard.adapters.trl.step_reader import StepReader
from grpo_guard.config import GuardSettings
from grpo_guard.probes.first_rounds import FITTING_SHARE, FirstRounds, cut_off_share
from grpo_guard.records import Group, Round, StepMetrics
from grpo_guard.rewards.functions import as_scores, copied
from grpo_guard.rewards.inspection import state_restored
from grpo_guard.rewards.time_limit import call_within
from grpo_guard.run.supervisor import joined_shares

# What a round appends to, or changes in place. All else that it changes, it assigns.
_GROWING = ("_metrics", "_logs", "_textual_logs", "_pending_extra_logs", "_pending_metrics", "state", "control")
_USERS_OBJECTS = ("reward_funcs", "tool", "environment", "rollout_func")
_LARGEST_BUFFER_COPIED = 2**20
# Past this time, sampling ends as soon as the detectors have the groups that they need.
_SAMPLING_SECONDS = 60.0
_FEWEST_GROUPS = 8
# A backward pass costs about two forward passes, and checkpointed activations one more.
_PASSES_AN_UPDATE = 3
# If most completions are cut off, a few are sampled again with so many times the limit, to find one that fits.
_LONGER_FACTORS = (4, 16)
_LONGER_PROMPTS = 16
_LONGER_SAMPLES = 2
_LONGER_SECONDS = 15.0


@contextmanager
def untouched(trainer: GRPOTrainer) -> Iterator[None]:
    """Lend a trainer that has not begun to train, with `state.max_steps` set as a reward function would find it.

    Afterwards the trainer, its model, the random generators and the user's functions are as they were.
    """
    attributes = dict(vars(trainer))
    users_objects = list(trainer.reward_funcs)
    for name, value in attributes.items():
        if any(part in name for part in _USERS_OBJECTS):
            users_objects.append(value)
    trainable = [(parameter, parameter.requires_grad) for parameter in trainer.model.parameters()]
    buffers = [(one, one.clone()) for one in trainer.model.buffers() if one.numel() <= _LARGEST_BUFFER_COPIED]
    with preserve_rng_and_mode(trainer), state_restored(users_objects):
        try:
            for name in _GROWING:
                if name in attributes:
                    setattr(trainer, name, copy.deepcopy(attributes[name]))
            trainer.state.max_steps = planned_steps(trainer) or 0
            yield
        finally:
            vars(trainer).clear()
            vars(trainer).update(attributes)
            for parameter, was_trainable in trainable:  # PEFT thaws an adapter whenever it switches to it
                parameter.requires_grad_(was_trainable)
            for buffer, values in buffers:
                buffer.copy_(values)


def planned_steps(trainer: GRPOTrainer) -> int | None:
    """The optimizer steps of the whole run, which a trainer works out only as it begins."""
    args = trainer.args
    if args.max_steps > 0:
        return int(args.max_steps)
    if not hasattr(trainer.train_dataset, "__len__"):
        return None
    rounds = len(trainer.train_dataset) // (args.generation_batch_size // trainer.num_generations)
    steps_an_epoch = max(math.ceil(rounds * _batches_a_round(trainer) / args.gradient_accumulation_steps), 1)
    return math.ceil(float(args.num_train_epochs * steps_an_epoch))


def _batches_a_round(trainer: GRPOTrainer) -> int:
    return int(trainer.args.steps_per_generation * trainer.num_iterations)


def _slowest(seconds: float) -> float:
    """The longest of all ranks' times. Every rank must call it, and so all decide alike."""
    return float(max(gather_object([seconds])))


@dataclass
class _Collector:
    """Takes the supervisor's place for `RoundCapture`. Every rank gets the groups of all."""

    faults: FaultLog = field(default_factory=lambda: FaultLog(is_quiet=True))
    groups: list[Group] = field(default_factory=list)

    def on_round_shares(self, shares: Sequence[Round] | None, group_size: int) -> None:
        by_rank = gather_object([shares])
        if None in by_rank:
            own_faults = self.faults.entries()
            raise RuntimeError(own_faults[0].error if own_faults else "Another rank saw no rollouts.")
        for shares_by_rank in zip(*by_rank, strict=True):
            self.groups += joined_shares(shares_by_rank, group_size).groups


class RoundSampler:
    """Generates and scores a trainer's first rounds. Use it within `untouched`, on every rank.

    Args:
        trainer: It has not begun to train.
        records: Rows of its dataset, the same on every rank.
        call_seconds: How long a reward function may take over one group.

    Attributes:
        errors: The first of each reward function that failed. Its scores were then taken as 0.
    """

    def __init__(self, trainer: GRPOTrainer, records: Sequence[Mapping[str, Any]], call_seconds: float) -> None:
        self._trainer = trainer
        self._records = records
        self._call_seconds = call_seconds
        self.errors: dict[str, Exception] = {}

    def first_rounds(self, groups: int) -> FirstRounds:
        """Sample whole rounds until there are at least `groups` groups, or the time for it is up."""
        trainer = self._trainer
        collector = _Collector()
        reader = StepReader(trainer, sees_phases=True)
        for name, wrapper in RoundCapture(trainer, GuardSettings(), reader).wrappers().items():
            if hasattr(trainer, name):
                setattr(trainer, name, partial(wrapper, collector, getattr(trainer, name)))
        names = distinct(trainer.reward_func_names)
        trainer.reward_funcs = list(map(self._forgiving, names, trainer.reward_funcs))
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        trainer.model.train()

        metrics = StepMetrics(1, weights=capture.reward_weights(trainer))
        round_seconds: list[float] = []
        forward_seconds: list[float] = []
        records = cycle(self._records)
        while len(collector.groups) < groups:
            batch = self._batch(records)
            trainer._step = 0
            trainer._buffered_inputs = None
            with trainer.accelerator.autocast():
                began = self._now()
                trainer._prepare_inputs(batch)
                round_seconds.append(self._now() - began)
                if len(round_seconds) <= 2:  # the second time, kernels are warm
                    forward_seconds = self._forward_passes()
            if len(round_seconds) == 1:
                read = reader.read()
                metrics = replace(
                    metrics, kl=read.kl, sampler_gap=read.sampler_gap, importance_ratio=read.importance_ratio
                )
            if _slowest(sum(round_seconds)) > _SAMPLING_SECONDS and len(collector.groups) >= _FEWEST_GROUPS:
                break

        first = FirstRounds(collector.groups, metrics, self._estimate(round_seconds, forward_seconds))
        if cut_off_share(first.groups) > 1 - FITTING_SHARE:
            with suppress(Exception):  # rollouts with tools, or a length that the memory or the engine cannot hold
                return self._with_longer_limit(first)
        return first

    def _batch(self, records: Iterator[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """This rank's share of a round, as the trainer's own sampler deals it."""
        trainer = self._trainer
        size = trainer.args.per_device_train_batch_size * trainer.args.steps_per_generation
        prompts = math.ceil(size * trainer.accelerator.num_processes / trainer.num_generations)
        of_all_ranks = []
        for record in islice(records, prompts):
            of_all_ranks += [record] * trainer.num_generations
        first = trainer.accelerator.process_index * size
        return [copied(dict(record)) for record in of_all_ranks[first : first + size]]

    def _forward_passes(self) -> list[float]:
        """The loss of each batch of the round, which logs KL. Returns their seconds."""
        trainer = self._trainer
        seconds = []
        for inputs in trainer._buffered_inputs or ():
            began = self._now()
            trainer.compute_loss(trainer.model, inputs)
            seconds.append(self._now() - began)
        return seconds

    def _now(self) -> float:
        device = self._trainer.accelerator.device
        if device.type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def _estimate(self, round_seconds: Sequence[float], forward_seconds: Sequence[float]) -> float | None:
        """The seconds that the whole run should take. None if its number of steps is not known."""
        trainer = self._trainer
        steps = planned_steps(trainer)
        if steps is None:
            return None
        passes = _PASSES_AN_UPDATE
        # transformers has renamed this setting.
        if getattr(trainer.args, "activation_checkpointing", None) or vars(trainer.args).get("gradient_checkpointing"):
            passes += 1
        update = passes * sum(forward_seconds) / len(forward_seconds)
        generation = median(round_seconds[1:] or round_seconds) / _batches_a_round(trainer)
        return float(steps * trainer.args.gradient_accumulation_steps * _slowest(update + generation))

    def _with_longer_limit(self, first: FirstRounds) -> FirstRounds:
        """The rounds, with the lengths that completions reach when they are given more room."""
        trainer = self._trainer
        source = OwnModel(trainer)
        records = list(islice(cycle(self._records), _LONGER_PROMPTS))
        sampling.require_plain_generation(trainer, records, source)
        limit = max(rollout.length or 0 for group in first.groups for rollout in group.rollouts)
        context = getattr(trainer.model.config, "max_position_embeddings", None) or math.inf
        room = context - max(len(source.encode(record["prompt"])) for record in records)
        vars(trainer)["args"] = copy.copy(trainer.args)  # `untouched` puts the original back
        overrides = trainer.args.generation_kwargs or {}
        trainer.args.generation_kwargs = {name: value for name, value in overrides.items() if "max_" not in name}
        for factor in _LONGER_FACTORS:
            longer = int(min(factor * limit, room))
            if longer <= (first.longer_limit or limit):
                break
            trainer.args.max_completion_length = longer
            began = time.perf_counter()
            with evaluating(trainer):
                batches = sampling.sample(trainer, records, _LONGER_SAMPLES, 0, source)
            lengths = gather_object([len(ids) for batch in batches for ids in batch.completion_ids])
            first = replace(first, longer_limit=longer, longer_lengths=lengths)
            have_ended = sum(length < longer for length in lengths) >= FITTING_SHARE * len(lengths)
            if have_ended or _slowest(time.perf_counter() - began) > _LONGER_SECONDS:
                break
        return first

    def _forgiving(self, name: str, function: ScoreFunction) -> ScoreFunction:
        """The function, giving 0 once it has failed. It must neither end the review nor leave other ranks waiting."""
        is_model = isinstance(function, torch.nn.Module)
        if is_model:
            return function

        def seconds(count: int) -> float:
            return self._call_seconds * math.ceil(count / int(self._trainer.num_generations))

        def call(**arguments: Any) -> object:
            count = len(arguments["completions"])
            try:
                if name not in self.errors:
                    return as_scores(call_within(seconds(count), partial(function, **arguments)), count)
            except Exception as error:  # noqa: BLE001
                self.errors[name] = error
            return [0.0] * count

        async def call_async(**arguments: Any) -> object:
            count = len(arguments["completions"])
            try:
                if name not in self.errors:
                    return as_scores(await asyncio.wait_for(cast(Any, function)(**arguments), seconds(count)), count)
            except Exception as error:  # noqa: BLE001
                self.errors[name] = error
            return [0.0] * count

        return wraps(function, updated=())(call_async if capture.is_async(function) else call)
