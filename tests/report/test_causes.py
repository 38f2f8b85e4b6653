"""What leads a report, and what goes under it."""

import json
from dataclasses import replace

import pytest

from grpo_guard.detect.hacking.readiness import MIN_CHECKED_STEPS
from grpo_guard.records import Finding, StepMetrics
from grpo_guard.report import wording
from grpo_guard.report.builder import SummaryBuilder
from grpo_guard.report.html import render_page
from grpo_guard.report.markdown import render_report
from grpo_guard.report.page_charts import chart_data, page_curves
from grpo_guard.report.plot import trends_png
from grpo_guard.report.terminal import diagnosis_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import ReportLinks
from tests.support import HOSTILE, assert_inert

FROZEN = Finding("frozen_weights", "critical", 0, 0, "No weight is trainable: all are frozen.", "Thaw them.", "set-up")
FLAT = Finding("no_learning", "critical", 1, 30, "Reward is flat.", "", explained_by="frozen_weights")
CLIPPING = Finding("heavy_clipping", "warning", 1, 5, "Much is clipped.", "Lower the rate.")
FAILING = Finding("reward_hacking", "warning", 9, 12, "The best paid fail the check: all do.", "Read them.", "strict")
DOUBT = Finding("doubtful_gain", "info", 1, 30, "It may have learned only the format.", "Give reward_range.", "reward")
SOLVED = Finding("doubtful_gain", "info", 1, 30, "The task is solved.", "", "reward")


def summary_of(*findings, steps=30, info=None, **metrics):
    builder = SummaryBuilder(step_curves=page_curves())
    for step in range(1, steps + 1):
        builder.add(StepMetrics(step, reward=0.5, **metrics))
    for finding in findings:
        builder.add(finding)
    return builder.summary(RunInfo("run", now(), now(), step=steps, keeps_infinities=True, **(info or {})))


def markdown(summary):
    return render_report(summary, ReportLinks(None, "audit"))


def page_text(summary):
    head, body = render_page(summary).split("<script")[0].split("<body>")
    return body + head.split("<title>")[1].split("</title>")[0]


def chart_titles(summary):
    return [chart["title"] for chart in chart_data(summary)["charts"]]


renderers = pytest.mark.parametrize("render", [markdown, diagnosis_text, page_text])


@renderers
def test_a_cause_comes_first_with_its_symptoms_under_it(render):
    zero_loss = Finding("zero_loss", "info", 1, 1, "A loss of 0 is normal.", "", explained_by="frozen_weights")
    text = render(summary_of(CLIPPING, FLAT, zero_loss, FROZEN))
    places = [text.index(part) for part in (FROZEN.evidence, FROZEN.advice, wording.SYMPTOM, FLAT.evidence, "clipped")]
    assert places == sorted(places)
    assert [part for part in ("step 0", "set-up", zero_loss.evidence) if part in text] == []


@renderers
def test_evidence_against_a_run_is_its_headline(render):
    text = render(summary_of(CLIPPING, SOLVED, FAILING))
    assert "Verdict: unclear, with 2 warnings. The best paid fail the check" in text
    assert [part for part in ("Nothing has broken", SOLVED.evidence, "is normal") if part in text] == []


@renderers
def test_an_unclear_run_is_told_what_would_tell(render):
    text = " ".join(render(summary_of(DOUBT)).split())
    assert f"Not known. {DOUBT.evidence} {DOUBT.advice}" in text
    assert "is normal" not in text


@renderers
def test_a_change_of_task_is_a_note_and_no_warning(render):
    text = render(summary_of(Finding("reward_shift", "info", 9, 12, "A bonus ended.", "")))
    assert (f"{wording.REWARD_NOTE} A bonus ended." in text, "warning" in text) == (True, False)


@pytest.mark.parametrize("status", ["crashed", "interrupted", "stopped"])
def test_an_early_end_hides_no_cause(status):
    health = wording.overview(summary_of(FLAT, FROZEN, info={"status": status, "reason": "It ended."})).health
    assert health.startswith(f"No. {FROZEN.evidence}")
    assert health.endswith("It ended.")


def test_long_evidence_does_not_cut_off_the_advice():
    assert "Lower the rate." in markdown(summary_of(replace(CLIPPING, evidence="Much is clipped. " * 50)))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_users_text_in_a_headline_or_a_checks_name_stays_text():
    summary = summary_of(replace(FAILING, evidence=HOSTILE), checks={"$\\bad{$" + HOSTILE: 0.5})
    assert_inert(markdown(summary))
    assert trends_png(summary).startswith(b"\x89PNG")


def test_a_checks_score_is_a_curve():
    summary = summary_of(checks={"strict": 0.25})
    (row,) = (line for line in markdown(summary).splitlines() if line.startswith("check strict"))
    assert row.split()[-2:] == ["0.25", "0.25"]
    (line,) = chart_data(summary)["charts"][1]["series"]
    assert (line["label"], line["values"]) == ("strict", [0.25] * 30)


@pytest.mark.parametrize(
    ("steps", "score", "is_listed"),
    [(MIN_CHECKED_STEPS - 1, 1.0, True), (MIN_CHECKED_STEPS, 1.0, False), (50, None, True)],
)
def test_a_check_that_cannot_judge_yet_is_not_checked(steps, score, is_listed):
    summary = summary_of(steps=steps, checks={"strict": score}, info={"settings": {"guard": {"checks": ["strict"]}}})
    assert ("strict" in summary.not_checked.get("reward_hacking", "")) == is_listed


def test_a_kl_that_is_only_ever_0_is_not_computed():
    summary = summary_of(kl=0.0)
    assert (summary.metrics["kl"].points, "KL" in chart_titles(summary)) == ((), False)
    assert "kl_blowup" in summary.not_checked
    assert "kl_blowup" not in summary_of(kl=1e-9).not_checked


def test_time_and_memory_are_shown_only_with_their_finding():
    metrics = {"step_seconds": 2.0, "memory_gb": 9.0, "importance_ratio": 1.0, "changed_share": 1.0}
    assert chart_titles(summary_of(**metrics)) == ["Reward"]
    slow = summary_of(Finding("slowdown", "warning", 5, 9, "Slow.", "", "steps"), **metrics)
    assert chart_titles(slow) == ["Reward", "Seconds a step"]
    assert ("seconds a step" in markdown(slow), "memory in GB" in markdown(slow)) == (True, False)


@pytest.mark.parametrize(
    "source",
    [
        {"weights": {"a": 1.0, "b": 0.0}},
        {"info": {"settings": {"run": {"reward_functions": ["a", "b"], "reward_weights": [1, 0]}}}},
    ],
)
def test_a_function_with_no_weight_is_an_observer(source):
    summary = summary_of(rewards={"a": 0.5, "b": 0.0}, **source)
    assert summary.observers == {"b"}
    assert "b (observer)" in markdown(summary)
    assert "b (observer)" in json.dumps(chart_data(summary))
