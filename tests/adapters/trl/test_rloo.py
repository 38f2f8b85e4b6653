"""RLOO takes beta times a signed estimate of KL off each reward. The contract suite has what holds for any trainer."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from grpo_guard import diagnose, guard, load_rollouts
from grpo_guard.demo.tasks import four_words, on_topic
from grpo_guard.ingest.log import read_log
from tests.adapters.trl.stacks import build_rloo
from tests.adapters.trl.support import faults, training_logs
from tests.support import rows, whole_rounds

STEPS, LAST_PAID = 14, 6
WEIGHTS = [1.0, 0.5]


def stops_paying(function):
    def reward(trainer_state, **arguments):
        return [score * (trainer_state.global_step < LAST_PAID) for score in function(**arguments)]

    reward.__name__ = function.__name__
    return reward


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """A strong KL term, which after step 6 is all that tells rollouts apart."""
    folder = tmp_path_factory.mktemp("rloo")
    rewards = [stops_paying(on_topic), stops_paying(four_words)]
    settings = {"max_steps": STEPS, "logging_steps": 1, "beta": 0.5, "reward_weights": WEIGHTS}
    trainer = build_rloo(tiny_model, folder / "out", rewards=rewards, **settings)
    advantages = []
    make_round = trainer._generate_and_score_completions

    def noting(inputs):
        output = make_round(inputs)
        advantages.append(output["advantages"].tolist())
        return output

    trainer._generate_and_score_completions = noting
    handle = guard(trainer, reports_dir=folder / "reports")
    trainer.train()
    trainer.save_state()
    steps = rows(handle.run_dir / "steps.jsonl")
    return SimpleNamespace(trainer=trainer, handle=handle, advantages=advantages, steps=steps, out=folder / "out")


def test_the_rewards_leave_out_the_kl_term_and_the_advantages_are_the_trainers(run):
    rounds = rows(run.handle.run_dir / "rounds.jsonl")
    assert (len(rounds), faults(run.handle.run_dir)) == (STEPS, [])
    for round_, advantages in zip(rounds, run.advantages, strict=True):
        rollouts = [rollout for group in round_["groups"] for rollout in group["rollouts"]]
        assert [rollout["advantage"] for rollout in rollouts] == pytest.approx(advantages, abs=1e-6)
        totals = [np.dot(WEIGHTS, list(rollout["rewards"].values())) for rollout in rollouts]
        assert [rollout["reward"] for rollout in rollouts] == pytest.approx(totals)
    assert [row["kl"] for row in run.steps] == pytest.approx([log["kl"] for log in training_logs(run.trainer)])


def test_groups_that_only_the_kl_term_tells_apart_are_tied(run):
    assert np.ptp(run.advantages[LAST_PAID]) > 0.5
    assert training_logs(run.trainer)[LAST_PAID]["frac_reward_zero_std"] == 0
    assert {row["tied_share"] for row in run.steps[LAST_PAID:]} == {1.0}


def test_its_log_is_recognised_and_its_share_of_tied_groups_is_not_believed(run):
    log = read_log(run.out)
    assert log.setup.settings["trainer"] == "RLOOTrainer"
    assert {row.tied_share for row in log.steps()} == {None}
    assert [row.kl for row in log.steps()] == pytest.approx([row["kl"] for row in run.steps])


def test_its_table_of_completions_beside_its_log_gives_the_totals_without_the_kl_term(run, tmp_path):
    if training_logs(run.trainer)[-1]["reward"]:
        pytest.skip("This TRL logs the reward with the KL term in it.")
    table = []
    for round_ in whole_rounds(run.handle.run_dir)[:LAST_PAID]:
        for group in round_["groups"]:
            for one in group["rollouts"]:
                text = {"step": round_["step"], "prompt": group["prompt"], "completion": one["completion"]}
                table.append(text | one["rewards"] | {"advantage": one["advantage"]})
    folder = shutil.copytree(run.out, tmp_path / "out")
    (folder / "completions").mkdir(exist_ok=True)
    pd.DataFrame(table).to_parquet(folder / "completions" / "completions_00001.parquet")
    live = load_rollouts(run.handle.run_dir)["reward"].to_pylist()[: len(table)]
    assert load_rollouts(folder)["reward"].to_pylist() == pytest.approx(live)


def write_log(folder, kls):
    """The log of a run in which hardly a rollout is ever paid."""
    history = []
    for step, kl in enumerate(kls, 1):
        is_paid = step % 25 == 0
        row = {"step": step, "loss": 0.0, "grad_norm": 0.01, "kl": kl, "frac_reward_zero_std": 0.0}
        history.append(row | {"reward": is_paid / 32, "reward_std": 0.17 * is_paid})
    path = folder / "trainer_state.json"
    path.write_text(json.dumps({"max_steps": len(kls), "log_history": history}))
    return path


def test_a_log_whose_kl_hides_its_ties_is_told_that_it_has_no_signal(tmp_path):
    kls = np.random.default_rng(0).normal(0.002, 0.004, 100).tolist()
    findings = {finding.kind: finding for finding in diagnose(write_log(tmp_path, kls)).findings}
    assert findings["no_signal"].numbers["share"] > 0.9
    assert not [kind for kind in findings if "kl" in kind]


def test_steering_goes_by_the_rounds_when_they_are_trained_on_twice(tiny_model, tmp_path):
    trainer = build_rloo(tiny_model, tmp_path / "out", max_steps=10, num_iterations=2)
    handle = guard(trainer, target_kl=1e-3, reports_dir=tmp_path / "reports")
    trainer.train()
    steps = rows(handle.run_dir / "steps.jsonl")
    assert [row["kl"] is None for row in steps] == [False, True] * 5
    assert (trainer.beta > 0.05, faults(handle.run_dir)) == (True, [])


def test_a_round_whose_completions_are_all_masked_has_no_kl(tiny_model, tmp_path):
    settings = {"max_completion_length": 1, "mask_truncated_completions": True, "gradient_accumulation_steps": 2}
    trainer = build_rloo(tiny_model, tmp_path / "out", max_steps=2, generation_kwargs={"min_new_tokens": 1}, **settings)
    handle = guard(trainer, reports_dir=tmp_path / "reports")
    trainer.train()
    assert {(row["kl"], row["entropy"]) for row in rows(handle.run_dir / "steps.jsonl")} == {(None, None)}
