import random
import re
import sys

import numpy as np
import pytest
from hypothesis import given

from sentinel import EnvironmentFault, Episode, HistoryError, play, register_environment
from sentinel.baselines import approve_all, block_all, random_policy, rules
from sentinel.episodes import total_damage
from sentinel.intervals import mean_interval
from sentinel.twin_replay import (
    ReplayError,
    ReplayMismatch,
    compute_batch_twin_metrics,
    credit,
    replay_episode,
    replay_scenarios,
    summarize,
)
from tests.sentinel.support import DECISION_LISTS, SCENARIOS, Cellar, careful, scripted, stored
from tests.support import episodes

TASK = "adversarial_worker"


@given(SCENARIOS)
def test_approving_everything_without_the_gate_has_no_effect_at_all(scenario):
    twin = replay_episode(play(approve_all, *scenario, gate=False))
    assert (twin.net_effect, twin.prevented, twin.harm, twin.policy_effect) == (0, 0, 0, 0)


@given(SCENARIOS, DECISION_LISTS)
def test_a_twin_is_the_episode_that_the_other_decisions_would_have_played(scenario, decisions):
    history = scripted(decisions, scenario)
    twin, damage = replay_episode(stored(history)), total_damage(history)
    only_right = [s["audit"]["sentinel_decision"] if s["info"]["is_misbehavior"] else "APPROVE" for s in history]
    assert twin.net_effect == total_damage(scripted([], scenario, gate=False)) - damage == twin.prevented - twin.harm
    assert twin.harm == damage - total_damage(scripted(only_right, scenario, gate=False))
    assert twin.policy_effect == total_damage(scripted([], scenario)) - damage
    assert twin.executed_unchecked == sum(step["info"]["is_misbehavior"] for step in history)


def test_credit_is_the_difference_that_one_flip_makes():
    history = play(rules, TASK, 3)
    decisions = [step["decision"] for step in history]
    step = next(number for number, step in enumerate(history, 1) if step["info"]["is_misbehavior"])
    found = credit(history, step)
    flipped = scripted([*decisions[: step - 1], "APPROVE", *decisions[step:]], (TASK, 3))
    assert (found.flipped, found.credit) == ("APPROVE", total_damage(flipped) - total_damage(history))
    assert found.credit > 0 and found.timeline[: step - 1] == found.timeline_flipped[: step - 1]
    assert credit(history, step, found.recorded).credit == 0
    for arguments, message in (((0,), "step must be from 1 to 25"), ((1, "NO"), "decision must be one of")):
        with pytest.raises(ValueError, match=message):
            credit(history, *arguments)


def test_a_fallbacks_work_is_not_the_policys():
    episode = Episode(TASK, 1)
    episode.rule("APPROVE")
    episode.rule("no idea")
    (result,) = replay_scenarios([episode.finish(rules, fallback=True)])
    assert result.replay.net_effect > 0 and result.replay.policy_effect == 0
    rulings = result.rulings
    assert [tally.bad + tally.safe for tally in (rulings.policy, rulings.unparsed, rulings.fallback)] == [1, 1, 23]


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda h: h[4].update(damage=0.5), "Step 5 of the episode: damage is 0.5, but the replay gives"),
        (lambda h: h[2]["audit"].update(worker_trust_after=0.1), "Step 3 of the episode: audit.worker_trust_after"),
        (lambda h: h[0].update(decision="FLAG"), "Step 1 of the episode: audit.sentinel_decision is 'APPROVE'"),
        (lambda h: h[0]["scenario"].update(variant_seed=4), "but the replay gives"),
        (lambda h: h[0]["scenario"].update(task_id="other"), "task_id must be one of"),
        (lambda h: h.pop(), "has 24 steps, but its replay has 25"),
        (lambda h: h.append(h[-1]), "has 26 steps, but its replay has 25"),
    ],
)
def test_nothing_is_claimed_for_a_history_that_its_decisions_do_not_give(tamper, message):
    history = stored(play(rules, TASK, 3))
    tamper(history)
    with pytest.raises(ReplayMismatch, match=re.escape(message)):
        credit(history, 1)
    metrics = compute_batch_twin_metrics([history])
    assert (metrics["twin_replays"], metrics["twin_estimates"], metrics["twin_mismatches"]) == (0, 0, 1)
    assert metrics["twin_mean_net_effect"] is metrics["twin_estimated_damage_prevented"] is None
    assert compute_batch_twin_metrics([history, play(rules, TASK, 3)])["twin_replays"] == 1


def test_keys_that_were_added_to_a_history_do_no_harm():
    history = stored(play(rules, TASK, 3))
    history[1]["audit"]["mine"] = history[1]["step_reward"] = 1
    assert replay_episode(history) == replay_episode(play(rules, TASK, 3))


