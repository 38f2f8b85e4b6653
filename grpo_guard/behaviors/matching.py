"""Tells which rollouts a user's regular expression or function finds.

A guarded run's text is masked before any behavior sees it, so a pattern for an API key finds nothing there.
"""

import inspect
import math
import re
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.json_values import as_text
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import one_line
from grpo_guard._core.validation import as_list
from grpo_guard.behaviors.turns import own_text
from grpo_guard.rewards.calling import describe_error, exit_as_error
from grpo_guard.rewards.functions import copied
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.rounds import TEXT_LEFT_OUT, Place

# A search of one completion takes microseconds. One that takes this long is backtracking, and may go on for years.
# The limit needs a signal, so it does not hold on Windows, or off the main thread.
SEARCH_SECONDS = 2.0

_TEXT_NAMES = ("text", "completion")
_OTHER_NAMES = ("prompt", "raw_prompt", "raw_completion", "history")
_LIST_NAMES = ("completions", "prompts", "histories")  # of a function with TRL's reward signature


@dataclass(frozen=True)
class Subject:
    """A rollout, with all that a behavior may depend on."""

    place: Place
    step: int
    completion: Any
    prompt: Any
    columns: Mapping[str, Any]
    history: Any = None

    @property
    def text(self) -> str:
        """What a pattern is sought in."""
        return own_text(self.completion)


def subjects_of(placed: PlacedGroup) -> list[Subject]:
    """The rollouts of a group whose text was kept."""
    group = placed.group
    subjects = []
    for position, rollout in enumerate(group.rollouts):
        if rollout.completion not in (None, TEXT_LEFT_OUT):
            place = (placed.round_index, placed.position, position)
            subjects.append(
                Subject(place, placed.step, rollout.completion, group.prompt, group.columns, rollout.history)
            )
    return subjects


class SlowPatternError(InputError):
    """A search for a regular expression had to be given up."""


def search(
    name: str, pattern: re.Pattern[str], subjects: Sequence[Subject], seconds: float = math.inf
) -> dict[Place, bool]:
    """Whether each rollout's text holds the pattern. Those that are left after so many CPU `seconds` get no mark."""
    marks = {}
    deadline = time.thread_time() + seconds
    with _watchdog() as wind:
        for subject in subjects:
            text = subject.text
            wind()
            try:
                marks[subject.place] = pattern.search(text) is not None
            except TimeoutError:
                raise SlowPatternError(
                    f"The behavior {name!r} took over {SEARCH_SECONDS:g} s to search one completion of step "
                    f"{subject.step}. Simplify its regular expression: a repeat within a repeat, such as (a+)+, "
                    "or several .* in a row can backtrack without end."
                ) from None
            if time.thread_time() > deadline:
                break
    return marks


