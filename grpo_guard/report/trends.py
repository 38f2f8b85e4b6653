"""How each metric has moved over a run: the series that follow its steps, and the frozen trends taken from them.

The steps that a rollback undid still count, unlike in the findings.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from statistics import median

import numpy as np

from grpo_guard.stats.arrays import Floats
from grpo_guard.stats.columns import Column, Columns
from grpo_guard.stats.metrics import METRICS, Metric
from grpo_guard.stats.series import LARGEST, Series

TREND_POINTS = 400  # more than a chart of the plot is wide, in pixels
WINDOW = 10  # "at first" and "lately" each mean this many values
# A log scale cannot show a KL of 0. The first step's always is, and would flatten the rest, so it is left out.
LOG_FLOOR = 1e-6
# No renderer shows a trend of these, and in a log of a million rows each would cost a third of a second.
_WITHOUT_TREND = ("reward_std", "degenerate_share", "clip_ratio", "grad_norm", "loss")


@dataclass(frozen=True)
class Trend:
    """One metric over a run. None stands for what is unknown or not finite."""

    count: int = 0  # of its usable values
    at_first: float | None = None
    lately: float | None = None
    highest: float | None = None
    points: tuple[tuple[float, float | None], ...] = ()  # the step and the mean of each of at most TREND_POINTS blocks

    @classmethod
    def of(cls, series: Series, *, heavy_tailed: bool = False) -> "Trend":
        """A series as it stands."""
        points = tuple(series.points())
        if not series.count:
            return cls(points=points)
        at_first, lately = at_first_and_lately(series, heavy_tailed=heavy_tailed)
        return cls(series.count, at_first, lately, series.high, points)


@dataclass(frozen=True)
class StepCurves:
    """Metrics step by step, for charts that can be zoomed.

    Each column has an entry for each of `steps`: NaN for a value that is unknown, and infinity for one that was not
    finite.
    """

    steps: Floats
    metrics: Mapping[str, Floats]
    functions: Mapping[str, Floats]
    checks: Mapping[str, Floats]


def at_first_and_lately(
    series: Series, window: int = WINDOW, *, heavy_tailed: bool = False
) -> tuple[float | None, float | None]:
    """The means of the first and of the newest `window` values, or of the first and last fifth of a short series.

    A heavy-tailed metric gets medians. Gaps at the end use up the window, so that the last good values of a metric
    that has turned into NaN do not pass for its present.
    """
    size = min(window, max(series.count // 5, 1))  # half of a short run would average its collapse away
    first = series.head[:size]
    newest = []
    if series.gaps < size:
        newest = series.values[series.gaps - size :]
    return _average(first, heavy_tailed), _average(newest, heavy_tailed)


def _average(values: list[float], heavy_tailed: bool) -> float | None:
    if not values:
        return None
    if heavy_tailed:
        return median(values)
    return sum(values) / len(values)


class TrendBuilder:
    """Follows the metrics, reward functions and checks. How the steps are cut into batches changes nothing."""

    def __init__(self) -> None:
        self._metrics: dict[str, Series] = {}
        for metric in METRICS.values():
            if metric.name in _WITHOUT_TREND:
                continue
            log_floor = LOG_FLOOR if metric.heavy_tailed else None
            self._metrics[metric.name] = Series.empty(resolution=TREND_POINTS, log_floor=log_floor)
        self._functions: dict[str, Series] = {}
        self._absent_function = Series.empty(resolution=TREND_POINTS)  # a function that comes late starts from this
        self._checks: dict[str, Series] = {}
        self.kl_was_computed = False

    @property
    def kl_is_placeholder(self) -> bool:
        """Whether KL was logged, but only ever as exactly 0, which is how trainers log one that they do not compute."""
        return self._metrics["kl"].count > 0 and not self.kl_was_computed

    def add(self, batch: Columns) -> None:
        """Add consecutive steps.

        A step that reuses an earlier round has no place in the series that describe rollouts. On any other step, an
        unknown value of those is a gap. The other metrics may be logged on only some steps, and have no such gaps.
        """
        generated = _steps_with_rollouts(batch)
        for name, series in self._metrics.items():
            metric = METRICS[name]
            if metric.from_rollouts:
                series.record(generated.steps, generated.get(name))
            elif name in batch.values:
                series.record(*_measured(metric, batch))
        _record_functions(self._functions, self._absent_function, generated)
        self.kl_was_computed = self.kl_was_computed or any(batch.values.get("kl", ()))
        for name, column in batch.parts("checks").items():  # a check need not score every round, so it has no gaps
            steps = [step for step, score in zip(batch.steps, column, strict=True) if score is not None]
            if name not in self._checks:
                self._checks[name] = Series.empty(resolution=TREND_POINTS)
            self._checks[name].record(steps, [score for score in column if score is not None])

    def metrics(self) -> dict[str, Trend]:
        """The trend of each metric, by its name in METRICS."""
        trends = {}
        for name, series in self._metrics.items():
            trends[name] = Trend.of(series, heavy_tailed=METRICS[name].heavy_tailed)
        if self.kl_is_placeholder:
            trends["kl"] = Trend()
        return trends

    def functions(self) -> dict[str, Trend]:
        """The trend of each reward function's score."""
        return {name: Trend.of(series) for name, series in self._functions.items()}

    def checks(self) -> dict[str, Trend]:
        """The trend of each independent check's score."""
        return {name: Trend.of(series) for name, series in self._checks.items()}


