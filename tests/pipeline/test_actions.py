import math
from dataclasses import replace
from statistics import median

import numpy as np
import pytest

from grpo_guard.detect.registry import DETECTORS
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.ingest.log import read_log
from grpo_guard.records import Action, Setup, StepMetrics
from tests.detect.support import follow, named
from tests.pipeline.support import live_pipeline
from tests.support import rows, shared


def runs_with_kl(verdict):
    labels = rows(shared("public-runs/labels.jsonl"))
    files = [label["file"] for label in labels if label["has_kl"] and label["verdict"] == verdict]
    return {name[:6]: list(read_log(shared(f"public-runs/{name}")).steps()) for name in files}


def replay(steps, **settings):
    """The first stop or rollback, and the kinds seen until then. Muting a kind must not keep the guard from acting."""
    pipeline, _, faults = live_pipeline(
        detectors=dict.fromkeys(DETECTORS.keys() - {"kl_above_target"}, False), **settings
    )
    kinds = set()
    for row in steps:
        outcome = pipeline.step(row)
        assert faults.entries() == ()
        kinds |= {finding.kind for finding in outcome.changes}
        for action in outcome.decision.actions:
            if action.kind in ("stop", "rollback"):
                return action, kinds
    return None, kinds


def run(kls, reward=lambda step: 1.0, entropy=lambda step: 1.0, beta=lambda step: 0.04):
    noise = np.random.default_rng(0).normal(0, 0.05, len(kls) + 1)
    return [
        StepMetrics(step, reward=reward(step) + noise[step], kl=kl, entropy=entropy(step), beta=beta(step))
        for step, kl in enumerate(kls, 1)
    ]


def falls_after(last_good):
    return lambda step: 1.0 if step <= last_good else 0.3


@pytest.mark.parametrize("spike", [[1e7], [math.inf] * 2, [50.0] * 4, [math.nan] * 30])
def test_a_kl_spike_does_not_stop_the_run(spike):
    assert replay(run([0.05] * 30 + spike + [0.05] * 30), target_kl=0.05) == (None, set())


def test_a_steady_kl_above_target_is_a_warning():
    assert replay(run([min(0.01 * step, 0.9) for step in range(2_000)]), target_kl=0.05) == (None, {"kl_above_target"})


def test_a_task_that_is_solved_fast_is_not_stopped():
    steps = run([0.0] + [2.5] * 200, lambda step: min(step / 8, 1), lambda step: 2.7 * 0.8**step)
    assert replay(steps, target_kl=0.05)[0] is None


def test_harder_prompts_under_a_steady_high_kl_do_not_stop_the_run():
    assert replay(run([0.05] * 40 + [0.5] * 200, falls_after(150)), target_kl=0.05)[0] is None


@pytest.mark.parametrize(
    ("steps", "evidence"),
    [
        (run([0.05] * 50 + [0.3] * 20, falls_after(50)), "reward fell"),
        (run([0.05] * 50 + [0.3] * 20, entropy=lambda step: 1.0 if step <= 50 else 1e-3), "entropy collapsed"),
        (run([0.05] * 50 + [5.0] * 20), "leapt"),
        (run([0.05] * 50 + [math.inf] * 20), "leapt"),
    ],
)
def test_a_blow_up_is_stopped_within_six_steps(steps, evidence):
    stop, _ = replay(steps, target_kl=0.05)
    assert 50 < stop.step <= 56
    assert evidence in stop.reason


def test_a_slow_blow_up_is_stopped_too():
    stop, _ = replay(run([0.05 * 1.02**step for step in range(400)]), target_kl=0.05)
    assert "lost touch" in stop.reason


def test_a_reward_collapse_alone_acts_only_with_rollback():
    steps = run([None] * 80, falls_after(50))
    assert replay(steps)[0] is None
    assert replay(steps, rollback="memory")[0].kind == "rollback"
    assert "No state from before the trouble" in replay(steps, rollback="checkpoint")[0].reason


