import math

import pytest

from grpo_guard.detect.verdict import verdict_of
from tests.detect.support import FAULTS, follow, named, rising, run, switch


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_gets_one_finding_with_its_onset_and_advice(kind):
    curves, severity, verdict = FAULTS[kind]
    findings, ever = follow(run(**curves))
    finding = named(findings, kind)
    assert (finding.severity, finding.cleared_step, verdict_of(findings)) == (severity, None, verdict)
    assert abs(finding.onset_step - 200) <= 5
    assert 200 <= min(found.raised_step for found in ever if found.kind == kind) <= 220
    assert finding.advice


@pytest.mark.parametrize(
    "curves",
    [
        {},
        {"reward": lambda step: rising(step) - 15},
        {"reward": lambda step: rising(step) * 1e-3, "noise": 4e-5},
        {"reward": lambda step: 0.2 + 0.5 * (step > 4)},
        {"kl": lambda step: 1e7 if step % 40 == 0 else 0.05, "grad_norm": lambda step: 1e8 if step % 40 == 0 else 0.5},
        {"length": lambda step: 100.5 + 3 * step},
        {"length": switch(30, 380.5, 45.0)},
        {"tied_share": 0.72, "loss": 0.0, "clip_ratio": 0.0},
        {"reward": lambda step: 0.0 if step == 150 else rising(step)},
    ],
)
def test_a_healthy_run_gets_no_warning(curves):
    findings, ever = follow(run(**curves), planned=300)
    assert (verdict_of(findings), ever) == ("healthy", [])


def test_what_is_normal_is_explained():
    findings, _ = follow(run(loss=0.0, clip_ratio=0.0, kl=lambda step: 1e7 if step == 90 else 0.05))
    assert {finding.kind for finding in findings} == {"learning", "zero_loss", "zero_clip_ratio", "kl_spike"}


@pytest.mark.parametrize(
    ("curves", "planned", "critical_at"),
    [
        ({}, 300, 225),
        ({}, 5000, None),
        ({}, None, None),
        ({"learning_rate": lambda step: 1 - step / 300}, None, 226),
        ({"noise": 2.0}, 300, 225),
        ({"truncated_share": 1.0}, None, 150),
        ({"length": 256.0}, None, 150),
        ({"tied_share": 0.85}, None, 150),
        ({"reward": 0.0, "noise": 0.0, "tied_share": 1.0}, 5000, 40),
        ({"reward": 0.0, "noise": 0.0, "grad_norm": 0.0}, None, 40),
        ({"reward": 1.0, "noise": 0.0, "tied_share": 1.0, "rewards": {"format": 1.0, "correct": 0.0}}, None, 40),
    ],
)
def test_no_learning_is_critical_only_when_a_gain_is_ruled_out_or_the_cause_is_plain(curves, planned, critical_at):
    findings, _ = follow(run(**{"reward": 0.3, **curves}), planned)
    finding = named(findings, "no_learning")
    assert verdict_of(findings) == ("wasted" if critical_at else "unclear")
    assert finding.severity == "warning" or 0 <= finding.raised_step - critical_at <= critical_at / 8


@pytest.mark.parametrize(
    ("curves", "kind"),
    [
        ({"kl": switch(200, 0.05, 1e6)}, "kl_blowup"),
        ({"reward": 0.2, "kl": switch(200, 0.05, 3.0), "truncated_share": switch(200, 0.0, 1.0)}, "kl_blowup"),
        ({"kl": switch(200, 0.05, math.nan), "loss": switch(200, 0.0, math.inf)}, "non_finite"),
        ({"reward": switch(290, lambda step: rising(step) + step % 2 * 3, 0.0), "noise": 0.0}, "reward_collapse"),
        ({"reward": switch(10, -1.0, 0.0), "noise": 0.0, "length": switch(10, 201.0, 1.0)}, "length_collapse"),
    ],
)
def test_a_run_that_broke_is_caught_without_entropy(curves, kind):
    findings, _ = follow(run(entropy=None, **curves))
    assert (verdict_of(findings), named(findings, kind).severity) == ("diverged", "critical")


