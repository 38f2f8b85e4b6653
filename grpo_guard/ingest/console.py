"""What a run printed: the dictionaries of TRL, Unsloth and ms-swift, the lines of verl, or a loop's own lines."""

import json
import re
from collections.abc import Iterable, Iterator

from grpo_guard.ingest.aliases import fields_of, has_reward
from grpo_guard.ingest.ending import EndingWatch, without_colours
from grpo_guard.ingest.metadata import ERROR_KEY, LINE_KEY, Line, LogMetadata, Row
from grpo_guard.ingest.printed_lines import PrintedLines
from grpo_guard.ingest.row_store import as_evaluation
from grpo_guard.ingest.step_clock import StepClock, seconds_in

# A line may be very long, so no pattern here repeats two things without a bound.
_RAYS_PREFIX = re.compile(r"\(\w{1,80} pid=\d+[^)]{0,80}\) ?")
_OPENING = re.compile(r"""\{\s*(?:['"]|$)""")
# A row that was pasted without its first brace, or without both.
_WITHOUT_OPENING = re.compile(r"""[^{}]{0,200}?(['"][^'"]{1,200}['"]: [^{}]*\})\s*""")
_WITHOUT_BRACES = re.compile(r"""\s*(?:['"][^'"]{1,200}['"]: [^{},]{1,100}, ){3}[^{}]*""")
# The trainer's has no label, or ms-swift's.
_BAR = re.compile(r"\s*(?:Train:\s*)?\d{1,3}%\|[^|]{0,500}\| *(\d{1,12})/(\d{1,12}) \[([\d:]{0,12})")
_MAX_BARS = 1000
_MAX_KINDS_OF_LINE = 100
_FEWEST_NAMES_OF_A_TRAINER = 5
_DICTIONARY = re.compile(r"\{[^{}]*\}")
_ENTRY = re.compile(r"""['"]([^'"]{1,200})['"]\s{0,20}:\s{0,200}('[^']*'|"[^"]*"|[\w.]{1,20}\([^()]*\)|[^,}\s]+)""")
# As in "step 3 | kl=0.1 | rewards={'format': 0.5, 'total': 1.5}".
_PARTS_OF_A_REWARD = re.compile(
    r"(?<=[\s|,])(rewards?|(?:reward[_ ])?(?:components|breakdown|parts))\s?[:=]\s?\{('[^{}]{1,2000})\}", re.IGNORECASE
)
_VERLS_STEP = re.compile(r"\bstep:\d{1,12} - (?=[^\s:]{1,200}:\S)")
_STEP = re.compile(r"step[:=\s]{1,20}\d", re.IGNORECASE)
_PLAN = re.compile(
    r"Total (?:training |optimization )?steps ?[=:] ?([\d,]{1,15})|Training Progress:.{0,200}?\d/(\d{1,12}) \["
)
# As pip and a printed environment give it.
_VERSION = re.compile(
    r"(?<![\w/-])(trl|verl|openrlhf)(?:-|==|: | version:? )(\d{1,4}\.\d{1,4}\.\d{1,4})", re.IGNORECASE
)
# A terminal or pprint may have spread one dictionary over many lines.
_MAX_WRAPPED_LINES = 200


def rows_of(lines: Iterable[str], metadata: LogMetadata) -> Iterator[Row]:
    """The rows of metrics among all that a run printed."""
    metadata.among_other_output = True
    parser = parser_of(metadata)
    for line in lines:
        yield from parser.feed(line)
    parser.finish()


def parser_of(metadata: LogMetadata) -> "ConsoleParser":
    """The one parser of a log, which goes on where it was when the log has grown."""
    parser = metadata.places.get("console")
    if not isinstance(parser, ConsoleParser):
        parser = metadata.places["console"] = ConsoleParser(metadata)
    return parser


