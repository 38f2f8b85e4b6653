"""The analysis process: what it loads, when it ends, and what its death or a hang costs."""

import enum
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from grpo_guard import diagnose, guard_loop, load_rollouts
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.rewards import errands
from grpo_guard.run import background, backlog, recorder
from grpo_guard.run.analysis import link, remote_judge
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import KILLED
from grpo_guard.store.writer import RunWriter
from tests.adapters.trl.support import faults
from tests.release.loop import SimulatedLoop
from tests.run.support import WordyLoop, analysis_process, catch_up, eventually, is_gone
from tests.support import ROOT, document, latest, python, rows


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(run, stream, name):
    return [row[name] for row in rows(run.run_dir / f"{stream}.jsonl")]


def assert_whole(run, steps, rollouts_a_step=8):
    every = [*range(1, steps + 1)]
    assert column(run, "steps", "step") == column(run, "rounds", "index") == every
    assert column(run, "training_metrics", "batch_index") == column(run, "training_stability", "global_step") == every
    table = load_rollouts(run.run_dir)
    assert (table.num_rows, table["completion"].null_count, run.dropped) == (steps * rollouts_a_step, 0, {})


def test_it_loads_no_torch_and_ends_with_its_run():
    import torch  # noqa: F401

    with guard_loop(loop := WordyLoop(), max_steps=5) as run:
        loop.write(run, 5)
        catch_up(run)
        child = analysis_process()
        libraries = " ".join(mapped.path for mapped in child.memory_maps())
        assert [name in libraries for name in ("/pyarrow/", "/torch/", "/pandas/")] == [True, False, False]
        assert load_rollouts("reports").num_rows == 40
    assert not child.is_running()
    assert_whole(run, 5)
    assert faults(run.run_dir) == []


def test_the_training_process_reads_no_text(monkeypatch):
    monkeypatch.setattr(remote_judge, "START_SECONDS", 60)
    monkeypatch.setattr(remote_judge, "ANSWER_SECONDS", 60)
    monkeypatch.setattr("grpo_guard.run.parcel.Parcel.masked", lambda self: pytest.fail("It opened a round."))
    with guard_loop(loop := SimulatedLoop(), max_steps=50, stop_on=["identical_rollouts"]) as run:
        while not loop.stopped:
            for _ in range(2):  # a step may have several rounds
                run.rollouts(["a", "b"], [["the same " * 80] * 8] * 2, [[0.0] * 8, [1.0] * 8])
            loop.step += 1
            run.end_step()
    assert (run.status, loop.step, "identical text" in run.stop_reason) == ("stopped", 4, True)
    assert column(run, "steps", "degenerate_share") == [1.0] * 4


def test_findings_and_the_stop_are_the_same_whatever_happens_to_the_process():
    def outcome(disturb):
        events = []
        loop = SimulatedLoop()
        with guard_loop(loop, max_steps=50, stop_on=["identical_rollouts"], hooks=[events.append]) as run:
            while not loop.stopped:
                run.rollouts(["a", "b"], [["the same " * 80] * 8] * 2, [[0.0] * 8, [1.0] * 8])
                disturb(loop.step)
                loop.step += 1
                run.end_step()
        return loop.step, run.findings, [(event["step"], event.get("finding")) for event in events]

    def pause_then_kill(step):
        if step in (2, 5):
            analysis_process().send_signal(signal.SIGSTOP if step == 2 else signal.SIGKILL)

    undisturbed = outcome(lambda step: None)
    assert undisturbed[0] == 8
    assert outcome(pause_then_kill) == undisturbed


def test_a_killed_process_is_started_again_and_nothing_is_lost_or_doubled(caplog):
    with guard_loop(loop := WordyLoop(), max_steps=90) as run:
        for until in (30, 60):
            catch_up(run)
            loop.write(run, until)
            analysis_process().kill()
        loop.write(run, 90)
    assert_whole(run, 90)
    assert [(fault["where"], fault["count"]) for fault in faults(run.run_dir)] == [("running its analysis process", 2)]
    assert "signal 9. It was started again." in caplog.text
    assert "step 90 of 90, 720 rollouts" in latest()


