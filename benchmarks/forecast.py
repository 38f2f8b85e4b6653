"""Backtests the forecast and early stopping on public runs with model-labelled verdicts, for docs/evidence.md.

Each run is cut at 35%, 50%, 65% and 80% of its length. Errors are mean absolute errors, in standard deviations of the
run's values. "Stays" predicts the mean of the last tenth, or quarter, of the steps so far. The forecast's form was
chosen on half of the repositories, and "unseen" is the other half. Its 90% band was checked on all of them.

Early stopping is replayed on the reward of the healthy runs with 200 rows or more. A stop is too early if over a fifth
of the run's gain was still to come.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

from benchmarks.command_line import new_parser, require_data
from grpo_guard._core.text import percent, table
from grpo_guard.ingest.log import read_log
from grpo_guard.records import is_finite
from grpo_guard.report.trends import TREND_POINTS
from grpo_guard.stats.forecast import FINAL_SHARE, forecast
from grpo_guard.stats.plateau import Plateau
from grpo_guard.stats.series import Series
from grpo_guard.store.files import read_lines

CUTS = (0.35, 0.5, 0.65, 0.8)
Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Curve:
    points: Points
    verdict: str
    unseen: bool  # whether its repository was left out when the method was chosen

    def mean_before(self, step: float, share: float) -> float:
        return fmean(value for at, value in self.points if step * (1 - share) < at <= step)


def curves(folder: Path) -> Iterator[tuple[str, Curve]]:
    (path,) = require_data(folder, "labels.jsonl")
    labels = list(read_lines(path, dict))
    unseen = sorted({label["source_repo"] for label in labels})[1::2]
    for label in labels:
        steps = list(read_log(folder / label["file"]).steps())
        for metric in ("reward", "loss"):
            points = [(row.step, getattr(row, metric)) for row in steps if is_finite(getattr(row, metric))]
            if len({value for _, value in points}) > 1:
                yield metric, Curve(points, label["verdict"], label["source_repo"] in unseen)


def backtest(name: str, runs: Sequence[Curve], cuts: Sequence[float]) -> list[str]:
    """Errors are in standard deviations of the run's own values, so that runs of any scale count alike."""
    errors, held = [], []
    for run, cut in ((run, cut) for run in runs for cut in cuts):
        last, series = run.points[-1][0], Series.empty(resolution=TREND_POINTS)
        seen = [point for point in run.points if point[0] <= cut * last]
        series.record([step for step, _ in seen], [value for _, value in seen])
        if result := forecast(series.points(), last):
            truth, scale = run.mean_before(last, FINAL_SHARE), pstdev(value for _, value in run.points)
            guesses = (result.value, run.mean_before(seen[-1][0], 0.1), run.mean_before(seen[-1][0], 0.25))
            errors.append([abs(guess - truth) / scale for guess in guesses] + [(result.high - result.low) / 2 / scale])
            held.append(result.low <= truth <= result.high)
    means = [f"{fmean(column):.2f}" for column in zip(*errors, strict=True)] or ["n/a"] * 4
    return [name, f"{len(held)} of {len(runs) * len(cuts)}", *means, percent(fmean(held) if held else None)]


def stopping(runs: Sequence[Curve], patience: int, window: int, every: int) -> list[str]:
    """A stop is too early if the run had over a fifth of its gain still to make."""
    early, used = 0, []
    for run in runs:
        values, plateau = [value for _, value in run.points], Plateau(patience, window)
        for end in range(every, len(values) + 1, every):
            if (plateau := plateau.after(end, fmean(values[end - every : end]))).exhausted:
                break
        edge, end = max(1, len(values) // 10), end if plateau.exhausted else len(values)
        first, final, then = fmean(values[:edge]), fmean(values[-edge:]), fmean(values[max(0, end - edge) : end])
        early += final - then > (final - first) / 5
        used.append(end / len(values))
    return [str(every), str(patience), str(window), f"{early} of {len(runs)}", percent(fmean(used))]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("runs", type=Path, help="a folder of logs with a labels.jsonl")
    loaded = list(curves(parser.parse_args().runs))
    rewards, losses = ([curve for metric, curve in loaded if metric == name] for name in ("reward", "loss"))
    rows = [backtest(f"reward, at {cut:.0%}", rewards, [cut]) for cut in CUTS]
    rows.append(backtest("reward, all four", rewards, CUTS))
    rows.append(backtest("reward, unseen repositories", [run for run in rewards if run.unseen], CUTS))
    rows.append(backtest("loss, all four", losses, CUTS))
    print(table(("", "shown", "forecast", "stays (tenth)", "stays (quarter)", "half band", "in band"), rows), "\n")

    healthy = [run for run in rewards if run.verdict == "healthy" and len(run.points) >= 200]
    rules = [(10, 1, 1), (10, 10, 1), (50, 50, 1), (5, 1, 10), (5, 5, 10), (10, 1, 10), (10, 10, 10)]
    header = ("steps a value", "patience", "window", "stopped too early", "steps used")
    print(table(header, [stopping(healthy, *rule) for rule in rules]), "\n")

    points, began = max((run.points for run in rewards), key=len)[:400], time.process_time()
    for _ in range(100):
        forecast(points, 800)
    print(f"One forecast from {len(points)} points: {(time.process_time() - began) * 10:.2f} ms of CPU")


if __name__ == "__main__":
    main()
