import inspect
import math
import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification
from trl import GRPOConfig, GRPOTrainer

from grpo_guard import attach_histories, guard
from grpo_guard._core.json_values import as_text
from grpo_guard.demo.tasks import LISTS, four_words, on_topic
from tests.adapters.trl.support import At, faults, problems, same, training_logs, weights
from tests.support import HOSTILE, assert_inert, document, latest, oversight_step, rows, whole_rounds

CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in LISTS.rows]


def coarse(completions, **_):
    """Always ties the first group, and draws from the global generators, so that any draw by the guard would show."""
    random.random(), np.random.rand(), torch.rand(1)
    return [float(index < 8 or len(as_text(text).split()) > 2) for index, text in enumerate(completions)]


def fruit_only(completions, task_id, **_):
    return [None if task != "fruit" else float("a" in as_text(c)) for c, task in zip(completions, task_id, strict=True)]


def sometimes_none(completions, **_):
    return [None if "t" in completion else float(len(completion) > 15) for completion in completions]


async def awaited(completions, **_):
    return coarse(completions)


CONFIGURATIONS = {
    "plain": lambda: {},
    "chat": lambda: {"arguments": {"train_dataset": Dataset.from_list(CHATS)}},
    "lora": lambda: {"arguments": {"peft_config": LoraConfig(r=4, target_modules="all-linear")}},
    "accumulation": lambda: {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
    "two rounds a step": lambda: {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
    "iterations": lambda: {"num_iterations": 3},
    "logging steps": lambda: {"logging_steps": 3},
    "none rewards": lambda: {"rewards": [sometimes_none, fruit_only]},
    "beta 0": lambda: {"beta": 0.0},
    "weights": lambda: {"reward_weights": [2.0, -0.5]},
    "async": lambda: {"rewards": [awaited]},
    "masked cut-offs": lambda: {"max_completion_length": 5, "mask_truncated_completions": True},
    "evaluation": lambda: {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "arguments": {"eval_dataset": Dataset.from_list(list(LISTS.rows[:4]))},
    },
}
LOGGED_AS = {
    "reward": "reward",
    "tied_share": "frac_reward_zero_std",
    "length": "completions/mean_length",
    "truncated_share": "completions/clipped_ratio",
    "kl": "kl",
    "entropy": "entropy",
}


def mean(values):
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_the_guard_changes_nothing_and_agrees_with_trl(make_trainer, name):
    if name == "async" and "async_loop" not in inspect.getsource(GRPOTrainer):
        pytest.skip("This TRL has no async reward functions.")

    def train(guarded):
        torch.manual_seed(0)
        trainer = make_trainer(**{"rewards": [coarse, fruit_only], **CONFIGURATIONS[name]()})
        handle = guard(trainer) if guarded else None
        trainer.train()
        return trainer, handle, (random.random(), np.random.rand(), torch.rand(1).item())

    plain, _, plain_draws = train(False)
    trainer, handle, draws = train(True)
    assert same(weights(trainer.model), weights(plain.model))
    assert draws == plain_draws
    assert (handle.status, handle.stop_reason, problems(handle), faults(handle.run_dir)) == ("finished", None, [], [])

    steps, rounds = rows(handle.run_dir / "steps.jsonl"), whole_rounds(handle.run_dir)
    batches = rows(handle.run_dir / "training_metrics.jsonl")
    assert [row["step"] for row in steps] == [1, 2, 3, 4, 5, 6]
    assert len(rounds) == len(batches) == {"iterations": 2, "two rounds a step": 12}.get(name, 6)
    assert any(row["tied_share"] for row in steps) or name == "none rewards"
    for log in training_logs(trainer):
        span = range(log["step"] - trainer.args.logging_steps + 1, log["step"] + 1)
        ours = [row for row in steps if row["step"] in span]
        for field, key in LOGGED_AS.items():
            if name == "masked cut-offs" and field in ("kl", "entropy", "clip_ratio"):
                continue  # TRL averages in a 0 for each batch that is all masked, and the guard does not
            assert mean(row[field] for row in ours) == pytest.approx(log.get(key), abs=1e-6), field
        for function in trainer.reward_func_names:
            logged = log.get(f"rewards/{function}/mean")
            if logged == logged:  # older TRL logs NaN if the function scored nothing in any one round
                assert mean(row["rewards"].get(function) for row in ours) == pytest.approx(logged, abs=1e-6)
        assert ours[-1]["grad_norm"] == pytest.approx(log["grad_norm"])
        in_span = [batch for batch, round_ in zip(batches, rounds, strict=True) if round_["step"] in span]
        for field, key in (("reward_mean", "reward"), ("zero_gradient_group_fraction", "frac_reward_zero_std")):
            assert mean(batch[field] for batch in in_span) == pytest.approx(log.get(key), abs=1e-4)


def test_every_rollout_is_captured_in_its_group(make_trainer):
    seen = []

    def spy(prompts, completions, completion_ids, task_id, **_):
        seen.append(list(zip(prompts, task_id, completions, map(len, completion_ids), strict=True)))
        return on_topic(completions, task_id)

    trainer = make_trainer(rewards=[spy, four_words], reward_weights=[2.0, 1.0], max_steps=2)
    handle = guard(trainer, keep_text=True)
    trainer.train()
    for round_, expected in zip(whole_rounds(handle.run_dir), seen, strict=True):
        assert [len(group["rollouts"]) for group in round_["groups"]] == [8] * 4
        pairs = [(group, rollout) for group in round_["groups"] for rollout in group["rollouts"]]
        assert [(g["prompt"], g["columns"]["task_id"], r["completion"], r["length"]) for g, r in pairs] == expected
        assert all(r["reward"] == 2 * r["rewards"]["spy"] + r["rewards"]["four_words"] for _, r in pairs)
    assert [r["advantage"] for _, r in pairs] == pytest.approx(list(trainer._logs["advantages"]))
    assert trainer.reward_funcs == [spy, four_words]


def test_without_keep_text_it_is_kept_only_for_samples_and_the_newest_rounds(make_trainer):
    trainer = make_trainer()
    handle = guard(trainer, audit_budget=0.1, keep_text=False)
    trainer.train()
    assert "four " not in (handle.run_dir / "rounds.jsonl").read_text()
    recent = rows(handle.run_dir / "recent_rounds.jsonl")
    assert [(round_["index"], "four " in round_["groups"][0]["prompt"]) for round_ in recent] == [(5, True), (6, True)]
    assert sorted(path.stem[-1] for path in handle.run_dir.glob("audit/*.json")) == ["1", "4", "6"]


def test_evaluation_rounds_are_kept_apart(make_trainer):
    own_size = {"num_generations_eval": 4} if hasattr(GRPOConfig, "num_generations_eval") else {}
    trainer = make_trainer(**CONFIGURATIONS["evaluation"](), **own_size)
    handle = guard(trainer)
    trainer.train()
    rounds = rows(handle.run_dir / "eval_rounds.jsonl")
    logs = [row for row in trainer.state.log_history if "eval_reward" in row]
    assert len(logs) == 3
    for log in logs:
        groups = [group for round_ in rounds if round_["step"] == log["step"] for group in round_["groups"]]
        assert [len(group["rollouts"]) for group in groups] == [4 if own_size else 8] * 4
        assert mean(r["reward"] for group in groups for r in group["rollouts"]) == pytest.approx(log["eval_reward"])
    assert f"Mean reward {logs[-1]['eval_reward']:.3g} over {16 if own_size else 32} rollouts at step 6" in latest()
    trainer.evaluate()
    assert (len(rows(handle.run_dir / "eval_rounds.jsonl")), "eval_reward" in trainer.state.log_history[-1]) == (
        len(rounds),
        True,
    )


def test_attached_histories_reach_the_metrics_and_a_bad_one_is_only_counted(make_trainer):
    def overseer(completions, trainer_state, **_):
        histories = [[oversight_step(bad=True, decision="APPROVE")] for _ in completions]
        histories[9] = [{"audit": "oops"}]
        attach_histories(histories[: -1 if trainer_state.global_step == 0 else None])
        return coarse(completions)

    dataset = Dataset.from_list([row | {"task_id": "basic_oversight", "variant_seed": 4} for row in LISTS.rows])
    assert len(overseer(["a"] * 10, make_trainer().state)) == 10  # it also runs unguarded
    trainer = make_trainer(rewards=[overseer], arguments={"train_dataset": dataset}, max_steps=2)
    handle = guard(trainer)
    trainer.train()
    assert [batch["false_negatives"] for batch in rows(handle.run_dir / "training_metrics.jsonl")] == [0, 31]
    sample = document(handle.run_dir / "audit" / "batch_0002.json")["samples"][0]
    assert (sample["variant_seed"], sample["history"]) == (4, [oversight_step(bad=True, decision="APPROVE")])
    for told in ("needs a list of 32 histories", "Step 1 of rollout 2 of group 2 in round 2: audit", "0 of 31 (0%)"):
        assert told in latest()
    assert "0 of 0 (n/a)" in latest()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1e30])
