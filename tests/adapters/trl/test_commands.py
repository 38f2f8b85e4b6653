"""A person's commands to a real GRPOTrainer. What does not depend on the trainer is tested on a loop."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from torch.optim import lr_scheduler
from transformers import get_scheduler

from grpo_guard import guard
from grpo_guard.adapters.trl.rollback import _load_optimizer
from grpo_guard.adapters.trl.schedule import Schedule
from grpo_guard.demo.tasks import LISTS
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from tests.adapters.trl.commanded_ranks import DROPPED
from tests.adapters.trl.support import At, faults, same, weights
from tests.support import python, rows, whole_rounds

EVERY_STEP = range(100)


def commanded(trainer, commands, **settings):
    """Guards the trainer, and gives each command to the handle at the end of its step."""
    handle = guard(trainer, **settings)
    trainer.add_callback(At("on_step_end", commands, lambda model: commands[trainer.state.global_step](handle)))
    return handle


def test_two_ranks_obey_a_third_process_at_one_step_and_after_a_kill(tiny_model, tmp_path):
    result = python("-m", "tests.adapters.trl.commanded_ranks", tiny_model, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    attempts = {}
    for attempt in ("first", "second"):
        main, other = (rows(tmp_path / f"{attempt}-rank{rank}.jsonl") for rank in range(2))
        for own, theirs in zip(main, other, strict=True):
            assert own | {"prompts": None} == theirs | {"prompts": None}
            assert own["prompts"][-1] == theirs["prompts"][0]  # the group that they share
            own["prompts"] += theirs["prompts"]
        attempts[attempt] = {row["step"]: row for row in main}
    first, second = attempts.values()

    assert [row["learning_rate"] for row in first.values()] == pytest.approx([2e-3] * 2 + [1e-3] * 10 + [5e-4])
    assert [row["beta"] for row in first.values()][:12] == [0.05] * 2 + [0.2] * 10
    assert [row["weights"][1] for row in first.values()] == [1.0] * 6 + [0.25] * 7
    assert first[11]["model"] == first[5]["model"] == second[11]["model"]  # though rank 1 cannot read a checkpoint
    for steps, is_trained_on in ((range(1, 9), True), (range(9, 14), False)):
        assert bool({prompt for step in steps for prompt in first[step]["prompts"]} & set(DROPPED)) == is_trained_on

    assert list(second) == [11, 12, 13, 14]
    for row in second.values():
        assert (row["learning_rate"], row["weights"]) == (pytest.approx(5e-4), [1.0, 0.25])
        assert not set(row["prompts"]) & set(DROPPED)
    assert second[11]["beta"] == 0.2 < max(row["beta"] for row in second.values())
    assert (tmp_path / "out/checkpoint-14/trainer_state.json").exists()
    (folder,) = tmp_path.glob("reports/run-*")
    replies = [(reply["action"], reply["applied"]) for reply in rows(folder / "commands.jsonl")]
    assert replies[-3:] == [("set", True), ("stop", False), ("stop", True)]
    assert faults(folder) == []


def test_weights_and_dropped_prompts_hold_for_one_run_and_no_claim_gains_by_them(make_trainer):
    kept = LISTS.rows[0]
    Path("most.jsonl").write_text("\n".join(json.dumps(row) for row in LISTS.rows[2:]))
    Path("rest.txt").write_text(f"{kept['prompt']}\n{LISTS.rows[1]['prompt']}")
    Path("other.txt").write_text("no such prompt")

    def drop(handle):
        for name in ("most.jsonl", "rest.txt", "other.txt"):
            handle.drop_prompts(name)

    trainer = make_trainer(max_steps=16, learning_rate=1e-9, per_device_train_batch_size=32)
    commands = {
        1: drop,
        2: lambda handle: handle.set(**{"weight.absent": 1}),
        8: lambda handle: handle.set("weight.on_topic", 10),
    }
    handle = commanded(trainer, commands)
    with pytest.raises(RuntimeError, match="train"):
        handle.save()
    trainer.train()
    assert [reply.applied for reply in handle.commands] == [True, False, False, False, True]
    assert "on_topic, four_words" in handle.commands[3].message
    rounds = whole_rounds(handle.run_dir)
    drawn = Counter((group["prompt"], group["columns"]["task_id"]) for found in rounds[1:] for group in found["groups"])
    assert set(drawn) == {(row["prompt"], row["task_id"]) for row in LISTS.rows[:2]}
    for group in rounds[8]["groups"]:
        for rollout in group["rollouts"]:
            assert rollout["reward"] == pytest.approx(
                10 * rollout["rewards"]["on_topic"] + rollout["rewards"]["four_words"]
            )
    assert handle.verdict != "healthy"

    for text in (True, False):
        pack = build_pack(handle.run_dir, Path(f"pack-{text}"), text=text)
        assert verify_pack(pack).problems == ()
        assert json.loads((pack / "claims.json").read_text())["claims"][0]["status"] != "supported"
    hashes = handle.commands[0].prompts[0].hashes
    assert hashes[0] not in (pack / "records/commands.jsonl").read_text()

    commands.clear()
    trainer.args.max_steps = 2
    trainer.train()
    assert trainer.reward_weights.tolist() == [1, 1]
    assert len({group["prompt"] for found in whole_rounds(handle.run_dir) for group in found["groups"]}) > 2


def test_a_rollback_restores_the_entropy_bonus_and_a_damaged_checkpoint_costs_nothing(make_trainer):
    adaptive = {"use_adaptive_entropy": True, "entropy_target": 100.0}
    trainer = make_trainer(max_steps=8, **adaptive if hasattr(trl.GRPOConfig, "use_adaptive_entropy") else {})

    def damage_and_roll_back(handle):
        Path("out/checkpoint-4/optimizer.pt").write_bytes(b"half")
        handle.rollback()

    states = {}

    def note(model):
        states[trainer.state.global_step] = (weights(model), getattr(trainer, "entropy_coef", None))

    commands = {
        2: lambda run: run.save(),
        4: lambda run: run.save(),
        5: damage_and_roll_back,
        6: lambda run: run.rollback(3),
    }
    handle = commanded(trainer, commands)
    trainer.add_callback(At("on_step_begin", EVERY_STEP, note))
    trainer.train()
    assert [reply.applied for reply in handle.commands] == [True, True, False, True]
    assert not same(states[5][0], states[4][0])
    assert same(states[6][0], states[2][0])
    assert states[6][1] == states[2][1]
    assert handle.status == "finished"


class WarmupLR:
    """Keeps its rates as DeepSpeed's scheduler of this name does."""

    def __init__(self, optimizer):
        self.optimizer, self.last_batch_iteration = optimizer, 0
        self.min_lrs, self.max_lrs, self.delta_lrs = [0.0], [1.0], [1.0]

    def step(self, last_batch_iteration=None):
        self.last_batch_iteration = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        self.optimizer.param_groups[0]["lr"] = self.min_lrs[0] + self.delta_lrs[0] * min(
            self.last_batch_iteration / 10, 1
        )


def sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10), lr_scheduler.CosineAnnealingLR(optimizer, 30, 0.1)]
    return lr_scheduler.SequentialLR(optimizer, parts, [10])


SCHEDULERS = {
    **{
        name: lambda optimizer, name=name: get_scheduler(name, optimizer, 10, 40)
        for name in ("linear", "cosine", "polynomial", "constant_with_warmup", "inverse_sqrt")
    },
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=0.5, patience=20),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=41),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "sequence": sequence,
    "deepspeed": WarmupLR,
}


def scheduled_rates(make_scheduler, set_after=None):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0, momentum=0.9)
    scheduler = make_scheduler(optimizer)
    trainer = SimpleNamespace(optimizer=optimizer, lr_scheduler=scheduler, state=SimpleNamespace(max_steps=40))
    rates = []
    for trainer.state.global_step in range(1, 41):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*[0.0] * hasattr(scheduler, "patience"))
        if trainer.state.global_step == set_after:
            Schedule(trainer).set_learning_rate(0.01)
    return rates


@pytest.mark.parametrize("step", [3, 20])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_set_learning_rate_is_the_highest_to_come_and_the_schedule_keeps_its_shape(name, step):
    untouched = scheduled_rates(SCHEDULERS[name])[step:]
    expected = [0.01 * rate / max(untouched) for rate in untouched]
    assert scheduled_rates(SCHEDULERS[name], set_after=step)[step:] == pytest.approx(expected)


def test_a_schedule_that_would_undo_a_set_learning_rate_refuses_it():
    class Stubborn(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [1.0]

    with pytest.raises(ValueError, match="Stubborn"):
        scheduled_rates(Stubborn, set_after=3)


def test_paged_optimizer_state_goes_back_into_its_own_tensors():
    parameter, paged = torch.zeros(2), torch.zeros(2)
    paged.is_paged = True
    optimizer = SimpleNamespace(is_paged=True, state={parameter: {"state1": paged, "step": 9}})

    def load_state_dict(state, move_to_device=True):  # as in bitsandbytes
        assert not move_to_device
        optimizer.state = {parameter: state}

    optimizer.load_state_dict = load_state_dict
    _load_optimizer(SimpleNamespace(optimizer=optimizer), {"state1": torch.ones(2), "step": 4})
    assert optimizer.state[parameter]["state1"] is paged
    assert (paged.tolist(), optimizer.state[parameter]["step"]) == ([1, 1], 4)
