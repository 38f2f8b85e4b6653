"""Steps that slow, and memory that grows. Neither says anything of what the policy learns, or changes a verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from grpo_guard._core.text import number
from grpo_guard.detect.curves.ending import Crashed, exhausted_memory
from grpo_guard.detect.detector import Detector, Input
from grpo_guard.detect.run_stats import RunStats
from grpo_guard.records import Finding, finite_numbers
from grpo_guard.stats.series import Series

# A curve is cut into this many stages of equal length, and each is known by its median, which no spike moves.
_STAGES = 6
# A step that generates is slower than those that reuse its round, so times are first averaged this many at a time.
_STEPS_A_BLOCK = 4
_NEWEST_BLOCKS = 3
# In usual swings from one block to the next. With it, steps that only vary, even by 40%, raise under 5 in 100 runs.
_CLEAR_RISE = 5.0
# The first steps are no measure of the rest: kernels are compiled, and a cool device is quicker than a hot one.
_SETTLING_STEPS = 12
# A busy machine can add this many seconds to any step. A smaller rise counts only if it is steady, and twofold.
_JITTER_SECONDS = 2.0
_SMALLEST_SECONDS = 0.3
_FACTOR_WITHIN_JITTER = 2.0
# Allocators and caches fill over the first dozens of steps, and until they level off that looks like a leak.
_WARM_UP_STEPS = 40
_SMALLEST_GB = 0.2


@dataclass(frozen=True)
class _Stage:
    """A stretch of a curve."""

    first_step: int
    last_step: int
    level: float  # the median
    low: float


def _stages(series: Series, values_a_block: int) -> list[_Stage]:
    """The whole curve in _STAGES parts. It needs as many blocks."""
    blocks = series.blocks(values_a_block)
    if len(blocks) < _STAGES:
        return []
    stages = []
    first_step = series.first_step
    for index in range(_STAGES):
        part = blocks[index * len(blocks) // _STAGES : (index + 1) * len(blocks) // _STAGES]
        means = [mean for _, mean in part]
        last_step, _ = part[-1]
        stages.append(_Stage(first_step, last_step, median(means), min(means)))
        first_step = last_step + 1
    return stages


def _still_climbs(stages: list[_Stage]) -> bool:
    """Whether each of the last three stages has added its part to the rise: it is no jump, and does not level off."""
    gains = [later.level - earlier.level for earlier, later in pairwise(stages)]
    even_gain = sum(gains) / len(gains)
    newest = gains[-3:]
    # A peak so far grows as the logarithm of the steps, and that gives the last two stages 0.7 of an even gain each.
    return even_gain > 0 and min(newest) >= even_gain / 2 and sum(newest[1:]) / 2 >= 0.8 * even_gain


def _usual_swing(values: list[float]) -> float:
    """The median change from one value to the next, beside their trend."""
    changes = [later - earlier for earlier, later in pairwise(values)]
    trend = median(changes)
    return median(abs(change - trend) for change in changes)


def _mean_length(stats: RunStats, stage: _Stage) -> float | None:
    """The mean length of completions in a stage, or in the first block that reaches past it."""
    length = stats.series("length", 1)
    blocks = length.blocks() if length else []
    means = [mean for step, mean in blocks if stage.first_step <= step <= stage.last_step]
    if not means:
        means = [mean for step, mean in blocks if step >= stage.first_step][:1] or [mean for _, mean in blocks[-1:]]
    if not means or min(means) <= 0:
        return None
    return sum(means) / len(means)


def _length_factor(stats: RunStats, early: _Stage, late: _Stage) -> float | None:
    """How many times as long completions have become. None if their length is not logged."""
    before = _mean_length(stats, early)
    now = _mean_length(stats, late)
    if before is None or now is None:
        return None
    return now / before


@dataclass(frozen=True)
class Slowdown(Detector):
    """Steps take much longer than they did, and longer completions do not account for it.

    Numbers: `seconds_before` (up to `before_step`), `seconds_now`, `length_factor`.
    """

    kind = "slowdown"
    subject = "steps"
    needs = (Input(("step_seconds",), "the time of each step"),)

    factor: float = 1.5

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        seconds = stats.series("step_seconds", _STAGES * _STEPS_A_BLOCK)
        stages = _stages(seconds, _STEPS_A_BLOCK) if seconds else []
        if not seconds or not stages:
            return
        is_steady = _still_climbs(stages)
        late = stages[-1]
        early = next((stage for stage in stages[1:] if stage.last_step >= seconds.first_step + _SETTLING_STEPS), late)
        if is_steady and stages[0].level < early.level:
            early = stages[0]
        before, now = early.level, late.level
        if before <= 0 or now < self.factor * before:
            return

        length_factor = _length_factor(stats, early, late)
        expected = before * max(length_factor or 1.0, 1.0)
        excess = now - expected
        if now < self.factor * expected or excess < _SMALLEST_SECONDS:
            return
        if excess < _JITTER_SECONDS and not (is_steady and now >= _FACTOR_WITHIN_JITTER * expected):
            return
        # A few slow steps can lift the last stage's level, but not all of the newest blocks.
        blocks = [mean for _, mean in seconds.blocks(_STEPS_A_BLOCK)]
        if min(late.low, *blocks[-_NEWEST_BLOCKS:]) < expected + excess / 3:
            return
        if excess < _CLEAR_RISE * _usual_swing(blocks):
            return

        evidence = f"A step takes {number(now)} s, where it took {number(before)} s up to step {early.last_step:,}."
        if length_factor is None:
            evidence += " The length of completions is not logged, and longer ones may be why."
        else:
            evidence += f" Completions are {length_factor:.2f} times as long, which does not account for it."
        advice = (
            "Time generation, the reward functions and the update apart. Likely causes: a cache or a list that "
            "grows, workers that never exit, a slow judge or sandbox, or another job on the machine."
        )
        numbers = finite_numbers(
            seconds_before=before, seconds_now=now, before_step=early.last_step, length_factor=length_factor
        )
        onset = seconds.since((before + now) / 2, above=True)
        yield self.finding(stats, "warning", onset, evidence, advice, numbers)


@dataclass(frozen=True)
class MemoryGrowth(Detector):
    """The memory in use climbs from step to step, and does not level off. The subject says which memory.

    Numbers: `gb_before`, `gb_now`, `gb_per_100_steps`, `ran_out`.
    """

    kind = "memory_growth"
    subject = "accelerator"
    needs = (Input(("memory_gb", "host_memory_gb"), "the memory in use"),)

    share: float = 0.1  # of what was in use at first

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        return other.kind == Crashed.kind and other.severity == "warning" and "ran_out" in cause.numbers

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        for subject, name in (("accelerator", "memory_gb"), ("host", "host_memory_gb")):
            finding = self._growth(stats, subject, name)
            if finding is not None:
                yield finding

    def _growth(self, stats: RunStats, subject: str, name: str) -> Finding | None:
        ran_out = exhausted_memory(stats.context.error) == subject  # then it was no warm-up, however short the run
        memory = stats.series(name, 2 * _STAGES if ran_out else 3 * _STAGES)
        if not memory or not (ran_out or stats.step - memory.first_step + 1 >= _WARM_UP_STEPS):
            return None
        stages = _stages(memory, 1)
        if not stages:
            return None
        # The first stage holds the jump of the first update, which makes the optimizer's state.
        early, late = stages[1], stages[-1]
        growth = late.level - early.level
        if early.level <= 0 or growth < max(self.share * early.level, _SMALLEST_GB) or not _still_climbs(stages[1:]):
            return None
        length_factor = _length_factor(stats, early, late) or 1.0
        if subject == "accelerator" and length_factor >= late.level / early.level:
            return None  # activations grow with the completions

        steps = (late.first_step + late.last_step - early.first_step - early.last_step) / 2
        rate = 100 * growth / max(steps, 1)
        evidence = (
            f"{subject.capitalize()} memory has climbed from {number(early.level)} GB to {number(late.level)} GB, "
            f"at {number(rate)} GB for each 100 steps, "
        )
        evidence += "and then it ran out." if ran_out else "and has not levelled off."
        advice = "Look for what is kept from step to step, such as a list of completions, a cache, or live workers."
        if subject == "accelerator":
            advice = (
                "Look for tensors that a reward function or a callback keeps from step to step, such as a loss "
                "stored without detach(), or a reward model that runs without torch.no_grad()."
            )
        numbers = finite_numbers(
            gb_before=early.level, gb_now=late.level, gb_per_100_steps=rate, ran_out=1 if ran_out else None
        )
        onset = memory.since(early.level + growth / 10, above=True)
        return self.finding(stats, "warning", onset, evidence, advice, numbers, subject)
