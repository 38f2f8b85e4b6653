"""All that the curve detectors know of a run: a bounded series for each metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from grpo_guard.detect.task import TaskChanges
from grpo_guard.detect.vetoes import Vetoes
from grpo_guard.stats.columns import Column, Columns
from grpo_guard.stats.metrics import METRICS
from grpo_guard.stats.series import LARGEST, Series

# The share of zero-variance groups is followed as "tied".
_FOLLOWED = (frozenset(METRICS) | {"reward_low", "reward_high"}) - {"tied_share"}
# The series of these metrics hold logarithms.
HEAVY_TAILED = frozenset(name for name, metric in METRICS.items() if metric.heavy_tailed)
_WATCHED_FOR_NAN = ("reward", "kl", "entropy", "loss", "grad_norm")
_SMALLEST = 1e-12  # so that 0 has a logarithm
# RLOO's estimate of KL can be negative by chance, which says nothing of its size. Rounding stays above this.
_BELOW_ROUNDING = -1e-4

# The values of the series "broken".
FINITE = 0.0
BROKEN = 1.0  # the gradient norm is not finite, or two other metrics are not, or the loss where no norm is logged
BADLY_BROKEN = 2.0  # the gradient norm is not finite, and neither is the loss or the entropy

# The fp16 loss scaler starts at 2**16 and halves at each overflow, so a sound run may open with this many broken steps.
SCALER_STEPS = 20

# No schedule leaves its own peak this far behind, once it has had a few steps to warm up.
_RATE_JUMP = 10.0
_WARM_UP_VALUES = 5


@dataclass(frozen=True)
class RateJump:
    """The step at which the learning rate leapt over all its earlier values."""

    step: int
    before: float
    after: float
    is_commanded: bool = False  # whether a person set it as the run trained


@dataclass
class RunCurves:
    """The curves of a run, in bounded memory. It travels in checkpoints, so its fields keep their names.

    Beside the metrics of a step, `tracks` has these series, and any that a plug-in adds:

    - `tied`: the share of zero-variance groups. Where that is not logged, 1 for a step with no spread in reward or no
      gradient, else 0.
    - `earned`: the total reward, as it would be had no bonus and no weight changed.
    - `still`: 1 for a step with a gradient of 0, else 0.
    - `broken`: FINITE, BROKEN or BADLY_BROKEN.
    """

    step: int = 0  # the newest
    steps_are_updates: bool = True  # False where they count something else, and so only rows can be trusted
    tracks: dict[str, Series] = field(default_factory=dict)  # by metric
    functions: dict[str, Series] = field(default_factory=dict)  # by reward function
    decisions: dict[str, Series] = field(default_factory=dict)  # by decision, as shares. A plug-in fills it.
    checks: dict[str, Series] = field(default_factory=dict)  # by independent check
    non_finite: dict[str, tuple[int, int]] = field(default_factory=dict)  # first step and count, by metric
    inputs: list[str] = field(default_factory=list)  # the fields of StepMetrics that have had a value
    task: TaskChanges = field(default_factory=TaskChanges)
    vetoes: Vetoes = field(default_factory=Vetoes)
    rate_jump: RateJump | None = None  # the latest
    resumed_at: int = -1  # the step of the last checkpoint that the run went on from
    undone: dict[int, int] = field(default_factory=dict)  # how many steps a rollback undid, by the restored step
    commanded: dict[str, int] = field(default_factory=dict)  # by name, the last step after which a person set it

    @property
    def judged_reward(self) -> Series | None:
        """The reward as far as it is the policy's doing: that of the current stage, without bonuses."""
        if self.task.stage is not None:
            return self.task.stage.rewards
        return self.tracks.get("earned" if self.task.total_is_shifted else "reward")

    @property
    def tied_is_logged(self) -> bool:
        """Whether the series "tied" holds shares of groups, and not an estimate for whole steps."""
        return "tied_share" in self.inputs

    @property
    def beta_is_held(self) -> bool:
        """Whether a person has set beta, and not since given it back to steering."""
        return self.commanded.get("beta", -1) > self.commanded.get("target_kl", -1)

    def extend(self, columns: Columns) -> None:
        """Add the next steps."""
        steps = columns.steps
        self.step = steps[-1]
        self._note_rate_jump(steps, columns.get("learning_rate"))
        self._extend_task(columns)
        for name, column in columns.values.items():
            if _has_value(column):
                self._extend_metric(name, steps, column)

        if self.tied_is_logged:
            extend_series(self.tracks, "tied", steps, columns.get("tied_share"))
        else:
            extend_series(self.tracks, "tied", steps, _all_groups_tied(columns))
        extend_series(self.tracks, "still", steps, _zero_gradient(columns))
        extend_series(self.tracks, "broken", steps, _brokenness(columns))
        for name, column in columns.parts("rewards").items():
            extend_series(self.functions, name, steps, column)
        for name, column in columns.parts("checks").items():
            extend_series(self.checks, name, steps, column)

    def rewind(self, step: int) -> None:
        """Forget what came after `step`."""
        self.undone = {restored: count for restored, count in self.undone.items() if restored < step}
        self.undone[step] = self.step - step
        self.task.rewind(step)
        self.vetoes = replace(self.vetoes, recent=())
        if self.rate_jump is not None and self.rate_jump.step > step:
            self.rate_jump = None
        for by_name in (self.tracks, self.functions, self.decisions, self.checks):
            for name, series in list(by_name.items()):
                series.rewind(step)
                if not series.count:
                    del by_name[name]

    def _extend_task(self, columns: Columns) -> None:
        rewards = columns.get("reward")
        earned = self.task.earned(columns, self.functions)
        extend_series(self.tracks, "earned", columns.steps, earned)
        for stage in (self.task.stage, self.task.candidate, self.task.on_trial):
            if stage is not None:
                stage.rewards.record(columns.steps, earned if self.task.total_is_shifted else rewards)

    def _note_rate_jump(self, steps: list[int], rates: Column) -> None:
        series = self.tracks.get("learning_rate")
        if not series or series.count < _WARM_UP_VALUES or series.high <= 0:
            return
        for step, rate in zip(steps, rates, strict=True):
            if rate is not None and _RATE_JUMP * series.high <= rate < LARGEST:
                if step - 1 == self.commanded.get("learning_rate"):
                    self.rate_jump = RateJump(step, series.high, rate, is_commanded=True)
                elif step - 1 != self.resumed_at:  # then the user has set it
                    self.rate_jump = RateJump(step, series.high, rate)
                return

    def _extend_metric(self, name: str, steps: list[int], column: Column) -> None:
        step_field = name.partition("/")[0]
        # Trainers log a KL of 0 where they computed none.
        if step_field not in self.inputs and (name != "kl" or any(column)):
            self.inputs = [*self.inputs, step_field]
        if name in _WATCHED_FOR_NAN and not _all_usable(column):
            self._count_non_finite(name, steps, column)
        if name in HEAVY_TAILED:
            # A gradient of 0 is a tied batch, and says nothing about its size.
            extend_series(self.tracks, name, steps, _logarithms(column, keep_zeros=name != "grad_norm"))
        elif name in _FOLLOWED:
            extend_series(self.tracks, name, steps, column)

    def _count_non_finite(self, name: str, steps: list[int], column: Column) -> None:
        for step, value in zip(steps, column, strict=True):
            if _is_non_finite(value):
                first_step, count = self.non_finite.get(name, (step, 0))
                self.non_finite[name] = (first_step, count + 1)
        # The earliest first, whatever the order of a log's columns.
        in_order = sorted(self.non_finite, key=lambda name: (self.non_finite[name][0], _WATCHED_FOR_NAN.index(name)))
        self.non_finite = {name: self.non_finite[name] for name in in_order}


