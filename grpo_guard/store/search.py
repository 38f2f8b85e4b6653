"""Searches a run's rollouts with DuckDB, also while the run goes on.

A pattern is in RE2's syntax. It has no lookaround and no backreferences, and its classes of letters and digits know
only ASCII. Of a chat, all turns are searched, with their reasoning and tool calls.

A condition is an expression in DuckDB's SQL, and can reach nothing but the run's rollouts. It can name a stored column
(see rollout_table.py), a reward function as `rewards.NAME`, a check as `checks.NAME`, and a column of the dataset as
`columns.NAME`. A bare NAME is the first of these that exists. An unusual name goes in double quotes. A score of NaN
counts as null unless the condition seeks it, as `isnan(accuracy)` does.
"""

import glob
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from grpo_guard._core.errors import InputError
from grpo_guard.records import Steps
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import METADATA_KEY, RolloutFile, common_type, with_steady_files

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

# Each thread holds a row group or two, so this bounds the memory on a machine with many cores.
MAX_THREADS = 8
# Those that a condition from a browser may call. None reads a file or a setting, or makes a value of any size.
PLAIN_FUNCTIONS = (
    *("abs", "ceil", "contains", "ends_with", "floor", "greatest", "isfinite", "isinf", "isnan"),
    *("json_extract", "json_extract_string", "least", "left", "len", "length", "ln", "lower", "nullif"),
    *("regexp_extract", "regexp_full_match", "regexp_matches", "right", "round", "sign", "split_part", "sqrt"),
    *("starts_with", "string_split", "strpos", "substr", "substring", "trim", "upper"),
)
_MARK = "\uf8fe"  # for private use, so a text is unlikely to hold it
_ROWS_AT_ONCE = 500
_SEEKS_NAN = re.compile(r"\b(?:isnan|isfinite|nan)\b", re.IGNORECASE)
_NAMES_TEXT = re.compile("completion|prompt(?!_id)|history", re.IGNORECASE)
_ORDER = "split DESC, round_index, group_position, position"


@dataclass(frozen=True)
class Query:
    """Which rollouts are wanted, as `load_rollouts` documents it. All the given parts must hold."""

    match: str | None = None
    where: str | None = None
    steps: Steps | None = None
    prompt: str | None = None

    @property
    def reads_completions_or_prompts(self) -> bool:
        """Whether its pattern or its condition needs the text of each rollout."""
        return self.match is not None or _NAMES_TEXT.search(self.where or "") is not None


@dataclass(frozen=True)
class Counts:
    """What a search has found."""

    found: int
    weighted: float  # the sum of their weights, which estimates how many there would be with all the text
    searched: int  # the rollouts of the wanted steps
    with_text: int  # those of them that have their text
    weight: float  # the sum of the weights of all of them
    passed_over: tuple[str, ...]  # the long names of what the condition may have meant by a short one

    def notes(self) -> list[str]:
        """A sentence for each name that was passed over."""
        notes = []
        for name in self.passed_over:
            short_name = name.partition(".")[2]
            notes.append(f"In the condition, {short_name} is not {name}. Write that if you meant it.")
        return notes


