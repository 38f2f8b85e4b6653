"""A W&B run on disk, online or offline: its folder, and the `.wandb` file that holds all that it logged.

W&B writes that file in blocks, so a killed run can lack its last 32 KiB. Of a resumed run, only the latest file is
read. The tests' files were written by W&B's own library, in offline runs.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from grpo_guard._core.text import count_of
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import LogError, LogMetadata, Row
from grpo_guard.ingest.tracker_history import END_OF_TRAINING, History, note_config
from grpo_guard.ingest.wandb_ending import WandbEnding
from grpo_guard.ingest.wandb_records import FILE_HEADER, RecordReader

FORMAT = "W&B run"
NEEDS_WANDB = 'reading a W&B run needs W&B\'s own library. In a grpo-guard checkout: pip install ".[wandb]"'

_RUN_FOLDER = re.compile(r"(?:offline-)?run-(\d{8}_\d{6})-.+")  # with the time of its start
_TEXT_LOGS = ("files/wandb-history.jsonl", "files/output.log")
_TABLE = re.compile(r"(?P<key>.+)_(?P<counter>\d+)_(?P<digest>[0-9a-f]+)\.table\.json")
_TRAINER_VERSION = re.compile(r"^(trl|verl|ms[-_]swift|openrlhf)==(\S{1,40})$", re.MULTILINE)
_REQUIREMENTS_CHARACTERS = 2**20
_NO_END = (
    "W&B's file has no end, so the run goes on or was killed. W&B writes it in blocks, and the newest steps may be"
    " missing."
)
_RESUMED = "The run was resumed, and this file holds only its latest part. ENTITY/PROJECT/RUN_ID reads all of it."


def run_file(folder: Path) -> Path | None:
    """The log of the W&B run that a folder leads to, or None if it leads to none.

    Args:
        folder: A run's folder, its `files/`, or for the latest run a `wandb/` folder or the folder that holds that.
    """
    run = _run_folder(folder)
    if run is None:
        return None
    candidates = [*sorted(run.glob("*.wandb")), *(run / name for name in _TEXT_LOGS)]
    return next(filter(Path.is_file, candidates), None)


def completion_tables(folder: Path) -> list[Path]:
    """The tables of completions of that same run, in the order of its steps."""
    run = _run_folder(folder)
    if run is None:
        return []
    files = filter(Path.is_file, run.glob("files/media/table/**/*.table.json"))
    return [Path(name) for name in completion_table_names(map(str, files))]


def completion_table_names(files: Iterable[str]) -> list[str]:
    """Of a run's files, the tables that were logged as completions, or else all tables, in the order of its steps.

    TRL logs its last table again when training ends. That copy is left out.
    """
    tables = []
    for file in files:
        table = _TABLE.fullmatch(Path(file).name)
        if table:
            tables.append((int(table["counter"]), table["key"], table["digest"], file))
    completions = [table for table in tables if "completion" in table[1].lower()]
    names = []
    previous = None
    for _, key, digest, file in sorted(completions or tables):
        if (key, digest) != previous:
            names.append(file)
        previous = (key, digest)
    return names


def _run_folder(folder: Path) -> Path | None:
    if folder.absolute().name == "files" and _is_run_folder(folder.absolute().parent):
        return folder.absolute().parent
    if _is_run_folder(folder):
        return folder
    for parent in (folder, folder / "wandb"):
        # The link `latest-run` is often lost or broken in a copy.
        runs = []
        for run in parent.glob("*run-*"):
            named = _RUN_FOLDER.fullmatch(run.name)
            if named and _is_run_folder(run):
                runs.append((named[1], run.stat().st_mtime, run))
        if runs:
            return max(runs)[-1]
    return None


def _is_run_folder(folder: Path) -> bool:
    """A run folder of the guard's own is named much like one of W&B's, so it goes by what the folder holds."""
    return any(folder.glob("*.wandb")) or any((folder / name).is_file() for name in _TEXT_LOGS)


def recognises(log: LogFile) -> bool:
    return log.head.startswith(FILE_HEADER[:4])


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """The rows that are new since the last call with this metadata."""
    if not log.head.startswith(FILE_HEADER):
        raise LogError("it is a W&B file whose header is damaged, or of a format version that is not known.")
    metadata.format = FORMAT
    file = log.binary()
    path = Path(file.name)
    key = f"{FORMAT} {path}"
    run = metadata.places.get(key)
    if not isinstance(run, _StoredRun):
        run = metadata.places[key] = _StoredRun(metadata)
        _note_versions(path.parent / "files" / "requirements.txt", metadata)
    for record in run.records.new_records(file):
        yield from run.take(record)
    yield from run.pause()


def _note_versions(requirements: Path, metadata: LogMetadata) -> None:
    if not requirements.is_file():
        return
    with requirements.open(encoding="utf-8", errors="replace") as file:
        for trainer, version in _TRAINER_VERSION.findall(file.read(_REQUIREMENTS_CHARACTERS)):
            metadata.versions[trainer.replace("_", "-")] = version


class _StoredRun:
    """What the records of one file have said so far."""

    def __init__(self, metadata: LogMetadata) -> None:
        try:
            from google.protobuf.message import DecodeError
            from wandb.proto.wandb_internal_pb2 import Record
        except ImportError:
            raise LogError(NEEDS_WANDB) from None
        self.records = RecordReader()
        self._decode = Record.FromString
        self._decode_error = DecodeError
        self._metadata = metadata
        self._history = History(metadata.names)
        self._ending = WandbEnding()
        self._config: dict[str, object] = {}
        self._config_has_changed = False
        self._has_rows = False
        self._was_resumed = False
        self._exit_code: int | None = None
        self._trainer_has_ended = False
        self._notes: list[str] = []

    def take(self, encoded: bytes) -> list[Row]:
        """The rows that are ready after one more record."""
        try:
            return self._take(self._decode(encoded))
        except (self._decode_error, ValueError):
            self._metadata.unreadable += 1
            return []

    def pause(self) -> list[Row]:
        """Call at the end of what the file holds. It gives the remaining rows, and brings the metadata up to date."""
        metadata = self._metadata
        if self._config_has_changed:
            note_config(self._config, metadata)
            self._config_has_changed = False
        self._ending.note(self._exit_code, metadata, fell_short=self._history.falls_short_of(metadata.planned_steps))
        self._renew_notes()
        if not self._has_rows:
            raise LogError(self._why_no_rows())
        rows = self._history.flush()
        if self._exit_code == 0 and not metadata.error and not metadata.was_signalled:
            rows += self._history.end()
        return rows

    def _take(self, record: Any) -> list[Row]:
        kind = record.WhichOneof("record_type")
        if kind == "history":
            return self._take_history(record.history)
        if kind in ("output_raw", "output"):
            output = getattr(record, kind)
            self._ending.printed(output.line, output.output_type)
        elif kind == "summary":
            self._take_summary(record.summary)
        elif kind == "config":
            self._take_config(record.config)
        elif kind == "telemetry":
            self._history.script_passes_steps |= record.telemetry.feature.set_step_log
        elif kind == "run":
            self._take_config(record.run.config)
            self._metadata.run_name = record.run.display_name or self._metadata.run_name
            self._was_resumed |= record.run.resumed
        elif kind == "exit":
            self._exit_code = record.exit.exit_code
        return []

    def _take_history(self, history: Any) -> list[Row]:
        logged: dict[str, object] = {}
        for item in history.item:
            _put(logged, item)
        self._has_rows = True
        self._ending.row_was_logged()
        rows = self._history.add(logged)
        if self._trainer_has_ended:
            self._trainer_has_ended = False
            rows += self._history.end()
        return rows

    def _take_summary(self, summary: Any) -> None:
        """transformers' Trainer puts its run time there, and then logs its last row."""
        for item in summary.update:
            if item.key == END_OF_TRAINING:
                self._trainer_has_ended = True

    def _take_config(self, config: Any) -> None:
        for item in config.update:
            _put(self._config, item)
        self._config_has_changed = True

    def _renew_notes(self) -> None:
        for note in self._notes:
            self._metadata.notes.remove(note)
        self._notes = []
        if self.records.damaged_blocks:
            blocks = count_of(self.records.damaged_blocks, "damaged block")
            self._notes.append(f"Left out: {blocks} of W&B's file, each with up to 32 KiB of records.")
        if self._exit_code is None:
            self._notes.append(_NO_END)
        if self._was_resumed:
            self._notes.append(_RESUMED)
        self._metadata.notes += self._notes

    def _why_no_rows(self) -> str:
        if self._metadata.error:
            return f"the W&B run logged no metrics before it ended with: {self._metadata.error}"
        return " ".join(("it holds no metrics.", *self._notes, "What the run printed may be in files/output.log."))


def _put(values: dict[str, Any], item: Any) -> None:
    """Set the value of one item of a row or a config. Its name is one key, or a path of keys."""
    *parents, name = item.nested_key or (item.key,)
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    values[name] = from_json(item.value_json, allow_inf_nan=True)
