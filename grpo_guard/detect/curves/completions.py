"""Completions that shrink to nothing, grow without paying, or repeat themselves."""

from dataclasses import dataclass

from grpo_guard.detect.curves.symptom import Symptom
from grpo_guard.detect.detector import Input
from grpo_guard.detect.reading import Grade, Reading
from grpo_guard.detect.run_stats import MOSTLY_TIED, MOVED, NEARLY_ALL, SUSTAINED, RunStats
from grpo_guard.records import Finding, finite_numbers
from grpo_guard.stats.change import MIN_VALUES
from grpo_guard.stats.series import HEAD, Series

_LENGTH = Input(("length",), "the length")
# The shortest answer is one token and the EOS.
_EMPTY = 1.5


@dataclass(frozen=True)
class LengthCollapse(Symptom):
    """Completions have shrunk to a few tokens.

    Numbers: `length_before`, `length_now`.
    """

    kind = "length_collapse"
    needs = (_LENGTH,)
    metric = "length"
    rises = False
    lead_in = "Check what an empty or bare answer scores."
    remedies = ("lower any length penalty in {reward_weights}", "raise {beta}")

    left_share: float = 0.2  # of the length at the start
    tokens: float = 20  # a model that learns to stop gets much shorter too, but still says something

    def read(self, stats: RunStats) -> Reading | None:
        length = stats.series("length", SUSTAINED + 1)
        if not length:
            return None
        early_mean, _ = length.first(length.count // 2)
        start = max(*length.head[:3], early_mean)
        now = length.typical(SUSTAINED)
        if now >= self.left_share * start or (now > self.tokens and not stats.fall):
            return None
        # Short answers can be right. Those of a dead policy all score the same.
        is_constant = stats.reward is not None and stats.reward.streak >= 2 * SUSTAINED
        grade = Grade.SEVERE if is_constant or stats.late_mean("tied") >= MOSTLY_TIED else Grade.SERIOUS
        onset = length.since(2 * self.left_share * start, above=False)
        evidence = f"Completions shrank from {start:,.0f} tokens to {now:.3g}"
        fatal = "they hold nothing but their end" if now < _EMPTY < self.tokens < start else ""
        return Reading(grade, onset, evidence, finite_numbers(length_before=start, length_now=now), fatal=fatal)


@dataclass(frozen=True)
class LengthRunaway(Symptom):
    """Completions have grown with no gain in reward, or into the limit.

    Numbers: `length_before`, `length_now`.
    """

    kind = "length_runaway"
    needs = (_LENGTH,)
    metric = "length"
    rises = True
    lead_in = "Read them for padding or loops."
    remedies = ("add a length penalty to {reward_funcs}", 'set {loss_type}="dr_grpo"')

    factor: float = 2.0

    def read(self, stats: RunStats) -> Reading | None:
        length = stats.series("length", HEAD)
        if not length:
            return None
        start, _ = length.first(min(length.count // 3, HEAD))
        now = length.typical(2 * SUSTAINED)
        if now <= MOVED * start:
            return None
        evidence = f"Completions grew from {start:,.0f} tokens to {now:,.0f}"
        if _has_reached_the_limit(stats, length, now):
            grade = Grade.SEVERE if _nearly_all_are_cut_off(stats, length) else Grade.MILD
            evidence += ", where they run into the limit"
        # Longer reasoning that pays is what many runs are for.
        elif now > self.factor * start and (stats.fall or not stats.may_have_gained):
            grade = Grade.MILD
            evidence += ", and reward is no better for it"
        else:
            return None
        onset = length.since(start + (now - start) / 2, above=True)
        return Reading(grade, onset, evidence, finite_numbers(length_before=start, length_now=now))


def _has_reached_the_limit(stats: RunStats, length: Series, now: float) -> bool:
    """Whether most completions are cut off. Where that is not logged, the mean stays near a whole number."""
    truncated = stats.series("truncated_share")
    if truncated:
        return truncated.lately(SUSTAINED) > 0.5
    return length.high % 1 == 0 and length.high in length.values and now > NEARLY_ALL * length.high


def _nearly_all_are_cut_off(stats: RunStats, length: Series) -> bool:
    truncated = stats.series("truncated_share")
    if truncated:
        return truncated.lately(SUSTAINED) > NEARLY_ALL > 2 * truncated.first(MIN_VALUES // 2)[0]
    return length.typical(2 * SUSTAINED) == length.high


@dataclass(frozen=True)
class DegenerateText(Symptom):
    """Many completions end in a loop.

    Numbers: `share`.
    """

    kind = "degenerate_text"
    needs = (Input(("degenerate_share",), "the completions"),)
    metric = "degenerate_share"
    rises = True
    lead_in = 'Text like "!!!!" means NaN weights or a stale sampler.'
    remedies = ("for loops, lower {learning_rate}", "raise {beta}")

    share: float = 0.25

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def read(self, stats: RunStats) -> Reading | None:
        looping = stats.series("degenerate_share", 1)
        if not looping:
            return None
        share = looping.typical(SUSTAINED)
        if share < self.share:
            return None
        # A base model may loop at the start, and learn not to.
        began_in_training = looping.head[0] < self.share and looping.count > SUSTAINED
        grade = Grade.SEVERE if share >= MOSTLY_TIED and began_in_training else Grade.MILD
        evidence = f"{share:.0%} of completions end by repeating one character, word or sentence"
        return Reading(grade, looping.since(self.share, above=True), evidence, finite_numbers(share=share))
