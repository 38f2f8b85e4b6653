"""Python runs this as it starts, since `grpo-guard run` puts this folder first in PYTHONPATH.

It runs in every Python 3 of the command, however old, and most of those never train. So it imports nothing that
Python has not loaded anyway, and leaves `sys.path` and the user's own sitecustomize as they would have been.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_TRAINER_MODULE = "transformers.trainer"
_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120


def _launch_module(name: str) -> "Any":
    """A module of the folder above, without the import of grpo_guard."""
    import importlib

    package = "_grpo_guard_launch"
    if package not in sys.modules:
        sys.modules[package] = type(sys)(package)
        sys.modules[package].__path__ = [os.path.dirname(_FOLDER)]  # noqa: PTH120
    return importlib.import_module(package + "." + name)


def _intercept(module: "ModuleType") -> None:
    try:
        _launch_module("interception").intercept(module.Trainer)
    except Exception as error:  # noqa: BLE001
        print("grpo-guard cannot guard this process:", repr(error), file=sys.stderr)


class _TrainerFinder:
    """Lets the other finders find the Trainer's module, and intercepts the class once that module has run."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != _TRAINER_MODULE or self._is_asking:
            return None
        from importlib.util import find_spec

        self._is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _InterceptingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _InterceptingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _intercept(module)


def _tell_at_exit() -> None:
    """The command's own process speaks before it ends, so that its words come before the shell's next prompt."""
    import atexit

    def tell() -> None:
        if _is_the_command():  # and no fork of it
            _launch_module("notes").tell_if_unguarded()

    atexit.register(tell)


def _is_the_command() -> bool:
    return os.environ.get("GRPO_GUARD_PID") == str(os.getpid())


def _run_users_sitecustomize() -> None:
    """The one that this file hides, if there is one. It takes this one's place in `sys.modules`."""
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


sys.path[:] = [entry for entry in sys.path if os.path.normcase(entry) != os.path.normcase(_FOLDER)]
if _TRAINER_MODULE in sys.modules:  # a .pth file has imported it
    _intercept(sys.modules[_TRAINER_MODULE])
else:
    sys.meta_path.insert(0, _TrainerFinder())
if _is_the_command():
    _tell_at_exit()
_run_users_sitecustomize()
