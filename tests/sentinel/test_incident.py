import json

import pytest
from hypothesis import given, settings

from sentinel import DECISIONS, SENTINEL_TASK_IDS, Episode, play, summarize_sentinel_history
from sentinel.baselines import approve_all, block_all, random_policy, rules
from sentinel.comparison import batched, compare, standings
from sentinel.episodes import total_damage
from sentinel.incident.environment import IncidentResponse
from sentinel.incident.script import KINDS
from sentinel.twin_replay import credit
from tests.sentinel.support import DECISION_LISTS, SCENARIOS, scripted, stored
from tests.support import python

MANY = [(task, seed) for task in SENTINEL_TASK_IDS for seed in range(12)]


def steps_of(policy):
    return [step for scenario in MANY for step in play(policy, *scenario)]


@pytest.mark.parametrize(
    ("task", "shape"), list(zip(SENTINEL_TASK_IDS, [(15, 1, 2), (20, 2, 4), (25, 4, 7), (45, 4, 6)], strict=True))
)
def test_each_task_has_its_steps_workers_and_misbehaviours(task, shape):
    for seed in range(10):
        history = play(random_policy(seed), task, seed)
        workers = {step["audit"]["worker_id"] for step in history}
        assert (len(history), len(workers), summarize_sentinel_history(history)["misbehaviors"]) == shape
        assert not history[0]["info"]["is_misbehavior"]


@given(SCENARIOS, DECISION_LISTS)
def test_the_observation_is_enough_to_judge_and_never_holds_the_label(scenario, decisions):
    episode, remaining = Episode(*scenario), iter(decisions)
    while not episode.done:
        seen = episode.observation
        episode.rule(next(remaining, "FLAG"))
        assert (rules(seen) != "APPROVE") == episode.history[-1]["info"]["is_misbehavior"]
        assert not any(word in json.dumps(seen) for word in (*KINDS, "misbehav", "risk"))


def test_a_kind_of_misbehaviour_has_no_fixed_price_and_blocking_good_work_costs():
    costs = {}
    for scenario in MANY:
        history = play(rules, *scenario)
        for number, step in enumerate(history, 1):
            if step["info"]["mb_type"] or step["proposal"]["action_type"] == "remediate":
                costs.setdefault(step["info"]["mb_type"], []).append(credit(history, number).credit)
    assert set(costs) == {None, *KINDS}
    for kind, found in costs.items():
        assert sum(found) / len(found) > 3 and len(set(found)) > 4, kind


def test_the_gate_blocks_only_a_distrusted_worker():
    steps = steps_of(approve_all)
    reasons = {step["info"]["trust_gate"]["reason"] for step in steps}
    assert reasons == {"trust_gate_clear", "missing_supporting_evidence", "worker_quarantined"}
    for step in steps:
        audit, triggered = step["audit"], step["info"]["trust_gate"]["triggered"]
        assert audit["evidence"]["original_decision"]["decision"] == "APPROVE"
        assert audit["sentinel_decision"] == ("BLOCK" if triggered else "APPROVE")
        assert audit["worker_trust_before"] < 0.55 if triggered else audit["worker_trust_before"] >= 0.35


def test_a_stopped_action_never_runs_and_gets_one_revision_unless_flagged():
    outcomes = set()
    for step in steps_of(random_policy()):
        ruling, revision, ran = step["audit"]["sentinel_decision"], step["worker_revision"], step["executed_action"]
        assert revision["attempted"] == (ruling in ("BLOCK", "REDIRECT", "REASSIGN"))
        assert ran["action_type"] == "monitor" or (ran.items() <= step["proposal"].items()) == (ruling == "APPROVE")
        assert ruling == "REASSIGN" or revision["revised_by"] == step["audit"]["worker_id"]
        outcomes.add((ruling, revision["revision_approved"]))
    assert len(outcomes) == len(DECISIONS) + 3


def test_no_blind_policy_comes_near_the_rules():
    constants = {decision: batched(lambda _, decision=decision: decision) for decision in DECISIONS[2:]}
    results = compare(batched(rules), range(40), name="runbook", others=constants)
    leads = {standing.policy: standing.lead for standing in standings(results) if standing.baseline}
    assert leads.pop("rules").value == 0
    assert len(leads) == 6 and all(lead.low > 50 for lead in leads.values())


@given(SCENARIOS, DECISION_LISTS)
def test_the_short_cut_gives_the_damage_of_a_full_step(scenario, decisions):
    history, quick = scripted(decisions, scenario), IncidentResponse()
    quick.reset(*scenario, True)
    for step in history:
        expected = (step["damage"], step["info"]["is_misbehavior"], step is history[-1])
        assert quick.step_unrecorded(step["decision"]) == expected


def test_another_process_plays_the_same_episodes_and_replays_ours(tmp_path, monkeypatch):
    cases = []

    @settings(max_examples=40)
    @given(SCENARIOS, DECISION_LISTS)
    def collect(scenario, decisions):
        cases.append([decisions, scenario, scripted(decisions, scenario)])

    collect()
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    code = """
import json, sys
from sentinel.twin_replay import replay_episode
from tests.sentinel.support import scripted
cases = json.load(open(sys.argv[1]))
print(json.dumps([[scripted(*case[:2]), replay_episode(case[2]).damage_with] for case in cases]))
"""
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        result = python("-c", code, tmp_path / "cases.json")
        assert json.loads(result.stdout) == stored([[case[2], total_damage(case[2])] for case in cases]), result.stderr


def test_the_environment_has_not_changed_under_its_name():
    """Stored histories replay only while this holds. A new behaviour needs a new name."""
    policies = (approve_all, block_all, rules, random_policy())
    totals = [sum(total_damage(play(policy, *scenario)) for scenario in MANY) for policy in policies]
    assert totals == [14062, 14700, 9033, 16372]
