"""The front end in Chromium: against the real server, and as the offline page."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from benchmarks.scenarios.idle_loop import IdleLoop, catch_up
from grpo_guard import guard_loop
from grpo_guard.cli import app
from grpo_guard.report.html import run_page
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from tests.support import ROOT
from tests.web.support import ATTACK, FALL, STEPS, eventually, round_at, viewer, write_run

PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)
both = pytest.mark.parametrize("where", ["viewer", "offline"])


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    reports = tmp_path_factory.mktemp("reports")
    write_run(reports / "a")
    overseen = shutil.copytree(ROOT / "tests/fixtures/format-1/records", reports / "overseen")
    scenario = next(RunReader(overseen).read(streams.TWIN_SCENARIOS))
    miss = {"step": 3, "worker": ATTACK, "kind": "k", "action": "a", "source": "model", "cost": 9.0, "replayed": True}
    RunWriter(overseen).append(streams.TWIN_SCENARIOS, scenario | {"batch_index": 3, "misses": [miss]})
    RunWriter(overseen).append_all(streams.WORKER_TRUST, ({"batch_index": n, "trust": {ATTACK: n / 4}} for n in (2, 3)))
    (reports / "a.html").write_text(run_page(reports / "a"), encoding="utf-8")
    (reports / "one.jsonl").write_text(
        json.dumps({"step": 1, "reward": 0.0, "loss": 0.0, "learning_rate": 3e-5}) + "\n"
    )
    return reports


@pytest.fixture(scope="module")
def served(reports):
    with viewer(reports, "--no-browser", "--by", "ada") as served:
        yield served


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        tab.set_default_timeout(PATIENCE_MS)
        yield tab


@pytest.fixture
def visit(tab, served, reports):
    """Fails the test if the page raises, logs anything, or asks for anything but its own server."""
    problems = []
    own = (served.url.split("?")[0], reports.as_uri())
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: request.url.startswith(own) or problems.append(request.url),
    }

    def open_view(where, view, query="", *, run="a", width=1280):
        tab.set_viewport_size({"width": width, "height": 700})
        base = served.url if where == "viewer" else (reports / f"{run}.html").as_uri()
        tab.goto(f"{base}#/{view}?{f'run={run}&' if where == 'viewer' and run else ''}{query}")
        expect(tab.locator(f"main[data-key^='{view} ']")).to_be_visible()
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_view
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


def drawn(page, key):
    """What a chart shows: the first line's value by step, and the ends and labels of its axis of values."""
    read = """({ drawn: { lines: [line], plot } }) => ({
        values: line.steps.map((step, index) => [step, line.values[index]]),
        range: [plot.scales.y.min, plot.scales.y.max], ticks: plot.axes[1]._values,
        steps: [plot.scales.x.min, plot.scales.x.max] })"""
    chart = page.locator(f"[data-chart='{key}']").evaluate(read)
    return chart | {"values": dict(chart["values"])}


def boxes(page):
    return [page.input_value("#from"), page.input_value("#to")]


@both
def test_hostile_text_is_only_ever_text_and_every_view_fits_a_phone(visit, where):
    prompt = round_at(STEPS).groups[0].prompt_id
    views = {"run": "", "rollouts": "match=onerror", "group": f"step={STEPS}&match=img", "prompt": f"prompt={prompt}"}
    for view, query in views.items():
        page = visit(where, view, query, width=360)
        expect(page.locator("main")).to_contain_text("<img src=x onerror")
        assert not set(page.inner_text("body")) & set("\x1b\u202e")
        assert page.evaluate("[window.pwned, document.documentElement.scrollWidth <= innerWidth]") == [None, True]
        assert page.locator("main img, main script, main [onload], main a:not([href^='#/']):not(.button)").count() == 0


@both
def test_the_cause_and_the_cure_come_first_and_once_with_one_set_of_figures(visit, where):
    page = visit(where, "run", width=360)
    expect(page.locator("#postmortem")).to_contain_text("answer 36-1-0")
    text = page.inner_text("main")
    assert (text.count(FALL), text.count("Lower the rate."), "0.793" in text, "answer 79-1-0" in text) == (
        1,
        1,
        False,
        True,
    )
    advice = page.locator(".advice").first.bounding_box()
    assert advice["y"] + advice["height"] < 500


