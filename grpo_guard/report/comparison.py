"""Several runs as text for a terminal: their ranking, their curves side by side, and the settings that differ."""

from collections.abc import Mapping, Sequence

from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import count_of, number, one_line, table
from grpo_guard.detect.registry import has_entry
from grpo_guard.pipeline.diagnosis import Replay
from grpo_guard.report import wording
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.ranking import REWARD, Ranking, Standing
from grpo_guard.report.summary import RunSummary
from grpo_guard.report.terminal import TRENDS, bullets, entry_lines, wrapped
from grpo_guard.stats.metrics import METRICS
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import RewardsOnly

_COMPARED_SPARKLINE_WIDTH = 20
# With more runs than this, a column for each does not fit a terminal, and each gets a row.
_MAX_RUN_COLUMNS = 4
_MAX_SETTING_COLUMNS = 5
_MAX_UNREAD = 8
_LABEL_CHARACTERS = 36
_HIGHEST_RATE = "highest logged learning rate"
# These differ between any two runs. The last two are verl's.
_NOT_SETTINGS = (
    *("output_dir", "logging_dir", "run_name", "hub_model_id"),
    *("trainer.experiment_name", "trainer.default_local_dir"),
)


def summarize_with_scores(replay: Replay) -> RunSummary:
    """The summary of a diagnosis, and of a run folder's evaluations too, which its steps hold only in part."""
    builder = SummaryBuilder()
    for batch in replay.log.batches():
        builder.add(batch)
    if replay.log.info:
        reader = RunReader(replay.log.path)
        for evaluation in reader.read(streams.EVALS):
            builder.add(evaluation)
        for round_ in reader.read_new_as(streams.EVAL_ROUNDS, RewardsOnly):
            builder.add(round_)
    return builder.replay_summary(replay)


def comparison_text(summaries: Sequence[RunSummary], ranking: Ranking, unread: Sequence[str] = ()) -> str:
    """What `grpo-guard compare` prints.

    Args:
        summaries: Of the runs, in the order of the ranking's `standings`.
        ranking: Of those runs.
        unread: For each run or log that was left out, why.
    """
    labels = [_shortened(standing.name) for standing in ranking.standings]
    paragraphs = [
        "\n".join(wrapped(ranking.why)),
        _ranking_table(summaries, ranking),
        "\n".join(line for note in ranking.notes for line in wrapped(note)),
    ]
    if len(summaries) <= _MAX_RUN_COLUMNS:
        rows = [*_verdict_rows(summaries), *_trend_rows(summaries), *_problem_rows(summaries)]
        paragraphs += [_padded(["", *labels], rows), _settings_in_rows(summaries, labels)]
    else:
        paragraphs.append(_settings_in_columns(summaries, labels, ranking.order))
    sources = []
    for position in ranking.order:
        sources.append(f"{labels[position]}: {one_line(wording.source_line(summaries[position]))}")
    paragraphs.append("\n".join(sources))
    left_out = list(unread[:_MAX_UNREAD])
    if len(unread) > _MAX_UNREAD:
        left_out.append(f"And {len(unread) - _MAX_UNREAD:,} more, which --json lists.")
    paragraphs.append("\n".join(bullets("Left out", left_out)))
    kinds = []
    for summary in summaries:
        kinds += [problem.kind for problem in summary.findings.problems if has_entry(problem.kind, problem.subject)]
    paragraphs.append("\n".join(entry_lines(kinds)))
    return "\n\n".join(filter(None, paragraphs))


def _shortened(name: str) -> str:
    """The names of a sweep tend to share their start, so more of the end is kept."""
    if len(name) > _LABEL_CHARACTERS:
        start = _LABEL_CHARACTERS // 3
        name = f"{name[:start]}…{name[start + 1 - _LABEL_CHARACTERS :]}"
    return one_line(name)


def _ranking_table(summaries: Sequence[RunSummary], ranking: Ranking) -> str:
    shows_reward = ranking.measure != REWARD
    header = ["rank", "run", "verdict", one_line(ranking.measure.label, 34)]
    if shows_reward:
        header.append("reward")
    header += ["last step", "note"]
    rows = []
    for position in ranking.order:
        standing, summary = ranking.standings[position], summaries[position]
        row = [str(standing.rank), _shortened(standing.name), summary.findings.verdict, _score_cell(standing)]
        if shows_reward:
            row.append(number(standing.reward_late))
        remark = ""
        if standing.held_back_by:
            remark = f"held back: {one_line(standing.held_back_by, 70)}"
        elif standing.within_noise:
            remark = "within noise of the first"
        rows.append([*row, f"{summary.last_step:,}", remark])
    if not any(row[-1] for row in rows):
        return _padded(header[:-1], [row[:-1] for row in rows])
    return _padded(header, rows)


def _score_cell(standing: Standing) -> str:
    if standing.score is None or standing.score_margin is None:
        return number(standing.score)
    return f"{number(standing.score)} ± {standing.score_margin:.2g}"


def differing_settings(summaries: Sequence[RunSummary]) -> dict[str, list[object]]:
    """The settings that at least two of the runs state, with different values. None stands for one not stated."""
    settings_by_run = list(map(_settings, summaries))
    names: set[str] = set()
    for settings in settings_by_run:
        names.update(settings)
    differing = {}
    for name in sorted(names.difference(_NOT_SETTINGS)):
        stated = {repr(settings[name]) for settings in settings_by_run if name in settings}
        if len(stated) > 1:
            differing[name] = [settings.get(name) for settings in settings_by_run]
    return differing