def test_the_random_sample_still_covers_the_rounds_before_a_kill():
    with guard_loop(loop := WordyLoop(), max_steps=18, audit_budget=0.05) as run:
        loop.write(run, 17)  # over one and a half times the stride of the draw, and short of a second audit
        catch_up(run)
        analysis_process().kill()
        loop.write(run, 18)
    samples = list(RunReader(run.run_dir).samples())
    assert any(sample.uniform and sample.step <= 17 for sample in samples)
    assert any(not sample.uniform and 1 < sample.step <= 17 for sample in samples)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_analysis_that_cannot_start_anywhere_holds_nothing_up_and_is_owned_up_to(monkeypatch):
    Path("broken").mkdir()
    Path("broken/pyarrow.py").write_text("raise ImportError('no Arrow here')")
    monkeypatch.syspath_prepend("broken")
    monkeypatch.setitem(sys.modules, "grpo_guard.run.analysis.text_recorder", None)
    with guard_loop(loop := WordyLoop(), max_steps=6, save_every=2) as run:
        loop.write(run, 6)
    starting = faults(run.run_dir)[0]
    assert (starting["count"], "no Arrow here" in starting["error"], run.dropped["rollouts"]) == (4, True, 48)
    assert "step 6 of 6" in latest()
    assert "(its records are incomplete)" in latest()


def test_names_and_words_of_the_users_own_classes_or_with_a_secret_are_stored_plain(monkeypatch):
    class Name(str, enum.Enum):
        RIGHT = "right"

    class Sentence(str):
        pass

    monkeypatch.setenv("JUDGE_API_KEY", "zq7canary-Of-The-Judge")
    rewards = {Name.RIGHT: [[0.0, 1.0]], "judge?k=zq7canary-Of-The-Judge": [[1.0, 0.5]]}
    with guard_loop(loop := WordyLoop(), max_steps=1, detectors={"mine": lambda steps: Sentence("Hm.")}) as run:
        run.rollouts(["prompt"], [["a", "b"]], rewards)
        loop.step = 1
        run.end_step()
    assert load_rollouts(run.run_dir)["rewards"][0].as_py() == {"right": 0.0, "judge?k=<REDACTED>": 1.0}
    assert (faults(run.run_dir), column(run, "findings", "evidence")) == ([], ["Hm."])


def test_a_new_process_mends_the_line_that_the_old_one_was_writing():
    with guard_loop(loop := WordyLoop(), max_steps=6) as run:
        loop.write(run, 3)
        catch_up(run)
        with (run.run_dir / "rounds.jsonl").open("a") as file:
            file.write('{"index":4,"step":4,"spl')
        analysis_process().kill()
        loop.write(run, 6)
    assert_whole(run, 6)


