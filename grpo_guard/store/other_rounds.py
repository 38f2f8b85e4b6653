"""Makes rounds searchable that no Parquet file holds: those of format 1, of a pack, or of a file that is gone.

They are converted anew for each command, which is slow for a large run.
"""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from grpo_guard.records import Group, GroupKey, Round, Split
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import RolloutFile
from grpo_guard.store.rollout_table import FileInfo, Layout, reweighted, round_rows, write_file
from grpo_guard.store.rounds import has_text, with_ids, with_prompt_ids


def convert_rounds(reader: RunReader, files: Sequence[RolloutFile], scratch: Path) -> list[RolloutFile]:
    """Write the rounds that `files` lack under `scratch`, a file for each gap. The run's folder is left as it is."""
    converted = []
    for split in streams.ROUNDS:
        own = [file for file in files if file.split == split]
        layout = Layout()
        for _, round_ in _lacking(reader, split, own):
            layout = layout.with_round(round_)
        known = _groups_with_text(reader) if split == "train" else {}
        for before, rounds in groupby(_lacking(reader, split, own), key=lambda pair: pair[0]):
            converted.append(RolloutFile(scratch, split, before + 1, before + 1))
            write_file(converted[-1], _tables((round_ for _, round_ in rounds), layout, known), FileInfo(layout))
    if not files and not converted:  # an empty table still has its columns
        converted.append(RolloutFile(scratch, "train", 0, 0))
        write_file(converted[0], (), FileInfo(Layout()))
    return converted


def _lacking(reader: RunReader, split: Split, files: Sequence[RolloutFile]) -> Iterator[tuple[int, Round]]:
    """Each round in a gap before or between the files, after the index at which that gap begins, less one."""
    firsts = [file.first for file in files]
    for round_ in reader.read(streams.ROUNDS[split]):
        if files and round_.index >= files[-1].first:
            return
        position = bisect(firsts, round_.index)
        before = files[position - 1].last if position else 0
        if round_.index > before:
            yield before, round_


def _groups_with_text(reader: RunReader) -> dict[GroupKey, Group]:
    """Those that a run holds even if it keeps no text: the audited ones, and those of its last rounds."""
    groups: dict[GroupKey, Group] = {}
    for sample in reader.samples():
        groups[sample.round_index, sample.group_position] = sample.group
    for round_ in reader.read(streams.RECENT_ROUNDS):
        for position, group in enumerate(round_.groups):
            groups[round_.index, position] = group
    return {place: group for place, group in groups.items() if has_text(group)}


def _tables(rounds: Iterator[Round], layout: Layout, known: Mapping[GroupKey, Group]) -> Iterator[pa.Table]:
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
