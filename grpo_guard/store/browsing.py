"""What a reader who browses asks of a run's rollouts: a page of hits, a step's groups, a prompt's, or a sample."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyRelation

from grpo_guard.records import Group, GroupKey, Rollout, Round, Split
from grpo_guard.store import streams
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import RolloutFile
from grpo_guard.store.rollout_table import FileInfo, Layout, round_rows, stored_history, stored_value, write_file
from grpo_guard.store.rounds import has_text, with_ids, with_prompt_ids
from grpo_guard.store.search import Results, Scratch, literal

# Of compressed files. The first slice is far smaller, and each later one takes about half a second to search.
SLICE_BYTES = 100 * 2**20
# A long run is sampled in so many stretches, as each costs the reading of a row group.
SAMPLED_STRETCHES = 40
_EVALUATIONS = 10**15  # added to their rounds' indices, to put both splits on one axis
_LAST = 1e300  # the place in an order of a rollout that lacks its number

# By name: what is sorted by, and whether rollouts that are equal in it come oldest first.
ORDERS = {
    "new": ("0", False),
    "old": ("0", True),
    "high": ("-reward", False),
    "low": ("reward", False),
    "advantage": ("-advantage", False),
    "long": ("-length", False),
}
_PLACE = "split, round_index, group_position, position"
_NUMBERS = f'{_PLACE}, step, id, reward, advantage, prompt_id, "columns", weight'

Row = dict[str, Any]
Key = Sequence[float]  # a rollout's place in an order: keys compare as lists do
GroupPlace = tuple[Split, int, int]  # with the round's index and the group's position


@dataclass(frozen=True)
class Slice:
    """Some consecutive rounds of a run, in the order in which a search goes through them."""

    condition: str
    next: str | None  # the cursor of the one after it
    progress: float  # the share of the run's bytes that are searched with it


@dataclass(frozen=True)
class Neighbours:
    """A step that has rollouts, among the others that do."""

    step: int
    earlier: int | None
    later: int | None
    first: int
    last: int


def slice_at(files: Sequence[RolloutFile], cursor: str | None, order: str) -> Slice:
    """The slice that begins at a cursor. A cursor names a round, so it holds while a live run merges its files."""
    sign = 1 if ORDERS[order][1] else -1

    def span(file: RolloutFile) -> tuple[int, int]:
        offset = 0 if file.split == "train" else _EVALUATIONS
        low, high = sorted((sign * file.first, sign * file.last))
        return offset + low, offset + high

    start = -math.inf if cursor is None else int(cursor)
    sizes = {file: file.path.stat().st_size for file in sorted(files, key=span)}
    waiting = [file for file in sizes if span(file)[1] >= start]
    taken: list[RolloutFile] = []
    room = SLICE_BYTES // 10 if cursor is None else SLICE_BYTES
    while waiting and room > 0:
        taken.append(waiting.pop(0))
        room -= sizes[taken[-1]]
    conditions = []
    for split, own in groupby(taken, key=lambda file: file.split):
        spans = list(map(span, own))
        offset = 0 if split == "train" else _EVALUATIONS
        low, high = sorted(sign * (end - offset) for end in (max(spans[0][0], start), spans[-1][1]))
        conditions.append(f"(split = '{split}' AND round_index BETWEEN {low} AND {high})")
    left = sum(sizes[file] for file in waiting) / max(sum(sizes.values()), 1)
    return Slice(" OR ".join(conditions) or "false", str(span(taken[-1])[1] + 1) if waiting else None, 1 - left)


def first_hits(
    results: Results, found: DuckDBPyRelation, order: str, between: tuple[Key | None, Key | None], limit: int
) -> tuple[int, list[tuple[Key, Row]]]:
    """How many rollouts `found` has, and with their keys the first whose keys lie strictly `between` two others."""
    value, is_oldest_first = ORDERS[order]
    sign = "" if is_oldest_first else "-"
    parts = [
        f"CASE WHEN abs({value}) < {_LAST} THEN {value} ELSE {_LAST} END",
        *(f"{sign}step", f"{sign}((split = 'eval')::INT)", f"{sign}round_index", "group_position", "position"),
    ]
    names = [f"key_{number}" for number in range(len(parts))]
    keys = ", ".join(f"({part})::DOUBLE AS {name}" for part, name in zip(parts, names, strict=True))
    hits = results.kept(found.select(keys))
    ((count,),) = hits.aggregate("count(*)").fetchall()
    for key, comparison in zip(between, "><", strict=True):
        if key is not None:
            bound = ", ".join(f"'{float(part)!r}'::DOUBLE" for part in key)
            hits = hits.filter(f"[{', '.join(names)}] {comparison} [{bound}]")
    places: dict[tuple[Split, int, int, int], Key] = {}
    for key in hits.order(", ".join(names)).limit(limit).fetchall():
        places["eval" if key[2] else "train", int(abs(key[3])), int(key[4]), int(key[5])] = key
    rows = {_place_of(row): row for row in _rows_of_groups(results, {place[:3] for place in places})}
    return count, [(key, rows[place]) for place, key in places.items() if place in rows]


def neighbours(results: Results, split: Split, step: int | None, round_index: int | None) -> Neighbours | None:
    """Of a round's step, or of the latest step with rollouts up to `step`, or else of the first. None if none has."""
    rounds = results.found.filter(f"split = {literal(split)} AND position = 0 AND group_position = 0")
    steps = results.kept(rounds.select("step, round_index"))
    reach = "true"
    if round_index is not None or step is not None:
        reach = f"step <= {step:d}" if round_index is None else f"round_index <= {round_index:d}"
    ((found, first, last),) = steps.aggregate(f"max(step) FILTER ({reach}), min(step), max(step)").fetchall()
    if first is None:
        return None
    found = first if found is None else found
    ((earlier, later),) = steps.aggregate(
        f"max(step) FILTER (step < {found}), min(step) FILTER (step > {found})"
    ).fetchall()
    return Neighbours(found, earlier, later, first, last)


