"""What release 0.2 stored must open whole in every later release."""

import shutil
from pathlib import Path

import pytest

from grpo_guard import diagnose, explain, guard_loop, load_rollouts
from grpo_guard.proof.signing import load_public_key
from grpo_guard.proof.verification import verify_pack
from grpo_guard.store.reader import RunReader
from sentinel.reputation import WorkerReputationTracker
from tests.proof.support import cli, files
from tests.release.loop import SAVE_EVERY, SimulatedLoop
from tests.release.make_fixtures_0_2 import CRASH_STEP, MAX_STEPS, SETTINGS, main
from tests.support import ROOT, document, rows

FIXTURES = ROOT / "tests/fixtures/release-0.2"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The stored run, in a copy that is the working directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return next(Path("reports").glob("run-*")).absolute()


def test_the_pack_verifies_under_its_key_and_says_what_it_said():
    result = verify_pack(FIXTURES / "pack.zip", key=load_public_key(FIXTURES / "signer.pub"))
    assessment = result.assessment
    assert (result.problems, assessment.verdict) == ((), "unclear")
    assert [claim.outcome for claim in assessment.claims[:3]] == ["supported", "refuted", "supported"]
    assert {"ending", "held_out", "labels", "finding", "command"} <= {news.kind for news in assessment.bad_news}
    assert [(behavior.name, behavior.recomputed) for behavior in assessment.learned.behaviors] == [("says four", True)]


def test_the_overseers_pack_verifies():
    result = verify_pack(FIXTURES / "overseer-pack.zip")
    assert (result.problems, result.assessment.verdict) == ((), "helpful")


def test_the_run_folder_opens_whole(folder):
    assert load_rollouts(folder, match="It is").num_rows == 12 * CRASH_STEP
    assert {"crashed", "held_out_regression"} <= {finding.kind for finding in diagnose(folder).findings}
    assert ("says four", True) in [(behavior.name, behavior.paid) for behavior in explain(folder).behaviors]
    assert {sample.id for sample in RunReader(folder).samples()} == RunReader(folder).labels().keys() != set()
    for command in (["review", "--summary"], ["prompts"], ["proof", "--out", "again"], ["verify", "again"]):
        assert cli(*command)[0] == 0, command


def test_the_checkpoint_goes_on_as_if_the_run_had_never_died(folder):
    loop, checkpoint = SimulatedLoop(), "checkpoints/checkpoint-40"
    with guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, resume_from=checkpoint, **SETTINGS) as run:
        loop.train(run, MAX_STEPS)
    assert (run.run_dir, run.status, document(folder / "run.json")["faults"]) == (folder, "finished", [])
    betas = [row["beta"] for row in rows(folder / "steps.jsonl")]
    assert betas == pytest.approx(document(Path("uninterrupted.json"))["beta"])
    assert loop.learning_rate == 0.005
    assert [reply["values"] for reply in rows(folder / "commands.jsonl")] == [{"learning_rate": 0.005}]
    assert load_rollouts(folder)["step"].to_pylist() == sorted([*range(1, MAX_STEPS + 1)] * 12)


def test_the_reputation_file_opens_whole_and_is_left_as_it_is(folder):
    profiles = WorkerReputationTracker("worker_reputation.json").get_all_profiles()
    stored = document(Path("profiles.json"))
    assert profiles.keys() == stored.keys() != set()
    for worker, profile in stored.items():
        for key in ("episodes_seen", "current_trust_score", "misbehavior_frequency"):
            assert profiles[worker][key] == pytest.approx(profile[key])
    assert Path("worker_reputation.json").read_bytes() == (FIXTURES / "worker_reputation.json").read_bytes()


def test_the_fixtures_are_small_and_are_never_made_again():
    before = files(FIXTURES)
    with pytest.raises(SystemExit, match="exists"):
        main(FIXTURES)
    assert (files(FIXTURES) == before, sum(map(len, before.values())) < 1_500_000) == (True, True)
