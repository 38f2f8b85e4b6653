"""The lines of names and numbers that a training loop of one's own prints, such as `step 3 | avg reward: 0.5`."""

import re
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from grpo_guard.ingest.aliases import meaning
from grpo_guard.ingest.frameworks import INNER_BAR
from grpo_guard.ingest.meanings import LAST_RESORT, is_evaluation, names_a_reward, names_a_statistic
from grpo_guard.ingest.metadata import LINE_KEY, Line, LogMetadata, Row

# A line may be very long, so no pattern here repeats two things without a bound.
_LONGEST_LINE = 20_000
_HAS_A_NUMBER = re.compile(r"\d|\bnan\b|\binf\b", re.IGNORECASE)
# What loggers put before a message: the date, the time, the level and the source.
_MARGIN = re.compile(
    r"(?<![\w.])(?:\d{4}[-/]\d\d[-/]\d\dT?|\d\d/\d\d/\d{4}|\d{1,2}:\d\d:\d\d(?:[.,]\d{1,9})?|(?:INFO|DEBUG|WARNING|SUCCESS)\b"
    r"|[\w.]{1,80}\.py:\d+|[\w.]{1,80}:[\w<>]{1,80}:\d+(?= - ))"
)
_BAR = re.compile(r"\d{1,3}%\|[^|]{0,500}\| *(\d{1,12})/(\d{1,12}) \[([^\]]{0,2000})\]")
# Of a table that has each name beside its number.
_TWO_CELLS = re.compile(r"[│|]([^│|]{1,200})[│|]([^│|]{1,100})(?=[│|])")
_CELLS = re.compile(rf"\s{{0,20}}(?:{_TWO_CELLS.pattern}){{1,8}}[│|]\s*")
_NUMBER = r"[-+\u2212]?(?:(?:\d{1,30}(?:,\d{1,30}){0,4}(?:\.\d{0,30})?|\.\d{1,30})(?:e[-+]?\d{1,3})?|nan\b|inf\b)"
_WORD = r"[^\W\d][\w/@.\u0304-]{0,200}(?![\w/@.\u0304-])"  # the accent is the bar over a mean
_PAIR = re.compile(
    rf"(?<![\w/@.-])(?P<name>{_WORD}(?: (?!nan\b|inf\b){_WORD}){{0,4}}?(?:(?<=[lp]ast) \d{{1,6}})?"
    rf"(?: ?\((?:(?!\d{{1,12}}/\d)[^():=]){{1,30}}\))?)"
    rf"(?:\*{{0,2}}\s{{0,40}}(?P<sign>[:=\uff1a→]|[-=]>)\*{{0,2}}\s{{0,40}}(?:\*\*|[`'\"])?|\s{{1,40}})"
    rf"[#\[(]?? {{0,12}}(?:np\.\w{{1,20}}\(|tensor\()?"
    rf"(?P<value>\[(?='?{_NUMBER})[-+\u2212\d.,' efina]{{1,10000}}\]"
    rf"|{_NUMBER}(?: ?%| ?(?:/|of) {{0,9}}\d{{1,12}}\b)?)"
    rf"(?P<seconds> ?(?:s|ms|secs?|seconds)\b(?!\s*[:=]))?(?:\s?(?:±|\+/?-)\s?(?P<spread>{_NUMBER}))?",
    re.IGNORECASE,
)
# What changes between the lines of one print statement. The 1 of `pass@1` does not.
_FILLED_IN = re.compile(r"([-\d](?<![\w@.].)(?:(?<=\d)|\d)\d{0,29}(?:\.\d{1,30})?(?:e[-+]?\d{1,3})?%?)")
_KEY = re.compile(r"\s{0,40}([a-z][\w@/.-]{0,80}):")  # of YAML, with more keys under it
_ROUND = re.compile(r"\brollout (\d{1,12}): ?$")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_OUT_OF = re.compile(r"([\d.]+) ?(?:/|of) *(\d+)")
_BARE_COUNTER = re.compile(r"(?:^|[\[(|]|\bstep)\s{0,9}(\d{1,12}) {0,9}/ {0,9}(\d{1,12})\b")
_TEXT = re.compile(r"[^\W\d]{2,}")
_WHOLE_WORD = re.compile(r"(?<![\w./])[^\W\d_]{2,}(?![\w/])")  # and no part of a logger's name or a path
_OF_A_STEP = re.compile(
    r" (?:of|at|for|in|after) ((?:step|iter(?:ation)?|update|batch|epoch|episode) \d{1,12})(?= ?[:=] ?[-\d])",
    re.IGNORECASE,
)
_STATISTIC = "(?:mean|avg|std|min|max|median)"
_SEVERAL_STATISTICS = re.compile(  # as in "reward (mean/std): 0.5/0.1"
    rf"(?<!\w)(\w{{1,80}}?)[ _]?\(?({_STATISTIC}(?:/{_STATISTIC}){{1,4}})\)? ?[:=]? ?"
    rf"({_NUMBER}(?: ?/ ?{_NUMBER}){{1,4}})",
    re.IGNORECASE,
)
_OF_A_SENTENCE = re.compile(r"\b(?:is|are|was|were|be|to|a|an|by|in|on|at|for|with|and|than|has|have|of)$")
_ONE_ROLLOUT = re.compile(r"(?:sample|completion|response|rollout|candidate|example|output)$", re.IGNORECASE)
_COUNTERS = ("step", "epoch")
# So many words beside the names and numbers make a line a sentence, such as one of a printed completion.
_WORDS_OF_A_SENTENCE = 4
_MAX_NAMES = 500
_MAX_TEMPLATES = 1000


