"""What format 1 stored must open whole in every later release. tests/proof checks its pack."""

import shutil

from grpo_guard import diagnose
from grpo_guard.audit.labels import read_labels, read_samples
from grpo_guard.report.html import run_page
from sentinel.reputation import WorkerReputationTracker
from tests.support import ROOT, document, rows

RUN = ROOT / "tests/fixtures/format-1/records"


def test_the_stored_run_folder_opens_whole():
    diagnosis = diagnose(RUN)
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.last_step) == ("diverged", len(rows(RUN / "steps.jsonl")), 36)
    assert {sample.id for sample in read_samples(RUN)} == read_labels(RUN).keys() != set()
    assert "Stopped by the guard at step 36" in run_page(RUN)


def test_the_stored_reputation_file_opens_whole_and_is_left_as_it_is(tmp_path):
    path = shutil.copy(RUN / "worker_reputation.json", tmp_path / "reputation.json")
    profiles = WorkerReputationTracker(path).get_all_profiles()
    assert {profile["episodes_seen"] for profile in profiles.values()} == {2}
    assert document(path) == document(RUN / "worker_reputation.json")