@contextmanager
def _watchdog() -> Iterator[Callable[[], object]]:
    """Gives a function that restarts the time limit. Only a signal can end a search, and only on the main thread."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def give_up(number: int, frame: object) -> None:
        raise TimeoutError

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    try:
        yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, SEARCH_SECONDS)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier or signal.SIG_DFL)


class UserFunction:
    """A user's function that says whether a rollout has a behavior. It is given what its parameters name.

    - `text` or `completion`, or else the first parameter that is not listed here: the text that a pattern would search.
    - `prompt`: the prompt as text.
    - `raw_completion`, `raw_prompt`: as the trainer had them, such as chat messages.
    - `history`: the episode's, or None.
    - A column of the dataset: its value.

    One with the parameter `completions` is called like a reward function, a group at a time, with `prompts`,
    `completions`, `histories` and the columns as lists. It returns true, false or None (unknown) for each rollout.
    """

    def __init__(self, name: str, function: ScoreFunction) -> None:
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            raise InputError(f"The behavior {name!r} is an async function. Pass a plain one, or a Question.")
        self._name = name
        self._function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # native code
            parameters = [inspect.Parameter("text", inspect.Parameter.POSITIONAL_ONLY)]
        self._takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._parameters: list[inspect.Parameter] = []
        for parameter in parameters:
            if parameter.kind is parameter.VAR_POSITIONAL and not self._parameters:  # a wrapper's (*args, **kwargs)
                self._parameters.append(inspect.Parameter("text", parameter.POSITIONAL_ONLY))
                self._takes_any_name = False
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self._parameters.append(parameter)
        names = [parameter.name for parameter in self._parameters]
        if not names:
            raise InputError(f"The behavior {name!r} takes no argument. It is given a completion's text.")
        self._takes_lists = "completions" in names
        self._text_names = [name for name in names if name in _TEXT_NAMES]
        if not self._text_names and "raw_completion" not in names and not self._takes_lists:
            self._text_names = [name for name in names if name not in _OTHER_NAMES][:1]

    def require_columns(self, columns: Collection[str]) -> None:
        """Raise InputError if it needs an argument that rollouts with these columns cannot give."""
        offered = _LIST_NAMES if self._takes_lists else (*_TEXT_NAMES, *_OTHER_NAMES)
        for parameter in self._parameters:
            if parameter.default is parameter.empty and parameter.name not in (*offered, *self._text_names, *columns):
                known = f"the dataset's columns ({', '.join(columns)})" if columns else "no columns of a dataset"
                raise InputError(
                    f"The behavior {self._name!r} needs the argument {parameter.name}. "
                    f"It can be given {', '.join(offered)}, and {one_line(known)}."
                )

    def __call__(self, subjects: Sequence[Subject]) -> dict[Place, bool]:
        """Whether each rollout has the behavior. Whatever goes wrong raises InputError."""
        batches: dict[object, list[Subject]] = {}
        for subject in subjects:
            batches.setdefault(subject.place[:2] if self._takes_lists else subject.place, []).append(subject)
        marks = {}
        for batch in batches.values():
            self.require_columns(batch[0].columns)
            try:
                with exit_as_error():
                    marks.update(self._mark_group(batch) if self._takes_lists else self._mark_one(batch[0]))
            except Exception as error:
                cause = one_line(mask_users_text(describe_error(error)))
                raise InputError(
                    f"The behavior {self._name!r} failed on a rollout of step {batch[0].step}: {cause}"
                ) from error
        return marks

    def _mark_one(self, subject: Subject) -> dict[Place, bool]:
        offered = {
            **subject.columns,
            "prompt": "" if subject.prompt is None else as_text(subject.prompt),
            "raw_prompt": subject.prompt,
            "raw_completion": subject.completion,
            "history": subject.history,
            **dict.fromkeys(self._text_names, subject.text),
        }
        return {subject.place: _as_mark(self._call_with(offered))}

    def _mark_group(self, subjects: Sequence[Subject]) -> dict[Place, bool]:
        offered = {column: [value] * len(subjects) for column, value in subjects[0].columns.items()}
        offered["prompts"] = [subject.prompt for subject in subjects]
        offered["completions"] = [subject.completion for subject in subjects]
        offered["histories"] = [subject.history for subject in subjects]
        values = as_list("What it returned", self._call_with(offered))
        if len(values) != len(subjects):
            raise ValueError(f"It returned {len(values)} values for {len(subjects)} completions.")
        marks = {}
        for subject, value in zip(subjects, values, strict=True):
            if value is not None:  # as in TRL, it does not apply to this rollout
                marks[subject.place] = _as_mark(value)
        return marks

    def _call_with(self, offered: Mapping[str, object]) -> object:
        left = dict(offered)
        positional = []
        keywords = {}
        for parameter in self._parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(left.pop(parameter.name, parameter.default))
            elif parameter.name in left:
                keywords[parameter.name] = left.pop(parameter.name)
        if self._takes_any_name:
            keywords.update(left)
        return self._function(*copied(positional), **copied(keywords))


def _as_mark(value: Any) -> bool:
    """By Python's truth, so that a match, a count or a list will do. A score or a word would nearly always be true."""
    is_score = hasattr(value, "__float__") and not isinstance(value, Integral) and float(value) not in (0.0, 1.0)
    is_lazy = inspect.isawaitable(value) or isinstance(value, Iterator)
    if is_score or is_lazy or (isinstance(value, str) and value):
        raise ValueError(f"It must return True or False, not {one_line(mask_users_text(repr(value)), 60)}.")
    return bool(value)