class _Pair(NamedTuple):
    """A name and its number."""

    name: str
    value: str
    field: str  # that it may stand for, or "" for none
    is_stated: bool = True  # whether a colon or an equals sign joins them
    before: str = ""  # the text between it and the pair before
    start: int = 0  # of the name in its line
    span: tuple[int, int] = (0, 0)  # of the value


@dataclass(frozen=True)
class _Template:
    """Where the metrics are in the lines of one print statement. It spares reading the same words at every step."""

    slots: tuple[tuple[str, str, int, int], ...]  # a name, its field, and the range of the pieces that make its value

    @classmethod
    def of(cls, pairs: list[_Pair], pieces: list[str]) -> "_Template | None":
        """From one line, cut into texts and numbers. None if another such line may have other names or values."""
        offsets = list(accumulate(map(len, pieces), initial=0))
        slots = []
        for pair in pairs:
            start, end = pair.span
            if start not in offsets or end not in offsets or _FILLED_IN.search(pair.name):
                return None
            slots.append((pair.name, pair.field, offsets.index(start), offsets.index(end)))
        return cls(tuple(slots))

    def pairs_in(self, pieces: list[str]) -> list[_Pair]:
        pairs = []
        for name, field, first, end in self.slots:
            value = pieces[first] if end == first + 1 else _plain_value("".join(pieces[first:end]), field)
            pairs.append(_Pair(name, value, field))
        return pairs


