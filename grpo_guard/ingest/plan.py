"""How long a log's run was meant to be."""

import numpy as np

from grpo_guard.ingest.choice import Choice
from grpo_guard.ingest.metadata import LogMetadata
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.runs import Run
from grpo_guard.ingest.steps import batches_of

_ROWS_OF_A_STEP = 50  # at most, as a rule


def stated_plan(store: RowStore, run: Run, choice: Choice, metadata: LogMetadata) -> int | None:
    """The planned steps as the rows give them: "7/400", a column such as `total_steps`, or the share that is done."""
    counter = choice.name_of("step")
    if counter is None:
        return None
    last = store.table(run.indices[-_ROWS_OF_A_STEP:])
    last_step = np.nanmax(last.values("step"), initial=0)
    plan: float | None = metadata.counts_up_to.get(counter)
    epochs = metadata.counts_up_to.get(choice.name_of("epoch") or "")
    if choice.numbering.steps is not None:  # its counter is that of one epoch
        plan = plan * epochs if plan and epochs else None
    elif plan and epochs and epochs > 1 and np.nanmax(last.values("epoch"), initial=0) <= 1:
        plan = None  # it is too soon to tell whether the counter starts again
    stated = last.values("plan")[last.has_number("plan")]
    if len(stated) > 1 and (stated == stated[0]).all():
        plan = plan or stated[0]
    done = np.flatnonzero(last.has_number("step") & (last.values("share_done") > 1e-9))
    if len(done):  # such a log counts its steps from 0
        plan = plan or (last.values("step")[done[-1]] + 1) / last.values("share_done")[done[-1]]
    return round(plan) if plan and last_step <= plan < 1e12 else None


def stride_of(store: RowStore, run: Run, metadata: LogMetadata) -> int | None:
    """For rows without steps: how many steps each stands for, if a progress bar shows that."""
    rows = sum("loss" in store.layout(index).positions for index in run.indices)
    furthest = max(metadata.bars.values(), default=0)
    stride = round(furthest / max(rows, 1))
    fits_the_bar = stride >= 1 and abs(furthest - stride * rows) <= 2 * stride
    if fits_the_bar and share_logged(store, run) > 0.9:
        return stride
    return None


def planned_steps(store: RowStore, run: Run, metadata: LogMetadata, *, last: bool, stride: int | None) -> int | None:
    """In the units of the run's steps. What the file states is taken to be about its last run."""
    if last and (run.numbered or stride) and metadata.steps_are_updates:
        if metadata.planned_steps:
            return metadata.planned_steps
        total_of_bar = max(metadata.bars, key=metadata.bars.__getitem__, default=None)
        if stride and total_of_bar:
            return total_of_bar

    share = 1.0 if run.numbered else share_logged(store, run)
    # A log that begins halfway is not the whole run, and its flat reward may be a plateau.
    if not run.finished and share > 0.7:
        return None
    count = 0
    last_step = 0
    for batch in batches_of(store, run):
        count += len(batch.steps)
        last_step = batch.steps[-1]
    if not count:
        return None
    logged = last_step if metadata.steps_are_updates else count
    return round(logged / share)


def share_logged(store: RowStore, run: Run) -> float:
    """The share of the run so far that the log covers, going by the epochs."""
    epochs = []
    for index in run.indices:
        epoch = store.value(index, "epoch")
        if epoch is not None:
            epochs.append(epoch)
    if len(epochs) < 2 or not 0 <= epochs[0] < epochs[-1] < 1e9:
        return 1.0
    if epochs[0] <= 1 and all(epoch.is_integer() for epoch in epochs):  # the number of the epoch that is under way
        return 1.0
    share = (epochs[-1] - epochs[0]) / epochs[-1] * len(epochs) / (len(epochs) - 1)
    if share > 0.9:
        return 1.0
    return max(share, 1e-3)
