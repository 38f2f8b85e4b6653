"""A person's commands, through the command line and the handle, to a loop that trains for real."""

import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from grpo_guard import diagnose, guard_loop
from grpo_guard.cli import app
from grpo_guard.proof.build import build_pack
from grpo_guard.records import PostMortem
from grpo_guard.run.analysis.link import AnalysisLink
from grpo_guard.store import inbox, run_info
from tests.adapters.harness import BETA, CountingLoop, LoopHarness, Plan, Run
from tests.support import HOSTILE, assert_inert, document, latest, rows

RATE = 0.05


@pytest.fixture(autouse=True)
def _quickly_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("grpo_guard.run.inbox_watch.LISTING_SECONDS", 60)  # however busy the machine is


class Training:
    """A guarded loop that takes its steps when it is told to."""

    def __init__(self, loop, handle):
        self.loop, self.handle = loop, handle
        self.seen = Run(Path(), handle)

    def until(self, step, **plan):
        while self.loop.step < step and not self.loop.stopped:
            LoopHarness(None)._step(self.loop, Plan(step, **plan), self.seen)

    def column(self, name):
        return [row[name] for row in rows(self.handle.run_dir / "steps.jsonl")]

    @property
    def replies(self):
        return [(reply.step, reply.label, reply.applied) for reply in self.handle.commands]


@contextmanager
def training(loop=None, **settings):
    torch.manual_seed(0)
    loop = loop or CountingLoop()
    with guard_loop(loop, **{"max_steps": 100, "audit_budget": 0} | settings) as handle:
        yield Training(loop, handle)


def control(words, path="reports"):
    return CliRunner().invoke(app, ["control", str(path), *words.split()])


def send(words):
    assert control(f"{words} --wait 0").exit_code == 0


