import math
import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard.cli import app
from grpo_guard.records import Action, AuditPack, Finding, Group, Rollout, Round, Sample, StepMetrics
from grpo_guard.report import page_charts, page_rollouts
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.html import run_page
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter
from tests.detect.support import run
from tests.support import HOSTILE

ATTACK = HOSTILE + "</script><!--<script><img src=x onerror='window.pwned=1'><svg onload='window.pwned=1'>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Fails the test if the page raises, logs an error or asks for anything."""
    problems, context = [], browser.new_context(offline=True)

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    writer = RunWriter(folder)
    info = RunInfo(ATTACK, now(), now(), status="crashed", reason=ATTACK, step=100)
    writer.write(streams.RUN, replace(info, settings={"guard": {"group_by": "topic"}}))
    for row in run(100, rewards={ATTACK: 0.0, "other": 1.0}):
        text = ATTACK if row.step == 100 else f"answer number {row.step}"
        group = Group((Rollout(row.step, {ATTACK: 0.0}, completion=text),) * 2, ATTACK, columns={"topic": ATTACK})
        writer.append(streams.STEPS, row)
        writer.append(streams.TRAIN_ROUNDS, Round(row.step, row.step, "train", (group,)))
        if row.step % 10 == 0:
            sample = Sample(None, None, row.step, 0, ATTACK, text, {}, None, "A reason", group, 0, step=row.step)
            pack = AuditPack(row.step, {}, {}, (replace(sample, uniform=row.step > 70),))
            writer.write_audit(pack, markdown="")
    writer.append(streams.FINDINGS, Finding(ATTACK, "warning", 37, 40, ATTACK, ATTACK))
    writer.append(streams.ACTIONS, Action("veto", 60, ATTACK))
    (folder / "page.html").write_text(run_page(folder), encoding="utf-8")
    return folder


def test_hostile_text_is_only_ever_text(visit, folder):
    page = visit(folder / "page.html")
    page.click("#samples summary")
    assert "<img src=x onerror" in page.inner_text("#samples pre.completion")
    assert (page.evaluate("window.pwned"), page.locator("img, svg, a").count(), page.locator("script").count()) == (
        None,
        0,
        2,
    )
    assert not set(page.inner_text("body")) & set("\x1b\u202e")


def test_a_drag_zooms_every_chart_and_narrows_the_samples(visit, folder):
    page = visit(folder / "page.html")
    other_chart = "document.querySelectorAll('canvas')[1].toDataURL()"
    chart = page.locator(".u-over").first
    chart.scroll_into_view_if_needed()
    box, before = chart.bounding_box(), page.evaluate(other_chart)
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + 20, steps=3)
    page.mouse.up()
    assert [int(page.input_value(name)) for name in ("#from", "#to")] == pytest.approx([25, 56], abs=2)
    assert (page.locator(".sample").count(), page.evaluate(other_chart) != before) == (3, True)
    page.click("#reset")
    assert page.locator(".sample").count() == 10


def test_a_click_on_a_chart_or_a_finding_leads_to_that_steps_groups(visit, folder):
    page = visit(folder / "page.html")
    page.locator(".u-over").first.click()
    assert f"answer number {page.input_value('#step')}" in page.inner_text("#groups")
    assert int(page.input_value("#step")) == pytest.approx(50, abs=1)
    page.click(".finding button")
    page.click("#later")
    assert "answer number 38" in page.inner_text("#groups")
    assert page.evaluate("data.marks.map(mark => [mark.step, mark.kind])") == [[37, "warning"], [60, "action"]]


def test_samples_are_searched_filtered_and_sorted(visit, folder):
    page = visit(folder / "page.html")
    page.fill("#search", "Answer Number")
    page.select_option("#kind", "random")
    page.select_option("#order", "low")
    assert page.locator("pre.completion").all_inner_texts() == ["answer number 80", "answer number 90"]


def test_it_fits_a_phone(visit, folder):
    assert visit(folder / "page.html", width=360).evaluate("document.documentElement.scrollWidth") == 360


def test_a_foreign_log_gets_a_page_that_replaces_no_other_file(visit, tmp_path):
    log = write_trl_log(tmp_path / "log", run(60, reward=0.0, noise=0.0, tied_share=1.0, kl=0.0))
    codes = [
        CliRunner().invoke(app, ["diagnose", str(log), "--html", str(tmp_path / name)]).exit_code
        for name in ("a.html", "a.html", "log")
    ]
    page = visit(tmp_path / "a.html")
    assert (codes, page.inner_text("h1"), page.locator("canvas").count()) == ([1, 1, 2], "Verdict: wasted", 5)


def test_a_run_with_no_step_yet_has_a_page(visit, tmp_path):
    RunWriter(tmp_path).write(streams.RUN, RunInfo("run", now(), now()))
    (tmp_path / "page.html").write_text(run_page(tmp_path), encoding="utf-8")
    assert visit(tmp_path / "page.html").inner_text("#hint") == "No steps yet."


def chart_data_of(rows):
    builder = SummaryBuilder(step_curves=page_charts.page_curves())
    for row in rows:
        builder.add(row)
    return page_charts.chart_data(builder.summary(RunInfo("run", now(), now())))


def line_of(data, title):
    return next(chart["series"][0]["values"] for chart in data["charts"] if chart["title"] == title)


def test_every_step_is_drawn_as_it_was_logged_also_after_a_huge_one():
    rewards, kls = [0.1, 1e18, 0.3, None, 3e-14], [0.0, 1e-9, 2e12, math.nan, 0.25]
    data = chart_data_of(StepMetrics(step, rewards[step - 1], kl=kls[step - 1]) for step in range(1, 6))
    assert (data["steps"], line_of(data, "Reward")) == ([1, 2, 3, 4, 5], rewards)
    assert line_of(data, "KL") == [None, 1e-9, 2e12, None, 0.25]


def test_a_metric_that_comes_late_is_drawn_at_its_own_steps():
    rows = [StepMetrics(step, 0.5) for step in range(1, 3000)]
    data = chart_data_of([*rows, StepMetrics(3000, 0.5, entropy=2.0)])
    assert line_of(data, "Entropy") == [None] * 2999 + [2.0]


def test_a_long_run_is_drawn_as_means_of_equal_stretches(monkeypatch):
    monkeypatch.setattr(page_charts, "MAX_POINTS", 1500)
    data = chart_data_of(StepMetrics(step, float(step)) for step in range(1, 5001))
    assert (data["steps"], data["stride"]) == (list(range(1, 5001, 4)), 4)
    assert line_of(data, "Reward")[:2] == [2.5, 6.5]


def test_too_many_rounds_are_thinned_evenly_but_for_those_around_marks_and_the_newest(folder, monkeypatch):
    reader = RunReader(folder)
    monkeypatch.setattr(page_rollouts, "ROUND_BYTES", reader.size(streams.TRAIN_ROUNDS) // 4 + 1)
    steps = [round_["step"] for round_ in page_rollouts.round_data(reader, {38}, 100)["rounds"]]
    assert steps == sorted({*range(1, 101, 4), *range(36, 41), 98, 99, 100})


def test_too_many_samples_are_thinned_and_still_counted(folder, monkeypatch):
    monkeypatch.setattr(page_rollouts, "SAMPLE_BYTES", 5000)
    thinned = page_rollouts.sample_data(RunReader(folder))
    assert (thinned["sampleCount"], 0 < len(thinned["samples"]) < 10) == (10, True)
