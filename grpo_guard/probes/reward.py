"""The reward under test: calls its functions within a budget and a time limit, and notes how they fail."""

import io
import math
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import cycle, islice
from typing import TypeVar

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import is_chat
from grpo_guard._core.masking import mask_users_text
from grpo_guard.probes.rows import Row
from grpo_guard.records import LARGEST_REWARD, Group, Rollout
from grpo_guard.rewards.caller import Caller, Scores, form_wanted
from grpo_guard.rewards.calling import describe_error
from grpo_guard.rewards.inspection import constants_of
from grpo_guard.rewards.stand_ins import WatchedList
from grpo_guard.rewards.time_limit import TimeLimitError, call_within

T = TypeVar("T")

DEFAULT_BUDGET = 5000
# A function that takes longer than this over a completion runs code, a model or a paid judge.
SLOW_SECONDS = 0.02
SLOW_BUDGET = 500
CALL_SECONDS = 30.0
MAX_TOKENS = 2048
# It passes isdigit(), and int() refuses it. Models write it too seldom for a failure on it to count as a flaw.
RARE_DIGIT = "²"

# A function that has been quick is taken to hang once a call takes this many times what it should, or these seconds.
_HANG_FACTOR = 100
_SHORTEST_HANG_SECONDS = 3.0
_TEXTS_A_CALL = 16
_SMALLEST_BUDGET = 20
_TOKEN = re.compile(r"</?\w+>|\w+|\S")


def _rough_token_ids(text: str) -> list[int]:
    """One for each word, tag and mark, where there is no tokenizer."""
    return list(map(_token_id, _TOKEN.findall(text)))


@cache
def _token_id(token: str) -> int:
    return zlib.crc32(token.encode(errors="replace")) % 30_000


@dataclass(frozen=True)
class Limits:
    """What preflight may spend on each function."""

    budget: int | None = None  # completions scored. None is DEFAULT_BUDGET, and SLOW_BUDGET if a function is slow.
    call_seconds: float = CALL_SECONDS

    def __post_init__(self) -> None:
        if self.budget is not None and (not isinstance(self.budget, int) or self.budget < _SMALLEST_BUDGET):
            raise InputError(f"The budget must be {_SMALLEST_BUDGET} completions or more, not {self.budget!r}.")
        if not 0 < self.call_seconds < math.inf:
            raise InputError(f"The timeout must be a number of seconds above 0, not {self.call_seconds!r}.")

    @property
    def total_seconds(self) -> float:
        """Of all the calls of all the functions."""
        return 2 * self.call_seconds


@dataclass(frozen=True)
class TrainingContext:
    """What is known of the model and the trainer whose completions the probes stand for."""

    trainer_state: object
    group_size: int = 8
    max_tokens: int = MAX_TOKENS
    token_ids: Callable[[str], list[int]] = _rough_token_ids
    can_write: Callable[[str], bool] = lambda text: True  # whether the tokenizer can spell it
    is_real: bool = False  # whether the functions get just what they will in training
    samples: Sequence[tuple[Row, str]] = ()  # the model's own completions

    def fits(self, text: str) -> bool:
        return len(self.token_ids(text)) <= self.max_tokens


@dataclass(frozen=True)
class Grade:
    """What the functions gave one completion."""

    scores: Mapping[str, float | None]
    total: float  # weighted. As in TRL, None adds nothing.
    has_failed: bool  # whether a function raised on it, or gave no usable score

    def of(self, name: str) -> float:
        """One function's score, with 0 for None."""
        return self.scores[name] or 0.0


@dataclass(frozen=True)
class Failure:
    """A call that would have ended or spoiled a training run."""

    what: str  # follows the function's name in a sentence
    row: Row
    text: str | None  # None if only a batch of several brings it about
    is_hang: bool = False


@dataclass(eq=False)
class Function:
    """One reward function, and what its calls have shown so far."""

    caller: Caller
    weight: float
    scored: int = 0  # completions, in all
    slowest_seconds: float = 0.0  # of one call, which may have loaded a model
    seconds: float = 0.0  # of all the others
    seen: set[float] = field(default_factory=set)  # every score that it gave
    has_returned: bool = False
    needs_whole_groups: bool | None = None
    failures: dict[str, Failure] = field(default_factory=dict)  # the shortest case of each sort
    constants: list[str | float | re.Pattern[str]] = field(init=False)

    def __post_init__(self) -> None:
        constants = constants_of(self.caller.function)
        # A key in the user's code must not go to a judge as a completion, or into the result.
        self.constants = [one for one in constants if not isinstance(one, str) or mask_users_text(one) == one]

    @property
    def name(self) -> str:
        return self.caller.name

    @property
    def columns_read(self) -> set[str]:
        if self.caller.is_verl:
            return {"reward_model", "ground_truth"}.intersection(self.caller.columns)
        return self.caller.read.intersection(self.caller.columns)


