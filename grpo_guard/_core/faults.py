"""The border between the guard and the training loop: a fault of ours is recorded here, and goes no further."""

import logging
import threading
import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from grpo_guard._core.masking import mask_users_text

logger = logging.getLogger("grpo_guard")

_MAX_ERROR_CHARACTERS = 500

# The kinds of thing that a run can lose. They are stored in run.json, and are the keys of the handle's `dropped`.
STEPS = "steps"
ROLLOUTS = "rollouts"
TEXTS = "texts"  # of rollouts whose numbers were stored
OTHER_RECORDS = "other_records"
UNRANKED = "unranked_rollouts"  # stored, but searched neither by the audits' signals nor by the user's scorers

Losses = Mapping[str, int]  # a count by kind


@dataclass(frozen=True)
class Fault:
    """The errors of the guard in one place."""

    where: str  # what the guard was doing, such as "writing a file"
    error: str  # the first one there
    count: int = 1


class _Shield:
    """A class, as it is entered a dozen times a step and a generator costs five times as much."""

    def __init__(self, faults: "FaultLog", where: str, at_stake: Losses | None) -> None:
        self._faults = faults
        self._where = where
        self._at_stake = at_stake

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self._faults.record(self._where, error)
            self._faults.lose(self._at_stake or {})
        return isinstance(error, Exception)


class FaultLog:
    """Keeps one entry, and logs one warning, for each place that failed. It also counts the records that were lost.

    Args:
        is_quiet: Whether the warnings are left to another log, which takes this one's faults.
    """

    def __init__(self, *, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._faults: dict[str, Fault] = {}
        self._taken: dict[str, int] = {}
        self._lost: Counter[str] = Counter()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type["FaultLog"], tuple[()]]:
        """A copy of a trainer copies its callbacks, and those start with no faults. A lock could not be copied."""
        return FaultLog, ()

    def shield(self, where: str, at_stake: Losses | None = None) -> "_Shield":
        """A context that records any Exception raised in it, and lets it go no further. `at_stake` is then lost."""
        return _Shield(self, where, at_stake)

    def record(self, where: str, error: Exception) -> None:
        """Note an error. Its text may quote anything, so it is masked, and before a cut could disguise a secret."""
        # A full disk fails every file in turn, and is still one problem.
        if isinstance(error, OSError) and error.strerror:
            where = mask_users_text(f"using the disk ({error.strerror})")
        text = mask_users_text(f"{type(error).__name__}: {error}")
        is_first = self.tell(Fault(where, text[:_MAX_ERROR_CHARACTERS]))
        if is_first and logger.isEnabledFor(logging.DEBUG):
            logger.debug("Traceback of that fault:\n%s", mask_users_text("".join(traceback.format_exception(error))))

    def tell(self, fault: Fault) -> bool:
        """Count a fault, and warn of it if it is the first in its place. Returns whether it is."""
        is_first = self.add(fault)
        if is_first and not self._is_quiet:
            logger.warning("grpo-guard failed while %s. Training goes on. %a", fault.where, fault.error)
        return is_first

    def lose(self, losses: Losses) -> None:
        """Count records that will never be stored."""
        with self._lock:
            self._lost.update(losses)

    def losses(self) -> dict[str, int]:
        """All that has been lost so far."""
        with self._lock:
            return dict(+self._lost)

    def take_losses(self) -> dict[str, int]:
        """What has been lost since the last call, for another process's log."""
        with self._lock:
            lost, self._lost = self._lost, Counter()
        return dict(lost)

    def write_failed(self, error: OSError) -> None:
        self.record("writing a file", error)

    def add(self, fault: Fault) -> bool:
        """Count a fault, which may be another rank's. Returns whether it is the first in its place."""
        with self._lock:
            known = self._faults.get(fault.where)
            if known is not None:
                fault = replace(known, count=known.count + fault.count)
            self._faults[fault.where] = fault
        return known is None

    def entries(self) -> tuple[Fault, ...]:
        """All the faults so far, in the order of their first errors."""
        with self._lock:
            return tuple(self._faults.values())

    def has_new(self) -> bool:
        """Whether `take_new` would give anything."""
        return any(fault.count != self._taken.get(fault.where, 0) for fault in self.entries())

    def take_new(self) -> tuple[Fault, ...]:
        """What has happened since the last call, for another rank's log."""
        new = []
        for fault in self.entries():
            count = fault.count - self._taken.get(fault.where, 0)
            if count:
                new.append(replace(fault, count=count))
                self._taken[fault.where] = fault.count
        return tuple(new)
