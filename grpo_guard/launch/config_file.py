"""Reads the settings of `run` from a TOML file and from `--set`.

They are those of `guard()`, at the top of the file or under `[tool.grpo-guard]`.

- A function, a sink or a list of them is `FILE.py:NAME` or `module:NAME`. For a behavior the second form is `{ function
  = "module:NAME" }`, since other text is a regular expression.
- A path counts from the file's folder, or with `--set` from the working directory. An input that is not beside the file
  is looked for in the working directory.
- `${NAME}` in `alerts`, `stream_url` or an `api_key` reads that environment variable.
- A repeated `--set` makes a list, and `none` restores the default.
"""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date, time
from difflib import get_close_matches
from io import BytesIO
from pathlib import Path
from typing import Any

import tomli

from grpo_guard._core.decoding import open_text
from grpo_guard._core.errors import InputError
from grpo_guard.config import CALLBACK_SETTINGS, SETTING_NAMES
from grpo_guard.launch.plan import Plan
from grpo_guard.rewards.loading import file_reference

NAMES = (*SETTING_NAMES, *CALLBACK_SETTINGS)

FUNCTION_LISTS = ("checks", "audit_scorers", "hooks", "sinks")
_LISTS = (*FUNCTION_LISTS, "stop_on", "alerts")
_RANGES = ("beta_range", "reward_range")
# These are keys at any depth. Those of _TEXTS are text even where they look like a number.
_OUTPUT_PATHS = ("reports_dir", "out_dir", "cache")
_SECRETS = ("alerts", "stream_url", "api_key")
_TEXTS = ("reports_dir", "out_dir", "data_file", "group_by", "metric", "model", "stream_url", "api_key")
# The tables under which people put all the settings, as in pyproject.toml.
_OWN_TABLES = ("grpo-guard", "grpo_guard", "guard")

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def read_plan(config: Path | None, assignments: Sequence[str]) -> Plan:
    """The file's settings, with those of `--set` over them. A mistake in their form raises InputError."""
    settings: dict[str, Any] = {}
    if config is not None:
        config = config.expanduser()
        settings = _anchored(_read_file(config), "", config.absolute().parent)
    _merge(settings, _anchored(_read_assignments(assignments), "", Path.cwd()))
    secrets: dict[str, str] = {}
    return Plan(_without_secrets(settings, "", secrets), str(Path.cwd()), secrets)


def require_known(names: Iterable[str], known: Collection[str], lead: str) -> None:
    """Raise InputError for the first name that is not known, with the one that was probably meant.

    `lead` is what the message has before the name.
    """
    for name in names:
        if name in known:
            continue
        close = get_close_matches(name.lower(), known, 1) or [other for other in known if other.startswith(name)]
        advice = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(sorted(known))}."
        if name in NAMES:
            advice = "In a TOML file, put it above the first [table]."
        raise InputError(f"{lead} {name!r}. {advice}")


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise InputError(
            f"--config takes a TOML file of the guard's settings. If {path} is the command's, put it after --."
        )
    try:
        text = open_text(BytesIO(path.read_bytes())).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        table = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_toml_advice(text, str(error))}") from None

    if "tool" in table:  # the rest of such a file is other tools'
        tools = table["tool"] if isinstance(table["tool"], dict) else {}
        table = {name: tools[name] for name in _OWN_TABLES if name in tools}
        if not table:
            raise InputError(f"{path} has no [tool.grpo-guard] table.")
    for name in _OWN_TABLES:
        if isinstance(table.get(name), dict):
            _merge(table, table.pop(name))
    settings = {name.replace("-", "_"): value for name, value in table.items()}
    if len(settings) < len(table):
        raise InputError(f"{path} gives a setting twice, once with - and once with _.")
    try:
        require_known(settings, NAMES, "There is no setting")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return settings


