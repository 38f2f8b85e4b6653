"""Runs that lie in a tracker and not in plain files: at W&B, or in trackio's database."""

import json
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from grpo_guard.ingest import trackio_database, wandb_api
from grpo_guard.ingest.dumps.dump import DumpSource
from grpo_guard.ingest.formats import opened
from grpo_guard.ingest.log_feed import LogFeed
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.ingest.sources import Sources, tracked_dump

# Each question to W&B starts its client, and counts against the user's rate limit.
WANDB_POLL_SECONDS = 30.0


class Tracker(ABC):
    """One such run. Its tables of completions are copied to a temporary folder, where they are read as any dump is."""

    def __init__(self, names: NameMap) -> None:
        self._names = names
        self._copies = tempfile.TemporaryDirectory()
        self._tables: list[Path] = []

    @abstractmethod
    def sources(self) -> Sources:
        """The files that its log is in, if any."""

    def read_into(self, feed: LogFeed) -> bool:
        """Add the new rows of a log that is no file, and return whether there were any."""
        return False

    def dump(self, run_name: str) -> DumpSource | None:
        """Bring the copies up to date."""
        self._tables = self._copied_tables(run_name, Path(self._copies.name))
        return tracked_dump(lambda: self._tables, self._names)

    @abstractmethod
    def _copied_tables(self, run_name: str, folder: Path) -> list[Path]:
        """All of its tables so far, after the new ones have been copied into the folder."""


class _WandbRun(Tracker):
    def __init__(self, run_path: str, names: NameMap) -> None:
        super().__init__(names)
        self._run_path = run_path
        self._next_poll_at = 0.0
        self._has_news = False

    def sources(self) -> Sources:
        return Sources()

    def read_into(self, feed: LogFeed) -> bool:
        self._has_news = False
        if time.monotonic() >= self._next_poll_at:
            self._next_poll_at = time.monotonic() + WANDB_POLL_SECONDS
            before = len(feed.store), feed.metadata.error
            for row in wandb_api.read(self._run_path, feed.metadata):
                feed.store.add(row)
            self._has_news = (len(feed.store), feed.metadata.error) != before
        return self._has_news

    def _copied_tables(self, run_name: str, folder: Path) -> list[Path]:
        return wandb_api.download_tables(self._run_path, folder) if self._has_news else self._tables


class _TrackioProject(Tracker):
    def __init__(self, path: Path, names: NameMap) -> None:
        super().__init__(names)
        self._path = path

    def sources(self) -> Sources:
        return Sources((self._path,))

    def _copied_tables(self, run_name: str, folder: Path) -> list[Path]:
        tables = list(self._tables)
        for rows in trackio_database.completion_tables(self._path, run_name or None, skip=len(tables)):
            tables.append(folder / f"completions_{len(tables)}_00000000.table.json")
            tables[-1].write_text(json.dumps(rows), encoding="utf-8")
        return tables


def tracker_of(path: Path, names: NameMap) -> Tracker | None:
    """None for a path that leads to plain files."""
    run_path = wandb_api.run_path(path)
    if run_path is not None:
        return _WandbRun(run_path, names)
    with suppress(LogError), opened(path) as log:
        if trackio_database.recognises(log):
            return _TrackioProject(path, names)
    return None
