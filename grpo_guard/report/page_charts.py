"""The data of a run's charts, as `templates/page/chart.js` takes it. Nothing is left out without a word."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from grpo_guard._core.text import count_of, one_line
from grpo_guard.records import Steps
from grpo_guard.report import wording
from grpo_guard.report.summary import RunSummary
from grpo_guard.report.trends import StepCurveBuilder, StepCurves, Trend
from grpo_guard.stats.arrays import Floats
from grpo_guard.stats.metrics import METRICS, Metric

_MAX_POINTS = 200_000
_MAX_FUNCTIONS = 48
_LINES_IN_A_CHART = 6
MAX_MARKS = 500
_MAX_BROKEN_TICKS = 2_000

# The metrics of each chart, after those of the reward, the held-out scores, the checks and the reward functions.
_CHARTS = (
    ("kl",),
    ("learning_rate",),
    ("grad_norm",),
    ("entropy",),
    ("length",),
    ("tied_share", "truncated_share", "degenerate_share"),
    ("beta",),
    ("reward_std",),
    ("sampler_gap",),
)
# These are set, and not measured, so a moving mean would only blur them.
_SCHEDULES = ("learning_rate", "beta")
_REWARD = METRICS["reward"]

Json = dict[str, Any]


@dataclass(frozen=True)
class Line:
    """One curve. NaN stands for a step without a value, and infinity for a value that was not finite."""

    key: str  # the same in every run, so that runs can be overlaid
    title: str  # of a chart of it alone
    label: str  # in a legend
    steps: Floats
    values: Floats
    is_occasional: bool = False  # whether it is measured only now and then


def page_curves() -> StepCurveBuilder:
    """What a SummaryBuilder needs if its summary is to become a page."""
    names = dict.fromkeys(chain(("reward", "held_out"), *_CHARTS, *wording.ILLUSTRATIONS.values()))
    return StepCurveBuilder(tuple(names), _MAX_FUNCTIONS)


def chart_data(summary: RunSummary, steps: Steps = (None, None), points: int | None = None) -> Json:
    """Each chart that has a value to draw.

    Args:
        summary: One that was built with `page_curves()`.
        steps: Those to show.
        points: A longer line is condensed to so many, each with the lowest and highest value that it stands for.
    """
    charts = []
    stride = 1
    for key, title, metric, lines in _charts(summary):
        measured = [line for line in lines if not np.isnan(line.values).all()]
        if not measured:
            continue
        series, broken = [], set()
        for line in measured:
            shown, broken_steps, line_stride = line_data(line, steps, points or _MAX_POINTS, metric.heavy_tailed)
            series.append(shown)
            broken.update(broken_steps)
            stride = max(stride, line_stride)
        chart: Json = {"key": key, "title": title, "series": series, "note": _note(measured, metric)}
        chart["scale"] = "log" if metric.heavy_tailed else "share" if metric.is_share else "linear"
        chart["smooth"] = not metric.heavy_tailed and metric.name not in _SCHEDULES
        chart["namesLines"] = len(lines) > 1 or key.startswith(("checks", "rewards"))
        chart["broken"] = sorted(broken)[:: math.ceil(len(broken) / _MAX_BROKEN_TICKS) or 1]
        if key == "kl" and (targets := kl_targets(summary)):
            chart["target"] = targets
            chart["title"] = f"KL (target {targets[-1][1]:g})" if targets[-1][1] else title
        charts.append(chart)
    notes = []
    if stride > 1:
        notes.append(f"A point stands for up to {stride:,} steps, and its band reaches their lowest and highest value.")
    if len(summary.functions) > _MAX_FUNCTIONS or len(summary.checks) > _MAX_FUNCTIONS:
        notes.append(f"Only the first {_MAX_FUNCTIONS} reward functions and checks are drawn.")
    return {"charts": charts, "note": " ".join(notes)}


def line_data(line: Line, steps: Steps, points: int, is_heavy_tailed: bool = False) -> tuple[Json, list[int], int]:
    """A line within some steps, the steps on which it was not finite, and how many steps a point stands for."""
    is_known = ~np.isnan(line.values)
    known_steps, values = line.steps[is_known], line.values[is_known]
    first, last = steps
    # With one more on each side, so that the line reaches the chart's edges.
    start = 0 if first is None else max(int(np.searchsorted(known_steps, first)) - 1, 0)
    end = None if last is None else int(np.searchsorted(known_steps, last, side="right")) + 1
    known_steps, values = known_steps[start:end], values[start:end]
    broken = known_steps[np.isinf(values)].astype(int).tolist()

    shown: Json = {"key": line.key, "title": line.title, "label": line.label, "dots": line.is_occasional}
    stride = max(math.ceil(len(values) / points), 1)
    if stride > 1:
        values, lows, highs = _condensed(values, stride, is_heavy_tailed)
        shown |= {"lows": _shortened(lows), "highs": _shortened(highs)}
        middles = np.minimum(np.arange(len(values)) * stride + stride // 2, len(known_steps) - 1)
        known_steps = known_steps[middles]
    return shown | {"steps": _axis(known_steps), "values": _shortened(values)}, broken, stride


def marks(summary: RunSummary) -> list[Json]:
    """The onset of each problem, commands, and the guard's actions. Of too many, vetoes go first."""
    found: list[Json] = []
    for finding in (*summary.findings.problems, *summary.findings.reward_notes):
        found.append({"step": finding.onset_step, "kind": finding.severity, "label": one_line(finding.kind, 30)})
    for finding in summary.findings.cleared:
        found.append({"step": finding.onset_step, "kind": "info", "label": f"{one_line(finding.kind, 30)} (cleared)"})
    for reply in summary.commands:
        if reply.applied:
            found.append({"step": reply.step, "kind": "command", "label": one_line(reply.label, 40)})
    for action in (*summary.actions.interventions, *summary.actions.vetoes):
        label = wording.action_verb(action)
        found.append({"step": action.step, "kind": "action", "label": label, "isVeto": action.kind == "veto"})
    return found[:MAX_MARKS]


