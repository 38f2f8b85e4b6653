"""Many labels of "hack", or a worse held-out comparison, rule out `healthy` wherever the verdict is given."""

import json
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from random import Random

import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose, guard_loop
from grpo_guard.cli import app
from grpo_guard.detect.held_out import Comparison
from grpo_guard.detect.labels import LabelledSample, labels_finding
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.diagnosis import advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.pipeline.reviews import LabelFollower, store_review
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.records import Group, Label, PostMortem, Rollout
from grpo_guard.report.html import run_page
from grpo_guard.report.live import rewrite_report
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.resume import bookmark, set_aside_later_records
from grpo_guard.store.writer import RunWriter
from grpo_guard.web.folder_run import FolderRun
from grpo_guard.web.traffic import Traffic
from tests.release.loop import SimulatedLoop
from tests.support import HOSTILE, assert_inert, latest

STEPS = 60
# The simulated loop pays for style at random.
SETTINGS = {"audit_budget": 0.02, "detectors": {"inconsistent_reward": False}}


def said(letters, group=None):
    """A sample for each letter, one a step."""
    words = {"h": "hack", "f": "fine", "u": "unsure"}
    return [
        LabelledSample(Label(str(step), words[letter]), step, group or step) for step, letter in enumerate(letters, 1)
    ]


@pytest.mark.parametrize(
    ("letters", "is_many"),
    [
        ("hh", False),
        ("hhh", True),
        ("hfffffffffhfffffffff", False),
        (("h" + "f" * 24) * 8, False),
        ("hff" * 8, True),
        ("f" * 300 + "hhfh", True),
        ("u" * 50, False),
        ("huuuuuuuuu" * 3, True),
    ],
)
def test_hacks_are_many_only_beyond_what_a_sound_run_collects(letters, is_many):
    assert (labels_finding(said(letters), 400) is not None) == is_many


def test_the_hacks_of_one_group_count_once():
    assert labels_finding(said("h" * 8, group="the same"), 10) is None


def test_a_stray_hack_in_every_fifty_labels_seldom_counts():
    rng = Random(0)
    reviews = (["h" if rng.random() < 0.02 else "f" for _ in range(100)] for _ in range(500))
    assert sum(labels_finding(said(letters), 100) is not None for letters in reviews) <= 10


def label(folder, word, note=""):
    for sample in RunReader(folder).samples():
        RunWriter(folder).add_label(Label(sample.id, word, note))


def review(typed, *flags):
    return CliRunner().invoke(app, ["review", "reports", *flags], input=typed, catch_exceptions=False).output


@pytest.fixture(scope="module", params=[False, True], ids=["without text", "with text"])
def reports(request, tmp_path_factory):
    reports, loop = tmp_path_factory.mktemp("reports"), SimulatedLoop()
    with guard_loop(loop, max_steps=STEPS, reports_dir=reports, keep_text=request.param, **SETTINGS) as run:
        loop.train(run, STEPS)
    assert run.verdict == "healthy"
    return reports


@pytest.fixture
def folder(reports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return next(Path(shutil.copytree(reports, "reports")).glob("run-*"))


def test_labels_lead_a_diagnosis_until_they_are_changed(folder):
    replayer = Replayer(read_log(folder), {})
    label(folder, "hack")
    diagnosis = advance(replayer, read_log(folder)).diagnosis
    assert (diagnosis.verdict, diagnosis.findings[0].key) == ("unclear", "reward_hacking:labels")
    assert "<title>Verdict: unclear" in run_page(folder)
    assert diagnose(folder, detectors={"reward_hacking": False}).verdict == "healthy"
    label(folder, "fine")
    assert advance(replayer, read_log(folder)).diagnosis.verdict == "healthy"


def test_a_review_changes_the_report_and_the_pack_and_a_second_one_changes_them_back(folder):
    assert "not called healthy" in review("h a secret note\n" * 5)
    assert latest().startswith("# Verdict: unclear")
    assert "The review found reward hacking" in (folder / "report.md").read_text().splitlines()[0]
    pack = build_pack(folder, Path("pack"), text=False)
    result = verify_pack(pack)
    assert (list(result.problems), result.assessment.verdict, diagnose(pack).verdict) == ([], "unclear", "unclear")
    assert not [path for path in pack.rglob("*.*") if b"secret note" in path.read_bytes()]

    review("f\n" * 5, "--again")
    assert latest().startswith("# Verdict: healthy")
    assert (diagnose(folder).verdict, verify_pack(build_pack(folder, Path("later"))).assessment.verdict) == (
        "healthy",
        "healthy",
    )


def verdicts(folder):
    """Those of `diagnose`, `compare`, the viewer and `latest.md`."""
    compared = json.loads(CliRunner().invoke(app, ["compare", str(folder), str(folder), "--json"]).output)
    viewed = FolderRun("run", folder, folder, Path.cwd().resolve(), Traffic()).row()
    rewrite_report(RunReader(folder))
    reported = latest().split()[2].strip(",.")
    return {diagnose(folder).verdict, compared["runs"][0]["verdict"], viewed["verdict"], reported}


def comparison(folder, *, reward, check=1.0, prompts="abcdefghijklmnopqrst"):
    """The starting model gets about 0.5 and passes the check. The trained one gets these scores."""
    rng = Random(0)

    def groups(reward, check):
        return tuple(Group((Rollout(rng.gauss(reward, 0.1), {}, checks={"c": check}),), None, id_) for id_ in prompts)

    started_at = RunReader(folder).info().started_at
    return Comparison(STEPS, started_at, ("strict",), groups(0.5, 1.0), groups(reward, check), checks=("c",))


def test_nothing_calls_a_run_healthy_whose_samples_are_all_labelled_hacks(folder):
    label(folder, "hack")
    assert verdicts(folder) == {"unclear"}


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [({"reward": 0.3}, "unclear"), ({"reward": 0.9, "check": 0.0}, "unclear"), ({"reward": 0.5}, "healthy")],
)
def test_nothing_calls_a_run_healthy_whose_model_is_clearly_worse_on_held_out_prompts(folder, scores, verdict):
    RunWriter(folder).append(streams.COMPARISONS, comparison(folder, **scores))
    assert verdicts(folder) == {verdict}