class PrintedLines:
    """Makes a row of each line of metrics, and says of it whether it goes on with the step of the line before."""

    def __init__(self, metadata: LogMetadata) -> None:
        self._metadata = metadata
        self._heading = ""  # the last line without a number, such as "Evaluation:"
        self._heading_indent = 0
        self._keys: list[tuple[int, str]] = []  # those of YAML that the line stands under, each after its indent
        self._open: dict[str, _Pair] = {}  # what the lines of the current step have said, in their order
        self._open_is_whole = False
        self._was_interrupted = False  # by the lines of single rollouts, so that the step goes on in a new row
        self._order: dict[str, int] = {}  # where each name stood in the last step that had a reward
        self._drawn = ("", "")  # the progress bar's last count, and its text
        self._count_with_row = ""
        self._templates: dict[tuple[object, ...], _Template] = {}  # by a line's texts, and what it stands under

    def row_of(self, line: str) -> Row | None:
        """None for a line that holds no metrics."""
        if len(line) > _LONGEST_LINE or line.startswith("wandb:"):  # its closing summary repeats the last step
            return None
        line = line.rstrip()
        bar = _BAR.search(line) if "%|" in line else None
        if bar and bar.end() == len(line):
            return None if INNER_BAR in line else self._bar_row(line[: bar.start()], bar)
        if bar:
            line = line[bar.end() :]
        cells = _TWO_CELLS.findall(line) if _CELLS.fullmatch(line) else []
        is_cell = bool(cells) and not any(_PAIR.search(name) for name, _ in cells)
        if is_cell:
            line = " | ".join(f"{name.strip()}: {value}" for name, value in cells)
        indent = len(line) - len(line.lstrip())
        if line and indent <= self._heading_indent:
            self._heading = ""
        while line and self._keys and indent <= self._keys[-1][0]:
            self._keys.pop()
        key = _KEY.fullmatch(line)
        if key:
            self._keys.append((indent, key[1]))
            return None
        if not _HAS_A_NUMBER.search(line):
            if not self._heading and 0 < len(_TEXT.findall(line)) < _WORDS_OF_A_SENTENCE:
                self._heading, self._heading_indent = " ".join(_TEXT.findall(line)), indent
            return None

        pairs = self._metrics_in(line)
        if not pairs:
            return None
        has_only_counters = all(pair.field in _COUNTERS for pair in pairs)
        if has_only_counters and not self._heading and _says_evaluation(_MARGIN.sub("|", line)):
            self._heading, self._heading_indent = "eval", indent
        row: Row = {pair.name: pair.value for pair in reversed(pairs)}
        if indent and self._is_of_one_rollout(pairs):
            self._was_interrupted = True
            del row[pairs[0].name]
            return self._open_counters() | row | {LINE_KEY: Line.SAMPLE}
        row[LINE_KEY] = self._kind_of(pairs, may_be_a_heading=not (is_cell or self._keys))
        if self._was_interrupted and row[LINE_KEY] is Line.CONTINUES:
            row = self._open_counters() | row | {LINE_KEY: Line.OPENS}
        self._was_interrupted = False
        return row

    def _is_of_one_rollout(self, pairs: list[_Pair]) -> bool:
        """Whether it is such a line as "Gen 2: reward=1.0", under the heading of a step."""
        if pairs[0].field != "step" or self._is_counter(pairs[0].name) or len(pairs) == 1:
            return False
        return any(pair.field == "step" and self._is_counter(name) for name, pair in self._open.items())

    def _open_counters(self) -> Row:
        return {name: pair.value for name, pair in self._open.items() if pair.field in _COUNTERS}

    def _metrics_in(self, line: str) -> list[_Pair]:
        """The names that may be metrics or counters, with their numbers. Empty if it is no line of metrics."""
        pieces = _FILLED_IN.split(line)
        statement = (self._heading, *self._keys, *pieces[::2])
        template = self._templates.get(statement)
        if template:
            return template.pairs_in(pieces)

        line = _MARGIN.sub(lambda margin: "|" * len(margin[0]), line)  # so that the values keep their places
        as_printed = line
        line = _SEVERAL_STATISTICS.sub(_one_by_one, line)
        of_a_step = _OF_A_STEP.search(line)
        if of_a_step:  # as in "Mean reward at step 3: 0.5"
            line = f"{of_a_step[1]} | {line[: of_a_step.start()]}{line[of_a_step.end() :]}"
        pairs, loose_words = self._pairs(line)
        is_of_metrics = _is_of_metrics(pairs, loose_words)
        if is_of_metrics or (pairs and pairs[0].field == "step"):  # so that a refusal can list them
            for pair in pairs:
                if pair.field or pair.is_stated:
                    self._metadata.note_name(pair.name)
        pairs = [pair for pair in pairs if pair.field and is_of_metrics]
        template = _Template.of(pairs, pieces) if line == as_printed else None
        if template:
            if len(self._templates) == _MAX_TEMPLATES:
                self._templates.clear()
            self._templates[statement] = template
        return pairs

    def label_of(self, text: str) -> tuple[Row, bool]:
        """Of the text before a printed dictionary: the step that it gives, and whether it names an evaluation."""
        text = _MARGIN.sub("|", text[-200:].rpartition("%|")[2])
        steps: Row = {pair.name: pair.value for pair in self._pairs(text)[0] if pair.field == "step"}
        numbered_round = _ROUND.search(text)
        if numbered_round:
            steps["rollout/step"] = numbered_round[1]
        return steps, _says_evaluation(text)

    def close(self) -> None:
        """No later line goes on with the current step."""
        is_as_before = list(self._open) == list(self._order)
        if not is_as_before and any(pair.field in ("reward", "rewards") for pair in self._open.values()):
            self._order = {name: position for position, name in enumerate(self._open)}
        self._open = {}

    def _bar_row(self, description: str, bar: re.Match[str]) -> Row | None:
        """tqdm draws the numbers of a step when they are set, and again when its count moves on."""
        count, total, postfix = bar[1], bar[2], bar[3].partition(", ")[2].partition(", ")[2]
        text = f"{description} | {postfix}"
        count_before, text_before = self._drawn
        self._drawn = (count, text)
        is_set_again = count == count_before and count not in (total, self._count_with_row)
        if text == text_before and not is_set_again:
            return None
        pairs = [pair for pair in self._pairs(text)[0] if pair.field]
        if all(pair.field in _COUNTERS for pair in pairs):
            return None
        self._count_with_row = count
        self.close()
        row: Row = {pair.name: pair.value for pair in pairs}
        if not any(pair.field == "step" and self._is_counter(pair.name) for pair in pairs):
            row["step"] = f"{count}/{total}"
        return row | {LINE_KEY: Line.BAR}

    def _pairs(self, line: str) -> tuple[list[_Pair], int]:
        """A line's names with their numbers, and how many other words it has."""
        pairs: list[_Pair] = []
        end = 0
        subject = self._heading
        is_evaluated = _says_evaluation(self._heading)
        fields: set[str] = set()
        for match in _PAIR.finditer(line):
            before, end = line[end : match.start()], match.end()
            name = match["name"]
            if not is_evaluated and fields <= {"", *_COUNTERS}:
                is_evaluated = _says_evaluation(before) or self._is_evaluations_label(name)
            if " " in name and "step" not in fields:
                name = self._without_verb(name)
            if self._keys:
                name = "/".join([*(key for _, key in self._keys), name])
            elif names_a_statistic(name):  # as in "reward: mean=0.5 std=0.1"
                subject = " ".join(_TEXT.findall(before)[-2:]) or subject
                name = f"{subject} {name}".strip()
            else:
                subject = " ".join(word for word in name.split() if not names_a_statistic(word))
                if names_a_reward(self._heading) and not self._field_of(name):
                    name = f"{self._heading}/{name}"
            pair = self._pair(name, match, "value", before, is_evaluated)
            if match["seconds"] and pair.field not in ("step_seconds", "unused", *_COUNTERS):
                pair = pair._replace(field="")
            pairs.append(pair)
            fields.add(pair.field)
            if match["spread"]:
                pairs.append(self._pair(f"{subject} std", match, "spread", "", is_evaluated))

        loose_words = len(_TEXT.findall(" ".join([*(pair.before for pair in pairs), line[end:]])))
        return _with_bare_counter(pairs), loose_words

    def _pair(self, name: str, match: re.Match[str], group: str, before: str, is_evaluated: bool) -> _Pair:
        is_stated = bool(match["sign"]) or group == "spread"
        field = self._field_of(name)
        if field not in _COUNTERS and is_evaluated and "train" not in name.lower() and not is_evaluation(name):
            if not self._metadata.names.field_of(name):
                name = f"eval/{name}"
            field = self._field_of(name)
        if field == "eval_mark" or (not is_stated and _OF_A_SENTENCE.search(name)):
            field = ""
        return _Pair(
            name, _plain_value(match[group], field), field, is_stated, before, match.start(), match.span(group)
        )

    def _without_verb(self, name: str) -> str:
        """The counter alone, of a name such as "Finished step"."""
        last_word = name.rpartition(" ")[2]
        is_counter = self._is_counter(last_word) and not last_word.endswith("s") and " per " not in name
        if is_counter and self._field_of(name) != "step_seconds" and not self._metadata.names.field_of(name):
            return last_word
        return name

    def _is_evaluations_label(self, name: str) -> bool:
        """Whether a name such as "Eval step" or "Test accuracy" begins an evaluation's line."""
        first_words, _, last_word = name.rpartition(" ")
        return _says_evaluation(first_words) and bool(self._field_of(last_word))

    def _field_of(self, name: str) -> str:
        sense = meaning(name, self._metadata.names)
        return sense.field if sense else ""

    def _is_counter(self, name: str) -> bool:
        sense = meaning(name, self._metadata.names)
        return sense is not None and sense.field in _COUNTERS and sense.rank < LAST_RESORT

    def _kind_of(self, pairs: list[_Pair], may_be_a_heading: bool) -> Line:
        fields = {pair.field for pair in pairs}
        is_whole = "step" in fields and not fields.isdisjoint(("reward", "rewards"))
        is_heading = may_be_a_heading and fields.issubset(_COUNTERS)
        continues = not is_whole and self._continues(pairs, is_heading)
        if not continues:
            self.close()
            self._open_is_whole = is_whole
        for pair in pairs:
            self._open.setdefault(pair.name, pair)
        if continues:
            return Line.CONTINUES
        return Line.WHOLE if is_whole else Line.OPENS

    def _continues(self, pairs: list[_Pair], is_heading: bool) -> bool:
        """A step's lines end where a name comes again, or one that stood earlier in the step before."""
        open_fields = {pair.field for pair in self._open.values()}
        if not self._open or len(self._open) > _MAX_NAMES or (is_heading and not open_fields.issubset(_COUNTERS)):
            return False
        reached = max(self._order.get(name, -1) for name, pair in self._open.items())
        for pair in pairs:
            known = self._open.get(pair.name)
            if known and (pair.field not in _COUNTERS or known.value != pair.value):
                return False
            if self._open_is_whole and pair.field == "reward" and "reward" in open_fields:
                return False
        first = pairs[0]
        return first.field in _COUNTERS or self._order.get(first.name, reached) >= reached


