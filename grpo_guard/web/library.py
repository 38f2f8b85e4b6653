"""The runs under the viewer's path. A request can name only these, and never a file."""

import shutil
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import printable
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.sources import find_sources
from grpo_guard.ingest.sweeps import FoundRun, run_labels, sweep_entries
from grpo_guard.store.catalog import run_folder_of
from grpo_guard.store.files import size_of
from grpo_guard.store.zipped_packs import is_zipped_pack, unpack_records
from grpo_guard.web.folder_run import FolderRun
from grpo_guard.web.foreign_run import ForeignView
from grpo_guard.web.traffic import Traffic
from grpo_guard.web.viewed_run import ViewedRun

# A new run changes its reports folder, and is seen at once. One that lies deeper is seen after this long.
LOOK_SECONDS = 15.0
_SETTLING_SECONDS = 3.0  # a run's folder is made a moment before its first file
# About 200 MB of curves. Past it, runs that nobody has looked at for a while are dropped from memory.
MAX_STEPS_IN_MEMORY = 1_000_000
_IN_USE_SECONDS = 30.0


class Library:
    """Finds the runs, and keeps each as it has been read. It raises InputError for a path that is not there.

    Args:
        path: A reports folder, a folder of logs, a run folder, a pack, a log or a dump.
        names: What `--map` says.
        scratch: A private folder, for a zip's files and a dump's rollouts.

    Attributes:
        is_one_run: Whether the path stands for one run, as opposed to a folder that may hold any number.
    """

    def __init__(self, path: Path, names: NameMap, scratch: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a reports folder, a run, a pack, a log or a dump.")
        self.path = path
        self.traffic = Traffic()
        self._root = path.resolve()
        self._names = names
        self._scratch = scratch
        self._lock = threading.Lock()
        self._known: dict[str, ViewedRun] = {}
        self._looked_at = -LOOK_SECONDS
        self._folder_changed = 0.0
        self._reading_logs: threading.Thread | None = None
        self.is_one_run = self._is_one_run()

    def runs(self) -> list[ViewedRun]:
        """All that may be runs. Some may turn out to be none, and then have an `error`."""
        with self._lock:
            changed = self._root.stat().st_mtime
            is_new = changed != self._folder_changed or abs(time.time() - changed) < _SETTLING_SECONDS
            is_due = is_new or time.monotonic() - self._looked_at > LOOK_SECONDS
            if not self._known or (is_due and not self.is_one_run):
                self._look()
                self._folder_changed, self._looked_at = changed, time.monotonic()
            for run in list(self._known.values()):
                if isinstance(run, ForeignView) and len(run.several) > 1:
                    for name in run.several:
                        run_id = f"{run.id}:{name}"
                        if run_id not in self._known:
                            self._known[run_id] = self._foreign(run_id, run.place, name)
            return [run for run in self._known.values() if not (isinstance(run, ForeignView) and len(run.several) > 1)]

    def run(self, run_id: str) -> ViewedRun:
        """The run with this id."""
        if run_id not in self._known:
            self.runs()
        run = self._known.get(run_id)
        if run is None:
            raise InputError(f"There is no run {run_id!r} in {self.path}.")
        self._free_memory()
        return run

    def names(self) -> dict[str, str]:
        """The name of each run by its id, as `compare` gives it. A pack would take its run's name, and has none."""
        runs = [run for run in list(self._known.values()) if not (isinstance(run, FolderRun) and run.is_pack)]
        for run in runs:
            if run.log is None:
                run.row()  # which reads a run folder's settings
        read = [run for run in runs if run.log]
        found = [FoundRun(run.log, run.place, getattr(run, "chosen_as", None)) for run in read if run.log]
        return dict(zip((run.id for run in read), run_labels(found), strict=True))

    def read_logs(self) -> bool:
        """Have other tools' logs read, one after the other. Returns whether any has not been read yet."""
        logs = [run for run in self.runs() if isinstance(run, ForeignView)]

        def read() -> None:
            for run in sorted(logs, key=lambda run: size_of(run.place)):  # so that a large dump holds up no log
                self.traffic.give_way()
                with self.traffic.request():  # which `refresh` takes back while it waits
                    run.refresh(patience=None)

        if logs and not (self._reading_logs and self._reading_logs.is_alive()):
            self._reading_logs = threading.Thread(target=read, daemon=True)
            self._reading_logs.start()
        return any(not run.row() for run in logs)

    def _is_one_run(self) -> bool:
        root = self._root
        if not root.is_dir() or run_folder_of(root):
            return True
        entries = [entry for entry, _ in sweep_entries(root)]
        if any(map(run_folder_of, entries)):
            return False
        try:
            sources = find_sources(root, self._names)
        except InputError:
            return False
        files = [file for file in sources.paths() if file.exists()]
        return bool(files) and all(any(file.is_relative_to(entry) for file in files) for entry in entries)

    def _look(self) -> None:
        found: dict[str, ViewedRun] = {}
        for entry, place in [(self._root, self._root)] if self.is_one_run else self._entries():
            run_id = printable(entry.relative_to(self._root.parent if self.is_one_run else self._root).as_posix())
            known = self._known.get(run_id)
            folder = run_folder_of(entry)
            if isinstance(known, FolderRun) or (known and folder is None):
                found[run_id] = known
            elif folder is not None:
                found[run_id] = FolderRun(run_id, place, folder, self._root, self.traffic)
            elif entry.suffix == ".zip" or (self.is_one_run and entry.is_file() and zipfile.is_zipfile(entry)):
                found[run_id] = self._unzipped(run_id, entry)
            else:
                found[run_id] = self._foreign(run_id, entry, None)
        places = {run.place for run in found.values()}
        parts = {
            key: run for key, run in self._known.items() if getattr(run, "chosen_as", None) and run.place in places
        }
        self._known = found | parts
        self._drop_output_folders()

    def _entries(self) -> Iterator[tuple[Path, Path]]:
        entries = list(sweep_entries(self._root))
        has_run_of_its_own = not entries and any(self._root.glob("checkpoint-*"))
        return iter([(self._root, self._root)] if has_run_of_its_own else entries)

    def _drop_output_folders(self) -> None:
        """A guarded run's output folder is the same run again, with less in it."""
        logs = {key: run for key, run in self._known.items() if isinstance(run, ForeignView) and run.place.is_dir()}
        for run in list(self._known.values()) if logs else ():
            if isinstance(run, FolderRun) and run.row() and run.log:
                output = PurePath(str(run.log.settings.get("output_dir") or "")).name
                for key in [key for key, log in logs.items() if log.place.name == output]:
                    self._known.pop(key, None)

    def _foreign(self, run_id: str, place: Path, chosen_as: str | None) -> ForeignView:
        return ForeignView(
            run_id, place, chosen_as, names=self._names, root=self._root, scratch=self._scratch, traffic=self.traffic
        )

    def _unzipped(self, run_id: str, path: Path) -> ViewedRun:
        """A zip that is no pack becomes a log that cannot be read, which says so."""
        pack = self._scratch.resolve() / f"pack-{time.monotonic_ns()}"
        try:
            if path.resolve().is_relative_to(self._root) and is_zipped_pack(path):
                unpack_records(path, pack)
        except InputError:
            shutil.rmtree(pack, ignore_errors=True)
            if self.is_one_run:
                raise
        folder = run_folder_of(pack)
        if folder is None:
            return self._foreign(run_id, path, None)
        return FolderRun(run_id, path, folder, pack, self.traffic)

    def _free_memory(self) -> None:
        steps = 0
        folder_runs = [run for run in list(self._known.values()) if isinstance(run, FolderRun)]
        for run in sorted(folder_runs, key=lambda run: -run.last_used):
            steps += run.steps_in_memory
            is_in_use = run.is_reading or time.monotonic() - run.last_used <= _IN_USE_SECONDS
            if steps > MAX_STEPS_IN_MEMORY and not is_in_use:
                run.forget()
