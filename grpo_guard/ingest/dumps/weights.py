"""Finds the weight of each reward function, for a dump that has their scores and no total."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean

import numpy as np

from grpo_guard.ingest.dumps.scores import Groups
from grpo_guard.ingest.dumps.values import is_number, number_of
from grpo_guard.records import LARGEST_REWARD, StepMetrics
from grpo_guard.stats.arrays import Floats

# Of the size of what is explained. A console rounds to four digits, and a trainer adds 1e-4 to a deviation.
_TOLERANCE = 0.003
_LOG_ROWS = 500


@dataclass(frozen=True)
class Weights:
    """The weight of each function, by its label."""

    values: Mapping[str, float]
    note: str = field(default="", compare=False)  # how they are known


def find_weights(functions: Mapping[str, str], sample: Mapping[int, Groups], logged: Iterable[StepMetrics]) -> Weights:
    """From the log beside the dump, or else from the advantages, or else all are 1.

    Args:
        functions: The label of each function's column.
        sample: Some of the dump's groups, by their step.
        logged: The steps of its log, if it has one.
    """
    labels = list(functions.values())
    source = "the log's total"
    weights = _from_log(functions, sample, logged)
    if weights is None:
        source, weights = _from_advantages(list(functions), list(chain.from_iterable(sample.values())))
    if weights is None:
        note = "The dump has no total reward, so the functions' scores were summed with equal weights."
        return Weights(dict.fromkeys(labels, 1.0), note if len(labels) > 1 else "")
    values = {label: float(f"{round(weight, 3):.3g}") + 0.0 for label, weight in zip(labels, weights, strict=True)}
    if all(weight == 1 for weight in values.values()):
        return Weights(values)
    terms = " + ".join(f"{weight:g} {label}" for label, weight in values.items())
    return Weights(values, f"The dump has no total reward. Going by {source}, it is {terms}.")


def _from_log(
    functions: Mapping[str, str], sample: Mapping[int, Groups], logged: Iterable[StepMetrics]
) -> Floats | None:
    """A column that the log has no function for has no part in the total."""
    rows = list(islice((row for row in logged if row.reward is not None and row.rewards), _LOG_ROWS))
    is_logged = np.array([any(label in row.rewards for row in rows) for label in functions.values()], dtype=float)
    means = [[row.rewards.get(label) or 0.0 for label in functions.values()] for row in rows]
    if _lacks_a_score(functions, sample):
        # The log's mean of such a function is over the rollouts that it scored, and so is no part of the total's.
        rows = [row for row in rows if row.step in sample]
        means = [_mean_scores(functions, sample[row.step]) for row in rows]
    if not rows:
        return None
    return _fitted(np.array(means), np.array([row.reward for row in rows]), is_logged)


def _lacks_a_score(columns: Collection[str], sample: Mapping[int, Groups]) -> bool:
    for groups in sample.values():
        for entry in chain.from_iterable(groups):
            for name in columns:
                score = entry.others.get(name)
                if score is None or (isinstance(score, float) and math.isnan(score)):
                    return True
    return False


def _mean_scores(columns: Collection[str], groups: Groups) -> list[float]:
    entries = list(chain.from_iterable(groups))
    return [fmean(_known(entry.others.get(name)) for entry in entries) for name in columns]


def _from_advantages(columns: Sequence[str], groups: Groups) -> tuple[str, Floats | None]:
    """A group's advantages are its centred totals, times a factor that may be 1, or may be each group's own."""
    centred, advantages = [], []
    for group in groups:
        advantage = np.array([entry.advantage for entry in group], dtype=float)
        scores = np.array([[_known(entry.others.get(name)) for name in columns] for entry in group])
        if len(group) > 1 and np.isfinite(advantage).all() and np.abs(advantage).max() > 1e-3:
            centred.append(scores - scores.mean(axis=0))
            advantages.append(advantage)
    if not centred:
        return "", None
    ones = np.ones(len(columns))
    # What is left of each function's scores beside the direction of the advantages must cancel in the total.
    across = [
        scores - np.outer(advantage, advantage @ scores) / (advantage @ advantage)
        for scores, advantage in zip(centred, advantages, strict=True)
    ]
    all_centred, all_across = np.concatenate(centred), np.concatenate(across)
    if _cancels(all_across, all_centred, ones):
        return "", ones
    unscaled = _fitted(all_centred, np.concatenate(advantages), ones)
    if unscaled is not None and len(centred) > len(columns):
        return "the advantages", unscaled
    varies = np.abs(all_centred).max(axis=0) > 0
    _, sizes, directions = np.linalg.svd(all_across[:, varies], full_matrices=False)
    free = directions[sizes <= _TOLERANCE * np.linalg.norm(all_centred)]
    weights = ones.copy()
    weights[varies] = free.T @ (free @ ones[varies])
    agreement = np.concatenate(advantages) @ (all_centred @ weights)
    if not agreement or not _cancels(all_across, all_centred, weights):
        return "", None
    weights[varies] *= np.sign(agreement) / np.abs(weights[varies]).max()
    return "the advantages, and up to a common factor", weights


def _cancels(across: Floats, centred: Floats, weights: Floats) -> bool:
    return bool(np.linalg.norm(across @ weights) <= _TOLERANCE * np.linalg.norm(centred @ weights))


def _fitted(parts: Floats, totals: Floats, guess: Floats) -> Floats | None:
    """The weights nearest to the guess with which the parts add up to the totals, if there are any."""
    if not (np.isfinite(parts).all() and np.isfinite(totals).all()):
        return None
    correction, *_ = np.linalg.lstsq(parts, totals - parts @ guess, rcond=None)
    for weights in (guess, guess + correction):
        if np.linalg.norm(parts @ weights - totals) <= _TOLERANCE * np.linalg.norm(totals):
            return np.asarray(weights, dtype=float)
    return None


def _known(value: object) -> float:
    """A trainer leaves out a score that is absent."""
    number = number_of(value) if is_number(value) else None
    return number if number is not None and abs(number) < LARGEST_REWARD else 0.0