def extend_series(by_name: dict[str, Series], name: str, steps: list[int], column: Sequence[float | None]) -> None:
    """Add a column's usable values to the series `name`, which is made when it gets its first."""
    if _all_usable(column):
        usable_steps = steps
        values = cast(list[float], column)
    else:
        usable_steps = []
        values = []
        for step, value in zip(steps, column, strict=True):
            if value is not None and abs(value) < LARGEST:
                usable_steps.append(step)
                values.append(value)
    if not values:
        return
    if name not in by_name:
        by_name[name] = Series(first_step=usable_steps[0], low=values[0], high=values[0], high_step=usable_steps[0])
    by_name[name].extend(usable_steps, values)


def _has_value(column: Column) -> bool:
    return column[0] is not None or column.count(None) < len(column)


def _is_non_finite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


def _all_usable(column: Sequence[float | None]) -> bool:
    """Whether every value is known, finite and not huge. One call of hypot is much quicker than a loop."""
    try:
        return math.hypot(*cast(list[float], column)) < LARGEST
    except (TypeError, OverflowError):
        return False


def _logarithms(column: Column, *, keep_zeros: bool) -> Sequence[float | None]:
    values = cast(list[float], column)
    if _all_usable(column) and min(values) > _SMALLEST:
        return list(map(math.log, values))
    logarithms: Column = []
    for value in column:
        if value is None or value < _BELOW_ROUNDING or (value == 0 and not keep_zeros):
            logarithms.append(None)
        else:
            logarithms.append(math.log(min(max(value, _SMALLEST), LARGEST)))
    return logarithms


def _all_groups_tied(columns: Columns) -> Column:
    """For logs that have no share of zero-variance groups: 1 where all of a step's groups must have tied, else 0."""
    tied: Column = []
    rows = zip(columns.get("reward"), columns.get("reward_std"), columns.get("grad_norm"), strict=True)
    for reward, reward_std, grad_norm in rows:
        if reward is not None and reward_std is not None:
            tied.append(float(reward_std == 0))
        elif reward is not None and grad_norm is not None:
            tied.append(float(grad_norm == 0))
        else:
            tied.append(None)
    return tied


def _zero_gradient(columns: Columns) -> Column:
    return [None if norm is None else float(norm == 0) for norm in columns.get("grad_norm")]


def _brokenness(columns: Columns) -> Column:
    if all(_all_usable(columns.values.get(name, ())) for name in _WATCHED_FOR_NAN):
        return [FINITE] * len(columns.steps)
    return list(map(_step_brokenness, *map(columns.get, _WATCHED_FOR_NAN)))


def _step_brokenness(
    reward: float | None, kl: float | None, entropy: float | None, loss: float | None, grad_norm: float | None
) -> float:
    if _is_non_finite(grad_norm):
        if _is_non_finite(loss) or _is_non_finite(entropy):
            return BADLY_BROKEN
        return BROKEN
    if grad_norm is None and _is_non_finite(loss):
        return BROKEN
    if sum(map(_is_non_finite, (reward, kl, entropy, loss))) >= 2:
        return BROKEN
    return FINITE
