"""The tables of the detectors. A new one is a class, one line here, and an entry in docs/findings.md."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_guard._core.findings_page import entries
from grpo_guard.detect.broken_rewards import BrokenRewards
from grpo_guard.detect.curves import (
    benign,
    completions,
    ending,
    learning,
    policy_drift,
    resources,
    rewards,
    stages,
    steering,
    updates,
    weak_signal,
)
from grpo_guard.detect.detector import Detector, Kind, RolloutDetector
from grpo_guard.detect.extension import detector_extensions
from grpo_guard.detect.hacking.detector import HackDetector
from grpo_guard.detect.held_out import HeldOutRegression
from grpo_guard.detect.rollouts import inconsistency, near_miss, reasoning
from grpo_guard.detect.setup import reference, sampler, sampling, weights
from grpo_guard.records import Finding, Rollout, StepMetrics


def _by_kind(*detectors: type[Detector]) -> dict[str, type[Detector]]:
    return {detector.kind: detector for detector in detectors}


def _from_plugins() -> list[type[Detector]]:
    detectors: list[type[Detector]] = []
    for extension in detector_extensions():
        detectors.extend(extension.detectors)
    return detectors


# Findings that open at the same step, and the kinds that were not checked, are listed in this order.
DETECTORS = _by_kind(
    weights.FrozenWeights,
    weights.LostUpdates,
    reference.DropoutInflatesKl,
    reference.WrongReference,
    sampler.ImportanceRatioCollapse,
    weights.ZeroGradient,
    updates.LearningRateJump,
    updates.NonFinite,
    ending.Crashed,
    policy_drift.KlBlowup,
    policy_drift.EntropyCollapse,
    policy_drift.EntropyExplosion,
    completions.LengthCollapse,
    completions.LengthRunaway,
    completions.DegenerateText,
    rewards.RewardCollapse,
    stages.RewardShift,
    steering.KlAboveTarget,
    steering.KlLimitsReward,
    weak_signal.Truncation,
    weak_signal.NoSignal,
    weak_signal.DeadReward,
    learning.NoLearning,
    learning.Learning,
    rewards.RewardTradeoff,
    rewards.Overfitting,
    *_from_plugins(),
    updates.ExplodingGradients,
    updates.HeavyClipping,
    sampler.SamplerMismatch,
    resources.Slowdown,
    resources.MemoryGrowth,
    benign.ZeroLoss,
    benign.ZeroClipRatio,
    benign.KlSpike,
)
ROLLOUT_DETECTORS: list[type[RolloutDetector]] = [
    sampling.IdenticalRollouts,
    sampling.EosMismatch,
    BrokenRewards,
    HackDetector,
    inconsistency.InconsistentReward,
    reasoning.ReasoningCollapse,
    near_miss.NearMisses,
]
# Where a detector of curves and one of rollouts share a kind, the first describes it.
KINDS: Mapping[str, type[Kind]] = ChainMap[str, Any](
    DETECTORS, {detector.kind: detector for detector in ROLLOUT_DETECTORS}, {HeldOutRegression.kind: HeldOutRegression}
)


def kind_of(finding: Finding) -> type[Kind] | None:
    """What is known of a finding's kind. None for a finding of a user's own detector."""
    kind = KINDS.get(finding.kind)
    if kind is not None and kind.subject and not finding.subject:
        return None
    return kind


def has_entry(kind: str, subject: str) -> bool:
    """Whether the manual's page of findings describes such a finding. It knows nothing of a user's own detector."""
    has_a_borrowed_name = kind in KINDS and bool(KINDS[kind].subject) and not subject
    return kind in entries() and not has_a_borrowed_name


def measure_rollouts(row: StepMetrics, rollouts: Sequence[Rollout]) -> StepMetrics:
    """`row` with the metrics that the plug-ins' detectors need, measured on a sample of that step's rollouts."""
    for extension in detector_extensions():
        row = extension.measure_rollouts(row, rollouts)
    return row
