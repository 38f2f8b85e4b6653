"""The one model of the guard's settings. `guard()`, `guard_loop()` and a stored run all give one of these."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from grpo_guard._core.functions import ScoreFunction, as_functions, by_name
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.validation import require_choice, require_count, require_number
from grpo_guard.records import Hook, Sink

CONTROLLERS = ("band", "proportional", "pi")
# Wide, since the beta that holds a given KL varies a thousandfold between tasks.
MIN_BETA = 1e-3
MAX_BETA = 10.0
# Some millions of rollouts of ordinary length, and little beside one checkpoint.
TEXT_BUDGET_GB = 2.0

# These say where the results go. They are not stored with a run, as their URLs are secrets.
_NOT_STORED = ("reports_dir", "stream_url", "alerts", "terminal", "metrics_file", "csv", "sinks", "hooks")


@dataclass(frozen=True)
class UserBehavior:
    """One of the user's behaviors, as `behaviors/custom.py` has checked it."""

    name: str
    description: str
    pattern: str | None = None  # of a regular expression
    flags: int = 0
    max_calls: int | None = None  # of a question
    rule: object = field(default=None, repr=False)  # the function or the question, which a stored run lacks

    def stored(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "rule"}


@dataclass(frozen=True)
class GuardSettings:
    """Validated settings, under the names of `guard()`'s keywords, which documents each.

    Wrong values raise here. Whether the names in `detectors` and `stop_on` exist is for the detectors' registry to
    say, and whether a trainer can honour a setting is for its adapter.
    """

    reports_dir: Path = Path("reports")
    target_kl: float | None = None
    controller: str = "pi"
    beta_range: tuple[float, float] | None = None
    rollback: str | None = None
    max_rollbacks: int = 3
    dry_run: bool = False
    reward_range: tuple[float, float] | None = None
    group_by: str | None = None
    keep_text: bool | None = None
    text_budget_gb: float = TEXT_BUDGET_GB
    audit_budget: float = 0.01
    audit_scorers: tuple[ScoreFunction, ...] = ()
    checks: tuple[ScoreFunction, ...] = ()
    check_samples: int = 32
    behaviors: tuple[UserBehavior, ...] = ()
    detectors: Mapping[str, Any] = field(default_factory=dict)
    stop_on: Collection[str] = ()
    stream_url: str | None = field(default=None, repr=False)
    alerts: Sequence[str] | str = field(default=(), repr=False)
    terminal: bool = False
    metrics_file: bool = True
    csv: bool = False
    sinks: Sequence[Sink] = ()
    hooks: tuple[Hook, ...] = ()  # in the order in which they run

    def __post_init__(self) -> None:
        for name in ("dry_run", "terminal", "metrics_file", "csv"):
            require_choice(name, getattr(self, name), (False, True))
        self._validate_control()
        self._validate_rollouts()
        self._validate_outputs()

    @classmethod
    def from_keywords(
        cls,
        *,
        reports_dir: str | os.PathLike[str] = "reports",
        rollback: bool | str | None = False,
        checks: object = (),
        audit_scorers: object = (),
        detectors: Mapping[str, Any] | None = None,
        hooks: Sequence[Hook | tuple[float, Hook]] = (),
        **others: Any,
    ) -> "GuardSettings":
        """Takes the short forms that users write, such as `rollback=True` or one check without a list."""
        if rollback is True:
            rollback = "checkpoint"
        return cls(
            reports_dir=Path(reports_dir).expanduser().absolute(),
            rollback=rollback or None,
            checks=as_functions("checks", checks),
            audit_scorers=as_functions("audit_scorers", audit_scorers),
            detectors={} if detectors is None else detectors,
            hooks=_by_priority(hooks),
            **others,
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "GuardSettings":
        """The reverse of `stored`, as far as it goes: of a user's functions only the names were kept."""
        known = {name: stored[name] for name in _STORED_NAMES if stored.get(name) is not None}
        for name in ("checks", "audit_scorers"):
            known[name] = tuple(map(_absent_function, known.get(name, ())))
        known["behaviors"] = _stored_behaviors(known.get("behaviors", ()))
        if not isinstance(known.get("detectors", {}), Mapping):
            raise ValueError(f"detectors must be a dict, not {type(known['detectors']).__name__}.")
        return cls(**known)

    def stored(self) -> dict[str, Any]:
        """The settings as `run.json` holds them."""
        stored = {name: to_plain(getattr(self, name)) for name in _STORED_NAMES if name != "behaviors"}
        stored["checks"] = list(by_name(self.checks))
        stored["audit_scorers"] = list(by_name(self.audit_scorers))
        if self.behaviors:
            stored["behaviors"] = [behavior.stored() for behavior in self.behaviors]
        return stored

    @property
    def intervenes(self) -> bool:
        """Whether the guard may stop a blow-up or roll back, and so must keep a good checkpoint within reach."""
        return bool(self.target_kl or self.rollback) and not self.dry_run

    def beta_bounds(self, beta: float) -> tuple[float, float]:
        """The range within which beta is steered. By default it always includes `beta`, the trainer's own."""
        low, high = self.beta_range or (min(MIN_BETA, beta / 10), max(MAX_BETA, beta))
        if not low <= beta <= high:
            raise ValueError(f"The trainer's beta, {beta:g}, is outside beta_range ({low:g}, {high:g}).")
        return low, high

    def _validate_control(self) -> None:
        if self.target_kl is not None:
            require_number("target_kl", self.target_kl, above=0)
        require_choice("controller", self.controller, CONTROLLERS)
        if self.beta_range is not None:
            _require_pair("beta_range", self.beta_range)
            require_number("The low end of beta_range", self.beta_range[0], above=0)
            require_number("The high end of beta_range", self.beta_range[1], at_least=self.beta_range[0])
        if self.target_kl is None and (self.beta_range is not None or self.controller != "pi"):
            raise ValueError("controller and beta_range say how to reach target_kl, so they need a target_kl.")
        require_choice("rollback", self.rollback, (None, "checkpoint", "memory"))
        require_count("max_rollbacks", self.max_rollbacks, at_least=1)

    def _validate_rollouts(self) -> None:
        require_choice("keep_text", self.keep_text, (None, False, True))
        require_number("text_budget_gb", self.text_budget_gb, above=0)
        if self.keep_text is not None and self.text_budget_gb != TEXT_BUDGET_GB:
            kept = "all of it" if self.keep_text else "none"
            raise ValueError(f"text_budget_gb bounds the text, but keep_text={self.keep_text} keeps {kept}. Give one.")
        if self.reward_range is not None:
            _require_pair("reward_range", self.reward_range)
            require_number("The low end of reward_range", self.reward_range[0])
            require_number("The high end of reward_range", self.reward_range[1], above=self.reward_range[0])
        if not isinstance(self.group_by, str | None):
            raise ValueError(f"group_by must be the name of a dataset column, not {self.group_by!r}.")
        require_number("audit_budget", self.audit_budget, at_least=0)
        if self.audit_budget > 1:
            raise ValueError(f"audit_budget is a share of the rollouts, such as 0.01, not {self.audit_budget!r}.")
        if self.audit_scorers and not self.audit_budget:
            raise ValueError("audit_scorers choose audit samples, so they need an audit_budget above 0.")
        require_count("check_samples", self.check_samples, at_least=1)

    def _validate_outputs(self) -> None:
        if self.csv and not self.metrics_file:
            raise ValueError(
                "The CSV is made from the JSON Lines file, so csv=True needs metrics_file=True, "
                "or in a SinkCallback a metrics_dir."
            )
        is_list = isinstance(self.sinks, list | tuple)
        if not is_list or not all(callable(getattr(sink, "send", None)) for sink in self.sinks):
            raise ValueError("sinks must be a list of objects with a send(event) method.")


SETTING_NAMES = tuple(setting.name for setting in fields(GuardSettings))
# `guard()` also takes these, which are callbacks of a trainer and no part of the model above.
CALLBACK_SETTINGS = ("evaluate", "keep_best", "early_stopping")
_STORED_NAMES = tuple(name for name in SETTING_NAMES if name not in _NOT_STORED)


def _require_pair(name: str, value: object) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be (lowest, highest), not {value!r}.")


def _by_priority(hooks: Sequence[Hook | tuple[float, Hook]]) -> tuple[Hook, ...]:
    """The hooks in the order in which they run: the lowest priority first, and equals as they were given."""
    wrong = ValueError("hooks must be a list of functions of one event, each alone or as (priority, function).")
    if hooks and not isinstance(hooks, list):
        raise wrong
    ranked = []
    for hook in hooks or ():
        pair = hook if isinstance(hook, tuple) else (0, hook)
        if len(pair) != 2 or not isinstance(pair[0], int | float) or not callable(pair[1]):
            raise wrong
        ranked.append(pair)
    return tuple(hook for _, hook in sorted(ranked, key=lambda pair: pair[0]))


def _stored_behaviors(rows: Any) -> tuple[UserBehavior, ...]:
    """The user's behaviors as `run.json` holds them, without their functions."""
    try:
        return tuple(UserBehavior(**row) for row in rows)
    except TypeError:
        raise ValueError("behaviors must be a list of objects, each with a name and a description.") from None


def _absent_function(name: object) -> Callable[..., object]:
    """A stand-in that has the name of a stored run's function, and raises if it is called."""

    def absent(**_: object) -> object:
        raise LookupError(f"A stored run holds only the name of {name}.")

    absent.__name__ = str(name)
    return absent