class Scratch:
    """A folder for Parquet files of the rounds that a run has in none. Later searches use them again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: dict[object, tuple[object, Path, list[RolloutFile]]] = {}  # what each rests on, and where it is

    def files(self, name: object, basis: object, write: Callable[[Path], list[RolloutFile]]) -> list[RolloutFile]:
        """Those of this name. They are written again when `basis` has changed."""
        if name in self._made and self._made[name][0] != basis:
            shutil.rmtree(self._made.pop(name)[1])
        if name not in self._made:
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            self._made[name] = (basis, folder, write(folder))
        return self._made[name][2]


def search(folder: Path, query: Query, read: Callable[["Results"], T], scratch: Scratch | None = None) -> T:
    """Call `read` with the results of a query. It is called again if a live run replaces a file meanwhile."""
    reader = RunReader(folder)
    reader.info()  # raises for a damaged run, and for one that a later release wrote
    with ExitStack() as stack:

        def attempt(files: list[RolloutFile]) -> T:
            if _has_rounds_outside(files, reader):
                from grpo_guard.store.other_rounds import convert_rounds  # only now, as it loads Arrow

                kept = scratch or Scratch(Path(stack.enter_context(tempfile.TemporaryDirectory())))
                basis = (files, [reader.size(stream) for stream in streams.ROUNDS.values()])
                converted = kept.files(folder, basis, partial(convert_rounds, reader, files))
                files = sorted([*converted, *files], key=lambda file: (file.split != "train", file.first))
            return search_files(files, query, read)

        return with_steady_files(reader.folder, attempt)


def search_files(files: Sequence[RolloutFile], query: Query, read: Callable[["Results"], T]) -> T:
    """The same for some files that stay as they are."""
    hint = "If a file is damaged, move it away: only its text is lost."
    with _explained("The rollouts cannot be read", hint), _connect(files) as connection:
        return read(Results(connection, files, query))


def match_spans(text: str, pattern: str) -> list[tuple[int, int]]:
    """Where a pattern matches, by the search's own engine. Python's reads some otherwise, and can take for ever."""
    plain = text.encode(errors="replace").decode().replace(_MARK, "\ufffd")
    with _explained(f"{pattern!r} is no regular expression in RE2's syntax"):
        marking = "SELECT regexp_replace(?, ?, ?, 'g')"
        ((marked,),) = _without_files().execute(marking, [plain, pattern, f"{_MARK}\\0{_MARK}"]).fetchall()
    ends = list(accumulate(map(len, marked.split(_MARK))))
    return [(start, end) for start, end in zip(ends[::2], ends[1::2], strict=False) if start < end]


def require_plain_condition(condition: str) -> None:
    """Raise InputError unless it is one expression on a rollout's own values, with no query and no unusual function."""
    with _explained(f"The condition {condition!r} is wrong"):
        duckdb.SQLExpression(condition)
        ((tree,),) = _without_files().execute("SELECT json_serialize_sql(?)", [f"SELECT {condition}"]).fetchall()
    statements = json.loads(tree).get("statements", [])
    select = statements[0]["node"] if len(statements) == 1 else {}
    is_alone = len(select.get("select_list", ())) == 1 and select["from_table"]["type"] == "EMPTY"
    waiting = [select]
    while waiting and is_alone:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            is_alone = node.get("class") not in ("SUBQUERY", "STAR", "WINDOW")
            name = node.get("function_name", "")
            if is_alone and name[:1].isalpha() and name.lower() not in PLAIN_FUNCTIONS:
                raise InputError(f"A condition cannot call {name}. It can call: {', '.join(PLAIN_FUNCTIONS)}.")
            waiting += node.values()
    if not is_alone:
        raise InputError("A condition is one expression, such as reward > 0.5. It cannot hold a query of its own.")


