"""Rollouts as rows of a Parquet file, and their text back from there.

The columns:

id, reward, advantage, length, truncated, prompt_id
    As in a round.
split, step, round_index, group_position, position
    The rollout's place. Positions count from 0. `group_id` is the same for the rollouts of one group.
rewards, checks
    Structs with a score for each name. A run without any has no such column.
columns, whole_columns
    The dataset's other columns, as JSON. Long values are cut in the first, and the second then has them whole.
weight
    How many rollouts its text stands for, or 0 if that is gone. See rollout_store.py.
prompt, completion
    The text as a person reads it, or null if it was not kept.
prompt_json, completion_json, history_json
    The value as JSON, unless it is plain text.
completion_is_chat
    True for one assistant message that has only its content, which is then not in `completion_json`.
"""

import json
import os
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import as_text
from grpo_guard.records import Group, Round
from grpo_guard.store.files import parse
from grpo_guard.store.rollout_files import METADATA_KEY, RolloutFile, common_type
from grpo_guard.store.rounds import has_text, short_columns

# A row group is what a reader holds in memory, and what it can skip.
ROW_GROUP_BYTES = 8 * 2**20
# Each further name means that all the files are written again. rounds.jsonl has the scores of any beyond these.
MAX_NAMES = 64

_NUMBERS = {
    "id": pa.string(),
    "split": pa.string(),
    "step": pa.int64(),
    "round_index": pa.int64(),
    "group_position": pa.int64(),
    "position": pa.int64(),
    "group_id": pa.string(),
    "weight": pa.float64(),
    "reward": pa.float64(),
    "advantage": pa.float64(),
    "length": pa.int64(),
    "truncated": pa.bool_(),
    "prompt_id": pa.string(),
    "columns": pa.string(),
    "completion_is_chat": pa.bool_(),
}
TEXT_COLUMNS = ("prompt", "completion", "prompt_json", "completion_json", "history_json", "whole_columns")
PLACE = ("round_index", "group_position", "position")
_COLUMN_TYPES = {bool: "BOOLEAN", int: "BIGINT", float: "DOUBLE"}
_LARGEST_INTEGER = 2**63 - 1


@dataclass(frozen=True)
class Layout:
    """The names that a run's rollouts have come with so far."""

    rewards: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)  # the SQL type of each dataset column

    def with_round(self, round_: Round) -> "Layout":
        """Widened to hold one more round."""
        rewards: dict[str, object] = {}
        checks: dict[str, object] = {}
        for _, rollout in round_.rollouts():
            rewards.update(rollout.rewards)
            checks.update(rollout.checks)
        columns = dict(self.columns)
        for group in round_.groups:
            for name, value in group.columns.items():
                if value is not None:
                    _widen(columns, _encodable(name), _sql_type(value))
        return Layout(_union(self.rewards, rewards), _union(self.checks, checks), columns)

    def joined(self, other: "Layout") -> "Layout":
        """One that holds both."""
        columns = dict(self.columns)
        for name, kind in other.columns.items():
            _widen(columns, name, kind)
        return Layout(_union(self.rewards, other.rewards), _union(self.checks, other.checks), columns)

    @property
    def scores(self) -> dict[str, tuple[str, ...]]:
        """The fields of each column of scores. Parquet has no empty struct, so one without any is left out."""
        return {column: names for column, names in (("rewards", self.rewards), ("checks", self.checks)) if names}

    def schema(self) -> pa.Schema:
        types = dict(_NUMBERS)
        for column, names in self.scores.items():
            types[column] = pa.struct([(name, pa.float64()) for name in names])
        return pa.schema(types | dict.fromkeys(TEXT_COLUMNS, pa.string()))


@dataclass(frozen=True)
class FileInfo:
    """What a file says of itself in its metadata."""

    layout: Layout
    weight: int = 1  # the one that it has been thinned to
    given_up: int = 0  # how many of the reasons to spare a group no longer held for it


def round_rows(round_: Round, layout: Layout) -> Iterator[pa.Table]:
    """A round with ids as tables of whole groups, each about a row group in size."""
    schema = layout.schema()
    rows: list[dict[str, Any]] = []
    characters = 0
    for group_position, group in enumerate(round_.groups):
        for row in _group_rows(round_, group_position, group):
            rows.append(row)
            characters += sum(len(row[name] or "") for name in TEXT_COLUMNS)
        if characters >= ROW_GROUP_BYTES:
            yield pa.Table.from_pylist(rows, schema)
            rows = []
            characters = 0
    yield pa.Table.from_pylist(rows, schema)


