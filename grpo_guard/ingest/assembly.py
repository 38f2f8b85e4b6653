"""Makes one run of the rows that were read from a foreign log."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from grpo_guard._core.text import count_of, one_line
from grpo_guard.ingest.aliases import WANDB_COUNTER
from grpo_guard.ingest.choice import Choice, choose
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.plan import planned_steps, stated_plan, stride_of
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.run_log import Log
from grpo_guard.ingest.runs import Run, choose_consecutive, find_runs, without_samples, without_strays
from grpo_guard.ingest.steps import batches_of, steps_of
from grpo_guard.ingest.trainer import setup_of

_NOTED_CHARACTERS = 120


def log_of(path: Path, store: RowStore, metadata: LogMetadata, wanted: str | None) -> Log:
    """The run in these rows, or of several the `wanted` one. It may be called again when the store has grown."""
    metadata = replace(metadata, notes=list(dict.fromkeys(metadata.notes)))  # the readers' own stays as it is
    indices: Sequence[int] = range(len(store))
    if len(store.runs) > 1:
        metadata.run_name = _choose_side_by_side(store.runs, wanted)
        indices = store.runs[metadata.run_name]
        wanted = None
    elif store.runs:
        metadata.run_name = metadata.run_name or next(iter(store.runs))
    own = metadata.runs.get(metadata.run_name)
    if own:
        metadata.settings, metadata.planned_steps = own.settings, own.planned_steps

    runs, choice = _runs_in(store, indices, metadata)
    index, note = choose_consecutive([len(run.indices) for run in runs], wanted)
    run = runs[index]
    if note:
        metadata.notes.append(note)
    run.averages = choice.numbering.is_shared
    if choice.name_of("step") == WANDB_COUNTER:
        metadata.steps_are_updates = False
    metadata.plan(stated_plan(store, runs[-1], choice, metadata))
    stride = None
    if len(runs) == 1 and not run.numbered:
        stride = stride_of(store, run, metadata)
    run.stride = stride or 1
    is_last = run is runs[-1]
    error = _crash_of(run, runs, store, metadata)
    return Log(
        path,
        metadata.format,
        steps=partial(steps_of, store, run),
        batches=partial(batches_of, store, run),
        numbered=run.numbered,
        planned_steps=planned_steps(store, run, metadata, last=is_last, stride=stride),
        finished=run.finished and is_last,
        settings=metadata.settings,
        setup=setup_of(store, run, choice, metadata),
        error=error,
        notes=(*metadata.notes, *_notes(run, store, metadata), *choice.notes),
        name=metadata.run_name or str(metadata.settings.get("run_name") or ""),
        steps_are_updates=metadata.steps_are_updates,
    )


def _runs_in(store: RowStore, indices: Sequence[int], metadata: LogMetadata) -> tuple[list[Run], Choice]:
    """At least one run, and the names that it is read from."""
    if metadata.format == "table" and not len(store) and not metadata.bad_values:
        raise LogError("it has headings, and no rows under them.")
    indices = without_samples(store, indices)
    if metadata.among_other_output:
        indices, strays = without_strays(store, indices)
        if strays:
            metadata.notes.append(f"Left out: {count_of(strays, 'printed row')} not from the trainer.")
    choice = choose(store.rows(indices), metadata)
    store.use(choice.sources, indices, choice.numbering.steps)
    runs = find_runs(store, indices)
    if not runs:
        raise LogError("its steps go back, as at a resume, and no row from there on has a reward.")
    return runs, choice


def _choose_side_by_side(runs: Mapping[str, Sequence[int]], wanted: str | None) -> str:
    """The name of one of the runs that a file names."""
    if (wanted or "") in runs:
        return wanted or ""
    for number, name in enumerate(runs, 1):
        if wanted == str(number):
            return name
    raise LogError(f"it holds {len(runs)} runs side by side. Choose one with --run: {', '.join(list(runs)[:20])}.")


def _crash_of(run: Run, runs: Sequence[Run], store: RowStore, metadata: LogMetadata) -> str | None:
    """The error that ended the run's training. An ending that is no crash gets a note."""
    if run is not runs[-1]:
        following = next(later for earlier, later in pairwise(runs) if earlier is run)
        between = [error for index, error in store.errors.items() if run.indices[-1] < index <= following.indices[0]]
        return between[0] if between and not run.finished else None

    last_step = store.step(run.indices[-1]) or 0
    is_complete = run.finished or last_step >= (metadata.planned_steps or math.inf)
    if is_complete and metadata.error:
        metadata.notes.append(f"An error came after training ended: {one_line(metadata.error, _NOTED_CHARACTERS)}")
        return None
    if metadata.was_signalled and not is_complete:
        metadata.notes.append("A signal from outside ended the run, which is no crash.")
    return metadata.error


def _notes(run: Run, store: RowStore, metadata: LogMetadata) -> Iterator[str]:
    if not run.numbered and run.stride > 1:
        yield f"The rows carry no steps. Going by the progress bar, each stands for {run.stride:,}."
    elif not run.numbered:
        yield "The log has no steps, so a step here is the number of a row."
    if not metadata.steps_are_updates:
        yield "The steps are the logger's own counter. Log or export train/global_step to get the trainer's."
    if run.repeats and not run.averages:
        yield f"Left out: {count_of(run.repeats, 'row')} with another reward for a step that already had one."
    if run.replaced:
        yield f"Left out: {count_of(run.replaced, 'row')} that a resume trained again."
    if metadata.unreadable:
        yield f"Left out: {count_of(metadata.unreadable, 'torn or damaged record')}."
    if not store.has("reward"):
        yield "The log has no total reward, so the functions' scores were summed with equal weights."
