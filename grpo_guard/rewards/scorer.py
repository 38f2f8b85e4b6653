"""Scores stored rollouts with a user's function, which gets no made-up value for what the run did not store."""

import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction
from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import one_line
from grpo_guard.records import Group
from grpo_guard.rewards.caller import Caller, Scores, form_wanted
from grpo_guard.rewards.calling import describe_error
from grpo_guard.rewards.stand_ins import StandIn


class Scorer:
    """A user's reward function or check. Whatever goes wrong with it raises InputError.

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
        self._caller = Caller(name, function, columns)
        self.notes = self._caller.notes
        self._used = self._caller.unknown_used
        self._max_steps = max_steps
        self._has_scored = False
        self._scores_asked_for = []
        for argument, parameter in self._caller.parameters.items():
            is_required = parameter.default is inspect.Parameter.empty
            if is_required and argument in stored_scores and argument not in columns and not self._caller.is_verl:
                self._scores_asked_for.append(argument)
        missing = self._caller.missing_arguments(self._scores_asked_for)
        if missing:
            raise InputError(f"{name} needs the column {', '.join(missing)}. {self._columns_there_are()}")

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

    def _require_no_stand_in(self) -> None:
        if self._used:
            what = self._used[0]
            self._used.clear()
            raise InputError(
                f"{self.name} uses {what}, which is not stored with the rollouts. "
                f"Wrap it in a function that supplies that. {self._columns_there_are()}"
            )

    def _columns_there_are(self) -> str:
        if not self._caller.columns:
            return "The rollouts have no columns of a dataset."
        return f"The rollouts have the columns: {', '.join(self._caller.columns)}."

    def _in_either_form(self, groups: Sequence[Group], step: int) -> Scores:
        """A dump holds text where the trainer had chat messages."""
        is_text = isinstance(groups[0].rollouts[0].completion, str)
        try:
            return self._call(groups, step)
        except (TypeError, AttributeError) as error:
            other_form = form_wanted(error, "text" if is_text else "chat")
            if self._has_scored or self._used or self._caller.is_verl or other_form is None:
                raise
            self._caller.form = other_form
            try:
                scores = self._call(groups, step)
            except (TypeError, AttributeError):
                self._caller.form = None
                raise error from None
        stored, wanted = ("text", "chat messages") if is_text else ("chat messages", "text")
        self.notes.append(f"The rollouts are stored as {stored}, and {self.name} was given them as {wanted}.")
        return scores

    def _call(self, groups: Sequence[Group], step: int) -> Scores:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        supplied: dict[str, object] = {}
        for name in self._scores_asked_for:
            supplied[name] = [one.rewards.get(name, one.checks.get(name)) for one in rollouts]
        supplied["completion_ids"] = [StandIn("completion_ids", self._used, one.length) for one in rollouts]
        state = {"global_step": step - 1} | ({"max_steps": self._max_steps} if self._max_steps else {})
        supplied["trainer_state"] = StandIn("trainer_state", self._used, None, **state)
        return self._caller.call(groups, supplied)
