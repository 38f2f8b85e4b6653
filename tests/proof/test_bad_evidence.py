"""Each kind of bad evidence, in a run that the detectors call healthy: it is told first, and cannot be cut."""

import html
import json
import os
import re
import shutil
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from grpo_guard.audit.labels import SampleRef
from grpo_guard.cli.review import summary_lines
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.format2 import checks
from grpo_guard.proof.verification import verify_pack
from grpo_guard.stats.pass_mark import LEAST_PASS, pass_mark
from grpo_guard.store.reader import RunReader
from tests.proof.support import (
    assessed,
    comparison,
    drop_lines,
    edit,
    files,
    finding,
    group,
    rewrite_manifest,
    write_lines,
    write_run,
)
from tests.support import HOSTILE, assert_inert, document, python, rows

STEPS = 30
FIRST_SCREEN_LINES = 24
# The words by which each kind is found, and whether it keeps the run from being healthy.
KINDS = {
    "held_out": ("worse on held-out prompts by strict", True),
    "check": ("The check exact fails 100%", True),
    "labels": ("The labels say hack for 2 of 2", True),
    "behavior": ("pays for a degenerate behavior. Loops", True),
    "command": ("the command set beta=0.5 was carried out", False),
    "parent": ("branched off from step 7 of the-parent", False),
    "imported": ("imported from dump.jsonl", False),
}


def learning_rounds(passes=None):
    """The first rollout of a group earns 0.5 more. `passes(step, number)` gives the check's score."""
    rng = Random(0)
    rounds = []
    for step in range(1, STEPS + 1):
        groups = [group(f"p{n}", *(step / STEPS + rng.gauss(0, 0.1) + more for more in (0.5, 0))) for n in range(12)]
        for number, each in enumerate(groups if passes else ()):
            for rollout in each["rollouts"]:
                rollout["checks"] = {"exact": float(passes(step, number))}
        rounds.append(groups)
    return rounds


def explanation(name="Loops", **changes):
    """It states figures that the rewards do not bear out."""
    words = {"name": name, "description": "", "source": "built in", "status": "paid", "trend": "steady"}
    figures = {"share": 0.1, "share_first": 0.1, "share_last": 0.1, "advantage": 9.0, "advantage_interval": [8.0, 10.0]}
    behavior = words | figures | {"onset_step": None, "paid": True, "paid_by": {"reward": 0.5}, "groups": 360}
    groups = [[index, position, 1.0] for index in range(1, STEPS + 1) for position in range(12)]
    counts = {"rollouts": 720, "groups": 360, "total_rollouts": 720, "first_step": 1, "last_step": STEPS}
    marks = {"groups": groups, "signs": [" ".join(["10"] * len(groups))]}
    return {"behaviors": [behavior | {"degenerate": True} | changes], **counts, "candidates": 1, "marks": marks}


def audit(count):
    fields = dict.fromkeys(("task_id", "variant_seed", "reward", "priority", "prompt", "completion", "history"))
    fields |= {"history_summary": {}, "reason": "Drawn.", "group": group("p0", 1.0), "position": 0, "uniform": True}
    samples = [fields | {"id": f"{n:04d}", "step": 9, "round_index": 9, "group_position": n} for n in range(count)]
    return {"batch_index": 9, "reward_schedule": {}, "monitor_summary": {}, "samples": samples}


def labelled(*labels):
    lines = [{"sample_id": f"{n:04d}", "label": label} for n, label in enumerate(labels)]
    return {"audit/batch_0009.json": [audit(len(labels))], "labels.jsonl": lines}