def test_reward_given_up_to_a_higher_beta_is_not_rolled_back():
    steps = run([0.3] * 50 + [0.1] * 50, falls_after(50), beta=lambda step: 0.04 * 1.05**step)
    assert replay(steps, target_kl=0.1, rollback="memory")[0] is None


def test_a_collapse_that_brings_kl_down_by_itself_is_not_put_down_to_steering():
    steps = run([0.1] * 50 + [0.04] * 20, falls_after(50), beta=lambda step: 0.04 + 0.01 * (step % 2))
    assert replay(steps, target_kl=0.1, rollback="memory")[0].kind == "rollback"


def every(iterations, steps):
    """Each round is trained on for several steps, and only the first has a reward."""
    return [row if (row.step - 1) % iterations == 0 else replace(row, reward=None) for row in steps]


def test_a_blow_up_is_stopped_when_a_round_spans_many_steps():
    stop, _ = replay(every(8, run([0.05] * 400 + [0.3] * 80, falls_after(400))), target_kl=0.05)
    assert 400 < stop.step <= 400 + 5 * 8


@pytest.mark.parametrize("iterations", [1, 4])
@pytest.mark.parametrize("seed", range(6))
def test_one_noisy_prompt_a_round_is_never_taken_for_a_collapse(iterations, seed):
    rng = np.random.default_rng(seed)
    rewards = rng.binomial(8, rng.beta(0.8, 0.2, 1_500)) / 8
    steps = every(iterations, [StepMetrics(step, reward=reward, kl=0.2) for step, reward in enumerate(rewards, 1)])
    assert replay(steps, target_kl=0.05, rollback="memory")[0] is None


