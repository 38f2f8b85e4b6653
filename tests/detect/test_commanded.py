"""The judge knows what a person has changed, and does not hold it against the policy."""

import math
import shlex
from pathlib import Path

import numpy as np
import pytest

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.detect.cures import with_folder
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import CommandReply, PromptKeys, Setup, StepMetrics
from tests.detect.support import FALLS, FAULTS, follow, named, rising, run, switch

AT = 120
EVERY_COMMAND = ["learning_rate", "beta", "target_kl", "weight", "save", "stop", "rollback", "drop-prompts"]
GUARDED = Setup("trl", "1.0.0", {"commands": EVERY_COMMAND, "save_strategy": "steps", "save_steps": 10})
DROP = CommandReply("id", AT, "drop-prompts", applied=True, message="", prompts=(PromptKeys(("prompt",), ("0",)),))


def setting(**values):
    return CommandReply("id", AT, "set", applied=True, message="", values=values)


def judged(rows, reply, **settings):
    """The verdict, and the kinds that were ever a warning or worse."""
    faults = FaultLog()
    judge = Judge(GuardSettings(**settings), len(rows), faults)
    changes = []
    for row in rows:
        judge.assess(judge.complete(row))
        changes += judge.conclude(row.step, None)
        if reply and row.step == reply.step:
            changes += judge.on_command(reply)
    changes += judge.finish(len(rows))
    assert faults.entries() == ()
    return verdict_of(judge.findings), {finding.kind for finding in changes if finding.severity != "info"}


def reweighted(weight, first=rising, second=lambda step: 0.5, seed=0):
    """Two noisy functions, of which the first gets a new weight."""
    rng = np.random.default_rng(seed)
    rows = []
    for step in range(1, 241):
        weights = {"a": 1.0 if step <= AT else weight, "b": 1.0}
        scores = {"a": first(step) + rng.normal(0, 0.04), "b": second(step) + rng.normal(0, 0.04)}
        total = sum(weights[name] * scores[name] for name in scores)
        spreads = {"reward_std": 0.2 * math.hypot(*weights.values()), "reward_stds": {"a": 0.2, "b": 0.2}}
        rows.append(StepMetrics(step, total, scores, 201.0, kl=0.05, entropy=1.0, weights=weights, **spreads))
    return rows


@pytest.mark.parametrize("weight", [0.0, 0.1, 5.0, 30.0, -1.0])
@pytest.mark.parametrize("seed", range(3))
def test_a_new_weight_is_no_collapse(weight, seed):
    rows = reweighted(weight, seed=seed)
    assert judged(rows, setting(**{"weight.a": weight}), rollback="memory", reward_range=(0, 2)) == ("healthy", set())


def test_a_new_weight_is_no_learning_and_hides_no_collapse():
    assert judged(reweighted(5.0, first=lambda step: 0.3), setting(**{"weight.a": 5.0}))[0] != "healthy"
    verdict, kinds = judged(reweighted(2.0, first=switch(180, rising, 0.05)), setting(**{"weight.a": 2.0}))
    assert verdict != "healthy"
    assert "reward_collapse" in kinds


def test_a_function_may_fall_once_it_is_no_longer_paid():
    rows = reweighted(0.0, first=lambda step: 0.7 - max(step - AT, 0) / 200, second=lambda step: step / 200)
    assert "reward_tradeoff" in judged(rows, None)[1]
    assert judged(rows, setting(**{"weight.a": 0.0})) == ("healthy", set())


def test_dropping_easy_prompts_is_no_collapse():
    rows = run(240, reward=switch(AT + 1, rising, 0.3))
    assert "reward_collapse" in judged(rows, None)[1]
    assert judged(rows, DROP, rollback="memory") == ("healthy", set())


def test_dropping_hard_prompts_is_no_learning():
    rows = run(240, reward=switch(AT + 1, 0.3, 0.6))
    assert judged(rows, None)[0] == "healthy"
    assert judged(rows, DROP)[0] != "healthy"


def test_a_collapse_counts_after_prompts_were_dropped_and_before():
    assert judged(run(reward=FALLS, kl=switch(200, 0.05, 4.0)), DROP)[0] == "diverged"
    assert judged(run(reward=switch(100, rising, 0.05), kl=switch(100, 0.05, 4.0)), DROP)[0] == "diverged"