def _settings(summary: RunSummary) -> dict[str, object]:
    settings: dict[str, object] = {}
    highest_rate = summary.metrics["learning_rate"].highest
    if highest_rate is not None:
        settings[_HIGHEST_RATE] = float(f"{highest_rate:.2g}")
    if summary.source:
        settings.update(summary.source.settings)
    return settings


def _verdict_rows(summaries: Sequence[RunSummary]) -> list[list[str]]:
    verdicts, rows, last_steps = ["verdict"], ["rows"], ["last step"]
    for summary in summaries:
        verdicts.append(summary.findings.verdict)
        if summary.source:
            rows.append(f"{summary.source.rows:,}")
            last_steps.append(number(summary.source.last_step))
        else:
            rows.append(f"{summary.steps:,}")
            last_steps.append(number(summary.last_step))
    return [verdicts, rows, last_steps]


def _trend_rows(summaries: Sequence[RunSummary]) -> list[list[str]]:
    rows = []
    for name in TRENDS:
        metric = METRICS[name]
        trends = [summary.metrics[name] for summary in summaries]
        if not any(trend.count for trend in trends):
            continue
        ends, sparklines = [metric.label], [""]
        for trend in trends:
            if trend.count:
                ends.append(" → ".join(wording.trend_ends(trend, metric)))
                sparklines.append(wording.trend_sparkline(trend, _COMPARED_SPARKLINE_WIDTH, metric))
            else:
                ends.append("n/a")
                sparklines.append("")
        rows.append(ends)
        if name == "reward":
            rows.append(sparklines)
            rows += _check_rows(summaries)
    return rows


def _check_rows(summaries: Sequence[RunSummary]) -> list[list[str]]:
    rows: dict[str, list[str]] = {}
    for column, summary in enumerate(summaries, 1):
        for name, trend in summary.checks.items():
            row = rows.setdefault(name, [f"check {one_line(name, 34)}"] + ["n/a"] * len(summaries))
            row[column] = " → ".join(wording.trend_ends(trend, METRICS["reward"]))
    return list(rows.values())


def _problem_rows(summaries: Sequence[RunSummary]) -> list[list[str]]:
    """A row for each kind. Where a run has several findings of a kind, the worst is written last, and so stays."""
    rows: dict[str, list[str]] = {}
    for column, summary in enumerate(summaries, 1):
        for finding in reversed(summary.findings.problems):
            if finding.kind not in rows:
                rows[finding.kind] = [one_line(finding.kind, 40)] + [""] * len(summaries)
            cell = str(finding.severity)
            if finding.explained_by:
                cell += f", due to {one_line(finding.explained_by, 40)}"
            elif finding.onset_step:
                cell += f" from {finding.onset_step:,}"
            rows[finding.kind][column] = cell
    in_order = dict.fromkeys(finding.kind for summary in summaries for finding in summary.findings.problems)
    return [rows[kind] for kind in in_order]


def shown_settings(summaries: Sequence[RunSummary]) -> Mapping[str, list[object]]:
    """Those that differ, without what another of them says already."""
    differing = differing_settings(summaries)
    rates = differing.get("learning_rate")
    if rates and None not in rates:
        differing.pop(_HIGHEST_RATE, None)
    stated = {name for summary in summaries for name in _settings(summary)}
    sections = {name.partition(".")[0] for name in stated if "." in name}  # whose settings are also given with dots
    return {name: values for name, values in differing.items() if name not in sections}


def _settings_in_rows(summaries: Sequence[RunSummary], labels: Sequence[str]) -> str:
    rows = []
    for name, values in shown_settings(summaries).items():
        rows.append([one_line(name, 40), *map(_setting_cell, values)])
    lines = ["No stored setting differs."]
    if rows:
        lines = ["Settings that differ", _padded(["", *labels], rows)]
    return "\n".join(lines + _without_settings(summaries, labels))


def _settings_in_columns(summaries: Sequence[RunSummary], labels: Sequence[str], order: Sequence[int]) -> str:
    """Those that take the most values come first, as they are what a sweep sweeps."""
    differing = shown_settings(summaries)
    names = sorted(differing, key=lambda name: len(set(map(repr, differing[name]))), reverse=True)
    shown, others = names[:_MAX_SETTING_COLUMNS], names[_MAX_SETTING_COLUMNS:]
    lines = ["No stored setting differs."]
    if shown:
        rows = []
        for position in order:
            rows.append([labels[position], *(_setting_cell(differing[name][position], 20) for name in shown)])
        lines = ["Settings that differ", _padded(["run", *map(_shortened, shown)], rows)]
    if others:
        lines += wrapped(f"--json has {count_of(len(others), 'more setting')}: {', '.join(others[:20])}.")
    return "\n".join(lines + _without_settings(summaries, labels))


def _without_settings(summaries: Sequence[RunSummary], labels: Sequence[str]) -> list[str]:
    without = []
    for label, summary in zip(labels, summaries, strict=True):
        if not summary.source or not summary.source.settings:
            without.append(label)
    if not without:
        return []
    if len(without) == len(labels):
        return ["None of these logs stores its settings."]
    return wrapped(f"No settings are stored with: {', '.join(without)}.")


def _setting_cell(value: object, limit: int = 40) -> str:
    if value is None:
        return "n/a"
    return one_line(as_text(value), limit)


def _padded(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table whose last column is padded too."""
    width = max(len(row[-1]) for row in (header, *rows))
    return table([*header[:-1], header[-1].ljust(width)], rows)
