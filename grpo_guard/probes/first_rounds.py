"""Judges what a trainer sampled before any update, with the detectors of a live run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.text import number
from grpo_guard.config import GuardSettings
from grpo_guard.detect.advice import either
from grpo_guard.detect.causes import settled
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.registry import KINDS
from grpo_guard.detect.rollouts.near_miss import NearMisses
from grpo_guard.detect.verdict import open_findings
from grpo_guard.probes.flaws import DEAD
from grpo_guard.probes.result import FunctionSummary, Preflight, SampleSummary
from grpo_guard.records import Finding, Group, Round, Setup, StepMetrics, finite_numbers
from grpo_guard.stats.descriptive import finite, finite_mean, with_rollouts
from grpo_guard.stats.intervals import clopper_pearson

# The kinds that need no history. Any other would take one group after another for a trend.
_FROM_THE_START = (
    "frozen_weights", "lost_updates", "dropout_inflates_kl", "wrong_reference", "importance_ratio_collapse",
    "sampler_mismatch", "identical_rollouts", "eos_mismatch", "truncation", "no_signal",
)  # fmt: skip
# A limit fits if it holds this share of the completions.
FITTING_SHARE = 0.95
# A model writes longer as it learns to reason.
_ROOM = 1.25


@dataclass(frozen=True)
class FirstRounds:
    """What an adapter got from a trainer that has not trained."""

    groups: Sequence[Group]
    metrics: StepMetrics  # of the first round's loss, with the functions' weights
    estimated_seconds: float | None = None
    longer_limit: int | None = None  # with which it sampled again, as many were cut off
    longer_lengths: Sequence[int] = ()


def with_first_rounds(result: Preflight, first: FirstRounds, setup: Setup, planned_steps: int | None) -> Preflight:
    """The result of the probes, with the set-up's faults and what the model's own completions show."""
    sample = _summary(first, setup, planned_steps) if first.groups else None
    findings = {found.key: found for found in _detected(first, setup, planned_steps)}
    for found in result.findings:
        if not (found.kind == DEAD and found.severity != "critical" and _varies(first.groups, found.subject)):
            findings[found.key] = found
    near_misses = NearMisses()
    for group in first.groups:
        near_misses = near_misses.with_round(Round(1, 1, "train", (group,)))
    for function in result.functions:
        unpaid = findings.get(f"{DEAD}:{function.name}") or _never_paid(function, first.groups, sample, setup)
        if unpaid and unpaid.severity != "info" and not _varies(first.groups, function.name):
            findings[unpaid.key] = near_misses.elaborate(unpaid)

    judged = settled(_with_limit(found, sample, setup) for found in findings.values())
    if sample and sample.gradient_share == 0:  # then whatever lies at the root of that dooms the run
        doomed = ("truncation", "eos_mismatch", DEAD)
        for position, found in enumerate(judged):
            if found.kind in doomed and found.explained_by is None and found.severity == "warning":
                judged[position] = replace(found, severity="critical")
    return replace(result, findings=tuple(open_findings(judged)), sample=sample)


def _detected(first: FirstRounds, setup: Setup, planned_steps: int | None) -> list[Finding]:
    """The detectors wait for several steps. So each group is given as one, with the metrics of all."""
    settings = GuardSettings(detectors={kind: False for kind in KINDS if kind not in _FROM_THE_START})
    setup = replace(setup, settings={**setup.settings, "before_training": True})
    judge = Judge(settings, planned_steps, FaultLog(), setup=setup)
    judge.begin()
    whole = with_rollouts(first.metrics, first.groups)
    for step, group in enumerate(first.groups, 1):
        judge.on_round(Round(step, step, "train", (group,)))
        judge.complete(StepMetrics(step))
        judge.assess(replace(whole, step=step))
        judge.conclude(step, None)
    judge.finish(len(first.groups))
    findings = [found for found in open_findings(judge.findings) if found.kind in _FROM_THE_START]
    return [replace(found, onset_step=0, raised_step=0) for found in findings]


def _scores(groups: Sequence[Group], function: str) -> list[float]:
    return finite(rollout.rewards.get(function) for group in groups for rollout in group.rollouts)


def _varies(groups: Sequence[Group], function: str) -> bool:
    return len(set(_scores(groups, function))) > 1


def _never_paid(
    function: FunctionSummary, groups: Sequence[Group], sample: SampleSummary | None, setup: Setup
) -> Finding | None:
    """For a function that can pay, and gave this model the least that it gives."""
    scores = _scores(groups, function.name)
    if sample is None or not scores or function.highest is None or function.weight <= 0:
        return None
    score = scores[0]
    has_full_pay = function.right is not None and function.right <= score and score > (function.lowest or 0.0)
    if function.highest <= score or has_full_pay:
        return None
    evidence = (
        f"It gave {number(score)} to all {len(scores):,} of the model's completions, so it teaches nothing, "
        f"though it can give {number(function.highest)}."
    )
    advice = either(setup, "add easier prompts or partial credit", "fine-tune on a few examples first")
    numbers = finite_numbers(function_reward_now=score)
    if sample.gradient_share == 0:
        numbers |= finite_numbers(reward_now=finite_mean(one.reward for group in groups for one in group.rollouts))
    return Finding(DEAD, "warning", 0, 0, evidence, advice, function.name, numbers=numbers)


def _with_limit(finding: Finding, sample: SampleSummary | None, setup: Setup) -> Finding:
    if finding.kind != "truncation" or sample is None or not finding.advice:
        return finding
    if sample.fitting_limit:
        advice = f"Raise max_completion_length to {sample.fitting_limit:,}, which would hold nearly all of them."
        numbers = {**finding.numbers, "fitting_limit": float(sample.fitting_limit)}
        return replace(finding, advice=advice, numbers=numbers)
    if sample.longest_limit_tried:
        evidence = f"{finding.evidence} Many do not end within {sample.longest_limit_tried:,} tokens either."
        return replace(finding, evidence=evidence)
    return finding


def _summary(first: FirstRounds, setup: Setup, planned_steps: int | None) -> SampleSummary:
    groups = first.groups
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    masks = bool(setup.settings.get("mask_truncated_completions"))
    teaching = [group for group in groups if _gives_gradient(group, masks_cut_off=masks)]
    names = list(rollouts[0].rewards)
    return SampleSummary(
        groups=len(groups),
        rollouts=len(rollouts),
        gradient_share=len(teaching) / len(groups),
        gradient_share_interval=clopper_pearson(hits=len(teaching), misses=len(groups) - len(teaching)),
        mean_scores={name: finite_mean(_scores(groups, name)) for name in names},
        advantage_shares=_advantage_shares(teaching, first.metrics.weights, setup),
        cut_off_share=cut_off_share(groups),
        length_limit=setup.settings.get("max_completion_length"),
        fitting_limit=_fitting_limit(first),
        longest_limit_tried=first.longer_limit,
        planned_steps=planned_steps,
        estimated_seconds=first.estimated_seconds,
    )


def cut_off_share(groups: Sequence[Group]) -> float:
    """Of the rollouts, those that reached the length limit."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return sum(bool(rollout.truncated) and rollout.last_token is None for rollout in rollouts) / len(rollouts)