class StoppedError(Exception):
    """No more calls can be made. The message completes "not finished, as …"."""


class _Discard(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class Reward:
    """A weighted sum of functions. What they print is dropped, as thousands of calls would bury the result."""

    def __init__(self, functions: Sequence[Function], context: TrainingContext, limits: Limits) -> None:
        self.functions = list(functions)
        self.context = context
        self.was_cut_short = False  # the stage in progress
        self.knows_speeds = False  # whether the functions have graded real answers, and so have loaded all they need
        self._limits = limits
        self._token_ids = lru_cache(4 * _TEXTS_A_CALL)(context.token_ids)  # every function gets the same texts
        self._share = 1.0
        self._is_slow: bool | None = None
        self._known: dict[tuple[Row, str], Grade] = {}

    @property
    def scored(self) -> int:
        """The most completions that any function has been given."""
        return max(function.scored for function in self.functions)

    @property
    def is_slow(self) -> bool:
        """Whether any function is slow. That is settled early, so that the budget does not shrink once it is spent."""
        if self._is_slow is not None:
            return self._is_slow
        is_slow = any(function.seconds > SLOW_SECONDS * function.scored for function in self.functions)
        if self.scored >= SLOW_BUDGET // 4:
            self._is_slow = is_slow
        return is_slow

    @property
    def budget(self) -> int:
        return self._limits.budget or (SLOW_BUDGET if self.is_slow else DEFAULT_BUDGET)

    def begin_stage(self, share: float) -> None:
        """From now on `affordable` ends once this share of the budget or of the time has been spent in all."""
        self._share = share
        self.was_cut_short = False

    def affordable(self, items: Iterable[T]) -> Iterator[T]:
        """The first item, and as many more as the stage has room for."""
        for position, item in enumerate(items):
            if position and self._spent() >= self._share:
                self.was_cut_short = True
                return
            yield item

    def batches(self, items: Sequence[T], texts_each: int = 1) -> Iterator[Sequence[T]]:
        """The items in parts that fill one call, as far as the stage has room."""
        size = max(_TEXTS_A_CALL // texts_each, 1)
        return self.affordable(items[start : start + size] for start in range(0, len(items), size))

    def screen(self, row: Row, texts: Sequence[str]) -> list[Grade]:
        """The grades of some answers to a row. None is scored twice, so they may come from different calls."""
        new = [text for text in dict.fromkeys(texts) if (row, text) not in self._known]
        for start in range(0, len(new), _TEXTS_A_CALL):
            part = new[start : start + _TEXTS_A_CALL]
            for text, grade in zip(part, self.group(row, part), strict=True):
                self._known[row, text] = grade
        return [self._known[row, text] for text in texts]

    def group(self, row: Row, texts: Sequence[str]) -> list[Grade]:
        """The grades of answers that are scored afresh and side by side, as a group's are."""
        return self.mixed([(row, text) for text in texts])

    def mixed(self, answers: Sequence[tuple[Row, str]]) -> list[Grade]:
        """Likewise for answers to several rows in one call, as a training batch has them."""
        by_function = [self._scores(function, answers) for function in self.functions]
        grades = []
        for given in zip(*by_function, strict=True):
            scores: dict[str, float | None] = {}
            total = 0.0
            has_failed = False
            for function, score in zip(self.functions, given, strict=True):
                if score is not None and math.isnan(score):
                    score = None
                    has_failed |= function.has_returned  # one that never works is left out, so the rest are judged
                scores[function.name] = score
                total += function.weight * (score or 0.0)
            grades.append(Grade(scores, total, has_failed))
        return grades

    def _spent(self) -> float:
        seconds = sum(function.seconds for function in self.functions)
        return max(self.scored / self.budget, seconds / self._limits.total_seconds)

    def _scores(self, function: Function, answers: Sequence[tuple[Row, str]]) -> Scores:
        """NaN stands for a failure, which is noted with the text that brings it about."""
        try:
            scores = self._call_as_it_wants(function, answers)
        except (InputError, StoppedError):
            raise
        except Exception as error:  # noqa: BLE001
            return self._after_error(function, answers, error)
        function.has_returned = True
        for position, score in enumerate(scores):
            if score is not None and abs(score) < LARGEST_REWARD:
                function.seen.add(score)
            elif score is not None:
                _note(function, "not finite", Failure(f"returns {score}", *answers[position]))
                scores[position] = math.nan
        return scores

    def _after_error(self, function: Function, answers: Sequence[tuple[Row, str]], error: Exception) -> Scores:
        """Scores the answers one by one, to find the text at fault."""
        is_hang = isinstance(error, TimeLimitError)
        what = f"raises {mask_users_text(describe_error(error))}"
        what = what.replace("raises ValueError: It returned", "returns")  # the caller's word for a wrong length
        if is_hang:
            what = f"has not returned after {self._time_limit(function, len(answers)):.2g} s"
        scores: Scores = [math.nan]
        if len(answers) == 1:
            _note(function, type(error).__name__, Failure(what, *answers[0], is_hang))
        else:
            self.knows_speeds |= is_hang  # the wait is not made twice
            scores = [self._scores(function, [answer])[0] for answer in answers]
            if is_hang or not any(score is not None and math.isnan(score) for score in scores):
                _note(function, "batch", Failure(what, answers[0][0], None, is_hang))
        if is_hang:
            raise StoppedError(f"{function.name} hangs")
        return scores

    def _call_as_it_wants(self, function: Function, answers: Sequence[tuple[Row, str]]) -> Scores:
        """Finds out, once, whether it takes chat messages, and whether it must have whole groups."""
        caller = function.caller
        try:
            return self._call(function, answers)
        except (InputError, StoppedError, TimeLimitError):
            raise
        except Exception as error:
            may_be_chat = not (self.context.is_real or is_chat(answers[0][0].prompt) or function.has_returned)
            if may_be_chat and caller.form is None and form_wanted(error, "text"):
                return self._call_with_chats(function, answers, error)
            if function.needs_whole_groups is not None or not len(answers) % self.context.group_size:
                raise
        function.needs_whole_groups = True
        try:
            return self._call(function, answers)
        except Exception:
            function.needs_whole_groups = False
            raise

    def _call_with_chats(self, function: Function, answers: Sequence[tuple[Row, str]], error: Exception) -> Scores:
        """The data may be a raw file, whose prompts the training script turns into chats."""
        function.caller.form = "chat"
        try:
            return self._call_as_it_wants(function, answers)
        except TypeError:
            function.caller.form = None
            raise error from None

    def _call(self, function: Function, answers: Sequence[tuple[Row, str]]) -> Scores:
        wanted = len(answers)
        if function.needs_whole_groups:
            filling = -wanted % self.context.group_size
            answers = list(islice(cycle(answers), wanted + filling))
        if function.scored + len(answers) > self.budget:
            raise StoppedError(f"the budget of {self.budget:,} completions was spent")
        if sum(other.seconds for other in self.functions) > self._limits.total_seconds:
            raise StoppedError(f"the {self._limits.total_seconds:g} s for all calls were spent")

        caller = function.caller
        groups = []
        for row, text in answers:
            completion = [{"role": "assistant", "content": text}] if is_chat(row.prompt) else text
            groups.append(Group((Rollout(None, completion=completion),), row.prompt, columns=row.columns))
        supplied = {"trainer_state": self.context.trainer_state}
        if not caller.is_verl:
            token_ids = [list(self._token_ids(text)) for _, text in answers]
            supplied["completion_ids"] = WatchedList(token_ids, "completion_ids", caller.read)

        began = time.perf_counter()
        try:
            with redirect_stdout(_Discard()), redirect_stderr(_Discard()):
                scores = call_within(self._time_limit(function, len(answers)), lambda: caller.call(groups, supplied))
        except TimeLimitError:
            began = time.perf_counter()  # a hang says nothing of its speed
            raise
        finally:
            seconds = time.perf_counter() - began
            function.seconds += min(seconds, function.slowest_seconds)
            function.slowest_seconds = max(seconds, function.slowest_seconds)
            function.scored += len(answers)
            if caller.unknown_used:
                raise missing_column(function, caller.unknown_used[0])
        return scores[:wanted]

    def _time_limit(self, function: Function, count: int) -> float:
        if not self.knows_speeds and len(function.seen) < 2:
            return self._limits.call_seconds
        expected = function.seconds / function.scored * max(count, _TEXTS_A_CALL)
        shortest = _SHORTEST_HANG_SECONDS * self._limits.call_seconds / CALL_SECONDS
        return min(max(_HANG_FACTOR * expected, shortest), self._limits.call_seconds)


def _note(function: Function, sort: str, failure: Failure) -> None:
    if RARE_DIGIT in (failure.text or ""):
        sort = RARE_DIGIT
    earlier = function.failures.get(sort)
    if earlier is None or len(failure.text or "") < len(earlier.text or ""):
        function.failures[sort] = failure


def missing_column(function: Function, column: str) -> InputError:
    columns = ", ".join(function.caller.columns) or "no column but the prompt"
    return InputError(
        f"{function.name} needs the column {column}, and the data has {columns}. "
        "Give the rows as the trainer gets them."
    )
