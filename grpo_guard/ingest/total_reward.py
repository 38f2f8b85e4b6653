"""Which of a log's names is the total reward, and which are the reward functions.

Of several rewards, the total is the one that is the sum of the others. A step's mean goes before a running mean, an
epoch's mean and the rewards of single rollouts. The functions are summed only if there is no total. With no reward at
all, an accuracy stands in, if some other name shows that the run is not supervised. Two names that may each be the
total refuse the log, with the flags that choose between them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from grpo_guard._core.text import one_line
from grpo_guard.ingest.counters import FEWEST_STEPS, filled
from grpo_guard.ingest.mapping import flags_for
from grpo_guard.ingest.meanings import (
    LAST_RESORT,
    LIKELY,
    MAPPED,
    PLAIN,
    Meaning,
    is_of_rl,
    is_side_goal,
    names_a_reward,
)
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.row_store import Rows
from grpo_guard.ingest.words import words_of
from grpo_guard.stats.arrays import Floats

Senses = Mapping[str, Meaning]  # by name, the best first

# Printed numbers are rounded, so a sum is off by a little: this share of the total's spread.
_ROUNDING = 0.02
# A running mean over four or more steps moves by less than half as much as the curve itself.
_SMOOTHED_MOVES = 0.5
_SAMPLE_ROWS = 2000  # that show how columns are related
_MAX_COMPARED = 12


def choose_total(
    rows: Rows, senses: Senses, all_names: Sequence[str], is_known: bool
) -> tuple[dict[str, Meaning], list[str]]:
    """The names to read for the total and the functions, with notes. No names if the log has no reward.

    Args:
        rows: Those of the log.
        senses: What each of their names may stand for.
        all_names: Those of all its numbers.
        is_known: Whether a known trainer wrote it, whose names need no evidence.

    Raises:
        LogError: Several names may be the total.
    """
    totals = {name: sense for name, sense in senses.items() if sense.field == "reward"}
    functions = _functions(senses)
    best = next(iter(totals), None)
    if best and (totals[best].rank == MAPPED or (is_known and totals[best].rank < PLAIN)):
        return {best: totals[best]} | _without_copies(rows, functions, best), []

    totals = _curves_of_steps(rows, senses, totals)
    total = _sum_among(rows, totals, functions) or _best_total(rows, totals, functions)
    if total:
        sense = totals.get(total) or Meaning("reward", rank=LIKELY)
        rivals = [name for name in totals if totals[name].rank < LIKELY and not is_same(rows, name, total)]
        notes = []
        if rivals:
            notes.append(f"The reward is {one_line(total)}. For another: {flags_for('reward', rivals)}.")
        return {total: sense} | _without_copies(rows, functions, total), notes
    if functions:
        return _functions_alone(rows, senses, functions), []
    return _accuracy_as_reward(rows, senses, all_names)


def is_same(rows: Rows, first: str, second: str) -> bool:
    """Whether two names have the same values wherever both are logged, or else are two spellings of one name."""
    if first == second:
        return True
    both = rows.has(first) & rows.has(second)
    if not both.any():
        return words_of(first) == words_of(second)
    return bool(np.allclose(rows.values(first)[both], rows.values(second)[both], atol=1e-6, equal_nan=True))


def _ambiguous(names: Sequence[str]) -> LogError:
    return LogError(f"several names may be the total reward. Choose one with {flags_for('reward', names)}.")


def _functions(senses: Senses) -> dict[str, Meaning]:
    """The best name of each function. Beside a trainer's list of them, other names of rewards are no functions."""
    by_part: dict[str, str] = {}
    candidates = {name: sense for name, sense in senses.items() if sense.field == "rewards"}
    has_list = any(MAPPED < sense.rank <= LIKELY for sense in candidates.values())
    has_standard = any(MAPPED < sense.rank < PLAIN for sense in candidates.values())
    for name, sense in candidates.items():
        if not (has_list and sense.rank > LIKELY) and not (has_standard and sense.rank >= PLAIN):
            by_part.setdefault(sense.part, name)
    return {name: sense for name, sense in candidates.items() if by_part.get(sense.part) == name}


def _without_copies(rows: Rows, functions: Senses, total: str) -> dict[str, Meaning]:
    """Without the total, and without what is a function only by its words and is the total under another name."""
    kept = {}
    for name, sense in functions.items():
        if name != total and (sense.rank <= LIKELY or len(functions) > 1 or not is_same(rows, name, total)):
            kept[name] = sense
    return kept


def _curves_of_steps(rows: Rows, senses: Senses, totals: Senses) -> dict[str, Meaning]:
    """Without the summaries of epochs, the rewards of single rollouts, and running means, where there is better."""
    if len(totals) < 2:
        return dict(totals)
    names = list(totals)[:_MAX_COMPARED]
    steps = _steps_of_rows(rows, senses)
    covered = {name: len(np.unique(steps[rows.has(name)])) for name in names}
    most = max(covered[name] for name in names if totals[name].rank < LAST_RESORT or name == names[0])
    names = [name for name in names if 2 * covered[name] >= most]
    single = [name for name in names if rows.counts[name] < 2 * covered[name] and totals[name].rank < LAST_RESORT]
    names = single or names
    raw = [name for name in names if not any(_is_smoothed(rows, name, other) for other in names if other != name)]
    return {name: totals[name] for name in raw}


