"""The last few dozen steps of a run, and robust statements about how their end differs from their start."""

import math
from dataclasses import dataclass
from statistics import median

from grpo_guard.monitor.statistics import deviation, finite
from grpo_guard.records import StepMetrics, is_finite

# The k3 estimator is heavy-tailed: one token can lift a healthy step's KL a millionfold. So no rule
# looks at fewer steps than this.
RECENT = 6
BASELINE = 40

# The rules look again at every step of a long run, so a fall must be far outside the noise...
FALL_STANDARD_ERRORS = 5.0
# ...and must matter: a solved task has almost no noise, and there any dip would count.
FALL_SHARE = 0.2
# Fewer earlier rewards than this say too little about their noise.
MIN_BASELINE_REWARDS = 5


@dataclass(frozen=True)
class Level:
    """What a stretch of steps looked like."""

    kl: float | None
    entropy: float | None
    rewards: tuple[float, ...]

    @staticmethod
    def of(rows: tuple[StepMetrics, ...]) -> "Level":
        kls = [row.kl for row in rows if row.kl is not None and not math.isnan(row.kl)]
        entropies = finite(row.entropy for row in rows)
        rewards = tuple(finite(row.reward for row in rows))
        return Level(median(kls) if kls else None, median(entropies) if entropies else None, rewards)

    @property
    def reward(self) -> float:
        return sum(self.rewards) / len(self.rewards)


@dataclass(frozen=True)
class Trail:
    rows: tuple[StepMetrics, ...] = ()
    first_rewards: tuple[float, ...] = ()  # where the run began, to size its gain

    def step(self, row: StepMetrics) -> "Trail":
        first = self.first_rewards
        if len(first) < RECENT and is_finite(row.reward):
            first = (*first, row.reward)
        return Trail((*self.rows, row)[-(BASELINE + RECENT) :], first)

    def recent(self) -> Level:
        return Level.of(self.rows[-RECENT:])

    def baseline(self) -> Level:
        return Level.of(self.rows[:-RECENT])

    def reward_fell(self, before: Level, after: Level) -> bool:
        """Whether nearly every later reward is well under the earlier ones, by more than noise explains."""
        if len(before.rewards) < MIN_BASELINE_REWARDS or len(after.rewards) < 2:
            return False
        gain = before.reward - median(self.first_rewards)
        floor = before.reward - FALL_SHARE * max(abs(before.reward), gain)
        spared = sum(reward >= floor for reward in after.rewards)
        return spared <= len(after.rewards) // RECENT and _shift(before, after) < -FALL_STANDARD_ERRORS


def reward_rose(before: Level, after: Level) -> bool:
    """A low bar, as this only ever spares a run."""
    return bool(before.rewards and after.rewards) and _shift(before, after) > 2


def _shift(before: Level, after: Level) -> float:
    """The change in mean reward, in standard errors."""
    steps = [b - a for level in (before, after) for a, b in zip(level.rewards, level.rewards[1:], strict=False)]
    # Noise from step-to-step changes, since the spread of a rising curve is mostly its rise.
    noise = deviation(steps) / math.sqrt(2) * math.sqrt(1 / len(before.rewards) + 1 / len(after.rewards))
    change = after.reward - before.reward
    return change / noise if noise else math.copysign(math.inf, change) if change else 0.0
