"""Splits a log's rows into runs. It finds restarts and resumes, and leaves out stray prints."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from grpo_guard._core.text import count_of
from grpo_guard.ingest.counters import FEWEST_STEPS, is_cycle
from grpo_guard.ingest.metadata import Line, LogError
from grpo_guard.ingest.row_store import TRAINER_FIELDS, Layout, RowStore

_LARGEST_STEP = 1e15
_MARKS = frozenset(("eval_mark", "end_mark", "held_out"))
# Fewer lines of one kind may be a run's opening and closing summaries.
_FEWEST_LINES = 3


@dataclass
class Run:
    """The rows of one training run, in the order of its steps."""

    numbered: bool  # whether the rows carry steps. If not, they are counted from 1.
    indices: "array[int]" = field(default_factory=lambda: array("q"))
    finished: bool = False
    replaced: int = 0  # rows that a resume trained again
    repeats: int = 0  # rows that give another reward for a step that has one
    stride: int = 1  # steps a row, where the rows carry none
    averages: bool = False  # whether a step is the mean of its rows. If not, its first row holds.


def without_strays(store: RowStore, indices: Sequence[int]) -> tuple[Sequence[int], int]:
    """The rows of a console without a user's prints and completions, and how many of those had a reward.

    Where there are rewards in a surer kind of row, those in the others are strays. The surest is a trainer's own row,
    then a line with a step, and then a progress bar.
    """
    rewards_before = _count_rewards(store, indices, lambda layout: True)[True]
    if _count_rewards(store, indices, _is_trainers_own)[True]:
        indices = _keep(store, indices, _is_trainers_own, also_without_reward=False)
    whole = _count_rewards(store, indices, _is_whole)
    if whole[True] >= min(_FEWEST_LINES, whole[False]) > 0:
        indices = _keep(store, indices, _is_whole)
    bars = _count_rewards(store, indices, _is_bar)
    if bars[True] > bars[False]:
        indices = _keep(store, indices, _is_bar)
    else:
        indices = _keep(store, indices, lambda layout: not _is_bar(layout), also_without_reward=False)
    full = _count_rewards(store, indices, _is_full)
    if full[True] >= min(_FEWEST_LINES, full[False]) > 0:
        indices = _keep(store, indices, _is_full)
    return indices, rewards_before - _count_rewards(store, indices, lambda layout: True)[True]


def without_samples(store: RowStore, indices: Sequence[int]) -> Sequence[int]:
    """The rows without those of single rollouts, if the steps have rows and rewards of their own."""
    if not store.has_samples:
        return indices
    of_steps = _count_rewards(store, indices, lambda layout: not _is_sample(layout) and "step" in layout.fields)
    if of_steps[True] < _FEWEST_LINES:
        return indices
    return array("q", (index for index in indices if not _is_sample(store.layout(index))))


def _is_sample(layout: Layout) -> bool:
    return layout.line is Line.SAMPLE


def _has_reward(layout: Layout) -> bool:
    return "reward" in layout.fields or "rewards" in layout.fields


def _is_full(layout: Layout) -> bool:
    return len(TRAINER_FIELDS & layout.fields) > 1


def _is_trainers_own(layout: Layout) -> bool:
    return layout.line is None and (_is_full(layout) or ("step" in layout.fields and len(layout.fields) > 2))


def _is_whole(layout: Layout) -> bool:
    return layout.line is Line.WHOLE or (layout.line in (None, Line.SAMPLE) and "step" in layout.fields)


def _is_bar(layout: Layout) -> bool:
    return layout.line is Line.BAR


def _count_rewards(store: RowStore, indices: Sequence[int], is_of_kind: Callable[[Layout], bool]) -> Counter[bool]:
    """How many rows with a reward are of the kind, and how many are not."""
    counts: Counter[bool] = Counter()
    for layout, count in Counter(map(store.layout, indices)).items():
        if _has_reward(layout):
            counts[is_of_kind(layout)] += count
    return counts


def _keep(
    store: RowStore, indices: Sequence[int], is_of_kind: Callable[[Layout], bool], also_without_reward: bool = True
) -> Sequence[int]:
    """The rows of the kind, and those of evaluations and of the run's end."""
    kept = set()
    for layout in set(map(store.layout, indices)):
        is_marked = not _MARKS.isdisjoint(layout.fields) and not (layout.line and _has_reward(layout))
        is_marked |= layout.line is None and layout.fields == {"unused"}  # which a trainer's table may give a meaning
        if is_of_kind(layout) or is_marked or (also_without_reward and not _has_reward(layout)):
            kept.add(layout)
    return array("q", (index for index in indices if store.layout(index) in kept))


def find_runs(store: RowStore, indices: Sequence[int]) -> list[Run]:
    """The runs that follow each other in these rows. One without any reward is left out."""
    if store.has("step"):
        return _with_rewards(store, _by_step(store, indices))
    runs = _with_rewards(store, _by_epoch(store, indices))
    if is_cycle([len(run.indices) for run in runs]) and not runs[0].finished:  # the epochs of an inner loop
        return [Run(numbered=False, indices=array("q", indices), finished=runs[-1].finished)]
    return runs