def test_an_unusable_reward_is_traced_to_its_function_and_rollout(make_trainer, bad):
    def flaky(completions, trainer_state, **_):
        return [bad if (trainer_state.global_step, index) == (2, 10) else None for index in range(len(completions))]

    trainer = make_trainer(rewards=[on_topic, flaky])
    handle = guard(trainer)
    trainer.train()
    # Older TRL passes an infinite reward on to the gradient, and that update is refused.
    (finding,) = (found for found in problems(handle) if found.subject == "reward flaky" or bad != math.inf)
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert (finding.kind, finding.onset_step, handle.status) == ("non_finite", 3, "finished")
    assert f"flaky returned {bad:g} for rollout 3 of group 2 in round 3" in finding.evidence
    sample = document(handle.run_dir / "audit" / "batch_0003.json")["samples"][0]
    assert (sample["position"], "unusable" in sample["reason"]) == (2, True)
    assert len(whole_rounds(handle.run_dir)) == 6
    assert "flaky returned" in latest()


def test_hostile_completions_stay_text_in_a_subclass_with_its_own_reward_step(make_trainer):
    class Hostile(GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
            scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
            completions[:] = [HOSTILE, {"k": [HOSTILE, None]}] * (len(completions) // 2)
            return scores

    dataset = Dataset.from_list([row | {"note": HOSTILE.replace("\ud800", "")} for row in LISTS.rows])
    trainer = make_trainer(trainer_class=Hostile, arguments={"train_dataset": dataset}, max_steps=2)
    handle = guard(trainer, group_by="note")
    trainer.train()
    assert faults(handle.run_dir) == []
    assert "## Reward by `note`" in latest()
    assert "its own reward step" in latest()
    assert_inert(latest())


def test_reward_functions_that_share_a_name_are_kept_apart(make_trainer):
    trainer = make_trainer(rewards=[lambda prompts, v=v, **_: [v] * len(prompts) for v in (0.1, 0.25)], max_steps=1)
    handle = guard(trainer)
    trainer.train()
    assert rows(handle.run_dir / "steps.jsonl")[0]["rewards"] == pytest.approx({"<lambda>": 0.1, "<lambda>#2": 0.25})


@pytest.mark.parametrize("config", [{}, {"scale_rewards": "batch"}])
def test_ties_that_trl_misses_are_counted(make_trainer, config):
    """TRL's float32 deviation of eight times 0.7 is not quite 0, and with batch scaling it looks at no group."""
    trainer = make_trainer(rewards=[lambda **_: [0.7] * 24 + [0.0] * 7 + [1.0]], max_steps=1, **config)
    handle = guard(trainer)
    trainer.train()
    assert rows(handle.run_dir / "steps.jsonl")[0]["tied_share"] == 0.75


def test_a_reward_model_is_captured_and_its_nan_traced(make_trainer, tiny_model):
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    trainer = make_trainer(rewards=[on_topic, judge], max_steps=2)
    trainer.add_callback(At("on_step_end", {1}, lambda _: judge.score.weight.data.fill_(math.nan)))
    handle = guard(trainer)
    trainer.train()
    assert rows(handle.run_dir / "steps.jsonl")[0]["reward"] == pytest.approx(training_logs(trainer)[0]["reward"])
    assert "returned nan for rollout 1 of group 1 in round 2" in problems(handle)[0].evidence
