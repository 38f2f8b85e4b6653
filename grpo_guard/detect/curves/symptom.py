"""The one rule for how severe a symptom of a breaking policy is. Each symptom only reads its own metric."""

from collections.abc import Iterator
from typing import ClassVar

from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import Detector
from grpo_guard.detect.reading import Grade, Reading
from grpo_guard.detect.run_stats import MOVED, NEARLY_ALL, SUSTAINED, RunStats
from grpo_guard.records import Finding, finite_numbers


class Symptom(Detector):
    """A metric that has gone too far. It is a warning, and critical once it does harm.

    Numbers: one that came with a fall in reward also has `reward_before` and `reward_now`.
    """

    can_be_critical = True
    metric: ClassVar[str]
    rises: ClassVar[bool]  # the way that the metric goes
    lead_in: ClassVar[str] = ""  # the advice before the remedies
    remedies: ClassVar[tuple[str, ...]]  # for `either`

    def read(self, stats: RunStats) -> Reading | None:
        """What the metric shows, or None if all is well with it."""
        raise NotImplementedError

    def note_reading(self, stats: RunStats) -> None:
        """Add its reading to the run's. Every symptom does so before any gives its findings."""
        reading = self.read(stats)
        if reading is not None:
            stats.readings[self.kind] = reading

    def findings(self, stats: RunStats) -> Iterator[Finding]:
        reading = stats.readings.get(self.kind)
        if reading is None:
            return
        advice = f"{self.lead_in} {either(stats.setup, *self.remedies)}".strip()
        harm, numbers = self._harm(stats, reading)
        if harm:
            evidence = f"{reading.evidence}, and {harm}."
            yield self.finding(stats, "critical", reading.onset_step, evidence, advice, {**reading.numbers, **numbers})
        elif reading.is_notable:
            yield self.finding(stats, "warning", reading.onset_step, f"{reading.evidence}.", advice, reading.numbers)

    def _harm(self, stats: RunStats, reading: Reading) -> tuple[str, dict[str, float]]:
        """The harm that it does, as a clause with its numbers. The clause is empty if it does none."""
        if reading.grade == Grade.MILD:
            return "", {}
        fall = stats.fall
        if fall and self._has_moved_since(stats, fall.onset_step):
            numbers = finite_numbers(reward_before=fall.before, reward_now=fall.after)
            return f"reward fell from {fall.before:.3g} to {fall.after:.3g}", numbers
        if reading.fatal:
            return reading.fatal, {}
        if not stats.reward or not stats.gained_little:
            return "", {}
        # A solved task explains short answers and low entropy, but no policy leaves its reference for nothing.
        is_excused = stats.may_be_solved and "kl_blowup" not in stats.readings
        if (is_breaking(stats) or (reading.is_notable and self._starves(stats))) and not is_excused:
            return "reward has gained little while other metrics broke too", {}
        series = stats.series(self.metric, 1)
        has_lasted = series is not None and series.count_since(reading.onset_step) >= 2 * SUSTAINED
        if reading.grade == Grade.SEVERE and has_lasted and stats.stuck:
            return "reward has gained nothing", {}
        return "", {}

    def _starves(self, stats: RunStats) -> bool:
        """Whether the policy has left its reference for a place where it gets no signal."""
        shares = (stats.series(name, 2 * SUSTAINED) for name in ("truncated_share", "tied"))
        return self.metric == "kl" and any(share and share.lately(2 * SUSTAINED) >= NEARLY_ALL for share in shares)

    def _has_moved_since(self, stats: RunStats, step: int) -> bool:
        """A metric that stood as it does now before the fall is not what brought it about."""
        levels = stats.before_and_now(self.metric, step)
        if levels is None:
            return True
        before, now = levels
        return now > MOVED * before if self.rises else now * MOVED < before


def is_breaking(stats: RunStats) -> bool:
    """Whether the run has a severe symptom, and another beside it."""
    return len(stats.readings) > 1 and any(reading.grade == Grade.SEVERE for reading in stats.readings.values())
