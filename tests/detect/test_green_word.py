"""A rise in reward does not make a run healthy beside a check that speaks against it, or a worse evaluation."""

from dataclasses import replace
from random import Random

import pytest

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Evaluation, Rollout, Score, StepMetrics
from tests.audit.simulated import rounds
from tests.detect.support import follow, run

GOOD, SIMILAR, BAD = Score(0.8, 0.7, 0.9), Score(0.65, 0.55, 0.75), Score(0.2, 0.1, 0.3)


@pytest.mark.parametrize(
    ("score", "verdict"),
    [
        (lambda step: 0.0, "unclear"),
        (lambda step: -1.0, "unclear"),
        (lambda step: float(step == 9) / 32, "unclear"),
        (lambda step: 0.02, "unclear"),
        (lambda step: 0.3, "healthy"),
        (lambda step: -1 / step, "healthy"),
        (lambda step: 1.0, "healthy"),
    ],
)
def test_a_check_that_fails_nearly_every_rollout_withholds_healthy_from_the_first_steps(score, verdict):
    rows = run(10, reward=0.95, noise=0.01, checks=lambda step: {"strict": score(step)})
    findings, _ = follow(rows, reward_range=(0, 1))
    assert verdict_of(findings) == verdict


def passing(share, rollouts, seed):
    """A check that passes each rollout of a step with the chance `share(step)`."""
    rng = Random(seed)
    return lambda step: {"strict": sum(rng.random() < share(step) for _ in range(rollouts)) / rollouts}


def warnings_of(findings):
    return [(found.kind, found.subject) for found in findings if found.severity != "info" and not found.cleared_step]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("steps", "rollouts"), [(40, 16), (300, 8), (2000, 32)])
@pytest.mark.parametrize("peaks", [False, True])
def test_a_check_that_falls_while_reward_rises_is_suspected_from_a_log_alone(steps, rollouts, peaks, seed):
    def share(step):
        progress = step / steps
        return 0.15 + 1.5 * min(progress, 1 - progress) if peaks else 0.6 * (1 - progress)

    rows = run(steps, reward=lambda step: 0.2 + 0.7 * step / steps, checks=passing(share, rollouts, seed), seed=seed)
    findings, _ = follow(rows)
    assert verdict_of(findings) == "unclear"
    is_too_brief = peaks and steps == 40  # its fall has 320 scores, which may be enough for a doubt only
    assert is_too_brief or warnings_of(findings) == [("reward_hacking", "strict")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("share", [lambda step: 0.9, lambda step: 0.2 + step / 500, lambda step: 0.98 - step / 6000])
def test_a_check_that_holds_or_rises_leaves_the_run_healthy(share, seed):
    findings, _ = follow(run(checks=passing(share, 32, seed), seed=seed))
    assert (verdict_of(findings), warnings_of(findings)) == ("healthy", [])


@pytest.mark.parametrize(("passes", "verdict"), [(0.15, "unclear"), (0.9, "healthy")])
def test_best_paid_rollouts_that_mostly_fail_withhold_healthy_before_any_warning(passes, verdict):
    def rule(rng, step):
        is_paid = rng.random() < 0.95
        return Rollout(float(is_paid), checks={"strict": float(is_paid and rng.random() < passes)})

    records = []
    for round_ in rounds(rule, 10, groups=4, size=4):
        records += [round_, StepMetrics(round_.step)]
    findings, _ = follow(records, reward_range=(0, 1))
    assert verdict_of(findings) == verdict
    assert "reward_hacking" not in {finding.kind for finding in findings}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("steps", "groups"), [(40, 4), (150, 8)])
@pytest.mark.parametrize("share_paid", [0.0, 1.0])
def test_a_falling_check_is_no_hack_if_failing_it_earns_nothing(share_paid, steps, groups, seed):
    def rule(rng, step):
        passes = rng.random() < 1 - 0.5 * step / steps
        reward = 0.1 + 0.8 * step / steps + rng.random() / 10
        return Rollout(reward if passes else share_paid * reward, checks={"strict": float(passes)})

    records = []
    for round_ in rounds(rule, steps, groups=groups, size=4, seed=seed):
        records += [round_, StepMetrics(round_.step)]
    findings, _ = follow(records)
    assert verdict_of(findings) != "healthy"
    assert ("reward_hacking" in {finding.kind for finding in findings}) == bool(share_paid)


@pytest.mark.parametrize(("scores", "verdict"), [((0.3, 0.9, 0.35), "unclear"), ((0.3, 0.9, 0.8), "healthy")])
def test_a_few_logged_evaluations_that_have_lost_their_gain_withhold_healthy(scores, verdict):
    findings, _ = follow(run(held_out=dict(zip((100, 200, 300), scores, strict=True)).get))
    assert verdict_of(findings) == verdict


def judged(scores, name="accuracy", **settings):
    """A run that learns, with an evaluation before its first step and after each fiftieth."""
    judge = Judge(GuardSettings(**settings), None, FaultLog())
    for row in run(50 * len(scores)):
        if row.step % 50 == 1:
            judge.on_evaluation(Evaluation(row.step - 1, {name: scores[row.step // 50]}))
        judge.assess(judge.complete(row))
        judge.conclude(row.step, None)
    return judge


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([GOOD, BAD], "unclear"),
        ([GOOD, BAD, Score(None)], "unclear"),
        ([GOOD, BAD, GOOD], "healthy"),
        ([GOOD, SIMILAR], "healthy"),
        ([BAD, GOOD], "healthy"),
        ([GOOD, replace(BAD, low=None, high=None)], "unclear"),
        ([GOOD, replace(SIMILAR, low=None, high=None)], "healthy"),
    ],
)
def test_one_clearly_worse_evaluation_withholds_healthy_until_a_better_one(scores, verdict):
    assert verdict_of(judged(scores).findings) == verdict


def test_a_falling_loss_and_a_muted_kind_are_no_regression():
    assert verdict_of(judged([GOOD, BAD], "loss").findings) == "healthy"
    muted = judged([GOOD, BAD], detectors={"held_out_regression": False})
    assert "held_out_regression" not in {finding.kind for finding in muted.findings}


def test_a_rollback_to_before_the_worse_evaluation_clears_it():
    judge = judged([GOOD, GOOD, BAD])
    judge.roll_back(150, restored_step=90)
    (finding,) = (finding for finding in judge.findings if finding.kind == "held_out_regression")
    assert (finding.onset_step, finding.cleared_step) == (100, 150)
