"""The sinks as plain callbacks, for any `transformers.Trainer`."""

import atexit
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from transformers import TrainerCallback

from grpo_guard._core.faults import FaultLog
from grpo_guard.adapters.trl.binding import GuardLink
from grpo_guard.adapters.trl.protocols import TrainerControl, TrainerState, TrainingArguments
from grpo_guard.config import GuardSettings
from grpo_guard.records import Sink, Status
from grpo_guard.sinks.metric_files import MetricFiles
from grpo_guard.sinks.outputs import Outputs, build_sinks
from grpo_guard.sinks.stream import StreamSink
from grpo_guard.store import streams
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.resume import set_aside_later_rows
from grpo_guard.store.writer import RunWriter


class SinkCallback(TrainerCallback):
    """Sends a trainer's logs, and the start and end of its run, to files, the terminal, alerts or your own sinks.

    On a guarded trainer, the guard feeds these sinks instead, and they get its findings too.

    No callback is told of a crash. So without the guard, `failed` is sent when the process exits, and an error after
    `on_train_end` is not seen. On a resume or a new run, later rows in `metrics_dir` move to `set_aside/`.

    Args:
        metrics_dir: A folder for `metrics_rank0000.jsonl`, which gets every log row.
        csv: Whether to write those rows to a CSV file there too.
        terminal: Whether to print a line for each event.
        alerts: One or more Apprise URLs, to which alerts are sent.
        sinks: Your own sinks: objects whose `send(event)` gets every event.
    """

    def __init__(
        self,
        *,
        metrics_dir: str | os.PathLike[str] | None = None,
        csv: bool = False,
        terminal: bool = False,
        alerts: Sequence[str] | str = (),
        sinks: Sequence[Sink] = (),
    ) -> None:
        writes_files = metrics_dir is not None
        settings = GuardSettings(metrics_file=writes_files, csv=csv, terminal=terminal, alerts=alerts, sinks=sinks)
        self._sinks = build_sinks(settings)
        self._folder = None if metrics_dir is None else prepare_folder(metrics_dir)
        self._csv = csv
        self._faults = FaultLog()
        self._step = 0
        self._guard_feeds_next_run = False
        self._running = False
        self._outputs: Outputs | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy of a trainer has no part in the run in progress, whose threads could not be copied."""
        return vars(self) | {"_outputs": None, "_running": False, "_guard_feeds_next_run": False}

    @property
    def dropped(self) -> int:
        """Events that did not arrive, in the latest run without a guard."""
        if self._outputs is None:
            return 0
        return sum(count for count, _ in self._outputs.dropped().values())

    def bind_guard(self, link: GuardLink) -> None:
        """Leave the next run to the guard. `guard()` does this before each `train()`.

        Args:
            link: The guard's link, which this callback has no use for.
        """
        self._guard_feeds_next_run = True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        guarded = self._guard_feeds_next_run
        self._guard_feeds_next_run = False
        if guarded or not state.is_world_process_zero:
            return
        self._end("crashed", "Training began again without having ended.")
        self._step = state.global_step
        self._running = True
        run_id = str(args.run_name or Path(args.output_dir).absolute().name)
        self._outputs = Outputs(run_id, (), self._open_sinks(self._step), self._faults)
        self._outputs.status(self._step, "running")
        atexit.register(self._end)  # no callback is told of a crash

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._step = state.global_step

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        if self._outputs and self._running and logs:
            with self._faults.shield("sending a log row"):
                self._outputs.log(state.global_step, logs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        reason = None
        if state.global_step < state.max_steps:
            reason = "It ended before its last step."
        self._end("finished", reason)

    def _end(self, status: Status = "crashed", reason: str | None = "The process ended before training did.") -> None:
        if self._outputs and self._running:
            self._running = False
            atexit.unregister(self._end)
            self._outputs.status(self._step, status, reason)

    def _open_sinks(self, step: int | None) -> list[Sink]:
        """The sinks for one run, which the guard takes over if there is one.

        Args:
            step: Where the run begins; later rows in the files are set aside. None for a run that failed before it
                began, and so must leave the files alone.
        """
        if self._folder is None or step is None:
            return self._sinks
        with self._faults.shield("setting earlier rows aside"):
            set_aside_later_rows(self._folder, streams.TRAINER_LOG, "step", step)
        return [*self._sinks, MetricFiles(RunWriter(self._folder), with_csv=self._csv)]


class StreamCallback(SinkCallback):
    """Posts a run's events to a URL as JSON, one in each request.

    Args:
        run_id: The run's name in every event.
        sink_url: Where to post. `{run_id}` in it is filled in.
        timeout_s: Seconds to wait for one request.
    """

    def __init__(self, run_id: str, sink_url: str, timeout_s: float = 2.0) -> None:
        if not isinstance(run_id, str) or not run_id:
            raise ValueError(f"run_id must be a name, not {run_id!r}.")
        super().__init__(sinks=[StreamSink(sink_url, timeout_s, run_id)])
