"""compare_held_out(): the starting and the trained model answer the same unseen prompts, for a proof pack."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from accelerate.utils import gather_object

from grpo_guard._core.faults import FaultLog, logger
from grpo_guard._core.functions import ScoreFunction, by_name
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import one_line
from grpo_guard._core.validation import require_count
from grpo_guard.adapters.trl.capabilities import require_grpo_trainer
from grpo_guard.adapters.trl.capture import RewardBatch
from grpo_guard.adapters.trl.checking import score_rollouts
from grpo_guard.adapters.trl.own_model import OwnModel
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.reward_models import other_reward_functions, reward_functions
from grpo_guard.adapters.trl.sampling import DatasetRow, require_plain_generation, sample
from grpo_guard.detect.held_out import MIN_PROMPTS, Comparison, is_from_a_comparison
from grpo_guard.generation.source import Source, is_unverified, require_source
from grpo_guard.pipeline.reviews import store_review
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.report.live import rewrite_report
from grpo_guard.run.handle import GuardHandle
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import with_prompt_ids
from grpo_guard.store.writer import RunWriter

# What TRL takes as one of its `reward_funcs`: a function, a reward model, or such a model's id or folder.
Reward = ScoreFunction | str | os.PathLike[str]


@contextmanager
def compare_held_out(
    trainer: GRPOTrainer,
    dataset: Iterable[DatasetRow],
    *,
    reward_funcs: Reward | Sequence[Reward] | None = None,
    samples: int = 4,
    seed: int = 0,
    run_dir: str | os.PathLike[str] | None = None,
    generators: tuple[object, object] | None = None,
) -> Iterator[None]:
    """Put `trainer.train()` inside. The model answers `dataset` before and after, and the run folder keeps the scores.

    Both models sample with the trainer's settings and the same random draws, and both sets of answers are scored at the
    end, by the reward and by each of the guard's `checks`. A model that is clearly worse by any of those gets a warning
    in the run's report, and is not called healthy there or in a pack. The handle's verdict stays that of the training.

    Training is bit for bit what it would have been, unless a reward function keeps state between calls. Wrong
    arguments raise before training. After it nothing does: a failure is logged, and shown in the pack. Call it on every
    rank. It cannot work with tools, environments, a `rollout_func` or images, nor with DeepSpeed or FSDP unless it is
    given `generators`.

    Args:
        trainer: A guarded `GRPOTrainer` that has not trained yet.
        dataset: Rows like those of the training dataset. At least 10 of their prompts must be new.
        reward_funcs: Reward functions, reward models, or the ids of such models, whose sum is the score. By default
            the trainer's, with its weights. A hack of the training reward wins here too, so without a check or a
            stricter verifier, the pack's claim says that it rests on the training reward only.
        samples: How many completions each model gives for a prompt.
        seed: The seed of the sampling.
        run_dir: The folder of a run that has ended, in place of the guarded run's. Build a new trainer on the
            starting model, guard it if it needs the checks, and load the final weights inside the block.
        generators: Two `TextGenerator`s that answer in place of the trainer, for the starting and the trained
            model: two servers or two vLLM engines. The pack then says that the weights are unverified.
    """
    rows = list(dataset)
    start_source, trained_source = _sources(trainer, generators)
    _require_possible(trainer, rows, run_dir, start_source)
    require_count("samples", samples, at_least=1)
    require_count("seed", seed)
    scorer = _Scorer.of(trainer, reward_funcs, samples)
    start = sample(trainer, rows, samples, seed, start_source)
    scorer.require_working(start[:1])

    yield

    faults = FaultLog()
    pairs = []
    with faults.shield("comparing on held-out prompts"):
        trained = sample(trainer, rows, samples, seed, trained_source)
        # Both are scored now, so that a reward that changes with the step treats them alike.
        pairs = list(zip(scorer.score(start, faults), scorer.score(trained, faults), strict=True))
    pairs = gather_object(pairs)
    failures = gather_object(list(faults.entries()))
    if not trainer.accelerator.is_main_process:
        return
    if failures:
        pairs = []
    with faults.shield("storing the held-out comparison"):
        run = RunReader(_run_folder(trainer, run_dir))
        info = run.info()
        comparison = Comparison(
            step=info.step,
            started_at=info.started_at,
            reward_functions=tuple(name for name, weight in scorer.weights.items() if weight),
            start=_stored_groups(pair[0] for pair in pairs),
            trained=_stored_groups(pair[1] for pair in pairs),
            checks=tuple(scorer.checks),
            samples=samples,
            seed=seed,
            unverified=is_unverified(start_source),
            error=failures[0].error if failures else None,
        )
        RunWriter(run.folder).append(streams.COMPARISONS, asdict(comparison))
        if info.status != "running":  # a live run's findings have another writer
            _judge_again(run)


@dataclass(frozen=True)
class _Scorer:
    """Scores completions with the reward functions and the checks, and leaves no trace in the trainer."""

    trainer: GRPOTrainer
    functions: Mapping[str, ScoreFunction]
    weights: Mapping[str, float]
    checks: Mapping[str, ScoreFunction]
    group_size: int
    # A check that fails is warned of and left out, as in training. The comparison stands without it.
    check_faults: FaultLog = field(default_factory=FaultLog)

    @classmethod
    def of(cls, trainer: GRPOTrainer, reward_funcs: object, group_size: int) -> "_Scorer":
        if reward_funcs is None:
            functions = reward_functions(trainer)
            weights = trainer.reward_weights.tolist()
        else:
            functions = other_reward_functions(trainer, reward_funcs)
            weights = [1.0] * len(functions)
        if not functions:
            raise ValueError("reward_funcs is empty. Leave it out to score with the trainer's own.")
        checks = by_name(getattr(trainer, "_grpo_guard_checks", ()))
        return cls(trainer, functions, dict(zip(functions, weights, strict=True)), checks, group_size)

    def require_working(self, batches: Sequence[RewardBatch]) -> None:
        """Raise on every rank if a function fails on any."""
        faults = FaultLog()
        self.score(batches, faults)
        failures = gather_object(list(faults.entries()))
        if failures:
            raise ValueError(f"A reward function fails on the held-out prompts. {failures[0].error}")

    def score(self, batches: Sequence[RewardBatch], faults: FaultLog) -> list[Group]:
        """A group for each prompt, with its text masked."""
        groups = []
        for batch in batches:
            rollouts = self._rollouts(batch, faults)
            for first in range(0, len(rollouts), self.group_size):
                columns = mask_users_text(to_plain(batch.inputs[first]))
                prompt = columns.pop("prompt")
                groups.append(Group(tuple(rollouts[first : first + self.group_size]), prompt, columns=columns))
        return groups

    def _rollouts(self, batch: RewardBatch, faults: FaultLog) -> list[Rollout]:
        completions = mask_users_text(to_plain(list(batch.completions)))
        scores = score_rollouts(self.trainer, self.functions, batch, range(len(completions)), faults)
        checked = score_rollouts(self.trainer, self.checks, batch, range(len(completions)), self.check_faults)
        rollouts = []
        for index, completion in enumerate(completions):
            rewards = {name: values[index] for name, values in scores.items()}
            checks = {name: values[index] for name, values in checked.items()}
            length = len(batch.completion_ids[index])
            rollouts.append(Rollout(self._total(rewards), rewards, length=length, completion=completion, checks=checks))
        return rollouts

    def _total(self, rewards: Mapping[str, float | None]) -> float | None:
        """As in TRL, a function that gives None or NaN is passed over."""
        weighted = []
        for name, reward in rewards.items():
            if reward is not None and not math.isnan(reward):
                weighted.append(self.weights[name] * reward)
        if not weighted:
            return None
        return sum(weighted)


def _sources(trainer: GRPOTrainer, generators: object) -> tuple[Source, Source]:
    """Both sides are of one kind, so that no difference between libraries passes for a gain."""
    if generators is None:
        return OwnModel(trainer), OwnModel(trainer)
    if not isinstance(generators, tuple | list) or len(generators) != 2:
        raise ValueError("generators must be a pair: the starting model's TextGenerator, and the trained one's.")
    start = require_source(generators[0])
    trained = require_source(generators[1])
    if start.kind != trained.kind or not is_unverified(start):
        raise ValueError("generators must be two servers or two vLLM engines. Leave it out to sample from the trainer.")
    return start, trained


def _require_possible(
    trainer: GRPOTrainer, rows: Sequence[DatasetRow], run_dir: str | os.PathLike[str] | None, source: Source
) -> None:
    require_grpo_trainer(trainer, "compare_held_out")
    if run_dir is not None:
        RunReader(Path(run_dir)).info()
    elif _guard_of(trainer) is None:
        raise ValueError("Call guard(trainer) first: the comparison is kept in the run's folder.")
    if trainer.state.global_step and not is_unverified(source):
        raise ValueError("This trainer has already trained, so its model is not the starting one. Build a new trainer.")
    if not all(isinstance(row, Mapping) and row.get("prompt") for row in rows):
        raise ValueError('Every held-out row must be a mapping with a "prompt", like those of the training dataset.')
    require_plain_generation(trainer, rows, source)
    unseen = _count_unseen_prompts(trainer, rows)
    if unseen < MIN_PROMPTS:
        raise ValueError(
            f"The comparison needs {MIN_PROMPTS} different prompts that are not in the training dataset, "
            f"and has {unseen}."
        )


def _count_unseen_prompts(trainer: GRPOTrainer, rows: Sequence[DatasetRow]) -> int:
    unseen = {repr(row["prompt"]) for row in rows}
    dataset = trainer.train_dataset
    if hasattr(dataset, "select_columns") and hasattr(dataset, "__len__"):  # a stream may never end
        for row in dataset.select_columns("prompt"):
            unseen.discard(repr(row["prompt"]))
    return len(unseen)


def _guard_of(trainer: GRPOTrainer) -> GuardHandle | None:
    return getattr(trainer, "_grpo_guard", None)


def _run_folder(trainer: GRPOTrainer, run_dir: str | os.PathLike[str] | None) -> Path:
    if run_dir:
        return Path(run_dir)
    handle = _guard_of(trainer)
    if handle is None or handle.run_dir is None:
        raise ValueError("No run was recorded. Call trainer.train() inside the with block.")
    return handle.run_dir


def _stored_groups(groups: Iterable[Group]) -> tuple[Group, ...]:
    """With the ids of their prompts, by which a pack finds those that were trained on."""
    return with_prompt_ids(Round(0, 0, "eval", tuple(groups))).groups


def _judge_again(run: RunReader) -> None:
    """So that the run's report does not go on saying "healthy" of a model that is worse."""
    if not store_review(run.folder):
        return
    rewrite_report(run)
    latest = {finding.key: finding for finding in run.read(streams.FINDINGS)}
    for finding in filter(is_from_a_comparison, latest.values()):
        logger.warning("grpo-guard: %s %s", one_line(finding.evidence, 1000), finding.advice)
