"""Calls a reward function outside its trainer, as TRL or verl would have called it."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from functools import cache
from typing import Any, Literal, TypeVar

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.json_values import as_text
from grpo_guard.records import Group
from grpo_guard.rewards.calling import exit_as_error, ignore, in_time, own_loop
from grpo_guard.rewards.functions import as_scores, copied
from grpo_guard.rewards.stand_ins import StandIn, WatchedList

T = TypeVar("T")
Scores = list[float | None]
Form = Literal["text", "chat"]
Waiter = Callable[[Coroutine[Any, Any, list[object]]], list[object]]  # runs a coroutine to its end

TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
# The first that the rows have is verl's `ground_truth`. Its own dumps say `gts`.
_GROUND_TRUTHS = ("ground_truth", "gts", "reward_model/ground_truth", "solution", "answer")
# Only Python's own words for a mix-up of text and chat messages are taken as its sign: after any other error, the
# other form might run through, and give scores that mean nothing.
_WANTS_CHAT = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")
_WANTS_TEXT = re.compile(r"expected string or bytes-like object|'list' object has no attribute")


def on_own_loop(calls: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the guard's event loop, which works even where this thread already runs one."""
    return asyncio.run_coroutine_threadsafe(calls, own_loop()).result()


def on_this_thread(calls: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine here, where a time limit can end one that never yields. No loop may be running on the thread."""
    return _this_threads_loop().run_until_complete(calls)


@cache
def _this_threads_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as an async client belongs to the loop that it first ran on."""
    return asyncio.new_event_loop()


class Caller:
    """Calls one reward function: as verl's `compute_score` if it has the argument `solution_str`, else as TRL's.

    Args:
        name: What the function is called in messages.
        function: Plain or async.
        columns: The dataset's, as the groups have them.
        wait: Runs an async function.

    Attributes:
        parameters: The function's that have names.
        takes_any: Whether it has `**kwargs` too.
        form: That of the prompts and completions that it is given. None leaves them as they are.
        notes: What had to be assumed to call it.
        unknown_used: The stand-ins that it has tried to use.
        read: The lists that it has looked into, by keyword.
    """

    def __init__(
        self, name: str, function: ScoreFunction, columns: Collection[str], wait: Waiter = on_own_loop
    ) -> None:
        self.name = name
        self.function = function
        self.columns = sorted(columns)
        self.parameters, self.takes_any = _parameters(function)
        self.is_verl = "solution_str" in self.parameters
        self.form: Form | None = None
        self.notes: list[str] = []
        self.unknown_used: list[str] = []
        self.read: set[str] = set()
        self._wait = wait

    def missing_arguments(self, supplied: Collection[str] = ()) -> list[str]:
        """The required arguments that are neither columns nor `supplied`. An unknown signature raises InputError."""
        given = {*(_VERL_KEYWORDS if self.is_verl else TRL_KEYWORDS), *self.columns, *supplied}
        required = []
        for name, parameter in self.parameters.items():
            if name not in given and parameter.default is inspect.Parameter.empty:
                required.append(name)
            elif name not in given and parameter.default is None:
                self.notes.append(f"There is no column {name}, so {self.name} had its default for that, None.")
        if required and not (self.is_verl or self.takes_any or "completions" in self.parameters):
            raise InputError(
                f"{self.name}({', '.join(self.parameters)}) has neither TRL's signature, (completions, **kwargs), "
                "nor verl's, (data_source, solution_str, ground_truth, extra_info)."
            )
        return required

    def call(self, groups: Sequence[Group], supplied: Mapping[str, object]) -> Scores:
        """A score for each rollout. The function's errors pass through.

        Args:
            groups: A function with TRL's signature gets all of them in one call.
            supplied: The keywords of that signature that the groups do not hold, such as `trainer_state`.
        """
        if self.is_verl:
            return self._call_as_verl(groups)
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        arguments: dict[str, object] = {"log_extra": ignore, "log_metric": ignore}
        for column in self.columns:
            values = [copied(group.columns.get(column)) for group, _ in pairs]
            arguments[column] = WatchedList(values, column, self.read)
        prompts = [self._text("the prompt", "user", group.prompt) for group, _ in pairs]
        arguments["prompts"] = WatchedList(prompts, "prompts", self.read)
        arguments["completions"] = [self._text("the completion", "assistant", one.completion) for _, one in pairs]
        return as_scores(self._resolved([self._call({**arguments, **supplied})])[0], len(pairs))

    def _text(self, what: str, role: str, stored: Any) -> Any:
        if stored is None:
            return StandIn(what, self.unknown_used)
        if self.form == "text":
            return as_text(stored)
        if self.form == "chat" and isinstance(stored, str):
            return [{"role": role, "content": stored}]
        return copied(stored)

    def _call_as_verl(self, groups: Sequence[Group]) -> Scores:
        returned = []
        for group in groups:
            for rollout in group.rollouts:
                arguments = {name: copied(group.columns.get(name)) for name in self.parameters if name in self.columns}
                arguments["solution_str"] = as_text(rollout.completion)
                arguments["data_source"] = group.columns.get("data_source", StandIn("data_source", self.unknown_used))
                arguments["ground_truth"] = copied(self._ground_truth(group.columns))
                arguments["extra_info"] = copied(_extra_info(group.columns))
                returned.append(self._call(arguments))
        return as_scores(list(map(_verl_score, self._resolved(returned))), len(returned))

    def _ground_truth(self, row: Mapping[str, Any]) -> object:
        if isinstance(row.get("reward_model"), dict) and "ground_truth" in row["reward_model"]:
            return row["reward_model"]["ground_truth"]
        for column in _GROUND_TRUTHS:
            if column in self.columns:
                note = f"{self.name} was given the column {column} as its ground_truth."
                if column in ("solution", "answer") and note not in self.notes:
                    self.notes.append(note)
                return row.get(column)
        return StandIn("ground_truth", self.unknown_used)

    def _call(self, arguments: Mapping[str, object]) -> object:
        if not self.takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        with exit_as_error():
            return self.function(**arguments)

    def _resolved(self, returned: Sequence[Any]) -> Sequence[Any]:
        """What some calls returned. Those of an async function run side by side."""
        if not any(map(inspect.isawaitable, returned)):
            return returned
        return self._wait(_gathered(returned))


def form_wanted(error: BaseException, given: Form) -> Form | None:
    """The other form of a completion, if this error is what a function raises that was written for it."""
    if not isinstance(error, TypeError | AttributeError):
        return None
    if given == "text":
        return "chat" if _WANTS_CHAT.search(str(error)) else None
    return "text" if _WANTS_TEXT.search(str(error)) else None


def _parameters(function: ScoreFunction) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those that have names, and whether it has `**kwargs` too."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # native code
        return {}, True
    named = {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)


async def _gathered(calls: Sequence[Awaitable[object]]) -> list[object]:
    return await asyncio.gather(*map(in_time, calls))


def _extra_info(row: Mapping[str, Any]) -> dict[str, Any]:
    """verl's dataset has such a column, which a dump may have taken apart. Any other dataset gives its whole row."""
    if isinstance(row.get("extra_info"), dict):
        return dict(row["extra_info"])
    return {name.removeprefix("extra_info/"): value for name, value in row.items()}


def _verl_score(returned: object) -> object:
    if not isinstance(returned, Mapping):
        return returned
    if "score" not in returned:
        raise ValueError(f'It returned a dict without "score", which has: {", ".join(map(str, returned))}')
    return returned["score"]
