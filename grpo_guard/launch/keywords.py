"""Turns the plain values of a plan into `guard()`'s keywords, by loading the functions and objects that they name."""

import inspect
import os
import re
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import grpo_guard
from grpo_guard._core.errors import InputError
from grpo_guard._core.masking import mask_users_text
from grpo_guard.behaviors.custom import compiled
from grpo_guard.config import CALLBACK_SETTINGS
from grpo_guard.detect.registry import KINDS
from grpo_guard.launch.config_file import FUNCTION_LISTS, NAMES, expanded, require_known
from grpo_guard.launch.plan import Plan
from grpo_guard.rewards.calling import prints_to_stderr
from grpo_guard.rewards.loading import file_reference, load_object
from grpo_guard.run.settings import prepare_settings
from grpo_guard.store.files import prepare_folder

Load = Callable[[str], object]

# By their public names, as importing them loads torch.
_CALLBACK_CLASSES = {
    "evaluate": "EvalDuringTraining",
    "keep_best": "BestCheckpointKeeper",
    "early_stopping": "EarlyStopping",
}
_TRAINS_ON_IMPORT = re.compile(rb"^\w[^#\n]*\.train\(", re.MULTILINE)


class _InTheScript:
    """While validating, this stands for a function or a sink of the training script."""

    def __call__(self, *args: object, **kwargs: object) -> None: ...

    def send(self, event: object) -> None: ...


def guard_keywords(plan: Plan, load: Load = load_object) -> dict[str, Any]:
    """The keywords for one trainer. Each call makes new callbacks."""
    keywords: dict[str, object] = {"reports_dir": str(Path(plan.folder, "reports"))}
    with _searching(plan.folder), _known_as(_running_script()):
        for name, value in plan.settings.items():
            if value is not None:
                keywords[name] = _keyword(name, value, load)
    return keywords


def validate(plan: Plan, command: Sequence[str]) -> None:
    """Raise InputError for all that can be known to be wrong without the trainer. This imports the user's files."""
    os.environ.update(plan.secrets)
    scripts = {os.path.realpath(word) for word in command if word.lower().endswith(".py")}
    try:
        with prints_to_stderr(), _known_as(_stand_ins_for_scripts(command)):
            keywords = guard_keywords(plan, partial(_load_without_training, scripts))
        settings = prepare_settings(
            **{name: value for name, value in keywords.items() if name not in CALLBACK_SETTINGS}
        )
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(mask_users_text(str(error))) from None
    # Only the nearest folder that exists is tried, so that a command that trains nothing leaves no new one behind.
    folders = (settings.reports_dir, *settings.reports_dir.parents)
    prepare_folder(next(filter(Path.exists, folders)))


def _running_script() -> dict[str, ModuleType]:
    """The main module, by the name under which a check's file would import it and so run it a second time."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec is not None:
        return {spec.name: main}
    file = getattr(main, "__file__", None)
    return {Path(file).stem: main} if file else {}


def _stand_ins_for_scripts(command: Sequence[str]) -> dict[str, ModuleType]:
    """Modules that have the names of the command's scripts and of what those define, and run none of their code."""
    paths = {Path(word).stem: Path(word) for word in command if word.lower().endswith(".py")}
    for flag, word in pairwise(command):
        if flag == "-m":
            paths[word] = Path(f"{word.replace('.', '/')}.py")
    stand_ins = {}
    for name, path in paths.items():
        with suppress(OSError, SyntaxError):
            stand_ins[name] = _stand_in(name, path)
    return stand_ins


def _stand_in(name: str, path: Path) -> ModuleType:
    module = ModuleType(name)
    source = path.read_bytes()
    vars(module).update(dict.fromkeys(_names_in(source, path), _InTheScript()))
    if b"import *" in source:
        vars(module)["__getattr__"] = _any_public_name
    return module


def _any_public_name(name: str) -> _InTheScript:
    if name.startswith("__"):
        raise AttributeError(name)
    return _InTheScript()


def _names_in(source: bytes, path: Path) -> list[str]:
    names = symtable.symtable(source, path.name, "exec").get_identifiers()  # type: ignore[arg-type]
    return [name for name in names if not name.startswith("__")]


