"""What a person may ask of a run, and which of their commands are still in force."""

import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from grpo_guard._core.text import enumeration
from grpo_guard._core.validation import require_count, require_number
from grpo_guard.records import LARGEST_REWARD, WEIGHT_PREFIX, Command, CommandAction, CommandReply, PromptKeys

SETTINGS = ("learning_rate", "beta", "target_kl")
STOPPED_ON_COMMAND = "It was told to stop."

_WHY_NOT_ZERO = {
    "learning_rate": "To end the run, use stop.",
    "beta": "At 0 the trainer stops measuring KL. To turn the penalty off, give a tiny one, such as 1e-8.",
    "target_kl": "To end steering, set beta.",
}


def new_command(
    action: CommandAction,
    values: Mapping[str, object] | None = None,
    *,
    to_step: int | None = None,
    prompts: tuple[PromptKeys, ...] = (),
) -> Command:
    """A command with an id of its own. It raises ValueError for one that no run could carry out."""
    numbers = {name: _checked_value(name, value) for name, value in (values or {}).items()}
    command = Command(f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}", action, numbers, to_step, prompts)
    require_valid(command)
    return command


def require_valid(command: Command) -> None:
    """Raise ValueError for a command that no run could carry out."""
    if command.action == "set" and not command.values:
        raise ValueError("set needs a name and a value, such as learning_rate=5e-7.")
    if command.action == "drop-prompts" and not any(keys.hashes for keys in command.prompts):
        raise ValueError("drop-prompts needs at least one prompt.")
    parts = {
        "set": bool(command.values),
        "drop-prompts": bool(command.prompts),
        "rollback": command.to_step is not None,
    }
    for action, is_given in parts.items():
        if is_given and action != command.action:
            raise ValueError(f"This {command.action} command has a field that belongs to {action}.")
    for name, value in command.values.items():
        _checked_value(name, value)
    if command.to_step is not None:
        require_count("The step to roll back to", command.to_step)


def require_known_functions(names: Iterable[str], functions: Collection[str]) -> None:
    """Raise ValueError if one of these names is the weight of a function that the run does not have."""
    for name in names:
        function = name.removeprefix(WEIGHT_PREFIX)
        if name.startswith(WEIGHT_PREFIX) and function not in functions:
            raise ValueError(f"This run has no reward function {function!r}. It has: {', '.join(functions)}.")


def weights_among(values: Mapping[str, float]) -> dict[str, float]:
    """Those of a command's values that are weights, by reward function."""
    weights = {}
    for name, value in values.items():
        if name.startswith(WEIGHT_PREFIX):
            weights[name.removeprefix(WEIGHT_PREFIX)] = value
    return weights


def in_force(earlier: Iterable[CommandReply], reply: CommandReply) -> tuple[CommandReply, ...]:
    """The commands that hold after one more reply, each with only the values that nothing has replaced."""
    if not reply.is_lasting:
        return tuple(earlier)
    replaced = set(reply.values)
    if "target_kl" in reply.values:  # steering takes beta over
        replaced.add("beta")
        reply = without(reply, ["beta"])
    standing = []
    for older in earlier:
        remaining = without(older, replaced)
        if remaining.is_lasting:
            standing.append(remaining)
    return (*standing, reply)


def without(reply: CommandReply, names: Collection[str]) -> CommandReply:
    """A reply that lacks the values of these names."""
    return replace(reply, values={name: value for name, value in reply.values.items() if name not in names})


def _checked_value(name: str, value: object) -> float:
    is_weight = isinstance(name, str) and name.startswith(WEIGHT_PREFIX) and name != WEIGHT_PREFIX
    if name not in SETTINGS and not is_weight:
        choices = enumeration([*SETTINGS, f"{WEIGHT_PREFIX}FUNCTION"], "or")
        raise ValueError(f"{name!r} cannot be set while a run trains. You can set {choices}.")
    if getattr(value, "ndim", None) == 0:  # a tensor
        value = value.item()  # type: ignore[attr-defined]
    require_number(name, value)
    number = float(value)  # type: ignore[arg-type]
    if not is_weight and number <= 0:
        advice = _WHY_NOT_ZERO[name] if number == 0 else ""
        raise ValueError(f"{name} must be above 0, not {number:g}. {advice}".strip())
    if abs(number) >= LARGEST_REWARD:
        raise ValueError(f"{name}={number:g} is too large for a trainer's 32-bit numbers.")
    return number
