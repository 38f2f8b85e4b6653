"""Makes rounds searchable that no Parquet file holds: those of a format 1 folder, and those of a pack."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import pyarrow as pa

from grpo_guard.records import Group, Round, Split
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import RolloutFile, rollout_files
from grpo_guard.store.rollout_table import FileInfo, Layout, reweighted, round_rows, write_file
from grpo_guard.store.rounds import has_text, with_ids, with_prompt_ids

Place = tuple[int | None, int | None]  # a round's index, and a group's position in it


def convert_rounds(reader: RunReader, scratch: Path) -> list[RolloutFile]:
    """Write those rounds under `scratch`, a file for each split. The run's own folder is left as it is."""
    stored = rollout_files(reader.folder)
    files = []
    for split in streams.ROUNDS:
        end = min((file.first for file in stored if file.split == split), default=None)
        layout = Layout()
        last = 0
        for round_ in _rounds_before(reader, split, end):
            layout = layout.with_round(round_)
            last = round_.index
        files.append(RolloutFile(scratch, split, 0, last))
        known = _groups_with_text(reader) if split == "train" else {}
        write_file(files[-1], _tables(_rounds_before(reader, split, last + 1), layout, known), FileInfo(layout))
    return files


def _rounds_before(reader: RunReader, split: Split, end: int | None) -> Iterator[Round]:
    return takewhile(lambda round_: end is None or round_.index < end, reader.read(streams.ROUNDS[split]))


def _groups_with_text(reader: RunReader) -> dict[Place, Group]:
    """Those that a run holds even if it keeps no text: the audited ones, and those of its last rounds."""
    groups: dict[Place, Group] = {}
    for sample in reader.samples():
        groups[sample.round_index, sample.group_position] = sample.group
    for round_ in reader.read(streams.RECENT_ROUNDS):
        for position, group in enumerate(round_.groups):
            groups[round_.index, position] = group
    return {place: group for place, group in groups.items() if has_text(group)}


def _tables(rounds: Iterator[Round], layout: Layout, known: Mapping[Place, Group]) -> Iterator[pa.Table]:
    """A group whose text comes from `known` was not drawn at random, so its weight is 0."""
    for round_ in rounds:
        groups = []
        for position, group in enumerate(round_.groups):
            if not has_text(group) and (round_.index, position) in known:
                group = replace(known[round_.index, position], prompt_id=group.prompt_id)
            elif not has_text(group):
                group = _without_notes(group)
            groups.append(group)
        is_sampled = [float(has_text(group)) for group in round_.groups]
        for table in round_rows(with_prompt_ids(with_ids(replace(round_, groups=tuple(groups)))), layout):
            yield reweighted(table, [is_sampled[position] for position in table["group_position"].to_pylist()])


def _without_notes(group: Group) -> Group:
    """A pack without text may have a note in the place of each text, which no search should find."""
    if group.prompt is None:
        return group
    rollouts = tuple(replace(rollout, completion=None) for rollout in group.rollouts)
    return replace(group, prompt=None, rollouts=rollouts)