def json_object(text: str) -> Row | None:
    """The object that a text spells, NaN and Infinity included. None if it is anything else."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


class ConsoleParser:
    """Takes a console's lines one by one, and finds printed dictionaries and lines of `name: value` in them."""

    def __init__(self, metadata: LogMetadata) -> None:
        self._metadata = metadata
        self._unfinished: list[str] = []  # the lines of a dictionary that has not ended yet
        self._pairs_before = 0  # how many values the last line of pairs had
        self._pair_names: set[tuple[str, ...]] = set()  # those of each kind of such a line
        self._lines = PrintedLines(metadata)
        self._trainer_has_printed = False  # rows of its own, beside which a loop's lines are only prints
        self._metrics_by_names: dict[tuple[str, ...], bool] = {}
        self._ending = EndingWatch()
        self._clock = StepClock()
        # The progress bar that has run longest is the trainer's: its total, its step and its seconds.
        self._bar = (0, 0, 0)

    def feed(self, line: str) -> list[Row]:
        """The rows that end on this line."""
        if "\x1b" in line:
            line = without_colours(line)
        line = line.replace("\xa0", " ")  # as in a copy from a web page
        if "%|" in line:
            self._note_progress_bar(line)
        was_in_traceback = self._ending.in_traceback
        if was_in_traceback and self._ending.feed(line):
            return []  # an error's message may read like a row
        prefix = _RAYS_PREFIX.match(line)
        printed = line[prefix.end() :] if prefix else line
        if printed.find("{'") > 0 and not self._unfinished:
            printed = _PARTS_OF_A_REWARD.sub(_as_pairs, printed)
        rows = self._dictionary_rows(printed)
        if not rows and not self._unfinished:
            rows = self._pair_rows(printed)
        # What is printed after a crash may have a name and a number too.
        steps = [row for row in rows if self._is_of_a_step(row)]
        for row in steps:
            self.note_row(row)
        if not was_in_traceback and (not steps or "Traceback" in line):
            self._ending.feed(line)
        if not steps and ("rl" in line or "RL" in line):
            self._note_version(line)
        return rows

    def note_row(self, row: Row) -> None:
        """Add to a row what the lines before it have shown. It may be one that another reader found among them."""
        if LINE_KEY not in row:
            self._lines.close()
            if not self._trainer_has_printed and len(row) > _FEWEST_NAMES_OF_A_TRAINER:
                self._trainer_has_printed = {"reward", "loss"} <= fields_of(row, self._metadata.names)
        error = self._ending.training_went_on()
        if error is not None:
            row[ERROR_KEY] = error
        total, step, elapsed = self._bar
        if total and "loss" in row:
            seconds = self._clock.step_seconds(step, elapsed)
            if seconds is not None:
                row.setdefault("step_seconds", seconds)

    def finish(self) -> None:
        """Call after the last line."""
        self._metadata.error = self._ending.error
        self._metadata.was_signalled = self._ending.was_signalled

    def drop_unfinished(self) -> None:
        """Forget a dictionary that has begun, since something else has come in its place."""
        self._unfinished.clear()

    def _is_of_a_step(self, row: Row) -> bool:
        return row.get(LINE_KEY, Line.WHOLE) is Line.WHOLE or has_reward(row, self._metadata.names)

    def _note_version(self, line: str) -> None:
        for trainer, version in _VERSION.findall(line):
            self._metadata.versions[trainer.lower()] = version

    def _note_progress_bar(self, line: str) -> None:
        bars = self._metadata.bars
        bar = _BAR.match(line)
        if bar is None:
            return
        step, total, elapsed = int(bar[1]), int(bar[2]), seconds_in(bar[3])
        if len(bars) < _MAX_BARS:
            bars[total] = max(step, bars.get(total, 0))
        known_total, known_step, known_elapsed = self._bar
        if total == known_total and step > known_step:
            self._ending.step_was_taken()
        if total == known_total or elapsed >= known_elapsed:
            self._bar = (total, step, elapsed)

    def _dictionary_rows(self, line: str) -> list[Row]:
        if line.startswith("{") and self._unfinished:
            if "reward" in self._unfinished[0]:
                self._metadata.unreadable += 1
            self.drop_unfinished()
        if line.rstrip().endswith("{") and "}" not in line:
            self.drop_unfinished()
        if not self._unfinished and "{" not in line and ("': " in line or '": ' in line):
            line = _with_braces(line)
        if not self._unfinished and not _OPENING.search(line):
            return []
        self._unfinished.append(line.rstrip("\n"))
        if "}" not in line and len(self._unfinished) <= _MAX_WRAPPED_LINES:
            return []

        text = "".join(self._unfinished)
        self.drop_unfinished()
        # pprint starts the next dictionary of a list on the line that ends this one.
        if text.rfind("{") > text.rfind("}") > 0:
            self._unfinished.append(text[text.rfind("{") :])
        rows = []
        for row in self._dictionaries(text):
            row = self._with_label(row, text[: text.find("{")])
            if self._is_metrics(_names(row)):
                self._metadata.format = "console output"
                rows.append(row)
        return rows

    def _with_label(self, row: Row, label: str) -> Row:
        """A dictionary with what the text before it says, as in `Step 3: {...}` or `eval {...}`."""
        if not label.strip():
            return row
        steps, is_evaluation = self._lines.label_of(label)
        if is_evaluation:
            row = as_evaluation(row, self._metadata)
        return steps | row

    def _is_metrics(self, names: tuple[str, ...]) -> bool:
        """A console also holds settings, debug prints and completions, and any of them may mention a reward."""
        if names not in self._metrics_by_names:
            if len(self._metrics_by_names) == _MAX_KINDS_OF_LINE:
                self._metrics_by_names.clear()
            self._metrics_by_names[names] = _are_metrics(names, fields_of(names, self._metadata.names))
        return self._metrics_by_names[names]

    def _dictionaries(self, text: str) -> list[Row]:
        outermost = text[text.find("{") : text.rfind("}") + 1]
        whole = json_object(outermost.replace("'", '"'))
        if whole is not None:
            return [whole]
        rows: list[Row] = [dict(_ENTRY.findall(piece)) for piece in _DICTIONARY.findall(text)]
        if not rows and "reward" in text:
            self._metadata.unreadable += 1
        return rows

    def _pair_rows(self, line: str) -> list[Row]:
        row: Row | None = None
        verls = _VERLS_STEP.search(line) if "step:" in line else None
        if verls and "/" in line:
            row = _verl_pairs(line[verls.start() :])
            if not self._is_metrics(tuple(row)):
                return []
        elif not self._trainer_has_printed or _STEP.search(line):
            row = self._lines.row_of(line)
        if row is None:
            self._note_plan(line)
            return []
        if row.get(LINE_KEY) in (Line.CONTINUES, Line.SAMPLE):
            return [row]
        # A last line with no end was cut short, unless earlier lines had the same names.
        names = tuple(row)
        if not line.endswith("\n") and len(row) < self._pairs_before and names not in self._pair_names:
            self._metadata.unreadable += 1
            return []
        self._metadata.format = "console output"
        self._pairs_before = len(row)
        if len(self._pair_names) < _MAX_KINDS_OF_LINE:
            self._pair_names.add(names)
        return [row]

    def _note_plan(self, line: str) -> None:
        plan = _PLAN.search(line)
        if plan:
            digits = (plan[1] or plan[2]).replace(",", "")
            self._metadata.plan(int(digits or 0))


