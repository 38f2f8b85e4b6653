"""Reads the files of a dump into the spool, and knows which rollouts each step has.

A rollout's step is a column such as `step`, `iteration` or `checkpoint`, or else the number in its path, as in
`12.jsonl` or `global_step12/`. Rows may come in any order. A dump with no step is cut, in its order and between
groups, into steps of about ROLLOUTS_A_STEP rollouts. Steps that go back are a resume or a new run (`attempts.py`). A
rollout is an evaluation's if its path, or a column such as `split`, says `eval`, `val` or `test`.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import count_of
from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.attempts import StepStream
from grpo_guard.ingest.dumps.entries import Entry, EntryMaker
from grpo_guard.ingest.dumps.files import DumpFile
from grpo_guard.ingest.dumps.flatten import Flattener, Leaf, name_in_file
from grpo_guard.ingest.dumps.layout import Layout
from grpo_guard.ingest.dumps.records import form_of
from grpo_guard.ingest.dumps.spellings import Record
from grpo_guard.ingest.dumps.spool import Place, Spool
from grpo_guard.ingest.dumps.values import whole_number
from grpo_guard.ingest.following import FollowedFile, Rewritten
from grpo_guard.ingest.formats import opened
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.records import Split

# Each file and record also has a log's limits, which are in ingest/metadata.py.
MAX_ROLLOUTS = 50_000_000
MAX_STEP_CHARACTERS = 2**31  # a step's rollouts are in memory together
MAX_COLUMNS = 1000
# Where a dump has no steps, one is made of the whole groups that reach this many rollouts.
ROLLOUTS_A_STEP = 64
_LARGEST_GROUP = 1024

StepKey = tuple[Split, int]


@dataclass(slots=True)
class _Tally:
    """What one place holds."""

    rollouts: int = 0
    characters: int = 0
    checksum: int = 0  # of its texts, where a trainer may write them twice


@dataclass
class _Progress:
    """How far one file has been read."""

    file: FollowedFile
    source: int
    named_step: int | None  # what its path was taken to say
    records: int = 0
    step: int | None = None  # of its last rollout
    has_one_step: bool = True


class _StepCounter:
    """Numbers the rollouts of a dump that has no steps. It cuts through no group, if it can tell where one ends."""

    def __init__(self) -> None:
        self._step = 1
        self._size = 0
        self._task: object = None
        self._first_function: str | None = None
        self._function: str | None = None

    def step_of(self, entry: Entry) -> int:
        answers = [value for name, value in entry.others.items() if vocabulary.is_right_answer(name)]
        has_task = entry.prompt is not None or answers
        task = (entry.prompt, answers) if has_task else (entry.group, entry.siblings)
        may_cut = task != self._task or task == (None, None) or self._size >= _LARGEST_GROUP
        if entry.function is not None:  # each function goes through the whole batch in its turn
            self._first_function = self._first_function or entry.function
            may_cut = entry.function == self._first_function != self._function
        if may_cut and self._size >= ROLLOUTS_A_STEP:
            self._step += 1
            self._size = 0
        self._size += 1
        self._task, self._function = task, entry.function
        return self._step


class DumpReader:
    """Takes the files of one dump, also again and again while they grow.

    Args:
        names: The user's.
        wanted: The number of one of several runs that follow each other in a file.

    Attributes:
        kinds: The type of each column that the layout has no part for.
        numbered: False where the rollouts carry no steps, and were counted.
        form: The name of the form that the files have.
        rollouts: How many it has read.
    """

    def __init__(self, names: NameMap, wanted: str | None) -> None:
        self.kinds: dict[str, type] = {}
        self.numbered = True
        self.form = ""
        self.rollouts = 0
        self._names = names
        self._wanted = wanted
        self._flattener = Flattener(names)
        self._metadata = LogMetadata()
        self._spool = Spool()
        self._progress: dict[Path, _Progress] = {}
        self._damaged: dict[Path, str] = {}
        self._sources = count()
        self._streams: dict[tuple[object, ...], tuple[int, StepStream]] = {}
        self._tallies: dict[Place, _Tally] = {}  # of the rollouts that have not been forgotten
        self._newest_step = 0
        self._counter = _StepCounter()
        self._last_table: int | None = None  # the checksum of the last that was forgotten
        self._has_forgotten = False
        self._notes: dict[str, None] = {}

    def read(self, files: Iterable[tuple[DumpFile, Layout]], *, follows: bool, to_the_end: bool) -> bool:
        """Take what is new, and return whether there was any. Raises Rewritten if what was read no longer holds."""
        went_back = self._times_gone_back()
        has_news = False
        for file, layout in files:
            if file.path not in self._progress:
                self._progress[file.path] = _Progress(FollowedFile(file.path), next(self._sources), file.step)
            progress = self._progress[file.path]
            if layout.step is None and progress.named_step != file.step:
                raise Rewritten
            if not (progress.file.has_more() if to_the_end else progress.file.has_changed()):
                continue
            if progress.file.was_rewritten():
                # TRL writes a step's file again after an evaluation, and at the end. The first is the one to keep.
                if layout.is_table_of_functions and progress.has_one_step and progress.step == self._newest_step:
                    progress.file.skip()
                    continue
                raise Rewritten
            has_news |= self._read_file(file, layout, progress, follows=follows, to_the_end=to_the_end)
        if self._has_forgotten and self._times_gone_back() != went_back:
            raise Rewritten
        if self._damaged and not self.rollouts:
            raise LogError(next(iter(self._damaged.values())))
        return has_news

    def steps(self) -> dict[StepKey, list[Place]]:
        """Where the rollouts of each step lie, in the order of the steps. Repeats are left out."""
        choices = {number: stream.choose(self._wanted) for number, stream in self._streams.values()}
        steps: defaultdict[StepKey, list[Place]] = defaultdict(list)
        last_table = self._last_table
        for place in sorted(self._tallies, key=lambda place: (place.step, place.split != "train", place.source)):
            stream, attempt = place.attempt
            choice = choices[stream]
            self._notes[choice.note] = None
            if choice.last_steps is not None and place.step > choice.last_steps.get(attempt, -1):
                continue
            checksum = self._tallies[place].checksum
            split = place.split
            if checksum and checksum == last_table:
                self._notes["A table of rollouts that only repeats the one before it was read once."] = None
                continue
            if checksum and (split, place.step) in steps:  # the trainer's second table for a step is an evaluation's
                split = "eval"
            last_table = checksum
            steps[split, place.step].append(place)
        return dict(steps)

    def entries(self, places: Iterable[Place]) -> list[Entry]:
        return [entry for place in places for entry in self._spool.entries(place)]

    def size(self, places: Iterable[Place]) -> int:
        """How many rollouts these places hold."""
        return sum(self._tallies[place].rollouts for place in places)

    def characters(self, places: Iterable[Place]) -> int:
        """How long their completions are together."""
        return sum(self._tallies[place].characters for place in places)

    def forget(self, last_step: float) -> None:
        """Drop the rollouts up to this step, which have been used."""
        for place in sorted(self._tallies, key=lambda place: (place.step, place.source)):
            if place.step <= last_step:
                self._last_table = self._tallies.pop(place).checksum
                self._has_forgotten = True
        self._spool.keep_only(self._tallies.keys())

    def notes(self) -> Iterator[str]:
        yield from filter(None, self._notes)
        if not self.numbered:
            yield f"The dump has no steps, so a step here is the next {ROLLOUTS_A_STEP} rollouts or so, in its order."
        if self._metadata.unreadable:
            yield f"Left out of the dump: {count_of(self._metadata.unreadable, 'torn or damaged record')}."
        if self._damaged:
            path, problem = next(iter(self._damaged.items()))
            yield f"Left out of the dump: {count_of(len(self._damaged), 'file')}, such as {path.name}: {problem}"

    def _times_gone_back(self) -> int:
        return sum(stream.attempts - 1 for _, stream in self._streams.values())

    def _read_file(
        self, file: DumpFile, layout: Layout, progress: _Progress, *, follows: bool, to_the_end: bool
    ) -> bool:
        """A file that gives nothing is only noted, as the newest of a run may be half written."""
        rollouts_before = self.rollouts
        self._damaged.pop(file.path, None)
        try:
            with opened(file.path) as log:
                form = form_of(log, self._names.all_names())
                is_blank = form is None and not log.text_head.strip()
            if form is None:
                raise LogError("it is empty." if is_blank else "it is in no form that a dump has.")
            self.form = self.form or form.name
            with progress.file.unread(form.grows if follows else "", form.heading_lines, to_the_end=to_the_end) as log:
                self._add_records(form.read(log, self._metadata), file, layout, progress)
        except _BadRow as error:
            raise LogError(f"{file.path.name}, record {progress.records:,}, {error}") from None
        except LogError as error:
            if self.rollouts > rollouts_before:
                raise LogError(f"{file.path.name}: {error}") from None
            self._damaged[file.path] = str(error)
        return self.rollouts > rollouts_before

    def _add_records(self, records: Iterable[Record], file: DumpFile, layout: Layout, progress: _Progress) -> None:
        maker = EntryMaker(layout)
        may_repeat = layout.is_table_of_functions or file.family.endswith(".table.json")
        for record in records:
            progress.records += 1
            source = progress.source
            if may_repeat and type(record.get("completion")) is list and type(record.get("step")) is list:
                source = next(self._sources)  # ms-swift appends a whole table as one line
            for leaf in self._flattener.leaves(record):
                if not maker.is_rollout(leaf):
                    continue
                try:
                    entry = maker.entry(leaf)
                    self._add(self._place(leaf, entry, file, layout, progress, source), entry, may_repeat=may_repeat)
                except LogError as error:
                    raise _BadRow(error) from None

    def _place(
        self, leaf: Leaf, entry: Entry, file: DumpFile, layout: Layout, progress: _Progress, source: int
    ) -> Place:
        get: Any = leaf.get
        step = self._step_of(get(layout.step), entry, file, layout, progress)
        progress.has_one_step &= progress.step in (None, step)
        progress.step = step
        label = get(layout.split)
        is_evaluation = label is True or (type(label) is str and vocabulary.names_an_evaluation(label))
        split: Split = "eval" if is_evaluation else file.split
        key = (file.path, split, whole_number(get(layout.rank)))
        if key not in self._streams:
            self._streams[key] = (len(self._streams), StepStream())
        number, stream = self._streams[key]
        step, attempt = stream.place(step, whole_number(get(layout.epoch)), entry.prompt)
        return Place(split, step, source, (number, attempt))

    def _step_of(self, written: object, entry: Entry, file: DumpFile, layout: Layout, progress: _Progress) -> int:
        if written is not None and written != "":
            step = whole_number(written)
            if step is None:
                name = name_in_file(layout.step or "")
                raise LogError(f"{name}: {str(written)[:40]!r} is no step, which is a whole number, 0 or more.")
            return step
        if layout.step is not None and progress.step is not None:
            return progress.step
        if file.step is not None or layout.step is not None:
            return file.step or 0
        self.numbered = False
        return self._counter.step_of(entry)

    def _add(self, place: Place, entry: Entry, *, may_repeat: bool) -> None:
        texts = as_text(entry.prompt), as_text(entry.completion)
        size = len(texts[0]) + len(texts[1])
        tally = self._tallies.get(place) or self._tallies.setdefault(place, _Tally())
        tally.rollouts += 1
        tally.characters += len(texts[1])
        if may_repeat:
            tally.checksum = zlib.crc32("".join(texts).encode(errors="replace"), tally.checksum) or 1
        self.rollouts += 1
        self._newest_step = max(self._newest_step, place.step)
        if not entry.others.keys() <= self.kinds.keys():
            self._note_kinds(entry.others)
        if self.rollouts > MAX_ROLLOUTS:
            raise LogError(f"the dump has more than the limit of {MAX_ROLLOUTS:,} rollouts.")
        if tally.characters > MAX_STEP_CHARACTERS:
            raise LogError(f"step {place.step:,} has more than the limit of {MAX_STEP_CHARACTERS:,} characters.")
        self._spool.add(place, entry, size)

    def _note_kinds(self, others: Mapping[str, object]) -> None:
        for name, value in others.items():
            self.kinds.setdefault(name, float if value is None else type(value))
        if len(self.kinds) > MAX_COLUMNS:
            raise LogError(f"the dump has more than the limit of {MAX_COLUMNS:,} columns.")


class _BadRow(Exception):
    """A row that is whole, and cannot be read. Unlike a file that is half written, it is never passed over."""