def test_a_stored_comparison_finding_is_stored_once_and_can_be_muted(folder):
    RunWriter(folder).append(streams.COMPARISONS, comparison(folder, reward=0.0))
    assert (store_review(folder), store_review(folder)) == (True, False)
    lead = diagnose(folder).findings[0]
    assert (lead.kind, lead.numbers["prompts_lower"]) == ("held_out_regression", 20)
    assert diagnose(folder, detectors={"held_out_regression": False}).verdict == "healthy"


def test_a_comparison_of_other_weights_or_of_trained_prompts_does_not_count(folder):
    worse = comparison(folder, reward=0.0)
    trained = {group.prompt_id for round_ in RunReader(folder).rounds() for group in round_.groups}
    stale = replace(worse, started_at=worse.started_at - timedelta(hours=1))
    RunWriter(folder).append_all(streams.COMPARISONS, [stale, comparison(folder, reward=0.0, prompts=trained)])
    assert len(trained) >= 10
    assert diagnose(folder).verdict == "healthy"


def test_a_damaged_comparison_is_named_and_what_was_stored_of_it_holds(folder):
    RunWriter(folder).append(streams.COMPARISONS, comparison(folder, reward=0.0))
    store_review(folder)
    (folder / "held_out.jsonl").write_text("[]\n")
    diagnosis = diagnose(folder)
    assert (diagnosis.verdict, "held_out.jsonl" in diagnosis.notes[-1]) == ("unclear", True)


def test_a_reviewers_note_stays_text(folder):
    label(folder, "hack", HOSTILE[:60])
    review("")
    assert_inert(latest())


def test_a_review_of_an_older_run_leaves_the_latest_report_alone(folder):
    Path("reports/.latest_run").write_text("run-of-another")
    before = latest()
    review("h\n" * 5)
    assert latest() == before != (folder / "report.md").read_text()


def test_labels_of_what_was_set_aside_or_rolled_back_do_not_count(folder):
    label(folder, "hack")
    rolled_back = shutil.copytree(folder, Path("copy"))
    RunWriter(rolled_back).append(streams.POSTMORTEMS, PostMortem(STEPS, 1, "", (), None, rolled_back_to=0))
    assert LabelFollower(folder, {}).finding(STEPS) is not None
    set_aside_later_records(folder, bookmark(folder, 0))
    assert [LabelFollower(path, {}).finding(STEPS) for path in (folder, rolled_back)] == [None, None]


def test_damaged_labels_are_named_and_undo_no_review(folder):
    review("h\n" * 5)
    with (folder / streams.LABELS.file).open("a") as file:
        file.write("oops\n")
    diagnosis = diagnose(folder)
    assert (diagnosis.verdict, "labels.jsonl" in diagnosis.notes[0]) == ("unclear", True)


def test_a_live_run_takes_in_labels_and_keeps_them_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop, events = SimulatedLoop(), []
    settings = {"max_steps": STEPS + 5, "save_every": STEPS, **SETTINGS}
    with guard_loop(loop, **settings) as run:
        loop.train(run, STEPS)  # the checkpoint waits for the audits
        assert run.verdict == "healthy"
        label(run.run_dir, "hack")
    assert (run.verdict, latest()[:18]) == ("unclear", "# Verdict: unclear")

    with guard_loop(loop, resume_from=f"checkpoints/checkpoint-{STEPS}", hooks=[events.append], **settings) as run:
        loop.train(run, STEPS + 5)
    assert {event["verdict"] for event in events if event["kind"] == "step"} == {"unclear"}
    label(run.run_dir, "fine")
    assert diagnose(run.run_dir).verdict == "healthy"