def _verl_pairs(line: str) -> Row:
    values = {}
    for pair in line.split(" - "):
        name, _, value = pair.rpartition(":")
        values[name] = value
    return {name: value.split(maxsplit=1)[0] for name, value in values.items() if value.strip()}


def _as_pairs(parts: re.Match[str]) -> str:
    return " | ".join(f"{parts[1]}/{name}={value}" for name, value in _ENTRY.findall(parts[2]))


def _names(row: Row) -> tuple[str, ...]:
    """Those of a row, and of the dictionaries in it."""
    names = list(row)
    for name, value in row.items():
        if isinstance(value, dict):
            names.extend(f"{name}/{inner}" for inner in _names(value))
    return tuple(names)


def _with_braces(line: str) -> str:
    """A fragment of a printed dictionary as a whole one. Any other line stays as it is."""
    fragment = _WITHOUT_OPENING.fullmatch(line)
    if fragment:
        return "{" + fragment[1]
    if _WITHOUT_BRACES.fullmatch(line):
        return "{" + line.strip().rstrip(",") + "}"
    return line


def _are_metrics(names: tuple[str, ...], fields: set[str]) -> bool:
    if fields and all("/" in name for name in names):  # as a logger files them
        return True
    if fields & {"end_mark", "eval_mark"} or {"step", "held_out"} <= fields:
        return True
    if fields & {"loss", "step", "grad_norm"} and fields & {"reward", "rewards", "accuracy", "kl", "grad_norm"}:
        return True
    return "reward" in fields and (len(fields) > 3 or bool(fields & {"kl", "entropy", "epoch"}))
