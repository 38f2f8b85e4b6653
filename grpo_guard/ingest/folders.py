"""Finds the log in a folder."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from grpo_guard.ingest import wandb_files
from grpo_guard.ingest.assembly import log_of
from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.store import streams
from grpo_guard.store.catalog import is_run_folder
from grpo_guard.store.checkpoints import CHECKPOINT_PATTERN, GUARD_STATE, TRAINER_STATE
from grpo_guard.store.pack_contents import MANIFEST

_NAMED_LOGS = (TRAINER_STATE, "logging.jsonl", streams.BATCH_METRICS.file)  # the second is ms-swift's
_EVENTS = "*tfevents*"
_DATA_FILE = re.compile(r".*\.(?:jsonl?|ndjson|csv|tsv|parquet|txt|log|out)(?:\.gz)?", re.IGNORECASE)
_LOG_NAME = re.compile("metric|history|stats|progress|log.*\\.(?:json|csv|tsv)", re.IGNORECASE)
_NO_RUN_FOLDERS = ("wandb", "node_modules", "site-packages", "__pycache__")
# A home folder must not be searched for minutes.
_MAX_ENTRIES = 300_000
_MAX_TRIED = 20
_ROWS_TRIED = 50


def find_logs(folder: Path, names: NameMap, no_logs: Collection[Path] = ()) -> list[Path]:
    """The files to read, in order. `no_logs` are known to be something else."""
    named = [folder / name for name in _NAMED_LOGS]
    states = _in_order(folder.glob(f"{CHECKPOINT_PATTERN}/{TRAINER_STATE}"), lambda path: path.parent.name)
    for path in named + states[-1:]:
        if path.is_file():
            return [path]
    # The trainer starts a new folder under runs/ at each start or resume.
    for pattern in (_EVENTS, f"runs/*/{_EVENTS}", "*.parquet"):
        paths = _in_order(set(folder.glob(pattern)).difference(no_logs), lambda path: path.name)
        if paths and (pattern != "*.parquet" or _is_log(paths[0], names)):
            return paths
    run_file = wandb_files.run_file(folder)
    if run_file:
        return [run_file]

    others = sorted({path.parent for path in folder.glob(f"*/{_EVENTS}")})
    if not others:
        others = sorted(set(folder.glob("[!.]*")).difference(no_logs))
    if len(others) == 1 and not others[0].is_symlink():
        return find_logs(others[0], names, no_logs) if others[0].is_dir() else others
    files = sorted(
        set(data_files(folder, depth=2)).difference(no_logs), key=lambda path: (not _LOG_NAME.search(path.name), path)
    )
    logs = [path for path in files[:_MAX_TRIED] if _is_log(path, names)]
    # A script often prints what it also writes to a file of metrics.
    others_are_consoles = all(path.suffix in (".log", ".out", ".txt") for path in logs[1:])
    if len(logs) > 1 and _LOG_NAME.search(logs[0].name) and others_are_consoles:
        return logs[:1]
    if len(logs) == 1:
        return logs
    held = "It is empty."
    if others:
        shown = [str(path.relative_to(folder)) for path in (logs or others)[:8]]
        held = f"It holds {', '.join(shown)}: name the one to read."
    raise LogError(
        f"it is no run folder, and has no {TRAINER_STATE}, checkpoint, TensorBoard events, W&B run or rollouts. {held}"
    )


def data_files(folder: Path, depth: int, enters: Callable[[str], object] = bool) -> Iterator[Path]:
    """The files that may be logs or dumps, down to `depth` levels. The guard's own folders are passed over.

    Args:
        folder: Where to look.
        depth: 1 for the folder alone.
        enters: Whether to look into a folder of this name, at the first level.
    """
    waiting = [(folder, depth)]
    room = _MAX_ENTRIES
    while waiting and room > 0:
        current, levels = waiting.pop(0)
        try:
            with os.scandir(current) as listing:
                entries = [entry for entry in islice(listing, room) if not entry.name.startswith(".")]
        except (PermissionError, FileNotFoundError):
            continue
        room -= len(entries)
        for entry in entries:
            if entry.is_file() and _DATA_FILE.fullmatch(entry.name) and entry.name != GUARD_STATE:
                yield Path(entry.path)
            elif levels > 1 and entry.is_dir() and entry.name not in _NO_RUN_FOLDERS:
                inner = Path(entry.path)
                is_ours = is_run_folder(inner) or (inner / MANIFEST).exists()
                if not is_ours and (current != folder or enters(entry.name)):
                    waiting.append((inner, levels - 1))


def _is_log(path: Path, names: NameMap) -> bool:
    """Whether its first rows have a reward."""
    metadata = LogMetadata(names)
    store = RowStore(metadata)
    try:
        for row in islice(read_rows(path, metadata), _ROWS_TRIED):
            store.add(row)
        log_of(path, store, metadata, None)
    except (LogError, OSError):
        return False
    return len(store) > 1 or _LOG_NAME.search(path.name) is not None or path.suffix == ".jsonl"


def _in_order(paths: Iterable[Path], name_of: Callable[[Path], str]) -> list[Path]:
    """The files among them, by the first number in a name, which is a step or a time."""

    def key(path: Path) -> tuple[int, str]:
        number = re.search(r"\d+", name_of(path))
        return int(number[0]) if number else 0, str(path)

    return sorted(filter(Path.is_file, paths), key=key)
