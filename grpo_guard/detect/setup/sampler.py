"""A sampler that does not give the trainer's own policy."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.detect.setting_names import vocabulary_of
from grpo_guard.records import Finding, Severity, finite_numbers
from grpo_guard.stats.series import Series

# A median of this many rows is not moved by one or two odd rounds.
_ROWS = 5
_FIRST_ROWS = 3
# With few sequences a step, a mask that drops some of them often drops all. So a ratio of 0 needs a mean of more.
_RATIO_ROWS = 8
# Rounding varies with the prompts, and grows with their length. It does not grow by this factor.
_STALE_GROWTH = 5.0


@dataclass(frozen=True)
class _Measure:
    """One of the units in which trainers log the gap between sampler and trainer."""

    metric: str
    bar: str  # the detector's setting that is in this unit
    sentence: str  # with a place for the value
    stale_floor: float  # as a share of the bar. A gap under it is harmless, however it has grown.
    power: int = 1  # it grows as this power of the difference in log-probability

    def has_grown(self, numbers: Mapping[str, float]) -> bool:
        """Whether a finding's numbers show more growth in this measure than rounding has."""
        before, now = numbers.get(f"{self.metric}_before", 0.0), numbers.get(f"{self.metric}_now", 0.0)
        return now > _STALE_GROWTH**self.power * max(before, 0.0)


# The floor of the last two is 0.005, which verl's FAQ still calls normal. A KL may be a signed estimate, and a console
# may round a probability to 0.000, so their start says too little for a lower floor.
_MEASURES = (
    _Measure("sampler_gap", "nats", "The sampler's and the trainer's log-probabilities differ by {:.2g} a token", 0.2),
    _Measure(
        "sampler_probability_gap",
        "probability",
        "The sampler's and the trainer's probabilities of a token differ by {:.2g} on average",
        0.5,
    ),
    _Measure("sampler_kl", "kl", "The KL between the sampler and the trainer is {:.2g} a token", 0.5, power=2),
)


@dataclass(frozen=True)
class ImportanceRatioCollapse(Detector):
    """The weights that correct for the sampler are near 0, and take the gradient with them. They should average 1.

    Numbers: `importance_ratio`, `sampler_gap_now`.
    """

    kind = "importance_ratio_collapse"
    subject = "set-up"
    needs = (Input(("importance_ratio",), "vLLM's importance ratio"),)
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("zero_gradient", "no_learning")

    warn_ratio: float = 0.1
    critical_ratio: float = 0.01

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        ratio = stats.series("importance_ratio", _FIRST_ROWS)
        if not ratio:
            return
        now = ratio.lately(_RATIO_ROWS)
        has_enough_rows = ratio.count >= _RATIO_ROWS
        is_plain_already = 0 < ratio.low <= ratio.high < self.warn_ratio
        if now >= self.warn_ratio or not (has_enough_rows or is_plain_already):
            return
        evidence = (
            f"The importance ratio that corrects for the sampler averages {now:.2g}, and should be near 1. "
            "It multiplies the loss, so most rollouts teach next to nothing."
        )
        numbers = finite_numbers(importance_ratio=now)
        gap = stats.series("sampler_gap", 1)
        if gap:
            evidence += f" Their log-probabilities differ by {gap.typical(_ROWS):.2g} a token, which adds up."
            numbers |= finite_numbers(sampler_gap_now=gap.typical(_ROWS))
        # Adam makes up for a small gradient, so a run may learn from the few rollouts that are left.
        is_hopeless = now < self.critical_ratio and has_enough_rows and not stats.may_have_gained
        severity: Severity = "critical" if is_hopeless else "warning"
        onset = ratio.since(self.warn_ratio, above=False)
        yield self.finding(stats, severity, onset, evidence, _ratio_advice(stats), numbers)


def _ratio_advice(stats: RunStats) -> str:
    advice = "Give the sampler the trainer's precision, and sample without top_k, top_p or a repetition penalty."
    if str(stats.setup.settings.get("vllm_importance_sampling_mode")).startswith("token"):
        return advice
    by_token = 'correct by token, not by sequence: set {vllm_importance_sampling_mode}="token_truncate"'
    return f"{either(stats.setup, by_token)} {advice}".strip()


