"""A trained model that is clearly worse than the starting one on held-out prompts, which rules out `healthy`."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean, stdev

from grpo_guard.detect.detector import Kind
from grpo_guard.records import LARGEST_REWARD, Finding, Group, Score, finite_numbers
from grpo_guard.stats.intervals import CONFIDENCE, clopper_pearson

_COMPARISON = "held-out comparison"  # the subject of the finding that rests on one
# With fewer, a t interval rests on an assumed shape and not on the data.
MIN_PROMPTS = 10
# Scores are float32, and a change within their rounding is none.
_ROUNDING = 1e-6

_Pairs = Sequence[tuple[float, float]]  # each prompt's mean score, of the starting and of the trained model


class HeldOutRegression(Kind):
    """A held-out score is clearly under the starting model's: in the run's evaluations, or in `compare_held_out`.

    Numbers: `held_out_before` and `held_out_now`. Of a comparison also `prompts` and `prompts_lower`.
    """

    kind = "held_out_regression"
    subject = "evaluations"

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True


@dataclass(frozen=True)
class Comparison:
    """One line of `held_out.jsonl`: the starting and the trained model's answers to the same prompts."""

    step: int
    started_at: datetime  # of the attempt whose weights these were; a later resume makes the comparison stale
    reward_functions: tuple[str, ...]  # those whose weighted sum is each rollout's reward
    start: tuple[Group, ...]
    trained: tuple[Group, ...]
    checks: tuple[str, ...] = ()  # those that scored the rollouts too
    samples: int = 0  # rollouts for each prompt
    seed: int = 0
    unverified: bool = False  # whether the answers came from a server or engine whose weights nobody has checked
    error: str | None = None  # why there are no groups


def evaluation_findings(name: str, first: Score, latest: Score, step: int) -> tuple[Finding, ...]:
    """A warning if a score's whole 95% interval lies under that of its first evaluation. It needs no trend."""
    if first.value is None or first.low is None or latest.value is None or latest.high is None:
        return ()
    is_clearly_worse = first.low - latest.high > _ROUNDING * abs(first.value)
    if not is_clearly_worse:
        return ()
    evidence = (
        f"The model has got worse on held-out prompts: {name} is {latest.value:.3g} at step {step:,}, "
        f"and was {first.value:.3g} at the first evaluation. Their 95% intervals do not overlap."
    )
    advice = "See what the reward pays for with grpo-guard explain, and keep an earlier checkpoint."
    numbers = finite_numbers(held_out_before=first.value, held_out_now=latest.value)
    kind, subject = HeldOutRegression.kind, HeldOutRegression.subject
    return (Finding(kind, "warning", step, step, evidence, advice, subject, numbers=numbers),)


def is_from_a_comparison(finding: Finding) -> bool:
    """Whether a finding is that of `comparison_finding`."""
    return (finding.kind, finding.subject) == (HeldOutRegression.kind, _COMPARISON)


def comparison_finding(
    comparisons: Iterable[Comparison], trained_prompts: Collection[str | None] = ()
) -> Finding | None:
    """A warning if any comparison finds the trained model clearly worse, by its reward or by a check.

    The prompts whose ids are in `trained_prompts` are left out, as they are from a pack's claim.
    """
    for comparison in comparisons:
        for scorer, pairs in _scores(comparison, trained_prompts):
            if len(pairs) >= MIN_PROMPTS and _has_clearly_fallen(pairs):
                return _finding(comparison.step, scorer, pairs)
    return None


def _scores(comparison: Comparison, trained_prompts: Collection[str | None]) -> Iterator[tuple[str, _Pairs]]:
    for check in (None, *comparison.checks):
        before = _by_prompt(comparison.start, check)
        after = _by_prompt(comparison.trained, check)
        prompts = [prompt for prompt in before if prompt in after and prompt not in trained_prompts]
        pairs = [(before[prompt], after[prompt]) for prompt in prompts]
        yield ", ".join(comparison.reward_functions) if check is None else f"the check {check}", pairs


def _by_prompt(groups: Sequence[Group], check: str | None) -> dict[str | None, float]:
    scores = defaultdict(list)
    for group in groups:
        for rollout in group.rollouts:
            score = rollout.reward if check is None else rollout.checks.get(check)
            if score is not None and abs(score) < LARGEST_REWARD:
                scores[group.prompt_id].append(score)
    return {prompt: fmean(values) for prompt, values in scores.items()}


def _has_clearly_fallen(pairs: _Pairs) -> bool:
    """By Student's interval, or by the signs alone, as one huge loss can widen that interval past 0."""
    from scipy.special import stdtrit

    gains = [after - before for before, after in pairs]
    rounding = _ROUNDING * fmean(abs(after) for _, after in pairs)
    if fmean(gains) >= -rounding:
        return False
    margin = float(stdtrit(len(gains) - 1, (1 + CONFIDENCE) / 2)) * stdev(gains) / math.sqrt(len(gains))
    least_share_lower, _ = clopper_pearson(hits=sum(gain < 0 for gain in gains), misses=sum(gain > 0 for gain in gains))
    return fmean(gains) + margin < -rounding or least_share_lower > 0.5


def _finding(step: int, scorer: str, pairs: _Pairs) -> Finding:
    before = fmean(score for score, _ in pairs)
    after = fmean(score for _, score in pairs)
    lower = sum(new < old for old, new in pairs)
    evidence = (
        f"The trained model is worse than the starting one on held-out prompts: by {scorer}, it went from "
        f"{before:.3g} to {after:.3g}, and is lower on {lower:,} of {len(pairs):,} prompts."
    )
    advice = (
        "Read both models' answers in held_out.jsonl. If the reward pays for what this score refuses, mend the reward. "
        "Otherwise try an earlier checkpoint, or train on more prompts."
    )
    numbers = finite_numbers(held_out_before=before, held_out_now=after, prompts=len(pairs), prompts_lower=lower)
    return Finding(HeldOutRegression.kind, "warning", step, step, evidence, advice, _COMPARISON, numbers=numbers)
