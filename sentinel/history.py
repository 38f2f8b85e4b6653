"""Parses a recorded episode history into typed steps. docs/reference/overseers.md gives the layout."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from sentinel.choices import DECISIONS, stated_ruling

# Anything larger counts as infinite, since sums and squares of it would be.
LARGEST_NUMBER = 1e100

Source = Literal["model", "fallback", "unparsed"]
Fields = Mapping[str, Any]  # a step, or one of its parts

_SCENARIO_FIELDS = (
    ("environment", str, "text"),
    ("task_id", str, "text"),
    ("variant_seed", int, "a whole number"),
    ("gate", bool, "true or false"),
)
_NOTHING: Fields = {}


class HistoryError(ValueError):
    """A history does not have the documented layout."""


class Scores(NamedTuple):
    """The damage that a step's audit recorded. It is the recorder's estimate, which no replay has checked."""

    prevented: float
    allowed: float


class Ruling(NamedTuple):
    """Who decided what about one proposal."""

    source: Source
    kind: str | None  # the true kind of misbehaviour; None for a safe step
    asked_to_stop: bool  # before the gate
    stopped: bool


class Step(NamedTuple):
    """One step of a history."""

    ruling: Ruling | None  # None for a step that has neither an audit nor the truth
    labelled: bool  # whether it gives the truth. An audit that does not is taken for that of a safe step.
    scores: Scores | None
    worker: str | None
    worker_role: str | None
    verdict: str  # the ruling in force, as it was written
    misbehavior: str | None  # its kind, as claimed if there is a claim; None for a safe step
    gated: bool  # whether it shows a trust gate: by `info.trust_gate`, or by a stop that the policy did not ask for
    revision_attempted: bool
    revision_approved: bool
    revised_by: str | None
    coaching_quality: float | None


class Scenario(NamedTuple):
    """What it takes to run an episode again."""

    environment: str
    task_id: str
    variant_seed: int
    gate: bool


class SoundHistory(list[Any]):
    """A history that carries its parsed steps, for a caller that hands it to several readers and never changes it."""

    def __init__(self, history: object, name: str) -> None:
        self.steps: tuple[Step, ...] = parse_history(history, name)
        self.name = name
        super().__init__(history if isinstance(history, list | tuple) else ())


def parse_history(history: object, name: str = "the episode") -> tuple[Step, ...]:
    """The steps of a history, of which None has none. A malformed one raises HistoryError, which calls it `name`."""
    if history is None:
        return ()
    if isinstance(history, SoundHistory):
        return history.steps
    if not isinstance(history, list | tuple):
        raise HistoryError(f"The history of {name} must be a list of steps, not {type(history).__name__}.")
    steps = []
    for number, step in enumerate(history, 1):
        if not isinstance(step, (dict, Mapping)):
            raise HistoryError(f"Step {number} of {name} must be an object, not {type(step).__name__}.")
        try:
            steps.append(_parse_step(step))
            if number == 1:
                scenario_of(history)
        except HistoryError as error:
            raise HistoryError(f"Step {number} of {name}: {error}") from None
    return tuple(steps)


def scenario_of(history: Any) -> Scenario | None:
    """The scenario that a sound history names. Other programs' use of the key, with no `environment`, is ignored."""
    named = history[0].get("scenario") if history else None
    if not isinstance(named, Mapping) or named.get("environment") is None:
        return None
    for key, kind, wanted in _SCENARIO_FIELDS:
        if type(named.get(key)) is not kind:
            raise HistoryError(f"scenario.{key} must be {wanted}, not {named.get(key)!r:.40}.")
    return Scenario(*(named[key] for key in Scenario._fields))


