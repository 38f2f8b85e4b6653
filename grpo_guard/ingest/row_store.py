"""Holds a log's rows as bare numbers, so that a million of them fit in little memory."""

import math
import re
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from grpo_guard.ingest.aliases import fields_of, has_reward, meaning
from grpo_guard.ingest.meanings import LIKELY, MAPPED, Meaning, is_evaluation, names_a_completion
from grpo_guard.ingest.metadata import (
    ERROR_KEY,
    LINE_KEY,
    MAX_METRIC_NAMES,
    MAX_REWARD_FUNCTIONS,
    MAX_ROWS,
    NAME_KEYS,
    RUN_KEY,
    SPLIT_KEYS,
    Line,
    LogError,
    LogMetadata,
    Row,
)
from grpo_guard.ingest.numbers import parse_number
from grpo_guard.ingest.step_clock import StepClock, seconds_in
from grpo_guard.ingest.table import Table
from grpo_guard.stats.arrays import Flags, Floats

# A rollout has none of these, and a trainer's row has several.
TRAINER_FIELDS = frozenset(("loss", "grad_norm", "learning_rate", "kl", "epoch"))

_SWIFTS_STEP = "global_step/max_steps"  # such as "7/2174"
_OF_PLAN = re.compile(r"""['"]? *(\d{1,12}) */ *(\d{1,12})['"]?""")
_MAX_SHAPES = 4096
_MAX_ERRORS = 10_000
_OWN_TO_A_RANK = ("step_seconds", "memory_gb", "host_memory_gb")
_NESTING = 5  # as in {"metrics": {"env": {"all": {"reward": {"total": 1}}}}}


@dataclass(eq=False)
class Layout:
    """What the stored numbers of a row mean."""

    names: tuple[str, ...]  # the file's own, in the order of the numbers
    line: Line | None  # the kind of printed line that the row began with
    fields: set[str]  # that the names may stand for
    # Once the names have been chosen: by field or hint, and by "<field>/<part>", such as "rewards/format".
    positions: dict[str, int] = field(default_factory=dict)
    is_scored: bool = False  # whether there is a reward, or in a log without a total a reward function's score


@dataclass(frozen=True)
class _Shape:
    """How to read the rows that have one set of names."""

    names: tuple[str, ...]  # those to read
    layout: int  # its number, for a row that is no printed line
    is_flat: bool  # whether their values can be taken as they are
    split_keys: tuple[str, ...]  # those whose text may say that the row is an evaluation's
    name_key: str  # whose text names the row's one metric, as in {"step": 1, "tag": "reward", "value": 0.5}


class Rows:
    """Some rows of a store under the file's own names, to choose among these. Do not keep it while the store grows.

    Attributes:
        counts: In how many of the rows each name is, in the order in which they first came.
        printed: The names that are in printed lines.
    """

    def __init__(self, layouts: Sequence[Layout], numbers: Floats, row_layouts: Floats, starts: Floats) -> None:
        self._layouts = layouts
        self._numbers = numbers
        self._row_layouts = row_layouts.astype(np.intp)
        self._starts = starts.astype(np.intp)
        self.counts: dict[str, int] = {}
        self.printed: set[str] = set()
        for layout, count in zip(layouts, np.bincount(self._row_layouts).tolist(), strict=False):
            for name in layout.names if count else ():
                self.counts[name] = self.counts.get(name, 0) + count
                if layout.line not in (None, Line.SAMPLE):
                    self.printed.add(name)

    def __len__(self) -> int:
        return len(self._starts)

    def has(self, *names: str) -> Flags:
        """The rows that have any of these."""
        wanted = set(names)
        return np.array([not wanted.isdisjoint(layout.names) for layout in self._layouts])[self._row_layouts]

    def values(self, name: str) -> Floats:
        """A column, with NaN in the rows that lack it."""
        by_layout = [layout.names.index(name) if name in layout.names else -1 for layout in self._layouts]
        positions = np.array(by_layout)[self._row_layouts]
        return np.where(positions >= 0, self._numbers[self._starts + positions], np.nan)


