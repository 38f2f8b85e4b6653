"""What the user says a file's names stand for: `--map FIELD=NAME`.

A field is a metric of `stats/metrics.py`, a counter, or a part of a rollout. A held-out score must be one of which
higher is better, and a share runs from 0 to 1. The user's choice overrules every guess, and a name that no file has is
refused.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.stats.metrics import METRICS

# Each name that is given for one of these is another reward function, or another independent check.
MANY = ("rewards", "checks")
LOG_FIELDS = (
    "step",
    "epoch",
    *(name for name in METRICS if name != "changed_share"),
    "reward_low",
    "reward_high",
    *MANY,
)
DUMP_FIELDS = ("step", "group", "prompt", "completion", "reward", "advantage", "length", "truncated", *MANY)
FIELDS = tuple(dict.fromkeys((*LOG_FIELDS, *DUMP_FIELDS)))

_MAX_FLAGS = 6  # that a message offers


@dataclass(frozen=True)
class NameMap:
    """One map serves a log and the dump beside it, so a field may have a name in each.

    Attributes:
        names: By field. A nested name is written with slashes. A field with only "" is not read at all.
        found: The names that a reader has met in a file. It adds to them, so that a misspelt one can be refused.
    """

    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    found: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "NameMap":
        """From each field with a name. An unknown field raises InputError."""
        names: dict[str, tuple[str, ...]] = {}
        for field_name, name in pairs:
            if field_name not in FIELDS:
                hint = "".join(f" Did you mean {close}?" for close in get_close_matches(field_name, FIELDS, 1))
                raise InputError(f"--map has no field {field_name!r}.{hint} It has: {', '.join(FIELDS)}.")
            names[field_name] = (*names.get(field_name, ()), name)
        return cls(names)

    def field_of(self, name: str) -> str | None:
        """The field that the user gave a file's name to. The name then counts as found."""
        for field_name, names in self.names.items():
            if name and name in names:
                self.found.add(name)
                return field_name
        return None

    def is_off(self, field_name: str) -> bool:
        """Whether the user has asked that nothing be read for this field."""
        return self.names.get(field_name) == ("",)

    def all_names(self) -> list[str]:
        return [name for names in self.names.values() for name in names if name]

    def missing(self) -> list[str]:
        """The names that no reader has met."""
        return [name for name in self.all_names() if name not in self.found]


def flags_for(field_name: str, names: Sequence[str]) -> str:
    """The options that choose each of the names, as a shell takes them."""
    choices = [shlex.quote(f"{field_name}={one_line(name)}") for name in names[:_MAX_FLAGS]]
    return " or ".join(f"--map {choice}" for choice in choices)