@dataclass(frozen=True)
class SamplerMismatch(Detector):
    """The sampler and the trainer disagree on the log-probabilities of the same tokens.

    A gap that began near 0 and grows as the policy moves is a stale sampler, and is named long before it is large.

    Numbers: `sampler_gap_before` and `sampler_gap_now`. Where the trainer logs another measure:
    `sampler_probability_gap_before` and `sampler_probability_gap_now`, or `sampler_kl_before` and `sampler_kl_now`.
    """

    kind = "sampler_mismatch"
    needs = (Input(tuple(measure.metric for measure in _MEASURES), "vLLM's log-probabilities"),)
    symptoms = ("no_learning",)

    nats: float = 0.1  # rounding in bf16 explains a few hundredths
    probability: float = 0.01  # above this, verl's FAQ suspects the engine's precision
    kl: float = 0.01  # about what a gap of 0.1 nats comes to, and ten times what NeMo-RL's guide accepts

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        if other.kind == ImportanceRatioCollapse.kind:  # unless the gap has grown, its own advice is the cure
            return any(measure.has_grown(cause.numbers) for measure in _MEASURES)
        return super().explains(cause, other)

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        for measure in _MEASURES:
            finding = self._judge(stats, measure)
            if finding:
                yield finding
                return

    def _judge(self, stats: RunStats, measure: _Measure) -> Finding | None:
        gap = stats.series(measure.metric, _ROWS)
        if not gap:
            return None
        bar: float = getattr(self, measure.bar)
        now = gap.typical(_ROWS)
        start = median(gap.head[:_FIRST_ROWS])
        if gap.first_step <= 1 and gap.head[0] > 0:  # before any update, so it is rounding alone
            start = min(start, gap.head[0])
        stale_level = max((_STALE_GROWTH * _entropy_growth(stats)) ** measure.power * start, measure.stale_floor * bar)
        is_stale = _stays_above(gap, stale_level) and _keeps_up_with_kl(stats, now)
        if now <= bar and not is_stale:
            return None
        evidence = f"{measure.sentence.format(now)} ({start:.2g} at the start), so training is off-policy."
        if is_stale:
            sampler = vocabulary_of(stats.setup).sampler
            evidence += f" The gap grows with the updates: most likely {sampler} is not getting the new weights."
        advice = _mismatch_advice(stats, is_from_the_start=start > bar, has_grown=is_stale)
        numbers = finite_numbers(**{f"{measure.metric}_before": start, f"{measure.metric}_now": now})
        onset = gap.since(min(stale_level, bar) if is_stale else bar, above=True)
        return self.finding(stats, "warning", onset, evidence, advice, numbers)


def _mismatch_advice(stats: RunStats, *, is_from_the_start: bool, has_grown: bool) -> str:
    sampler = vocabulary_of(stats.setup).sampler
    same_model = "has the trainer's model, precision and quantization"
    if stats.setup.framework == "trl":  # the others start their engine themselves
        same_model += ", and runs with --logprobs-mode processed_logprobs"
    if is_from_the_start:
        advice = f"It was there from the start: check that {sampler} {same_model}."
    else:
        advice = f"Check that {sampler} still gets the new weights, also after it wakes from sleep mode."
        if not has_grown:
            advice += " Rounding also grows, with the completions' length and entropy."

    correction = "to correct for it, set {vllm_importance_sampling_correction}=True"
    if stats.series("importance_ratio", 1):
        correction = "keep {vllm_importance_sampling_correction} on"
    return f"{advice} {either(stats.setup, correction, 'lower {max_staleness}')}".strip()


def _entropy_growth(stats: RunStats) -> float:
    """By what factor entropy has risen, or 1. Rounding rises with it, since a token that is certain has no gap."""
    entropy = stats.series("entropy", _ROWS)
    if not entropy or entropy.low <= 0:
        return 1.0
    return max(entropy.typical(_ROWS) / median(entropy.head[:_FIRST_ROWS]), 1.0)


def _stays_above(gap: Series, level: float) -> bool:
    """A sampler that lags by a few steps has a gap that falls back at each update of its weights."""
    return min(gap.values[-_ROWS:]) > level


def _keeps_up_with_kl(stats: RunStats, gap: float) -> bool:
    """A sampler that still holds the starting weights is as far from the policy as the reference is."""
    log_kl = stats.series("kl", _ROWS)
    if not log_kl:
        return True
    growth = math.exp(min(log_kl.values[-_ROWS:])) - math.exp(log_kl.head[0])  # the lowest, as one token can lift KL
    return gap >= growth / 2
