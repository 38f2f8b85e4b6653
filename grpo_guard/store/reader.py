"""The one reader of run folders. A folder may be read while it is written, whole or a little at a time."""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from grpo_guard._core.errors import InputError
from grpo_guard.records import Action, AuditPack, Evaluation, Label, Rollout, Round, Sample, Split, StepMetrics
from grpo_guard.store import streams
from grpo_guard.store.audits import audit_paths
from grpo_guard.store.files import (
    Position,
    parse,
    parse_line,
    read_json,
    read_lines,
    read_record,
    require_known_format,
    size_of,
    whole_lines,
)
from grpo_guard.store.rollout_files import RolloutFile, with_steady_files
from grpo_guard.store.rounds import Place, has_text, rollout_id, with_ids
from grpo_guard.store.run_info import FORMAT_VERSION, RunInfo
from grpo_guard.store.streams import Stream

T = TypeVar("T")
Timed = StepMetrics | Round | Evaluation | Action  # the records that happen at a step

_ROUND_STEP = re.compile(rb'"step": ?(\d+)')


@dataclass(frozen=True)
class _AtStep:
    step: int


class RunReader:
    """Reads one run folder, or the bare folder of a TrainingMonitor. A file that is absent has no records."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._positions: defaultdict[str, Position] = defaultdict(Position)  # by file, for `read_new`
        self._last_round_step = 0
        self._row_group: dict[object, Any] = {}  # the one that `with_text` read last

    def path(self, stream: Stream[object]) -> Path:
        """Where a stream lies: for a message, or for a library that opens the file itself."""
        return self.folder / stream.file

    def size(self, stream: Stream[object]) -> int:
        """The bytes of a stream's file, or 0 if there is none."""
        return size_of(self.path(stream))

    def info(self) -> RunInfo:
        """The content of `run.json`. It raises for a folder that is no run's, or that a later release wrote."""
        path = self.path(streams.RUN)
        require_known_format(read_json(path), FORMAT_VERSION, path)
        return read_record(path, RunInfo)

    def versions(self) -> dict[str, object]:
        """The version of each library that the run used. Empty if they were not stored, or are damaged."""
        path = self.path(streams.VERSIONS)
        try:
            return parse(dict[str, object], read_json(path), path)
        except InputError:
            return {}

    def read(self, stream: Stream[T]) -> Iterator[T]:
        """All the records of a JSON Lines stream, as they are stored."""
        return self.read_as(stream, stream.record)

    def read_as(self, stream: Stream[object], kind: type[T]) -> Iterator[T]:
        """The same as records of another type, such as one that a plug-in defines."""
        return read_lines(self.path(stream), kind)

    def read_new(self, stream: Stream[T], end: int | None = None) -> Iterator[T]:
        """The records that this reader has not yet given, up to the offset `end`.

        A resume rewrites a folder's past. It changes `started_at` in `info()`, and then needs a new reader.
        """
        return read_lines(self.path(stream), stream.record, self._positions[stream.file], end)

    def read_new_as(self, stream: Stream[object], kind: type[T]) -> Iterator[T]:
        """The same as records of another type, such as one that a plug-in defines."""
        return read_lines(self.path(stream), kind, self._positions[stream.file])

    def read_new_in_order(self, others: Collection[Stream[Timed]], *, to_the_end: bool) -> Iterator[Timed]:
        """The new steps, and among them the new records of `others`, in the order in which the live run met them.

        Args:
            others: Streams of rounds, evaluations or actions.
            to_the_end: Whether the run has ended. If not, what comes after its last step waits for a later call,
                since a step that belongs before it may not be in the file yet. So does a step whose round is not.
        """
        # A step is written after all that led to it. Only its rounds may come later, from the analysis process.
        steps = _Unread(
            self.path(streams.STEPS), StepMetrics, self._positions[streams.STEPS.file], self.size(streams.STEPS)
        )
        sources = {stream: _Unread(self.path(stream), stream.record, self._positions[stream.file]) for stream in others}
        rounds = sources.get(streams.TRAIN_ROUNDS)
        while isinstance(step := steps.upcoming, StepMetrics):
            had_rollouts = step.degenerate_share is not None
            if had_rollouts and rounds is not None and rounds.upcoming is None and not to_the_end:
                return
            yield from _merged(sources.values(), until=_moment(step))
            yield steps.take_one()
        if to_the_end:
            yield from _merged(sources.values(), until=None)

    def rounds(self, split: Split = "train") -> Iterator[Round]:
        """The rounds with the text that is stored. Each rollout has an id, also where it was stored without one."""
        return map(with_ids, map(self.with_text, self.read(streams.ROUNDS[split])))

    def with_text(self, round_: Round) -> Round:
        """A round of the JSON Lines with the text that `rollouts/` holds of it. In format 1 it has its own."""
        return self.with_some_text(round_, lambda index, position, weight: True)[0]

    def with_some_text(self, round_: Round, wants: Callable[[int, int, float], bool]) -> tuple[Round, dict[int, float]]:
        """The same for some groups, and by position the weight of each of them.

        `wants` is given the round's index, and the position and the weight of each group that may have its text.
        """

        def read(files: list[RolloutFile]) -> tuple[Round, dict[int, float]]:
            for file in files:
                if file.split == round_.split and file.first <= round_.index <= file.last:
                    from grpo_guard.store import rollout_table  # only now, as it loads Arrow

                    rows = rollout_table.rows_of_round(
                        file, round_.index, self._row_group, partial(wants, round_.index)
                    )
                    weights = {row["group_position"]: row["weight"] for row in rows}
                    return rollout_table.with_stored_text(round_, rows), weights
            return round_, {place: 1.0 for place in range(len(round_.groups)) if wants(round_.index, place, 1.0)}

        return with_steady_files(self.folder, read)

    def prompts(self, ids: Collection[str]) -> dict[str, object]:
        """The training prompts with these ids, as far as `rollouts/` holds their text."""

        def read(files: list[RolloutFile]) -> dict[str, object]:
            prompts: dict[str, object] = {}
            for file in files:
                if file.split == "train" and len(prompts) < len(ids):
                    from grpo_guard.store.rollout_table import prompts_by_id

                    prompts |= prompts_by_id(file, set(ids).difference(prompts))
            return prompts

        return with_steady_files(self.folder, read)

    def has_text(self) -> bool:
        """Whether the training rounds can be read, and hold their completions. It goes by the first."""
        try:
            first = next(self.rounds(), None)
        except InputError:
            return False
        return first is not None and any(map(has_text, first.groups))

    def some_rounds(self, wanted: Callable[[int, int, int], bool]) -> Iterator[Round]:
        """The training rounds for which `wanted(line from 0, step, bytes)` holds. The others are never parsed."""
        path = self.path(streams.TRAIN_ROUNDS)
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(whole_lines(file)):
                step = _ROUND_STEP.search(line, 0, 100)
                if step is not None and wanted(number, int(step[1]), len(line)):
                    yield parse_line(Round, line, path, number + 1)

    def last_round_step(self) -> int:
        """The step of the newest training round, or 0. A later call reads only what is new."""
        position = self._positions["last round"]
        for round_ in read_lines(self.path(streams.TRAIN_ROUNDS), _AtStep, position):
            self._last_round_step = round_.step
        return self._last_round_step

    def audit_indices(self) -> list[int]:
        """The batch indices that have an audit, oldest first."""
        return list(audit_paths(self.folder / streams.AUDIT_FOLDER))

    def audit_files(self) -> list[Path]:
        """Where those audits lie."""
        return list(audit_paths(self.folder / streams.AUDIT_FOLDER).values())

    def audits(self, indices: Collection[int] | None = None) -> Iterator[AuditPack]:
        """The audits as they are stored, oldest first: all, or those of the given batch indices."""
        for index, path in audit_paths(self.folder / streams.AUDIT_FOLDER).items():
            if indices is None or index in indices:
                yield read_record(path, AuditPack)

    def samples(self, indices: Collection[int] | None = None) -> Iterator[Sample]:
        """The samples of those audits, each with its id."""
        for pack in self.audits(indices):
            for sample in pack.samples:
                yield _identified(sample, pack.batch_index)

    def labels(self) -> dict[str, Label]:
        """The label that holds for each sample, by its id."""
        return {label.sample_id: label for label in self.read(streams.LABELS)}

    def behavior_marks(self, groups: Container[tuple[int, int]] | None = None) -> dict[str, dict[Place, bool]]:
        """By name, whether each rollout that the live run looked at has one of the user's behaviors.

        Where a resume gave a name to another pattern or question, only the marks of the later one are given.

        Args:
            groups: The round's index and the position of each group that is wanted. By default all are.
        """
        marks: dict[str, dict[Place, bool]] = {}
        descriptions: dict[str, str] = {}
        for line in self.read(streams.BEHAVIOR_MARKS):
            if descriptions.get(line.name) != line.description:
                descriptions[line.name] = line.description
                marks[line.name] = {}
            for place, has_it in line.marks():
                if groups is None or place[:2] in groups:
                    marks[line.name][place] = has_it
        return marks

    def attempts(self) -> list["RunReader"]:
        """A reader for what each resume has set aside."""
        return [RunReader(folder) for folder in sorted(self.folder.glob(f"{streams.SET_ASIDE_FOLDER}/*"))]

    def fingerprint(self) -> object:
        """A value that changes whenever a record is written."""
        stats = {path.name: path.stat() for path in self.folder.glob("*.json*")}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class _Unread:
    """A stream's records from a position on. The position moves past a record only once it has been taken."""

    def __init__(self, path: Path, kind: type[Timed], position: Position, end: int | None = None) -> None:
        self._position = position
        self._ahead = replace(position)
        self._records = read_lines(path, kind, self._ahead, end)
        self.upcoming = next(self._records, None)

    def take_one(self) -> Timed:
        record = self.upcoming
        assert record is not None
        self._position.offset, self._position.lines = self._ahead.offset, self._ahead.lines
        self.upcoming = next(self._records, None)
        return record

    def take(self, until: tuple[int, int] | None) -> Iterator[Timed]:
        while self.upcoming is not None and (until is None or _moment(self.upcoming) < until):
            yield self.take_one()


def _merged(sources: Collection[_Unread], until: tuple[int, int] | None) -> Iterator[Timed]:
    return heapq.merge(*(source.take(until) for source in sources), key=_moment)


def _moment(record: Timed) -> tuple[int, int]:
    """A record's step, and its turn within that step."""
    match record:
        case Round(split="train"):
            return record.step, 0
        case Action(kind="veto"):
            return record.step, 1
        case Evaluation():
            return record.step, 2
        case StepMetrics():
            return record.step, 3
        case Action():
            return record.step, 4
    return record.step, 5


def _identified(sample: Sample, batch_index: int) -> Sample:
    round_index = sample.round_index or batch_index
    if sample.id is not None:
        return replace(sample, round_index=round_index)
    rollout = Rollout(sample.reward, completion=sample.completion, history=sample.history)
    place = (round_index, sample.group_position, sample.position)
    return replace(sample, round_index=round_index, id=rollout_id(place, sample.prompt, rollout))