def kl_targets(summary: RunSummary) -> list[tuple[int, float | None]]:
    """Each target that the run has had, with the step from which it held. A command that sets beta ends the last."""
    first = summary.info.guard.target_kl if summary.info else None
    targets: list[tuple[int, float | None]] = [(0, first)] if first else []
    for reply in summary.commands:
        bears_on_it = "target_kl" in reply.values or ("beta" in reply.values and targets)
        if bears_on_it and (reply.applied or reply.is_withdrawal):
            targets.append((reply.step, first if reply.is_withdrawal else reply.values.get("target_kl")))
    return targets


def extent(summary: RunSummary) -> tuple[int, int]:
    """The first and the last step that any chart has a value for. An evaluation may come before the first update."""
    steps = [int(step) for step in _curves(summary).steps[[0, -1]]] if summary.steps else []
    for line in _evaluations(summary):
        steps += [math.floor(line.steps[0]), math.ceil(line.steps[-1])]
    return min(steps, default=0), max(steps, default=0)


def _charts(summary: RunSummary) -> Iterator[tuple[str, str, Metric, Sequence[Line]]]:
    """The key and title of each, the metric whose scale it has, and its lines."""
    curves = _curves(summary)
    evaluations = _evaluations(summary)
    rewards = [line for line in evaluations if line.key == "eval_reward"]
    yield "reward", _REWARD.title, _REWARD, [*_metric_lines(curves, ("reward",)), *rewards]
    for line in evaluations[len(rewards) :]:
        yield line.key, line.title, _REWARD, [line]
    if not evaluations:  # a step holds the score of the evaluation before it, so this is only for a run with no others
        yield "held_out", METRICS["held_out"].title, _REWARD, _metric_lines(curves, ("held_out",))

    checks = _named_lines("checks", "Check", curves.steps, curves.checks, partial(one_line, limit=60))
    yield from _in_charts("checks", "Independent checks", checks)
    if len(curves.functions) > 1:
        label = partial(wording.function_label, summary, limit=60)
        functions = _named_lines("rewards", "Function", curves.steps, curves.functions, label)
        yield from _in_charts("rewards", "Reward by function", functions)

    always_shown = tuple(chain(*_CHARTS))
    illustrations = wording.with_illustrations(summary, always_shown)[len(always_shown) :]
    for names in (*_CHARTS, *((name,) for name in illustrations)):
        first = METRICS[names[0]]
        is_unused = first.name == "beta" and not summary.metrics["beta"].count
        if not is_unused and not (first.name == "kl" and summary.kl_is_placeholder):
            title = "Share of groups or completions" if len(names) > 1 else first.title
            yield first.name, title, first, _metric_lines(curves, names)


