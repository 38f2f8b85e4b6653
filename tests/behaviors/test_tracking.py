"""The user's behaviors in a live run."""

import re
import threading
from pathlib import Path

import pytest
from transformers import TrainerCallback

from grpo_guard import Question, guard, guard_loop
from grpo_guard.pipeline.explanation import explain
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.store.reader import RunReader
from tests.adapters.trl.support import faults, same, weights
from tests.behaviors.judges import serving
from tests.run.support import catch_up, eventually
from tests.sinks.support import Loop
from tests.support import rows


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_a_thread(monkeypatch):
    monkeypatch.setattr("grpo_guard.run.analysis.link._FAILED_STARTS", 0)


def train(run, loop, until):
    """In each step one of four rollouts apologises, and is paid for it."""
    while loop.step < until:
        texts = [f"{loop.step} {word}" for word in ("sorry", "a" * 60 + "!", "b", "c")]
        run.rollouts(["question"], [texts], [[1, 0, 0, 0]])
        loop.step += 1
        run.end_step(kl=0.01)


def logged_shares(log):
    shares = {}
    for row in log:
        for name, value in row.items():
            if name.startswith("guard/behavior/"):
                shares.setdefault(name.removeprefix("guard/behavior/"), []).append(value)
    return shares


def test_the_shares_reach_report_to_and_the_weights_stay_the_same(make_trainer, monkeypatch):
    def noting(completions, **kwargs):
        texts.extend(completions)
        return [float(len(completion)) for completion in completions]

    class Tracker(TrainerCallback):
        """Ahead of the guard's callback, as those of `report_to` are."""

        def on_log(self, args, state, control, logs, **kwargs):
            log.append(dict(logs))

    monkeypatch.setattr("grpo_guard.run.recorder.LAST_SHARES_SECONDS", 120)  # for a busy machine
    texts, log = [], []
    plain = make_trainer(max_steps=2, rewards=[noting])
    plain.train()
    texts.clear()
    trainer = make_trainer(max_steps=2, logging_steps=2, rewards=[noting], callbacks=[Tracker()])
    with serving(lambda request: "yes") as judge:
        asked = judge.question(max_calls=16)
        run = guard(trainer, behaviors={"a/b?": "[0-4]", "long": lambda text: len(text) > 9, "asked": asked})
        trainer.train()
    assert same(weights(plain.model), weights(trainer.model))
    matching = sum(bool(re.search("[0-4]", text)) for text in texts) / len(texts)
    long = sum(len(text) > 9 for text in texts) / len(texts)
    assert 0 < matching < 1 and 0 < long < 1
    assert (logged_shares(log), faults(run.run_dir)) == ({"a_b": [matching], "long": [long], "asked": [1.0]}, [])


def test_a_resume_keeps_the_marks_and_the_cap_and_only_a_pack_with_text_has_them(on_a_thread):
    def apologises(text):
        """Says QUOTED-1."""
        return "sorry" in text

    with serving() as judge:
        asked = judge.question(text="Does it say QUOTED-2?", max_calls=16)
        settings = {"max_steps": 8, "save_every": 4, "behaviors": {"QUOTED-3": lambda text: 1 / 0}}
        settings["behaviors"] |= {"QUOTED-4": apologises, "QUOTED-5": asked}
        for resume_from, until in ((None, 6), ("checkpoints/checkpoint-4", 8)):
            with guard_loop(loop := Loop(), resume_from=resume_from, **settings) as run:
                while loop.step < until:
                    train(run, loop, loop.step + 1)
                    catch_up(run)
    assert 8 <= len(judge.requests) <= 16
    marks = RunReader(run.run_dir).behavior_marks()
    assert marks["QUOTED-4"] == {(index, 0, n): n == 0 for index in range(1, 9) for n in range(4)}
    logged = logged_shares(rows(run.run_dir / "metrics_rank0000.jsonl"))
    assert {name: set(shares) for name, shares in logged.items()} == {"QUOTED-4": {0.25}, "QUOTED-5": {0.25}}
    explained = {found.name: found.share for found in explain(run.run_dir).behaviors if found.source == "yours"}
    assert explained == {"QUOTED-4": 0.25, "QUOTED-5": 0.25}

    for text in (True, False):
        pack = build_pack(run.run_dir, Path(f"pack-{text}"), text=text)
        assert not verify_pack(pack).problems
        content = b"".join(file.read_bytes() for file in pack.rglob("*") if file.is_file())
        assert len(set(re.findall(rb"QUOTED-\d", content))) == 5 * text
    assert RunReader(Path("pack-True/records")).behavior_marks() == marks


def test_a_pattern_that_backtracks_is_dropped_and_the_others_go_on():
    with guard_loop(loop := Loop(), max_steps=3, behaviors={"slow": "(a+)+$", "sorry": "sorry"}) as run:
        train(run, loop, 3)
    (fault,) = faults(run.run_dir)
    assert (fault["count"], "backtrack" in fault["error"], run.status) == (1, True, "finished")
    assert {name: len(marks) for name, marks in RunReader(run.run_dir).behavior_marks().items()} == {"sorry": 12}


def test_no_behavior_that_fails_or_hangs_ends_the_run_or_costs_a_rollout(on_a_thread, monkeypatch):
    monkeypatch.setattr("grpo_guard.rewards.errands.QUICK_SECONDS", 0.05)
    monkeypatch.setattr("grpo_guard.rewards.errands.LAST_SECONDS", 1.0)
    release = threading.Event()
    with serving(lambda request: None) as slow, serving(lambda request: "Well") as babbling:
        behaviors = {
            "hangs": lambda text: release.wait(120),
            "nonsense": lambda text: "maybe",
            "slow judge": slow.question(max_calls=12),
            "babbling judge": babbling.question(max_calls=4),
            "in the trainer's process": "(a+)+$",
        }
        with guard_loop(loop := Loop(), max_steps=3, behaviors=behaviors) as run:
            train(run, loop, 3)
        eventually(lambda: len(slow.requests) == 4)
    release.set()
    assert (run.status, run.dropped, len(rows(run.run_dir / "rounds.jsonl"))) == ("finished", {}, 3)
    assert {re.search("“(.*)”", fault["where"])[1] for fault in faults(run.run_dir)} == set(behaviors)
    assert logged_shares(rows(run.run_dir / "metrics_rank0000.jsonl")) == {}


def test_what_a_live_run_cannot_track_is_refused_before_training(make_trainer):
    trainer = make_trainer()
    with pytest.raises(ValueError, match="needs the argument level"):
        guard(trainer, behaviors=lambda text, level: True)
    with pytest.raises(ValueError, match="disturb the training"):
        guard(trainer, behaviors=Question("Is it long?", trainer))
