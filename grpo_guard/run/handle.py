"""What a user holds of a guarded run, and what the run's callbacks can ask of it."""

from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType

from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Evaluation, Finding, Status, Verdict
from grpo_guard.run.supervisor import Supervisor
from grpo_guard.standalone.training_monitor import TrainingMonitor

LatestRun = Callable[[], Supervisor | None]


class GuardHandle:
    """A view of the trainer's latest run. Before `train()` it is empty."""

    def __init__(self, latest: LatestRun) -> None:
        self._latest = latest

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a trainer is not guarded, so where the original holds its handle, the copy holds None."""
        return NoneType, ()

    @property
    def status(self) -> Status | None:
        """One of "running", "finished", "stopped" (by the guard), "crashed" or "interrupted"."""
        run = self._latest()
        return run.status if run else None

    @property
    def stop_reason(self) -> str | None:
        """Why the guard stopped the run, or None if it did not."""
        run = self._latest()
        return run.stop_reason if run else None

    @property
    def end_reason(self) -> str | None:
        """Why the run did not reach its last step, whoever ended it."""
        run = self._latest()
        return run.end_reason if run else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The latest state of every finding, the cleared ones too."""
        run = self._latest()
        return run.findings if run else ()

    @property
    def verdict(self) -> Verdict | None:
        """One of "healthy", "wasted", "diverged", "hacked" or "unclear"."""
        run = self._latest()
        return verdict_of(run.findings) if run else None

    @property
    def dropped(self) -> dict[str, int]:
        """What the guard could not keep, as counts by kind. Empty if it kept all. Only the main rank knows.

        The kinds are "steps", "rollouts", "texts" (of rollouts whose numbers are stored), "other_records",
        "unranked_rollouts" (stored, but not searched for audits), and "events for" each sink.
        """
        run = self._latest()
        if run is None or run.main_rank is None:
            return {}
        return run.main_rank.dropped()

    @property
    def run_dir(self) -> Path | None:
        """The run folder, once training has started."""
        run = self._latest()
        return run.run_dir if run else None

    @property
    def monitor(self) -> TrainingMonitor | None:
        """The run's batch metrics. Only the main rank has them."""
        run = self._latest()
        if run is None or run.main_rank is None:
            return None
        return run.main_rank.recorder.monitor


class Link:
    """A GuardLink to the run in progress. Between runs it knows nothing, and records nothing."""

    def __init__(self, active: LatestRun) -> None:
        self._active = active

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """The callbacks of a trainer's copy must not write into the original's run."""
        return NoneType, ()

    @property
    def verdict(self) -> Verdict:
        run = self._active()
        return verdict_of(run.findings) if run else "unclear"

    def known_good_steps(self) -> Collection[int]:
        run = self._active()
        if run is None or run.main_rank is None:
            return ()
        return run.main_rank.known_good_steps()

    def resume_checkpoint(self) -> Path | None:
        run = self._active()
        if run is None or run.main_rank is None:
            return None
        return run.main_rank.resume_checkpoint()

    def undone(self, step: int) -> bool:
        run = self._active()
        return run is not None and any(first <= step <= last for first, last in run.undone)

    def record_evaluation(self, evaluation: Evaluation) -> None:
        run = self._active()
        if run and run.main_rank:
            with run.faults.shield("recording an evaluation"):
                run.main_rank.on_evaluation(evaluation)

    def record_stop(self, reason: str) -> None:
        run = self._active()
        if run:
            run.early_reason = reason

    def record_fault(self, where: str, error: Exception) -> None:
        run = self._active()
        if run:
            run.faults.record(where, error)
