"""Studies a run again and again as it grows, in bounded time and memory.

Its sample is smaller than that of `explain`, so their figures can differ a little.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from grpo_guard._core.errors import InputError
from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.reading import ReadGroup, read_group
from grpo_guard.behaviors.sample import GroupSample
from grpo_guard.behaviors.types import Explanation, lot
from grpo_guard.records import Round
from grpo_guard.store import streams
from grpo_guard.store.files import read_record
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import Place

# Of a longer completion, the two ends are read.
READ_CHARACTERS = 3000
# In words: of the sample of the whole run, of the newest rounds beside it, and of one round among those.
PAST_SIZE = 600_000
RECENT_SIZE = 300_000
ROUND_SIZE = 30_000
# With fewer, no behavior can be shown to be paid.
MIN_GROUPS = 16
# A study waits until the new rollouts are this share of those that the last one read, which bounds its cost for each.
_GROWTH = 0.2
# As only a part of a large round is read, it also waits for that share of the rounds so far, or for so many.
_MAX_ROUNDS_BETWEEN = 20


class RunningStudy:
    """What it reads and when it is due depend only on the rounds, so that a replay finds the same as the live run.

    Args:
        weights: Of the reward functions, as far as they are known.
        recent_size: The newest rounds are read more closely, so that a new habit of a long run shows early.

    Attributes:
        latest: The last study.
        has_news: Whether anything has come since.
    """

    def __init__(self, weights: Mapping[str, float], recent_size: int = RECENT_SIZE) -> None:
        self._past = GroupSample(PAST_SIZE, MIN_GROUPS)
        self.latest: Study | None = None
        self._weights = weights
        self._recent_size = recent_size
        self._recent: deque[ReadGroup] = deque()
        self._size = 0
        self._marks: dict[str, dict[Place, bool]] = {}
        self._descriptions: dict[str, str] = {}
        self._rollouts = 0
        self._round_index = 0
        self._studied_index = 0
        self._due_at_rollouts = 0.0
        self._new_groups = 0
        self.has_news = False

    @property
    def is_due(self) -> bool:
        rounds = min(math.ceil(_GROWTH * self._studied_index), _MAX_ROUNDS_BETWEEN)
        has_grown = self._rollouts >= self._due_at_rollouts and self._round_index - self._studied_index >= rounds
        return has_grown and self._new_groups >= MIN_GROUPS

    def count(self, round_: Round) -> None:
        """Note a training round that is not read here."""
        self._rollouts += sum(len(group.rollouts) for group in round_.groups)
        self._round_index = round_.index
        self._new_groups += len(round_.groups)
        self.has_news = True

    def add(self, round_: Round) -> None:
        """Take a training round. Of a large one, a random part is read."""
        if round_.index <= self._round_index:  # after a restart, it may have been stored already
            return
        self.count(round_)
        positions = sorted(range(len(round_.groups)), key=lambda position: lot(round_.index, position))
        read: list[ReadGroup] = []
        size = tried = 0
        for position in positions:
            if size >= ROUND_SIZE or not (self._recent_size or self._past.wants(round_.index, position)):
                break
            tried += 1
            group = read_group(
                PlacedGroup(round_.index, position, round_.step, round_.groups[position]), READ_CHARACTERS
            )
            if group is not None:
                read.append(group)
                size += group.size
        weight = len(positions) / tried if size >= ROUND_SIZE else 1.0
        for group in sorted(read, key=lambda group: group.placed.position):
            self._recent.append(_small(group, weight))
        self._size += size
        while self._size > self._recent_size:
            oldest = self._recent.popleft()
            self._size -= oldest.size
            self._past.add(oldest)

    def restore(self, reader: RunReader) -> None:
        """Take what a run folder holds, after a resume or a restart. It reads only the text that it keeps."""
        for stored in reader.read(streams.TRAIN_ROUNDS):
            round_, weights = reader.with_some_text(stored, self._past.wants)
            self.count(round_)
            for position, weight in weights.items():
                placed = PlacedGroup(round_.index, position, round_.step, round_.groups[position])
                group = read_group(placed, READ_CHARACTERS)
                if group is not None:
                    self._past.add(_small(group, weight), weight)
        self.add_marks(reader.read(streams.BEHAVIOR_MARKS))

    def add_marks(self, lines: Iterable[RoundMarks]) -> None:
        """Take marks of the user's behaviors. Those of groups that are not in the sample are dropped at each study."""
        for line in lines:
            if self._descriptions.get(line.name) != line.description:
                self._marks[line.name] = {}
                self._descriptions[line.name] = line.description
            self._marks[line.name].update(line.marks())
            self.has_news = True

    def study(self) -> Study | None:
        """None while too few groups have had their text, unless the user has behaviors to be shown."""
        self._studied_index = self._round_index
        self._new_groups = 0
        self.has_news = False
        groups = [*self._past.groups(), *self._recent]
        self._due_at_rollouts = self._rollouts + _GROWTH * sum(len(group.readings) for group in groups)
        held = {(group.placed.round_index, group.placed.position) for group in groups}
        for name, marks in self._marks.items():
            self._marks[name] = {place: has_it for place, has_it in marks.items() if place[:2] in held}
        self.latest = None  # so that two are never in memory at once
        if len(groups) >= MIN_GROUPS or (groups and self._marks):
            self.latest = Study(groups, self._marks, self._weights, self._rollouts, self._descriptions)
        return self.latest


def stored_explanation(reader: RunReader) -> Explanation | None:
    """The one that the run made for its report. None also if it is damaged, as `explain` can make it again."""
    with suppress(InputError):
        return read_record(reader.path(streams.EXPLANATION), Explanation)
    return None


def _small(group: ReadGroup, weight: float) -> ReadGroup:
    """With only what was read of its text, as a whole completion may have any size."""
    placed = group.placed
    rollouts = []
    for rollout, reading in zip(placed.group.rollouts, group.readings, strict=True):
        rollouts.append(replace(rollout, completion=reading.text.text, history=None))
    kept = replace(placed.group, rollouts=tuple(rollouts), prompt=None, columns={})
    return replace(group, placed=replace(placed, group=kept, weight=weight))
