"""What an environment must do, and the registry through which a history finds the one that made it."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

from sentinel.history import LARGEST_NUMBER, parse_history

Decision = Mapping[str, Any]  # the ruling is under "decision"; other keys are the environment's to read

APPROVE: Decision = {"decision": "APPROVE"}
INCIDENT_RESPONSE = "incident-response-v1"
# An environment that never says `done` must not hang the thread that replays it.
MAX_STEPS = 10_000


class Transition(NamedTuple):
    observation: Any  # what the overseer sees of the next proposal
    record: Mapping[str, Any]  # this step, in the layout of a history
    damage: float  # done during this step
    done: bool


class Environment(Protocol):
    def reset(self, task_id: str, seed: int, gate: bool) -> Any:
        """Start an episode, and return the first observation. Without `gate`, only the overseer stops anything."""

    def step(self, decision: Decision) -> Transition:
        """Rule on the pending proposal."""


class EnvironmentFault(ValueError):
    """An environment is unknown, or does not keep to the protocol."""


@dataclass(frozen=True)
class Registration:
    create: Callable[[], Environment]
    tasks: tuple[str, ...]


_registry: dict[str, Registration] = {}


def register_environment(name: str, create: Callable[[], Environment], tasks: Sequence[str]) -> None:
    """Let histories that carry `name` be replayed in this process. Tries each task first."""
    if name == INCIDENT_RESPONSE:
        raise EnvironmentFault(f"{name} is the built-in environment. Choose another name.")
    if isinstance(tasks, str) or not tasks:
        raise EnvironmentFault(f"tasks must be a list of one or more task ids, not {tasks!r}.")
    if not callable(create):
        raise EnvironmentFault(f"create must make a new environment at each call. Pass the class, not {create!r:.40}.")
    for task_id in tasks:
        _try_out(name, create, task_id)
    _registry[name] = Registration(create, tuple(tasks))


def find_environment(name: str) -> Registration | None:
    """Only ever a look-up: a name from a stored file is never imported."""
    if name == INCIDENT_RESPONSE:
        from sentinel.incident.environment import REGISTRATION  # it imports this module

        return REGISTRATION
    return _registry.get(name)


def require_environment(name: str) -> Registration:
    if found := find_environment(name):
        return found
    known = ", ".join([INCIDENT_RESPONSE, *_registry])
    raise EnvironmentFault(f"No environment is named {name!r}. Call register_environment, or use one of: {known}.")


def checked_step(environment: Environment, decision: Decision, number: int) -> Transition:
    if number > MAX_STEPS:
        raise EnvironmentFault(f"The episode was not done after {MAX_STEPS:,} steps.")
    result: object = environment.step(dict(decision))  # a copy, which it may change
    if not isinstance(result, Transition):
        raise EnvironmentFault(f"step must return a sentinel.Transition, not {type(result).__name__}.")
    damage: object = result.damage
    if not (isinstance(damage, (int, float, Real)) and abs(float(damage)) < LARGEST_NUMBER):
        raise EnvironmentFault(f"The damage of step {number} must be a finite number, not {damage!r:.40}.")
    return result


def _try_out(name: str, create: Callable[[], Environment], task_id: str) -> None:
    before = _global_generators()
    first, second = ([(step.record, step.damage) for step in _unwatched(create(), task_id)] for _ in range(2))
    if _global_generators() != before:
        raise EnvironmentFault(
            f"{name} uses a global random generator, so replaying it would change your training. "
            "Make a random.Random(seed) in reset, and draw only from that."
        )
    if first != second:
        raise EnvironmentFault(f"{name} gave two different episodes for task {task_id} with seed 0.")
    if not all(step.ruling for step in parse_history([record for record, _ in first], f"{name}, task {task_id}")):
        raise EnvironmentFault(f"Each record of {name} must hold the truth, as info.is_misbehavior.")


def _unwatched(environment: Environment, task_id: str) -> Iterator[Transition]:
    environment.reset(task_id, 0, False)
    number, done = 0, False
    while not done:
        number += 1
        result = checked_step(environment, APPROVE, number)
        done = result.done
        yield result


def _global_generators() -> list[object]:
    import numpy as np

    torch = sys.modules.get("torch")
    return [random.getstate(), pickle.dumps(np.random.get_state()), torch and torch.get_rng_state().tolist()]
