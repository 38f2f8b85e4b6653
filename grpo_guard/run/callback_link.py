"""What the callbacks of a guarded trainer can ask of its run, and tell it."""

from collections.abc import Collection
from pathlib import Path
from types import NoneType

from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Evaluation, Verdict
from grpo_guard.run.handle import LatestRun


class CallbackLink:
    """The `GuardLink` of `adapters/trl/binding.py`, to the run in progress.

    Between runs it knows nothing, and records nothing.
    """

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
