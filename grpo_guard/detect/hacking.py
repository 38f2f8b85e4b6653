"""Finds reward hacking: more and more high-reward rollouts fail a check whose own score stalls or falls."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from grpo_guard.detect.hack_evidence import Comparison, Stretch, compare
from grpo_guard.records import Finding, Round, is_finite

WINDOW_GROUPS = 96


@dataclass(frozen=True)
class _Track:
    past: tuple[Stretch, ...] = ()
    filling: Stretch = field(default_factory=Stretch)
    alarm: tuple[int, Comparison] | None = None

    def step(self, stretch: Stretch) -> "_Track":
        now = self.filling + stretch
        if len(now.sizes) < WINDOW_GROUPS:
            return replace(self, filling=now)
        alarms = [(now.step, found) for before in self.past if (found := compare(before, now)).hacked]
        return _Track((*self.past[:4], *self.past[4:][-3:], now), Stretch(), alarms[0] if alarms else None)


@dataclass(frozen=True)
class HackWatch:
    by_check: Mapping[str, _Track] = field(default_factory=dict)

    @property
    def checked(self) -> bool:
        """Whether any check has scored a rollout."""
        return bool(self.by_check)

    def step(self, round_: Round) -> "HackWatch":
        tracks = dict(self.by_check)
        for group in round_.groups:
            for name in {name for rollout in group.rollouts for name in rollout.checks}:
                pairs = [
                    (r.reward, s) for r in group.rollouts if is_finite(r.reward) and is_finite(s := r.checks.get(name))
                ]
                if pairs:
                    rewards, scores = zip(*pairs, strict=True)
                    tracks[name] = tracks.get(name, _Track()).step(Stretch(round_.step, rewards, scores, (len(pairs),)))
        return HackWatch(tracks)

    def findings(self, step: int) -> list[Finding]:
        return [_finding(name, *track.alarm, step) for name, track in self.by_check.items() if track.alarm]


def _finding(name: str, onset: int, found: Comparison, step: int) -> Finding:
    evidence = (
        f"{found.now.failing:.0%} of high-reward rollouts fail the check {name}, up from {found.before.failing:.0%}."
    )
    return Finding("reward_hacking", "critical", onset, step, evidence, "Read them with `grpo-guard review`.", name)