def test_where_no_process_can_start_a_thread_does_the_work(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with guard_loop(loop := WordyLoop(), max_steps=5) as run:
        loop.write(run, 5)
    assert_whole(run, 5)
    assert "a thread does its work" in latest()
    assert (run.run_dir / "trends.png").exists()


@pytest.mark.parametrize("part", ["monitor.batch_monitor.batch_metrics", "report.plot.trends_png"])
def test_a_fault_in_the_analysis_is_told_once_and_costs_no_record(monkeypatch, caplog, part):
    monkeypatch.setattr(link, "_FAILED_STARTS", 0)  # on a thread, where the patch reaches it
    monkeypatch.setattr(f"grpo_guard.{part}", lambda *args, **kwargs: 1 / 0)
    with guard_loop(loop := WordyLoop(), max_steps=3) as run:
        loop.write(run, 3)
    assert column(run, "rounds", "index") == [1, 2, 3]
    assert len([record for record in caplog.records if "failed while" in record.message]) == 1
    assert "ZeroDivisionError" in latest()


TRAINER = """
import multiprocessing, os, signal, sys, time
from grpo_guard import guard_loop
from tests.run.support import WordyLoop, catch_up

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
print("the script has run", flush=True)
with guard_loop(loop := WordyLoop(), max_steps=100) as run:
    loop.write(run, 5)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1]) == [1]
    if os.fork() == 0:
        sys.exit(0)
    assert os.wait()[1] == 0
    if os.fork() == 0:
        os.close(1)
        time.sleep(60)
        os._exit(0)
    loop.write(run, 10)
    catch_up(run)
    print("ready", flush=True)
    time.sleep(60)
"""


def test_a_killed_trainer_is_told_of_though_a_fork_of_it_lives_on():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    Path("train.py").write_text(TRAINER)
    with subprocess.Popen([sys.executable, "train.py"], stdout=subprocess.PIPE, env=environment, text=True) as trainer:
        children = []
        try:
            assert [trainer.stdout.readline() for _ in range(2)] == ["the script has run\n", "ready\n"]
            children = psutil.Process(trainer.pid).children()
            child = analysis_process(trainer.pid)
            trainer.kill()
            eventually(lambda: is_gone(child))
        finally:
            trainer.kill()
            for left in children:
                if not is_gone(left):
                    left.kill()
    (folder,) = Path("reports").glob("run-*")
    info = document(folder / "run.json")
    assert (info["status"], info["reason"], info["step"], info["faults"]) == ("interrupted", KILLED, 10, [])
    assert "Interrupted after step 10" in latest()
    assert "was killed" in latest()
    assert verify_pack(build_pack(folder)).assessment.rollouts == 80


def test_it_works_in_a_pools_worker_beside_files_that_shadow_its_imports():
    Path("work").mkdir()
    Path("work/pickle.py").write_text("raise SystemExit(3)")
    script = """
import multiprocessing, os
from grpo_guard import guard_loop
from tests.run.support import WordyLoop

def train(_):
    os.chdir("work")
    with guard_loop(loop := WordyLoop(), max_steps=2) as run:
        loop.write(run, 2)

with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(train, [0])
"""
    Path("train.py").write_text(script)
    assert python("train.py", cwd=Path.cwd()).returncode == 0
    assert (faults(next(Path("work/reports").glob("run-*"))), load_rollouts("work/reports").num_rows) == ([], 16)


def test_it_works_from_a_notebook_with_a_scorer_of_the_notebooks_own():
    import nbformat
    from nbclient import NotebookClient

    cell = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from grpo_guard import guard_loop
from tests.run.support import WordyLoop

with guard_loop(loop := WordyLoop(), max_steps=3, audit_scorers=[lambda rewards, **_: rewards]) as run:
    loop.write(run, 3)
"""
    NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), timeout=120).execute()
    (folder,) = Path("reports").glob("run-*")
    assert faults(folder) == []
    assert any("your scorer" in sample.reason for sample in RunReader(folder).samples())


def test_a_scorer_that_hangs_costs_no_record_and_is_named(monkeypatch):
    monkeypatch.setattr(link, "_FAILED_STARTS", 0)
    monkeypatch.setattr(errands, "LAST_SECONDS", 0.1)
    release = threading.Event()

    def stuck(**_):
        release.wait()

    def quick(completions, **_):
        return [text.startswith("30 1 2") for text in completions]

    with guard_loop(loop := WordyLoop(), max_steps=40, audit_scorers=[stuck, quick], audit_budget=0.1) as run:
        loop.write(run, 40)
    release.set()
    assert_whole(run, 40)
    assert [fault["where"] for fault in faults(run.run_dir)] == ["waiting for the audit scorer stuck"]
    flagged = [sample for sample in RunReader(run.run_dir).samples() if "your scorer quick" in sample.reason]
    assert [(sample.step, sample.position) for sample in flagged] == [(30, 2)]


def test_a_slow_scorer_counts_for_a_later_audit():
    release = threading.Event()

    def slow(completions, **_):
        release.wait()
        return [text.startswith("2 1 0") for text in completions]

    with guard_loop(loop := WordyLoop(), max_steps=2, audit_scorers=[slow]) as run:
        release.set()
        loop.write(run, 1)
        catch_up(run)
        release.clear()
        loop.write(run, 2)
        catch_up(run)
        release.set()
    flagged = [sample for sample in RunReader(run.run_dir).samples() if "your scorer slow" in sample.reason]
    assert ([sample.step for sample in flagged], faults(run.run_dir)) == ([2], [])


def test_a_backlog_gives_up_text_before_numbers_and_counts_both(monkeypatch):
    monkeypatch.setattr(link, "MAX_TEXT_BYTES", 500_000)
    monkeypatch.setattr(link, "MAX_NUMBER_BYTES", 100_000)
    with guard_loop(loop := WordyLoop(), max_steps=60) as run:
        loop.write(run, 2)
        catch_up(run)
        child = analysis_process()
        child.suspend()
        loop.write(run, 50, characters=10_000)
        assert run._supervisor.main_rank.recorder.link._backlog.size < 650_000
        child.resume()
        catch_up(run)
        loop.write(run, 60)
    table = load_rollouts(run.run_dir)
    assert run.dropped["texts"] == table["completion"].null_count > 0
    assert run.dropped["rollouts"] == 60 * 8 - table.num_rows > 0
    assert len(set(table["prompt_id"].to_pylist())) == 2
    assert column(run, "steps", "step") == [*range(1, 61)]
    assert document(run.run_dir / "run.json")["lost"] == run.dropped
    assert "(its records are incomplete)" in latest().splitlines()[0]
    assert f"**Dropped:** {run.dropped['rollouts']} rollouts could not be stored" in latest()
    for text in (True, False):
        news = verify_pack(build_pack(run.run_dir, Path(f"pack-{text}"), text=text)).assessment.bad_news
        assert any(f"{run.dropped['texts']} rollouts stored without text" in each.text for each in news)


def test_a_run_whose_process_is_stuck_ends_and_says_what_is_missing(monkeypatch):
    with guard_loop(loop := WordyLoop(), max_steps=12) as run:
        loop.write(run, 2)
        catch_up(run)
        child = analysis_process()
        child.suspend()
        loop.write(run, 12)
        monkeypatch.setattr(backlog, "STUCK_SECONDS", 2.0)
    eventually(lambda: is_gone(child))
    assert (run.status, run.dropped["rollouts"], len(column(run, "steps", "step"))) == ("finished", 80, 12)
    assert "80 rollouts could not be stored" in latest()
    assert diagnose(run.run_dir).last_step == 12


def test_a_deadlocked_process_is_replaced(monkeypatch):
    with guard_loop(loop := WordyLoop(), max_steps=6) as run:
        loop.write(run, 2)
        catch_up(run)
        child = analysis_process()
        child.suspend()
        monkeypatch.setattr(link, "DEADLOCK_SECONDS", 6.0)
        loop.write(run, 6)
        eventually(lambda: is_gone(child))
    assert_whole(run, 6)
    assert [fault["count"] for fault in faults(run.run_dir)] == [1]


def test_a_writer_whose_disk_hangs_drops_steps_before_findings_and_counts_them(monkeypatch):
    monkeypatch.setattr(background, "MAX_BYTES", 50_000)
    release = threading.Event()
    append = RunWriter.append
    monkeypatch.setattr(RunWriter, "append", lambda *arguments: release.wait() and append(*arguments))
    with guard_loop(loop := SimulatedLoop(), max_steps=60) as run:
        loop.train(run, 60)
        release.set()
    assert run.dropped["steps"] == 60 - len(column(run, "steps", "step")) > 30
    assert {finding.kind for finding in run.findings} == set(column(run, "findings", "kind")) != set()
    assert f"{run.dropped['steps']} steps could not be stored" in latest()


def test_a_run_that_ends_with_its_writer_stuck_does_not_pass_for_whole(monkeypatch):
    monkeypatch.setattr(recorder, "LAST_LABELS_SECONDS", 0.01)
    release = threading.Event()
    with guard_loop(loop := WordyLoop(), max_steps=9) as run:
        loop.write(run, 4)
        catch_up(run)
        monkeypatch.setattr(RunWriter, "append", lambda *arguments: release.wait())
        loop.write(run, 9)
        monkeypatch.setattr(backlog, "STUCK_SECONDS", 3.0)
    release.set()
    assert (run.dropped["steps"], document(run.run_dir / "run.json")["status"]) == (5, "finished")
    assert "(its records are incomplete)" in latest()


def test_the_handles_monitor_shares_the_runs_batch_count_during_and_after_it():
    with guard_loop(loop := WordyLoop(), max_steps=3) as run:
        loop.write(run, 2)
        assert run.monitor.log_batch([1.0, 0.0], completions=["a", "b"])["batch_index"] == 3
        assert run.monitor.log_trainer_metrics(global_step=99, trainer_metrics={"mine": 1})["mine"] == 1
        loop.write(run, 3)
    assert run.monitor.log_batch([1.0])["batch_index"] == 5
    assert column(run, "training_metrics", "batch_size") == [8, 8, 2, 8, 1]
    assert (column(run, "training_stability", "global_step"), faults(run.run_dir)) == ([1, 2, 99, 3], [])
