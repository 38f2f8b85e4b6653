"""One run from any log or run folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo_guard.ingest.assembly import log_of
from grpo_guard.ingest.folders import find_logs
from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.run_log import Log as Log
from grpo_guard.records import Setup
from grpo_guard.stats.columns import in_batches
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_guarded_run
from grpo_guard.store.reader import RunReader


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

    return log_of(path, store, metadata, wanted)
