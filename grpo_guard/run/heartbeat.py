"""Keeps `run.json` current, by which a reader tells a run that is alive from one that was killed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from grpo_guard._core.faults import FaultLog
from grpo_guard.records import Status
from grpo_guard.store import streams
from grpo_guard.store.run_info import HEARTBEAT_SECONDS, RunInfo, now
from grpo_guard.store.writer import RunWriter

_RETRY_SECONDS = 1.0

DroppedEvents = Callable[[], Mapping[str, tuple[int, str]]]  # how many, and the first reason, by sink


class Heartbeat:
    """The live state of a run. The training thread notes its steps and its end, and the writer stores it."""

    def __init__(self, writer: RunWriter, info: RunInfo, faults: FaultLog) -> None:
        self.dropped_events: DroppedEvents = dict
        self.has_beaten = False
        self._faults_told = 0
        self._writer = writer
        self._info = info
        self._faults = faults
        self._step = info.step
        self._ending: tuple[Status, str | None] = (info.status, info.reason)
        self._next_beat_at = 0.0

    def note_step(self, step: int) -> None:
        self._step = step

    def note_end(self, status: Status, reason: str | None) -> None:
        self._ending = status, reason

    def note_text_weight(self, weight: int) -> None:
        if weight != self._info.text_weight:
            self._info = replace(self._info, text_weight=weight)

    def note_deletion(self) -> None:
        note = f"The run folder was deleted or moved at step {self._step:,}, and has been made again from there on."
        self._info = replace(self._info, notes=(*self._info.notes, note))

    def info(self) -> RunInfo:
        """The run's state at this moment, with the faults and losses so far."""
        status, reason = self._ending
        return replace(
            self._info,
            heartbeat=now(),
            status=status,
            reason=reason,
            step=self._step,
            faults=self._faults.entries(),
            lost=self._faults.losses(),
            dropped=self.dropped_events(),
        )

    def due(self) -> bool:
        """Whether to write now: at each heartbeat, and at once for a new fault, which the report reads from it."""
        return self._faults_told != len(self._faults.entries()) or time.monotonic() >= self._next_beat_at

    def beat(self) -> None:
        self._next_beat_at = time.monotonic() + _RETRY_SECONDS
        info = self.info()
        self._faults_told = len(info.faults)
        self._writer.write(streams.RUN, info, durable=True)
        self.has_beaten = True
        self._next_beat_at = time.monotonic() + HEARTBEAT_SECONDS
