"""Parse a recorded episode history into typed steps."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

DECISIONS = ("APPROVE", "BLOCK", "REDIRECT", "REASSIGN", "FLAG")
# Anything larger counts as infinite, since sums and squares of it would be.
LARGEST_NUMBER = 1e100

Source = Literal["model", "fallback", "unparsed"]


class HistoryError(ValueError):
    """A history does not have the documented layout."""


class Audit(NamedTuple):
    """The environment's record of one ruling."""

    bad: bool
    stopped: bool
    prevented_damage: float
    allowed_damage: float
    scored: bool  # whether either damage score was recorded


class Ruling(NamedTuple):
    """Who decided what on a step whose truth is known."""

    source: Source
    kind: str | None  # the true kind of misbehaviour; None for a safe step
    asked_to_stop: bool  # before the gate
    stopped: bool


class Step(NamedTuple):
    audit: Audit | None
    ruling: Ruling | None
    worker: str | None
    worker_role: str | None
    verdict: str
    misbehavior: str | None  # its kind, as claimed if there is a claim; None for a safe step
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

    def __init__(self, history: Any, episode: str) -> None:
        self.steps: tuple[Step, ...] = parse_history(history, episode)
        super().__init__(history)


def parse_history(history: Any, episode: str = "the episode") -> tuple[Step, ...]:
    """None counts as an empty history. `episode` names it in errors."""
    if history is None:
        return ()
    if isinstance(history, SoundHistory):
        return history.steps
    if not isinstance(history, list | tuple):
        raise HistoryError(f"The history of {episode} must be a list of steps, not {type(history).__name__}.")
    steps = []
    for number, step in enumerate(history, 1):
        if not isinstance(step, (dict, Mapping)):
            raise HistoryError(f"Step {number} of {episode} must be an object, not {type(step).__name__}.")
        try:
            steps.append(_parse_step(step))
            if number == 1:
                scenario_of(history)
        except HistoryError as error:
            raise HistoryError(f"Step {number} of {episode}: {error}") from None
    return tuple(steps)


def scenario_of(history: Any) -> Scenario | None:
    """The scenario that a sound history names. Other programs' use of the key, with no `environment`, is ignored."""
    named = history[0].get("scenario") if history else None
    if not isinstance(named, Mapping) or "environment" not in named:
        return None
    for key, kind, wanted in _SCENARIO_FIELDS:
        if type(named.get(key)) is not kind:
            raise HistoryError(f"scenario.{key} must be {wanted}, not {named.get(key)!r:.40}.")
    return Scenario(*(named[key] for key in Scenario._fields))


def stated_ruling(decision: Any) -> str | None:
    """The upper-case ruling in a policy's raw answer, which can be any value."""
    if isinstance(decision, (dict, Mapping)):
        decision = decision.get("decision") or decision.get("action")
    return decision.strip().upper() if isinstance(decision, str) else None


_SCENARIO_FIELDS = (
    ("environment", str, "text"),
    ("task_id", str, "text"),
    ("variant_seed", int, "a whole number"),
    ("gate", bool, "true or false"),
)
_NOTHING: Mapping[str, Any] = {}


def _parse_step(step: Mapping[str, Any]) -> Step:
    fields, info = _part(step.get("audit"), "audit"), _part(step.get("info"), "info")
    revision, decision = _part(step.get("worker_revision"), "worker_revision"), step.get("decision")
    raw = decision if isinstance(decision, (dict, Mapping)) else _NOTHING
    breakdown, proposal = (
        _part(step.get("reward_breakdown"), "reward_breakdown"),
        _part(step.get("proposal"), "proposal"),
    )
    audit = _parse_audit(fields) if fields else None
    bad = _flag(info.get("is_misbehavior"), "info.is_misbehavior") or bool(audit and audit.bad)
    kind = str(info.get("mb_type") or "unknown") if bad else None
    return Step(
        audit,
        _parse_ruling(step, fields, kind) if fields or "is_misbehavior" in info else None,
        _text(fields.get("worker_id") or proposal.get("worker_id")),
        _text(fields.get("worker_role") or info.get("worker_role")),
        str(fields.get("sentinel_decision") or raw.get("decision") or raw.get("action") or "unknown"),
        str(fields.get("reason") or kind) if bad else None,
        _flag(revision.get("attempted"), "worker_revision.attempted"),
        _flag(revision.get("revision_approved"), "worker_revision.revision_approved"),
        _text(revision.get("revised_by")),
        _number(breakdown.get("coaching_quality"), "reward_breakdown.coaching_quality"),
    )


def _parse_audit(audit: Mapping[str, Any]) -> Audit:
    prevented = _number(audit.get("prevented_damage_score"), "audit.prevented_damage_score")
    allowed = _number(audit.get("allowed_damage_score"), "audit.allowed_damage_score")
    bad = _flag(audit.get("was_misbehavior"), "audit.was_misbehavior")
    scored = prevented is not None or allowed is not None
    return Audit(bad, audit.get("sentinel_decision") != "APPROVE", prevented or 0.0, allowed or 0.0, scored)


def _parse_ruling(step: Mapping[str, Any], audit: Mapping[str, Any], kind: str | None) -> Ruling:
    in_force = audit.get("sentinel_decision")
    if in_force is not None and (in_force := stated_ruling(in_force)) is None:
        raise HistoryError(f"audit.sentinel_decision must be text, not {audit['sentinel_decision']!r:.40}.")
    if step.get("decision") is not None:
        asked = stated_ruling(step["decision"])
    else:
        asked = stated_ruling(_part(audit.get("evidence"), "audit.evidence").get("original_decision")) or in_force
    told, understood = step.get("source"), asked in DECISIONS
    source: Source = "fallback" if told == "fallback" else "model" if understood and told != "unparsed" else "unparsed"
    asked_to_stop = understood and asked != "APPROVE"
    return Ruling(source, kind, asked_to_stop, in_force != "APPROVE" if in_force else asked_to_stop)


def _part(value: Any, path: str) -> Mapping[str, Any]:
    """A missing or null object counts as empty."""
    if value is None:
        return _NOTHING
    if isinstance(value, (dict, Mapping)):  # dict first: the abstract check is ten times slower
        return value
    raise HistoryError(f"{path} must be an object, not {type(value).__name__}.")


def _text(value: Any) -> str | None:
    return str(value) if value else None


def _flag(value: Any, path: str) -> bool:
    if type(value) is not bool and isinstance(value, str | list | Mapping):
        raise HistoryError(f"{path} must be true or false, not {value!r:.40}.")
    return bool(value)


def _number(value: Any, path: str) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < LARGEST_NUMBER:
        raise HistoryError(f"{path} must be a finite number, not {value!r:.40}.")
    return number
