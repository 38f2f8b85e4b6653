"""The groups that the offline page holds, within a size."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from grpo_guard._core.json_values import as_text
from grpo_guard.records import Group, Round, Sample, Split
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_groups import Audited, annotate, group_data
from grpo_guard.store import streams
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import has_text, with_prompt_ids

MAX_CHARACTERS = 20_000
# A browser opens a page of some tens of megabytes in about a second.
ROUND_BYTES = 8 * 2**20
_EVALUATION_BYTES = 2 * 2**20
SAMPLE_BYTES = 12 * 2**20
TEXT_BYTES = 12 * 2**20
# So many steps before and after a mark of the charts (a finding, a command or an action) are shown with it.
_STEPS_AROUND = 2


def page_groups(reader: RunReader, marked_steps: Collection[int], last_step: int) -> tuple[list[Json], str]:
    """The groups in the order of the run, and a note on what is left out."""
    distances: dict[int, int] = {}  # of the steps that are near a mark or the end
    for distance in range(_STEPS_AROUND, -1, -1):
        for mark in (*marked_steps, last_step):
            distances[mark - distance] = distances[mark + distance] = distance
    training, stride = _training_rounds(reader, distances)
    evaluations = list(_evaluation_rounds(reader))

    groups: dict[tuple[Split, int, int], PlacedGroup] = {}
    room_for_text = TEXT_BYTES
    for round_ in sorted([*training, *evaluations], key=lambda each: (distances.get(each.step, math.inf), -each.step)):
        if room_for_text > 0:
            round_ = reader.with_text(round_)
            room_for_text -= sum(map(_text_size, round_.groups))
        for position, group in enumerate(round_.groups):
            groups[round_.split, round_.index, position] = PlacedGroup(
                round_.index, position, round_.step, group, split=round_.split
            )

    samples, sample_stride = _samples(reader)
    for number, sample in enumerate(samples):
        # A sample of a RolloutAuditSampler does not say which group of its round it is from.
        position = number if sample.group_position is None else sample.group_position
        known = groups.get(("train", sample.round_index or 0, position))
        groups["train", sample.round_index or 0, position] = _with_sample(known, sample, position)

    audited = {sample.id: Audited.of(sample) for sample in samples if sample.id}
    labels = reader.labels()
    shown = []
    for key in sorted(groups):
        shown.append(group_data(groups[key], limit=MAX_CHARACTERS, with_histories=False))
        for rollout in shown[-1]["rollouts"]:
            annotate(rollout, audited, labels)
    return shown, _note(stride, sample_stride, is_text_cut=room_for_text <= 0)


def _training_rounds(reader: RunReader, near_a_mark: Collection[int]) -> tuple[list[Round], int]:
    """All of them, or if they do not fit, every n-th, those around a mark, and the newest. Also returns that n."""
    stride = max(math.ceil(reader.size(streams.TRAIN_ROUNDS) / ROUND_BYTES), 1)
    room_for_marks = ROUND_BYTES // 2

    def wanted(line: int, step: int, size: int) -> bool:
        nonlocal room_for_marks
        if line % stride == 0:
            return True
        if step not in near_a_mark:
            return False
        room_for_marks -= size
        return room_for_marks > 0

    by_index = {}
    for round_ in (*reader.some_rounds(wanted), *reader.read(streams.RECENT_ROUNDS)):
        by_index[round_.index] = with_prompt_ids(round_)
    return list(by_index.values()), stride


def _evaluation_rounds(reader: RunReader) -> Iterator[Round]:
    stride = max(math.ceil(reader.size(streams.EVAL_ROUNDS) / _EVALUATION_BYTES), 1)
    for number, round_ in enumerate(reader.read(streams.EVAL_ROUNDS)):
        if number % stride == 0:
            yield with_prompt_ids(round_)


def _samples(reader: RunReader) -> tuple[list[Sample], int]:
    """All the audit samples, or if their groups do not fit, every n-th. Also returns that n."""
    kept: list[Sample] = []
    sizes: list[int] = []
    total_size = 0
    stride = 1
    for number, sample in enumerate(reader.samples()):
        if number % stride:
            continue
        kept.append(sample)
        sizes.append(_text_size(sample.group) + 200 * len(sample.group.rollouts))
        total_size += sizes[-1]
        if total_size > SAMPLE_BYTES:
            kept, sizes = kept[::2], sizes[::2]
            total_size = sum(sizes)
            stride *= 2
    return kept, stride


def _with_sample(known: PlacedGroup | None, sample: Sample, position: int) -> PlacedGroup:
    """The sample's group, with its text, and with the id by which a label names it."""
    group = known.group if known and has_text(known.group) else sample.group
    rollouts = list(group.rollouts)
    if sample.position < len(rollouts):
        rollouts[sample.position] = replace(rollouts[sample.position], id=sample.id)
    group = replace(group, rollouts=tuple(rollouts))
    if known:
        return replace(known, group=replace(group, prompt_id=known.group.prompt_id))
    return PlacedGroup(sample.round_index or 0, position, sample.step or sample.round_index or 0, group)


def _text_size(group: Group) -> int:
    """In characters, as the page shows it."""
    texts = [group.prompt, *(rollout.completion for rollout in group.rollouts)]
    return sum(min(len(as_text(text)), MAX_CHARACTERS) for text in texts if text is not None)


def _note(stride: int, sample_stride: int, *, is_text_cut: bool) -> str:
    held = []
    if stride > 1:
        held.append(f"1 round in {stride:,}, beside those around a finding or an action")
    if sample_stride > 1:
        held.append(f"1 audit sample in {sample_stride:,}")
    if is_text_cut:
        held.append("the text only of audited groups, of the steps around a finding or an action, and of the newest")
    if not held:
        return ""
    return f"This page holds {'; '.join(held)}. grpo-guard view shows all of the run."
