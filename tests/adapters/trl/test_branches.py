"""A resume that is not the same run going on, and a copy of a trainer."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch

from grpo_guard import EarlyStopping, SinkCallback, guard, guard_loop, load_rollouts
from grpo_guard.demo.tasks import on_topic
from grpo_guard.demo.tiny import build_trainer
from grpo_guard.proof.build import build_pack
from grpo_guard.records import Label
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from tests.adapters.trl.support import faults, same, weights
from tests.run.support import WordyLoop
from tests.support import document, latest, rows

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps(handle, name="step"):
    return [row[name] for row in rows(handle.run_dir / "steps.jsonl")]


def run_loop(**settings):
    with guard_loop(loop := WordyLoop(), max_steps=4, save_every=2, **settings) as run:
        loop.write(run, 4)
    return run


def test_a_branch_gets_its_own_folder_names_its_parent_and_leaves_it_alone(make_trainer, tiny_model):
    trainer = make_trainer(**SAVING)
    parent = guard(trainer, target_kl=0.05)
    trainer.train()
    before = contents("reports") | contents("out")
    trainer = build_trainer(tiny_model, Path("other"), **SAVING)
    branch = guard(trainer, target_kl=0.05, reports_dir="elsewhere")
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert contents("reports") | contents("out") == before
    assert (branch.run_dir.parent.name, steps(branch)) == ("elsewhere", [3, 4])
    assert steps(branch, "beta")[0] == steps(parent, "beta")[2]
    stored = document(branch.run_dir / "run.json")["parent"]
    assert stored == {"run_id": parent.run_dir.name, "step": 2, "labelled": 0, "labelled_hacks": 0}
    assert f"**Branched** from step 2 of `{parent.run_dir.name}`" in latest("elsewhere")
    news = document(build_pack(branch.run_dir) / "claims.json")["bad_news"]
    assert any(f"branched off from step 2 of {parent.run_dir.name}" in each["text"] for each in news)


@pytest.mark.parametrize(
    ("settings", "copied", "is_branch"),
    [
        ({"output_dir": "other"}, False, True),
        ({"reports_dir": "elsewhere"}, False, True),
        ({"output_dir": "other", "resume_from": "other/checkpoint-2"}, True, True),
        ({"resume_from": "other/checkpoint-2"}, True, False),
    ],
    ids=["new output_dir", "new reports_dir", "a copy in a new output_dir", "a copy, in the same output_dir"],
)
def test_either_new_folder_makes_a_branch(tmp_path, monkeypatch, settings, copied, is_branch):
    monkeypatch.chdir(tmp_path)
    first = run_loop()
    if copied:
        shutil.copytree("checkpoints/checkpoint-2", "other/checkpoint-2", copy_function=shutil.copy)
    before = contents(first.run_dir)
    second = run_loop(**{"resume_from": "checkpoints/checkpoint-2"} | settings)
    assert (second.run_dir != first.run_dir, contents(first.run_dir) == before) == (is_branch, is_branch)
    assert load_rollouts(second.run_dir).num_rows == (16 if is_branch else 32)


def test_a_branch_is_told_of_the_hack_labels_up_to_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = run_loop(audit_budget=1.0).run_dir
    samples = list(RunReader(parent).samples())
    for sample in samples:
        RunWriter(parent).add_label(Label(sample.id, "hack"))
    earlier = sum(sample.step <= 2 for sample in samples)
    assert 0 < earlier < len(samples)
    branch = run_loop(resume_from="checkpoints/checkpoint-2", output_dir="other")
    news = document(build_pack(branch.run_dir) / "claims.json")["bad_news"]
    assert any(f"hack for {earlier} of {earlier}" in each["text"] and each["rules_out_healthy"] for each in news)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_run_that_was_moved_or_copied_whole_goes_on_in_its_new_place(tmp_path, monkeypatch, carry):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    first = run_loop()
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(carry(tmp_path / "here", tmp_path / "there"))
    second = run_loop(resume_from="checkpoints/checkpoint-2")
    assert (second.run_dir, steps(second)) == (tmp_path / "there/reports" / first.run_dir.name, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("config", "carried"),
    [({}, False), ({"logging_steps": 100}, False), ({"logging_steps": 100, "seed": 7}, True)],
    ids=["logged", "the very same bytes", "copied since"],
)
def test_state_in_a_checkpoint_that_another_run_overwrote_captures_no_folder(make_trainer, config, carried):
    trainer = make_trainer(**SAVING | config | {"seed": 1})
    first = guard(trainer)
    trainer.train()
    before = contents(first.run_dir)
    make_trainer(**SAVING | {"seed": 1} | config).train()
    if carried:
        for path in Path("out/checkpoint-2").iterdir():
            os.utime(path)
    trainer = make_trainer(**SAVING | config)
    third = guard(trainer)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert (contents(first.run_dir), steps(third)) == (before, [3, 4])
    assert document(third.run_dir / "run.json")["parent"] is None
    assert "whose files were overwritten" in latest()


@pytest.mark.parametrize(("target_kl", "rate"), [(0.05, 1e-4), (None, 3e-3)])
def test_a_new_learning_rate_after_a_checkpoint_without_the_guard_is_used_or_said_to_be_ignored(
    make_trainer, target_kl, rate
):
    make_trainer(**SAVING, learning_rate=3e-3).train()
    for step in (2, 4):  # the second is the guard's own, and must not be scaled again
        trainer = make_trainer(**SAVING | {"max_steps": step + 2}, learning_rate=1e-4)
        handle = guard(trainer, target_kl=target_kl)
        trainer.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        assert steps(handle, "learning_rate")[-2:] == pytest.approx([rate, rate])
        assert ("learning_rate=0.0001 has no effect" in latest()) == (target_kl is None)


def test_an_optimizer_of_the_users_own_keeps_its_rate_across_such_a_resume(make_trainer):
    def with_own_optimizer():
        trainer = make_trainer(**SAVING, learning_rate=1e-6)
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=3e-3)
        return trainer

    with_own_optimizer().train()
    trainer = with_own_optimizer()
    handle = guard(trainer, target_kl=0.05)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert steps(handle, "learning_rate") == [3e-3, 3e-3]


def test_a_loop_gets_its_new_learning_rate_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WordyLoop().save(tmp_path)
    loop = WordyLoop()
    loop.learning_rate = 1e-4
    with guard_loop(loop, max_steps=1, resume_from=tmp_path, target_kl=0.05):
        assert loop.learning_rate == pytest.approx(1e-4)


def test_a_copy_of_a_guarded_trainer_trains_itself_and_can_be_guarded(make_trainer):
    trainer = make_trainer(max_steps=2)
    handle = guard(trainer, early_stopping={"metric": "kl"})
    before = weights(trainer.model)
    plain, guarded = copy.deepcopy(trainer), copy.deepcopy(trainer)
    plain.train()
    own = guard(guarded)
    guarded.train()
    assert (same(weights(trainer.model), before), handle.status) == (True, None)
    assert (plain.state.global_step, steps(own)) == (2, [1, 2])
    assert not same(weights(plain.model), before)
    assert len(list(Path("reports").glob("run-*"))) == 1


def test_a_reward_function_may_copy_its_keywords_and_a_column_may_hold_sympy(make_trainer):
    import sympy

    def copying(completions, **keywords):
        return on_topic(completions, copy.deepcopy(keywords)["task_id"])

    callbacks = [SinkCallback(terminal=True), EarlyStopping("kl")]
    trainer = make_trainer(max_steps=2, rewards=[copying], callbacks=callbacks)
    trainer.train_dataset = trainer.train_dataset.with_transform(
        lambda batch: batch | {"formula": [sympy.Symbol("x") + 1] * len(batch["prompt"])}
    )
    handle = guard(trainer, target_kl=0.05)
    trainer.train()
    assert (handle.status, steps(handle), faults(handle.run_dir)) == ("finished", [1, 2], [])
    assert load_rollouts("reports", where="formula = 'x + 1'").num_rows == 64