def _steps_of_rows(rows: Rows, senses: Senses) -> Floats:
    """A number for each row, which changes when any counter that is named for steps does."""
    counters = [name for name, sense in senses.items() if sense.field == "step" and sense.rank < LAST_RESORT]
    moved = np.zeros(len(rows), dtype=bool)
    for name in counters:
        values = np.nan_to_num(filled(rows, name)[0])
        moved[1:] |= values[1:] != values[:-1]
    if not moved.any():
        return np.arange(len(rows), dtype=float)
    return np.cumsum(moved, dtype=float)


def _sample(rows: Rows, names: Sequence[str]) -> Floats:
    """A column for each name, of rows in which all are ordinary numbers."""
    chosen = np.ones(len(rows), dtype=bool)
    for name in names:
        chosen &= np.abs(rows.values(name)) < 1e100
    places = np.flatnonzero(chosen)[:_SAMPLE_ROWS]
    return np.column_stack([rows.values(name)[places] for name in names])


def _is_smoothed(rows: Rows, name: str, other: str) -> bool:
    """Whether it follows the other's level from behind, with much smaller moves."""
    values, raw = _sample(rows, (name, other)).T
    if len(values) < FEWEST_STEPS or abs(values.mean() - raw.mean()) > raw.std():
        return False
    moves, pulls = np.diff(values), raw[1:] - values[:-1]
    if not 0 < np.abs(moves).mean() < _SMOOTHED_MOVES * np.abs(np.diff(raw)).mean():
        return False
    # A batch's mean is steadier than one rollout's reward too, but it falls back after each move.
    falls_back = np.sum(moves[1:] * moves[:-1]) < -0.3 * np.sum(moves**2)
    return bool(np.sum(moves * pulls) > 0 and not falls_back)


def _sum_among(rows: Rows, totals: Senses, functions: Senses) -> str | None:
    """The name whose values are the sum of those of several others. Of two, the one with more terms."""
    is_plain_by_its_name = len(totals) == 1 and all(sense.rank < LIKELY for sense in totals.values())
    if is_plain_by_its_name or len(totals) + len(functions) > _MAX_COMPARED:
        return None
    best, most_terms = None, 1
    for name in totals or functions:
        parts = [other for other in functions if other != name]
        others = [other for other in totals if not is_same(rows, other, name)]
        for terms in (parts, *([*parts, other] for other in others), [*parts, *others]):
            count = _terms_of_sum(_sample(rows, (name, *terms))) if len(terms) > 1 else 0
            if count > most_terms:
                best, most_terms = name, count
    return best


def _terms_of_sum(sample: Floats) -> int:
    """How many of the later columns the first is a sum of, with equal or with any positive weights. 0 if of none."""
    total, terms = sample[:, 0], sample[:, 1:]
    if len(total) < 2 or not total.std():
        return 0
    terms = terms[:, terms.any(axis=0)]
    tolerance = _ROUNDING * total.std()
    if np.abs(terms.sum(axis=1) - total).mean() <= tolerance:
        return int(terms.shape[1])
    if len(total) < max(FEWEST_STEPS, 2 * terms.shape[1]) or not terms.size:
        return 0
    weights = np.linalg.lstsq(terms, total, rcond=None)[0]
    shares = weights * np.abs(terms).mean(axis=0)
    fits = np.abs(terms @ weights - total).mean() <= tolerance
    # Weights above 1 in all terms are those of a sum over the batch.
    if fits and (shares > -tolerance).all() and weights.min() < 1.5:
        return int((shares > tolerance).sum())
    return 0


def _best_total(rows: Rows, totals: Senses, functions: Senses) -> str | None:
    if not totals:
        return None
    best, sense = next(iter(totals.items()))
    rivals = [name for name, other in totals.items() if other.rank == sense.rank and not is_same(rows, name, best)]
    if len(functions) == 1 and sense.rank >= PLAIN and not names_a_reward(best):  # `score` beside `task_reward`
        rivals += [name for name in functions if not is_side_goal(name) and not is_same(rows, name, best)]
    if rivals:
        raise _ambiguous([best, *rivals])
    return best


def _functions_alone(rows: Rows, senses: Senses, functions: Senses) -> dict[str, Meaning]:
    """With no total: a trainer's list of functions is summed, and so is a task's reward with its side goals."""
    names = list(functions)
    if functions[names[0]].rank <= LIKELY:
        return dict(functions)
    main = [name for name in names if not is_side_goal(name)]
    if main and len(main) < len(names):
        return dict(functions)
    accuracies = [name for name, sense in senses.items() if sense.field == "accuracy"]
    if not main and accuracies:
        raise _ambiguous([*accuracies, *names])
    if not all(is_same(rows, names[0], name) for name in names):
        raise _ambiguous(names)
    return {names[0]: Meaning("reward", rank=LIKELY)}


def _accuracy_as_reward(rows: Rows, senses: Senses, all_names: Sequence[str]) -> tuple[dict[str, Meaning], list[str]]:
    """A supervised run logs an accuracy too, so some other name must show that this one is not."""
    names = [name for name, sense in senses.items() if sense.field == "accuracy"]
    names = names or [name for name, sense in senses.items() if sense.field == "gold"]
    if not names or not any(is_of_rl(name) or names_a_reward(name) for name in (*names, *_others(all_names))):
        return {}, []
    most = max(rows.counts[name] for name in names)
    candidates = {name: senses[name] for name in names if 2 * rows.counts[name] > most}
    total = _best_total(rows, candidates, {})
    assert total is not None
    note = f"No name is a reward, so {one_line(total)} is taken for it."
    return {total: replace(senses[total], field="reward")}, [note]


def _others(all_names: Sequence[str]) -> list[str]:
    """A reward model's log mentions rewards, and is supervised."""
    return [name for name in all_names if not names_a_reward(name)]
