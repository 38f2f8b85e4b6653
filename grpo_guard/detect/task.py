"""What has changed about a run's task: a bonus that ends, a new weight, the next stage of a curriculum.

None of these is the policy's doing. So the reward is judged without the first two, and from the start of its stage.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from grpo_guard.stats.change import MIN_VALUES, Change
from grpo_guard.stats.columns import Column, Columns
from grpo_guard.stats.descriptive import finite
from grpo_guard.stats.series import LARGEST, Series


@dataclass
class Stage:
    """The rewards from a fall on. It is a stage of the task once the policy is cleared of that fall."""

    since: int
    before: float  # the reward up to it
    after: float  # and at its start
    rewards: Series = field(default_factory=Series.empty)
    reason: str = ""  # why the policy is not to blame, as a sentence
    is_reweighted: bool = False  # whether a new weight began it, so that its rewards are on another scale
    is_blamed: bool = False  # whether the policy moved with the fall, even if it has since moved back
    may_be_a_dip: bool = False  # whether it would be rolled back if the reward leapt back, as a broken grader's does
    is_commanded: bool = False  # whether a person's command began it, and no fall
    earlier_gain: Change | None = None  # of such a stage: what the run had clearly gained before it


@dataclass
class RewardFunction:
    """What is known of how one function enters the total."""

    first_score: float
    weight: float = 1.0
    moves_advantages: bool = False  # whether it has ever told the rollouts of a group apart
    changed_at: int | None = None  # the step at which it left its first score, unless it is back there


@dataclass
class TaskChanges:
    """The changes so far. It travels in checkpoints, so its fields keep their names."""

    functions: dict[str, RewardFunction] = field(default_factory=dict)
    reweighted_at: int | None = None  # the first step with a changed weight
    offset: float = 0.0  # what changed weights have added to the total
    stage: Stage | None = None  # the current one, unless that is the first
    candidate: Stage | None = None  # a fall that may yet turn out to begin one
    on_trial: Stage | None = None  # a fall that a rollback has answered, so that the restored weights will tell

    @property
    def bonuses(self) -> dict[str, RewardFunction]:
        """The functions that have changed the total, and never an advantage. Some other must do the teaching."""
        if not any(function.moves_advantages for function in self.functions.values()):
            return {}
        bonuses = {}
        for name, function in self.functions.items():
            if function.weight and function.changed_at is not None and not function.moves_advantages:
                bonuses[name] = function
        return bonuses

    @property
    def total_is_shifted(self) -> bool:
        """Whether the logged total has moved for a reason that is no merit or fault of the policy."""
        return self.reweighted_at is not None or bool(self.bonuses)

    def earned(self, columns: Columns, scores_so_far: Mapping[str, Series]) -> Column:
        """Take the next steps. Returns their totals as they would be had no bonus and no weight changed."""
        terms = []
        offsets = [self.offset] * len(columns.steps)
        for name, scores in columns.parts("rewards").items():
            known = [score for score in finite(scores) if abs(score) < LARGEST]
            if not known:
                continue
            weights = columns.get(f"weights/{name}")
            if name not in self.functions:
                self.functions[name] = RewardFunction(known[0], next(iter(finite(weights)), 1.0))
            function = self.functions[name]
            if not function.moves_advantages:
                _watch(function, columns.steps, scores, columns.get(f"reward_stds/{name}"), scores_so_far.get(name))
            level = function.first_score
            if not function.moves_advantages:
                scores = [level] * len(scores)
            elif name in scores_so_far and scores_so_far[name].values:
                level = scores_so_far[name].lately(MIN_VALUES)
            terms.append(self._weighted(function, columns.steps, scores, weights, level, offsets))
        self.offset = offsets[-1]
        totals = map(sum, zip(*terms, strict=True)) if terms else [math.nan] * len(offsets)
        rows = zip(columns.get("reward"), totals, offsets, strict=True)
        return [None if reward is None else total - offset for reward, total, offset in rows]

    def rewind(self, step: int) -> None:
        """Forget the stages that began after `step`, and the rewards since."""
        self.candidate = None
        if self.stage is not None:
            self.stage.rewards.rewind(step)
            if not self.stage.rewards.count:
                self.stage = None

    def _weighted(
        self,
        function: RewardFunction,
        steps: list[int],
        scores: Column,
        weights: Column,
        level: float,
        offsets: list[float],
    ) -> list[float]:
        """A function's part of each total. What a new weight adds at its present `level` goes into `offsets`."""
        if set(weights) <= {None, function.weight}:
            return [function.weight * (score or 0.0) for score in scores]
        parts = []
        added = 0.0
        for index, (score, weight) in enumerate(zip(scores, weights, strict=True)):
            if weight is not None and abs(weight) < LARGEST and weight != function.weight:
                added += (weight - function.weight) * level
                function.weight = weight
                self.reweighted_at = self.reweighted_at or steps[index]
            offsets[index] += added
            parts.append(function.weight * (score or 0.0))
        return parts


def _watch(function: RewardFunction, steps: list[int], scores: Column, spreads: Column, so_far: Series | None) -> None:
    """Note whether a function that has so far been a mere bonus changes, or turns out to be more than that."""
    previous = so_far.values[-1] if so_far and so_far.values else function.first_score
    streak = so_far.streak if so_far else 0
    for step, score, spread in zip(steps, scores, spreads, strict=True):
        if score is None:
            continue
        # Where spreads are not logged, a bonus is known by holding still between its changes.
        if spread or (spread is None and score != previous and streak < MIN_VALUES):
            function.moves_advantages = True
            return
        if score != previous:
            function.changed_at = None if score == function.first_score else function.changed_at or step
            streak = 0
        previous = score
        streak += 1