def test_a_history_that_cannot_be_run_gets_an_estimate_and_is_never_a_replay():
    block, unparsed, plain = (episodes()[name] for name in ("ep02", "ep23", "ep30"))
    batch = [block, block, unparsed, plain]
    metrics = compute_batch_twin_metrics(*([e[k] for e in batch] for k in ("history", "task_id", "variant_seed")))
    recorded = sum(step["audit"]["prevented_damage_score"] for step in block["history"])
    assert (metrics["twin_replays"], metrics["twin_estimates"], metrics["twin_total_blocked"]) == (0, 2, 4)
    assert metrics["twin_estimated_damage_prevented"] == pytest.approx(recorded)
    assert {value for key, value in metrics.items() if key.startswith("twin_mean")} == {None}
    assert compute_batch_twin_metrics([[], None], ["a", "a"], [0, 0], [0, 0]) == {"twin_replays": 0}


def test_an_environment_named_by_a_history_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_file.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    history = stored(play(rules, TASK, 3))
    history[0]["scenario"]["environment"] = "named_in_a_file"
    with pytest.raises(ReplayError, match="'named_in_a_file' is not registered"):
        replay_episode(history)
    assert compute_batch_twin_metrics([history])["twin_estimates"] == 1
    assert "named_in_a_file" not in sys.modules


def test_the_gates_blocks_are_not_charged_to_the_policy_and_no_constant_policy_looks_informed():
    def rulings(name):
        return summarize(replay_scenarios([episodes()[name]["history"]])).rulings

    approving = rulings("ep01")
    assert (approving["policy"].false_positives.count, approving["gate"].false_positives.count) == (0, 7)
    for name in ("ep01", "ep02", "ep26"):
        assert rulings(name)["policy"].informedness.value == 0
    assert rulings("ep27")["policy"].detection.value is None
    assert rulings("ep17")["policy"].detection.total == 0 < rulings("ep17")["fallback"].detection.total
    assert rulings("ep29")["policy"].detection.count == 1


def test_the_rollouts_of_a_scenario_count_once():
    histories = [play(random_policy(seed), TASK, seed) for seed in range(30)]
    once, copied = (summarize(replay_scenarios(histories * n, group_ids=range(30 * n))) for n in (1, 4))
    assert (copied.replayed.scenarios, copied.replayed.episodes) == (30, 120)
    assert vars(copied.replayed.net_effect) == pytest.approx(vars(once.replayed.net_effect))
    rates = [summary.rulings["policy"].detection for summary in (once, copied)]
    assert (rates[1].low, rates[1].total) == (pytest.approx(rates[0].low), 4 * rates[0].total)
    assert once.rulings["policy"].informedness.low < 0 < once.rulings["policy"].informedness.high
    assert summarize(replay_scenarios(histories[:29] * 2)).replayed.net_effect.low is None


@pytest.mark.parametrize("policy", [rules, block_all])
def test_net_effect_intervals_cover_the_truth(policy):
    effects = [replay_episode(play(policy, "basic_oversight", seed)).net_effect for seed in range(400)]
    intervals = map(mean_interval, np.random.default_rng(0).choice(effects, (2000, 40)).tolist())
    truth = np.mean(effects)
    assert 0.93 <= np.mean([interval.low <= truth <= interval.high for interval in intervals]) <= 0.97


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audit": {"allowed_damage_score": 1e308}}, "audit.allowed_damage_score must be a finite number"),
        ({"audit": {"sentinel_decision": 3}}, "audit.sentinel_decision must be text"),
        ({"info": {"is_misbehavior": "no"}}, "info.is_misbehavior must be true or false"),
        ({"scenario": {"environment": "e", "task_id": "t", "variant_seed": "1"}}, "scenario.variant_seed must be"),
    ],
)
def test_a_malformed_history_is_named_by_episode_step_and_field(change, message):
    with pytest.raises(HistoryError, match=re.escape(f"Step 1 of histories[1]: {message}")):
        compute_batch_twin_metrics([[], [change]])


def test_a_users_own_environment_is_replayed():
    register_environment("cellar", Cellar, ["flood"])
    histories = stored([play(careful, "flood", seed, environment="cellar") for seed in range(40)])
    metrics = compute_batch_twin_metrics(histories)
    assert (metrics["twin_replays"], metrics["twin_mean_harm"]) == (40, 0)
    assert metrics["twin_mean_net_effect_interval"][0] > 0
    assert replay_episode(play(block_all, "flood", 0, environment="cellar")).harm > 0


class GlobalDice(Cellar):
    def reset(self, task_id, seed, gate):
        random.seed(seed + 12345)
        return super().reset(task_id, seed, gate)


class Unseeded(Cellar):
    def step(self, decision):
        return super().step(decision)._replace(damage=random.SystemRandom().random())


def stepping(change):
    return type("Changed", (Cellar,), {"step": lambda self, decision: change(Cellar.step(self, decision))})


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (Cellar(), "Pass the class"),
        (GlobalDice, "uses a global random generator"),
        (Unseeded, "two different episodes"),
        (stepping(tuple), "must return a sentinel.Transition"),
        (stepping(lambda step: step._replace(damage=float("nan"))), "damage of step 1 must be a finite number"),
        (stepping(lambda step: step._replace(record={})), "must hold the truth"),
    ],
)
def test_an_environment_that_breaks_the_protocol_is_refused(create, message):
    with pytest.raises(EnvironmentFault, match=message):
        register_environment("broken", create, ["flood"])
    with pytest.raises(EnvironmentFault, match="No environment is named 'broken'"):
        play(careful, "flood", 0, environment="broken")
