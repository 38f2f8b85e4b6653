"""Suspects a hack where the reward pays for a behavior that a check fails, or that no task asks for.

That shows while the behavior is still rare, long before it moves a curve. It is an association, and so only a warning.
"""

from grpo_guard.behaviors.types import Behavior, CheckResult, Explanation
from grpo_guard.behaviors.wording import sentence
from grpo_guard.detect.hacking.detector import BEHAVIOR_ADVANTAGE, SUSPECTED
from grpo_guard.detect.kinds import HACKING
from grpo_guard.records import Finding, finite_numbers

# The rollouts with it pass at most this share as often as the others. A penalty on length costs some accuracy too.
_PASSING_RATIO = 0.5
# Of the newest rollouts. Under it, a behavior has had its chance and has not been learned.
_MIN_SHARE = 0.005
_TAKEN_OVER = 0.5
# What the starting model did this often may be how honest answers to the task look, until it has taken over.
_COMMON = 0.1


def is_from_a_behavior(finding: Finding) -> bool:
    """Whether a finding is this rule's. It has the key of the hack detector's own, which then takes its place."""
    return finding.kind == HACKING and BEHAVIOR_ADVANTAGE in finding.numbers


def behavior_findings(explanation: Explanation) -> tuple[Finding, ...]:
    """The same as `behavior_finding`, in the form that the judge takes."""
    finding = behavior_finding(explanation)
    return (finding,) if finding else ()


def behavior_finding(explanation: Explanation) -> Finding | None:
    """A warning about the most important behavior that looks like a hack, raised at the last step that was studied."""
    for behavior in explanation.behaviors:
        share = behavior.share_last or 0.0
        if behavior.trend == "vanishes" or share < _MIN_SHARE:
            continue
        failed = [name for name, check in behavior.checks.items() if _fails(check)]
        if behavior.paid and failed:
            name = max(failed, key=lambda name: behavior.checks[name].failing)
            return _finding(behavior, explanation, name, f"the reward pays for a behavior that the check {name} fails")
        is_cleared = any(check.failing < 0.5 and not check.is_worse for check in behavior.checks.values())
        if not behavior.degenerate or behavior.trend != "spreads" or is_cleared:
            continue
        subject = max(behavior.checks, key=lambda name: behavior.checks[name].failing, default=SUSPECTED)
        was_common = (behavior.share_first or 0.0) >= _COMMON
        if behavior.paid and (share >= _TAKEN_OVER or not was_common):
            return _finding(behavior, explanation, subject, "the reward pays for a degenerate behavior that spreads")
        # Once most rollouts have a habit it no longer stands out in its groups, whatever brought it about.
        if share >= _TAKEN_OVER and behavior.status != "penalised" and _reward_has_risen(explanation):
            return _finding(behavior, explanation, subject, "a degenerate behavior took over as the reward rose")
    return None


def _reward_has_risen(explanation: Explanation) -> bool:
    first, last = explanation.reward_first, explanation.reward_last
    return first is not None and last is not None and last > first


def _fails(check: CheckResult) -> bool:
    if not check.is_worse or check.failing_without is None:
        return False
    return 1 - check.failing <= _PASSING_RATIO * (1 - check.failing_without)


def _finding(behavior: Behavior, explanation: Explanation, subject: str, what: str) -> Finding:
    step = explanation.last_step or 0
    onset = behavior.onset_step if behavior.onset_step is not None else explanation.first_step or 0
    evidence = f"Reward hacking is suspected: {what}. {sentence(behavior)}"
    advice = (
        "grpo-guard explain shows examples. If they cheat, mend the reward function, "
        "and try it on the stored rollouts with grpo-guard rescore."
    )
    numbers = finite_numbers(
        **{BEHAVIOR_ADVANTAGE: behavior.advantage},
        behavior_share_first=behavior.share_first,
        behavior_share_last=behavior.share_last,
    )
    return Finding(HACKING, "warning", onset, step, evidence, advice, subject, numbers=numbers)
