"""A rise in reward does not make a run healthy beside a check that nothing passes, or a worse evaluation."""

from dataclasses import replace

import pytest

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Evaluation, Score
from tests.detect.support import follow, run

GOOD, SIMILAR, BAD = Score(0.8, 0.7, 0.9), Score(0.65, 0.55, 0.75), Score(0.2, 0.1, 0.3)


@pytest.mark.parametrize(
    ("score", "verdict"),
    [
        (lambda step: 0.0, "unclear"),
        (lambda step: -1.0, "unclear"),
        (lambda step: float(step == 9) / 32, "healthy"),
        (lambda step: -1 / step, "healthy"),
        (lambda step: 1.0, "healthy"),
    ],
)
def test_a_check_that_has_failed_every_rollout_withholds_healthy_from_the_first_steps(score, verdict):
    rows = run(10, reward=0.95, noise=0.01, checks=lambda step: {"strict": score(step)})
    findings, _ = follow(rows, reward_range=(0, 1))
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
        ([GOOD, replace(BAD, low=None, high=None)], "healthy"),
    ],
)
def test_one_clearly_worse_evaluation_withholds_healthy_until_a_better_one(scores, verdict):
    assert verdict_of(judged(scores).findings) == verdict


def test_a_falling_loss_and_a_muted_kind_are_no_regression():
    assert verdict_of(judged([GOOD, BAD], "loss").findings) == "healthy"
    assert verdict_of(judged([GOOD, BAD], detectors={"held_out_regression": False}).findings) == "healthy"


def test_a_rollback_to_before_the_worse_evaluation_clears_it():
    judge = judged([GOOD, GOOD, BAD])
    judge.roll_back(150, restored_step=90)
    (finding,) = (finding for finding in judge.findings if finding.kind == "held_out_regression")
    assert (finding.onset_step, finding.cleared_step) == (100, 150)
