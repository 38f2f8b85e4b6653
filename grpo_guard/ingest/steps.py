"""Turns the rows of one run into its steps. It tells training rows from the rest, and merges the rows of a step."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from grpo_guard.ingest.aliases import HINTS
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.runs import Run
from grpo_guard.ingest.table import Table
from grpo_guard.records import StepMetrics
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.stats.columns import BATCH_STEPS, Column, Columns

_Steps = NDArray[np.int64]  # the step of each row

_ROLLOUT_FIELDS = (
    *("reward", "reward_std", "reward_low", "reward_high", "rewards", "reward_stds"),
    *("length", "tied_share", "truncated_share"),
)
_OCCASIONAL_FIELDS = ("held_out", "eval_mark", "end_mark")


def batches_of(store: RowStore, run: Run) -> Iterator[Columns]:
    """The run's steps, a bounded number at a time."""
    start = 0
    step_before = 0
    longest_before = 0.0
    size = BATCH_STEPS
    while start < len(run.indices):
        table = store.table(run.indices[start : start + size])
        _drop_blanks(table)
        _apply_hints(table)
        longest_so_far = _mend_cut_off_share(table, longest_before)
        if not store.has("reward"):
            _sum_functions(table)
        steps = _number_rows(table, run, step_before)
        taken = len(table)
        if start + taken < len(run.indices):  # the last step may have more rows, so it waits for the next batch
            taken = int(np.searchsorted(steps, steps[-1]))
        if not taken:
            size *= 2
            continue
        if run.averages:
            _average(table, steps)
        columns = _merged(table, steps[:taken])
        if columns.steps:
            yield columns
        start += taken
        step_before = int(steps[taken - 1])
        longest_before = float(longest_so_far[taken - 1])
        size = BATCH_STEPS


def steps_of(store: RowStore, run: Run) -> Iterator[StepMetrics]:
    """The same, one by one."""
    for batch in batches_of(store, run):
        yield from batch.rows()


def _drop_blanks(table: Table) -> None:
    """pandas writes NaN for a value that a row lacks. No fault makes a length or a learning rate NaN."""
    no_rollouts = table.has_nan("length")
    has_blanks = no_rollouts.copy()
    for name in _OCCASIONAL_FIELDS:
        has_blanks |= table.has_nan(name)
    shows_training = table.has("learning_rate") | table.has_number("reward", "length", "loss")
    no_training = table.has_nan("learning_rate") | (has_blanks & ~shows_training)

    for field, names in _fields(table).items():
        blank = ~table.has_number(*names)
        if field in _ROLLOUT_FIELDS:
            blank &= no_training | no_rollouts
        elif field not in _OCCASIONAL_FIELDS:
            blank &= no_training
        for name in names:
            table.drop(name, blank)


def _apply_hints(table: Table) -> None:
    """Use the columns that only help to read the others."""
    no_advantage = table.values("top_advantage") == 0
    table.put("reward_std", no_advantage & ~table.has("reward_std"), 0.0)
    table.drop("tied_share", table.values("groups") == 0)  # such a file gives a share of no groups as 0
    tied = table.values("groups_all_wrong") + table.values("groups_all_right")
    groups = tied + table.values("groups_mixed")
    counted = np.isfinite(groups) & (groups > 0) & ~table.has("tied_share")
    table.put("tied_share", counted, tied[counted] / groups[counted])

    no_loss = ~table.has("loss")
    # Older TRL logs an evaluation's reward under the training name.
    misnamed = no_loss & table.has("eval_mark") & table.has("reward") & ~table.has("held_out")
    table.put("held_out", misnamed, table.values("reward")[misnamed])
    evaluation_or_summary = no_loss & table.has("eval_mark", "end_mark")
    for name in table.names():
        if name not in ("step", "held_out"):
            table.drop(name, evaluation_or_summary)


def _mend_cut_off_share(table: Table, longest_before: float) -> Floats:
    """verl counts a completion as cut off if it fills the padded batch, which may be only as wide as its longest.

    None is cut off in a step whose longest is shorter than an earlier one. Returns the longest up to each row.
    """
    longest = table.values("longest")
    longest_so_far: Floats = np.maximum.accumulate(np.fmax(longest, longest_before))
    table.put("truncated_share", table.has("truncated_share") & (longest < longest_so_far), 0.0)
    return longest_so_far


def _sum_functions(table: Table) -> None:
    functions = table.names("rewards/")
    scored = table.has(*functions)
    total = np.zeros(len(table))
    with np.errstate(all="ignore"):  # a sum that is not finite is for the detectors to report
        for name in functions:
            total += np.where(table.has_number(name), table.values(name), 0.0)
    table.put("reward", scored, total[scored])


def _number_rows(table: Table, run: Run, step_before: int) -> _Steps:
    """The step of each row, which never goes down. A row for a step that has passed is emptied."""
    if not run.numbered:
        return step_before + run.stride * np.cumsum(table.has("reward", "loss"), dtype=np.int64)
    logged = table.values("step")
    steps = np.maximum.accumulate(np.fmax(logged, step_before))
    passed = logged < steps
    for name in table.names():
        table.drop(name, passed)
    return steps.astype(np.int64)


def _average(table: Table, steps: _Steps) -> None:
    """Give each row its step's mean."""
    _, places = np.unique(steps, return_inverse=True)
    for name in table.names():
        rows = table.has(name)
        with np.errstate(all="ignore"):  # a mean that is not finite is for the detectors to report
            means = np.bincount(places[rows], table.values(name)[rows]) / np.bincount(places[rows])
        table.put(name, rows, means[places[rows]])


def _merged(table: Table, steps: _Steps) -> Columns:
    """Where the rows of a step disagree the first holds, as the later one is a repeat or a summary."""
    fields = _fields(table)
    for field in (*HINTS, "step"):
        fields.pop(field, None)
    sources = {field: _first_of_each_step(table.has(*names), steps) for field, names in fields.items()}
    numbers = np.unique(steps[np.concatenate(list(sources.values()))])

    columns = Columns(numbers.tolist())
    for field, names in fields.items():
        for name in names:
            rows = sources[field][table.has(name)[sources[field]]]
            if len(rows):
                cells = np.full(len(numbers), None)
                cells[np.searchsorted(numbers, steps[rows])] = table.values(name)[rows]
                column: Column = cells.tolist()
                columns.values[name] = column
    return columns


def _first_of_each_step(wanted: Flags, steps: _Steps) -> NDArray[np.intp]:
    rows = np.flatnonzero(wanted[: len(steps)])
    _, first = np.unique(steps[rows], return_index=True)
    return rows[first]


def _fields(table: Table) -> dict[str, list[str]]:
    """The columns of each field. The reward functions' scores go together, and so do the decisions."""
    fields: dict[str, list[str]] = {}
    for name in table.names():
        field, _, _ = name.partition("/")
        fields.setdefault(field, []).append(name)
    return fields