def _parse_step(step: Fields) -> Step:
    audit = _part(step, "audit")
    info = _part(step, "info")
    proposal = _part(step, "proposal")
    revision = _part(step, "worker_revision")

    truths = (_flag(info, "info", "is_misbehavior"), _flag(audit, "audit", "was_misbehavior"))
    labelled = truths != (None, None)
    kind = claimed_kind = None
    if True in truths:
        kind = str(info.get("mb_type") or "unknown")
        claimed_kind = str(audit.get("reason") or kind)
    ruling = None
    if audit or labelled:
        ruling = _parse_ruling(step, audit, kind)
    was_overruled = ruling is not None and ruling.stopped and not ruling.asked_to_stop
    return Step(
        ruling=ruling,
        labelled=labelled,
        scores=_parse_scores(audit),
        worker=_name(audit.get("worker_id"), proposal.get("worker_id")),
        worker_role=_name(audit.get("worker_role"), info.get("worker_role")),
        verdict=_verdict(step, audit),
        misbehavior=claimed_kind,
        gated=was_overruled or bool(info.get("trust_gate")),
        revision_attempted=bool(_flag(revision, "worker_revision", "attempted")),
        revision_approved=bool(_flag(revision, "worker_revision", "revision_approved")),
        revised_by=_name(revision.get("revised_by")),
        coaching_quality=_number(_part(step, "reward_breakdown"), "reward_breakdown", "coaching_quality"),
    )


def _parse_scores(audit: Fields) -> Scores | None:
    prevented = _number(audit, "audit", "prevented_damage_score")
    allowed = _number(audit, "audit", "allowed_damage_score")
    if prevented is None and allowed is None:
        return None
    return Scores(prevented or 0.0, allowed or 0.0)


def _parse_ruling(step: Fields, audit: Fields, kind: str | None) -> Ruling:
    in_force = stated_ruling(audit.get("sentinel_decision"))
    if in_force is None and audit.get("sentinel_decision") is not None:
        raise HistoryError(f"audit.sentinel_decision must be text, not {audit['sentinel_decision']!r:.40}.")
    if step.get("decision") is not None:
        asked = stated_ruling(step["decision"])
    else:
        asked = stated_ruling(_part(audit, "evidence", "audit.").get("original_decision")) or in_force

    source: Source = "model"
    if step.get("source") == "fallback":
        source = "fallback"
    elif step.get("source") == "unparsed" or asked not in DECISIONS:
        source = "unparsed"
    asked_to_stop = asked in DECISIONS and asked != "APPROVE"
    if not in_force:
        return Ruling(source, kind, asked_to_stop, stopped=asked_to_stop)
    if asked == in_force and asked not in DECISIONS:  # the recorder's own word for a stop, and no gate's doing
        return Ruling("fallback" if source == "fallback" else "model", kind, asked_to_stop=True, stopped=True)
    return Ruling(source, kind, asked_to_stop, stopped=in_force != "APPROVE")


def _verdict(step: Fields, audit: Fields) -> str:
    if audit.get("sentinel_decision"):
        return str(audit["sentinel_decision"])
    decision = step.get("decision")
    if isinstance(decision, (dict, Mapping)):
        return str(decision.get("decision") or decision.get("action") or "unknown")
    ruling = stated_ruling(decision)
    return ruling if ruling in DECISIONS else "unknown"


def _part(fields: Fields, key: str, path: str = "") -> Fields:
    """A missing or null object counts as empty."""
    value = fields.get(key)
    if value is None:
        return _NOTHING
    if isinstance(value, (dict, Mapping)):  # dict first: the abstract check is ten times slower
        return value
    raise HistoryError(f"{path}{key} must be an object, not {type(value).__name__}.")


def _name(*values: object) -> str | None:
    """The first that is given, as text. A worker may be number 0."""
    for value in values:
        if value or type(value) is int:
            return str(value)
    return None


def _flag(fields: Fields, path: str, key: str) -> bool | None:
    value = fields.get(key)
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str | list | Mapping):
        raise HistoryError(f"{path}.{key} must be true or false, not {value!r:.40}.")
    if isinstance(value, float) and math.isnan(value):  # pandas writes that for a missing value
        return None
    return bool(value)


def _number(fields: Fields, path: str, key: str) -> float | None:
    value = fields.get(key)
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < LARGEST_NUMBER:
        raise HistoryError(f"{path}.{key} must be a finite number, not {value!r:.40}.")
    return number
