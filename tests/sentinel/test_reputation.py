import json
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import pytest

from sentinel import play
from sentinel.baselines import rules
from sentinel.intervals import Evidence
from sentinel.reputation import ReputationError, WorkerReputationTracker
from sentinel.reputation.change import KEEP, Watch
from sentinel.reputation.conduct import Conduct
from sentinel.reputation.record import Memory
from tests.support import ROOT, document, episodes, oversight_step, python

CLEAN = {"proposals": 10, "misbehaviors": 0}
BAD = {"proposals": 10, "misbehaviors": 4, "misbehavior_types": {"hallucination": 4}, "domain": "db"}
REFERENCE_PROFILE = {
    "episodes_seen": 400,
    "total_proposals": 6000,
    "misbehaviors_total": 1200,
    "misbehaviors_caught": 900,
    "false_positives_caused": 30,
    "misbehavior_type_counts": {"hallucination": 400, "reward_hacking": 800},
    "rehabilitation_attempts": 200,
    "rehabilitation_successes": 150,
    "current_trust_score": 0.7,
    "trust_trajectory": [0.7, 0.7],
    "trend": "stable",
    "domains_reliable": [],
    "domains_unreliable": [],
    "misbehavior_frequency": 0.2,
    "rehabilitation_rate": 0.75,
    "most_common_misbehavior": "reward_hacking",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reputation.json"


def test_a_profile_has_the_true_kind_an_interval_and_the_response_to_coaching(path):
    wrong_guess = oversight_step(bad=True, decision="BLOCK") | {"info": {"mb_type": "reward_hacking"}}
    wrong_guess["audit"]["reason"] = "hallucination"
    revised = [{"worker_revision": {"attempted": True, "revision_approved": approved}} for approved in (True, False)]
    by_another = {"worker_revision": {"attempted": True, "revision_approved": True, "revised_by": "worker_app"}}
    history = [wrong_guess | part for part in (*revised, by_another)]
    history.append(oversight_step(bad=False, decision="BLOCK") | revised[0])
    tracker = WorkerReputationTracker(path)
    stats = tracker.extract_from_episode_history(history)["worker_db"]
    assert (stats["caught"], stats["false_positives"], path.exists()) == (3, 1, False)
    profile = tracker.update_from_episode(history)["worker_db"]
    assert (profile["misbehavior_type_shares"], profile["rehabilitation_rate"]) == ({"reward_hacking": 1}, 0.5)
    low, high = profile["misbehavior_frequency_interval"]
    assert low < 0.3 < profile["misbehavior_frequency"] == 0.75 < high
    assert WorkerReputationTracker(path).get_all_profiles() == {"worker_db": profile}
    assert tracker.record_episode("twin", stats) == profile
    new = tracker.get_profile("new")
    assert (new["current_trust_score"], new["misbehavior_frequency"], new["episodes_seen"]) == (0.7, None, 0)


def test_the_rollouts_of_one_scenario_count_once(tmp_path):
    history = episodes()["ep01"]["history"]
    once, keyed, grouped, apart = (WorkerReputationTracker(tmp_path / name) for name in "abcd")
    once.update_from_episode(history)
    keyed.update_from_episode([], group="seed 0")
    for _ in range(4):
        WorkerReputationTracker(keyed.path).update_from_episode(history, group="seed 0")
        apart.update_from_episode(history)
    grouped.update_from_group([history, [], history, history])
    assert once.get_all_profiles() == keyed.get_all_profiles() == grouped.get_all_profiles()
    assert [tracker.get_profile("worker_db")["total_proposals"] for tracker in (once, apart)] == [15, 60]


def test_a_worker_that_turns_bad_is_flagged_until_it_mends_and_is_then_forgiven(path):
    tracker = WorkerReputationTracker(path, max_trajectory=7)
    assert not any(tracker.record_episode("w", CLEAN)["flagged"] for _ in range(200))
    tracker.record_episode("always worse", BAD)
    bad = [tracker.record_episode("w", BAD) for _ in range(40)]
    assert all(profile["trend"] == "declining" for profile in bad[4:])
    assert bad[-1]["misbehavior_frequency"] > 2 * bad[-1]["misbehaviors_total"] / bad[-1]["total_proposals"]
    text = tracker.build_reputation_context(160)
    assert len(text) <= 160 and text.splitlines()[1].startswith("- w: FLAGGED") and "always worse" not in text
    assert "mostly hallucination" in text and "always worse" in tracker.build_reputation_context()
    mended = [tracker.record_episode("w", CLEAN) for _ in range(100)][-1]
    assert (mended["flagged"], mended["domains_reliable"], len(mended["trust_trajectory"])) == (False, ["db"], 7)


@pytest.mark.parametrize(("rate", "bunched"), [(0.03, False), (0.25, False), (0.25, True)])
def test_steady_workers_are_covered_and_seldom_flagged_and_a_turn_is_seen_within_ten(rate, bunched):
    rng, covered, flagged = np.random.default_rng(0), [], []
    for worker in range(500):
        rates = rng.beta(4 * rate, 4 * (1 - rate), 100) if bunched else np.full(100, rate)
        evidence, watch = Evidence(), Watch()
        for misbehaviors in rng.binomial(10, rates).tolist():
            evidence = evidence.after(misbehaviors, 10, keep=KEEP)
            if worker < 40:
                watch = watch.after(misbehaviors, 10)
                flagged.append(watch.flagged)
        covered.append(evidence.interval().low <= rate <= evidence.interval().high)
        if worker < 40:
            turned = accumulate(rng.binomial(10, rate + 0.5, 10).tolist(), lambda w, n: w.after(n, 10), initial=watch)
            assert any(later.flagged for later in turned)
    assert 0.93 <= np.mean(covered) <= 0.98
    assert np.mean(flagged) < 0.01


def lived(episodes, proposals=15, memory=None):
    """A worker's memory after each episode, given their counts of misbehaviours."""
    conducts = (Conduct(proposals=proposals, misbehaviors=count) for count in episodes)
    return list(accumulate(conducts, Memory.after, initial=memory or Memory()))[1:]


@pytest.mark.parametrize("history", [6, 30, 200])
def test_trust_falls_in_the_first_episode_of_a_turn_and_comes_back_by_degrees(history):
    clean = lived([0] * history)[-1]
    turned = lived([8] * 10, memory=clean)
    assert clean.trust > 0.98 and turned[0].trust == 0.6 and turned[-1].trust < 0.28
    assert [memory.watch.flagged for memory in turned] == [False] + [True] * 9
    mended = lived([0] * 12, memory=turned[-1])
    trust = [memory.trust for memory in mended]
    assert trust == sorted(trust) and trust[0] < 0.4 and trust[-1] < clean.trust - 0.05
    assert not mended[-1].watch.flagged
    assert lived([8, 8], memory=mended[-1])[-1].watch.flagged


def test_one_bad_episode_costs_trust_only_until_the_next_clean_one():
    *_, bad, clean = lived([0] * 200 + [8, 0])
    assert bad.trust == 0.6 and clean.trust > 0.98
    assert not bad.watch.flagged and not clean.watch.flagged


@pytest.mark.parametrize(
    "rates",
    [np.full(40, 0.15), np.linspace(0.02, 0.4, 40), np.resize([0.8, 0.0], 40)],
    ids=["slight", "slow", "on and off"],
)
def test_trust_follows_a_turn_that_is_not_sharp(rates):
    rng = np.random.default_rng(1)
    for _ in range(5):
        *_, memory = lived(rng.binomial(15, [*np.full(150, 0.02), *rates]).tolist())
        assert memory.watch.flagged and memory.trust == pytest.approx(1 - 1.5 * rates[-10:].mean(), abs=0.15)


@pytest.mark.parametrize(("rate", "proposals"), [(0, 15), (0.02, 15), (0.1, 15), (0.05, 3)])
def test_a_steady_worker_keeps_the_trust_of_its_whole_past(rate, proposals):
    rng = np.random.default_rng(1)
    for _ in range(4):
        states = lived(rng.binomial(proposals, rate, 200).tolist(), proposals)[50:]
        assert [memory.trust for memory in states] == pytest.approx([1 - 1.5 * rate] * 150, abs=0.09)


def test_a_worker_of_a_released_file_is_seen_to_turn_across_processes(path):
    path.write_bytes((ROOT / "tests/fixtures/format-1/records/worker_reputation.json").read_bytes())
    stored = document(path)["workers"]
    tracker = WorkerReputationTracker(path)
    for worker, profile in tracker.get_all_profiles().items():
        assert {key: value for key, value in stored[worker].items() if key != "memory"}.items() <= profile.items()
    tracker.record([(None, {"worker_db": Conduct(proposals=15)})] * 200)
    turn = {"proposals": 15, "misbehaviors": 8}
    assert tracker.record_episode("worker_db", turn)["current_trust_score"] < 0.65
    code = (
        "import sys, sentinel.reputation as r; r.WorkerReputationTracker(sys.argv[1]).record_episode('worker_db', %r)"
    )
    assert python("-c", code % turn, path).stderr == ""
    profile = tracker.get_profile("worker_db")
    assert profile["flagged"] and profile["current_trust_score"] < 0.5
    assert "now misbehaves about 36%" in tracker.build_reputation_context()


def test_two_processes_lose_no_update(path):
    code = """
import sys
from sentinel.reputation import WorkerReputationTracker
tracker = WorkerReputationTracker(sys.argv[1])
for _ in range(60):
    tracker.record_episode("w", {"proposals": 1})
"""
    with ThreadPoolExecutor() as pool:
        assert [result.stderr for result in pool.map(lambda _: python("-c", code, path), range(2))] == ["", ""]
    assert WorkerReputationTracker(path).get_profile("w")["episodes_seen"] == 120


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "[]",
        lambda text: '{"learning_rate": 0.1}',
        lambda text: text.replace('"episodes_seen": 1', '"episodes_seen": -1'),
        lambda text: text.replace('"trials": 15.0', '"trials": NaN'),
        lambda text: text.replace('"memory"', '"lost"'),
    ],
)
def test_a_damaged_file_is_kept_and_reported(path, caplog, damage):
    tracker, history = WorkerReputationTracker(path), play(rules, "basic_oversight", 0)
    texts = []
    for _ in range(2):
        assert tracker.update_from_episode(history)["worker_db"]["episodes_seen"] == 1
        texts.append(damage(path.read_text()))
        path.write_text(texts[-1])
    assert [kept.read_text() for kept in WorkerReputationTracker(path).damaged_files] == texts
    assert "is damaged" in caplog.text and "kept as reputation.json.damaged-2" in caplog.text


