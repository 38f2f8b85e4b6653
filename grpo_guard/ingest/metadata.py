"""What a reader learns about a log beside its rows, and the limits that every reader keeps."""

import re
from dataclasses import dataclass, field
from enum import Enum

from grpo_guard._core.errors import InputError
from grpo_guard.ingest.mapping import NameMap

# A log or a dump's file that is over a limit is refused, with the limit's name. Python's parser of JSON adds one more:
# about 1,000 levels of nesting.
MAX_FILE_BYTES = 16 * 2**30  # also once it is unpacked
MAX_ROWS = 5_000_000
# Of one line, or of a JSON value that has to be read whole.
MAX_PIECE_CHARACTERS = 64 * 2**20
MAX_REWARD_FUNCTIONS = 200
# Past so many names that may be metrics, only those that leave no doubt are kept.
MAX_METRIC_NAMES = 1000

_NUMBER = re.compile(r"[-+]?\d[\d.eE+-]{0,30}")

Row = dict[str, object]  # as a reader gives it: under the file's own names, and with values as they were written
# A reader sets this key in a row that belongs to one of several named runs.
RUN_KEY = "run_name"
# And this one, to the text of an error, in the first row after it. That row may be of a new run.
ERROR_KEY = "error before this row"
# And this one, to a Line, in a row that is a printed line of names and numbers.
LINE_KEY = "kind of line"
# Under one of these stands the name of the metric, in a log with a row for each value.
NAME_KEYS = ("tag", "metric", "key", "name")
# Under these a row may say that it is an evaluation's, as in {"split": "val"} or {"eval": true}.
SPLIT_KEYS = frozenset(("split", "phase", "mode", "stage", "type", "kind", "event", "set", "tag", "eval", "is_eval"))


class Line(Enum):
    """What a printed line of names and numbers is to its step."""

    WHOLE = "whole"  # it has both the step and a reward
    OPENS = "opens"
    CONTINUES = "continues"  # its numbers belong to the row before
    BAR = "bar"  # a progress bar with numbers beside it
    SAMPLE = "sample"  # a row of any log that holds one rollout, with its text


class LogError(InputError):
    """A log cannot be read, or not without guessing."""


@dataclass
class LogMetadata:
    """What a log says beside its rows. A reader fills it in as it goes."""

    names: NameMap = field(default_factory=NameMap)  # the user's word on what they stand for
    format: str = ""  # its name, for a person
    run_name: str = ""  # that the file gives its run
    framework: str = ""  # the trainer, where more than the names of its metrics shows it
    number_names: dict[str, None] = field(default_factory=dict)  # the first of them, whether they are read or not
    bad_values: dict[str, str] = field(default_factory=dict)  # by name: where its first unreadable value is, and why
    counts_up_to: dict[str, int] = field(default_factory=dict)  # by the name of a counter that is written as "7/400"
    versions: dict[str, str] = field(default_factory=dict)  # that it states, by trainer
    planned_steps: int | None = None
    settings: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None  # that the file ends in
    was_signalled: bool = False  # whether it ends in a signal from outside
    unreadable: int = 0  # lines or records that were left out
    among_other_output: bool = False  # so a row may be a stray print, or part of a completion
    steps_are_updates: bool = True  # W&B's own counter counts calls
    bars: dict[int, int] = field(default_factory=dict)  # the furthest that a progress bar got, by its total
    heading_lines: int = 0  # of a table: how many lines there are up to its first row
    # How far a reader that follows a growing source has got, under a key of its own.
    places: dict[str, object] = field(default_factory=dict)
    runs: dict[str, "LogMetadata"] = field(default_factory=dict)  # the settings and plan of each run that it names

    def note_name(self, name: str, value: object = 0) -> None:
        """Keep the name of a number, so that a refusal can list it."""
        is_number = isinstance(value, int | float) or (isinstance(value, str) and _NUMBER.fullmatch(value))
        if is_number and len(self.number_names) < MAX_METRIC_NAMES:
            self.number_names[name] = None

    def note_bad_value(self, name: str, problem: str) -> None:
        """A value cannot be read. That refuses the log only if its name turns out to be needed."""
        if len(self.bad_values) < MAX_METRIC_NAMES:
            self.bad_values.setdefault(name, problem)

    def plan(self, steps: object) -> None:
        """Take this for the planned number of steps, if it can be one."""
        if isinstance(steps, int) and not isinstance(steps, bool) and 0 < steps < 10**12:
            self.planned_steps = steps
