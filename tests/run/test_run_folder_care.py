"""What a run keeps in its folder, and what it does when that folder or its disk is not as usual."""

import errno
import fcntl
import shutil
import time
from pathlib import Path
from random import Random

import pytest
import sympy

from grpo_guard import guard_loop, load_rollouts
from grpo_guard._core.json_values import to_plain
from grpo_guard.records import Label
from grpo_guard.report.html import run_page
from grpo_guard.run.analysis import link
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from sentinel.reputation import WorkerReputationTracker
from tests.adapters.trl.support import faults
from tests.release.loop import SimulatedLoop
from tests.run.support import WordyLoop, analysis_process, catch_up, eventually
from tests.support import document, latest, oversight_step, rows


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("keep_text", "with_text", "lines"), [(None, 40, 1), (True, 40, 0), (False, 0, 0)])
def test_text_is_kept_unless_refused_and_only_the_default_is_announced(capsys, keep_text, with_text, lines):
    with guard_loop(loop := WordyLoop(), max_steps=5, keep_text=keep_text) as run:
        loop.write(run, 5)
    table = load_rollouts(run.run_dir)
    assert (table.num_rows, table.num_rows - table["completion"].null_count) == (40, with_text)
    assert "xxx" not in (run.run_dir / "rounds.jsonl").read_text()
    assert [row["index"] for row in rows(run.run_dir / "recent_rounds.jsonl")] == [4, 5] * (keep_text is False)
    assert document(run.run_dir / "run.json")["format_version"] == 2
    assert len([line for line in capsys.readouterr().err.splitlines() if "keep_text=False" in line]) == lines


@pytest.mark.parametrize("settings", [{"text_budget_gb": 0}, {"text_budget_gb": 1, "keep_text": True}])
def test_a_budget_that_cannot_hold_is_refused(settings):
    with pytest.raises(ValueError, match="text_budget_gb"), guard_loop(WordyLoop(), max_steps=1, **settings):
        pass


@pytest.fixture(scope="module")
def over_budget(tmp_path_factory):
    """Three times its budget of text, with a reward that is NaN at step 40."""
    rng = Random(0)
    loop = SimulatedLoop()
    reports = tmp_path_factory.mktemp("reports")
    with guard_loop(loop, max_steps=150, reports_dir=reports, text_budget_gb=0.0015, audit_budget=0.004) as run:
        for step in range(1, 151):
            texts = [[rng.randbytes(500).hex() for _ in range(2)] for _ in range(30)]
            rewards = [[rng.random() + step / 50 for _ in range(2)] for _ in range(30)]
            rewards[0][0] = float("nan") if step == 40 else rewards[0][0]
            run.rollouts([f"question {number}" for number in range(30)], texts, rewards)
            loop.step = step
            run.end_step()
    return run


def test_past_its_budget_a_run_keeps_the_audited_groups_and_those_around_a_finding(over_budget):
    folder = over_budget.run_dir
    assert sum(path.stat().st_size for path in folder.glob("rollouts/*")) <= 1.5e6
    kept = {row["id"]: row for row in load_rollouts(folder, where="weight > 0").to_pylist()}
    assert len(kept) < 9_000 / 3
    samples = list(RunReader(folder).samples())
    assert len(samples) > 20
    assert [kept[sample.id]["completion"] for sample in samples] == [sample.completion for sample in samples]
    assert len([row for row in kept.values() if 38 <= row["step"] <= 42]) == 5 * 60
    assert (over_budget.dropped, faults(folder)) == ({}, [])
    assert "has passed its disk budget" in latest(folder.parent)


def test_the_page_shows_the_text_of_the_steps_around_a_finding(over_budget, monkeypatch):
    monkeypatch.setattr("grpo_guard.report.page_rollouts.TEXT_BYTES", 700_000)
    page = run_page(over_budget.run_dir)
    texts = load_rollouts(over_budget.run_dir, steps=(39, 41))["completion"].to_pylist()
    assert [text in page for text in texts] == [True] * 180


def test_an_idle_run_rewrites_only_its_heartbeat():
    def times():
        return {path: path.stat().st_mtime_ns for path in run.run_dir.rglob("[!.]*") if path.is_file()}

    with guard_loop(loop := WordyLoop(), max_steps=5, keep_text=False) as run:
        loop.write(run, 5)
        eventually((run.run_dir / "trends.png").exists)
        before = times()
        eventually(lambda: times()[run.run_dir / "run.json"] != before[run.run_dir / "run.json"])
        time.sleep(1)
        assert {path.name for path, written in times().items() if before.get(path) != written} <= {
            "run.json",
            "report.md",
        }


def test_a_deleted_reports_folder_is_made_again():
    with guard_loop(loop := WordyLoop(), max_steps=10, csv=True) as run:
        loop.write(run, 5)
        catch_up(run)
        child = analysis_process()
        child.suspend()  # or it might put a file into the folder while that is emptied
        shutil.rmtree("reports")
        child.resume()
        loop.write(run, 10)
    assert [row["step"] for row in rows(run.run_dir / "steps.jsonl")] == [6, 7, 8, 9, 10]
    assert set(load_rollouts("reports")["step"].to_pylist()) == {6, 7, 8, 9, 10}
    assert (run.run_dir / "metrics_rank0000.csv").read_text().startswith("step,")
    assert "was deleted or moved" in latest()
    assert "5 steps that the records do not hold" in latest()
    assert faults(run.run_dir) == []


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_records_resumes_and_keeps_a_live_run_apart(monkeypatch, code):
    def flock(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(link, "_FAILED_STARTS", 0)  # on a thread, where the patch reaches it
    resume = {"max_steps": 6, "resume_from": "checkpoints/checkpoint-4"}
    with guard_loop(loop := WordyLoop(), max_steps=6, save_every=4) as first:
        loop.write(first, 5)
        with guard_loop(WordyLoop(), **resume) as meanwhile:
            assert meanwhile.run_dir != first.run_dir
    with guard_loop(loop := WordyLoop(), **resume) as second:
        loop.write(second, 6)
    assert (second.run_dir, faults(second.run_dir), load_rollouts(second.run_dir).num_rows) == (first.run_dir, [], 48)
    RunWriter(second.run_dir).add_label(Label("id", "fine"))
    assert list(RunReader(second.run_dir).labels()) == ["id"]
    assert WorkerReputationTracker(Path("book.json")).update_from_episode([oversight_step(bad=True, decision="BLOCK")])


class Touchy:
    def __getattr__(self, name):
        raise RuntimeError(name)


def test_a_value_that_cannot_be_read_costs_only_itself():
    x = sympy.Symbol("x")
    values = [x + 1, 2 * sympy.I, sympy.Rational(1, 2), sympy.Matrix([x]), Touchy(), 10**5000, "kept"]
    plain = ["x + 1", "2*I", 0.5, [["x"]], "<Touchy>", "<int>", "kept"]
    assert to_plain(values) == plain
    with guard_loop(loop := WordyLoop(), max_steps=2) as run:
        loop.write(run, 1, prompt=values)
        loop.write(run, 2, prompt=[10**5000])
    assert [round_.groups[0].prompt for round_ in RunReader(run.run_dir).rounds()] == [plain, ["<int>"]]
    assert faults(run.run_dir) == []