@contextmanager
def _known_as(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Meanwhile an import of these names gives these modules, unless it has been made already."""
    added = [name for name in modules if name not in sys.modules]
    sys.modules.update({name: modules[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            sys.modules.pop(name, None)


def _load_without_training(scripts: set[str], reference: str) -> object:
    """What a reference names. Importing the training script could train, so its source only has to define the name."""
    parts = file_reference(reference)
    if parts is None:
        return load_object(reference)
    file, name = parts
    path = Path(file)
    if not path.is_file():
        return load_object(reference)
    source = path.read_bytes()
    if os.path.realpath(path) not in scripts and not _TRAINS_ON_IMPORT.search(source):
        return load_object(reference)
    try:
        names = _names_in(source, path)
    except SyntaxError as error:
        raise InputError(f"Cannot import {path}: {error}.") from None
    if b"import *" not in source:
        require_known([name.partition(".")[0]], names, f"{path.name} has no")
    return _InTheScript()


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    """Modules are found in this folder. Afterwards what was added to `sys.path` comes last, and hides nothing."""
    before = list(sys.path)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path[:] = before + [entry for entry in dict.fromkeys(sys.path) if entry not in before]


def _keyword(name: str, value: object, load: Load) -> object:
    if name in FUNCTION_LISTS:
        return _objects(name, value, load)
    if name in CALLBACK_SETTINGS:
        return _callback(name, value, load)
    if name == "behaviors":
        return _behaviors(value, load)
    if name == "detectors" and isinstance(value, dict):
        return _detectors(value, load)
    if name == "stop_on" and isinstance(value, str):
        return [value]
    if name == "alerts" and isinstance(value, list):
        return [_secret(name, url) for url in value]
    if name in ("alerts", "stream_url"):
        return _secret(name, value)
    if name == "reports_dir" and not isinstance(value, str):
        raise InputError(f"reports_dir must be the name of a folder, not {value!r}.")
    return value


def _secret(name: str, value: object) -> object:
    return expanded(value, name) if isinstance(value, str) else value


def _named(setting: str, reference: object, load: Load) -> object:
    if not isinstance(reference, str):
        raise InputError(f'{setting} is given as "FILE.py:NAME", not as {reference!r:.80}.')
    try:
        return load(reference)
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None


def _objects(setting: str, references: object, load: Load) -> list[object]:
    """The functions or sinks of a setting. Each reference may name one, or a list or a dict of them."""
    objects: list[object] = []
    for reference in references if isinstance(references, list) else [references]:
        found = _named(setting, reference, load)
        if isinstance(found, Mapping):
            objects += found.values()
        elif isinstance(found, list | tuple):
            objects += found
        elif setting == "sinks" and inspect.isclass(found):
            objects.append(found())
        else:
            objects.append(found)
    return objects


def _detectors(table: dict[str, object], load: Load) -> dict[str, object]:
    detectors = {}
    for kind, rule in table.items():
        if isinstance(rule, str):
            detectors[kind] = _named(f"detectors.{kind}", rule, load)
        else:
            require_known([kind], KINDS, "There is no detector")
            detectors[kind] = rule
    return detectors


def _behaviors(given: object, load: Load) -> object:
    if isinstance(given, dict):
        for name, rule in given.items():
            if name in NAMES and not isinstance(rule, dict):
                raise InputError(
                    f"{name} is a setting, so in a TOML file put it above the first [table]. "
                    f"For a behavior of that name, write {name} = {{pattern = '...'}}."
                )
        return {name: _behavior(f"behaviors.{name}", rule, load) for name, rule in given.items()}
    if isinstance(given, list):
        return [_behavior("behaviors", rule, load) for rule in given]
    return _behavior("behaviors", given, load)


def _behavior(setting: str, rule: object, load: Load) -> object:
    """Text is a regular expression, unless it has the form FILE.py:NAME. A table says what it is."""
    if isinstance(rule, str) and file_reference(rule):
        return _named(setting, rule, load)
    if not isinstance(rule, dict):
        return rule
    if list(rule) == ["function"]:
        return _named(setting, rule["function"], load)
    if list(rule) == ["pattern"] and isinstance(rule["pattern"], str):
        return compiled(setting, rule["pattern"])
    if "question" not in rule:
        raise InputError(f"The table {setting} must hold a pattern, or a function, or a question and its judge.")
    arguments = dict(rule)
    arguments["text"] = arguments.pop("question")
    return _made(setting, grpo_guard.Question, arguments)


def _callback(setting: str, given: object, load: Load) -> object:
    kind = getattr(grpo_guard, _CALLBACK_CLASSES[setting])
    if not isinstance(given, dict):
        raise InputError(f"{setting} is a table of the arguments of {kind.__name__}. Give each as {setting}.NAME.")
    arguments = dict(given)
    if "eval_fn" in arguments:
        arguments["eval_fn"] = _named(f"{setting}.eval_fn", arguments["eval_fn"], load)
    if isinstance(arguments.get("generator"), dict):
        arguments["generator"] = _made(f"{setting}.generator", grpo_guard.TextGenerator, arguments["generator"])
    elif "generator" in arguments:
        arguments["generator"] = _named(f"{setting}.generator", arguments["generator"], load)
    if isinstance(arguments.get("generator"), _InTheScript):
        del arguments["generator"]
    return _made(setting, kind, arguments)


def _made(setting: str, kind: Callable[..., object], arguments: dict[str, object]) -> object:
    """An object built from a table of its arguments. A wrong or missing one raises InputError."""
    parameters = inspect.signature(kind).parameters
    require_known(arguments, parameters, f"{setting} has no setting")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{setting} needs {setting}.{name}.")
    if "api_key" in arguments:
        arguments = arguments | {"api_key": _secret("api_key", arguments["api_key"])}
    try:
        return kind(**arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{setting}: {error}") from None