def test_no_healthy_public_run_is_stopped_or_rolled_back():
    healthy = runs_with_kl("healthy")
    assert len(healthy) == 8
    for name, steps in healthy.items():
        own_target = median(row.kl for row in steps[-len(steps) // 3 :])
        assert replay(steps, target_kl=own_target, rollback="memory")[0] is None, name


def test_with_a_target_of_005_the_diverged_public_runs_stop_and_healthy_ones_get_a_warning_at_most():
    for name, steps in runs_with_kl("diverged").items():
        assert replay(steps, target_kl=0.05)[0].step <= len(steps) / 2, name
    results = {name: replay(steps, target_kl=0.05) for name, steps in runs_with_kl("healthy").items()}
    assert {stop for stop, _ in results.values()} == {None}


def test_the_finding_that_stops_a_run_gives_its_evidence_as_numbers():
    pipeline, judge, _ = live_pipeline(target_kl=0.05)
    steps = run([0.05] * 50 + [0.3] * 20, falls_after(50))
    stops = (pipeline.step(row).decision.orders.stop for row in steps)
    stop = next(filter(None, stops))
    (finding,) = [finding for finding in judge.findings if finding.severity == "critical"]
    expected = {"kl_now": 0.3, "threshold": 0.15, "target_kl": 0.05, "reward_before": 1.0, "reward_now": 0.3}
    assert (finding.kind, finding.evidence) == ("kl_blowup", stop)
    assert finding.numbers == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("of_a_round", [{"reward": 0.5}, {"length": 9.0}])
@pytest.mark.parametrize("iterations", [1, 3])
def test_vetoes_in_five_rounds_stop_a_run_whichever_metric_marks_a_round(of_a_round, iterations):
    pipeline, _, _ = live_pipeline()
    for step in range(1, 30):
        pipeline.add(Action("veto", step, ""))
        if pipeline.step(StepMetrics(step, **of_a_round if (step - 1) % iterations == 0 else {})).decision.orders.stop:
            break
    assert step == 4 * iterations + 1


def test_the_finding_that_stops_a_run_is_shown_although_it_was_muted():
    pipeline, judge, _ = live_pipeline(target_kl=0.05, detectors={"kl_blowup": False})
    assert any(pipeline.step(row).decision.orders.stop for row in run([0.05] * 50 + [5.0] * 20))
    assert verdict_of(judge.findings) == "diverged"


def thrashing(rate, seed, swing=0.5):
    """From step 41 the learning rate is `rate`, and reward swings by that much around its level, under a held KL."""
    rng = np.random.default_rng(seed)
    steps = [replace(row, learning_rate=1e-3) for row in run([0.3] * 40)]
    for step in range(41, 90):
        kl = rng.uniform(0.7, 0.9) if swing else 0.3
        steps.append(StepMetrics(step, reward=1 + rng.normal(0, swing + 0.05), kl=kl, learning_rate=rate))
    return steps


@pytest.mark.parametrize("rate", [0.02, 0.3])
@pytest.mark.parametrize("seed", range(5))
def test_a_learning_rate_that_jumps_and_throws_the_policy_about_is_named_within_ten_steps(rate, seed):
    stop, _ = replay(thrashing(rate, seed), target_kl=0.3)
    assert 41 < stop.step <= 51
    assert "learning rate jumped" in stop.reason


def test_a_learning_rate_that_jumps_and_harms_nothing_or_warms_up_stops_no_run():
    assert replay(thrashing(0.02, 0, swing=0), target_kl=0.3, rollback="memory")[0] is None
    warming = [replace(row, learning_rate=1e-9 * 1.5**row.step) for row in run([0.3] * 40)]
    assert "learning_rate_jump" not in {finding.kind for finding in follow(warming)[1]}


def test_a_higher_learning_rate_that_pays_or_that_a_resume_sets_stops_no_run():
    steps = run([0.04] * 100 + [0.13] * 60, lambda step: min(max((step - 100) / 20, 0.0), 1.0))
    steps = [replace(row, learning_rate=1e-6 if row.step <= 100 else 1e-5) for row in steps]
    assert replay(steps, target_kl=0.05)[0] is None

    pipeline, judge, _ = live_pipeline(target_kl=0.05)
    for row in steps:
        pipeline.step(row)
        if row.step == 100:
            judge.on_resume()
    assert "learning_rate_jump" not in {finding.kind for finding in judge.findings}


def test_a_blow_up_that_steering_holds_under_the_limit_is_stopped():
    steps = run([0.05] * 50 + [0.12] * 20, falls_after(50), beta=lambda step: 0.04 * 1.5 ** max(step - 50, 0))
    stop, _ = replay(steps, target_kl=0.05)
    assert stop.step <= 58
    assert "the guard raised beta" in stop.reason


def test_beta_is_not_steered_against_a_wrong_reference():
    pipeline, judge, _ = live_pipeline(Setup("trl", None, {"layer_dropout": 0.0}), target_kl=0.05)
    orders = [pipeline.step(replace(row, learning_rate=1e-3)).decision.orders for row in run([2.0] * 60)]
    assert named(judge.findings, "wrong_reference").raised_step == 1
    assert {(order.beta, order.stop) for order in orders} == {(0.04, None)}


@pytest.mark.parametrize(("late_reward", "severity"), [(1.0, "info"), (0.6, "warning")])
def test_a_target_that_holds_reward_down_is_said_to(late_reward, severity):
    def reward(step):
        return min(step / 40, 1.0) if step <= 60 else late_reward

    steps = run([0.2] * 60 + [0.1] * 90, reward, beta=lambda step: 0.04 if step <= 60 else 0.4)
    findings, ever = follow(steps, target_kl=0.1, rollback="memory", reward_range=(0, 2))
    assert (named(findings, "kl_limits_reward").severity, verdict_of(findings)) == (severity, "healthy")
    assert "critical" not in {finding.severity for finding in ever}


def test_a_users_detector_changes_no_built_in_finding_of_a_long_run():
    steps = run([0.05] * 1_600, lambda step: min(step / 100, 1.0))
    changes = []
    for detectors in ({}, {"mine": lambda rows: None}):
        pipeline, _, _ = live_pipeline(detectors=detectors)
        changes.append([finding for row in steps for finding in pipeline.step(row).changes])
    assert changes[0] == changes[1] != []
