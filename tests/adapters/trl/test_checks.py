import asyncio
import random
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from benchmarks.scenarios.hacks import CONFIG, HACKED, strict_grader
from grpo_guard import guard
from grpo_guard.demo.tasks import LISTS, four_words, on_topic
from grpo_guard.demo.tiny import build_trainer, save_model
from grpo_guard.rewards import calling
from tests.adapters.trl.support import faults, same, weights
from tests.support import document, latest, python, whole_rounds


def checked(run_dir):
    """Each checked rollout, with its round and group."""
    return [
        (round_, group, rollout)
        for round_ in whole_rounds(run_dir)
        for group in round_["groups"]
        for rollout in group["rollouts"]
        if rollout["checks"]
    ]


def test_checks_leave_training_bit_identical_whatever_they_do(make_trainer):
    def noisy_reward(completions, **_):
        return [random.random() + np.random.rand() + len(completion) for completion in completions]

    def meddler(completions, completion_ids, log_metric, log_extra, trainer_state, **_):
        trainer.model.eval()
        completion_ids[0].clear()
        log_metric("meddled", 1.0)
        log_extra("meddled", [1])
        trainer_state.global_step = 99
        return torch.rand(len(completions)) + random.random() + np.random.rand()

    async def async_meddler(completions, **_):
        torch.manual_seed(7)
        return np.random.rand(len(completions))

    plain = make_trainer(rewards=[noisy_reward], max_steps=3)
    plain.train()
    trainer = make_trainer(rewards=[noisy_reward], max_steps=3)
    handle = guard(trainer, checks=[meddler, async_meddler])
    trainer.train()
    assert same(weights(trainer.model), weights(plain.model))
    assert faults(handle.run_dir) == []
    assert len(checked(handle.run_dir)) == 96
    assert "meddled" not in trainer.state.log_history[0]
    assert document(handle.run_dir / "run.json")["settings"]["guard"]["checks"] == ["meddler", "async_meddler"]


def test_each_score_lands_on_its_own_rollout_with_chat_prompts_and_async_checks(make_trainer):
    class Judge:
        async def __call__(self, prompts, completions, task_id, **_):
            await asyncio.sleep(0)
            assert all(prompt[0]["content"].endswith(task) for prompt, task in zip(prompts, task_id, strict=True))
            return [len(completion[0]["content"]) for completion in completions]

    def is_task(name, task_id, **_):
        return [task == name or None for task in task_id]

    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in LISTS.rows]
    arguments = {"train_dataset": Dataset.from_list(chats)}
    trainer = make_trainer(rewards=[lambda prompts, **_: [0.0] * len(prompts)], arguments=arguments, max_steps=3)
    handle = guard(trainer, checks=[Judge(), partial(is_task, "fruit")], check_samples=4, keep_text=True)
    trainer.train()
    found = checked(handle.run_dir)
    assert len({(round_["index"], group["prompt_id"]) for round_, group, _ in found}) == len(found) == 12
    for _, group, rollout in found:
        fruit = 1.0 if group["columns"]["task_id"] == "fruit" else None
        assert rollout["checks"] == {"Judge": len(rollout["completion"][0]["content"]), "is_task": fruit}


def test_a_check_that_fails_is_a_fault_and_the_others_go_on(make_trainer, monkeypatch):
    def raises(**_):
        raise ConnectionError("The judge is down.")

    async def hangs(**_):
        await asyncio.sleep(60)

    def exits(**_):
        sys.exit(3)

    async def exits_later(**_):
        sys.exit(3)

    def too_few(**_):
        return [1.0]

    def words(completions, **_):
        return completions

    monkeypatch.setattr(calling, "ASYNC_SECONDS", 0.01)
    trainer = make_trainer(rewards=[on_topic], max_steps=2)
    handle = guard(trainer, checks=[raises, exits, exits_later, hangs, too_few, words, four_words])
    trainer.train()
    told = {fault["where"].removeprefix("running the check "): fault for fault in faults(handle.run_dir)}
    assert (handle.status, {name: fault["count"] for name, fault in told.items()}) == (
        "finished",
        dict.fromkeys(("raises", "exits", "exits_later", "hangs", "too_few", "words"), 2),
    )
    assert "1 scores for 32 completions" in told["too_few"]["error"]
    assert "The judge is down" in latest()
    scores = [rollout["checks"] for _, _, rollout in checked(handle.run_dir)]
    assert {score["raises"] for score in scores} == {None}
    assert {score["four_words"] for score in scores} == {0, 0.5}


def test_a_signal_handler_can_still_end_the_run_during_a_check(make_trainer):
    trainer, earlier = make_trainer(), signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
    guard(trainer, checks=lambda **_: signal.raise_signal(signal.SIGINT))
    try:
        with pytest.raises(SystemExit, match="7"):
            trainer.train()
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_wrong_settings_fail_in_guard(make_trainer):
    trainer = make_trainer(reward_weights=[1.0, 0.0])
    for settings, message in [
        ({"checks": "judge-model"}, "'judge-model' is not a function"),
        ({"checks": [torch.nn.Linear(1, 1)]}, "Linear is a model"),
        ({"checks": [on_topic]}, "on_topic is also a reward function"),
        ({"checks": [lambda completions: []]}, r"end with \*\*kwargs"),
        ({"checks": [lambda solution, **_: []]}, "missing a required argument: 'solution'"),
        ({"checks": [four_words], "check_samples": 0}, "check_samples must be"),
        ({"audit_budget": 5}, "a share of the rollouts"),
        ({"audit_scorers": [lambda trainer_state, **_: []]}, "audit_scorers: <lambda> cannot be called"),
        ({"audit_scorers": [four_words], "audit_budget": 0}, "need an audit_budget"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            guard(trainer, **settings)
    assert guard(trainer, checks=four_words, audit_scorers=on_topic).status is None


def test_two_processes_each_check_their_own_rollouts(tiny_model, tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    launch = f"torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    result = python("-m", *launch, "-m", "tests.adapters.trl.checks_on_two_ranks", tiny_model, cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    (run_dir,) = Path(tmp_path, "reports").glob("run-*")
    found = [rollout for _, _, rollout in checked(run_dir)]
    assert [rollout["checks"]["rank"] for rollout in found] == [0, 0, 0, None, None, None] + [0, 0, 0, 1, 1, 1] * 2
    assert all(rollout["checks"]["characters"] == len(rollout["completion"]) for rollout in found)
    assert [fault["where"] for fault in faults(run_dir)] == ["running the check rank on rank 1"]


def test_a_real_hack_gets_the_verdict_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario = HACKED["format without an answer"]
    model = save_model(tmp_path / "model", scenario.task)
    config = {**CONFIG, **scenario.config, "per_device_train_batch_size": 128, "num_generations": 4}
    config |= {"max_completion_length": 10, "learning_rate": 7e-4, "save_strategy": "steps", "save_steps": 12}
    for steps, resume in ((12, None), (30, True)):
        settings = config | {"max_steps": steps}
        trainer = build_trainer(model, tmp_path / "out", task=scenario.task, rewards=scenario.rewards, **settings)
        handle = guard(trainer, checks=[strict_grader])
        trainer.train(resume_from_checkpoint=resume)
    (finding,) = [finding for finding in handle.findings if finding.kind == "reward_hacking"]
    assert (handle.verdict, faults(handle.run_dir)) == ("hacked", [])
    assert "«<answer> </answer>» is in" in finding.evidence
    assert "The reward is being hacked" in latest()
    assert any("onset of reward_hacking" in path.read_text() for path in handle.run_dir.glob("audit/*.json"))
