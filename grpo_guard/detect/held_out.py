"""What `compare_held_out` says of a run: a trained model that is worse than the starting one rules out `healthy`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from grpo_guard.records import LARGEST_REWARD, Finding, Group, finite_numbers
from grpo_guard.stats.intervals import CONFIDENCE, clopper_pearson

OVERFITTING = "overfitting"
COMPARISON = "held-out comparison"  # the subject of the finding
# With fewer, a t interval rests on an assumed shape and not on the data.
MIN_PROMPTS = 10
# Scores are float32, and a change within their rounding is none.
_ROUNDING = 1e-6

_Pairs = Sequence[tuple[float, float]]  # each prompt's mean score, of the starting and of the trained model


@dataclass(frozen=True)
class Comparison:
    """One line of `held_out.jsonl`: the starting and the trained model's answers to the same prompts."""

    step: int
    started_at: str  # of the attempt whose weights these were; a later resume makes the comparison stale
    reward_functions: tuple[str, ...]  # those whose weighted sum is each rollout's reward
    start: tuple[Group, ...]
    trained: tuple[Group, ...]
    checks: tuple[str, ...] = ()  # those that scored the rollouts too
    samples: int = 0  # rollouts for each prompt
    seed: int = 0
    unverified: bool = False  # whether the answers came from a server or engine whose weights nobody has checked
    error: str | None = None  # why there are no groups


def is_from_a_comparison(finding: Finding) -> bool:
    """Whether a finding is this rule's."""
    return (finding.kind, finding.subject) == (OVERFITTING, COMPARISON)


def comparison_finding(comparisons: Iterable[Comparison]) -> Finding | None:
    """A warning if any comparison finds the trained model clearly worse, by its reward or by a check."""
    for comparison in comparisons:
        for scorer, pairs in _scores(comparison):
            if len(pairs) >= MIN_PROMPTS and _has_clearly_fallen(pairs):
                return _finding(comparison.step, scorer, pairs)
    return None


def _scores(comparison: Comparison) -> Iterator[tuple[str, _Pairs]]:
    for check in (None, *comparison.checks):
        before = _by_prompt(comparison.start, check)
        after = _by_prompt(comparison.trained, check)
        pairs = [(before[prompt], after[prompt]) for prompt in before if prompt in after]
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
    return Finding(OVERFITTING, "warning", step, step, evidence, advice, COMPARISON, numbers=numbers)