def outlines(results: Results, condition: str, *, with_prompts: bool) -> list[PlacedGroup]:
    """The groups that meet a condition, with their ids, rewards and advantages, and without their completions."""
    prompts = "CASE WHEN position = 0 THEN right(prompt, 2000) END" if with_prompts else "NULL"
    relation = results.found.filter(condition).select(f"{_NUMBERS}, {prompts} AS prompt").order(_PLACE)
    return list(_as_groups(results.rows_of(relation)))


def whole_groups(results: Results, places: Collection[GroupPlace]) -> list[PlacedGroup]:
    """With all their scores and text."""
    return list(_as_groups(_rows_of_groups(results, places)))


def sampled_groups(results: Results, rollouts: int, characters: int) -> tuple[Iterator[PlacedGroup], int]:
    """The training groups that have their text, or as many as fit, spread evenly. Also how many rollouts there are."""
    training = results.found.filter("split = 'train'")
    groups = results.kept(training.aggregate("round_index, group_position, count(*) AS size, max(weight) AS weight"))
    ((total,),) = groups.aggregate("coalesce(sum(size), 0)").fetchall()
    places = groups.filter("weight > 0").order("round_index, group_position").fetchall()
    if not places:
        return iter(()), total
    with_text = sum(size for _, _, size, _ in places)
    share = min(rollouts / with_text, characters / max(results.text_bytes(), 1), 1)
    if share < 1:
        length = len(places) / SAMPLED_STRETCHES
        taken = max(round(share * length), 1)
        starts = [
            round(number * (len(places) - taken) / (SAMPLED_STRETCHES - 1)) for number in range(SAMPLED_STRETCHES)
        ]
        places = [place for start in starts for place in places[start : start + taken]]
    return _as_groups(_rows_of_groups(results, {("train", place[0], place[1]) for place in places})), total


def rollout_of(row: Mapping[str, Any]) -> Rollout:
    """A row as the record that it was stored from, as far as it has those columns."""
    has_text = "completion" in row
    return Rollout(
        row["reward"],
        row.get("rewards") or {},
        row["advantage"],
        row.get("length"),
        row.get("truncated"),
        stored_value(row, "completion") if has_text else None,
        stored_history(row) if has_text else None,
        {name: score for name, score in (row.get("checks") or {}).items() if score is not None},
        row["id"],
    )


def _place_of(row: Row) -> tuple[Split, int, int, int]:
    return row["split"], row["round_index"], row["group_position"], row["position"]


def _rows_of_groups(results: Results, places: Collection[GroupPlace]) -> Iterable[Row]:
    if not places:
        return ()
    rounds = ", ".join(str(index) for index in sorted({place[1] for place in places}))
    names = ", ".join(literal(" ".join(map(str, place))) for place in places)
    relation = results.stored.filter(f"round_index IN ({rounds})")
    relation = relation.filter(f"concat_ws(' ', split, round_index, group_position) IN ({names})")
    return results.rows_of(results.with_whole_columns(relation).order(_PLACE))


def _as_groups(rows: Iterable[Row]) -> Iterator[PlacedGroup]:
    for (split, round_index, position), members in groupby(rows, key=lambda row: _place_of(row)[:3]):
        first, *others = members
        prompt = stored_value(first, "prompt") if "prompt_json" in first else first["prompt"]
        rollouts = tuple(map(rollout_of, (first, *others)))
        group = Group(rollouts, prompt, first["prompt_id"], json.loads(first["columns"]))
        yield PlacedGroup(round_index, position, first["step"], group, first["weight"], split)


def kept_text_files(reader: RunReader, scratch: Scratch) -> list[RolloutFile]:
    """A file of the groups that have their text even where `rollouts/` has none: the audited, and the newest."""

    def write(folder: Path) -> list[RolloutFile]:
        layout = Layout()
        for round_ in _kept_rounds(reader):
            layout = layout.with_round(round_)
        file = RolloutFile(folder, "train", 0, 10**12)
        tables = (table for round_ in _kept_rounds(reader) for table in round_rows(round_, layout))
        write_file(file, tables, FileInfo(layout))
        return [file]

    basis = (reader.audit_indices(), reader.size(streams.RECENT_ROUNDS) and reader.size(streams.TRAIN_ROUNDS))
    return scratch.files((reader.folder, "kept text"), basis, write)


def _kept_rounds(reader: RunReader) -> Iterator[Round]:
    """Each group comes once, in a round whose other groups may be empty."""
    seen: set[GroupKey] = set()
    for round_ in reader.read(streams.RECENT_ROUNDS):
        seen.update((round_.index, position) for position in range(len(round_.groups)))
        yield with_prompt_ids(with_ids(round_))
    for sample in reader.samples():
        key = (sample.round_index, sample.group_position)
        if key not in seen and sample.group_position is not None and has_text(sample.group):
            seen.add(key)
            groups = (*[Group(())] * sample.group_position, sample.group)
            yield with_prompt_ids(with_ids(Round(sample.round_index or 0, sample.step or 0, "train", groups)))
