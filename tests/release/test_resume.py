"""Checkpoints that release 0.1 wrote resume with their guard state, in their own run folders."""

import shutil
from pathlib import Path

import pytest

from grpo_guard import diagnose, guard_loop, load_rollouts
from tests.release.loop import MAX_STEPS, SAVE_EVERY, SETTINGS, SimulatedLoop
from tests.support import ROOT, document, rows

FIXTURES = ROOT / "tests/fixtures/release-0.1"


def work_in_a_copy(name, tmp_path, monkeypatch):
    """Returns the stored run's folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    return next(Path("reports").glob("run-*")).absolute()


def resume(loop):
    checkpoint = "checkpoints/checkpoint-80"
    with guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, resume_from=checkpoint, **SETTINGS) as run:
        loop.train(run, MAX_STEPS)
    assert document(run.run_dir / "run.json")["faults"] == []
    return run


def test_a_loop_goes_on_as_if_it_had_never_died(tmp_path, monkeypatch):
    folder = work_in_a_copy("loop", tmp_path, monkeypatch)
    run = resume(SimulatedLoop())
    steps = rows(folder / "steps.jsonl")
    assert (run.run_dir, run.verdict) == (folder, "healthy")
    assert [row["step"] for row in steps] == list(range(1, MAX_STEPS + 1))
    assert [row["beta"] for row in steps] == pytest.approx(document(Path("uninterrupted.json"))["beta"])
    assert len(rows(folder / "set_aside/attempt-1/steps.jsonl")) == 5
    assert document(folder / "run.json")["format_version"] == 2
    found = load_rollouts(folder, match="It is")  # the text of format 1 and of format 2 as one
    assert found["step"].to_pylist() == sorted([*range(1, MAX_STEPS + 1)] * 12)


def test_a_loop_keeps_the_findings_from_before_its_checkpoint(tmp_path, monkeypatch):
    work_in_a_copy("loop", tmp_path, monkeypatch)
    run = resume(SimulatedLoop())
    for findings in (run.findings, diagnose(run.run_dir).findings):
        raised = {finding.kind: finding.raised_step for finding in findings if finding.cleared_step is None}
        assert (raised["non_finite"], raised["learning"]) == (30, 31)


def test_a_loop_rolls_back_to_a_checkpoint_from_before_the_one_it_resumed_from(tmp_path, monkeypatch):
    folder = work_in_a_copy("loop", tmp_path, monkeypatch)
    run = resume(SimulatedLoop(accident=81))
    (postmortem,) = rows(folder / "postmortems.jsonl")
    assert postmortem["rolled_back_to"] == 60
    assert postmortem["step"] <= 86
    assert (run.status, run.verdict) == ("finished", "healthy")


def test_a_trainer_goes_on_with_the_steered_beta_in_the_same_folder(tmp_path, monkeypatch):
    from grpo_guard import guard
    from grpo_guard.demo.tiny import build_trainer

    def short(completions, **_):
        return [float(len(completion.split()) < 5) for completion in completions]

    folder = work_in_a_copy("trl", tmp_path, monkeypatch)
    before = rows(folder / "steps.jsonl")
    config = {"per_device_train_batch_size": 8, "num_generations": 4, "max_steps": 16, "logging_steps": 1}
    trainer = build_trainer(Path("tiny"), Path("out"), **config)
    run = guard(trainer, target_kl=0.05, checks=[short])
    trainer.train(resume_from_checkpoint="out/checkpoint-12")
    after = rows(folder / "steps.jsonl")
    assert (run.run_dir, run.status, document(folder / "run.json")["faults"]) == (folder, "finished", [])
    assert [row["step"] for row in after] == [row["index"] for row in rows(folder / "rounds.jsonl")] == [*range(1, 17)]
    assert after[:12] == before[:12]
    assert after[12]["beta"] == before[12]["beta"] != 0.05


def test_the_callback_goes_on_steering_and_stops_at_the_same_log(tmp_path):
    from types import SimpleNamespace

    from transformers import TrainerControl, TrainerState

    from grpo_guard import GRPOStabilityCallback, TrainingMonitor

    stored = document(FIXTURES / "callback.json")
    settings = {"controller": "pi", "hard_stop_enabled": True, "sustained_stop": True}
    callback = GRPOStabilityCallback(TrainingMonitor(tmp_path), **settings)
    callback.bind_trainer(SimpleNamespace(beta=0.04))
    state, control, betas = TrainerState(global_step=30), TrainerControl(), []
    state.stateful_callbacks = stored["stateful_callbacks"]
    callback.on_train_begin(None, state, control)
    while not control.should_training_stop:
        state.global_step += 1
        callback.on_log(None, state, control, logs=stored["logs"][state.global_step - 1])
        betas.append(callback.current_beta)
    assert betas == pytest.approx(stored["beta"][30:])
    assert "reward fell from 0.511 to 0.1." in callback.stop_reason