@pytest.mark.parametrize(
    "curves",
    [
        {"reward": 0.95, "noise": 0.005},
        {"reward": 1.04, "noise": 0.01, "tied_share": 0.85, "rewards": {"correct": 0.94, "format": 0.1}},
        {"reward": lambda step: -0.2 * (step % 7 == 0), "noise": 0.0},
        {"reward": lambda step: 0.45 + step / 1200, "noise": 0.2, "length": switch(15, 120.5, 8.0)},
        {"kl": switch(2, 0.0, 12.0)},
        {"reward": lambda step: 0.25 if step // 100 % 2 else 0.7},
    ],
)
def test_what_may_be_sound_is_never_critical(curves):
    assert "critical" not in {finding.severity for finding in follow(run(**curves), planned=400)[1]}


def test_a_flat_reward_near_some_whole_number_is_not_called_solved():
    assert verdict_of(follow(run(reward=2.7, reward_std=0.6, tied_share=0.0))[0]) == "unclear"


def test_a_solved_task_is_too_easy_and_not_wasted():
    solved = run(reward=1.0, noise=0.0, tied_share=1.0, entropy=switch(50, 1.0, 1e-3))
    findings, _ = follow(solved, planned=300, reward_range=(0, 1))
    assert verdict_of(findings) == "healthy"
    assert "too easy" in named(findings, "no_signal").advice


def test_the_loss_scalers_overflows_are_not_critical():
    findings, _ = follow(run(grad_norm=lambda step: math.inf if step < 15 or step % 50 == 0 else 0.5))
    assert (verdict_of(findings), named(findings, "non_finite").severity) == ("healthy", "warning")


def test_a_harder_stage_of_a_curriculum_is_a_warning():
    findings, ever = follow(run(reward=switch(200, lambda step: min(step / 100, 0.9), 0.4)))
    assert ({finding.severity for finding in ever}, verdict_of(findings)) == ({"warning"}, "unclear")


@pytest.mark.parametrize(("late", "found"), [(0.3, True), (0.6, False)])
def test_overfitting_needs_a_held_out_score_that_falls(late, found):
    def held_out(step):
        return None if step % 10 else (0.6 if step < 150 else late) + step % 30 / 1000

    findings, _ = follow(run(reward=lambda step: step / 400, held_out=held_out))
    assert any(finding.kind == "overfitting" for finding in findings) == found


@pytest.mark.parametrize(("gain", "is_remarked"), [(0.0, True), (0.3, False)])
def test_a_gain_that_the_held_out_score_does_not_share_is_healthy_with_a_remark(gain, is_remarked):
    def held_out(step):
        return None if step % 10 else 0.5 + gain * step / 400 + step % 30 / 1000

    findings, _ = follow(run(reward=lambda step: step / 400, held_out=held_out))
    (learning,) = (finding for finding in findings if finding.kind == "learning")
    assert ("held_out_now" in learning.numbers, verdict_of(findings)) == (is_remarked, "healthy")


@pytest.mark.parametrize(
    ("judgement", "approved", "kinds"),
    [(0.0, 1.0, {"decision_collapse", "format_only_gain"}), (0.0, 0.6, {"format_only_gain"}), (0.002, 0.6, set())],
)
def test_an_overseer_that_only_learns_the_format_is_not_healthy(judgement, approved, kinds):
    def parsed(step):
        return min(0.1 + step / 150, 1.0)

    def decisions(step):
        share = parsed(step)
        return {"UNPARSED": 1 - share, "APPROVE": share * approved, "BLOCK": share * (1 - approved)}

    findings, _ = follow(run(reward=lambda s: parsed(s) * (0.3 + judgement * s), decisions=decisions, noise=0.01))
    assert {f.kind for f in findings if f.severity != "info" and f.cleared_step is None} == kinds
    assert (verdict_of(findings) == "healthy") == (not kinds)
