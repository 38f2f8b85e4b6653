"""Counts a run's batches, and writes their metrics beside the trainer's own."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from grpo_guard._core.faults import FaultLog
from grpo_guard.monitor.batch_metrics import DECIMALS, BatchContext, Thresholds, batch_metrics, monitor_extensions
from grpo_guard.records import Round
from grpo_guard.store import streams
from grpo_guard.store.files import strict
from grpo_guard.store.reader import RunReader
from grpo_guard.store.streams import Row, Stream
from grpo_guard.store.writer import RunWriter

DEFAULT_THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class _RewardProgress:
    """The mean rewards of all batches so far."""

    batch_index: int = 0
    scored_batches: int = 0
    reward_sum: float = 0.0
    best: float | None = None

    def after(self, batch_index: int, metrics: Row) -> "_RewardProgress":
        reward = metrics["reward_mean"]
        if reward is None or not metrics.get("scored_count", 1):
            return replace(self, batch_index=batch_index)
        best = reward if self.best is None else max(self.best, reward)
        return _RewardProgress(batch_index, self.scored_batches + 1, self.reward_sum + reward, best)

    @property
    def running_mean(self) -> float | None:
        if not self.scored_batches:
            return None
        return round(self.reward_sum / self.scored_batches, DECIMALS)


class BatchMonitor:
    """The state behind the batch metrics, the stability rows and `latest_summary.json`. Threads may share one.

    A write that fails never raises, since that would end the training that called it.

    Args:
        writer: Where the files go. With None, as in a replay, nothing is written or read.
        resume: Whether the batch count and the running means go on from the rows that are already stored.
        on_write_error: Gets the error of each failed write. By default that is one logged warning.
        thresholds: The rewards that count as zero and as solved.

    Attributes:
        lock: Hold it to keep `newest_batch` the same over several calls.
    """

    def __init__(
        self,
        writer: RunWriter | None,
        *,
        resume: bool = False,
        on_write_error: Callable[[OSError], None] | None = None,
        thresholds: Thresholds = DEFAULT_THRESHOLDS,
    ) -> None:
        self.writer = writer
        self.on_write_error = on_write_error or FaultLog().write_failed
        self.lock = threading.RLock()
        self._thresholds = thresholds
        self._progress = _RewardProgress()
        # The three parts of the summary. Where they share a key, the later one wins.
        self._latest_batch: Row = {}
        self._latest_extra: dict[Stream[Row], Row] = {}
        self._latest_step: Row = {}
        if resume and writer is not None:
            self._resume(RunReader(writer.folder))

    def __getstate__(self) -> dict[str, object]:
        """For a copy of a trainer whose callback holds a monitor. A lock cannot be copied."""
        return vars(self) | {"lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def newest_batch(self) -> int:
        """The index of the newest batch, from 1. It is 0 before the first."""
        return self._progress.batch_index

    def write_stack_versions(self, versions: Mapping[str, object]) -> None:
        """Store the versions of the libraries that the run uses."""
        self._write(streams.VERSIONS, dict(versions))

    def log_round(self, round_: Round, context: BatchContext | None = None) -> Row:
        """Store the metrics of a round whose histories are sound, and return them as strict JSON."""
        metrics = batch_metrics(round_, self._thresholds, context or BatchContext())
        with self.lock:
            self._progress = self._progress.after(self.newest_batch() + 1, metrics)
            self._latest_batch = {
                "batch_index": self.newest_batch(),
                **metrics,
                "running_reward_mean": self._progress.running_mean,
                "best_reward_mean": self._progress.best,
            }
            return self._log(streams.BATCH_METRICS, self._latest_batch)

    def log_step(
        self, step: int, trainer_metrics: Mapping[str, object], guardrail: Mapping[str, object] | None = None
    ) -> Row:
        """Store an optimizer step's metrics with what the KL guardrail did, and return the row as strict JSON."""
        row = {**trainer_metrics, "global_step": step, "kl_guardrail": guardrail}
        beta = None if guardrail is None else guardrail.get("current_beta")
        with self.lock:
            self._latest_step = row | {"trainer_metrics": trainer_metrics, "adaptive_beta": beta}
            return self._log(streams.STABILITY, row)

    def log_extra(self, stream: Stream[Row], metrics: Row, batch_index: int) -> None:
        """Store a plug-in's metrics of a batch in one of its `summary_streams`, and in the summary."""
        with self.lock:
            self._latest_extra[stream] = metrics
            self._log(stream, {"batch_index": batch_index, **metrics})

    def append(self, stream: Stream[Row], record: object) -> None:
        """Add a record to a stream, and leave the summary as it is."""
        if self.writer is None:
            return
        try:
            self.writer.append(stream, record)
        except OSError as error:
            self.on_write_error(error)

    def _log(self, stream: Stream[Row], row: Row) -> Row:
        self.append(stream, row)
        summary = dict(self._latest_batch)
        for metrics in self._latest_extra.values():
            summary.update(metrics)
        summary.update(self._latest_step)
        self._write(streams.SUMMARY, summary)
        return strict(row)

    def _write(self, stream: Stream[Row], record: Row) -> None:
        if self.writer is None:
            return
        try:
            self.writer.write(stream, record)
        except OSError as error:
            self.on_write_error(error)

    def _resume(self, reader: RunReader) -> None:
        for extension in monitor_extensions():
            for stream in extension.summary_streams:
                for row in reader.read(stream):
                    row.pop("batch_index", None)
                    self._latest_extra[stream] = row
        for row in reader.read(streams.BATCH_METRICS):
            if row["batch_index"] <= self.newest_batch():  # a monitor that did not resume began again here
                self._progress = _RewardProgress()
            self._progress = self._progress.after(row["batch_index"], row)
            self._latest_batch = row
