"""Searches a run's rollouts with DuckDB, also while the run goes on."""

import glob
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from grpo_guard._core.errors import InputError
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import METADATA_KEY, RolloutFile, common_type, with_steady_files

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Steps = tuple[int | None, int | None]  # the first and the last; None leaves that end open

# Each thread holds a row group or two, so this bounds the memory on a machine with many cores.
MAX_THREADS = 8
_ROWS_AT_ONCE = 500
_SEEKS_NAN = re.compile(r"\b(?:isnan|isfinite|nan)\b", re.IGNORECASE)
_ORDER = "split DESC, round_index, group_position, position"


@dataclass(frozen=True)
class Query:
    """Which rollouts are wanted, as `load_rollouts` documents it. All the given parts must hold."""

    match: str | None = None
    where: str | None = None
    steps: Steps | None = None
    prompt: str | None = None


@dataclass(frozen=True)
class Counts:
    """What a search has found."""

    found: int
    weighted: float  # the sum of their weights, which estimates how many there would be with all the text
    searched: int  # the rollouts of the wanted steps
    with_text: int  # those of them that have their text
    weight: float  # the sum of the weights of all of them
    passed_over: tuple[str, ...]  # the long names of what the condition may have meant by a short one


def search(folder: Path, query: Query, read: Callable[["Results"], T]) -> T:
    """Call `read` with the results of a query. It is called again if a live run replaces a file meanwhile."""
    reader = RunReader(folder)
    reader.info()  # raises for a damaged run, and for one that a later release wrote
    with ExitStack() as stack:

        def attempt(files: list[RolloutFile]) -> T:
            if _has_rounds_outside(files, reader):
                from grpo_guard.store.other_rounds import convert_rounds  # only now, as it loads Arrow

                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                converted = convert_rounds(reader, files, scratch)
                files = sorted([*converted, *files], key=lambda file: (file.split != "train", file.first))
            hint = "If a file is damaged, move it away: only its text is lost."
            with _explained("The rollouts cannot be read", hint), _connect(files) as connection:
                return read(Results(connection, files, query))

        return with_steady_files(reader.folder, attempt)


class Results:
    """The rollouts that a query finds. Nothing is read until one of the methods is called."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, files: Sequence[RolloutFile], query: Query) -> None:
        paths = ", ".join(_literal(glob.escape(str(file.path.absolute()))) for file in files)
        # A folder such as lr=1e-5 is no partition.
        stored = connection.sql(f"FROM read_parquet([{paths}], union_by_name = true, hive_partitioning = false)")
        self._columns = ", ".join(name for name in map(_quoted, stored.columns) if name != '"whole_columns"')
        self._columns = self._columns.replace('"columns"', 'coalesce(whole_columns, "columns") AS "columns"')
        self._connection = connection
        self._stored = stored
        self._searched = stored.filter(_step_condition(query.steps))
        self._found = self._searched
        self._passed_over: tuple[str, ...] = ()
        if query.prompt is not None:
            wanted = _literal(query.prompt)
            ids = stored.filter(f"position = 0 AND contains(prompt, {wanted})").select("prompt_id").distinct()
            listed = ", ".join([wanted, *(_literal(prompt_id) for (prompt_id,) in ids.fetchall())])
            self._found = self._found.filter(f"prompt_id IN ({listed})")
        if query.where is not None:
            metadata = connection.sql(f"SELECT value FROM parquet_kv_metadata([{paths}]) WHERE key = '{METADATA_KEY}'")
            self._found, self._passed_over = _where(self._found, query.where, _dataset_columns(metadata.fetchall()))
        if query.match is not None:
            with _explained(f"{query.match!r} is no regular expression in RE2's syntax"):
                connection.sql(f"SELECT regexp_matches('', {_literal(query.match)})").fetchall()
            self._found = self._found.filter(f"regexp_matches(completion, {_literal(query.match)})")

    def counts(self) -> Counts:
        ((found, weighted),) = self._found.aggregate("count(*), sum(weight)").fetchall()
        return self.counts_with(found, weighted)

    def table(self) -> "pa.Table":
        return self._found.select(self._columns).to_arrow_table()

    def rows(self) -> Iterator[dict[str, Any]]:
        """All of them in order, in bounded memory."""
        return self._as_rows(self._found.select(self._columns))

    def spread(self, limit: int) -> tuple[Counts, list[dict[str, Any]]]:
        """The counts, and at most `limit` rows that are evenly spaced from the first to the last."""
        self._found.select("split, round_index, group_position, position, weight").to_table("found")
        places = self._connection.table("found")
        ((found, weighted),) = places.aggregate("count(*), sum(weight)").fetchall()
        shown = min(limit, found)
        wanted = {number * (found - 1) // max(shown - 1, 1) + 1 for number in range(shown)}
        rows: list[dict[str, Any]] = []
        if wanted:
            numbered = places.select(f"*, row_number() OVER (ORDER BY {_ORDER}) AS number")
            chosen = numbered.filter(f"number IN ({', '.join(map(str, wanted))})").order("number").fetchall()
            indices = ", ".join(str(place[1]) for place in chosen)
            names = ", ".join(_literal(" ".join(map(str, place[:4]))) for place in chosen)
            name = "concat_ws(' ', split, round_index, group_position, position)"
            relation = self._stored.filter(f"round_index IN ({indices}) AND {name} IN ({names})")
            rows = list(self._as_rows(relation.select(self._columns)))
        return self.counts_with(found, weighted), rows

    def counts_with(self, found: int, weighted: float | None) -> Counts:
        """The counts, for a caller that has already counted what was found."""
        totals = self._searched.aggregate("count(*), count(*) FILTER (weight > 0), sum(weight)")
        ((searched, with_text, weight),) = totals.fetchall()
        return Counts(found, weighted or 0.0, searched, with_text, weight or 0.0, self._passed_over)

    def _as_rows(self, relation: duckdb.DuckDBPyRelation) -> Iterator[dict[str, Any]]:
        names = relation.columns
        result = self._connection.execute(relation.sql_query())
        while rows := result.fetchmany(_ROWS_AT_ONCE):
            for row in rows:
                yield dict(zip(names, row, strict=True))


def _has_rounds_outside(files: Sequence[RolloutFile], reader: RunReader) -> bool:
    """Whether the JSON Lines may hold rounds that these files do not. Also true for a run that has none yet."""
    for split, stream in streams.ROUNDS.items():
        own = [file for file in files if file.split == split]
        held = sum(file.last - file.first + 1 for file in own)
        if reader.size(stream) and (not own or held < own[-1].last):
            return True
    return not files


def _connect(files: Sequence[RolloutFile]) -> duckdb.DuckDBPyConnection:
    """A database in memory that can read these files' folders, and can reach nothing else."""
    threads = min(os.cpu_count() or 1, MAX_THREADS)
    connection = duckdb.connect(config={"threads": threads, "autoinstall_known_extensions": False})
    folders = {str(file.path.parent.absolute()) for file in files}
    allowed = ", ".join(map(_literal, folders | set(map(glob.escape, folders))))
    connection.execute(
        f"SET allowed_directories = [{allowed}]; SET temp_directory = ''; SET enable_progress_bar = false;"
        "SET python_enable_replacements = false; SET enable_external_access = false; SET lock_configuration = true"
    )
    return connection