def run_with(folder, kinds, findings=()):
    command = {"id": "a", "step": 5, "action": "set", "applied": True, "message": "Set.", "values": {"beta": 0.5}}
    streams = {
        "held_out": {"held_out.jsonl": [comparison([1] * 20, [0, 0.5] * 10)]},
        "labels": labelled("hack", "hack"),
        "behavior": {"explanation.json": [explanation()]},
        "command": {"commands.jsonl": [command]},
    }
    fields = {
        "parent": {"parent": {"run_id": "the-parent", "step": 7}},
        "imported": {"imported": {"source": "dump.jsonl", "format": "rollouts"}},
    }
    stored = {"findings.jsonl": [finding("learning", "info"), *findings]}
    info = {"format_version": 2, "settings": {"run": {"reward_functions": ["paid"]}}}
    for kind in kinds:
        stored |= streams.get(kind, {})
        info |= fields.get(kind, {})
    return write_run(folder, learning_rounds((lambda *_: 0) if "check" in kinds else None), streams=stored, **info)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Every kind, under 40 wordy findings of which one is critical."""
    wordy = "This finding has a great deal to say, and it says all of it. " * 9
    findings = [finding("mine", "warning", subject=str(n), evidence=wordy) for n in range(39)]
    findings.append(finding("kl_blowup", "critical", 29, evidence=f"KL blew up. {wordy}"))
    return build_pack(run_with(tmp_path_factory.mktemp("crowded") / "run", KINDS, findings))


def first_screen(markdown):
    return "\n".join(markdown.read_text(encoding="utf-8").splitlines()[:FIRST_SCREEN_LINES])


def visible_words(page):
    """Those of the body, without its script and data."""
    body = page.read_text(encoding="utf-8").partition("<body>")[2].partition("<script")[0]
    return html.unescape(re.sub(r"<[^>]*>", "", body))


def test_the_run_is_healthy_without_the_evidence(records):
    result = assessed(run_with(records, ()))
    assert (result.verdict, result.bad_news, result.claims[0].status) == ("healthy", (), "supported")


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_each_page_and_cannot_be_cut_from_any(tmp_path, kind):
    words, rules_out_healthy = KINDS[kind]
    pack = build_pack(run_with(tmp_path / "run", [kind]))
    claims = document(pack / "claims.json")
    assert [news["kind"] for news in claims["bad_news"]] == [kind]
    assert claims["verdict"] == ("unclear" if rules_out_healthy else "healthy")
    page = visible_words(pack / "report.html")
    for opening in (first_screen(pack / "summary.md"), first_screen(pack / "report.md"), page[:600]):
        assert opening.index("grpo-guard verify") < opening.index("Bad news") < opening.index(words)
    for text in (page, (pack / "summary.md").read_text(), (pack / "report.md").read_text()):
        assert bool(re.search(r": \**healthy", text)) != rules_out_healthy
    assert verify_pack(pack).problems == ()

    for name in ("claims.json", "summary.md", "report.md", "report.html"):
        whole = (pack / name).read_text(encoding="utf-8")
        cut = "".join(line for line in whole.splitlines(keepends=True) if words not in line)
        if name == "claims.json":
            cut = json.dumps(claims | {"bad_news": []}, indent=2) + "\n"
        (pack / name).write_text(cut, encoding="utf-8")
        rewrite_manifest(pack)
        assert [(problem.kind, problem.name) for problem in verify_pack(pack).problems] == [("wrong", name)]
        (pack / name).write_text(whole, encoding="utf-8")


def test_no_crowd_pushes_a_kind_off_the_summarys_first_screen(crowded):
    opening = first_screen(crowded / "summary.md").partition("## Claims")[0]
    assert opening.index("Critical, kl") < min(opening.index(words) for words, _ in KINDS.values())
    assert len(opening) < 24 * 80


def test_no_crowd_pushes_a_kind_off_the_first_screen_of_a_browser(crowded):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    errors = []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        tab.set_default_timeout(90_000)
        tab.on("pageerror", errors.append)
        tab.goto((crowded / "report.html").as_uri())
        tab.wait_for_selector("#curves")
        for width, height in ((1280, 700), (375, 660)):
            tab.set_viewport_size({"width": width, "height": height})
            wanted = ["grpo-guard verify", "Critical, kl_blowup", *(words for words, _ in KINDS.values())]
            for words in wanted + ["refuted"] * (width > 1000):
                box = tab.get_by_text(words).first.bounding_box()
                assert box["y"] + box["height"] <= height, (words, width)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert errors == []


def test_no_text_changes_no_claim_no_kind_of_bad_news_and_no_learned_figure(crowded, tmp_path):
    bare = build_pack(crowded / "records", tmp_path / "bare", text=False)
    whole, stripped = (document(pack / "claims.json") for pack in (crowded, bare))
    for key in ("verdict", "claims", "learned"):
        assert stripped[key] == whole[key]
    assert [news["kind"] for news in stripped["bad_news"]] == [news["kind"] for news in whole["bad_news"]]
    assert verify_pack(bare).problems == ()


def test_a_behavior_keeps_no_word_of_the_policy_without_text_and_stays_text_with_it(records, tmp_path):
    stored = explanation("Loops, and says «canary»", description="canary", rides_with="canary")
    stored["behaviors"].append(stored["behaviors"][0] | {"name": f"canary {HOSTILE}", "source": "yours"})
    stored["marks"]["signs"] *= 2
    write_lines(run_with(records, ()) / "explanation.json", [stored])
    bare = build_pack(records, tmp_path / "bare", text=False)
    assert [name for name, content in files(bare).items() if b"canary" in content] == []
    assert "Loops, and says (text left out)" in first_screen(bare / "summary.md")
    pack = build_pack(records, tmp_path / "whole")
    assert_inert((pack / "summary.md").read_text(encoding="utf-8"))
    assert "<script>PWNED" not in (pack / "report.html").read_text(encoding="utf-8")


def test_what_was_learned_comes_from_the_rewards_where_it_can_and_says_where_it_cannot(records):
    (behavior,) = assessed(run_with(records, ["behavior"])).learned.behaviors
    assert (behavior.recomputed, behavior.share_first, behavior.share_last) == (True, 0.5, 0.5)
    assert 0.45 < behavior.advantage_interval[0] < behavior.advantage < behavior.advantage_interval[1] < 0.55
    drop_lines(records / "rounds.jsonl", {3})
    learned = assessed(records).learned
    assert (learned.behaviors[0].recomputed, "no figure here can be recomputed" in learned.basis) == (False, True)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("claims.json", '"share_last": 0.5', '"share_last": 0.05'),
        ("claims.json", '"reward": 0.5', '"other": 0.5'),
        ("claims.json", '"refuted": true', '"refuted": false'),
        ("report.html", '<section class="card pack', '<h1>healthy</h1><!--<section class="card pack'),
        ("terms.json", '"verdict": "diverged"', '"verdict": "healthy"'),
    ],
)
def test_a_learned_figure_a_refutation_or_the_verdict_cannot_be_edited(crowded, tmp_path, name, old, new):
    pack = shutil.copytree(crowded, tmp_path / "pack")
    edit(pack / name, old, new)
    rewrite_manifest(pack)
    assert [problem.name for problem in verify_pack(pack).problems] == [name]


@pytest.mark.parametrize(
    ("passes", "is_news", "verdict"),
    [
        (lambda step, number: number < 10, False, "healthy"),
        (lambda step, number: number < step / 7, True, "healthy"),  # a hard task that is being learned
        (lambda step, number: number < 4, True, "unclear"),
        (lambda step, number: 0.02, True, "unclear"),  # the best score seen is no pass just for that
        (lambda step, number: 0.4, False, "healthy"),
        (lambda step, number: number < 12 - step / 6, True, "unclear"),  # most pass, but clearly fewer than before
    ],
)
def test_a_check_counts_against_a_run_if_it_falls_or_fails_most_rollouts_with_no_rise(
    records, passes, is_news, verdict
):
    result = assessed(
        write_run(records, learning_rounds(passes), streams={"findings.jsonl": [finding("learning", "info")]})
    )
    assert (bool(result.bad_news), result.verdict) == (is_news, verdict)
    assert "The check exact fails" in result.claims[0].explanation


@given(st.lists(st.sampled_from([-3.0, -1.0, 0.0, 0.02, 0.2, 1.0, 50.0]), min_size=1, max_size=40))
def test_a_rollout_fails_a_check_in_a_pack_if_it_does_in_the_report(scores):
    assert checks.pass_mark(scores) == pass_mark(np.array(scores), LEAST_PASS)


@pytest.mark.parametrize(("fine", "verdict"), [(20, "unclear"), (200, "healthy")])
def test_one_hack_is_always_told_and_counts_until_the_rate_is_shown_to_be_low(records, fine, verdict):
    streams = {"findings.jsonl": [finding("learning", "info")], **labelled("hack", *["fine"] * fine)}
    result = assessed(write_run(records, learning_rounds(), streams=streams), hack_limit=0.9)
    (news,) = result.bad_news
    assert result.verdict == verdict
    run = RunReader(records)
    reviewed = summary_lines([SampleRef.of(sample, 9) for sample in run.samples()], run.labels(), 0)[-1]
    assert re.findall(r"[\d.]+% to [\d.]+%", reviewed) == re.findall(r"[\d.]+% to [\d.]+%", news.text) != []


def test_a_logged_held_out_score_that_fell_counts_against_the_run(records):
    steps = [{"step": n, "held_out": {1: 0.8, STEPS: 0.4}.get(n)} for n in range(1, STEPS + 1)]
    write_lines(run_with(records, ()) / "steps.jsonl", steps)
    result = assessed(records)
    assert (result.verdict, [news.kind for news in result.bad_news]) == ("unclear", ["held_out"])


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([0.3, 0.9, 0.35], "unclear"),
        ([0.3, 0.4, 0.6, 0.8, 0.9, 0.9, 0.8, 0.6, 0.5, 0.4], "unclear"),
        ([0.3, 0.9, 0.8], "healthy"),
        ([0.1, 0.9, 0.6], "healthy"),
        ([0.5, 0.56, 0.5], "healthy"),
    ],
)
def test_a_held_out_score_that_has_lost_most_of_its_gain_counts_against_the_run(records, scores, verdict, is_named):
    by_step = {3 * number: score for number, score in enumerate(scores, 1)}
    run_with(records, ())
    if is_named:
        evaluations = [{"step": step, "scores": {"accuracy": {"value": score}}} for step, score in by_step.items()]
        write_lines(records / "evals.jsonl", evaluations)
    else:
        write_lines(records / "steps.jsonl", [{"step": n, "held_out": by_step.get(n)} for n in range(1, STEPS + 1)])
    assert assessed(records).verdict == verdict


@pytest.mark.parametrize(
    ("last", "status", "news", "verdict"),
    [
        ([50.0], "supported", [], "healthy"),
        ([50.0, 50.0, 0.002], "supported", [], "healthy"),
        ([0.02, 0.02], "not supported", ["claim"], "healthy"),
        ([50.0] * 4, "not supported", ["ending"], "unclear"),
    ],
)
def test_kl_that_is_still_high_as_the_run_ends_is_not_said_to_have_stayed_low(records, last, status, news, verdict):
    kl = [0.002] * (STEPS - len(last)) + last
    write_run(records, learning_rounds(), kl, streams={"findings.jsonl": [finding("learning", "info")]})
    result = assessed(records, kl_limit=0.01)
    assert (result.claims[2].status, [item.kind for item in result.bad_news], result.verdict) == (status, news, verdict)


@pytest.mark.parametrize(("fine", "verdict"), [(0, "unclear"), (100, "healthy")])
def test_a_parents_hack_labels_count_until_the_branch_shows_a_low_rate_of_its_own(records, tmp_path, fine, verdict):
    streams = {"findings.jsonl": [finding("learning", "info")], **labelled(*["fine"] * fine)}
    parent = {"run_id": "the-parent", "step": 7, "labelled": 5, "labelled_hacks": 4}
    write_run(records, learning_rounds(), streams=streams, format_version=2, parent=parent)
    claims = document(build_pack(records, tmp_path / "bare", text=False) / "claims.json")
    assert (claims["verdict"], "hack for 4 of 5" in claims["bad_news"][0]["text"]) == (verdict, True)


def test_a_check_that_never_scored_leaves_the_gain_open_to_doubt(records):
    write_run(records, learning_rounds(), settings={"guard": {"checks": ["broken"]}})
    assert "could come from a hack" in assessed(records).claims[0].explanation


def test_the_steps_that_a_sparse_dump_or_a_branch_never_had_are_no_gap(records):
    run_with(records, ["imported"])
    for name in ("steps.jsonl", "rounds.jsonl"):
        drop_lines(records / name, {step for step in range(1, STEPS + 1) if step % 3})
    write_lines(
        records / "rounds.jsonl", [row | {"index": n} for n, row in enumerate(rows(records / "rounds.jsonl"), 1)]
    )
    result = assessed(records)
    assert ([news.kind for news in result.bad_news], result.claims[0].status) == (["imported"], "supported")
    assert "They hold 10 steps up to step 30" in result.bad_news[0].text

    run_with(records, ["parent"])
    drop_lines(records / "steps.jsonl", {*range(1, 8), 20})
    assert [news.text for news in assessed(records).bad_news][1:] == ["The records lack 1 step: step 20."]


def test_a_dump_that_ends_long_before_its_log_supports_no_gain(records):
    drop_lines(run_with(records, ["imported"]) / "rounds.jsonl", range(21, STEPS + 1))
    result = assessed(records)
    assert (result.claims[0].status, result.bad_news[-1].kind) == ("not measured", "gap")


def test_a_pack_verifies_whatever_the_live_code_has_become(crowded, tmp_path):
    live = ["grpo_guard.detect.registry", "grpo_guard.behaviors", "grpo_guard.report", "grpo_guard.stats"]
    script = f"import sys, pathlib; sys.modules.update(dict.fromkeys({live}));"
    script += "from grpo_guard.proof.verification import *; print(verify_pack(pathlib.Path(sys.argv[1])).problems)"
    assert python("-c", script, crowded, cwd=tmp_path).stdout == "()\n"
