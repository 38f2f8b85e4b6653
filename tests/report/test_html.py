"""The data of the page. tests/web/test_page.py looks at it in a browser."""

import math

import pytest
from typer.testing import CliRunner

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard.cli import app
from grpo_guard.records import Action, CommandReply, StepMetrics
from grpo_guard.report import page_charts, page_rollouts, plot
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.html import render_page
from grpo_guard.report.page_text import excerpt, text_parts
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.search import match_spans
from tests.detect.support import run
from tests.web.support import write_run


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return RunReader(write_run(tmp_path_factory.mktemp("reports") / "run"))


def summary_of(records):
    builder = SummaryBuilder(step_curves=page_charts.page_curves())
    for record in records:
        builder.add(record)
    return builder.summary(RunInfo("run", now(), now()))


def charts_of(records, **options):
    return {chart["key"]: chart for chart in page_charts.chart_data(summary_of(records), **options)["charts"]}


def test_a_foreign_log_gets_a_page_that_replaces_no_other_file(tmp_path):
    log = write_trl_log(tmp_path / "log", run(60, reward=0.0, noise=0.0, tied_share=1.0, kl=0.0))
    codes = [
        CliRunner().invoke(app, ["diagnose", str(log), "--html", str(tmp_path / name)]).exit_code
        for name in ("a.html", "a.html", "log")
    ]
    assert (codes, "<title>Verdict: wasted" in (tmp_path / "a.html").read_text(encoding="utf-8")) == ([1, 1, 2], True)


def test_a_run_with_no_step_yet_has_a_page():
    assert '"charts":[]' in render_page(summary_of([]))


def test_every_step_is_drawn_as_it_was_logged_also_after_a_huge_one():
    rewards, kls = [0.1, 1e18, 0.3, None, 3e-14], [0.0, 1e-9, 2e12, math.nan, 0.25]
    charts = charts_of(StepMetrics(step, rewards[step - 1], kl=kls[step - 1]) for step in range(1, 6))
    (reward,), (kl,) = charts["reward"]["series"], charts["kl"]["series"]
    assert (reward["steps"], reward["values"]) == ([1, 2, 3, 5], [0.1, 1e18, 0.3, 3e-14])
    assert (kl["values"], charts["kl"]["broken"]) == ([0.0, 1e-9, 2e12, None, 0.25], [4])


def test_a_metric_that_comes_late_is_drawn_at_its_own_steps():
    rows = [StepMetrics(step, 0.5) for step in range(1, 3000)]
    (line,) = charts_of([*rows, StepMetrics(3000, 0.5, entropy=2.0)])["entropy"]["series"]
    assert (line["steps"], line["values"]) == ([3000], [2.0])


def test_a_condensed_line_keeps_its_spikes_and_zeros_and_a_zoom_has_every_step():
    rows = [StepMetrics(step, step, grad_norm={7: 900.0, 8: math.inf}.get(step, 0.0)) for step in range(1, 101)]
    charts = charts_of(rows, points=10)
    (reward,), (gradient,) = charts["reward"]["series"], charts["grad_norm"]["series"]
    assert [reward[name][0] for name in ("lows", "values", "highs")] == [1, 5.5, 10]
    assert [gradient[name][0] for name in ("lows", "values", "highs")] == [0, 0, 900]
    assert charts["grad_norm"]["note"].startswith("0 on 98 of 100 steps. Not finite on 1 step")
    assert charts_of(rows, points=10, steps=(50, 52))["reward"]["series"][0]["values"] == [49, 50, 51, 52, 53]


def test_no_reward_function_is_dropped_in_silence():
    charts = charts_of([StepMetrics(1, 0.5, {f"f{number}": 0.0 for number in range(13)})])
    assert [len(chart["series"]) for key, chart in charts.items() if key.startswith("rewards")] == [6, 6, 1]


def test_the_plot_marks_commands_and_no_label_covers_another(monkeypatch):
    figure, charts = plot._grid(8)
    monkeypatch.setattr(plot, "_grid", lambda count: (figure, charts[:count]))
    command = CommandReply("a", 20, "set", True, "", {"weight.$\\bad{$": 0.5})
    plot.trends_png(summary_of([*run(100), command, Action("rollback", 70, ""), Action("stop", 71, "")]))
    assert [label.get_text() for label in charts[0].texts] == ["rollback", command.label]
    assert [line.get_xdata()[0] for line in charts[2].lines[1:]] == [70, 71, 20]


def test_the_scale_of_an_axis_is_clear_of_the_title(monkeypatch):
    figure, charts = plot._grid(8)
    monkeypatch.setattr(plot, "_grid", lambda count: (figure, charts[:count]))
    plot.trends_png(summary_of(run(100, reward=3e7, noise=1e6)))
    scale, title = charts[0].yaxis.get_offset_text(), charts[0]._left_title
    assert (scale.get_text(), title.get_text()) == ("1e7", "Reward")
    assert not scale.get_window_extent().overlaps(title.get_window_extent())


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("plain", ["text"]),
        ("opened by the template</think>4", ["reasoning", "text"]),
        ("<THINK>a</THINK><tool_call>b</tool_call>c<tool_response>d", ["reasoning", "call", "text", "result"]),
    ],
)
def test_a_completion_is_laid_out_whole(text, kinds):
    parts = text_parts(text, is_prompt=False)
    assert ([part["kind"] for part in parts], "".join(part["text"] for part in parts)) == (kinds, text)


@pytest.mark.parametrize(
    ("pattern", "match"), [("x*", "xx"), ("é$", "é"), (r"\bxx\b", "xx"), ("(?s)xx.*", "xx" + " " * 238)]
)
def test_an_excerpt_shows_the_match(pattern, match):
    text = "😀 " * 500 + "xx" + " " * 500 + "é"
    assert excerpt(text, match_spans(text, pattern))[1] == match


def test_too_many_rounds_are_thinned_evenly_but_for_those_around_marks_audits_and_the_newest(reader, monkeypatch):
    monkeypatch.setattr(page_rollouts, "ROUND_BYTES", reader.size(streams.TRAIN_ROUNDS) // 3 + 1)
    groups, note = page_rollouts.page_groups(reader, {38}, 80)
    assert {group["step"] for group in groups} == {*range(1, 81, 3), *range(36, 41), *range(10, 81, 10), 78, 79}
    assert "1 round in 3" in note


def test_too_many_samples_are_thinned_and_the_page_says_so(reader, monkeypatch):
    monkeypatch.setattr(page_rollouts, "SAMPLE_BYTES", 4000)
    groups, note = page_rollouts.page_groups(reader, (), 80)
    audited = [group["step"] for group in groups if "reason" in group["rollouts"][3]]
    assert (audited, "1 audit sample in 2" in note) == ([10, 30, 50, 70], True)
