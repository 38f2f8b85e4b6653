"""The runs in a reports folder, and how a path that a user gives leads to one."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.store import streams
from grpo_guard.store.files import prepare_folder, write_atomic
from grpo_guard.store.pack_contents import MANIFEST
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.zipped_packs import PACK_RECORDS as PACK_RECORDS
from grpo_guard.store.zipped_packs import is_zipped_pack, unzipped

_IMPORT = "`grpo-guard import` makes one of another tool's log or dump."


@dataclass(frozen=True)
class CatalogEntry:
    """One run of a reports folder. It has either its `info`, or the `error` that says why that cannot be read."""

    folder: Path
    started: float  # Unix time of the latest start or resume; for a damaged run, of its last write
    info: RunInfo | None = None
    error: str | None = None


class RunCatalog:
    """A reports folder: a folder for each run, and `latest.md`, the report of the one that started last."""

    def __init__(self, reports: Path) -> None:
        self.reports = reports
        self.latest_report = reports / "latest.md"
        self._owner_file = reports / ".latest_run"

    def runs(self) -> list[CatalogEntry]:
        """All the runs, the one that started last first. A damaged one is listed too, and hides no other."""
        entries = [_entry(path.parent) for path in self.reports.glob(f"*/{streams.RUN.file}")]
        return sorted(entries, key=lambda entry: entry.started, reverse=True)

    def create_run_folder(self) -> Path:
        """A new, empty folder, whose name is the run's id."""
        return prepare_folder(self.reports / f"run-{now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}")

    def hand_latest_to(self, folder: Path) -> None:
        """From now on `latest.md` is this run's. Earlier runs keep writing only their own report."""
        write_atomic(self._owner_file, folder.name)

    def latest_owner(self) -> str | None:
        """The name of the run folder whose report `latest.md` is. None if no run has claimed it."""
        try:
            return self._owner_file.read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def latest_belongs_to(self, folder: Path) -> bool:
        return self.latest_owner() in (None, folder.name)


def is_run_folder(path: Path) -> bool:
    return (path / streams.RUN.file).is_file()


def is_in_a_pack(folder: Path) -> bool:
    """Whether a run folder is the records of a proof pack, whose verification any write would break."""
    return (folder.absolute().parent / MANIFEST).exists() and folder.absolute().name == PACK_RECORDS


def run_folder_of(path: Path) -> Path | None:
    """`path` itself if it is a run folder, and its records if it is a pack's folder. None for anything else."""
    for folder in (path, path / PACK_RECORDS):
        if is_run_folder(folder):
            return folder
    return None


def find_guarded_run(path: Path) -> Path | None:
    """A run folder, the one inside a pack or its zip, or the newest in a reports folder. None for anything else."""
    if is_zipped_pack(path):
        return run_folder_of(unzipped(path))
    return _run_in(path)


def _run_in(path: Path) -> Path | None:
    folder = run_folder_of(path)
    if folder is not None or not path.is_dir():
        return folder
    runs = RunCatalog(path).runs()
    if not runs:
        return None
    if runs[0].error:  # an older run must not stand in for it in silence
        raise InputError(runs[0].error)
    return runs[0].folder


def find_run(path: Path) -> Path:
    """The run that a folder stands for, or InputError. It takes no zip, as its caller may write in or beside it."""
    folder = _run_in(path)
    if folder is not None:
        return folder
    if is_zipped_pack(path):
        raise InputError(f"{path} is a zipped proof pack. Give the folder of the run itself.")
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run folder, or the reports folder that holds one. {_IMPORT}")
    raise InputError(f"No run in {path}. Train with guard(trainer), or try `grpo-guard demo`. {_IMPORT}")


def _entry(folder: Path) -> CatalogEntry:
    reader = RunReader(folder)
    try:
        info = reader.info()
    except InputError as error:
        return CatalogEntry(folder, reader.path(streams.RUN).stat().st_mtime, error=str(error))
    return CatalogEntry(folder, info.started_at.timestamp(), info)