class StepCurveBuilder:
    """Keeps every step of some metrics, and of the first reward functions and checks, at 8 bytes a value."""

    def __init__(self, names: tuple[str, ...], max_functions: int) -> None:
        self._names = names
        self._max_functions = max_functions
        self._steps: list[Floats] = []
        self._count = 0
        self._columns: dict[str, list[Floats]] = {}  # by name in Columns, in pieces

    def add(self, batch: Columns) -> None:
        """Add consecutive steps."""
        for name in batch.values:
            if name not in self._columns and self._is_wanted(name):
                self._columns[name] = [np.full(self._count, np.nan)]
        for name, pieces in self._columns.items():
            pieces.append(_as_floats(batch.get(name)))
        if "reward" in self._columns:  # a guarded run leaves unusable rewards out of its mean, which may leave none
            rewards = self._columns["reward"][-1]
            rewards[np.isnan(rewards) & ~np.isnan(_as_floats(batch.get("degenerate_share")))] = np.inf
        self._steps.append(np.array(batch.steps, dtype=float))
        self._count += len(batch.steps)

    def curves(self) -> StepCurves:
        """The curves as they stand."""
        self._steps = [np.concatenate([np.empty(0), *self._steps])]
        families: dict[str, dict[str, Floats]] = {"": {}, "rewards": {}, "checks": {}}
        for name, pieces in self._columns.items():
            pieces[:] = [np.concatenate(pieces)]
            family, _, part = name.partition("/") if "/" in name else ("", "", name)
            families[family][part] = pieces[0]
        return StepCurves(self._steps[0], families[""], families["rewards"], families["checks"])

    def _is_wanted(self, name: str) -> bool:
        family = name.partition("/")[0]
        if family in ("rewards", "checks"):
            return sum(known.startswith(f"{family}/") for known in self._columns) < self._max_functions
        return name in self._names


def _as_floats(column: Column) -> Floats:
    values = np.array(column, dtype=float)  # None becomes NaN
    is_unusable = ~(np.abs(values) < LARGEST)
    if is_unusable.sum() > column.count(None):
        values[is_unusable & np.array([value is not None for value in column])] = np.inf
    return values


def _record_functions(functions: dict[str, Series], absent: Series, batch: Columns) -> None:
    """`absent` has a gap for every step so far, which is the past of a function that the batch is the first to name."""
    columns = batch.parts("rewards")
    for name in columns:
        if name not in functions:
            functions[name] = deepcopy(absent)
    unknown: Column = [None] * len(batch.steps)
    for name, function in functions.items():
        function.record(batch.steps, columns.get(name, unknown))
    absent.record(batch.steps, unknown)


def _steps_with_rollouts(batch: Columns) -> Columns:
    """The steps on which something that describes rollouts is known."""
    columns = []
    for name, column in batch.values.items():
        if name.startswith("rewards/") or (name in METRICS and METRICS[name].from_rollouts):
            if None not in column:
                return batch
            columns.append(column)
    kept = []
    for index, row in enumerate(zip(*columns, strict=True)):
        if row.count(None) < len(row):
            kept.append(index)
    generated = Columns([batch.steps[index] for index in kept])
    for name, column in batch.values.items():
        generated.values[name] = [column[index] for index in kept]
    return generated


def _measured(metric: Metric, batch: Columns) -> tuple[list[int], Column]:
    """The steps on which a metric was measured, and its values there."""
    column = batch.values[metric.name]
    if batch.steps[0] > 1 and metric.name != "beta" and None not in column:
        return batch.steps, column
    steps: list[int] = []
    values: Column = []
    for step, value in zip(batch.steps, column, strict=True):
        if value is None:
            continue
        no_penalty = metric.name == "beta" and value == 0
        before_any_update = metric.name == "kl" and step == 1 and abs(value) < LOG_FLOOR
        if not no_penalty and not before_any_update:
            steps.append(step)
            values.append(value)
    return steps, values
