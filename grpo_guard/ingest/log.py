"""One run from any log or run folder."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from grpo_guard._core.text import count_of, one_line
from grpo_guard.ingest.folders import find_logs
from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.plan import planned_steps, stride_of
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.runs import Run, find_runs, without_strays
from grpo_guard.ingest.steps import batches_of, steps_of
from grpo_guard.ingest.trainer import setup_of
from grpo_guard.records import Setup, StepMetrics
from grpo_guard.stats.columns import Columns, in_batches
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_guarded_run
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo

_REAL_RUN_ROWS = 8
_NOTED_CHARACTERS = 120


@dataclass(frozen=True)
class Log:
    """One training run, as a log or a run folder tells it."""

    path: Path
    format: str  # its name, for a person
    steps: Callable[[], Iterator[StepMetrics]]  # each call starts from the first
    batches: Callable[[], Iterator[Columns]]  # the same steps, many at a time
    numbered: bool = True  # False where the rows carry no steps, and were counted
    planned_steps: int | None = None
    finished: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what was left out or assumed
    completions: int | None = None  # set for a file of completions
    steps_are_updates: bool = True  # False for W&B's own counter
    setup: Setup = field(default_factory=Setup)
    error: str | None = None  # what the run crashed with
    info: RunInfo | None = None  # set for a guarded run, whose folder is `path`
    name: str = ""  # that its owner gave the run, such as TRL's `run_name`


def read_log(path: Path, run: str | None = None, max_steps: int | None = None, names: NameMap | None = None) -> Log:
    """Read one run. A path that cannot be read, or not without guessing, raises LogError.

    Args:
        path: A log, a trainer's output folder, a run folder, a reports folder or an unzipped pack.
        run: The name, or the number from 1, of one of several runs in a file.
        max_steps: The planned number of steps, in place of what the log says.
        names: What the names of a foreign file stand for, where their words do not tell.
    """
    folder = find_guarded_run(path)
    try:
        log = _guarded(folder) if folder else _foreign(path, run, names or NameMap())
    except LogError as error:
        raise LogError(f"Cannot read {path}: {error}") from None
    if max_steps and not (log.numbered and log.steps_are_updates):
        raise LogError(f"{path} has no optimizer steps, so a planned number of steps cannot be compared with it.")
    return replace(log, planned_steps=max_steps or log.planned_steps)


def _guarded(folder: Path) -> Log:
    reader = RunReader(folder)
    info = reader.info()
    setup = Setup.of_guarded_run(info.settings, reader.versions())
    return Log(
        folder,
        "run folder",
        steps=partial(reader.read, streams.STEPS),
        batches=lambda: in_batches(reader.read(streams.STEPS)),
        planned_steps=info.max_steps or None,
        finished=info.status != "running",
        settings=setup.settings,
        setup=setup,
        error=info.reason if info.status == "crashed" else None,
        info=info,
        name=str(setup.settings.get("run_name") or ""),
    )


def _foreign(path: Path, wanted: str | None, names: NameMap) -> Log:
    metadata = LogMetadata(names)
    store = RowStore(metadata)
    files = find_logs(path) if path.is_dir() else [path]
    for file in files:
        for row in read_rows(file, metadata):
            store.add(row)

    indices: Sequence[int] = range(len(store))
    if len(store.runs) > 1:
        indices = _choose_side_by_side(store.runs, wanted)
        wanted = None
    runs = _runs_in(store, indices, metadata)
    run = _choose_consecutive(runs, wanted, metadata)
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
        setup=setup_of(store, run, metadata),
        error=error,
        notes=(*metadata.notes, *_notes(run, store, metadata)),
        completions=metadata.completions,
        name=metadata.run_name or str(metadata.settings.get("run_name") or ""),
        steps_are_updates=metadata.steps_are_updates,
    )


def _runs_in(store: RowStore, indices: Sequence[int], metadata: LogMetadata) -> list[Run]:
    """At least one, or it raises."""
    if metadata.among_other_output:
        kept = without_strays(store, indices)
        strays = len(indices) - len(kept)
        if strays:
            metadata.notes.append(f"Left out: {count_of(strays, 'printed row')} not from the trainer.")
        indices = kept
    runs = find_runs(store, indices)
    if runs:
        return runs
    if metadata.format == "table" and not len(store):
        raise LogError("it has headings, and no rows under them.")
    seen = "No line of it holds training metrics."
    if store.names:
        seen = f"It has: {', '.join(store.names)}."
    raise LogError(f"no row has a reward, so it is not the log of an RL run. {seen}")


def _choose_side_by_side(runs: Mapping[str, Sequence[int]], wanted: str | None) -> Sequence[int]:
    """The rows of one of the runs that a file names."""
    name = wanted or ""
    if name in runs:
        return runs[name]
    for number, rows in enumerate(runs.values(), 1):
        if name == str(number):
            return rows
    raise LogError(f"it holds {len(runs)} runs side by side. Choose one with --run: {', '.join(list(runs)[:20])}.")


def _choose_consecutive(runs: Sequence[Run], wanted: str | None, metadata: LogMetadata) -> Run:
    """One of the runs that follow each other: by default the last."""
    by_number = {str(number): run for number, run in enumerate(runs, 1)}
    if not wanted:
        # A false start after a real run must not hide it.
        real = [number for number, run in by_number.items() if len(run.indices) >= _REAL_RUN_ROWS]
        wanted = real[-1] if real else str(len(runs))
    if wanted not in by_number:
        raise LogError(f"it holds {count_of(len(runs), 'run')}, numbered from 1, and none is {wanted!r}.")
    if len(runs) > 1:
        metadata.notes.append(f"This is run {wanted} of {len(runs)} that follow each other. Choose another with --run.")
    return by_number[wanted]


def _crash_of(run: Run, runs: Sequence[Run], store: RowStore, metadata: LogMetadata) -> str | None:
    """The error that ended the run's training. An ending that is no crash gets a note."""
    if run is not runs[-1]:
        following = next(later for earlier, later in pairwise(runs) if earlier is run)
        between = [error for index, error in store.errors.items() if run.indices[-1] < index <= following.indices[0]]
        return between[0] if between and not run.finished else None

    last_step = store.value(run.indices[-1], "step") or 0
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
        yield "The steps are W&B's own counter. Export train/global_step with it to get the trainer's."
    if run.repeats:
        yield f"Left out: {count_of(run.repeats, 'row')} with another reward for a step that already had one."
    if run.replaced:
        yield f"Left out: {count_of(run.replaced, 'row')} that a resume trained again."
    if metadata.unreadable:
        yield f"Left out: {count_of(metadata.unreadable, 'torn or damaged record')}."
    if not any("reward" in store.layout(index).positions for index in run.indices):
        yield "The log has no total reward, so the functions' scores were summed with equal weights."