def write_file(file: RolloutFile, tables: Iterable[pa.Table], info: FileInfo) -> None:
    """Write a file, which appears whole or not at all. Small tables are joined into row groups."""
    file.path.parent.mkdir(exist_ok=True)
    draft = file.path.with_name(f".{uuid.uuid4().hex}.tmp")
    schema = info.layout.schema().with_metadata({METADATA_KEY: json.dumps(asdict(info))})
    options = {
        "compression": "zstd",
        "compression_level": 3,
        "use_dictionary": ["split", "group_id", "prompt_id", "columns", "prompt", "prompt_json", "whole_columns"],
        # None for the scores: Parquet's leave NaN out, and a reader that trusts them then overlooks it.
        "write_statistics": ["step", "round_index", "length"],
    }
    try:
        with draft.open("xb") as sink, pq.ParquetWriter(sink, schema, **options) as writer:
            waiting: list[pa.Table] = []
            for table in tables:
                waiting.append(_widened(table, info.layout))
                if sum(part.nbytes for part in waiting) >= ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(waiting))
                    waiting = []
            if waiting:
                writer.write_table(pa.concat_tables(waiting))
        if file.version:  # it takes the place of older files, which a power cut must not cost
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
        draft.replace(file.path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def opened(file: RolloutFile) -> Iterator[pq.ParquetFile]:
    """A file for reading. One that is damaged raises InputError."""
    with file.path.open("rb") as source:
        try:
            yield pq.ParquetFile(source)
        except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"{file.path} is damaged: {error}") from None


def info_of(parquet: pq.ParquetFile) -> FileInfo:
    return parse(FileInfo, json.loads((parquet.metadata.metadata or {})[METADATA_KEY.encode()]), "Its metadata")


def row_groups(file: RolloutFile) -> Iterator[pa.Table]:
    """All of a file, a part at a time."""
    with opened(file) as parquet:
        for number in range(parquet.num_row_groups):
            yield parquet.read_row_group(number, use_threads=False)


def rounds_between(table: pa.Table, first: int, last: int) -> pa.Table:
    """The rows of these rounds, both ends included."""
    indices = table["round_index"].to_numpy()
    return table.filter((first <= indices) & (indices <= last))


def reweighted(table: pa.Table, weights: Sequence[float]) -> pa.Table:
    """The rows with new weights."""
    return table.set_column(table.schema.get_field_index("weight"), "weight", pa.array(weights, pa.float64()))


def without_unweighted_text(table: pa.Table) -> pa.Table:
    """The rows, with their text only where their weight is above 0."""
    is_kept = pc.greater(table["weight"], 0)
    for name in TEXT_COLUMNS:
        text = pc.if_else(is_kept, table[name], pa.scalar(None, pa.string()))
        table = table.set_column(table.schema.get_field_index(name), name, text)
    return table


def prompts_by_id(file: RolloutFile, wanted: Collection[str]) -> dict[str, object]:
    """The prompts with these ids whose text a file holds."""
    prompts = {}
    with opened(file) as parquet:
        columns = ["prompt_id", "position", "prompt", "prompt_json"]
        ids = pa.array(list(wanted), pa.string())
        for number in range(parquet.num_row_groups):
            keys = parquet.read_row_group(number, columns[:2], use_threads=False)
            is_wanted = pc.and_(pc.is_in(keys["prompt_id"], ids), pc.equal(keys["position"], 0))
            if not pc.any(is_wanted).as_py():
                continue
            for row in parquet.read_row_group(number, columns, use_threads=False).filter(is_wanted).to_pylist():
                if row["prompt"] is not None:
                    prompts[row["prompt_id"]] = stored_value(row, "prompt")
    return prompts


def rows_of_round(
    file: RolloutFile, index: int, cache: dict[object, pa.Table], wants: Callable[[int, float], bool]
) -> list[dict[str, Any]]:
    """The rows of one round that have their text.

    Args:
        cache: Holds the row group that was read last.
        wants: Chooses among the groups, by their position and their weight.
    """
    rows = []
    with opened(file) as parquet:
        for number in range(parquet.num_row_groups):
            span = parquet.metadata.row_group(number).column(list(_NUMBERS).index("round_index")).statistics
            if span is None or not span.has_min_max or not span.min <= index <= span.max:
                continue
            if (file, number) not in cache:
                cache.clear()
                columns = [*PLACE, "weight", "completion_is_chat", *TEXT_COLUMNS]
                cache[file, number] = parquet.read_row_group(number, columns, use_threads=False)
            table = rounds_between(cache[file, number], index, index)
            groups = list(zip(table["group_position"].to_pylist(), table["weight"].to_pylist(), strict=True))
            wanted = {(position, weight) for position, weight in set(groups) if weight and wants(position, weight)}
            rows += table.filter(pa.array([group in wanted for group in groups], pa.bool_())).to_pylist()
    return rows


