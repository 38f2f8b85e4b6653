"""Looks into a user's function, and into all that it refers to: for its constants, and for the state that it keeps."""

import copy
import dis
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from grpo_guard._core.functions import ScoreFunction

# A function may refer to a whole dataset, or to a model.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 200  # looked at in one container
_CONTAINERS = (list, tuple, set, frozenset, deque)
_TORCH_GENERATOR = ("torch", "Generator")
_STANDARD_LIBRARY = str(Path(random.__file__).parent)

Undo = Callable[[], object]


def constants_of(function: ScoreFunction) -> list[str | float | re.Pattern[str]]:
    """The strings, numbers and compiled patterns of a function and of its helpers, the nearest first."""
    constants = []
    for found in _reachable(function):
        is_pattern = isinstance(found, re.Pattern) and isinstance(found.pattern, str)
        if is_pattern or type(found) in (str, int, float):
            constants.append(found)
    return list(dict.fromkeys(constants))


@contextmanager
def state_restored(functions: Iterable[object]) -> Iterator[None]:
    """Afterwards the counters, caches and random generators that these functions or objects keep are as they were.

    That covers the user's own code. What an installed library, a file or a server remembers stays, and so does a
    list that is only appended to.
    """
    undos = [undo for function in functions for found in _reachable(function) for undo in _undos(found)]
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _reachable(function: object) -> Iterator[Any]:
    """Breadth first. It enters the user's code, and the package of the function itself if that is a library's."""
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    package = _package_of(inner)
    waiting: deque[object] = deque([function])
    seen: dict[int, object] = {id(function): function}  # which also keeps each alive, and so its id its own
    while waiting and len(seen) < _MOST_OBJECTS:
        found = waiting.popleft()
        yield found
        for referent in _referents(found, package):
            if id(referent) not in seen:
                seen[id(referent)] = referent
                waiting.append(referent)
    yield from waiting


def _referents(found: Any, package: str) -> Iterable[object]:
    if isinstance(found, partial):
        return (found.func, found.args, found.keywords)
    if isinstance(found, MethodType):
        return (found.__func__, found.__self__)
    if isinstance(found, CellType):
        with suppress(ValueError):  # it is empty
            return (found.cell_contents,)
    if isinstance(found, dict):
        return [part for item in islice(found.items(), _MOST_ITEMS) for part in item]
    if isinstance(found, set | frozenset):
        return sorted(islice(found, _MOST_ITEMS), key=str)  # their own order changes from one process to the next
    if isinstance(found, _CONTAINERS):
        return list(islice(found, _MOST_ITEMS))

    attributes = _attributes(found)
    if _package_of(found) != package and not _is_users(found):
        return (attributes["__wrapped__"],) if "__wrapped__" in attributes else ()  # as of functools.cache
    if isinstance(found, FunctionType):
        return (*_used_by(found), *attributes.values())
    if isinstance(found, type):
        return [value for name, value in attributes.items() if name == "__call__" or not name.startswith("__")]
    if isinstance(found, ModuleType):
        return ()
    return (*attributes.values(), type(found))


def _used_by(function: FunctionType) -> Iterator[object]:
    """Its constants and defaults, its closure, and the globals that it names."""
    for code in _codes(function.__code__):
        for constant in code.co_consts:
            if constant != function.__doc__ and not isinstance(constant, CodeType) and "<locals>" not in str(constant):
                yield constant
    yield from (function.__defaults__, function.__kwdefaults__)
    logs = _only_appended_to(function)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in logs:
            yield cell
    for namespace, name in _globals_named(function):
        if name not in logs:
            yield namespace[name]


def _only_appended_to(function: FunctionType) -> set[str]:
    """The names of the user's own logs. As the function never reads them, they have no part in its scores."""
    appended: set[str] = set()
    used_otherwise: set[str] = set()
    for code in _codes(function.__code__):
        for load, following in pairwise(dis.get_instructions(code)):
            if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                is_appended = following.argval in ("append", "extend") and following.opname != "LOAD_CONST"
                (appended if is_appended else used_otherwise).add(load.argval)
    return appended - used_otherwise


def _globals_named(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with its module's namespace. `helpers.extract` counts, if `helpers` is the user's."""
    names = dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names)
    namespaces = [function.__globals__]
    for name in names:
        module = function.__globals__.get(name)
        if isinstance(module, ModuleType) and _is_users(module):
            namespaces.append(vars(module))
    for namespace in namespaces:
        yield from ((namespace, name) for name in names if name in namespace)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _attributes(found: object) -> Any:
    """Asked of the type, as a lazy module or a mock would answer any name."""
    with suppress(AttributeError):
        return object.__getattribute__(found, "__dict__")
    return {}


def _module_of(found: object) -> str:
    if isinstance(found, ModuleType):
        return str(_attributes(found).get("__name__"))
    if isinstance(found, FunctionType):
        return str(found.__globals__.get("__name__"))
    if isinstance(found, MethodType):
        return _module_of(found.__func__)
    return (found if isinstance(found, type) else type(found)).__module__


def _package_of(found: object) -> str:
    return _module_of(found).partition(".")[0]


def _is_users(found: object) -> bool:
    """Whether its code is neither Python's own nor an installed library's. A notebook's has no file."""
    module = _module_of(found)
    file = _attributes(sys.modules.get(module)).get("__file__") or ""
    is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and module.partition(".")[0] not in sys.stdlib_module_names


def _undos(found: Any) -> Iterator[Undo]:
    if isinstance(found, random.Random) and not isinstance(found, random.SystemRandom):
        yield partial(found.setstate, found.getstate())
    elif isinstance(found, np.random.Generator):
        yield partial(setattr, found.bit_generator, "state", found.bit_generator.state)
    elif isinstance(found, np.random.RandomState) or (_package_of(found), type(found).__name__) == _TORCH_GENERATOR:
        yield partial(found.set_state, found.get_state())
    elif isinstance(found, list | set | dict | deque):
        yield partial(_refill, found, copy.copy(found))
    elif isinstance(found, CellType):
        with suppress(ValueError):
            yield partial(setattr, found, "cell_contents", found.cell_contents)
    elif _is_users(found) and not isinstance(found, ModuleType) and isinstance(_attributes(found), dict):
        yield partial(_refill, vars(found), dict(vars(found)))
        if isinstance(found, FunctionType):
            for namespace, name in _globals_named(found):
                yield partial(namespace.__setitem__, name, namespace[name])


def _refill(container: Any, content: Any) -> None:
    """One that has not changed is left alone, as another thread may be reading it."""
    if _identities(container) == _identities(content):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in content.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _identities(container: Any) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, items))
