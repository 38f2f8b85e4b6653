"""What format 1 stored must open whole in every later release."""

import hashlib
import shutil

import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose
from grpo_guard.cli import app
from grpo_guard.report.html import run_page
from grpo_guard.store.reader import RunReader
from sentinel.reputation import WorkerReputationTracker
from tests.support import ROOT, document, rows

RUN = ROOT / "tests/fixtures/format-1/records"


def test_the_stored_run_folder_opens_whole():
    diagnosis = diagnose(RUN)
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.last_step) == ("diverged", len(rows(RUN / "steps.jsonl")), 36)
    assert {sample.id for sample in RunReader(RUN).samples()} == RunReader(RUN).labels().keys() != set()
    assert "Stopped by the guard at step 36" in run_page(RUN)


def test_the_stored_reputation_file_opens_whole_and_is_left_as_it_is(tmp_path):
    path = shutil.copy(RUN / "worker_reputation.json", tmp_path / "reputation.json")
    profiles = WorkerReputationTracker(path).get_all_profiles()
    assert {profile["episodes_seen"] for profile in profiles.values()} == {2}
    assert document(path) == document(RUN / "worker_reputation.json")


@pytest.mark.parametrize(
    "run", [RUN, *sorted(ROOT.glob("tests/fixtures/release-0.1/*/reports/run-*"))], ids=lambda p: p.name
)
def test_every_command_opens_a_stored_run(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    commands = (
        ["diagnose", copy, "--html", tmp_path / "page.html"],
        ["review", copy, "--summary"],
        ["prompts", copy],
        ["rollouts", copy, "--match", "."],
        ["proof", copy, "--out", tmp_path / "pack"],
        ["verify", tmp_path / "pack"],
        ["proof", copy, "--no-text", "--out", tmp_path / "bare"],
        ["verify", tmp_path / "bare"],
    )
    codes = [CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).exit_code for command in commands]
    assert codes == [int(run == RUN), 0, 0, 0, 0, 0, 0, 0]


def test_the_stored_pack_verifies_under_its_key():
    result = CliRunner().invoke(app, ["verify", str(RUN.parent), "--key", str(RUN.parent / "signer.pub")])
    assert (result.exit_code, result.output[:3]) == (0, "OK:")


def test_the_code_of_pack_format_1_is_frozen():
    """Stored packs are recomputed by it, so a change of its wording or arithmetic would fail their check."""
    files = sorted(path for path in (ROOT / "grpo_guard/proof/format1").iterdir() if path.is_file())
    content = b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in files)
    assert hashlib.sha256(content).hexdigest() == "4e5653110f2c60f12898a6cc6050ed393bab3030c8e04532fa47e62481503762"
