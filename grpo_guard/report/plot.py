"""The trends as one PNG. It uses neither pyplot nor global settings, so it is safe beside the user's plots."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from grpo_guard._core.text import NEGLIGIBLE, one_line
from grpo_guard.report import wording
from grpo_guard.report.page_charts import kl_targets
from grpo_guard.report.summary import RunSummary
from grpo_guard.report.trends import LOG_FLOOR, Trend
from grpo_guard.stats.metrics import METRICS, Metric

# A chart each, after those of the reward, of any checks, and of the reward functions.
_CHARTS = ("kl", "beta", "entropy", "length", "tied_share", "truncated_share")
_COLUMNS = 4
_COLOURS = ("#1f6fb2", "#e08214", "#2a9d6f", "#9561c9", "#c9407a", "#7a7a2a", "#22a3b8", "#6b6b6b")
_ALARM = "#c62828"
_COMMAND = "#6a3fb5"
_MAX_MARKS = 20  # of each kind, the latest
# The share of the chart's width that a label takes.
_LABEL_WIDTH = 0.06
_FEW_POINTS = 30  # with fewer, each gets a dot


def trends_png(summary: RunSummary) -> bytes:
    """Eight charts over the steps, or more if the run needs them, with a line at each stop, rollback and command."""
    held_out = _held_out(summary)
    reward_charts = 2 + bool(summary.checks) + bool(held_out)
    names = _metrics_to_draw(summary, room=2 * _COLUMNS - reward_charts)
    figure, charts = _grid(reward_charts + len(names))
    metric_charts = dict(zip(names, charts[reward_charts:], strict=True))

    _draw_reward(charts[0], summary)
    if summary.checks:
        _draw_named(charts[1], "Independent checks", summary.checks, partial(one_line, limit=28))
    if held_out:
        _draw_named(charts[reward_charts - 2], "Held-out scores", held_out, partial(one_line, limit=28))
    function_label = partial(wording.function_label, summary, limit=28)
    _draw_named(charts[reward_charts - 1], "Reward by function", summary.functions, function_label)
    for name, axes in metric_charts.items():
        _draw_metric(axes, METRICS[name], summary.metrics[name])
    if summary.metrics["kl"].count:
        _draw_targets(metric_charts["kl"], summary)
    low, high = charts[0].get_xlim()
    if high - low < 2:  # a lone step would get ticks between the steps
        charts[0].set_xlim(round((low + high) / 2) - 1, round((low + high) / 2) + 1)
    _draw_marks(charts, summary)
    for axes in charts[-_COLUMNS:]:
        axes.set_xlabel("step", fontsize=9)

    png = io.BytesIO()
    FigureCanvasAgg(figure).print_png(png)  # type: ignore[no-untyped-call]
    return png.getvalue()


def _metrics_to_draw(summary: RunSummary, room: int) -> list[str]:
    """Where there are more than `room`, those that were not measured give way first, and then a constant beta."""
    names = wording.with_illustrations(summary, _CHARTS)
    dispensable = [name for name in reversed(names) if not summary.metrics[name].count]
    beta = summary.metrics["beta"]
    if beta.count and not (summary.info and summary.info.guard.target_kl) and beta.at_first == beta.lately:
        dispensable.append("beta")
    dropped = dispensable[: max(len(names) - room, 0)]
    return [name for name in names if name not in dropped]


def _held_out(summary: RunSummary) -> dict[str, Trend]:
    """A step holds the score of the evaluation before it, so that is drawn only for a run with no evaluations."""
    scores = {name: score.trend for name, score in summary.scores.items()}
    if not scores and not summary.eval_reward and summary.metrics["held_out"].count:
        return {METRICS["held_out"].legend: summary.metrics["held_out"]}
    return scores


def _grid(count: int) -> tuple[Figure, list[Axes]]:
    """So many empty charts, row by row."""
    rows = math.ceil(count / _COLUMNS)
    height = 2.5 * rows
    figure = Figure(figsize=(12, height), dpi=100, facecolor="white")
    figure.subplots_adjust(left=0.045, right=0.985, top=1 - 0.3 / height, bottom=0.45 / height, wspace=0.24, hspace=0.3)
    charts: list[Axes] = list(figure.subplots(rows, _COLUMNS, sharex=True).flat)
    for unused in charts[count:]:
        unused.remove()
    for axes in charts[count - _COLUMNS : count]:  # the lowest of each column
        axes.tick_params(labelbottom=True)
    return figure, charts[:count]


def _draw_reward(axes: Axes, summary: RunSummary) -> None:
    metric = METRICS["reward"]
    trends = {metric.legend: summary.metrics["reward"]}
    if summary.eval_reward:
        trends["evaluation"] = summary.eval_reward.trend
    lines = _draw_chart(axes, metric.title, trends)
    if "evaluation" in lines:
        lines["evaluation"].set_marker(".")
    if len(lines) > 1:
        _add_legend(axes, lines)


def _draw_named(axes: Axes, title: str, trends: Mapping[str, Trend], label: Callable[[str], str]) -> None:
    """A line for each of a user's functions."""
    shown = dict(list(trends.items())[: len(_COLOURS)])
    if len(shown) < len(trends):
        title += f" ({len(shown)} of {len(trends)})"
    lines = _draw_chart(axes, title, shown)
    if lines:
        _add_legend(axes, lines, label)


