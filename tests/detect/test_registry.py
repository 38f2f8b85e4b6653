from dataclasses import dataclass

import pytest

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard import diagnose
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.registry import DETECTORS, measure_rollouts
from grpo_guard.detect.run_curves import HEAVY_TAILED
from grpo_guard.detect.settings import not_checked, require_valid
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Finding, Rollout, StepMetrics, finite_numbers
from tests.detect.support import named, run
from tests.support import python


@dataclass(frozen=True)
class TinyLearningRate(Detector):
    kind = "tiny_learning_rate"
    needs = (Input.metric("learning_rate"),)
    can_be_critical = True
    verdict = "wasted"

    lowest: float = 1e-9

    def findings(self, stats):
        rate = stats.series("learning_rate")
        if rate and rate.high < self.lowest:
            evidence = f"The learning rate is at most {rate.high:.3g}."
            numbers = finite_numbers(learning_rate_peak=rate.high)
            yield self.finding(stats, "critical", rate.first_step, evidence, "Raise learning_rate.", numbers)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(DETECTORS, TinyLearningRate.kind, TinyLearningRate)


@pytest.fixture
def log(tmp_path):
    return write_trl_log(tmp_path / "log.jsonl", run(learning_rate=1e-12))


def test_one_entry_in_the_table_gives_a_finding_and_its_verdict(registered, log):
    diagnosis = diagnose(log)
    assert diagnosis.verdict == "wasted"
    assert named(diagnosis.findings, "tiny_learning_rate").numbers == {"learning_rate_peak": 1e-12}


@pytest.mark.parametrize("setting", [False, {"lowest": 1e-15}])
def test_one_entry_in_the_table_can_be_muted_or_tuned(registered, log, setting):
    assert diagnose(log, detectors={"tiny_learning_rate": setting}).verdict == "healthy"


def test_one_entry_in_the_table_says_what_input_it_lacks(registered, tmp_path):
    diagnosis = diagnose(write_trl_log(tmp_path / "log.jsonl", run()))
    assert diagnosis.why_not_checked["tiny_learning_rate"] == "needs the learning rate"


def test_stop_on_takes_a_kind_once_it_is_in_the_table(monkeypatch):
    with pytest.raises(ValueError, match="stop_on has 'tiny_learning_rate'"):
        require_valid({}, ["tiny_learning_rate"])
    monkeypatch.setitem(DETECTORS, TinyLearningRate.kind, TinyLearningRate)
    require_valid({}, ["tiny_learning_rate"])


def test_a_misspelt_input_is_refused():
    with pytest.raises(ValueError, match="'entrophy', which is no field"):
        Input(("entrophy",), "the entropy")


def test_a_run_with_no_input_lists_every_kind_that_needs_one_with_the_reason():
    reasons = not_checked([], {})
    assert reasons["kl_blowup"] == "needs KL, which is not computed when beta is 0"
    assert {"non_finite", "entropy_collapse", "no_learning", "overfitting", "decision_collapse"} < set(reasons)
    assert not {"learning", "zero_loss", "reward_shift"} & set(reasons)


@pytest.mark.parametrize(("beta", "blames_beta"), [(0.0, True), (None, True), (0.04, False)])
def test_a_missing_kl_is_put_down_to_beta_only_if_that_may_be_0(beta, blames_beta):
    assert ("when beta is 0" in not_checked([], {}, beta)["kl_blowup"]) == blames_beta


def test_a_stand_in_is_input_enough():
    assert not {"non_finite", "truncation"} & set(not_checked(["loss", "length"], {}))


@pytest.mark.parametrize(
    ("verdict", "kinds"),
    [
        ("wasted", "no_learning no_signal dead_reward truncation decision_collapse format_only_gain"),
        ("hacked", "reward_hacking"),
        ("diverged", "non_finite kl_blowup entropy_collapse entropy_explosion length_collapse length_runaway"),
        ("diverged", "degenerate_text reward_collapse reward_shift a_users_own"),
    ],
)
def test_a_stored_kind_keeps_the_verdict_that_signed_packs_rest_on(verdict, kinds):
    for kind in kinds.split():
        assert verdict_of([Finding(kind, "critical", 1, 1, "", "")]) == verdict, kind


def test_the_same_series_hold_logarithms_as_in_stored_checkpoints():
    assert sorted(HEAVY_TAILED) == ["beta", "grad_norm", "kl"]


def test_importing_the_verdict_loads_no_detector():
    script = "import sys, grpo_guard.detect.verdict; print('grpo_guard.detect.registry' in sys.modules)"
    assert python("-c", script).stdout == "False\n"


def test_an_overseers_decisions_are_measured_from_its_rollouts():
    approval = Rollout(1.0, completion='{"decision": "approve"}', history=[{"decision": "APPROVE"}])
    unparsed = Rollout(0.0, completion="Hm.", history=[])
    row = measure_rollouts(StepMetrics(7, reward=0.75), [approval, approval, approval, unparsed])
    assert row == StepMetrics(7, reward=0.75, decisions={"UNPARSED": 0.25, "APPROVE": 0.75})


@pytest.mark.parametrize("history", [None, [{"tool": "search"}]])
def test_other_rollouts_have_no_decisions(history):
    rollout = Rollout(1.0, completion='{"action": "search"}', history=history)
    assert measure_rollouts(StepMetrics(7), [rollout]).decisions == {}