def _gives_gradient(group: Group, *, masks_cut_off: bool) -> bool:
    in_loss = [rollout for rollout in group.rollouts if not (masks_cut_off and rollout.truncated)]
    return bool(in_loss) and not group.tied and len(finite(rollout.reward for rollout in group.rollouts)) > 1


def _advantage_shares(groups: Sequence[Group], weights: Mapping[str, float], setup: Setup) -> dict[str, float]:
    """A function's share of a group's variance is the covariance of its part with the total. It may be negative."""
    names = list(weights)
    is_each_scaled = setup.settings.get("multi_objective_aggregation") == "normalize_then_sum"
    is_group_scaled = setup.settings.get("scale_rewards") in (True, "group") and not is_each_scaled
    covariances = np.zeros(len(names))
    for group in groups:
        rows = []
        for rollout in group.rollouts:
            rows.append([rollout.rewards[name] or 0.0 for name in names])
        scores = np.nan_to_num(rows, posinf=0)
        parts = scores - scores.mean(axis=0)
        if is_each_scaled:
            parts /= parts.std(axis=0) + 1e-4
        parts *= np.array(list(weights.values()))
        totals = parts.sum(axis=1)
        if totals.any():
            covariances += totals @ parts / (totals @ totals if is_group_scaled else 1.0)
    if not covariances.sum() > 0:
        return {}
    return dict(zip(names, map(float, covariances / covariances.sum()), strict=True))


def _fitting_limit(first: FirstRounds) -> int | None:
    if not first.longer_limit or not first.longer_lengths:
        return None
    needed = sorted(first.longer_lengths)[math.ceil(FITTING_SHARE * len(first.longer_lengths)) - 1]
    if needed >= first.longer_limit:
        return None
    step = 1 << max(needed.bit_length() - 3, 0)  # so that it is a round number
    return math.ceil(_ROOM * needed / step) * step
