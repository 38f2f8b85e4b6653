"""What an adapter gives the supervisor: the little that every trainer must have, and a declaration of the rest.

Each capability is either offered or declared `Missing`. From that one declaration, a setting that needs a missing
capability is refused before training, and the report lists what the guard cannot see or do.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Protocol, TypeVar

from grpo_guard._core.functions import ScoreFunction
from grpo_guard.behaviors.custom import require_trackable
from grpo_guard.config import GuardSettings
from grpo_guard.control.commands import weights_among
from grpo_guard.records import WEIGHT_PREFIX, PromptKeys, StepMetrics
from grpo_guard.rewards.functions import SCORER_KEYWORDS, require_signature

T = TypeVar("T")


@dataclass(frozen=True)
class Missing:
    """A capability that this trainer, or its set-up, cannot give.

    Attributes:
        reason: Why a setting or a command that needs it is refused. `{setting}` stands for its name.
        cure: What to change before training, with `{setting}` likewise.
        blind_spot: The report's line about it, if it is missed even where no setting asks for it.
    """

    reason: str = ""
    cure: str = ""
    blind_spot: str = ""

    def error(self, setting: str) -> ValueError:
        """What is raised for a setting that needs this capability."""
        message = f"{self.reason}\n{self.cure}".strip()
        return ValueError(message.replace("{setting}", setting))

    def refusal(self, command: str) -> str:
        """Why a command that needs it is refused. The cure is left out, as it is for a run that has yet to start."""
        return (self.reason or self.blind_spot).replace("{setting}", command)


class NothingRestored(Exception):
    """A rollback has failed before it changed anything."""


@dataclass(frozen=True)
class Offered:
    """A capability without methods, such as records that the adapter hands to the supervisor as they come.

    Attributes:
        blind_spot: The report's line about what it leaves out, if anything.
    """

    blind_spot: str = ""


class UpdateVeto(Protocol):
    """Refuses an optimizer step. Both methods are called between the backward pass and that step."""

    def gradients_are_usable(self) -> bool:
        """Whether this rank's gradients are finite."""

    def drop_gradients(self) -> None:
        """Make the coming optimizer step change nothing."""


class BetaSteering(Protocol):
    """The weight of the KL term, where a new value reaches the loss of the next step."""

    @property
    def beta(self) -> float: ...

    def set_beta(self, beta: float) -> None: ...


class LearningRateScaling(Protocol):
    """Changes the learning rate: on command, after a rollback, or where a run resumes with a new one."""

    def scale_learning_rate(self, factor: float) -> None:
        """Multiply the rate by `factor`, for the rest of the run and across a resume."""

    def highest_learning_rate(self) -> float:
        """The highest rate of the steps to come: that of the next, unless a warm-up is yet to raise it."""

    def set_learning_rate(self, rate: float) -> None:
        """Make `rate` the highest. If that cannot be done, this raises ValueError and changes nothing."""


class Checkpoints(Protocol):
    """The trainer's checkpoints can hold the guard's state: the adapter calls `before_save` for each."""

    def due_for_deletion(self) -> Collection[Path]:
        """The checkpoints that the next save will rotate away."""


class Rollback(Protocol):
    """What either kind of rollback needs where some ranks cannot restore, as on nodes with no shared disk."""

    def copy_main_rank(self) -> None:
        """Give every rank the main rank's weights and optimizer state. All ranks must call this together."""


class CheckpointRollback(Rollback, Protocol):
    """Goes back to a checkpoint in the middle of a run."""

    def restore_checkpoint(self, checkpoint: Path) -> None:
        """Load its weights and optimizer state, and drop stale rollouts. The step and the learning rate stay."""


class SnapshotRollback(Rollback, Protocol):
    """Goes back to a copy of the training state in memory."""

    def take_snapshot(self, step: int, keep: Collection[int]) -> None:
        """Copy the weights and the optimizer state, and forget the copies whose steps are not in `keep`."""

    def restore_snapshot(self, step: int) -> None:
        """Load the copy of that step, and drop stale rollouts. The step and the learning rate stay."""

    def forget_snapshots(self) -> None:
        """Free their memory, as the run has ended."""


class DatasetRows(Protocol):
    """Each group comes with its dataset row, and the adapter runs the user's checks on the rollouts."""

    def columns(self) -> list[str] | None:
        """The names of the dataset's columns, or None where it does not know them."""

    def keyword_columns(self) -> list[str] | None:
        """The columns that a user's function gets as keywords, or None where they are known only as rows are read."""

    def require_usable_checks(self, checks: Sequence[ScoreFunction]) -> None:
        """Raise for a check that cannot be called, or that is not independent of the training."""


class Saving(Protocol):
    """Writes a checkpoint out of turn. The adapter calls `on_checkpoint` once it is whole."""

    @property
    def saves_regularly(self) -> bool:
        """Whether the trainer writes checkpoints by itself too."""

    def save_after_this_step(self) -> None: ...


class RewardWeighting(Protocol):
    """The weights of the reward functions, where a new one reaches the next round's advantages."""

    def reward_weights(self) -> dict[str, float]: ...

    def set_reward_weights(self, weights: Mapping[str, float]) -> None:
        """Set the weights of these functions, and leave the others as they are."""


@dataclass(frozen=True)
class RowCount:
    """What dropping some prompts does to a dataset, as far as there was time to read it."""

    rows: int
    read: int
    matches: int  # of those read: the rows with one of these prompts
    kept: int  # and the rows that would be left