def _dataset_columns(metadata: Iterable[tuple[bytes]]) -> dict[str, str]:
    """The SQL type of each."""
    columns: dict[str, str] = {}
    for (content,) in metadata:
        for name, kind in json.loads(content)["layout"]["columns"].items():
            columns[name] = common_type(columns.get(name, kind), kind)
    return columns


def _where(
    rollouts: duckdb.DuckDBPyRelation, condition: str, columns: dict[str, str]
) -> tuple[duckdb.DuckDBPyRelation, tuple[str, ...]]:
    """Filter by a user's condition. It may name a function, check or dataset column without its prefix.

    Also returns the long names of those that it names so, and whose short name means something else.
    """
    # To DuckDB, NaN is the highest number. It must not pass for a high reward, so it is null unless it is sought.
    score = "{}" if _SEEKS_NAN.search(condition) else "nullif({}, 'nan'::DOUBLE)"
    families: dict[str, dict[str, str]] = {}  # the SQL of each field, by the name of its struct
    for column, kind in zip(rollouts.columns, rollouts.dtypes, strict=True):
        if column in ("rewards", "checks"):
            families[column] = {name: score.format(f"{column}.{_quoted(name)}") for name, _ in kind.children}
    families["columns"] = {name: _column_value(name, sql_type) for name, sql_type in columns.items() if name}

    values = {name: _quoted(name) for name in rollouts.columns}  # by name in lower case, as SQL ignores case
    values |= {name: score.format(name) for name in ("reward", "advantage")}
    passed_over = []
    for family, fields in families.items():
        distinct = {name.lower(): f"{_quoted(name)} := {value}" for name, value in fields.items()}
        if distinct:
            values[family] = f"struct_pack({', '.join(distinct.values())})"
        for name, value in fields.items():
            is_named = re.search(rf"(?<![\w.]){re.escape(name)}\b(?!\.)", condition, re.IGNORECASE)
            if name.lower() in values and is_named and (family, name) != ("rewards", "reward"):
                passed_over.append(f"{family}.{name}")
            values.setdefault(name.lower(), value)

    stored = {f"stored {name}": _quoted(name) for name in rollouts.columns}
    named = rollouts.select(", ".join(f"{value} AS {_quoted(name)}" for name, value in (values | stored).items()))
    names = sorted(name for name in values if not name.endswith(("_json", "_is_chat", "whole_columns")))
    with _explained(f"The condition {condition!r} is wrong", f"It can name: {', '.join(names)}."):
        found = named.filter(duckdb.SQLExpression(condition))
    return found.select(", ".join(f"{_quoted(alias)} AS {name}" for alias, name in stored.items())), tuple(passed_over)


def _column_value(name: str, sql_type: str) -> str:
    pointer = "/" + name.replace("~", "~0").replace("/", "~1")
    return f"""TRY_CAST(coalesce(whole_columns, "columns") ->> {_literal(pointer)} AS {sql_type})"""


def _step_condition(steps: Steps | None) -> str:
    if steps is None:
        return "true"
    if not isinstance(steps, tuple | list) or len(steps) != 2 or not all(isinstance(end, int | None) for end in steps):
        raise InputError(f"steps must be (first, last), where either may be None, not {steps!r}.")
    first, last = steps
    if first is not None and last is not None and first > last:
        raise InputError(f"The first step, {first}, comes after the last, {last}.")
    bounds = [f"step {sign} {end:d}" for sign, end in ((">=", first), ("<=", last)) if end is not None]
    return " AND ".join(bounds) or "true"


@contextmanager
def _explained(what: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0].rstrip(".!")
        is_about_a_value = isinstance(error, duckdb.ConversionException)
        raise InputError(f"{what}: {cause}. {'' if is_about_a_value else hint}".strip()) from None


def _literal(text: str) -> str:
    """Text as a constant of SQL. A relation takes no parameters."""
    escaped = text.encode(errors="replace").decode().replace("'", "''")
    return "'" + escaped.replace("\0", "' || chr(0) || '") + "'"


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", " ") + '"'
