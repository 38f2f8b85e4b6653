"""What becomes of a person's commands when a run resumes.

What they changed goes on holding, whether the checkpoint is from before the command or after it. A branch gets only
what held at its checkpoint. A command is withdrawn, with a reply that says why, if:

- the user has since changed that value in the run's own settings;
- the resumed trainer cannot honour it; or
- it came after the checkpoint, and the guard stopped or rolled back for trouble that began right after it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from grpo_guard.control.commands import without
from grpo_guard.detect.onset import LOOKBACK
from grpo_guard.records import WEIGHT_PREFIX, Command, CommandReply, PostMortem
from grpo_guard.run.adapter import Capabilities, Missing
from grpo_guard.run.command_desk import require_settable
from grpo_guard.run.state import RunStart
from grpo_guard.store.inbox import Delivery

Configured = Mapping[str, float | None]  # the values of a run's own settings, under the names that `set` takes

_GIVEN_LATER = "It was given after the checkpoint from which the run has resumed, and so holds from there on."


@dataclass
class Carried:
    """The commands of earlier attempts, sorted for this one."""

    standing: list[CommandReply] = field(default_factory=list)  # that held at the checkpoint, and go on holding
    again: list[Delivery] = field(default_factory=list)  # that came after it, and must be carried out once more
    replies: list[CommandReply] = field(default_factory=list)  # to be stored now

    @property
    def values(self) -> dict[str, float]:
        """The values that the standing commands have set, by name."""
        return {name: value for reply in self.standing for name, value in reply.values.items()}


def configured_values(start: RunStart, target_kl: float | None, capabilities: Capabilities) -> Configured:
    """The values that the run's own settings give. Call it before any command has changed the trainer."""
    values = {"learning_rate": start.learning_rate, "beta": start.beta, "target_kl": target_kl}
    weighting = capabilities.commands.weighting
    if not isinstance(weighting, Missing):
        for function, weight in weighting.reward_weights().items():
            values[WEIGHT_PREFIX + function] = weight
    return values


def carry_standing(
    standing: Iterable[CommandReply], step: int, configured: Configured, capabilities: Capabilities, *, dry_run: bool
) -> Carried:
    """Sort the commands that a checkpoint of `step` holds."""
    carried = Carried()
    for reply in standing:
        for name in list(reply.values):
            reason = _why_replaced(reply, name, configured)
            try:
                require_settable(capabilities, [name], dry_run=dry_run)
            except ValueError as refusal:
                reason = str(refusal)
            if reason:
                carried.replies.append(_withdrawn(reply, step, [name], reason))
                reply = without(reply, [name])
        dropping = capabilities.commands.dropping
        if reply.prompts and isinstance(dropping, Missing):
            carried.replies.append(_withdrawn(reply, step, [], dropping.refusal("drop-prompts")))
        elif reply.is_lasting:
            carried.standing.append(reply)
    return carried


def carry_later(
    later: Iterable[tuple[CommandReply, Sequence[PostMortem]]], step: int, configured: Configured
) -> Carried:
    """Sort the commands that were answered after the checkpoint of `step`, each with its attempt's post-mortems."""
    carried = Carried()
    for reply, postmortems in later:
        if not reply.is_lasting:
            if reply.checkpoint is not None and reply.step == step:  # it wrote this very checkpoint
                carried.replies.append(reply)
            continue
        onsets = [found.onset_step for found in postmortems if 0 < found.onset_step - reply.step <= LOOKBACK]
        if onsets:
            reason = f"It was given at step {reply.step:,}, and trouble began at step {onsets[0]:,}."
            carried.replies.append(_withdrawn(reply, step, list(reply.values), reason))
            continue
        for name in list(reply.values):
            reason = _why_replaced(reply, name, configured)
            if reason:
                carried.replies.append(_withdrawn(reply, step, [name], reason))
                reply = without(reply, [name])
        if reply.action is not None and reply.is_lasting:
            command = Command(reply.id, reply.action, reply.values, prompts=reply.prompts)
            carried.again.append(Delivery(reply.id, command, note=_GIVEN_LATER))
    return carried


def _why_replaced(reply: CommandReply, name: str, configured: Configured) -> str:
    """Why the run's own settings now hold in place of a command's value. Empty if they do not."""
    now = configured.get(name)
    if now == reply.configured.get(name):
        return ""
    setting = f"no {name}" if now is None else f"{name}={now:g}"
    return f"The run was resumed with {setting} in its own settings."


def _withdrawn(reply: CommandReply, step: int, names: Sequence[str], reason: str) -> CommandReply:
    values = {name: reply.values[name] for name in names}
    message = f"It no longer holds. {reason}"
    return replace(reply, step=step, applied=False, message=message, values=values, prompts=(), is_withdrawal=True)