class Results:
    """The rollouts that a query finds. Nothing is read until one of the methods is called.

    Attributes:
        files: Those that are searched.
        stored: All of their rollouts.
        found: Those that the query finds.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, files: Sequence[RolloutFile], query: Query) -> None:
        paths = ", ".join(literal(glob.escape(str(file.path.absolute()))) for file in files)
        # A folder such as lr=1e-5 is no partition.
        stored = connection.sql(f"FROM read_parquet([{paths}], union_by_name = true, hive_partitioning = false)")
        self._columns = ", ".join(name for name in map(_quoted, stored.columns) if name != '"whole_columns"')
        self._columns = self._columns.replace('"columns"', 'coalesce(whole_columns, "columns") AS "columns"')
        self._connection = connection
        self._paths = paths
        self.files = files
        self.stored = stored
        self._searched = stored.filter(_step_condition(query.steps))
        self.found = self._searched
        self._passed_over: tuple[str, ...] = ()
        if query.prompt is not None:
            wanted = literal(query.prompt)
            ids = stored.filter(f"position = 0 AND contains(prompt, {wanted})").select("prompt_id").distinct()
            listed = ", ".join([wanted, *(literal(prompt_id) for (prompt_id,) in ids.fetchall())])
            self.found = self.found.filter(f"prompt_id IN ({listed})")
        if query.where is not None:
            metadata = connection.sql(f"SELECT value FROM parquet_kv_metadata([{paths}]) WHERE key = '{METADATA_KEY}'")
            self.found, self._passed_over = _where(self.found, query.where, _dataset_columns(metadata.fetchall()))
        if query.match is not None:
            with _explained(f"{query.match!r} is no regular expression in RE2's syntax"):
                connection.sql(f"SELECT regexp_matches('', {literal(query.match)})").fetchall()
            self.found = self.found.filter(f"regexp_matches(completion, {literal(query.match)})")

    def counts(self) -> Counts:
        """How many were found, and among how many."""
        ((found, weighted),) = self.found.aggregate("count(*), sum(weight)").fetchall()
        return self.counts_with(found, weighted)

    def table(self) -> "pa.Table":
        """All that were found, in memory."""
        return self.found.select(self._columns).to_arrow_table()

    def rows(self) -> Iterator[dict[str, Any]]:
        """All of them in order, in bounded memory."""
        return self.rows_of(self.found.select(self._columns))

    def spread(self, limit: int) -> tuple[Counts, list[dict[str, Any]]]:
        """The counts, and at most `limit` rows that are evenly spaced from the first to the last."""
        places = self.kept(self.found.select("split, round_index, group_position, position, weight"))
        ((found, weighted),) = places.aggregate("count(*), sum(weight)").fetchall()
        shown = min(limit, found)
        wanted = {number * (found - 1) // max(shown - 1, 1) + 1 for number in range(shown)}
        rows: list[dict[str, Any]] = []
        if wanted:
            numbered = places.select(f"*, row_number() OVER (ORDER BY {_ORDER}) AS number")
            chosen = numbered.filter(f"number IN ({', '.join(map(str, wanted))})").order("number").fetchall()
            indices = ", ".join(str(place[1]) for place in chosen)
            names = ", ".join(literal(" ".join(map(str, place[:4]))) for place in chosen)
            name = "concat_ws(' ', split, round_index, group_position, position)"
            relation = self.stored.filter(f"round_index IN ({indices}) AND {name} IN ({names})")
            rows = list(self.rows_of(relation.select(self._columns)))
        return self.counts_with(found, weighted), rows

    def counts_with(self, found: int, weighted: float | None) -> Counts:
        """The counts, for a caller that has already counted what was found."""
        totals = self._searched.aggregate("count(*), count(*) FILTER (weight > 0), sum(weight)")
        ((searched, with_text, weight),) = totals.fetchall()
        return Counts(found, weighted or 0.0, searched, with_text, weight or 0.0, self._passed_over)

    def text_bytes(self) -> int:
        """About how long all the completions are together."""
        columns = self._connection.sql(f"FROM parquet_metadata([{self._paths}]) WHERE path_in_schema = 'completion'")
        ((size,),) = columns.aggregate("sum(total_uncompressed_size)").fetchall()
        return int(size or 0)

    def kept(self, relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
        """A relation as a table in memory, so that using it twice does not search twice."""
        name = f"kept_{uuid.uuid4().hex}"
        relation.to_table(name)
        return self._connection.table(name)

    def with_whole_columns(self, relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
        """Some of the stored rollouts, with the dataset's row uncut where its text is kept."""
        return relation.select(self._columns)

    def rows_of(self, relation: duckdb.DuckDBPyRelation) -> Iterator[dict[str, Any]]:
        """Those of a relation, in bounded memory."""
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
    allowed = ", ".join(map(literal, folders | set(map(glob.escape, folders))))
    connection.execute(
        f"SET allowed_directories = [{allowed}]; SET temp_directory = ''; SET enable_progress_bar = false;"
        "SET python_enable_replacements = false; SET enable_external_access = false; SET lock_configuration = true"
    )
    return connection


@cache
def _without_files() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False, "enable_external_access": False})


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
    return f"""TRY_CAST(coalesce(whole_columns, "columns") ->> {literal(pointer)} AS {sql_type})"""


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


def literal(text: str) -> str:
    """Text as a constant of SQL. A relation takes no parameters."""
    escaped = text.encode(errors="replace").decode().replace("'", "''")
    return "'" + escaped.replace("\0", "' || chr(0) || '") + "'"


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", " ") + '"'
