"""ms-swift's real GRPOTrainer. scripts/test_trl_versions.py --stack ms-swift runs these, and the contract suite."""

from types import SimpleNamespace

import pytest
import torch

from grpo_guard import guard
from grpo_guard.adapters.trl import swift
from grpo_guard.demo.tasks import on_topic
from grpo_guard.detect.advice import either
from grpo_guard.ingest.log import read_log
from tests.adapters.trl.stacks import STACK, build_swift
from tests.adapters.trl.support import faults, training_logs
from tests.support import latest, rows, whole_rounds

real = pytest.mark.skipif(STACK != "ms-swift", reason="scripts/test_trl_versions.py --stack ms-swift runs this.")


@pytest.fixture
def train(tiny_model, tmp_path):
    def train(guarding=None, before=None, **settings):
        trainer = build_swift(tiny_model, tmp_path / "out", **{"max_steps": 3, "logging_steps": 1, **settings})
        handle = guard(trainer, reports_dir=tmp_path / "reports", **guarding or {})
        if before:
            before(trainer)
        trainer.train()
        assert faults(handle.run_dir) == []
        return SimpleNamespace(
            trainer=trainer,
            run_dir=handle.run_dir,
            logs=training_logs(trainer),
            steps=rows(handle.run_dir / "steps.jsonl"),
            rounds=whole_rounds(handle.run_dir),
        )

    return train


def rollouts(round_):
    return [rollout for group in round_["groups"] for rollout in group["rollouts"]]


def test_of_several_turns_all_that_follow_the_prompt_are_the_completion():
    roles = ("user", "assistant", "user", "assistant", "tool", "assistant")
    messages = [{"role": role, "content": str(place)} for place, role in enumerate(roles)]
    sample = SimpleNamespace(
        messages=messages,
        response_token_ids=[[5, 6, 7], [8]],
        response_loss_mask=[[1, 1, 0], [1]],
        is_truncated=False,
        to_reward_row=lambda: {"messages": messages, "request_id": "1", "solution": "4"},
    )
    batch = swift.reward_batch(SimpleNamespace(), [sample], torch.zeros(1, 1))
    assert (batch.prompts, batch.completions) == ([messages[:3]], [messages[3:]])
    assert (batch.policy_masks, batch.rows) == ([[1, 1, 0, 1]], [{"solution": "4"}])


@real
@pytest.mark.parametrize("settings", [{}, {"tuner_type": "lora"}, {"max_completion_length": 5}], ids=str)
def test_the_rollouts_give_the_numbers_that_it_logs(train, settings):
    run = train(**settings)
    names = {"reward": "reward", "kl": "kl", "entropy": "entropy/mean", "length": "completions/mean_length"}
    names |= {"truncated_share": "completions/clipped_ratio", "tied_share": "frac_reward_zero_std"}
    for ours, theirs in names.items():
        assert [row[ours] for row in run.steps] == pytest.approx([log[theirs] for log in run.logs], abs=1e-6), ours
    advantages = [rollout["advantage"] for rollout in rollouts(run.rounds[-1])]
    assert advantages == pytest.approx(list(run.trainer._logs["advantages"]), abs=1e-6)


@real
def test_a_check_is_called_as_its_reward_functions_are(train):
    def asks_for_topic(completions, messages, task_id, is_truncated, **_):
        assert [chat[-1]["content"] for chat in messages] == completions
        return [chat[0]["content"].endswith(topic) for chat, topic in zip(messages, task_id, strict=True)]

    run = train({"checks": [asks_for_topic]}, max_steps=1)
    assert run.steps[0]["checks"] == {"asks_for_topic": 1.0}
    assert set(run.rounds[0]["groups"][0]["columns"]) == {"task_id", "dataset"}


@real
def test_kl_in_the_reward_is_steered_and_recorded_for_each_token(train):
    run = train({"target_kl": 1e-3}, advantage_estimator="rloo", kl_in_reward=True, max_steps=8)
    by_token = [log["kl"] / log["completions/mean_length"] for log in run.logs]
    assert [row["kl"] for row in run.steps] == pytest.approx(by_token)
    penalised = [row["reward"] - row["beta"] * log["kl"] for row, log in zip(run.steps, run.logs, strict=True)]
    assert penalised == pytest.approx([log["reward"] for log in run.logs], abs=1e-5)
    assert run.steps[-1]["beta"] > 0.05


@real
def test_dynamic_sampling_has_every_attempt_recorded(train):
    def seldom(completions, task_id, **_):
        return [float(score >= 0.75) for score in on_topic(completions, task_id)]

    run = train(rewards=[seldom], dynamic_sample=True, max_steps=2)
    assert len(run.rounds) > 2
    assert {len(rollouts(round_)) for round_ in run.rounds} == {32}


@real
def test_filtered_completions_do_not_dilute_kl(train):
    settings = {"overlong_filter": True, "max_completion_length": 4, "per_device_train_batch_size": 2}
    seen = []

    def watch(trainer):
        update = trainer._update_metrics
        trainer._update_metrics = lambda data: (seen.append((data["kl"], data["completion_mask"].any())), update(data))

    run = train(before=watch, gradient_accumulation_steps=16, **settings)
    kls = [kl for kl, has_tokens in seen[-16:] if has_tokens]
    assert 0 < len(kls) < 12
    assert run.steps[-1]["kl"] == pytest.approx(sum(kls) / len(kls))


@real
def test_its_own_handling_of_the_gradient_norm_still_runs(train):
    from accelerate import Accelerator

    def spoil(trainer):
        next(trainer.model.parameters()).register_hook(lambda gradient: gradient * float("nan"))

    original = Accelerator.clip_grad_norm_
    run = train({"dry_run": True}, before=spoil, max_steps=1)
    assert all(parameter.isfinite().all() for parameter in run.trainer.model.parameters())
    assert (run.steps[0]["non_finite"], Accelerator.clip_grad_norm_) == (["grad_norm"], original)


@real
def test_advice_names_its_own_settings(train):
    setup = read_log(train(max_steps=1).run_dir).setup
    assert either(setup, "turn on {mask_truncated_completions}") == "Turn on overlong_filter."


@real
def test_its_own_log_is_read_with_the_numbers_of_the_live_run(train, tmp_path):
    run = train()
    log = read_log(tmp_path / "out" / "logging.jsonl")
    assert log.setup.framework == "ms-swift"
    for name in ("reward", "kl", "entropy", "length", "tied_share"):
        assert [getattr(row, name) for row in log.steps()] == pytest.approx([row[name] for row in run.steps], abs=1e-6)


@real
def test_a_run_that_only_distils_claims_no_reward(train, tiny_model, tmp_path):
    run = train(rewards=[], teacher_model=str(tiny_model), teacher_model_type="llama", max_steps=1)
    assert ([row["reward"] for row in run.steps], run.rounds) == ([None], [])
    assert "this trainer has no reward function" in latest(tmp_path / "reports")