class RowStore:
    """The rows of a log, in the file's order. A row is known by its index.

    It keeps every number whose name may be a metric's. `use` then says which of them are read, and as what.

    Attributes:
        runs: The indices of the rows of each run that the file names.
        errors: What the console printed before a row, by the row's index.
    """

    def __init__(self, metadata: LogMetadata) -> None:
        self.runs: dict[str, array[int]] = {}
        self.errors: dict[int, str] = {}
        self._metadata = metadata
        self._clock = StepClock()
        self._values = array("d")  # those of all rows, end to end
        self._starts = array("q", [0])  # where each row's values begin
        self._row_layouts = array("q")  # the number of each row's layout
        self._layouts: list[Layout] = []
        self._layout_numbers: dict[tuple[tuple[str, ...], Line | None], int] = {}
        self._shapes: dict[tuple[str, ...], _Shape] = {}
        self._kept_names: set[str] = set()
        self._parts: set[str] = set()
        self._senses: dict[str, Meaning] = {}  # of the names in use, by their key
        self._steps: Floats | None = None  # of all rows, where they are not the logged ones

    def __len__(self) -> int:
        return len(self._row_layouts)

    @property
    def names(self) -> list[str]:
        """Those of the file's numbers, for an error message."""
        return list(self._metadata.number_names)

    @property
    def has_samples(self) -> bool:
        """Whether some rows may be those of single rollouts."""
        return any(layout.line is Line.SAMPLE for layout in self._layouts)

    def add(self, row: Row) -> None:
        """Keep the row's metrics, if it has any."""
        if ERROR_KEY in row and len(self.errors) < _MAX_ERRORS:
            self.errors[len(self)] = str(row.pop(ERROR_KEY))
        shape = self._shape(row)
        if shape.name_key:
            row = {str(row[shape.name_key]): row["value"]} | {k: v for k, v in row.items() if k not in NAME_KEYS}
            del row["value"]
            shape = self._shape(row)
        for key in shape.split_keys:
            if is_evaluation(key if row[key] is True else str(row[key])[:100]):
                row = as_evaluation(row, self._metadata)
                shape = self._shape(row)
                break
        is_sample = self._layouts[shape.layout].line is Line.SAMPLE
        values = self._flat_values(row, shape)
        if values is None:
            numbers: Row = dict(self._numbers(row))
            if _SWIFTS_STEP in row:
                self._add_step_seconds(numbers, row.get("elapsed_time"))
            shape = self._shape(numbers)
            values = [numbers[name] for name in shape.names]  # type: ignore[misc]
        if not values:
            return

        layout = self._layout_number(shape.names, Line.SAMPLE) if is_sample else shape.layout
        if LINE_KEY in row:
            if row[LINE_KEY] is Line.CONTINUES and len(self) and self.layout(-1).line:
                self._extend_last_row(dict(zip(shape.names, values, strict=True)))
                return
            layout = self._layout_number(shape.names, Line(row[LINE_KEY]))
        index = len(self._row_layouts)
        if index == MAX_ROWS:
            raise LogError(f"it has more than the limit of {MAX_ROWS:,} rows.")
        if RUN_KEY in row:
            self.runs.setdefault(str(row[RUN_KEY]), array("q")).append(index)
        self._values.fromlist(values)
        self._starts.append(len(self._values))
        self._row_layouts.append(layout)

    def rows(self, indices: Sequence[int]) -> Rows:
        """These rows, under the file's own names."""
        places = _places(indices)
        row_layouts = np.asarray(self._row_layouts)[places]
        return Rows(self._layouts, np.asarray(self._values), row_layouts, np.asarray(self._starts)[places])

    def use(self, sources: Mapping[str, Meaning], indices: Sequence[int], steps: Floats | None) -> None:
        """From now on, read these names and no others.

        Args:
            sources: The meaning of each name. Of two for one thing, a row's first holds.
            indices: The rows that they were chosen for.
            steps: The steps of these rows, where they are not the logged ones.
        """
        self._senses = {sense.key: sense for sense in reversed(list(sources.values()))}
        score = "reward" if "reward" in self._senses else "rewards"
        for layout in self._layouts:
            places = {name: position for position, name in enumerate(layout.names)}
            layout.positions = {}
            layout.is_scored = False
            for name, sense in sources.items():
                if name in places:
                    layout.positions.setdefault(sense.key, places[name])
                    layout.is_scored |= sense.field == score
        self._steps = None
        if steps is not None:
            self._steps = np.zeros(len(self))
            self._steps[_places(indices)] = steps

    def layout(self, index: int) -> Layout:
        return self._layouts[self._row_layouts[index]]

    def has(self, key: str) -> bool:
        """Whether a name is in use for this field or hint."""
        return key in self._senses

    def value(self, index: int, key: str) -> float | None:
        """One number of a row, as it was logged. None if the row lacks it."""
        position = self._layouts[self._row_layouts[index]].positions.get(key)
        if position is None:
            return None
        return self._values[self._starts[index] + position]

    def step(self, index: int) -> float | None:
        """The step of a row. None if the row lacks it."""
        if self._steps is not None:
            return float(self._steps[index])
        return self.value(index, "step")

    def same(self, first: int, second: int) -> bool:
        """Whether two rows hold the same numbers, but for those that each rank measures for itself."""
        if self.value(first, "grad_norm") != self.value(second, "grad_norm"):  # which is quick to see
            return False
        return self._shared_by_ranks(first) == self._shared_by_ranks(second)

    def table(self, indices: Sequence[int], keys: Collection[str] = ()) -> Table:
        """A copy of these rows, column by column, in the units of StepMetrics. With `keys`, of only those columns."""
        rows = _places(indices)
        values = np.asarray(self._values)
        starts = np.asarray(self._starts)[rows]
        layouts = np.asarray(self._row_layouts)[rows]
        table = Table(len(rows))
        for number in dict.fromkeys(layouts.tolist()):
            alike = layouts == number
            for key, position in self._layouts[number].positions.items():
                if keys and key not in keys:
                    continue
                column = values[starts[alike] + position]
                sense = self._senses[key]
                if sense.scale != 1:
                    column = sense.offset + sense.scale * column
                table.put(key, alike, column)
        if self._steps is not None:
            table.put("step", np.ones(len(rows), dtype=bool), self._steps[rows])
        return table

    def _shared_by_ranks(self, index: int) -> dict[str, str]:
        """A row's numbers as text, so that NaN equals NaN."""
        keys = [key for key in self.layout(index).positions if key not in _OWN_TO_A_RANK]
        return {key: repr(self.value(index, key)) for key in keys}

    def _extend_last_row(self, numbers: Mapping[str, float]) -> None:
        last = self.layout(-1)
        new = {name: number for name, number in numbers.items() if name not in last.names}
        self._values.extend(new.values())
        self._starts[-1] = len(self._values)
        self._row_layouts[-1] = self._layout_number((*last.names, *new), last.line)

    def _add_step_seconds(self, numbers: Row, elapsed: object) -> None:
        """From ms-swift's time since the start."""
        step = numbers.get(_SWIFTS_STEP)
        if isinstance(elapsed, str) and isinstance(step, float) and math.isfinite(step) and "loss" in numbers:
            seconds = self._clock.step_seconds(int(step), seconds_in(elapsed))
            if seconds is not None:
                numbers.setdefault("step_seconds", seconds)

    def _shape(self, row: Row) -> _Shape:
        names = tuple(row)
        shape = self._shapes.get(names)
        if shape is None:
            if len(self._shapes) == _MAX_SHAPES:
                self._shapes.clear()
            shape = self._shapes[names] = self._new_shape(row)
        return shape

    def _new_shape(self, row: Row) -> _Shape:
        for name, value in row.items():
            self._metadata.note_name(name, value)
        names = tuple(filter(self._keeps, row))
        is_nested = dict in map(type, row.values())
        is_flat = not is_nested and _SWIFTS_STEP not in row and "non_finite" not in row
        split_keys = tuple(name for name in row if name.lower() in SPLIT_KEYS)
        name_key = next((key for key in NAME_KEYS if key in row and "value" in row and not has_reward(row)), "")
        has_text = any(isinstance(value, str) and names_a_completion(name) for name, value in row.items())
        is_sample = has_text and TRAINER_FIELDS.isdisjoint(fields_of(names, self._metadata.names) - {"epoch"})
        layout = self._layout_number(names, Line.SAMPLE if is_sample else None)
        return _Shape(names, layout, is_flat, split_keys, name_key)

    def _keeps(self, name: str) -> bool:
        """Whether the numbers under this name may be needed."""
        if name in self._kept_names:
            return True
        sense = meaning(name, self._metadata.names)
        if sense is None or (sense.rank >= LIKELY and len(self._kept_names) >= MAX_METRIC_NAMES):
            return False
        self._kept_names.add(name)
        if sense.part and sense.rank < LIKELY:
            self._parts.add(sense.part)
        if len(self._parts) > MAX_REWARD_FUNCTIONS:
            raise LogError(f"it has more than the limit of {MAX_REWARD_FUNCTIONS} reward functions and decisions.")
        return True

    def _layout_number(self, names: tuple[str, ...], line: Line | None) -> int:
        number = self._layout_numbers.get((names, line))
        if number is None:
            number = self._layout_numbers[names, line] = len(self._layouts)
            self._layouts.append(Layout(names, line, fields_of(names, self._metadata.names)))
        return number

    def _flat_values(self, row: Row, shape: _Shape) -> list[float] | None:
        """None for a row that is nested, or has a value that is no number."""
        if not shape.is_flat:
            return None
        try:
            return list(map(float, map(row.__getitem__, shape.names)))  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            return self._values_one_by_one(row, shape)

    def _values_one_by_one(self, row: Row, shape: _Shape) -> list[float] | None:
        values = []
        for name in shape.names:
            try:
                values.append(float(row[name]))  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError):
                number = self._number(name, row[name])
                if number is None:
                    return None
                values.append(number)
        return values

    def _numbers(self, row: Row, prefix: str = "", depth: int = _NESTING) -> Iterator[tuple[str, float]]:
        """The numbers of a row that is nested, or has null or oddly written values."""
        for key, value in row.items():
            name = prefix + key
            if isinstance(value, dict):
                if depth:
                    yield from self._numbers(value, f"{name}/", depth - 1)
            elif type(value) is float or type(value) is bool:
                yield name, float(value)
            elif value is not None:
                number = self._number(name, value)
                if number is not None:
                    yield name, number
        non_finite = row.get("non_finite")  # in files of our own
        if not prefix and isinstance(non_finite, list):
            for path in non_finite:
                yield str(path).replace(".", "/", 1), math.nan

    def _number(self, name: str, value: object) -> float | None:
        sense = meaning(name, self._metadata.names)
        if sense is None:
            self._metadata.note_name(name, value)
            return None
        if isinstance(value, list) and set(map(type, value)) == {list}:  # one for each group
            value = [item for group in value for item in group]
        if isinstance(value, list) and value and set(map(type, value)) <= {float, int}:  # one for each rollout
            return float(sum(item / len(value) for item in value if not abs(item) >= 1e300))
        if not isinstance(value, (str, int, float)):
            return None
        of_plan = _OF_PLAN.fullmatch(str(value))
        if of_plan and sense.field in ("step", "epoch"):
            self._metadata.counts_up_to[name] = int(of_plan[2])
            return float(of_plan[1])
        if of_plan and int(of_plan[2]) and sense.field in ("accuracy", "held_out", "gold"):
            return int(of_plan[1]) / int(of_plan[2])
        try:
            return parse_number(str(value))
        except ValueError as error:
            if not self._metadata.among_other_output:
                self._metadata.note_bad_value(name, f"row {len(self) + 1}, {name}: {str(value)[:40]!r} {error}.")
            return None


def as_evaluation(row: Row, metadata: LogMetadata) -> Row:
    """A row that is labelled as an evaluation's, with that said in the name of each of its metrics."""
    renamed = {}
    for name, value in row.items():
        sense = meaning(name, metadata.names)
        is_metric = isinstance(value, dict) or (sense is not None and sense.field not in ("step", "epoch"))
        is_mapped_as_such = sense is not None and sense.rank == MAPPED and sense.field == "held_out"
        if is_metric and not is_evaluation(name) and not is_mapped_as_such:
            name = f"eval/{name}"
        renamed[name] = value
    return renamed


def _places(indices: Sequence[int]) -> NDArray[np.intp]:
    if isinstance(indices, range):  # which NumPy would go through one by one
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices, dtype=np.intp)
