"""The batch monitor behind the handle's `monitor`. The one that counts the run's batches is in the analysis process."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard.monitor.batch_metrics import BatchContext
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.records import Round
from grpo_guard.run.analysis.link import AnalysisLink
from grpo_guard.run.analysis.messages import MonitorCall
from grpo_guard.store.streams import Row, Stream
from grpo_guard.store.writer import RunWriter


class RemoteMonitor(BatchMonitor):
    """Passes each call on and waits for it. Once the run has ended, it goes on from the stored files by itself."""

    def __init__(self, writer: RunWriter, link: AnalysisLink, faults: FaultLog) -> None:
        super().__init__(writer, on_write_error=faults.write_failed)
        self._link: AnalysisLink | None = link

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_link": None}

    def detach(self) -> None:
        """Stop passing calls on, as the run has ended."""
        self._link = None

    def newest_batch(self) -> int:
        return int(self._call("newest_batch"))

    def write_stack_versions(self, versions: Mapping[str, object]) -> None:
        self._call("write_stack_versions", versions)

    def log_round(self, round_: Round, context: BatchContext | None = None) -> Row:
        return dict(self._call("log_round", round_, context))

    def log_step(
        self, step: int, trainer_metrics: Mapping[str, object], guardrail: Mapping[str, object] | None = None
    ) -> Row:
        return dict(self._call("log_step", step, trainer_metrics, guardrail))

    def log_extra(self, stream: Stream[Row], metrics: Row, batch_index: int) -> None:
        self._call("log_extra", stream, metrics, batch_index)

    def append(self, stream: Stream[Row], record: object) -> None:
        self._call("append", stream, record)

    @cached_property
    def _afterwards(self) -> BatchMonitor:
        return BatchMonitor(self.writer, resume=True, on_write_error=self.on_write_error)

    def _call(self, method: str, *arguments: object) -> Any:
        if self._link is None:
            return getattr(self._afterwards, method)(*arguments)
        result = self._link.call(MonitorCall.of(method, arguments), "passing on a call to its monitor").result
        if result is None:  # it failed there, or has nothing to return. The caller still gets its numbers.
            return getattr(BatchMonitor(None), method)(*arguments)
        return result