class PromptDropping(Protocol):
    """Keeps some of the dataset's prompts out of the rounds to come."""

    def count_rows(self, earlier: Sequence[PromptKeys], new: Sequence[PromptKeys]) -> RowCount: ...

    def set_dropped(self, prompts: Sequence[PromptKeys]) -> None:
        """From now on drop these prompts, and no others."""


@dataclass(frozen=True)
class CommandCapabilities:
    """What only a person's commands need. No setting does."""

    saving: Saving | Missing
    weighting: RewardWeighting | Missing
    dropping: PromptDropping | Missing


@dataclass(frozen=True)
class Capabilities:
    """All that an adapter can and cannot do with its trainer. Every rank declares the same."""

    veto: UpdateVeto | Missing
    rollouts: Offered | Missing  # single rollouts, through `on_round`
    step_metrics: Offered | Missing  # KL and entropy of every step, not only of those that are logged
    checkpoints: Checkpoints | Missing
    steering: BetaSteering | Missing
    learning_rate: LearningRateScaling | Missing
    checkpoint_rollback: CheckpointRollback | Missing  # to any checkpoint that the run has, a commanded one too
    regular_saves: Offered | Missing  # checkpoints on a schedule, without which the guard has none to go back to
    snapshot_rollback: SnapshotRollback | Missing
    dataset: DatasetRows | Missing
    commands: CommandCapabilities

    def blind_spots(self) -> tuple[str, ...]:
        """The lines for the report's list of what is not checked."""
        lines = []
        for field in fields(self):
            capability = getattr(self, field.name)
            if isinstance(capability, Missing | Offered) and capability.blind_spot:
                lines.append(capability.blind_spot)
        return tuple(lines)


class Adapter(Protocol):
    """One rank's way to its trainer."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that decides and writes."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, the main rank's first. All ranks must call this at the same points."""

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's value on the main rank, and an empty list on the others."""

    def stop(self) -> None:
        """End training after this step."""


def require_possible(settings: GuardSettings, capabilities: Capabilities) -> None:
    """Raise for the first setting that a trainer with these capabilities cannot honour."""
    for setting in ("checks", "audit_scorers", "behaviors", "keep_text", "group_by"):
        if getattr(settings, setting):
            require(capabilities.rollouts, setting)
    for setting in ("target_kl", "rollback"):
        if getattr(settings, setting):
            require(capabilities.step_metrics, setting)
            require(capabilities.learning_rate, setting)
    if settings.target_kl is not None:
        steering = require(capabilities.steering, "target_kl")
        settings.beta_bounds(steering.beta)
    _require_fitting_dataset(settings, capabilities.dataset)
    if settings.rollback == "checkpoint":
        require(capabilities.checkpoint_rollback, "rollback")
        require(capabilities.regular_saves, "rollback")
    elif settings.rollback == "memory":
        require(capabilities.snapshot_rollback, "rollback")


def require(capability: T | Missing, setting: str) -> T:
    """The capability that a setting needs. If it is missing, this raises ValueError with its refusal."""
    if isinstance(capability, Missing):
        raise capability.error(setting)
    return capability


def require_for_command(capability: T | Missing, command: str) -> T:
    """The capability that a command needs. If it is missing, this raises ValueError with the reason alone."""
    if isinstance(capability, Missing):
        raise ValueError(capability.refusal(command))
    return capability


def read_values(capabilities: Capabilities, names: Iterable[str]) -> dict[str, float]:
    """The trainer's present values, under the names that a command sets them by."""
    values = {}
    for name in names:
        if name == "learning_rate":
            values[name] = require(capabilities.learning_rate, name).highest_learning_rate()
        elif name == "beta":
            values[name] = float(require(capabilities.steering, name).beta)
        else:
            weights = require(capabilities.commands.weighting, name).reward_weights()
            values[name] = weights[name.removeprefix(WEIGHT_PREFIX)]
    return values


def write_values(capabilities: Capabilities, values: Mapping[str, float]) -> None:
    """Give the trainer new values, under the names that a command sets them by."""
    if "learning_rate" in values:
        require(capabilities.learning_rate, "learning_rate").set_learning_rate(values["learning_rate"])
    if "beta" in values:
        require(capabilities.steering, "beta").set_beta(values["beta"])
    weights = weights_among(values)
    if weights:
        require(capabilities.commands.weighting, "weight").set_reward_weights(weights)


def without_uncomputed_kl(row: StepMetrics) -> StepMetrics:
    """The step, with its KL unknown if both that and beta are 0. Some trainers log 0 for what they did not compute."""
    if row.kl == 0 and row.beta == 0:
        return replace(row, kl=None)
    return row


def _require_fitting_dataset(settings: GuardSettings, dataset: DatasetRows | Missing) -> None:
    if settings.group_by is not None:
        columns = require(dataset, "group_by").columns()
        if columns is not None and settings.group_by not in columns:
            raise ValueError(f"group_by={settings.group_by!r} is not a column of the dataset, which has {columns}.")
    if settings.checks:
        require(dataset, "checks").require_usable_checks(settings.checks)
    if settings.behaviors:
        keywords = () if isinstance(dataset, Missing) else dataset.keyword_columns()
        require_trackable(settings.behaviors, keywords)
    if not isinstance(dataset, Missing):
        for scorer in settings.audit_scorers:
            require_signature("audit_scorers", scorer, SCORER_KEYWORDS, dataset.keyword_columns())
