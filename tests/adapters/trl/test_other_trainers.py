"""Subclasses, copies, and a TRL whose private names have changed."""

from types import SimpleNamespace

import pytest
import torch
import trl
from transformers import Trainer
from trl import GRPOTrainer

from grpo_guard import guard, load_rollouts
from grpo_guard.adapters.trl.capabilities import missing_steering, unseen_trainer_note
from grpo_guard.demo.faults import LearningRateBurst
from grpo_guard.demo.tasks import on_topic
from tests.adapters.trl.stacks import build_sdpo
from tests.adapters.trl.support import At, actions, faults, generated_copy, poison_gradient, training_logs
from tests.support import latest, rows


def agree(trainer, handle, *fields):
    steps = {row["step"]: row for row in rows(handle.run_dir / "steps.jsonl")}
    assert list(steps) == list(range(1, trainer.state.global_step + 1))
    ours = [steps[log["step"]][field] for log in training_logs(trainer) for field in fields]
    return ours == pytest.approx([log[field] for log in training_logs(trainer) for field in fields], abs=1e-6)


def test_a_generated_copy_of_the_trainer_is_guarded_like_the_original(make_trainer):
    trainer = make_trainer(
        trainer_class=generated_copy(), callbacks=[At("on_pre_optimizer_step", {2}, poison_gradient)]
    )
    assert not isinstance(trainer, GRPOTrainer)
    handle = guard(trainer, target_kl=0.001, rollback="memory", checks=[lambda **kwargs: on_topic(**kwargs)])
    trainer.train()
    assert (agree(trainer, handle, "reward", "kl"), faults(handle.run_dir)) == (True, [])
    assert (len(rows(handle.run_dir / "rounds.jsonl")), len(actions(handle.run_dir, "veto"))) == (6, 1)
    assert trainer.beta > 0.05


def unbuilt(trainer_class, **attributes):
    """A trainer of a real class that could be built only with a vLLM server or a reward model."""
    trainer = object.__new__(trainer_class)
    vars(trainer).update(args=SimpleNamespace(output_dir="my run"), **attributes)
    return trainer


@pytest.mark.parametrize(
    ("name", "reason"),
    [("AsyncGRPOTrainer", "in another process"), ("OnlineDPOTrainer", "pairs"), ("PPOTrainer", "loop of its own")],
)
def test_a_trainer_that_cannot_be_seen_into_says_why_and_points_to_watch(name, reason):
    real = getattr(trl, name, None) or type(name, (Trainer,), {})  # no TRL has all three
    for trainer_class in (real, type("Mine", (real,), {})):
        with pytest.raises(TypeError, match=f"(?s)cannot see into .*{reason}.*grpo-guard watch 'my run'"):
            guard(unbuilt(trainer_class))


def test_only_a_trainer_with_rewards_is_one_that_cannot_be_seen_into():
    assert unseen_trainer_note(unbuilt(trl.SFTTrainer)) is None
    assert "grpo-guard watch" in unseen_trainer_note(unbuilt(Trainer, reward_funcs=[on_topic]))


@pytest.mark.parametrize("switch", ["use_liger_loss", "use_liger_kernel"])
def test_the_refusal_of_a_liger_loss_names_the_switch_of_this_trl(switch):
    args = SimpleNamespace(**{switch: True})
    trainer = SimpleNamespace(beta=0.1, reward_funcs=[], liger_grpo_loss=object(), args=args)
    assert f"Set {switch}=False" in missing_steering(trainer).cure


def test_sdpos_rewards_and_rollouts_are_recorded(tiny_model, tmp_path):
    pytest.importorskip("trl.experimental.sdpo")
    trainer = build_sdpo(tiny_model, tmp_path / "out", max_steps=2, logging_steps=1)
    handle = guard(trainer, reports_dir=tmp_path / "reports")
    trainer.train()
    logged = [log["self_distillation/reward_mean"] for log in training_logs(trainer)]
    assert [row["reward"] for row in rows(handle.run_dir / "steps.jsonl")] == pytest.approx(logged)
    assert (load_rollouts(handle.run_dir).num_rows, faults(handle.run_dir)) == (64, [])


