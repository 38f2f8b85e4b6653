"""Which of a log's counters gives its steps, going by their names and by how their values move."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from grpo_guard.ingest.aliases import WANDB_COUNTER
from grpo_guard.ingest.meanings import LAST_RESORT, LIKELY, MAPPED, Meaning
from grpo_guard.ingest.row_store import Rows
from grpo_guard.ingest.words import words_of
from grpo_guard.stats.arrays import Flags, Floats

# Fewer steps than this make no curve, so a counter with so few values counts something coarser than steps.
FEWEST_STEPS = 8
# A counter that starts again so many times, each after only a few rows, is that of an inner loop.
_FEWEST_CYCLES = 3


@dataclass(frozen=True)
class Numbering:
    """How a log's rows get their steps. With no names, they are counted."""

    names: tuple[str, ...] = ()  # the counter, and others that agree with it, for the rows that lack it
    steps: Floats | None = None  # of each row, where they are not the counter's own
    is_shared: bool = False  # whether a step has several rows with rewards of their own, which are to be averaged
    note: str = ""


@dataclass(frozen=True, eq=False)
class _Counter:
    """One column that may count steps. A row without a value has that of the row before."""

    name: str
    rank: int
    everywhere: Floats
    values: Floats  # in the rows with a reward
    moves: Floats  # from each of those to the next


def number_steps(
    rows: Rows, senses: Mapping[str, Meaning], rewarded: Flags, reward: Floats, is_known: bool
) -> Numbering:
    """Choose the counter of the steps.

    Args:
        rows: Those of the log.
        senses: What each of their names may stand for.
        rewarded: The rows that have a reward.
        reward: Its values in those rows.
        is_known: Whether a known trainer wrote it. Its epoch is no step, even where that goes up by one.
    """
    counters = _counters(rows, senses, "step", rewarded)
    epochs = _counters(rows, senses, "epoch", rewarded)
    changes = (reward[1:] != reward[:-1]) & np.isfinite(reward[1:])
    counters = [counter for counter in counters if _may_count_steps(counter)]
    if counters and counters[0].rank == MAPPED:
        counters = counters[:1]
    if any(_only_rises(counter) for counter in counters if counter.name != WANDB_COUNTER):
        counters = [counter for counter in counters if not _is_a_quantity(counter)]
    outer = [counter for counter in (*epochs, *counters) if counter.name != WANDB_COUNTER]

    named = [counter for counter in counters if counter.rank < LAST_RESORT]
    unsure = [counter for counter in counters if counter.rank >= LAST_RESORT and counter.name != WANDB_COUNTER]
    fine = [counter for counter in named if not _is_coarse(counter, changes)]
    for counter in fine:
        if not _restarts(counter, outer).any() and not _is_inner(counter):
            return Numbering(_agreeing(rows, senses, counter))
    for counter in fine:
        if _restarts(counter, outer).any():
            return _counted_on(counter, outer, rewarded)
    for counter in named:
        if counter not in fine and counter.rank < LIKELY and np.count_nonzero(counter.moves) + 1 >= FEWEST_STEPS:
            note = "Several rows have rewards of their own for one step, so each step is the mean of its rows."
            return Numbering((counter.name,), is_shared=True, note=note)
    for counter in counters if is_known else (*unsure, *epochs, *counters):
        if _only_rises(counter):
            return Numbering((counter.name,))
    for counter in (*unsure, *counters):
        if counter.rank >= LAST_RESORT and not _is_coarse(counter, changes) and not _is_inner(counter):
            return _counted_on(counter, outer, rewarded)
    return Numbering()


def filled(rows: Rows, name: str) -> tuple[Floats, Flags]:
    """A column in which a row without a value has that of the row before, and the rows that have their own."""
    values = rows.values(name)
    own = ~np.isnan(values)
    return values[np.maximum.accumulate(np.where(own, np.arange(len(values)), 0))], own


def is_cycle(lengths: list[int]) -> bool:
    """Whether stretches of these lengths, between restarts of a counter, are rounds of a loop and not runs."""
    return len(lengths) >= _FEWEST_CYCLES and max(lengths) < FEWEST_STEPS


def _counters(rows: Rows, senses: Mapping[str, Meaning], kind: str, rewarded: Flags) -> list[_Counter]:
    """Those that most rewards have a value of, in their own row or since the reward before. The best name first."""
    counters = []
    for name, sense in senses.items():
        if sense.field != kind:
            continue
        everywhere, own = filled(rows, name)
        is_fresh = np.diff(np.cumsum(own)[rewarded], prepend=0) > 0
        values = np.nan_to_num(everywhere[rewarded])
        if 2 * is_fresh.sum() > len(values) or (kind == "epoch" and is_fresh.any()):
            counters.append(_Counter(name, sense.rank, everywhere, values, np.diff(values)))
    return sorted(counters, key=lambda counter: counter.rank)


