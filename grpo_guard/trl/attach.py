"""guard(): the one line that a user adds."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl import GRPOTrainer

from grpo_guard.audit.user_functions import ScoreFunction, as_functions
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.monitor.training_monitor import TrainingMonitor
from grpo_guard.records import Finding, Status, Verdict
from grpo_guard.settings import GuardSettings
from grpo_guard.store.files import prepare_folder
from grpo_guard.trl import setup
from grpo_guard.trl.hooks import Hooks


class GuardHandle:
    """A view of the trainer's latest run. Before `train()` it is empty."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    @property
    def status(self) -> Status | None:
        """One of "running", "finished", "stopped" (by the guard), "crashed" or "interrupted"."""
        return self._hooks.supervisor.status if self._hooks.supervisor else None

    @property
    def stop_reason(self) -> str | None:
        """Why the guard stopped the run, or None if it did not."""
        return self._hooks.supervisor.stop_reason if self._hooks.supervisor else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._hooks.supervisor.findings if self._hooks.supervisor else ()

    @property
    def verdict(self) -> Verdict | None:
        """One of "healthy", "wasted", "diverged", "hacked" or "unclear"."""
        return verdict_of(self.findings) if self._hooks.supervisor else None

    @property
    def run_dir(self) -> Path | None:
        return self._hooks.supervisor.run_dir if self._hooks.supervisor else None

    @property
    def monitor(self) -> TrainingMonitor | None:
        """On the main rank only."""
        lead = self._hooks.supervisor.lead if self._hooks.supervisor else None
        return lead.recorder.monitor if lead and lead.recorder else None


def guard(
    trainer: Any,
    *,
    target_kl: float | None = None,
    reports_dir: str | os.PathLike[str] = "reports",
    dry_run: bool = False,
    rollback: bool | str = False,
    max_rollbacks: int = 3,
    controller: str = "pi",
    beta_range: tuple[float, float] | None = None,
    group_by: str | None = None,
    keep_text: bool = False,
    checks: Sequence[ScoreFunction] | ScoreFunction = (),
    check_samples: int = 32,
    audit_budget: float = 0.01,
    audit_scorers: Sequence[ScoreFunction] | ScoreFunction = (),
    detectors: Mapping[str, Any] | None = None,
    stop_on: Collection[str] = (),
) -> GuardHandle:
    """Watch a GRPOTrainer, report on it in `reports_dir/latest.md`, and refuse its non-finite updates.

    With `target_kl` it also steers beta and stops a sustained blow-up. With `checks`, functions with TRL's reward
    signature that never reach the gradient, it can tell a reward hack. docs/settings.md has every argument.
    Call it on every rank, before `trainer.train()`. Wrong settings raise here.
    """
    if not isinstance(trainer, GRPOTrainer):
        raise TypeError(f"guard() takes a trl.GRPOTrainer or a subclass, not {type(trainer).__name__}.")
    if getattr(trainer, "_grpo_guard", None):
        raise ValueError("This trainer is already guarded. Call guard() once, with all the settings.")
    if group_by is None and "task_id" in (setup.dataset_columns(trainer) or ()):
        group_by = "task_id"
    settings = GuardSettings(
        reports_dir=Path(reports_dir).expanduser().absolute(),
        target_kl=target_kl,
        controller=controller,
        beta_range=beta_range,
        rollback="checkpoint" if rollback is True else rollback or None,
        max_rollbacks=max_rollbacks,
        dry_run=dry_run,
        group_by=group_by,
        keep_text=keep_text,
        checks=as_functions("checks", checks),
        check_samples=check_samples,
        audit_budget=audit_budget,
        audit_scorers=as_functions("audit_scorers", audit_scorers),
        detectors={} if detectors is None else detectors,
        stop_on=stop_on,
    )
    setup.require_possible(trainer, settings)
    if trainer.accelerator.is_main_process:
        prepare_folder(settings.reports_dir)
        if target_kl is not None and (dropout := setup.dropout_warning(trainer)):
            warnings.warn(f"{dropout.evidence} {dropout.advice}", stacklevel=2)
    handle = trainer._grpo_guard = GuardHandle(Hooks(trainer, settings))
    return handle