@pytest.mark.parametrize("name", ["_calculate_rewards", "_generate_and_score_completions"])
def test_without_a_way_to_the_rollouts_it_goes_by_the_trainers_means_and_says_so(make_trainer, name):
    trainer = make_trainer(trainer_class=generated_copy(name))
    for setting in ({"checks": [lambda **_: []]}, {"keep_text": True}, {"group_by": "task_id"}):
        with pytest.raises(ValueError, match=f"{next(iter(setting))} needs single rollouts, but .* has no {name}"):
            guard(trainer, **setting)
    handle = guard(trainer, target_kl=0.001)
    trainer.train()
    assert (agree(trainer, handle, "reward", "kl"), faults(handle.run_dir), trainer.beta > 0.05) == (True, [], True)
    assert "Single rollouts are not seen: CopiedTrainer has no" in latest()


def test_with_all_its_names_changed_a_blow_up_is_still_stopped_from_the_log(make_trainer):
    changed = generated_copy("_metrics", "_calculate_rewards", "_buffered_inputs", "reward_func_names")
    with pytest.raises(ValueError, match="Set logging_steps=1"):
        guard(make_trainer(trainer_class=changed, logging_steps=10), target_kl=0.2)
    trainer = make_trainer(trainer_class=changed, max_steps=40, callbacks=[LearningRateBurst(range(12, 14), 100)])
    with pytest.raises(ValueError, match=r"has no _buffered_inputs\.\nDrop rollback"):
        guard(trainer, rollback="memory")
    handle = guard(trainer, target_kl=0.1)
    trainer.train()
    assert (agree(trainer, handle, "reward", "kl", "entropy"), faults(handle.run_dir)) == (True, [])
    assert ("KL has stayed above" in handle.stop_reason, trainer.state.global_step < 25) == (True, True)
    assert "known only as means at the steps that the trainer logs" in latest()


def test_between_logs_what_only_the_log_gives_is_unknown(make_trainer):
    trainer = make_trainer(trainer_class=generated_copy("_metrics"), logging_steps=3)
    trainer._metrics = {"train": {}}  # the old name, left behind unused
    handle = guard(trainer)
    trainer.train()
    steps = rows(handle.run_dir / "steps.jsonl")
    assert [(row["kl"] is None, row["reward"] is None) for row in steps] == [
        (True, False),
        (True, False),
        (False, False),
    ] * 2
    assert (agree(trainer, handle, "kl"), "known only at the steps that it logs" in latest()) == (True, True)


def test_a_reward_step_that_replaces_trls_is_captured(make_trainer):
    class ByLength(GRPOTrainer):
        def _calculate_rewards(self, rows, asked, answers, tokens):
            return self.accelerator.gather(torch.tensor([[len(ids), torch.nan] for ids in tokens]))

    trainer = make_trainer(trainer_class=ByLength, max_steps=2)
    handle = guard(trainer)
    trainer.train()
    rollouts = [
        rollout for group in rows(handle.run_dir / "rounds.jsonl")[1]["groups"] for rollout in group["rollouts"]
    ]
    assert all(rollout["rewards"] == {"on_topic": rollout["length"], "four_words": None} for rollout in rollouts)
    assert (agree(trainer, handle, "reward"), faults(handle.run_dir), len(rollouts)) == (True, [], 32)


def test_a_subclass_that_resamples_has_every_attempt_recorded_and_no_advantage_guessed(make_trainer):
    class Resampling(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            attempts = [GRPOTrainer._generate_and_score_completions(self, inputs) for _ in range(2)]
            return attempts[0]

    trainer = make_trainer(trainer_class=Resampling, max_steps=2)
    handle = guard(trainer)
    trainer.train()
    rounds = rows(handle.run_dir / "rounds.jsonl")
    assert [round_["step"] for round_ in rounds] == [1, 1, 2, 2]
    assert {r["advantage"] for round_ in rounds for group in round_["groups"] for r in group["rollouts"]} == {None}
    assert (agree(trainer, handle, "reward"), faults(handle.run_dir)) == (True, [])


def test_a_trainer_that_goes_round_the_guards_hooks_is_told_of(make_trainer):
    trainer = make_trainer(max_steps=2)
    unhooked = trainer._generate_and_score_completions
    handle = guard(trainer)
    trainer._generate_and_score_completions = unhooked
    trainer.train()
    assert (agree(trainer, handle, "reward"), "only the trainer's means" in latest()) == (True, True)


def test_an_optimizer_that_steps_inside_backward_turns_the_veto_off(make_trainer):
    trainer = make_trainer(max_steps=1)
    trainer.create_optimizer()
    trainer.args.optim = "galore_adamw_layerwise"
    with pytest.raises(ValueError, match="galore_adamw_layerwise keeps its state"):
        guard(trainer, rollback="memory")
    guard(trainer)
    trainer.train()
    assert "Non-finite updates are not refused" in latest()
