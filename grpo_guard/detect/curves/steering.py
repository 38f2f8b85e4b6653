"""What a KL target costs, and when steering cannot reach it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import Detector
from grpo_guard.detect.run_stats import MOVED, RunStats
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats.series import Series

# KL must stay out of the controller's band for so long that its first overshoot is no finding.
_STEADY_STEPS = 25
_STEADY_SHARE = 0.8


@dataclass(frozen=True)
class KlAboveTarget(Detector):
    """Steering does not bring KL down to its target.

    Numbers: `kl_now`, `target_kl`, `beta`.
    """

    kind = "kl_above_target"

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        target = stats.context.target_kl
        log_kl = stats.series("kl")
        if not target or not log_kl or not _has_been_steering(stats):
            return
        band = math.log(target * MOVED)
        if sum(value > band for value in log_kl.values[-_STEADY_STEPS:]) < _STEADY_SHARE * _STEADY_STEPS:
            return
        kl = math.exp(log_kl.typical(_STEADY_STEPS))
        log_beta = stats.series("beta", 1)
        beta = math.exp(log_beta.values[-1]) if log_beta else None
        evidence = f"KL has stayed above its target of {target:g}, at a median of {kl:.3g}"
        if beta:
            evidence += f", with beta at {beta:.3g}"
        evidence += ". That alone stops no run."
        remedies = either(stats.setup, "otherwise lower {learning_rate}", "widen beta_range")
        advice = f"If the run is going well, raise target_kl. {remedies}"
        numbers = finite_numbers(kl_now=kl, target_kl=target, beta=beta)
        yield self.finding(stats, "warning", log_kl.since(band, above=True), evidence, advice, numbers)


def _has_been_steering(stats: RunStats) -> bool:
    """False while a person holds beta, and until steering has had its time with a target that they have set."""
    set_at = stats.curves.commanded.get("target_kl")
    return not stats.curves.beta_is_held and (set_at is None or stats.step - set_at >= 2 * _STEADY_STEPS)


def _has_levelled_off(stats: RunStats, reward: Series) -> bool:
    """A quick rise shows over a short stretch, and a slow one over a long."""
    if len(reward.steps) < 2 * _STEADY_STEPS:
        return False
    for rounds in (_STEADY_STEPS, min(reward.count // 2, len(reward.steps))):
        rise = stats.change_across(reward.steps[-rounds])
        if rise is None or rise.is_hinted:
            return False
    return True


@dataclass(frozen=True)
class KlLimitsReward(Detector):
    """Reward has stopped rising with KL at its target, where steering holds it by force.

    It is a note if the run has learned and kept its gain, and otherwise a warning.

    Numbers: `target_kl`, `beta_before`, `beta_now`, `reward_before`, `reward_now`.
    """

    kind = "kl_limits_reward"
    subject = "reward"
    symptoms = ("no_learning",)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        target = stats.context.target_kl
        log_kl = stats.series("kl", _STEADY_STEPS)
        log_beta = stats.series("beta", _STEADY_STEPS)
        if not target or not log_kl or not log_beta or not stats.reward or stats.fall or stats.may_be_solved:
            return
        if not _has_been_steering(stats):
            return
        kl = math.exp(log_kl.typical(_STEADY_STEPS))
        first_beta = math.exp(log_beta.head[0])
        beta = math.exp(log_beta.typical(_STEADY_STEPS))
        if not target / MOVED < kl < target * MOVED**2 or beta < MOVED * first_beta:
            return
        if not stats.decline and not _has_levelled_off(stats, stats.reward):
            return

        evidence = (
            f"The KL target is what holds reward down. To keep KL near {target:g}, the guard has raised beta from "
            f"{first_beta:.3g} to {beta:.3g}, and reward "
        )
        numbers = finite_numbers(target_kl=target, beta_before=first_beta, beta_now=beta, reward_now=stats.reward_now)
        if stats.decline:
            evidence += f"has gone back from {stats.decline.before:.3g} to {stats.decline.after:.3g}."
            numbers |= finite_numbers(reward_before=stats.decline.before, reward_now=stats.decline.after)
        else:
            evidence += f"has levelled off at {stats.reward_now:.3g}."
        severity: Severity = "info" if stats.has_gained and not stats.decline else "warning"
        onset = log_beta.since(math.log(MOVED * first_beta), above=True)
        yield self.finding(stats, severity, onset, evidence, "For more reward, raise target_kl.", numbers)
