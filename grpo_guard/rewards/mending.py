"""The total reward that a run would have had, if some of its functions had been others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from grpo_guard._core.errors import InputError
from grpo_guard.records import LARGEST_REWARD, Group, Rollout

# Stands for the run's whole reward, where that is not made of functions that it has stored.
WHOLE = "the run's reward"
# Of the totals' spread. A dump may have rounded its numbers to three or four digits.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Choices:
    """What the user has said about the place of their functions in the total."""

    replace: Sequence[str] = ()  # the run's functions that those with new names take the place of, in their order
    add: bool = False  # whether those with new names come on top of the run's
    weights: Mapping[str, float] = field(default_factory=dict)  # of the user's or the run's. 0 leaves one out.


@dataclass(frozen=True)
class Term:
    """One function's part in a total."""

    name: str
    weight: float
    rescored: bool = False  # whether its scores are made now, and not the run's
    replaces: str | None = None  # the run's function whose place it takes


@dataclass(frozen=True)
class Mend:
    """A run's total, and the one that is tried in its place."""

    before: tuple[Term, ...]
    after: tuple[Term, ...]
    guessed: tuple[str, ...]  # the user's functions whose place neither their name nor a choice has settled
    notes: tuple[str, ...]

    def applied(self, group: Group, scores: Mapping[str, Sequence[float | None]]) -> Group:
        """A group under the new total, from the scores of the user's functions. As in TRL, None adds nothing."""
        rollouts = []
        for position, rollout in enumerate(group.rollouts):
            stored = {WHOLE: rollout.reward, **rollout.rewards}
            parts = {}
            weighted = []
            for term in self.after:
                score = scores[term.name][position] if term.rescored else _usable(stored.get(term.name))
                parts[term.name] = score
                if score is not None:
                    weighted.append(term.weight * score)
            total = sum(weighted) if weighted else None
            rollouts.append(replace(rollout, reward=total, rewards=parts, advantage=None))
        return replace(group, rollouts=tuple(rollouts))


def plan_mend(
    groups: Sequence[Group], known_weights: Mapping[str, float], functions: Sequence[str], choices: Choices
) -> Mend:
    """Where the user's functions go in the total. A choice that cannot be met raises InputError.

    One that has the name of a function of the run, or holds it as `accuracy_v2` does, takes its place and its weight.
    The run's others then stay, and the user's others are added. If none does, the user's are the whole reward.

    Args:
        groups: The run's.
        known_weights: Of its functions, as far as it has stored them.
        functions: The names of the user's.
        choices: These hold over what the names suggest.
    """
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    stored = list(dict.fromkeys(name for rollout in rollouts for name in rollout.rewards))
    _require_known(choices, stored, functions)
    weights, notes = _weights(rollouts, stored, known_weights)
    if weights is None:
        _require_whole(choices, stored, functions)
        weights = {WHOLE: 1.0}
    paying = {name: weight for name, weight in weights.items() if weight}

    successors = _successors(paying, functions, choices)
    is_whole = not successors and not choices.add
    after = []
    for name in dict.fromkeys((*paying, *stored)):
        if name in successors:
            successor = successors[name]
            after.append(Term(successor, choices.weights.get(successor, paying[name]), True, name))
        elif name not in functions:
            kept = 0.0 if is_whole else paying.get(name, 0.0)
            after.append(Term(name, choices.weights.get(name, kept)))
    for name in functions:
        if name not in successors.values():
            after.append(Term(name, choices.weights.get(name, 1.0), True))

    guessed = []
    if not choices.add and not choices.replace:
        settled = {*(stored if WHOLE in paying else paying), *choices.weights}
        guessed = [name for name in functions if name not in settled]
    if is_whole:
        notes = []  # the run's weights have no part in the new total
    before = tuple(Term(name, weight) for name, weight in paying.items())
    return Mend(before, tuple(term for term in after if term.weight), tuple(guessed), tuple(notes))


