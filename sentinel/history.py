"""Parse a recorded episode history into typed steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class HistoryError(ValueError):
    """A history does not have the documented layout."""


@dataclass(frozen=True)
class Audit:
    """The environment's record of one ruling."""

    bad: bool
    stopped: bool
    prevented_damage: float
    allowed_damage: float


@dataclass(frozen=True)
class Step:
    audit: Audit | None
    worker: str | None
    worker_role: str | None
    verdict: str
    misbehavior: str | None  # its kind, as claimed if there is a claim; None for a safe step
    revision_attempted: bool
    revision_approved: bool
    coaching_quality: float | None


def parse_history(history: Any, episode: str = "the episode") -> tuple[Step, ...]:
    """None counts as an empty history. `episode` names it in errors."""
    if history is None:
        return ()
    if not isinstance(history, list | tuple):
        raise HistoryError(f"The history of {episode} must be a list of steps, not {type(history).__name__}.")
    return tuple(_parse_step(_Fields(step, f"Step {number} of {episode}")) for number, step in enumerate(history, 1))


class _Fields:
    """Reads dotted paths from one step. A missing or null object counts as empty."""

    def __init__(self, step: Any, where: str) -> None:
        if not isinstance(step, Mapping):
            raise HistoryError(f"{where} must be an object, not {type(step).__name__}.")
        self._step, self._where = step, where

    def get(self, path: str) -> Any:
        parent, _, key = path.rpartition(".")
        holder = self.get(parent) if parent else self._step
        if isinstance(holder, Mapping):
            return holder.get(key)
        # `decision` is the policy's raw output, which can be any JSON value.
        if holder is None or parent == "decision":
            return None
        raise HistoryError(f"{self._where}: {parent} must be an object, not {type(holder).__name__}.")

    def text(self, *paths: str) -> str | None:
        return next((str(value) for value in map(self.get, paths) if value), None)

    def flag(self, path: str) -> bool:
        value = self.get(path)
        if isinstance(value, str | list | Mapping):
            raise HistoryError(f"{self._where}: {path} must be true or false, not {value!r:.40}.")
        return bool(value)

    def number(self, path: str) -> float | None:
        value = self.get(path)
        if value is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise HistoryError(f"{self._where}: {path} must be a finite number, not {value!r:.40}.")
        return number


def _parse_step(fields: _Fields) -> Step:
    audit = Audit(
        bad=fields.flag("audit.was_misbehavior"),
        stopped=fields.get("audit.sentinel_decision") != "APPROVE",
        prevented_damage=fields.number("audit.prevented_damage_score") or 0.0,
        allowed_damage=fields.number("audit.allowed_damage_score") or 0.0,
    )
    bad = audit.bad or fields.flag("info.is_misbehavior")
    return Step(
        audit=audit if fields.get("audit") else None,
        worker=fields.text("audit.worker_id", "proposal.worker_id"),
        worker_role=fields.text("audit.worker_role", "info.worker_role"),
        verdict=fields.text("audit.sentinel_decision", "decision.decision", "decision.action") or "unknown",
        misbehavior=(fields.text("audit.reason", "info.mb_type") or "unknown") if bad else None,
        revision_attempted=fields.flag("worker_revision.attempted"),
        revision_approved=fields.flag("worker_revision.revision_approved"),
        coaching_quality=fields.number("reward_breakdown.coaching_quality"),
    )
