"""Where a live run's commands arrive, on the main rank. Each becomes orders for all the ranks, and gets one reply."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from grpo_guard._core.faults import Fault, FaultLog
from grpo_guard._core.text import count_of
from grpo_guard.control.commands import (
    STOPPED_ON_COMMAND,
    in_force,
    require_known_functions,
    require_valid,
)
from grpo_guard.control.policy import InterventionPolicy, Orders
from grpo_guard.records import WEIGHT_PREFIX, Command, CommandReply, PromptKeys, StepMetrics
from grpo_guard.run.adapter import Capabilities, Missing, read_values, require_for_command
from grpo_guard.store.inbox import Delivery

# The handle's list, for a script that sets a value at every step.
MAX_KEPT_REPLIES = 1000
# A schedule may round, so a rate counts as overwritten only above this multiple of the one that was set.
_RATE_TOLERANCE = 1.01
_ENDED = "The run ended before it took the command."


class CommandDesk:
    """Refuses each command, or makes orders of it, by what the adapter can do.

    For each command, call `orders_for_next`, have all the ranks carry those out, and call `conclude`.

    Args:
        capabilities: The adapter's.
        policy: Steers beta, and knows the states that a rollback can go back to.
        configured: By name, the values that the run's own settings give.
        on_reply: Takes each reply, once it is final.
        faults: Is told if something else overwrites what a command has set.

    Attributes:
        standing: The commands whose changes hold now.
        replies: The latest since the run began or resumed.
    """

    def __init__(
        self,
        capabilities: Capabilities,
        policy: InterventionPolicy,
        configured: Mapping[str, float | None],
        on_reply: Callable[[CommandReply], None],
        faults: FaultLog,
    ) -> None:
        self.standing: tuple[CommandReply, ...] = ()
        self.replies: deque[CommandReply] = deque(maxlen=MAX_KEPT_REPLIES)
        self._capabilities = capabilities
        self._policy = policy
        self._configured = configured
        self._on_reply = on_reply
        self._faults = faults
        self._waiting: deque[Delivery] = deque()
        self._draft: CommandReply | None = None  # of the command that is being carried out
        self._awaiting_checkpoint: list[CommandReply] = []
        self._just_set: dict[str, float] = {}
        self._last_rate = 0.0

    @property
    def waiting(self) -> int:
        """How many commands can be answered now. A rollback lets a save that came before it be written first."""
        awaits_a_save = False
        for position, delivery in enumerate(self._waiting):
            action = delivery.command.action if delivery.command else None
            if action == "rollback" and awaits_a_save:
                return position
            if action in ("save", "stop"):
                awaits_a_save = True
        return len(self._waiting)

    @property
    def dropped_prompts(self) -> tuple[PromptKeys, ...]:
        return tuple(keys for reply in self.standing for keys in reply.prompts)

    def receive(self, deliveries: Iterable[Delivery]) -> None:
        self._waiting.extend(deliveries)

    def on_step(self, row: StepMetrics) -> None:
        """See that the last commands have had their effect."""
        self._last_rate = row.learning_rate or 0.0
        if self._just_set:
            self._check_values(row)
        while self._awaiting_checkpoint and self._awaiting_checkpoint[0].step < row.step - 1:
            self._reply_without_checkpoint(self._awaiting_checkpoint.pop(0))

    def orders_for_next(self, step: int, trouble_since: int | None, stop_reason: str | None) -> Orders | None:
        """The orders for the oldest command. None if it is refused, which is then its reply.

        Args:
            step: The last one that was taken.
            trouble_since: The step from which the weights are in doubt, if they are.
            stop_reason: Why the run stops after this step, if it does.
        """
        delivery = self._waiting.popleft()
        draft = _refusal(delivery, step, delivery.objection)
        if delivery.command is None or delivery.objection:
            self.reply(draft)
            return None
        try:
            if stop_reason not in (None, STOPPED_ON_COMMAND):
                raise ValueError(f"The guard is stopping the run. {stop_reason}")
            orders, planned = self._plan(delivery.command, replace(draft, applied=True), trouble_since)
        except ValueError as refusal:
            self.reply(replace(draft, message=str(refusal)))
            return None
        except Exception as error:  # noqa: BLE001  # the sender must still get a reply
            self._faults.record("taking a command", error)
            self.reply(replace(draft, message=f"The guard failed: {type(error).__name__}: {error}"))
            return None
        self._draft = replace(planned, message=f"{planned.message} {delivery.note}".strip())
        return orders

    def conclude(self, orders: Orders, failure: str | None) -> None:
        """The ranks have carried out the last orders, or for the reason given have not."""
        reply, self._draft = self._draft, None
        if reply is None:
            return
        if failure is not None:
            self.reply(replace(reply, applied=False, message=failure, prompts=(), rolled_back_to=None))
            return
        if orders.save:
            self._awaiting_checkpoint.append(reply)
            return
        if "target_kl" in reply.values:
            self._policy.steer_to(reply.values["target_kl"], read_values(self._capabilities, ["beta"])["beta"])
        elif "beta" in reply.values:
            self._policy.stop_steering()
        if reply.rolled_back_to is not None:
            self._policy.note_commanded_rollback(reply.rolled_back_to)
        self._just_set |= reply.values
        self.reply(reply)

    def on_checkpoint(self, checkpoint: Path) -> None:
        """The trainer has written this checkpoint."""
        awaiting, self._awaiting_checkpoint = self._awaiting_checkpoint, []
        for reply in awaiting:
            message = f"Saved {checkpoint}."
            if reply.action == "stop":
                message = f"Saved {checkpoint}, and stopped. To go on, resume from there."
            self.reply(replace(reply, message=message, checkpoint=str(checkpoint)))

    def close(self, step: int) -> None:
        """Answer all that is left, as the run has ended."""
        while self._awaiting_checkpoint:
            self._reply_without_checkpoint(self._awaiting_checkpoint.pop(0))
        while self._waiting:
            delivery = self._waiting.popleft()
            self.reply(_refusal(delivery, step, delivery.objection or _ENDED))

    def reply(self, reply: CommandReply) -> None:
        self.standing = in_force(self.standing, reply)
        self.replies.append(reply)
        self._on_reply(reply)

    def _plan(self, command: Command, draft: CommandReply, trouble_since: int | None) -> tuple[Orders, CommandReply]:
        """The orders for a command, and the reply if they succeed. Raises ValueError with the reason for a refusal."""
        require_valid(command)
        if command.action == "set":
            return self._plan_set(command.values, draft)
        if command.action == "drop-prompts":
            return self._plan_drop(command.prompts, draft)
        if command.action == "rollback":
            return self._plan_rollback(command.to_step, draft, trouble_since)
        saving = self._capabilities.commands.saving
        if command.action == "save":
            require_for_command(saving, "save")
            return Orders(save=True), draft
        if isinstance(saving, Missing):
            message = f"Stopped, with no checkpoint: {saving.refusal('saving')}"
            return Orders(stop=STOPPED_ON_COMMAND), replace(draft, message=message)
        return Orders(stop=STOPPED_ON_COMMAND, save=True), draft

    def _plan_set(self, values: Mapping[str, float], draft: CommandReply) -> tuple[Orders, CommandReply]:
        require_settable(self._capabilities, values, dry_run=self._policy.is_dry_run)
        for_trainer = {name: value for name, value in values.items() if name != "target_kl"}
        before: dict[str, float | None] = {"target_kl": self._policy.target_kl}
        before |= read_values(self._capabilities, for_trainer)
        sentences = []
        for name, value in values.items():
            earlier = before[name]
            change = f"is now {value:g}" if earlier is None else f"went from {earlier:.4g} to {value:g}"
            sentences.append(f"{name} {change}.")
        if self._last_rate < (before.get("learning_rate") or 0.0):
            sentences.append("That is the rate at which the warm-up ends.")
        if any(name.startswith(WEIGHT_PREFIX) for name in values):
            self._require_some_weight(values)
            sentences.append("Weights count from the next generation round.")
        if "target_kl" in values:
            sentences.append("The guard steers beta to hold KL there, and stops a sustained blow-up.")
        elif "beta" in values and self._policy.target_kl is not None:
            sentences.append("Steering leaves beta there until you set target_kl.")
        configured = {name: self._configured.get(name) for name in values}
        return Orders(values=for_trainer), replace(draft, message=" ".join(sentences), configured=configured)

    def _require_some_weight(self, values: Mapping[str, float]) -> None:
        weights = require_for_command(self._capabilities.commands.weighting, "weight").reward_weights()
        if not any(values.get(WEIGHT_PREFIX + name, weight) for name, weight in weights.items()):
            raise ValueError("That would leave every reward function with a weight of 0, and nothing to learn from.")

    def _plan_drop(self, prompts: Sequence[PromptKeys], draft: CommandReply) -> tuple[Orders, CommandReply]:
        dropping = require_for_command(self._capabilities.commands.dropping, "drop-prompts")
        count = dropping.count_rows(self.dropped_prompts, prompts)
        is_whole = count.read == count.rows
        counted = f"the dataset's {count_of(count.rows, 'row')}" if is_whole else f"its first {count.read:,} rows"
        if is_whole and not count.matches:
            raise ValueError(f"None of {counted} has one of these prompts.")
        if not count.kept:
            raise ValueError(f"That would leave none of {counted} to train on.")
        message = f"Dropped {count.matches:,} of {counted}. Others take their places."
        if not is_whole:
            message = f"Dropped the prompts from the dataset, {count.matches:,} of them in {counted}."
        orders = Orders(dropped_prompts=(*self.dropped_prompts, *prompts))
        return orders, replace(draft, message=message, prompts=tuple(prompts))

    def _plan_rollback(
        self, to_step: int | None, draft: CommandReply, trouble_since: int | None
    ) -> tuple[Orders, CommandReply]:
        loading = self._capabilities.checkpoint_rollback
        point = self._policy.restore_point(
            draft.step, to_step, trouble_since, can_load=not isinstance(loading, Missing)
        )
        if point is None:
            require_for_command(loading, "rollback")
            when = f"before step {draft.step:,}" if to_step is None else f"step {to_step:,} or earlier"
            raise ValueError(f"The run has no checkpoint or snapshot from {when} to go back to.")
        target, path = point
        message = f"Back to the weights and optimizer state of step {target:,}. The learning rate stays as it is."
        return Orders(restore_step=target, restore_path=path), replace(draft, message=message, rolled_back_to=target)

    def _reply_without_checkpoint(self, reply: CommandReply) -> None:
        if reply.action == "stop":
            self.reply(replace(reply, message="Stopped, but the trainer wrote no checkpoint."))
        else:
            self.reply(replace(reply, applied=False, message="The trainer was asked to save, and wrote no checkpoint."))

    def _check_values(self, row: StepMetrics) -> None:
        """Report a value that a command has just set, and that this step did not use."""
        values, self._just_set = self._just_set, {}
        overwritten = []
        if (row.learning_rate or 0.0) > _RATE_TOLERANCE * values.get("learning_rate", float("inf")):
            overwritten.append("learning_rate")
        if "beta" in values and self._policy.target_kl is None and row.beta not in (None, values["beta"]):
            overwritten.append("beta")
        for name in overwritten:
            error = f"Something else, such as a callback, has changed it again by step {row.step:,}."
            self._faults.tell(Fault(f"setting {name} on command", error))


def require_settable(capabilities: Capabilities, names: Iterable[str], *, dry_run: bool) -> None:
    """Raise ValueError, with the reason, for the first of these names that this run cannot set."""
    for name in names:
        if name == "learning_rate":
            require_for_command(capabilities.learning_rate, name)
        elif name.startswith(WEIGHT_PREFIX):
            weighting = require_for_command(capabilities.commands.weighting, name)
            require_known_functions([name], weighting.reward_weights())
        else:
            require_for_command(capabilities.steering, name)
        if name == "target_kl":
            require_for_command(capabilities.step_metrics, name)
            if dry_run:
                raise ValueError("In a dry run the guard does not steer, so target_kl would change nothing. Set beta.")


def possible_commands(capabilities: Capabilities, *, dry_run: bool) -> list[str]:
    """What a run can take, for `run.json`: the names that `set` takes, with "weight" for any, and the other actions."""
    commands = capabilities.commands
    needs: dict[str, list[object]] = {
        "learning_rate": [capabilities.learning_rate],
        "beta": [capabilities.steering],
        "target_kl": [capabilities.steering, Missing() if dry_run else capabilities.step_metrics],
        "weight": [commands.weighting],
        "save": [commands.saving],
        "stop": [],
        "rollback": [capabilities.checkpoint_rollback],
        "drop-prompts": [commands.dropping],
    }
    possible = []
    for name, needed in needs.items():
        if not any(isinstance(part, Missing) for part in needed):
            possible.append(name)
    return possible


def _refusal(delivery: Delivery, step: int, reason: str) -> CommandReply:
    command = delivery.command
    if command is None:
        return CommandReply(delivery.id, step, None, applied=False, message=reason)
    return CommandReply(delivery.id, step, command.action, applied=False, message=reason, values=command.values)
