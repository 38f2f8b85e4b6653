"""trackio's database: one SQLite file for all the runs of a project.

It is read with the standard library, and read-only. trackio's own API finds a database only by its project's name, in
one folder that is fixed at import, and opens it for writing.

trackio records no ending, so a crash cannot be seen here.
"""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from grpo_guard.ingest.json_lines import row_of
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, RUN_KEY, LogError, LogMetadata, Row
from grpo_guard.ingest.tracker_history import COUNTER, History, note_config

FORMAT = "trackio database"

_FILE_START = b"SQLite format 3\x00"
_COLUMNS = {"id", "run_name", "step", "metrics"}
# Each query takes this many rows. Without WAL, as on a Space, trackio cannot write while one is open.
_PAGE_ROWS = 500
_COMPLETIONS = re.compile(rb'[Cc]ompletion[^"]{0,100}": ?\{"_type": ?"trackio\.table"')
_LOCK_SECONDS = 10


@dataclass
class _Run:
    name: str  # unique in its file
    history: History
    next_counter: int = 0


@dataclass
class _Place:
    """How far a database has been read."""

    last_id: int = 0
    runs: dict[object, _Run] = field(default_factory=dict)  # by trackio's id
    names: set[str] = field(default_factory=set)  # of those


def recognises(log: LogFile) -> bool:
    return log.head.startswith(_FILE_START)


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """The rows of all runs that are new since the last call with this metadata. `metadata.runs` gets their configs."""
    metadata.format = FORMAT
    path = Path(log.binary().name)
    key = f"{FORMAT} {path}"
    place = metadata.places.get(key)
    if not isinstance(place, _Place):
        place = metadata.places[key] = _Place()
    with _database(path) as database:
        for run, counter, text in _logged(database, place, metadata):
            # Left to itself, trackio counts 0, 1, 2.
            run.history.script_passes_steps |= counter != run.next_counter
            run.next_counter += 1
            logged = row_of(text)
            if logged is None:
                metadata.unreadable += 1
            else:
                yield from _of_run(run, run.history.add(logged | {COUNTER: counter}))
        for run in place.runs.values():
            yield from _of_run(run, run.history.flush())
        _note_configs(database, place, metadata)
    if not place.runs:
        raise LogError("it is a trackio database in which no run has logged anything.")


def completion_tables(path: Path, run: str | None = None, skip: int = 0) -> Iterator[list[Row]]:
    """A run's tables of completions, in the order in which they were logged. A row is under its columns' names.

    TRL logs its last table again when training ends. That copy is left out.

    Args:
        path: The database.
        run: The run's name, as `read` gives it, or its number from 1. None means the first.
        skip: How many tables to pass over, as they have been read before.
    """
    place = _Place()
    with _database(path) as database:
        wanted = _id_of(database, run, place)
        previous = None
        for _, _, text in _logged(database, place, LogMetadata(), only=wanted):
            if text == previous or not _COMPLETIONS.search(text):
                continue
            previous = text
            if skip:
                skip -= 1
                continue
            yield _rows_of_table(row_of(text) or {})


def _rows_of_table(logged: Row) -> list[Row]:
    for name, value in logged.items():
        if "completion" in name.lower() and isinstance(value, dict) and isinstance(value.get("_value"), list):
            return [row for row in value["_value"] if isinstance(row, dict)]
    return []


def _id_of(database: sqlite3.Connection, wanted: str | None, place: _Place) -> object:
    run_id = _id_column(database, "metrics")
    query = f"SELECT {run_id}, run_name, MIN(id) AS first FROM metrics GROUP BY {run_id} ORDER BY first"
    for identity, name, _ in database.execute(query).fetchall():
        _run(identity, name, place, LogMetadata())
    by_number = {str(number): identity for number, identity in enumerate(place.runs, 1)}
    by_name = {run.name: identity for identity, run in place.runs.items()}
    identity = (by_number | by_name).get(wanted or "1")
    if identity is None:
        raise LogError(f"it has no run {wanted!r}. It has: {', '.join(list(by_name)[:20])}.")
    return identity