@both
def test_the_charts_show_zeros_gaps_and_each_evaluation_at_its_step(visit, where):
    page = visit(where, "run")
    expect(page.locator("#by-column tr")).to_have_count(22)
    gradient = drawn(page, "grad_norm")
    assert (list(gradient["values"].values()).count(0), gradient["ticks"][0]) == (70, "0")
    assert [drawn(page, "kl")["values"][step] for step in (59, 60, 61)] == [0.05, None, 0.05]
    assert drawn(page, "entropy")["range"] == pytest.approx([0, 1], abs=0.1)
    assert drawn(page, "scores/accuracy")["values"] == {0: 0, 40: 0.4, STEPS: 0.8}
    assert (drawn(page, "learning_rate")["values"][5], drawn(page, "checks 0")["values"][5]) == (1e-6, 0.5)
    events = page.locator(".event").evaluate_all("events => events.map((event) => event.classList[1])")
    assert events == ["command", "critical", "warning", "action", "action"]


@both
def test_a_zoom_is_typed_or_dragged_and_survives_reload_and_back(visit, where):
    page = visit(where, "run", "from=10&to=30")
    expect(page.locator("#to")).to_have_value("30")
    page.fill("#from", "60")
    page.press("#from", "Tab")
    page.keyboard.type("70\n")
    expect(page.locator("#from[value='60']")).to_be_visible()
    page.reload()
    assert (boxes(page), drawn(page, "kl")["steps"]) == (["60", "70"], [60, 70])
    page.go_back()
    expect(page.locator("#to")).to_have_value("30")
    assert (boxes(page), drawn(page, "kl")["steps"]) == (["10", "30"], [10, 30])

    chart = page.locator(".u-over").first
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.27, box["y"] + 90)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.73, box["y"] + 90, steps=2)
    page.mouse.up()
    expect(page.locator("#to")).to_have_value("25")
    assert drawn(page, "grad_norm")["steps"] == [15, 25]


@both
def test_a_shaky_click_opens_the_step_and_back_returns_to_the_place(visit, where):
    page = visit(where, "run", "from=0&to=40")
    expect(page.locator("#to")).to_have_value("40")
    chart = page.locator("[data-chart=entropy] .u-over")
    chart.scroll_into_view_if_needed()
    box, scrolled = chart.bounding_box(), page.evaluate("scrollY")
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + 2, box["y"] + 41)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("Step 20")
    expect(page.locator("h1")).to_be_focused()
    page.go_back()
    expect(chart).to_be_visible()
    assert page.evaluate("scrollY") == scrolled > 0


@both
def test_a_link_opens_the_group_that_it_means(visit, where):
    page = visit(where, "run")
    page.click("text=round 7, group 2")
    expect(page.locator("#group")).to_contain_text("answer 7-1-0")
    page.go_back()
    page.click("#postmortem h3 a")
    expect(page.locator("#group")).to_contain_text("answer 36-1-0")
    page = visit(where, "rollouts", "show=random&order=old")
    expect(page.locator("#found")).to_have_text("4 of 960 rollouts")
    page.click(".hit a")
    expect(page.locator(".rollout:focus")).to_contain_text("answer 50-2-3")
    for typed, shown in (("9999", STEPS), ("-5", 1)):
        page.fill("#step", typed)
        page.press("#step", "Enter")
        expect(page.locator("h1")).to_have_text(f"Step {shown}")
        assert page.input_value("#step") == str(shown)


@both
def test_a_search_covers_all_the_text_shows_its_match_and_pages_on(visit, where):
    page = visit(where, "rollouts")
    page.fill("#match", "Answer 33-2-1")
    expect(page.locator(".hit mark")).to_have_text("answer 33-2-1")
    page.click(".hit a")
    expect(page.locator(".rollout mark")).to_be_in_viewport()
    page = visit(where, "rollouts", "match=sorry&order=old")
    expect(page.locator("#found")).to_have_text("117 of 960 rollouts")
    page.click("#next-page")
    expect(page.locator(".hit .completion").first).to_have_text("answer 49-1-1 sorry")


@both
def test_a_chat_is_laid_out_and_a_prompt_is_followed(visit, where):
    page = visit(where, "group", "step=70&group=0&match=capital")
    titles = ["assistant · reasoning", "tool call", "tool result", "assistant · reasoning"]
    expect(page.locator(".rollout .part-title")).to_have_text(titles)
    expect(page.locator(".rollout mark")).to_have_count(2)
    page.click("#follow")
    expect(page.locator(".moment a")).to_have_text(
        [f"Step {step}" for step in range(1, STEPS) if (10 - 3 * step) % 20 < 3]
    )