def choose_consecutive(lengths: Sequence[int], wanted: str | None) -> tuple[int, str]:
    """The index of one of the runs that follow each other, by default the last, and a note if there are several."""
    numbers = [str(number) for number in range(1, len(lengths) + 1)]
    if not wanted:
        # A false start after a real run must not hide it.
        real = [number for number, length in zip(numbers, lengths, strict=True) if length >= FEWEST_STEPS]
        wanted = (real or numbers)[-1]
    if wanted not in numbers:
        raise LogError(f"it holds {count_of(len(numbers), 'run')}, numbered from 1, and none is {wanted!r}.")
    note = f"This is run {wanted} of {len(numbers)} that follow each other. Choose another with --run."
    return numbers.index(wanted), note if len(numbers) > 1 else ""


def _with_rewards(store: RowStore, runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if any(store.layout(index).is_scored for index in run.indices)]


def _by_step(store: RowStore, indices: Sequence[int]) -> list[Run]:
    """A step that goes back to the run's first begins a new run. One that goes back less far is a resume."""
    if _is_one_row_a_step(store, indices):  # as most long logs are, and the loop below is a fifth of their reading
        return [Run(numbered=True, indices=array("q", indices))]
    run = Run(numbered=True)
    runs = [run]
    kept_steps = array("d")  # of the run's rows
    first = math.inf
    newest = -1.0
    for index, step in _in_step_order(store, indices):
        if store.layout(index).is_scored:
            if step < newest and step <= first:
                run = Run(numbered=True)
                runs.append(run)
                kept_steps = array("d")
            elif step < newest:
                while kept_steps and kept_steps[-1] >= step:
                    kept_steps.pop()
                    _drop_last_row(store, run)
            elif step == newest and _contradicts(store, index, run.indices[-1]):
                run.repeats += 1
            first = min(first, step)
            newest = step
            run.finished = False
        _add_row(store, run, index)
        kept_steps.append(step)
    return runs


def _is_one_row_a_step(store: RowStore, indices: Sequence[int]) -> bool:
    """Whether the rows have valid steps that only go up, and none closes the run."""
    steps = store.table(indices, keys=("step",)).values("step")
    is_valid = (steps >= 0) & (steps < _LARGEST_STEP) & (steps == np.floor(steps))
    return not store.has("end_mark") and bool(is_valid.all() and (np.diff(steps) > 0).all())


def _in_step_order(store: RowStore, indices: Sequence[int]) -> Iterable[tuple[int, float]]:
    """Each row's index and step. A row without a step has that of the row before."""
    steps = array("d")
    training_steps = array("d")
    step = 0.0
    for index in indices:
        logged = store.step(index)
        if logged is not None and not math.isnan(logged):
            step = logged
        if not (0 <= step < _LARGEST_STEP and step.is_integer()):
            raise LogError(f"row {index + 1} has step {step:g}, and a step must be a whole number, 0 or more.")
        steps.append(step)
        if logged is not None and store.layout(index).is_scored:
            training_steps.append(step)
    goes_back = any(later < earlier for earlier, later in pairwise(steps))
    repeats = len(set(training_steps)) < len(training_steps) if goes_back else False
    if goes_back and not (repeats and any(later < earlier for earlier, later in pairwise(training_steps))):
        # No step is trained again, so this is one run whose rows, or whose metrics, came in another order.
        order = sorted(range(len(steps)), key=steps.__getitem__)
        return ((indices[position], steps[position]) for position in order)
    return zip(indices, steps, strict=True)


def _contradicts(store: RowStore, index: int, earlier: int) -> bool:
    """A reward of 0 does not, since a closing row may be all zeros."""
    reward = store.value(index, "reward")
    return bool(reward) and store.value(earlier, "reward") not in (None, reward)


def _by_epoch(store: RowStore, indices: Sequence[int]) -> list[Run]:
    """With no steps, a run begins after a closing summary, or where the epoch falls back to its start."""
    run = Run(numbered=False)
    runs = [run]
    first = math.inf
    newest = -math.inf
    for index in indices:
        # Each rank may print the same row. No two steps have the same gradient, unless it is 0.
        if run.indices and store.value(index, "grad_norm") and store.same(run.indices[-1], index):
            continue
        is_scored = store.layout(index).is_scored
        epoch = store.value(index, "epoch") if is_scored else None
        restarts = epoch is not None and epoch < newest and epoch <= first
        if restarts or (run.finished and is_scored):
            run = Run(numbered=False)
            runs.append(run)
            first = math.inf
        elif epoch is not None and epoch < newest:
            while run.indices and (store.value(run.indices[-1], "epoch") or math.inf) >= epoch:
                _drop_last_row(store, run)
        if epoch is not None:
            first = min(first, epoch)
            newest = epoch
        _add_row(store, run, index)
    return runs


def _add_row(store: RowStore, run: Run, index: int) -> None:
    run.indices.append(index)
    runtime = store.value(index, "end_mark")
    if runtime is not None and math.isfinite(runtime):
        run.finished = True


def _drop_last_row(store: RowStore, run: Run) -> None:
    if store.layout(run.indices.pop()).is_scored:
        run.replaced += 1