def _is_whole(values: Floats) -> bool:
    return bool(((values >= 0) & (values == np.floor(values))).all())


def _only_rises(counter: _Counter) -> bool:
    return bool(len(counter.moves) and (counter.moves > 0).all() and _is_whole(counter.values))


def _is_a_quantity(counter: _Counter) -> bool:
    """Whether it goes up and down under a name that is not plainly a step's, as the `steps` of an episode do."""
    return counter.rank >= LIKELY and int(np.count_nonzero(counter.moves < 0)) >= _FEWEST_CYCLES


def _may_count_steps(counter: _Counter) -> bool:
    """A column that is called the step is believed, so that a bad value in it is refused. Others must go up."""
    if counter.rank < LIKELY or counter.name == WANDB_COUNTER:
        return True
    if not _is_whole(counter.values):
        return False
    rises, falls = (counter.moves > 0).sum(), (counter.moves < 0).sum()
    if counter.rank >= LAST_RESORT:
        return bool(rises > 4 * falls)
    is_sorted_otherwise = len(np.unique(counter.values)) == len(counter.values)
    return bool(rises >= falls or is_sorted_otherwise)


def _is_coarse(counter: _Counter, changes: Flags) -> bool:
    """Whether it mostly stands still while the reward changes. A rank's copy of a row has the same reward."""
    still = counter.moves == 0
    moved = np.count_nonzero(counter.moves)
    if not moved:
        return len(still) >= FEWEST_STEPS or (still & changes).sum() >= 2
    return bool(still.sum() > moved and (still & changes).sum() >= max(2, moved / 5))


def _is_inner(counter: _Counter) -> bool:
    """Whether it comes back to its start again and again. Rows that are only out of order repeat no value."""
    restarts = np.flatnonzero((counter.moves < 0) & (counter.values[1:] <= counter.values[0])) + 1
    repeats = len(np.unique(counter.values)) < len(counter.values)
    return repeats and is_cycle(np.diff([0, *restarts, len(counter.values)]).tolist())


def _restarts(counter: _Counter, outer: list[_Counter]) -> Flags:
    """The moves at which it starts again because an epoch, or another outer loop, has moved on."""
    falls = counter.moves < 0
    for other in outer:
        rises = other.moves > 0
        if other is not counter and rises.any() and (counter.moves[rises] <= 0).all() and (falls & rises).any():
            return rises
    return np.zeros(len(falls), dtype=bool)


def _counted_on(counter: _Counter, outer: list[_Counter], rewarded: Flags) -> Numbering:
    """The counter's own values, to which those of the earlier epochs of the same run are added."""
    restarts = _restarts(counter, outer)
    if not restarts.any():
        return Numbering((counter.name,))
    starts_at_zero = counter.values.min() == 0
    stride = np.median(counter.moves[counter.moves > 0]) if (counter.moves > 0).any() else 1
    offsets = np.zeros(len(counter.everywhere))
    places = np.flatnonzero(rewarded)
    offset = 0.0
    for move in np.flatnonzero(restarts | (counter.moves < 0)):
        before = offset
        if restarts[move]:
            offset += counter.values[move] + (np.ceil(stride) if starts_at_zero else 0)
        elif counter.values[move + 1] <= counter.values[0]:  # a new run
            offset = 0.0
        # Rows without a reward may have come first in the new epoch.
        between = counter.everywhere[places[move] : places[move + 1]]
        offsets[places[move] + np.count_nonzero(between >= counter.values[move])] += offset - before
    note = f"{counter.name} starts again with each epoch, so the steps are counted on through the epochs."
    return Numbering((counter.name,), np.nan_to_num(counter.everywhere) + np.cumsum(offsets), note=note)


def _agreeing(rows: Rows, senses: Mapping[str, Meaning], counter: _Counter) -> tuple[str, ...]:
    """Its name, and those of the counters that are the same wherever both are logged."""
    names = [counter.name]
    values = rows.values(counter.name)
    for name, sense in senses.items():
        if sense.field == "step" and name != counter.name:
            both = rows.has(name) & rows.has(counter.name)
            is_related = both.any() or words_of(name) == words_of(counter.name)
            if is_related and np.array_equal(rows.values(name)[both], values[both]):
                names.append(name)
    return tuple(names)