def _require_known(choices: Choices, stored: Collection[str], functions: Collection[str]) -> None:
    for name, weight in choices.weights.items():
        if name not in functions and name not in stored:
            names = ", ".join(dict.fromkeys((*stored, *functions)))
            raise InputError(f"--weight names {name}, and the functions are: {names}.")
        if name in functions and weight == 0:
            raise InputError(f"With a weight of 0, {name} would change nothing. To try it as a check, pass --check.")
        if name in choices.replace:
            raise InputError(f"--weight names {name}, which is replaced. Name the function that takes its place.")


def _require_whole(choices: Choices, stored: Collection[str], functions: Collection[str]) -> None:
    """Where it is not known how the run's total was made, no single part of it can be changed."""
    named = [name for name in (*functions, *choices.weights, *choices.replace) if name in stored]
    covers_all = all(name in functions or name in choices.weights for name in stored)
    if named and (choices.add or choices.replace or not covers_all):
        raise InputError(
            f"The run's total is no fixed weighted sum of {', '.join(stored)}, so {named[0]} cannot be changed "
            "within it. Give the whole reward: for each of those a function or a --weight, or else new names only."
        )


def _successors(paying: Collection[str], functions: Sequence[str], choices: Choices) -> dict[str, str]:
    """For each of the run's functions that is replaced, the user's that takes its place."""
    successors = {name: name for name in functions if name in paying}
    new = [name for name in functions if name not in paying]
    replaced = [name for name in dict.fromkeys(choices.replace) if name not in successors]
    for name in replaced:
        if name not in paying:
            known = "The run has stored only its total, which is replaced without that flag."
            if WHOLE not in paying:
                known = f"The run's reward is made of: {', '.join(paying)}."
            raise InputError(f"--replace names {name}. {known}")
    if len(replaced) > len(new):
        raise InputError(
            f"No function is left to replace {replaced[-1]}. To leave it out, pass --weight {replaced[-1]}=0."
        )
    successors.update(zip(replaced, new, strict=False))
    if choices.add or choices.replace:
        return successors

    for name in new:
        held = [old for old in paying if f"_{old}_" in f"_{name}_" and old not in choices.weights]
        if len(held) == 1:
            successors.setdefault(held[0], name)
    return successors


def _weights(
    rollouts: Sequence[Rollout], names: Sequence[str], known: Mapping[str, float]
) -> tuple[dict[str, float] | None, list[str]]:
    """Those with which the stored scores add up to the stored totals, if there are any, and how they are known."""
    scored = [rollout for rollout in rollouts if _usable(rollout.reward) is not None]
    if not scored or not names:
        return None, []
    totals = np.array([rollout.reward for rollout in scored])
    parts = np.array([[_usable(rollout.rewards.get(name)) or 0.0 for name in names] for rollout in scored])
    allowed = _TOLERANCE * float(np.linalg.norm(totals - totals.mean())) + 1e-6 * float(np.linalg.norm(totals))

    guess = np.array([known.get(name, 1.0) for name in names], dtype=float)
    if np.linalg.norm(parts @ guess - totals) <= allowed:
        weights, notes = guess, []
    elif set(names) <= set(known):
        weights, notes = guess, ["The run's last weights were used, though they do not give all of its totals."]
    else:
        correction, *_ = np.linalg.lstsq(parts, totals - parts @ guess, rcond=None)
        weights, notes = guess + correction, ["The run's weights were worked out from its totals."]
        if np.linalg.norm(parts @ weights - totals) > allowed:
            return None, []
        weights = np.array([float(f"{weight:.5g}") for weight in weights])
        weights[np.abs(weights) * np.linalg.norm(parts, axis=0) < allowed / 10] = 0.0
    if not set(names) <= set(known) and np.linalg.matrix_rank(parts) < len(names):
        notes.append("The run's scores do not settle every weight, so one may be wrong. --weight sets it.")
    return dict(zip(names, map(float, weights), strict=True)), notes


def _usable(score: float | None) -> float | None:
    if score is None or not abs(score) < LARGEST_REWARD:
        return None
    return score