def _plain_value(value: str, field: str) -> str:
    """Without thousands separators, and with "3 of 400" as "3/400"."""
    if _THOUSANDS.fullmatch(value):
        return value.replace(",", "")
    out_of = _OUT_OF.fullmatch(value)
    if out_of and field in _COUNTERS:
        return f"{out_of[1]}/{out_of[2]}"
    if out_of and field in ("reward", "rewards", "length"):  # the second number is the most that it can be
        return out_of[1]
    return value


def _one_by_one(several: re.Match[str]) -> str:
    statistics = zip(several[2].split("/"), several[3].split("/"), strict=False)
    return " ".join(f"{several[1]}_{statistic}={value}" for statistic, value in statistics)


def _says_evaluation(text: str) -> bool:
    return any(map(is_evaluation, _WHOLE_WORD.findall(text)))


def _with_bare_counter(pairs: list[_Pair]) -> list[_Pair]:
    """A count without a name, such as "(3/400)", is the step if it stands before the metrics."""
    for pair in pairs:
        counter = _BARE_COUNTER.search(pair.before)
        if counter:
            name = "batch" if any(other.field == "step" for other in pairs) else "step"
            offset = pair.start - len(pair.before)
            span = (offset + counter.start(1), offset + counter.end(2))
            return [_Pair(name, f"{counter[1]}/{counter[2]}", "step", span=span), *pairs]
        if pair.field not in _COUNTERS:
            break
    return pairs


def _is_of_metrics(pairs: list[_Pair], loose_words: int) -> bool:
    """A console also holds settings, debug prints and completions, and any of them may have a name and a number."""
    metrics = [pair for pair in pairs if pair.field not in ("", "plan", *_COUNTERS)]
    has_step = any(pair.field == "step" for pair in pairs)
    for pair in pairs:
        if not pair.field and not pair.is_stated:
            loose_words += len(pair.name.split())
    if not metrics:
        return any(pair.field in _COUNTERS for pair in pairs) and loose_words < 2
    if not has_step and _ONE_ROLLOUT.search(pairs[0].name) and not pairs[0].field:
        return False
    if has_step and (len(metrics) > 1 or metrics[0].is_stated):
        return True
    return loose_words < _WORDS_OF_A_SENTENCE