def _toml_advice(text: str, error: str) -> str:
    """The likely cure. The line is not quoted, as it may hold a secret."""
    place = re.search(r"line (\d+)", error)
    line = text.rstrip().rpartition("\n")[2]  # an error that names no line is at the file's end
    if place:
        line = text.split("\n")[int(place[1]) - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " That line has curly quotes. Use straight ones."
    if "\u00a0" in line:
        return " That line has a no-break space. Use a plain one."
    if "\\" in line:
        return " Put text with backslashes in single quotes."
    if re.search(r"=\s*(True|False|None)\b", line):
        return " TOML has true and false in small letters, and no None: leave such a setting out."
    return ' Write a setting as target_kl = 0.05, with text in "quotes" and a list in [brackets].'


def _read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        keys = [key.strip() for key in name.split(".")]
        if not equals or not all(keys) or not re.fullmatch(r"[\w-]+", keys[0]):
            start = re.split(r"[^\w.-]", assignment)[0]  # the rest may be a secret
            raise InputError(f"--set takes NAME=VALUE, such as target_kl=0.05, and the one with {start!r} is not.")
        keys[0] = keys[0].replace("-", "_")
        require_known(keys[:1], NAMES, "There is no setting")
        if not text.strip():
            raise InputError(f"--set {name}= has no value.")
        value = _value(keys, text)
        if len(keys) == 1 and keys[0] in _LISTS and value:
            value = [*(settings.get(keys[0]) or ()), *value]
        for key in reversed(keys):
            value = {key: value}
        _merge(settings, value)
    return settings


def _value(keys: Sequence[str], text: str) -> Any:
    """A value as it is typed in a shell, which has taken its quotes away."""
    name = keys[-1]
    if keys[0] == "behaviors" and (len(keys) == 2 or name == "pattern"):  # a regular expression can look like anything
        return text
    text = text.strip()
    if text.lower() in _WORDS and (name not in _TEXTS or _WORDS[text.lower()] is None):
        word = _WORDS[text.lower()]
        return [] if name in _LISTS and not word else word
    value = _scalar(text)
    if name in _TEXTS:
        return value if isinstance(value, str) else text
    if isinstance(value, list) or name not in (*_LISTS, *_RANGES):
        return value
    items = str(value).strip("[]()")
    if name in _RANGES:
        return [_scalar(item.strip()) for item in re.split("[,:]", items)]
    if name == "alerts":  # an address may hold commas
        return [items]
    return [item.strip(" '\"") for item in items.split(",") if item.strip()]


def _scalar(text: str) -> object:
    """The number, list or quoted text that this spells, and otherwise the text as it is."""
    with suppress(tomli.TOMLDecodeError):
        # Without this a value would end at a #, and lose the rest.
        values = tomli.loads(f"values = [{text}]")["values"]
        if len(values) == 1:
            return values[0]
    with suppress(ValueError):
        return float(text)  # TOML refuses .05
    return text


def _merge(settings: dict[str, Any], more: dict[str, Any]) -> None:
    for name, value in more.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            _merge(settings[name], value)
        else:
            settings[name] = value


def _key_in(table: str, name: str) -> str:
    """The key by which a table's value is known as a path, a secret or neither.

    In `behaviors` and `detectors` the user chooses the names, so there `api_key` is one like any other.
    """
    return f"{table}.{name}" if table in ("behaviors", "detectors") else name


def _anchored(value: Any, key: str, folder: Path) -> Any:
    """The value with each path in it absolute, as the command may change its working directory."""
    if isinstance(value, dict):
        return {name: _anchored(item, _key_in(key, name), folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, key, folder) for item in value]
    if isinstance(value, date | time):
        raise InputError(f"{key} cannot be a date or a time. Put it in quotes.")
    if not isinstance(value, str) or key in _SECRETS:
        return value
    if re.search("[\b\f]", value) or (key in _TEXTS and not value.isprintable()):
        raise InputError(f"{key} holds a control character. Put text with backslashes in single quotes.")
    if key in _OUTPUT_PATHS:
        return str(folder / Path(value).expanduser())
    if key == "data_file":
        return _existing(value, folder)
    reference = file_reference(value.strip())
    if reference and key != "pattern":
        file, name = reference
        return f"{_existing(file, folder)}:{name}"
    return value


def _existing(name: str, folder: Path) -> str:
    """A file in the folder, or else in the working directory."""
    path = Path(name).expanduser()
    if path.exists() and not (folder / path).exists():
        return str(path.absolute())
    return str(folder / path)


def _without_secrets(value: Any, key: str, secrets: dict[str, str]) -> Any:
    """The value with `${NAME}` for each secret, which goes into `secrets` under that name."""
    if isinstance(value, dict):
        return {name: _without_secrets(item, _key_in(key, name), secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key, secrets) for item in value]
    if not isinstance(value, str) or key not in _SECRETS:
        return value
    name = f"GRPO_GUARD_SECRET_{len(secrets) + 1}"
    secrets[name] = expanded(value, key)
    return f"${{{name}}}"


def expanded(text: str, key: str) -> str:
    """The text of a secret setting, with the value of each variable that it names as `${NAME}`."""
    for name in _VARIABLE.findall(text):
        if not os.environ.get(name):
            raise InputError(f"{key} needs the environment variable {name}, which is not set.")
    return _VARIABLE.sub(lambda match: os.environ[match[1]], text)
