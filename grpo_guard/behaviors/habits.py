"""A habit is one row of an explanation. This says when two behaviors are one habit, and how much one matters."""

from dataclasses import dataclass, field

import numpy as np

from grpo_guard.behaviors.candidates import Candidates
from grpo_guard.stats.arrays import Flags, Floats

# Two candidates with this correlation, of either sign, are one habit.
_SAME_HABIT = 0.7
# So are two of which one includes the other, if the narrower is this much of the wider and they correlate somewhat.
_MOST_OF_IT = 0.6
_INCLUDED = 0.97
_NESTED_CORRELATION = 0.5
_INSEPARABLE = 0.95


@dataclass(eq=False)
class Habit:
    """A row of the explanation. A rollout has it if it has any of the candidates in `rows`."""

    rows: list[int]
    has: Flags
    companions: list[int] = field(default_factory=list)  # merged candidates, the most alike first
    followers: list[int] = field(default_factory=list)  # the phrases of other habits that spread with it, as one style
    moves_reward: bool = False  # beyond what the other habits do
    is_listed: bool = True
    novelty: float = 1.0  # the part of its change over the run that the habits before it do not account for


def controls_of(candidates: Candidates, habit: Habit) -> list[Floats]:
    """What is held equal to see past a habit: the habit, and what its threshold is on."""
    controls = [habit.has.astype(float)]
    trait = candidates.trait(habit.rows[0])
    if trait is not None and trait.degree is not None:
        degrees = np.abs(np.fromiter(map(trait.degree, candidates.readings), dtype=float))
        controls += [degrees, np.log1p(degrees)]
    return controls


def are_inseparable(first: Flags, second: Flags) -> bool:
    """Whether two behaviors are so nearly the same rollouts that neither can be said to ride along with the other."""
    alike = correlation(first, second)
    shared, count = np.array((first & second).sum()), np.array(first.sum())
    return abs(alike) >= _INSEPARABLE or bool(_are_nested(np.array(alike), shared, count, float(second.sum())))


def are_alike(correlations: Floats, shared: Floats, counts: Floats, count: float) -> Flags:
    """From the number of rollouts that have both of two behaviors, and of those that have each."""
    return np.asarray((np.abs(correlations) >= _SAME_HABIT) | _are_nested(correlations, shared, counts, count))


def _are_nested(correlations: Floats, shared: Floats, counts: Floats, count: float) -> Flags:
    narrower, wider = np.minimum(counts, count), np.maximum(counts, count)
    is_nested = (shared >= _INCLUDED * narrower) & (narrower >= _MOST_OF_IT * wider)
    return np.asarray(is_nested & (correlations >= _NESTED_CORRELATION))


def correlation(first: Flags, second: Flags) -> float:
    spread = float(first.std() * second.std())
    return float((first & second).mean() - first.mean() * second.mean()) / spread if spread else 0.0


def weight_of(advantage: float, z_score: float, share: float) -> float:
    """How much it matters that a behavior is paid, from its advantage in standard deviations.

    The share counts for little: a habit is best known while it is rare. One that nearly all rollouts have is learned.
    """
    lower_bound = abs(advantage) * max(1 - 2 / max(abs(z_score), 1e-9), 0)
    return float(lower_bound * share**0.1 * (1 - share) ** 0.5)
