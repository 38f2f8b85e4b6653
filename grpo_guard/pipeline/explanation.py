"""Explains a stored run or a dump: draws a sample of its groups, and studies it."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import count_of
from grpo_guard.behaviors.analysis import READ_CHARACTERS, Study
from grpo_guard.behaviors.custom import Marked, as_behaviors, judged_groups, mark, stored_marks
from grpo_guard.behaviors.judged_sample import review_labels
from grpo_guard.behaviors.reading import ReadGroup, read_group
from grpo_guard.behaviors.running import stored_explanation
from grpo_guard.behaviors.sample import GroupSample
from grpo_guard.behaviors.types import Explanation, Marks
from grpo_guard.ingest.log import Log, read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.records import Round
from grpo_guard.store import streams
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader

# In words. A study of so many takes well under a minute, and about 400 MB.
SAMPLE_SIZE = 6_000_000


class NoTextError(InputError):
    """A run has rollouts, and none with its text."""


@dataclass(frozen=True)
class Drawn:
    """A sample of a run's training groups that have their text, in the order of the run."""

    read: tuple[ReadGroup, ...]
    weights: Mapping[str, float]  # of the reward functions, as far as the run tells
    total_rollouts: int
    marked: Marked  # the behaviors that the live run tracked

    @property
    def groups(self) -> list[PlacedGroup]:
        return [group.placed for group in self.read]

    @property
    def marks(self) -> Mapping[str, Marks]:
        return self.marked.marks


def explain(
    path: str | os.PathLike[str],
    *,
    behaviors: object = None,
    run: str | int | None = None,
    names: Mapping[str, str] | None = None,
) -> Explanation:
    """Say what a run is teaching the model and which reward pays for it, as `grpo-guard explain` does.

    Args:
        path: A run folder, a reports folder for its newest run, a pack, or another tool's dump. The run
            may be going on.
        behaviors: Your own, as in `guard()`. They are always listed. See docs/reference/python.md.
        run: One of several runs in a dump: its name, or its number from 1.
        names: What `--map` says: a dump's name for a field, such as {"completion": "model_out"}.

    Raises:
        ValueError: The path holds no text of rollouts, or one of `behaviors` is wrong or fails.
    """
    chosen = as_behaviors(behaviors)  # raises for a wrong one, before a long run is read
    name_map = NameMap.of((names or {}).items())
    log = read_log(Path(path).expanduser(), None if run is None else str(run), names=name_map, prefers_dump=True)
    return explain_log(log, chosen)


def explain_log(log: Log, behaviors: object = None) -> Explanation:
    """The same for a log that has been read. Without the rollouts' text, it gives what the run itself stored."""
    stored = stored_explanation(RunReader(log.path)) if log.info and not behaviors else None
    try:
        drawn = draw(log)
    except NoTextError:
        if stored is None:
            raise
        note = "The rollouts' text is not here, so this is what the run itself stored: its first behaviors, in short."
        return replace(stored, notes=(note, *log.notes))
    reviewed = review_labels(RunReader(log.path)) if behaviors and log.info else []
    asked = mark(behaviors, drawn.groups, reviewed=reviewed)
    marks = {**drawn.marks, **asked.marks}
    descriptions = drawn.marked.descriptions | asked.descriptions
    explanation = Study(drawn.read, marks, drawn.weights, drawn.total_rollouts, descriptions).explanation
    shortened = sum(map(_unread, drawn.read))
    notes = []
    if shortened:
        notes.append(
            f"Of {count_of(shortened, 'long completion')}, only the two ends were read. --match searches all of each."
        )
    return replace(explanation, notes=(*notes, *drawn.marked.notes, *asked.notes, *log.notes))


def draw(log: Log, size: int = SAMPLE_SIZE) -> Drawn:
    """Raises InputError for a run without the text of rollouts."""
    if log.info is None and log.rollouts is None:
        raise InputError(
            f"{log.shown_path} is a log ({log.format}), and has no rollouts. Give the run's folder, or a dump of its "
            f"completions. {' '.join(log.notes)}".strip()
        )
    sample = GroupSample(size)
    reader = RunReader(log.path)
    judged = judged_groups(reader) if log.info else set()
    extra = []
    total = log.rollouts.size[0] if log.rollouts else 0

    def wants(round_index: int, position: int, weight: float = 1.0) -> bool:
        return sample.wants(round_index, position, weight) or (round_index, position) in judged

    for round_, weights in _dumped_rounds(log, wants) if log.rollouts else _stored_rounds(reader, wants):
        total += 0 if log.rollouts else sum(len(group.rollouts) for group in round_.groups)
        for position, weight in weights.items():
            placed = PlacedGroup(round_.index, position, round_.step, round_.groups[position], weight)
            group = read_group(placed, READ_CHARACTERS)
            if group is not None and (round_.index, position) in judged:
                extra.append(group)
            elif group is not None:
                sample.add(group, weight)

    read = sorted([*sample.groups(), *extra], key=lambda group: (group.placed.round_index, group.placed.position))
    if not read:
        raise NoTextError(f"{log.shown_path} has no text of rollouts to read. {_why_no_text(log, total)}")
    read = _read_further(read, size)
    marked = stored_marks(reader, [group.placed for group in read]) if log.info else Marked()
    function_weights: dict[str, float] = {}
    for row in log.steps() if log.info else ():
        function_weights.update(row.weights)
    return Drawn(tuple(read), function_weights, total, marked)


def _read_further(groups: list[ReadGroup], size: int) -> list[ReadGroup]:
    """With more of each long completion, if the whole run leaves room for that."""
    limit = READ_CHARACTERS * size // sum(group.size for group in groups)
    if limit < 1.1 * READ_CHARACTERS:
        return groups
    return [read_group(group.placed, limit) or group if _unread(group) else group for group in groups]


def _unread(group: ReadGroup) -> int:
    """How many of its completions were read only at their two ends."""
    return sum(reading.text.is_shortened for reading in group.readings)


_Wants = Callable[..., bool]
_Rounds = Iterator[tuple[Round, Mapping[int, float]]]  # each with the weights of its wanted groups, by position


def _dumped_rounds(log: Log, wants: _Wants) -> _Rounds:
    assert log.rollouts is not None
    for record in log.rollouts.records(wants):
        if isinstance(record, Round) and record.split == "train":
            yield record, {position: 1.0 for position, group in enumerate(record.groups) if group.rollouts}


def _stored_rounds(reader: RunReader, wants: _Wants) -> _Rounds:
    for round_ in reader.read(streams.TRAIN_ROUNDS):
        yield reader.with_some_text(round_, wants)


def _why_no_text(log: Log, rollouts: int) -> str:
    if log.info is None:
        return "If the dump has completions, name them with --map completion=NAME."
    if not rollouts:
        return "No round of training is stored yet." if log.info.status == "running" else "It stored no rounds."
    if log.info.guard.keep_text is False:
        return "The run was trained with keep_text=False."
    return "A pack holds only the audited groups. Give the run's own folder."