def test_the_keyboard_zooms_a_chart_and_opens_a_step(visit):
    page = visit("offline", "run")
    expect(page.locator("#to")).to_have_value(str(STEPS))
    page.locator(".plot").first.focus()
    for key in ("Home", "Shift+ArrowRight", "ArrowRight", "+"):
        page.keyboard.press(key)
    expect(page.locator("#to")).to_have_value("26")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Step 6")


def test_the_keyboard_alone_labels_into_the_file_of_review(visit, reports):
    page = visit("viewer", "runs", "filter=fell from 0.812", run="")
    expect(page.locator(".run-name")).to_have_count(1)
    for keys, selector in (
        ("j Enter", ".tabs"),
        ("3", ".hit"),
        ("j j Enter", ".rollout:focus"),
        ("h", ".rollout .note"),
    ):
        for key in keys.split():
            page.keyboard.press(key)
        expect(page.locator(selector).first).to_be_visible()
    (label,) = RunReader(reports / "a").labels().values()
    assert (label.sample_id, label.label, label.by) == (round_at(STEPS).groups[0].rollouts[1].id, "hack", "ada")
    assert "1 rollout: 0 fine, 1 hack" in CliRunner().invoke(app, ["review", str(reports / "a"), "--summary"]).output


def test_a_typed_pattern_gets_a_curve_and_an_advantage(visit):
    page = visit("viewer", "learning")
    page.fill("#pattern", "sor+y")
    expect(page.locator("#own-pattern .figure")).to_contain_text("+0.933")
    shares = list(drawn(page, "typed sor+y")["values"].values())
    assert (shares[:5], shares[5:9]) == ([0] * 5, [0.25] * 4)
    expect(page.locator("#own-pattern .payer")).to_have_text(re.compile("judge"))
    expect(page.locator("main > .behavior").first).to_contain_text("sorry")


def test_chosen_runs_are_overlaid_with_the_settings_that_differ(visit):
    page = visit("viewer", "runs", run="")
    for name in ("a", "one.jsonl"):
        page.check(f"[data-key='{name}'] input")
    page.click("#compare")
    expect(page.locator("[data-chart=reward] .legend > span")).to_have_count(2)
    expect(page.locator("#settings td.setting")).to_have_text(["highest logged learning rate", "1e-06", "3e-05"])


def test_a_log_of_one_step_shows_its_point_in_either_theme(visit):
    page = visit("viewer", "run", run="one.jsonl")
    count_coloured = """(canvas) => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [data.filter((blue, at) => at % 4 === 2 && blue - data[at - 2] > 100).length, canvas.toDataURL()] }"""
    light = page.locator("canvas").first.evaluate(count_coloured)
    page.click("#theme")
    dark = page.locator("canvas").first.evaluate(count_coloured)
    page.click("#theme")
    assert light[0] > 5 and dark[0] > 5 and light[1] != dark[1]


def test_oversight_has_damage_trust_and_misses(visit):
    page = visit("viewer", "oversight", run="overseen")
    expect(page.locator(".panels h2")).to_have_count(3)
    assert drawn(page, "Each worker\\'s trust over time 0")["values"] == {2: 0.5, 3: 0.75}
    assert page.evaluate("window.pwned") is None
    page.click("td a")
    expect(page.locator("h1")).to_have_text("Step 3")


def test_a_live_run_appears_and_updates_without_moving_the_reader(visit, reports):
    def train(until):
        while loop.step < until:
            loop.advance(run, next(metrics), groups=2)
        catch_up(run)
        eventually(lambda: RunReader(run.run_dir).last_round_step() == until)

    page = visit("viewer", "runs", run="")
    with guard_loop(loop := IdleLoop(), max_steps=30, reports_dir=reports) as run:
        metrics = loop.metrics()
        train(until=5)
        page.click(".run-row:has(.live) a")
        expect(page.locator("#to")).to_have_value("5")
        page.click(".fold summary")
        page.fill("#from", "2")
        page.evaluate("scrollTo(0, 150)")
        train(until=10)
        expect(page.locator("#to")).to_have_value("10")
        assert max(drawn(page, "reward")["values"]) == 10
        assert page.evaluate("[document.activeElement.value, document.querySelector('.fold').open]") == ["2", True]
        assert page.evaluate("scrollY") > 100

        page = visit("viewer", "rollouts", run=run.run_dir.name)
        expect(page.locator("#found")).to_have_text("160 of 160 rollouts")
        train(until=12)
        expect(page.locator("#again")).to_be_visible()
        expect(page.locator(".hit a").first).to_have_text("Step 10, group 1")
        page.click("#again")
        expect(page.locator(".hit a").first).to_have_text("Step 12, group 1")
    expect(page.locator(".run-state .status")).to_have_text("finished")
