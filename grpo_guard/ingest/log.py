"""One run from any log or run folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo_guard.ingest.foreign import ForeignRun
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.run_log import Log as Log
from grpo_guard.records import Setup
from grpo_guard.stats.columns import in_batches
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_guarded_run
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import Imported


def read_log(
    path: Path,
    run: str | None = None,
    max_steps: int | None = None,
    names: NameMap | None = None,
    *,
    prefers_dump: bool = False,
) -> Log:
    """Read one run. A path that cannot be read, or not without guessing, raises LogError.

    Args:
        path: A log, a trainer's output folder, a run folder, a reports folder, a pack or a dump.
        run: The name, or the number from 1, of one of several runs in a file.
        max_steps: The planned number of steps, in place of what the log says.
        names: What the names of a foreign file stand for, where their words do not tell.
        prefers_dump: Whether to keep a folder's dump, and not its log, if the two cannot be joined.
    """
    folder = find_guarded_run(path)
    try:
        log = _guarded(folder) if folder else ForeignRun(path, run, names or NameMap(), prefers_dump).read()
    except LogError as error:
        raise LogError(f"Cannot read {path}: {error}") from None
    if folder is not None and path.is_file():
        log = replace(log, archive=path)
    return with_plan(log, max_steps)


def with_plan(log: Log, max_steps: int | None) -> Log:
    """The run with the user's planned number of steps, if there is one, in place of what its log says."""
    if max_steps and not (log.numbered and log.steps_are_updates):
        raise LogError(
            f"{log.shown_path} has no optimizer steps, so a planned number of steps cannot be compared with it. "
            "Leave --max-steps out, or name its steps with --map step=NAME."
        )
    return replace(log, planned_steps=max_steps or log.planned_steps)


def _guarded(folder: Path) -> Log:
    reader = RunReader(folder)
    info = reader.info()
    if "overseer" in info.settings:
        raise LogError(
            "it is an overseer's evaluation, with no training in it. Open its report.html, or run `grpo-guard verify`."
        )
    setup = Setup.of_guarded_run(info.settings, reader.versions())
    imported = info.imported or Imported()
    if info.imported:
        version = reader.versions().get(imported.framework)
        setup = Setup(imported.framework, str(version) if version else None, setup.settings)
    return Log(
        folder,
        f"imported from {imported.format}" if info.imported else "run folder",
        numbered=imported.numbered,
        steps_are_updates=imported.steps_are_updates,
        notes=info.notes if info.imported else (),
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