def with_stored_text(round_: Round, rows: Iterable[Mapping[str, Any]]) -> Round:
    """A round of `rounds.jsonl` with the text of its rows put back."""
    by_place = {(row["group_position"], row["position"]): row for row in rows}
    groups = []
    for group_position, group in enumerate(round_.groups):
        own = [by_place.get((group_position, position)) for position in range(len(group.rollouts))]
        if not own or None in own:
            groups.append(group)
            continue
        rollouts = []
        for position, rollout in enumerate(group.rollouts):
            row = by_place[group_position, position]
            rollouts.append(replace(rollout, completion=stored_value(row, "completion"), history=stored_history(row)))
        first = by_place[group_position, 0]
        columns = json.loads(first["whole_columns"]) if first["whole_columns"] else group.columns
        groups.append(Group(tuple(rollouts), stored_value(first, "prompt"), group.prompt_id, columns))
    return replace(round_, groups=tuple(groups))


def stored_value(row: Mapping[str, Any], name: str) -> Any:
    """A row's "prompt" or "completion" as the trainer had it: text, chat messages or another JSON value."""
    if row[f"{name}_json"] is not None:
        return json.loads(row[f"{name}_json"])
    if row[name] is not None and row.get(f"{name}_is_chat"):
        return _as_chat(row[name])
    return row[name]


def stored_history(row: Mapping[str, Any]) -> Any:
    return None if row["history_json"] is None else json.loads(row["history_json"])


def _group_rows(round_: Round, group_position: int, group: Group) -> Iterator[dict[str, Any]]:
    columns = _json(short_columns(group.columns))
    whole_columns = _json(group.columns)
    prompt, prompt_json = _text_and_json(group.prompt)
    shared = {
        "split": round_.split,
        "step": round_.step,
        "round_index": round_.index,
        "group_position": group_position,
        "group_id": f"{round_.split}-{round_.index}-{group_position}",
        "weight": float(has_text(group)),
        "prompt_id": group.prompt_id,
        "columns": columns,
        "whole_columns": None if whole_columns == columns else whole_columns,
        "prompt": prompt,
        "prompt_json": prompt_json,
    }
    for position, rollout in enumerate(group.rollouts):
        # The usual chat completion is one plain message, whose text is then not stored twice.
        completion = rollout.completion
        is_chat = isinstance(completion, list) and completion == _as_chat(_encodable(as_text(completion)))
        completion, completion_json = _text_and_json(as_text(completion) if is_chat else completion)
        yield shared | {
            "id": rollout.id,
            "position": position,
            "reward": rollout.reward,
            "advantage": rollout.advantage,
            "length": rollout.length if isinstance(rollout.length, int) else None,
            "truncated": None if rollout.truncated is None else bool(rollout.truncated),
            "rewards": {_encodable(name): score for name, score in rollout.rewards.items()},
            "checks": {_encodable(name): score for name, score in rollout.checks.items()},
            "completion_is_chat": is_chat,
            "completion": completion,
            "completion_json": completion_json,
            "history_json": None if rollout.history is None else _json(rollout.history),
        }


def _as_chat(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def _text_and_json(value: object) -> tuple[str | None, str | None]:
    """A value as a person reads it, and as JSON unless that says no more."""
    if value is None:
        return None, None
    text = _encodable(as_text(value))
    return text, None if text == value else _json(value)


def _json(value: object) -> str:
    """Half a surrogate pair is no UTF-8, but JSON can spell it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _sql_type(value: object) -> str:
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        return "VARCHAR"
    return _COLUMN_TYPES.get(type(value), "VARCHAR")


def _widen(columns: dict[str, str], name: str, kind: str) -> None:
    if name not in columns and len(columns) >= MAX_NAMES:
        return
    columns[name] = common_type(columns.get(name, kind), kind)


def _union(known: Sequence[str], names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*known, *map(_encodable, map(str, names)))))[:MAX_NAMES]


def _widened(table: pa.Table, layout: Layout) -> pa.Table:
    """The table with a null for each score that it lacks."""
    schema = layout.schema()
    if table.schema.equals(schema):
        return table
    columns = dict(zip(table.column_names, table.columns, strict=True))
    unknown = pa.nulls(len(table), pa.float64())
    for column, names in layout.scores.items():
        known = {}
        if column in columns:
            scores = columns[column].combine_chunks()
            known = dict(zip((part.name for part in scores.type), scores.flatten(), strict=True))
        columns[column] = pa.StructArray.from_arrays([known.get(name, unknown) for name in names], names)
    return pa.table([columns[name] for name in schema.names], schema)