def test_a_raised_learning_rate_is_no_accident():
    rows = run(240, learning_rate=switch(AT + 1, 1e-6, 5e-5))
    assert judged(rows, None)[1] == {"learning_rate_jump"}
    assert judged(rows, setting(learning_rate=5e-5)) == ("healthy", set())


def test_a_raised_learning_rate_is_named_as_the_cause_of_what_it_breaks():
    rows = run(140, learning_rate=switch(AT + 1, 1e-6, 5e-5), reward=switch(AT + 2, rising, 0.05))
    assert "learning_rate_jump" in judged(rows, setting(learning_rate=5e-5))[1]


def test_the_reward_that_a_raised_beta_costs_is_no_collapse():
    pulled_back = {"reward": switch(AT + 3, rising, 0.45), "kl": switch(AT + 3, 0.3, 0.05)}
    rows = run(240, beta=switch(AT + 1, 0.01, 1.0), **pulled_back)
    assert "reward_collapse" in judged(rows, None)[1]
    assert "reward_collapse" not in judged(rows, setting(beta=1.0))[1]


def test_kl_is_held_against_the_new_target_once_steering_has_had_its_time():
    obeys = run(240, kl=switch(AT + 15, 0.2, 0.05), beta=0.05)
    assert judged(obeys, setting(target_kl=0.05), target_kl=0.2)[1] == set()
    assert judged(run(240, kl=0.2, beta=0.05), setting(target_kl=0.05))[1] == {"kl_above_target"}
    assert judged(run(240, kl=switch(AT, 0.05, 0.2)), setting(beta=0.01), target_kl=0.05)[1] == set()


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("kl_blowup", "rollback 198"),
        ("exploding_gradients", "set learning_rate=5e-07"),
        ("entropy_collapse", "set beta=0.08"),
        ("no_signal", "drop-prompts tied.jsonl"),
        ("reward_tradeoff", "set weight.b=2"),
    ],
)
def test_advice_gives_the_command_only_to_a_run_that_can_take_it(kind, command):
    rows = run(230, learning_rate=1e-6, beta=0.04, **FAULTS[kind][0])
    advice = named(follow(rows, setup=GUARDED)[0], kind).advice
    words = shlex.split(with_folder(advice, Path("my reports/run")))
    assert f"grpo-guard|control|my reports/run|{command.replace(' ', '|')}|" in "|".join(words)
    assert "grpo-guard control" not in named(follow(rows, setup=Setup("trl", "1.0.0"))[0], kind).advice


def test_advice_for_an_unknown_trainer_is_in_plain_english():
    advice = named(follow(run(230, **FAULTS["kl_blowup"][0]))[0], "kl_blowup").advice
    assert "with a lower learning rate, or with a higher KL coefficient" in advice


@pytest.mark.parametrize(("broken_from", "verdict"), [(199, "healthy"), (197, "unclear"), (190, "diverged")])
def test_a_log_that_ends_with_several_nan_gradients_is_not_healthy(broken_from, verdict):
    findings, _ = follow(run(200, grad_norm=switch(broken_from, 0.5, math.nan)))
    assert verdict_of(findings) == verdict


@pytest.mark.parametrize(("trainer", "kl"), [("UnslothGRPOTrainer", 7.0), ("unknown", 9.8)])
def test_a_kl_that_is_capped_at_10_can_be_ruinous(trainer, kl):
    rows = run(200, reward=0.3, kl=lambda step: min(0.05 * 1.04**step, kl))
    findings, _ = follow(rows, setup=Setup("trl", settings={"trainer": trainer}))
    assert named(findings, "kl_blowup").severity == "critical"


def test_advice_in_a_warm_up_halves_the_rate_at_which_it_ends_and_needs_no_checkpoint():
    setup = Setup("trl", "1.0.0", {"commands": EVERY_COMMAND, "learning_rate": 1e-3, "save_strategy": "no"})
    rows = run(230, learning_rate=lambda step: 1e-3 * (1000 + step) / 5000, beta=0.04, **FAULTS["kl_blowup"][0])
    advice = named(follow(rows, setup=setup)[0], "kl_blowup").advice
    assert ("set learning_rate=0.0005 " in advice, "rollback" in advice.partition("While")[2]) == (True, False)


def test_after_a_new_weight_a_finding_also_gives_the_reward_that_is_logged():
    rows = reweighted(3.0)
    evidence = named(follow(rows)[0], "learning").evidence
    assert float(evidence.rpartition(" ")[2].rstrip(".")) == pytest.approx(
        np.mean([row.reward for row in rows[-40:]]), rel=0.1
    )
