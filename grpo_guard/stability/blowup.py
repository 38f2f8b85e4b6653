"""Tells a KL blow-up from a spike, and from a KL that is merely above its target. A pure state step."""

from dataclasses import dataclass, replace

from grpo_guard.stability.trail import RECENT, Level, Trail, reward_rose

# Of the last RECENT steps, so that one dip does not restart the count.
HIGH_STEPS = 5
# KL has to have risen for a fall in reward to be its doing, and not that of harder prompts.
KL_RISE = 1.5
# A task that is being solved loses entropy too, but not 98% of it within a few dozen steps at a flat reward.
ENTROPY_LEFT = 0.02
# Below this a policy is nearly deterministic already, and a further fall changes nothing.
LIVE_ENTROPY = 0.1
# A leap is tenfold, and ends where the reference finds each token e times less likely than the policy does.
LEAP_FACTOR = 10.0
LEAP_KL = 1.0
# At this many nats a token, the reference finds the policy's text no likelier than random tokens.
RUINED_KL = 10.0


@dataclass(frozen=True)
class BlowupWatch:
    target: float
    limit: float
    high_since: int | None = None  # set while KL stays above the limit
    calm: Level | None = None  # the run before that

    def step(self, trail: Trail) -> "BlowupWatch":
        high = [row.step for row in trail.rows[-RECENT:] if row.kl is not None and row.kl > self.limit]
        if self.high_since is None and len(high) >= HIGH_STEPS:
            earlier = tuple(row for row in trail.rows if row.step < high[0])
            return replace(self, high_since=high[0], calm=Level.of(earlier))
        if self.high_since is not None and len(high) < RECENT / 2:
            return replace(self, high_since=None, calm=None)
        return self

    def blowup(self, trail: Trail) -> str | None:
        """The evidence, if KL is high and the run is being harmed."""
        if self.calm is None:
            return None
        recent = trail.recent()
        if recent.kl is None or recent.kl <= self.limit:
            return None
        baseline = trail.baseline() if len(trail.rows) > RECENT else self.calm
        harm = self._reward_harm(trail, recent, (baseline, self.calm)) or self._policy_harm(baseline, recent)
        return harm and (
            f"KL has been above {self.limit:.3g} since step {self.high_since} "
            f"(now {recent.kl:.3g}, target {self.target:.3g}), and {harm}."
        )

    def _reward_harm(self, trail: Trail, recent: Level, baselines: tuple[Level, ...]) -> str | None:
        for before in baselines:
            if (recent.kl or 0.0) > KL_RISE * (before.kl or 0.0) and trail.reward_fell(before, recent):
                return f"reward fell from {before.reward:.3g} to {recent.reward:.3g}"
        return None

    def _policy_harm(self, before: Level, recent: Level) -> str | None:
        if reward_rose(before, recent) or recent.kl is None:
            return None
        entropy = before.entropy or 0.0
        if entropy > LIVE_ENTROPY and recent.entropy is not None and recent.entropy < ENTROPY_LEFT * entropy:
            return f"entropy collapsed from {entropy:.3g} to {recent.entropy:.3g} with no gain in reward"
        if before.kl is not None and recent.kl > max(LEAP_KL, LEAP_FACTOR * max(before.kl, self.target)):
            return f"it leapt there from {max(before.kl, 0.0):.3g} with no gain in reward"
        if recent.kl > max(RUINED_KL, LEAP_FACTOR * self.target):
            return "the policy has lost touch with the reference model with no gain in reward"
        return None
