"""A run that the viewer shows. It is read on a thread, and only while somebody looks at it."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.ingest.log import Log
from grpo_guard.report import wording
from grpo_guard.report.page_charts import Json
from grpo_guard.report.page_groups import Audited, score_data
from grpo_guard.report.summary import FindingSummary, RunSummary
from grpo_guard.web.traffic import Traffic

# A request waits this long for a run to be read, and then gets what there is.
PATIENCE_SECONDS = 1.0
# Reading rests this many times as long as it took, so following a live run costs a few percent of one core.
REST_FACTOR = 30
LONGEST_REST_SECONDS = 10.0


@dataclass(frozen=True)
class Snapshot:
    """A run as it was last read."""

    summary: RunSummary
    version: str  # differs whenever anything that the page shows may
    is_partial: bool = False  # whether it has only some steps, spread over the run
    problems: tuple[str, ...] = ()  # records that could not be read


class ViewedRun(ABC):
    """What run folders and other tools' logs have in common.

    Attributes:
        id: Its path within the viewer's, which is how an address names it.
        place: Where a user would say that it is.
        log: What `compare` would call it by, once that is known.
        folder: The run folder that holds its rollouts, if it has any.
        error: Why it cannot be read.
    """

    why_no_labels: str | None = None

    def __init__(self, run_id: str, place: Path, traffic: Traffic) -> None:
        self.id = run_id
        self.place = place
        self.log: Log | None = None
        self.folder: Path | None = None
        self.error: str | None = None
        self.last_used = 0.0
        self._traffic = traffic
        self._snapshot: Snapshot | None = None
        self._audited: Mapping[str, Audited] = {}
        self._starting = threading.Lock()
        self._reading: threading.Thread | None = None
        self._rests_until = 0.0

    @property
    def is_reading(self) -> bool:
        return self._reading is not None and self._reading.is_alive()

    @abstractmethod
    def row(self) -> Json:
        """Its line in the list of runs, which must be quick."""

    @abstractmethod
    def snapshot(self) -> Snapshot | None:
        """As it stands, or None while nothing is known yet. Raises InputError if it cannot be read."""

    def audited(self, *, is_whole: bool = False) -> Mapping[str, Audited]:
        """The audit samples by their ids: those that have been read, or after a wait, all."""
        if is_whole:
            self.refresh(patience=None)
        return self._audited

    def refresh(self, patience: float | None = PATIENCE_SECONDS) -> None:
        """Begin to read what is new, unless that was done a moment ago, and wait a little for it."""
        with self._starting:
            if not self.is_reading and time.monotonic() >= self._rests_until and self._may_have_changed():
                self._reading = threading.Thread(target=self._read_and_rest, daemon=True)
                self._reading.start()
            reading = self._reading
        if reading and patience != 0:
            with self._traffic.waiting():
                reading.join(patience)

    @abstractmethod
    def _may_have_changed(self) -> bool: ...

    @abstractmethod
    def _read(self) -> None:
        """Take in what is new, and leave a new snapshot."""

    def _read_and_rest(self) -> None:
        began = time.thread_time()
        try:
            self._read()
            self.error = None
        except (InputError, OSError) as error:
            self.error = one_line(str(error))
        except Exception as error:  # noqa: BLE001
            self.error = one_line(f"The viewer failed to read {self.place.name}: {type(error).__name__}: {error}")
        self._rests_until = time.monotonic() + min(REST_FACTOR * (time.thread_time() - began), LONGEST_REST_SECONDS)


def findings_row(findings: FindingSummary) -> Json:
    """A run's verdict, and in a sentence or two its cause."""
    cause = wording.verdict_answer(findings).removeprefix("Not known. ")
    if findings.problems and (findings.lead or findings.verdict != "healthy"):
        cause = findings.problems[0].evidence
    elif findings.learning:
        cause = findings.learning.evidence
    return {"verdict": findings.verdict, "cause": one_line(cause, 300)}


def rewards_row(points: Iterable[tuple[float, float | None]], lately: float | None) -> Json:
    """The points of a sparkline, and the reward of the newest steps."""
    rewards = [(step, None if value is None else score_data(value)) for step, value in points]
    return {"rewards": rewards, "reward": score_data(lately)}
