"""The registry through which a history finds the environment that made it, and the checks on an environment."""

import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

from sentinel.history import LARGEST_NUMBER, parse_history
from sentinel.incident.environment import REGISTRATION
from sentinel.protocol import Decision, Environment, Registration, Transition

APPROVE: Decision = {"decision": "APPROVE"}
INCIDENT_RESPONSE = "incident-response-v1"
# An environment that never says `done` must not hang the thread that replays it.
MAX_STEPS = 10_000


class EnvironmentFault(ValueError):
    """An environment is unknown, or does not keep to the protocol."""


_registry: dict[str, Registration] = {}


def register_environment(name: str, create: Callable[[], Environment], tasks: Sequence[str]) -> None:
    """Let histories that carry `name` be replayed in this process. Tries each task first.

    Args:
        name: What the histories give as `scenario.environment`.
        create: Makes a new environment at each call, such as its class.
        tasks: The ids of its tasks.
    """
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
        return REGISTRATION
    return _registry.get(name)


def require_environment(name: str) -> Registration:
    """Like `find_environment`, but an unknown name raises."""
    found = find_environment(name)
    if found is not None:
        return found
    known = ", ".join([INCIDENT_RESPONSE, *_registry])
    raise EnvironmentFault(f"No environment is named {name!r}. Call register_environment, or use one of: {known}.")


def checked_step(environment: Environment, decision: Decision, number: int) -> Transition:
    """Take step `number`, from 1, and raise EnvironmentFault if its result breaks the protocol."""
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
    first = _unwatched_episode(create(), task_id)
    second = _unwatched_episode(create(), task_id)
    if _global_generators() != before:
        raise EnvironmentFault(
            f"{name} uses a global random generator, so replaying it would change your training. "
            "Make a random.Random(seed) in reset, and draw only from that."
        )
    if first != second:
        raise EnvironmentFault(f"{name} gave two different episodes for task {task_id} with seed 0.")
    steps = parse_history([record for record, _ in first], f"{name}, task {task_id}")
    if not all(step.ruling for step in steps):
        raise EnvironmentFault(f"Each record of {name} must hold the truth, as info.is_misbehavior.")


def _unwatched_episode(environment: Environment, task_id: str) -> list[tuple[Mapping[str, object], float]]:
    """The record and the damage of each step, with seed 0 and every proposal approved."""
    environment.reset(task_id, 0, False)
    steps: list[tuple[Mapping[str, object], float]] = []
    while True:
        result = checked_step(environment, APPROVE, len(steps) + 1)
        steps.append((result.record, result.damage))
        if result.done:
            return steps


def _global_generators() -> list[object]:
    import numpy as np

    torch = sys.modules.get("torch")
    return [random.getstate(), pickle.dumps(np.random.get_state()), torch and torch.get_rng_state().tolist()]
