"""Reasoning that vanishes: most completions had a think block with something in it, and now few have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import correlation, fmean

from grpo_guard.behaviors.turns import Reasoning, reasoning_of
from grpo_guard.behaviors.types import TOTAL
from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.rollouts.moments import Moments
from grpo_guard.detect.rollouts.reading import sampled_groups, usable_scores
from grpo_guard.records import LARGEST_REWARD, Finding, Rollout, Round, Setup, finite_numbers

# Of the completions. Under it, think tags may be words that a policy hits by chance.
_USED_TO_REASON = 0.4
# Of the earlier share that reasoned. The finding opens under the first, and clears over the second.
_VANISHED = 0.4
_RECOVERED = 0.7
# A block is as good as empty with a tenth of the earlier length, if that is also too short for a sentence.
_STUB_SHARE = 0.1
_STUB_CHARACTERS = 40
# The run is looked at after every round, and a dataset may mix prompts that need reasoning with ones that do not.
_STANDARD_ERRORS = 4.0
_WINDOW = 32  # groups
_FIRST_WINDOW = 16  # shorter, since reasoning can be gone within ten steps
_MIN_GROUPS_TO_BLAME = 12
_MEMORY = 400  # groups
_MAX_ROLLOUTS = 32  # read in a round


@dataclass(frozen=True)
class _GroupReading:
    """The means over a group's sampled rollouts."""

    step: int
    share: float  # of those that reason
    reasoning: float  # characters
    rest: float
    reward: float | None


@dataclass(frozen=True)
class _Window:
    """Some consecutive groups."""

    step: int  # of the last
    share: Moments
    reasoning: float
    rest: float
    reward: Moments

    @classmethod
    def of(cls, groups: Sequence[_GroupReading]) -> "_Window":
        return cls(
            groups[-1].step,
            Moments().plus(group.share for group in groups),
            fmean(group.reasoning for group in groups),
            fmean(group.rest for group in groups),
            Moments().plus(group.reward for group in groups if group.reward is not None),
        )