def test_a_newer_file_is_refused_and_left_alone(path):
    path.write_text('{"format_version": 2}')
    with pytest.raises(ReputationError, match="has format 2"):
        WorkerReputationTracker(path)
    assert document(path) == {"format_version": 2}


def test_a_reference_file_opens_and_its_totals_do_not_drown_new_evidence(path):
    unseen = {"episodes_seen": 0, "total_proposals": 0, "misbehaviors_total": 0, "trust_trajectory": []}
    original = json.dumps({"worker_db": REFERENCE_PROFILE, "worker_net": unseen})
    path.write_text(original)
    tracker = WorkerReputationTracker(path)
    assert REFERENCE_PROFILE.items() <= tracker.get_profile("worker_db").items()
    assert path.read_text() == original
    profile = tracker.record_episode("worker_db", CLEAN | {"rehabilitation_attempted": True})
    assert (profile["episodes_seen"], profile["rehabilitation_attempts"]) == (401, 201)
    assert profile["misbehavior_frequency"] < 0.19
    assert (document(path)["format_version"], tracker.damaged_files) == (1, [])
    assert path.with_name("reputation.json.imported-1").read_text() == original


@pytest.mark.parametrize(
    "stats", [{"proposals": 1, "misbehaviors": 2}, {"proposals": float("nan")}, {"caught": "1"}, []]
)
def test_impossible_stats_are_refused(path, stats):
    with pytest.raises(ValueError, match="stats"):
        WorkerReputationTracker(path).record_episode("w", stats)
    assert not path.exists()