def _draw_metric(axes: Axes, metric: Metric, trend: Trend) -> None:
    _draw_chart(axes, metric.title, {metric.legend: trend})
    if metric.heavy_tailed and trend.count:
        _use_log_scale(axes, trend)
    if metric.is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1.0))


def _draw_chart(axes: Axes, title: str, trends: Mapping[str, Trend]) -> dict[str, Line2D]:
    """Returns the line of each trend that has a value."""
    axes.set_title(title, fontsize=10, loc="left", fontweight="bold", y=1)  # without y, each tick is laid out twice
    axes.yaxis.set_offset_position("right")  # a scale such as 1e7 would lie under the title
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    lines: dict[str, Line2D] = {}
    for name, trend in trends.items():
        if trend.count:
            lines[name] = _draw_line(axes, trend, _COLOURS[len(lines)])
    if not lines:
        axes.text(0.5, 0.5, "not measured", transform=axes.transAxes, ha="center", color="#777777")
        axes.set_yticks([])
    elif all(abs(value or 0) < NEGLIGIBLE for trend in trends.values() for _, value in trend.points):
        axes.set_ylim(-0.05, 1.05)  # and not an axis that magnifies rounding
    return lines


def _draw_line(axes: Axes, trend: Trend, colour: str) -> Line2D:
    steps, values = [], []
    dotted = trend.count < _FEW_POINTS
    for step, value in trend.points:
        if value is None:
            value = math.nan
            dotted = True  # a value between two gaps has no line to show it
        steps.append(step)
        values.append(value)
    (line,) = axes.plot(steps, values, color=colour, linewidth=1.1, marker="." if dotted else "", ms=4)
    return line


def _use_log_scale(axes: Axes, trend: Trend) -> None:
    values = [value for _, value in trend.points if value is not None]
    ticks_in_a_decade = (1, 2, 5) if max(values) / min(values) < 100 else (1,)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
    axes.yaxis.set_major_formatter(FuncFormatter(_log_tick))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _log_tick(value: float, position: int) -> str:
    """A trend raises what is lower than its floor, 0 too, to that floor."""
    return f"≤{LOG_FLOOR:g}" if math.isclose(value, LOG_FLOOR) else f"{value:g}"


def _draw_targets(axes: Axes, summary: RunSummary) -> None:
    targets = kl_targets(summary)
    ends = [*(step for step, _ in targets[1:]), summary.last_step]
    for (start, target), end in zip(targets, ends, strict=False):
        if target:
            (line,) = axes.plot([start, end], [target, target], "--", color="#444444", linewidth=0.9, scalex=False)
            _add_legend(axes, {"target": line})


def _draw_marks(charts: Sequence[Axes], summary: RunSummary) -> None:
    """A line in every chart, dotted in a dry run, and in the first a label where it would cover no other."""
    marks: list[tuple[int, str, str, str]] = []  # the step, label, colour and style of each
    for action in summary.actions.interventions[-_MAX_MARKS:]:
        marks.append((action.step, action.kind, _ALARM, "-" if action.applied else ":"))
    for reply in [reply for reply in summary.commands if reply.applied][-_MAX_MARKS:]:
        marks.append((reply.step, one_line(reply.label, 26), _COMMAND, "--"))
    first = charts[0]
    low, high = first.get_xlim()
    labelled: list[int] = []
    for step, text, colour, style in marks:
        for axes in charts:
            axes.axvline(step, color=colour, linewidth=0.9, linestyle=style)
        if all(abs(step - other) > _LABEL_WIDTH * (high - low) for other in labelled):
            labelled.append(step)
            label = first.text(step, 0.98, text, color=colour, size=8, rotation=90, ha="right", va="top")
            label.set(transform=first.get_xaxis_transform(), parse_math=False)


def _add_legend(axes: Axes, lines: Mapping[str, Line2D], label: Callable[[str], str] = str) -> None:
    # Matplotlib hides a label that starts with an underscore, and reads one with dollar signs as a formula.
    labels = [f" {label(name)}" for name in lines]
    legend = axes.legend(list(lines.values()), labels, fontsize=8, framealpha=0.7, edgecolor="none")
    for text in legend.get_texts():
        text.set_parse_math(False)