@contextmanager
def _database(path: Path) -> Iterator[sqlite3.Connection]:
    with path.open("rb") as file:
        if file.read(len(_FILE_START)) != _FILE_START:
            raise LogError("it is a packed SQLite database. Unpack it first.")
    try:
        with closing(_connect(path)) as database:
            database.execute("PRAGMA trusted_schema = OFF")
            database.text_factory = lambda text: text.decode(errors="replace")
            if not _columns(database, "metrics") >= _COLUMNS:
                raise LogError("it is a SQLite database, and has no table of metrics as trackio writes it.")
            yield database
    except sqlite3.Error as error:
        raise LogError(f"SQLite cannot read it: {error}.") from None
    except UnicodeDecodeError:  # of SQLite's own message, which quotes the damage
        raise LogError("SQLite cannot read it: its schema is damaged.") from None


def _connect(path: Path) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode=ro"
    database = sqlite3.connect(address, uri=True, timeout=_LOCK_SECONDS)
    try:
        database.execute("PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        database.close()
        # A reader of WAL makes two files beside the database. In a read-only folder it cannot, and need not.
        if "locked" in str(error) or Path(f"{path}-wal").exists():
            raise
        return sqlite3.connect(f"{address}&immutable=1", uri=True)
    return database


def _columns(database: sqlite3.Connection, table: str) -> set[str]:
    """Those that are stored. A view or a computed column would run the file's own SQL, so it has none."""
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ? AND rootpage > 0"
    if database.execute(query, (table,)).fetchone() is None:
        return set()
    return {column[1] for column in database.execute(f"PRAGMA table_info({table})")}


def _id_column(database: sqlite3.Connection, table: str) -> str:
    """Older releases know a run only by its name."""
    return "run_id" if "run_id" in _columns(database, table) else "run_name"


def _logged(
    database: sqlite3.Connection, place: _Place, metadata: LogMetadata, only: object = None
) -> Iterator[tuple[_Run, object, bytes]]:
    """The run, the counter and the JSON of each call of `log()` after the place, which moves along."""
    run_id = _id_column(database, "metrics")
    query = (
        f"SELECT id, {run_id}, run_name, step, {_bounded('metrics')} FROM metrics"
        f" WHERE id > :after AND (:only IS NULL OR +{run_id} = :only) ORDER BY id LIMIT {_PAGE_ROWS}"
    )
    while True:
        after = place.last_id
        for place.last_id, identity, name, counter, text in database.execute(query, {"after": after, "only": only}):
            yield _run(identity, name, place, metadata), counter, _within_limit(text)
        if place.last_id == after:
            return


def _run(identity: object, name: object, place: _Place, metadata: LogMetadata) -> _Run:
    """A run that has the name of an earlier one is told from it by the start of its id."""
    if identity not in place.runs:
        unique = str(name)
        if unique in place.names:
            unique = f"{name}-{str(identity)[:8]}"
        place.names.add(unique)
        place.runs[identity] = _Run(unique, History(metadata.names))
    return place.runs[identity]


def _of_run(run: _Run, rows: list[Row]) -> list[Row]:
    for row in rows:
        row[RUN_KEY] = run.name
    return rows


def _note_configs(database: sqlite3.Connection, place: _Place, metadata: LogMetadata) -> None:
    if "config" not in _columns(database, "configs"):
        return
    for identity, text in database.execute(
        f"SELECT {_id_column(database, 'configs')}, {_bounded('config')} FROM configs"
    ):
        config = row_of(_within_limit(text))
        if identity in place.runs and config is not None:
            note_config(config, metadata.runs.setdefault(place.runs[identity].name, LogMetadata()))


def _bounded(column: str) -> str:
    """SQL for a column's bytes, or for NULL if there are too many to hold in memory."""
    return f"CASE WHEN length({column}) > {MAX_PIECE_CHARACTERS} THEN NULL ELSE CAST(IFNULL({column}, '') AS BLOB) END"


def _within_limit(text: bytes | None) -> bytes:
    if text is None:
        raise LogError(f"a record is longer than the limit of {MAX_PIECE_CHARACTERS:,} characters.")
    return text