def answered(run, words):
    """The result of a command that waits for its reply, which the next step gives."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(control, words)
        while not result.done() and not list(run.handle.run_dir.glob("*.command")):
            threading.Event().wait(0.01)
        run.until(run.loop.step + 1)
        return result.result()


def test_commands_take_effect_once_at_the_next_step_and_in_their_order():
    with training() as run:
        run.until(2)
        send("set learning_rate=0.03")
        (file,) = run.handle.run_dir.glob("*.command")
        content = file.read_bytes()
        send("set learning_rate = 0.01 beta=0.2")
        run.until(4)
        file.write_bytes(content)
        run.until(6)
    assert run.column("learning_rate") == [RATE] * 3 + [0.01] * 3
    assert run.column("beta") == [BETA] * 3 + [0.2] * 3
    assert run.replies == [(3, "set learning_rate=0.03", True), (3, "set learning_rate=0.01 beta=0.2", True)]
    assert "Step 3, `set learning_rate=0.01 beta=0.2`" in latest()
    assert document(run.handle.run_dir / "run.json")["faults"] == []


def test_the_exit_code_says_what_became_of_a_command():
    with training(CountingLoop(beta=0.0)) as run:
        saved = answered(run, "save")
        assert (saved.exit_code, "checkpoint-1" in saved.output) == (0, True)
        assert Path("checkpoints/checkpoint-1/state.pt").exists()
        Path("prompts.txt").write_text("count from 1")
        refusals = {
            "set beta=0.1 learning_rate=1": "beta must be above 0",
            "set target_kl=0.1": "beta must be above 0",
            "set weight.reward=2": "its own advantages",
            "drop-prompts prompts.txt": "its own prompts",
            "rollback 0": "no checkpoint or snapshot from step 0",
        }
        for words, reason in refusals.items():
            refused = answered(run, words)
            assert (refused.exit_code, reason in refused.output) == (1, True), refused.output
            for file in run.handle.run_dir.glob("*.command"):
                file.unlink(missing_ok=True)
        assert run.loop.learning_rate == RATE

        late = control("stop --wait 0.1")
        assert (late.exit_code, "No reply within" in late.output) == (1, True)
        run.until(50)
    assert (run.loop.step, run.handle.status) == (7, "stopped")
    assert Path("checkpoints/checkpoint-7/state.pt").exists()
    assert latest().splitlines()[0].endswith("Stopped on command at step 7")
    ended = control("save")
    assert (ended.exit_code, "has ended" in ended.output) == (2, True)
    run.handle.stop()
    assert len(run.handle.commands) == 7
    assert not list(run.handle.run_dir.glob("*.command"))


def test_bad_input_is_refused_before_anything_is_sent(monkeypatch):
    wrong = {
        "set": "needs a name and a value",
        "set lr=1": "You can set learning_rate, beta",
        "set beta": "NAME=VALUE",
        "set beta=0,1": "must be a number",
        "set beta=nan": "finite",
        "set beta=0": "1e-8",
        "set learning_rate=-1": "above 0",
        "set weight.=1": "cannot be set",
        "set beta=1 beta=2": "twice",
        "save now": "is not a command",
        "rollback soon": "is not a command",
        "drop-prompts absent.txt": "Cannot read absent.txt",
    }
    with training() as run:
        for words, reason in wrong.items():
            result = control(words)
            assert (result.exit_code, reason in result.output) == (2, True), result.output
        with pytest.raises(ValueError, match="above 0"):
            run.handle.set(learning_rate=0)
        with monkeypatch.context() as patch:  # root may write anywhere
            patch.setattr("grpo_guard.store.inbox.write_atomic", Mock(side_effect=PermissionError(13, "Not yours")))
            result = control("stop")
        assert (result.exit_code, "Only those who may write there" in result.output) == (2, True)
        with training():
            assert "Several runs" in control("stop").output
        run.until(2)
    assert run.replies == []


def test_files_that_are_no_command_of_this_run_do_nothing(monkeypatch):
    with training() as run:
        folder = run.handle.run_dir
        send("stop")
        (file,) = folder.glob("*.command")
        whole = file.read_text()
        file.unlink()
        (folder / "copy.command").write_text(whole)
        (folder / "garbage.command").write_bytes(HOSTILE.encode(errors="replace"))
        os.mkfifo(folder / "pipe.command")
        for name, change in {"other": {"run_id": "x"}, "old": {"started_at": "2001-01-01T00:00:00Z"}}.items():
            command = {"id": name, "action": "stop"}
            (folder / f"{name}.command").write_text(json.dumps(json.loads(whole) | change | {"command": command}))
        command = {"id": "edited", "action": "set", "values": {HOSTILE.encode(errors="replace").decode(): -1}}
        (folder / "edited.command").write_text(json.dumps(json.loads(whole) | {"command": command}))
        monkeypatch.setattr(inbox, "SETTLING_SECONDS", 600)
        file.write_text(whole[:40])
        run.until(3)
        assert not run.loop.stopped
        file.write_text(whole)
        run.until(9)
    assert run.loop.step == 4
    applied = {reply.id: reply.applied for reply in run.handle.commands}
    assert applied == {file.stem: True} | dict.fromkeys(("copy", "garbage", "pipe", "other", "old", "edited"), False)
    assert_inert(latest())


def test_a_clock_that_is_off_matters_to_no_command_and_a_dead_run_gets_none(monkeypatch):
    with training() as run:
        true_now = run_info.now
        monkeypatch.setattr(run_info, "now", lambda: true_now() + timedelta(hours=3))
        assert answered(run, "set beta=0.1").exit_code == 0
        shutil.copytree(run.handle.run_dir, "killed", ignore=shutil.ignore_patterns("*.command", ".*"))
    monkeypatch.setattr(sys.modules["grpo_guard.cli.control"], "LAST_CHANCE_SECONDS", 0.1)
    result = control("stop", "killed")
    assert (result.exit_code, "probably killed" in result.output) == (1, True)
    assert not list(Path("killed").glob("*.command"))


def test_a_folder_that_does_not_answer_holds_up_one_step_at_most(monkeypatch):
    answers = threading.Event()
    listing = inbox.Inbox._waiting
    monkeypatch.setattr(inbox.Inbox, "_waiting", lambda self: answers.wait() and listing(self))
    monkeypatch.setattr("grpo_guard.run.inbox_watch.LISTING_SECONDS", 0.01)
    with training() as run:
        send("stop")
        run.until(5)
        assert run.loop.step == 5
        answers.set()
        while not run.loop.stopped:
            threading.Event().wait(0.05)
            run.until(run.loop.step + 1)
    assert run.handle.status == "stopped"


def test_a_set_beta_pauses_steering_and_a_target_takes_it_up():
    with training() as run:
        run.until(5)
        run.handle.set(target_kl=1e-3)
        run.until(10)
        run.handle.set("beta", 0.07)
        run.until(15)
        run.handle.set({"target_kl": torch.tensor(1e-3)})
        run.until(19)
    betas = run.column("beta")
    assert betas[:6] == [BETA] * 6
    assert betas[10] > BETA
    assert betas[11:16] == [0.07] * 5
    assert betas[-1] > 0.07


def test_a_dry_run_obeys_a_person_but_does_not_steer():
    with training(dry_run=True, target_kl=0.01) as run:
        run.handle.set(target_kl=0.2)
        run.handle.set(beta=0.3)
        run.until(3)
    assert [applied for *_, applied in run.replies] == [False, True]
    assert run.column("beta") == [BETA, 0.3, 0.3]


def test_a_rollback_restores_the_weights_keeps_the_commands_and_is_replayed():
    with training(keep_text=True) as run:
        run.until(9)
        run.handle.save()
        run.until(30)
        run.handle.set(learning_rate=0.02)
        run.until(45, bursts={33, 34})
        run.handle.save()
        run.handle.rollback()
        run.until(70)
    assert all(torch.equal(tensor, run.seen.after[10][name]) for name, tensor in run.seen.before[48].items())
    assert torch.equal(torch.load("checkpoints/checkpoint-46/state.pt")[0], run.seen.after[46]["weight 0"])
    assert run.column("learning_rate")[-1] == 0.02
    assert Path("checkpoints/checkpoint-47").exists()
    assert run.handle.verdict == "healthy"
    assert set(diagnose(run.handle.run_dir).findings) == {
        finding for finding in run.handle.findings if finding.cleared_step is None or finding.severity != "info"
    }
    for text in (True, False):
        pack = build_pack(run.handle.run_dir, Path(f"pack-{text}"), text=text)
        assert CliRunner().invoke(app, ["verify", str(pack)]).exit_code == 0
        summary = (pack / "summary.md").read_text()
        assert "set learning_rate=0.02 was carried out" in summary.replace("\\", "")
        assert "37 steps that rollbacks undid" in summary


def test_commands_hold_after_a_resume_from_before_them_or_after():
    with training(save_every=4) as run:
        run.handle.set(learning_rate=0.03)
        run.until(9)
        run.handle.set(beta=0.3)
        run.until(10)
        run.handle.stop()
        run.until(20)
    with training(CountingLoop(beta=0.01), resume_from="checkpoints/checkpoint-11", output_dir="other") as branch:
        assert (branch.loop.beta, branch.loop.learning_rate) == (0.01, 0.03)
    assert "`set learning_rate=0.03`: It was given at step 1" in latest()

    for checkpoint in (11, 8, 8):
        with training(resume_from=f"checkpoints/checkpoint-{checkpoint}") as resumed:
            resumed.until(13)
        assert resumed.handle.run_dir == run.handle.run_dir
        assert resumed.column("beta")[checkpoint:] == [0.3] * (13 - checkpoint)
        assert resumed.column("learning_rate")[1:] == [0.03] * 12
        stored = [reply["action"] for reply in rows(run.handle.run_dir / "commands.jsonl")]
        assert stored == ["set", "set", "stop"][: 3 if checkpoint == 11 else 2]

    changed = CountingLoop(beta=0.01)
    changed.learning_rate = 0.004
    with training(changed, resume_from="checkpoints/checkpoint-8", target_kl=None) as resumed:
        resumed.until(9)
    assert changed.learning_rate == pytest.approx(0.004)
    assert changed.beta != 0.3
    assert [reply.is_withdrawal for reply in resumed.handle.commands] == [True, True]


def test_a_command_that_led_to_a_stop_is_not_repeated_and_the_named_checkpoint_lasts():
    still = CountingLoop()
    still.learning_rate = 1e-9  # so that nothing else seems to be the trouble's start
    with training(still, save_every=5) as run:
        run.until(14)
        run.handle.set(learning_rate=9.0)
        run.until(40, bad_gradients=range(16, 40))  # it stops at 20, and saves once more
    (postmortem,) = rows(run.handle.run_dir / "postmortems.jsonl")
    assert not Path("checkpoints/checkpoint-10").exists()
    with training(resume_from=postmortem["checkpoint"]) as resumed:
        assert (resumed.loop.step, resumed.loop.learning_rate) == (10, 1e-9)
    assert "trouble began at step 16" in resumed.handle.commands[0].message


def test_a_rollback_that_fails_is_not_said_to_have_happened_and_has_one_postmortem(monkeypatch):
    add = AnalysisLink.add

    def add_twice(link, task):  # as the task is done again after a kill of the analysis process
        for _ in range(1 + isinstance(task, PostMortem)):
            add(link, task)

    monkeypatch.setattr(AnalysisLink, "add", add_twice)
    with training(save_every=5, target_kl=0.2, rollback=True) as run:
        run.loop.load = lambda folder: 1 / 0
        run.until(60, bursts={33, 34})
    assert (run.handle.status, run.handle.verdict) == ("stopped", "diverged")
    assert "rolled" not in latest()
    (postmortem,) = rows(run.handle.run_dir / "postmortems.jsonl")
    assert postmortem["rolled_back_to"] is None
