"""Finds the functions that a user names as `FILE.py:NAME` or `module:NAME`. Their file is imported, and so is run."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction, as_functions, distinct, name_of
from grpo_guard.rewards.calling import describe_error, exit_as_error

_NAMES_SHOWN = 12


def load_functions(references: Iterable[str]) -> dict[str, ScoreFunction]:
    """The functions by name, in the order given. Whatever goes wrong raises InputError.

    Args:
        references: Each `FILE.py:NAME` or `module:NAME`. NAME may have dots, and may hold a list or a dict of
            functions. A file is imported once, however often it is named.
    """
    modules: dict[str, ModuleType] = {}
    named: list[tuple[str, ScoreFunction]] = []
    for reference in references:
        source, name = _split_reference(reference)
        is_file = _is_file_name(source)
        key = str(Path(source).expanduser().resolve()) if is_file else source
        if key not in modules:
            modules[key] = _import_file(source, Path(key)) if is_file else _import_module(source)
        named += _functions(reference, name, _look_up(modules[key], source, name))
    names = distinct([name for name, _ in named])
    return {name: function for name, (_, function) in zip(names, named, strict=True)}


def load_object(reference: str) -> object:
    """Whatever `FILE.py:NAME` or `module:NAME` names. A file that this process has run already is not run again."""
    source, name = _split_reference(reference)
    if not _is_file_name(source):
        return _look_up(_import_module(source), source, name)
    path = Path(source).expanduser().resolve()
    for module in list(sys.modules.values()):
        file = inspect.getattr_static(module, "__file__", None)  # a lazy module must not be woken
        if isinstance(file, str) and Path(file).name == Path(source).name and Path(file).resolve() == path:
            return _look_up(module, source, name)
    return _look_up(_import_file(source, path), source, name)


def _split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it. The last colon parts them, as a Windows path has one of its own."""
    source, _, name = reference.rpartition(":")
    is_source = _is_file_name(source) or _is_dotted_name(source)
    if not is_source or not _is_dotted_name(name) or _is_file_name(reference):
        raise InputError(
            f"A function is given as FILE.py:NAME or module:NAME, such as rewards.py:accuracy, not as {reference}."
        )
    return source, name


def file_reference(text: str) -> tuple[str, str] | None:
    """The file and the name of a `FILE.py:NAME`. None for any other text, a `module:NAME` too."""
    try:
        source, name = _split_reference(text)
    except InputError:
        return None
    if not _is_file_name(source):
        return None
    return source, name


def _is_file_name(text: str) -> bool:
    return text.lower().endswith(".py")


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _import_module(name: str) -> ModuleType:
    _search_in(Path.cwd())
    with _importing(name):
        return import_module(name)


def _import_file(shown: str, path: Path) -> ModuleType:
    """It can import its neighbours as a script does, and in a package also as a module of that package does."""
    if not path.is_file():
        raise InputError(f"There is no file {shown}.")
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    for folder in (Path.cwd(), path.parent, root):
        _search_in(folder)

    with _importing(shown):
        name = ".".join((*packages, path.stem.replace(".", "_")))
        while _is_another_module(name, path):
            name += "_"
        spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)  # dataclasses and pickle look for it there
        # Not from cached bytecode, which misses an edit that keeps the size and is made within the second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _is_another_module(name: str, path: Path) -> bool:
    """Whether this name would hide a module from the code that imports it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) != str(path)
    spec = find_spec(name)
    return spec is not None and spec.origin != str(path)


def _search_in(folder: Path) -> None:
    """For good, since a function may import only when it is called."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


@contextmanager
def _importing(shown: str) -> Iterator[None]:
    """A file that parses its command line must not be handed ours."""
    arguments, sys.argv = sys.argv, [shown]
    try:
        with exit_as_error():
            yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {shown}: {describe_error(error)}. It is imported by {sys.executable}, "
            "so run grpo-guard where what it needs is installed."
        ) from None
    except Exception as error:  # noqa: BLE001
        advice = ""
        if not isinstance(error, SyntaxError):
            advice = ' The whole file is run, so put what only a script should do under if __name__ == "__main__".'
        raise InputError(f"Cannot import {shown}: {describe_error(error)}.{advice}") from None
    finally:
        sys.argv = arguments


def _look_up(module: ModuleType, source: str, name: str) -> object:
    found: object = module
    for part in name.split("."):
        with _importing(source):  # a lazy module imports only now
            holder, found = found, getattr(found, part, None)
        if found is None:
            raise InputError(f"{source} has no {name}.{_what_it_has(holder, part)}")
    return found


def _what_it_has(holder: object, wanted: str) -> str:
    members = getattr(holder, "__dict__", {})
    names = [name for name, value in members.items() if inspect.isfunction(value) and not name.startswith("_")]
    close = get_close_matches(wanted, names, 1)
    if close:
        return f" Did you mean {close[0]}?"
    if not names:
        return ""
    return f" Its functions are: {', '.join(names[:_NAMES_SHOWN])}."


def _functions(reference: str, name: str, found: object) -> list[tuple[str, ScoreFunction]]:
    """One function goes by the name that it was asked for, and those of a list by their own."""
    try:
        functions = as_functions(reference, list(found.values()) if isinstance(found, Mapping) else found)
    except TypeError:
        functions = ()
    if not functions:
        kind = "class" if inspect.isclass(found) else type(found).__name__
        raise InputError(f"{reference} must be a function or a list of functions, and this {kind} is neither.")
    if isinstance(found, Mapping):
        return list(zip(map(str, found), functions, strict=True))
    if isinstance(found, list | tuple):
        return [(name_of(function), function) for function in functions]
    return [(name.rpartition(".")[2], functions[0])]