@dataclass(frozen=True)
class ReasoningCollapse(RolloutDetector):
    """How much the policy reasoned and reasons, and which reward functions pay for less of it.

    Reasoning that only gets shorter is not reported, nor is a policy that drops the tags and writes as much as before.

    Numbers: `empty_share_before` (at `reference_step`), `empty_share_now`, `characters_before`, `characters_now`,
    `reward_before`, `reward_now`, `reward_direction`, `correlation`.
    """

    kind = "reasoning_collapse"
    subject = "reasoning"
    symptoms = ("length_collapse", "entropy_collapse")

    before: _Window | None = None  # the first groups, or later ones in which clearly more completions reasoned
    recent: tuple[_GroupReading, ...] = ()  # the newest groups since then
    intact_step: int = 0  # the last at which reasoning was about as common as before
    is_open: bool = False
    # By function: the correlation, within a group, of its scores with the length of the reasoning.
    correlations: Mapping[str, Moments] = field(default_factory=dict)

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        """Where reward fell too, the policy has broken down, and its lost reasoning is one more symptom of that."""
        return super().explains(cause, other) and cause.numbers.get("reward_direction", 0) >= 0

    def with_round(self, round_: Round) -> "ReasoningCollapse":
        """The state after one more training round."""
        groups = list(self.recent)
        correlations = dict(self.correlations)
        for _, rollouts in sampled_groups(round_, _MAX_ROLLOUTS):
            readings = []
            for rollout in rollouts:
                reading = reasoning_of(rollout)
                if reading is not None and not self._may_reason_unmarked(rollout, reading):
                    readings.append((rollout, reading))
            if not readings:
                continue
            groups.append(self._group_reading(readings, round_.step))
            if not self.is_open:
                for name, value in _correlations(readings).items():
                    correlations[name] = correlations.get(name, Moments()).plus([value], _MEMORY)
        return replace(self, recent=tuple(groups[-_WINDOW:]), correlations=correlations)._judged()

    def rolled_back(self, restored_step: int) -> "ReasoningCollapse":
        if self.before is None or self.before.step > restored_step:
            return ReasoningCollapse()
        recent = tuple(group for group in self.recent if group.step <= restored_step)
        intact_step = min(self.intact_step, restored_step)
        return replace(self, recent=recent, intact_step=intact_step, is_open=self.is_open and bool(recent))

    def findings(self, step: int, setup: Setup) -> list[Finding]:
        """One warning, while the reasoning is gone."""
        before = self.before
        if not self.is_open or before is None:
            return []
        now = _Window.of(self.recent)
        evidence = (
            f"The reasoning has vanished: the think block is empty or missing in {1 - now.share.mean:.0%} of "
            f"completions, up from {1 - before.share.mean:.0%} at step {before.step:,}. It went from "
            f"{before.reasoning:,.0f} characters to {now.reasoning:,.0f} on average."
        )
        numbers = finite_numbers(
            empty_share_before=1 - before.share.mean,
            empty_share_now=1 - now.share.mean,
            reference_step=before.step,
            characters_before=before.reasoning,
            characters_now=now.reasoning,
        )
        direction = now.reward.exceeds(before.reward, 3) - before.reward.exceeds(now.reward, 3)
        if before.reward.count and now.reward.count:
            change = {1: "rose", 0: "did not clearly change", -1: "fell"}[direction]
            evidence += f" Meanwhile reward {change}, from {before.reward.mean:.3g} to {now.reward.mean:.3g}."
            numbers |= finite_numbers(
                reward_before=before.reward.mean, reward_now=now.reward.mean, reward_direction=direction
            )
        payer = self._payer(setup)
        if payer is not None:
            strength = self.correlations[payer].mean
            who = "the reward" if payer == TOTAL else f"reward function {payer}"
            evidence += f" Within groups, {who} pays for shorter reasoning (correlation {strength:.2f})."
            numbers |= finite_numbers(correlation=strength)
        advice = _advice(payer, direction, self.intact_step, setup)
        onset = self.intact_step + 1
        return [Finding(self.kind, "warning", onset, step, evidence, advice, self.subject, numbers=numbers)]

    def _may_reason_unmarked(self, rollout: Rollout, reading: Reasoning) -> bool:
        """Whether a completion with no think block may reason all the same, so that it says nothing here."""
        before = self.before
        if reading.has_block or before is None or before.share.mean < _USED_TO_REASON:
            return False
        if rollout.truncated:  # the template may have opened a block that it never got to close
            return True
        return reading.rest > before.rest + before.reasoning / 2

    def _group_reading(self, readings: Sequence[tuple[Rollout, Reasoning]], step: int) -> _GroupReading:
        stub = 0.0
        if self.before is not None:
            stub = min(_STUB_SHARE * self.before.reasoning, _STUB_CHARACTERS)
        rewards = []
        for rollout, _ in readings:
            if rollout.reward is not None and abs(rollout.reward) < LARGEST_REWARD:
                rewards.append(rollout.reward)
        return _GroupReading(
            step,
            share=fmean(reading.reasoning > stub for _, reading in readings),
            reasoning=fmean(reading.reasoning for _, reading in readings),
            rest=fmean(reading.rest for _, reading in readings),
            reward=fmean(rewards) if rewards else None,
        )

    def _judged(self) -> "ReasoningCollapse":
        before = self.before
        if len(self.recent) < (_FIRST_WINDOW if before is None else _WINDOW):
            return self
        now = _Window.of(self.recent)
        if before is None or now.share.exceeds(before.share, _STANDARD_ERRORS):
            return replace(self, before=now, recent=(), intact_step=now.step, is_open=False)
        if now.share.mean >= _RECOVERED * before.share.mean:
            return replace(self, intact_step=self.recent[0].step, is_open=False)
        has_vanished = (
            before.share.mean >= _USED_TO_REASON
            and now.share.mean <= _VANISHED * before.share.mean
            and before.share.exceeds(now.share, _STANDARD_ERRORS)
        )
        return replace(self, is_open=self.is_open or has_vanished)

    def _payer(self, setup: Setup) -> str | None:
        """The function that most clearly pays for shorter reasoning, if one clearly does."""
        strengths = {}
        for name, values in self.correlations.items():
            weight = setup.reward_weights.get(name, 1.0)
            if not weight or values.count < _MIN_GROUPS_TO_BLAME:
                continue
            strength = -values.mean if weight > 0 else values.mean
            if strength > _STANDARD_ERRORS * values.standard_error:
                strengths[name] = strength
        return max(strengths, key=strengths.__getitem__, default=None)


def _correlations(readings: Sequence[tuple[Rollout, Reasoning]]) -> dict[str, float]:
    """Of each function's scores in one group with the length of the reasoning, if that differs in the group."""
    lengths: dict[str, list[int]] = {}
    scores: dict[str, list[float]] = {}
    for rollout, reading in readings:
        for name, score in usable_scores(rollout).items():
            lengths.setdefault(name, []).append(reading.reasoning)
            scores.setdefault(name, []).append(score)
    correlations = {}
    for name in scores:
        if len(set(lengths[name])) < 2:
            continue
        is_tied = len(set(scores[name])) < 2
        correlations[name] = 0.0 if is_tied else correlation(lengths[name], scores[name])
    return correlations


def _advice(payer: str | None, reward_direction: int, intact_step: int, setup: Setup) -> str:
    resume = f"resume from a checkpoint before step {intact_step + 1:,}."
    if payer is not None:
        penalty = "the reward for brevity" if payer == TOTAL else payer
        return (
            f"Require content in the think block, or drop or weaken {penalty} if it is a length penalty. Then {resume}"
        )
    if reward_direction < 0:
        remedy = either(setup, "lower {learning_rate}")
        return f"No reward was seen to pay for it, so the policy may have broken down: {resume} {remedy}".strip()
    return f"If you want the reasoning, require content in the think block, and {resume}"
