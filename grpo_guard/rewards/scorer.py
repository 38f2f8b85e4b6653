"""Calls a reward function outside its trainer, as TRL or verl would have called it."""

import asyncio
import inspect
import math
import re
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import one_line
from grpo_guard.records import Group
from grpo_guard.rewards.calling import describe_error, exit_as_error, ignore, in_time, own_loop
from grpo_guard.rewards.functions import as_scores, copied
from grpo_guard.rewards.stand_ins import StandIn

Scores = list[float | None]

_TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
# The first that the rollouts have is verl's `ground_truth`. Its own dumps say `gts`.
_GROUND_TRUTHS = ("ground_truth", "gts", "reward_model/ground_truth", "solution", "answer")
# A dump holds text where the trainer had chat messages. Only Python's own words for that mix-up are taken as its sign:
# after any other error, the other form might run through, and give scores that mean nothing.
_WANTS_CHAT = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")
_WANTS_TEXT = re.compile(r"expected string or bytes-like object|'list' object has no attribute")


class Scorer:
    """A user's reward function or check. Whatever goes wrong with it raises InputError.

    One with the argument `solution_str` is verl's `compute_score`. Any other has TRL's signature.

    Args:
        name: What it is called in messages.
        function: Plain or async.
        columns: The dataset's, as the groups have them.
        max_steps: Of the run, if that is known.
        stored_scores: The names of the run's reward functions and checks. An argument with such a name and no default
            gets the scores that the run has stored.

    Attributes:
        notes: What had to be assumed to call it.
    """

    def __init__(
        self,
        name: str,
        function: ScoreFunction,
        columns: Collection[str],
        max_steps: int | None = None,
        stored_scores: Collection[str] = (),
    ) -> None:
        self.name = name
        self.notes: list[str] = []
        self._function = function
        self._columns = sorted(columns)
        self._max_steps = max_steps
        self._parameters, self._takes_any = _parameters(function)
        self._is_verl = "solution_str" in self._parameters
        self._form: str | None = None  # "chat" or "text", if it wants another than is stored
        self._has_scored = False
        self._used: list[str] = []  # the stand-ins that it has tried to use
        self._scores_asked_for = self._require_arguments(stored_scores)

    def score(self, groups: Sequence[Group], step: int = 1) -> list[Scores]:
        """For each group, a score for each rollout, or None where the function gives none.

        Args:
            groups: Whole ones, which a function with TRL's signature gets in one call.
            step: The optimizer step that trains on them.
        """
        try:
            scores = self._in_either_form(groups, step)
        except Exception as error:  # noqa: BLE001
            self._require_no_stand_in()
            message = f"{self.name} failed at step {step:,}: {describe_error(error).removesuffix('.')}."
            if isinstance(error, KeyError) and not self._has_scored:
                message += f" {self._columns_there_are()}"
            raise InputError(message + self._culprit(error, groups, step)) from None
        self._require_no_stand_in()
        self._has_scored = True
        if any(score is not None and math.isinf(score) for score in scores):
            raise InputError(f"{self.name} gave an infinite score at step {step:,}, which no trainer can use.")
        # To TRL, NaN is another way to say None.
        remaining = iter([None if score is None or math.isnan(score) else score for score in scores])
        return [[next(remaining) for _ in group.rollouts] for group in groups]

    def _culprit(self, error: Exception, groups: Sequence[Group], step: int) -> str:
        """A sentence on the first rollout that gives the same error by itself, if there is one."""
        if isinstance(error, TimeoutError):
            return ""
        for group in groups:
            for rollout in group.rollouts:
                try:
                    self._in_either_form([replace(group, rollouts=(rollout,))], step)
                except Exception as again:  # noqa: BLE001
                    if describe_error(again) == describe_error(error):
                        return f" It fails on the completion «{one_line(as_text(rollout.completion), 300)}»."
                    return ""
        return ""

    def _require_arguments(self, stored_scores: Collection[str]) -> list[str]:
        """Raise if it cannot be called. Returns the stored scores that it takes."""
        given = {*(_VERL_KEYWORDS if self._is_verl else _TRL_KEYWORDS), *self._columns}
        missing = [name for name in self._parameters if name not in given]
        required = [name for name in missing if self._parameters[name].default is inspect.Parameter.empty]
        scores = [name for name in required if name in stored_scores and not self._is_verl]
        required = [name for name in required if name not in scores]
        if required and not (self._is_verl or self._takes_any or "completions" in self._parameters):
            raise InputError(
                f"{self.name}({', '.join(self._parameters)}) has neither TRL's signature, (completions, **kwargs), "
                "nor verl's, (data_source, solution_str, ground_truth, extra_info)."
            )
        if required:
            raise InputError(f"{self.name} needs the column {', '.join(required)}. {self._columns_there_are()}")
        for name in missing:
            if self._parameters[name].default is None:
                self.notes.append(f"There is no column {name}, so {self.name} had its default for that, None.")
        return scores

    def _require_no_stand_in(self) -> None:
        if self._used:
            what = self._used[0]
            self._used.clear()
            raise InputError(
                f"{self.name} uses {what}, which is not stored with the rollouts. "
                f"Wrap it in a function that supplies that. {self._columns_there_are()}"
            )

    def _columns_there_are(self) -> str:
        if not self._columns:
            return "The rollouts have no columns of a dataset."
        return f"The rollouts have the columns: {', '.join(self._columns)}."

    def _in_either_form(self, groups: Sequence[Group], step: int) -> Scores:
        if self._is_verl:
            return self._call_as_verl(groups)
        try:
            return self._call_as_trl(groups, step)
        except (TypeError, AttributeError) as error:
            is_text = isinstance(groups[0].rollouts[0].completion, str)
            if self._has_scored or self._used or not (_WANTS_CHAT if is_text else _WANTS_TEXT).search(str(error)):
                raise
            self._form = "chat" if is_text else "text"
            try:
                scores = self._call_as_trl(groups, step)
            except (TypeError, AttributeError):
                self._form = None
                raise error from None
        stored, wanted = ("text", "chat messages") if is_text else ("chat messages", "text")
        self.notes.append(f"The rollouts are stored as {stored}, and {self.name} was given them as {wanted}.")
        return scores

    def _call_as_trl(self, groups: Sequence[Group], step: int) -> Scores:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        arguments: dict[str, object] = {}
        for column in self._columns:
            arguments[column] = [copied(group.columns.get(column)) for group, _ in pairs]
        for name in self._scores_asked_for:
            arguments[name] = [one.rewards.get(name, one.checks.get(name)) for _, one in pairs]
        arguments["prompts"] = [self._text("the prompt", "user", group.prompt) for group, _ in pairs]
        arguments["completions"] = [self._text("the completion", "assistant", one.completion) for _, one in pairs]
        arguments["completion_ids"] = [StandIn("completion_ids", self._used, one.length) for _, one in pairs]
        state = {"global_step": step - 1} | ({"max_steps": self._max_steps} if self._max_steps else {})
        arguments["trainer_state"] = StandIn("trainer_state", self._used, None, **state)
        arguments["log_extra"] = arguments["log_metric"] = ignore
        return as_scores(_resolved([self._call(arguments)])[0], len(pairs))

    def _text(self, what: str, role: str, stored: Any) -> Any:
        if stored is None:
            return StandIn(what, self._used)
        if self._form == "text":
            return as_text(stored)
        if self._form == "chat" and isinstance(stored, str):
            return [{"role": role, "content": stored}]
        return copied(stored)

    def _call_as_verl(self, groups: Sequence[Group]) -> Scores:
        returned = []
        for group in groups:
            for rollout in group.rollouts:
                arguments = {
                    name: copied(group.columns.get(name)) for name in self._parameters if name in self._columns
                }
                arguments["solution_str"] = as_text(rollout.completion)
                arguments["data_source"] = group.columns.get("data_source", StandIn("data_source", self._used))
                arguments["ground_truth"] = copied(self._ground_truth(group.columns))
                arguments["extra_info"] = copied(_extra_info(group.columns))
                returned.append(self._call(arguments))
        return as_scores(list(map(_verl_score, _resolved(returned))), len(returned))

    def _ground_truth(self, row: Mapping[str, Any]) -> object:
        if isinstance(row.get("reward_model"), dict) and "ground_truth" in row["reward_model"]:
            return row["reward_model"]["ground_truth"]
        for column in _GROUND_TRUTHS:
            if column in self._columns:
                note = f"{self.name} was given the column {column} as its ground_truth."
                if column in ("solution", "answer") and note not in self.notes:
                    self.notes.append(note)
                return row.get(column)
        return StandIn("ground_truth", self._used)

    def _call(self, arguments: Mapping[str, object]) -> object:
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        with exit_as_error():
            return self._function(**arguments)


def _parameters(function: ScoreFunction) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those that have names, and whether it has `**kwargs` too."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # native code
        return {}, True
    named = {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    return named, any(one.kind is one.VAR_KEYWORD for one in parameters)


def _resolved(returned: Sequence[Any]) -> Sequence[Any]:
    """What some calls returned. Those of an async function run side by side."""
    if not any(map(inspect.isawaitable, returned)):
        return returned
    return asyncio.run_coroutine_threadsafe(_gathered(returned), own_loop()).result()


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