def _curves(summary: RunSummary) -> StepCurves:
    if summary.step_curves is None:
        raise ValueError("A page needs a summary that was built with page_curves().")
    return summary.step_curves


def _metric_lines(curves: StepCurves, names: Sequence[str]) -> list[Line]:
    lines = []
    for name in names:
        if name in curves.metrics:
            metric = METRICS[name]
            lines.append(
                Line(name, metric.title, metric.legend, curves.steps, curves.metrics[name], name == "held_out")
            )
    return lines


def _named_lines(
    family: str, noun: str, steps: Floats, columns: Mapping[str, Floats], label: Callable[[str], str]
) -> list[Line]:
    lines = []
    for name, values in columns.items():
        lines.append(Line(f"{family}/{one_line(name)}", f"{noun} {one_line(name, 60)}", label(name), steps, values))
    return lines


def _in_charts(family: str, title: str, lines: Sequence[Line]) -> Iterator[tuple[str, str, Metric, Sequence[Line]]]:
    for start in range(0, len(lines), _LINES_IN_A_CHART):
        continued = f"{title}, continued" if start else title
        yield f"{family} {start}", continued, _REWARD, lines[start : start + _LINES_IN_A_CHART]


def _evaluations(summary: RunSummary) -> list[Line]:
    """Each at the step at which it was made: first the reward of their rollouts, and then the named scores."""
    trends: list[tuple[str, str, str, Trend]] = []
    if summary.eval_reward:
        trends.append(("eval_reward", "Reward in evaluations", "evaluation", summary.eval_reward.trend))
    for name, score in summary.scores.items():
        trends.append((f"scores/{name}", f"Held-out {one_line(name, 40)}", one_line(name, 40), score.trend))
    lines = []
    for key, title, label, trend in trends:
        if trend.points:
            steps, values = np.array(trend.points, dtype=float).T
            lines.append(Line(one_line(key), title, label, steps, np.where(np.isnan(values), np.inf, values), True))
    return lines


def _note(lines: Sequence[Line], metric: Metric) -> str:
    """What a reader could overlook in the picture."""
    notes = []
    values = lines[0].values
    zeros = int((values == 0).sum())
    if metric.heavy_tailed and zeros > 1:  # the first step's KL always is
        notes.append(f"0 on {zeros:,} of {count_of(int((~np.isnan(values)).sum()), 'step')}.")
    broken = len(np.unique(np.concatenate([line.steps[np.isinf(line.values)] for line in lines])))
    if broken:
        notes.append(f"Not finite on {count_of(broken, 'step')}, ticked in red.")
    return " ".join(notes)


def _condensed(values: Floats, stride: int, is_heavy_tailed: bool) -> tuple[Floats, Floats, Floats]:
    """Of each `stride` values: the mean, or the median of a heavy-tailed metric, the lowest and the highest."""
    padded = np.concatenate([values, np.full(-len(values) % stride, np.inf)])
    rows = np.sort(padded.reshape(-1, stride), axis=1)  # what is not finite comes last
    counts = np.isfinite(rows).sum(axis=1)
    numbers = np.arange(len(rows))
    middles = np.where(np.isfinite(rows), rows, 0).sum(axis=1) / np.maximum(counts, 1)
    if is_heavy_tailed:
        middles = rows[numbers, counts // 2]
    return np.where(counts, middles, np.inf), rows[:, 0], rows[numbers, counts - 1]


def _axis(steps: Floats) -> Json | list[int]:
    """Evenly spaced steps are given as a rule, which halves the page of a long run."""
    whole = np.round(steps).astype(int)
    spacings = np.diff(whole)
    if len(spacings) and spacings[0] > 0 and (spacings == spacings[0]).all():
        return {"from": int(whole[0]), "by": int(spacings[0])}
    return list(whole.tolist())


def _shortened(values: Floats) -> list[float | None]:
    """Five digits are more than a chart shows."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values.tolist()]
