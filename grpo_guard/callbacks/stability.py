"""GRPOStabilityCallback: the KL guardrail as a plain callback that acts on each training log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback

from grpo_guard._core.faults import FaultLog, logger
from grpo_guard._core.validation import require_number
from grpo_guard.adapters.trl.beta import read_beta, write_beta
from grpo_guard.adapters.trl.capabilities import require_steerable
from grpo_guard.adapters.trl.protocols import Trainer, TrainerControl, TrainerState
from grpo_guard.control.guardrail import Guardrail, SavedGuardrail, Steering, stability_metrics
from grpo_guard.detect.curves.policy_drift import KlBlowup
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.run_stats import RunContext, RunStats
from grpo_guard.ingest.aliases import parse_row
from grpo_guard.records import StepMetrics
from grpo_guard.run.migration import callback_state_from_format_1
from grpo_guard.standalone.training_monitor import TrainingMonitor
from grpo_guard.stats.columns import Columns
from grpo_guard.store import streams
from grpo_guard.store.checkpoints import TRAINER_STATE
from grpo_guard.store.files import parse, strict
from grpo_guard.store.resume import set_aside_later_rows

# The trainer saves `stateful_callbacks` in every checkpoint and loads it on a resume. Under a key that is no
# class name, it never tries to build this callback again from it.
_STATE_KEY = "grpo_guard_stability"


@dataclass(frozen=True)
class _Saved:
    guardrail: SavedGuardrail
    curves: RunCurves


class GRPOStabilityCallback(TrainerCallback):
    """Steers beta towards `target_kl`, and can stop the run. Call `bind_trainer` so that beta reaches the loss.

    It acts on each training log, so once in `logging_steps`. `guard()` runs the same rules at every step, so do not use
    both on one trainer. Its state travels in `trainer_state.json`, and a resume moves later rows of
    `training_stability.jsonl` to `set_aside/`.

    Under Unsloth, each new value of beta compiles the loss again. "proportional" gives a new one at every log, and so
    does "pi" unless `logging_steps=1`.

    Args:
        training_monitor: Gets a row for each training log.
        initial_beta: The beta to start from, until `bind_trainer` takes over the trainer's own.
        target_kl: The KL to hold.
        adaptive: Whether to steer.
        low_factor: The band begins at `target_kl / low_factor`.
        high_factor: The band ends at `target_kl * high_factor`.
        beta_up_mult: What the band rule multiplies beta by above the band.
        beta_down_mult: What it multiplies beta by below the band.
        min_beta: The lowest beta.
        max_beta: The highest beta.
        hard_stop_enabled: Whether to stop when a log's KL is above `target_kl * hard_stop_mult`.
        hard_stop_mult: That limit, as a multiple of the target.
        controller: The rule that steers: "band", "proportional" or "pi".
        sustained_stop: Whether the stop needs a lasting, harmful blow-up instead of one high log. Healthy runs
            have one-step spikes, so prefer this.

    Attributes:
        stop_reason: Why it stopped the latest run, or None.
    """

    def __init__(
        self,
        training_monitor: TrainingMonitor,
        *,
        initial_beta: float = 0.04,
        target_kl: float = 0.08,
        adaptive: bool = True,
        low_factor: float = 1.5,
        high_factor: float = 1.5,
        beta_up_mult: float = 2.0,
        beta_down_mult: float = 0.5,
        min_beta: float = 0.005,
        max_beta: float = 0.5,
        hard_stop_enabled: bool = False,
        hard_stop_mult: float = 3.0,
        controller: str = "band",
        sustained_stop: bool = False,
    ) -> None:
        if not hasattr(training_monitor, "log_trainer_metrics"):
            raise TypeError(f"training_monitor must be a TrainingMonitor, not {type(training_monitor).__name__}.")
        require_number("initial_beta", initial_beta, above=0 if adaptive else None, at_least=0)
        require_number("hard_stop_mult", hard_stop_mult, above=0)
        self._steering = Steering(
            target_kl=target_kl,
            min_beta=min_beta,
            max_beta=max_beta,
            controller=controller,
            adaptive=adaptive,
            low_factor=low_factor,
            high_factor=high_factor,
            beta_up_mult=beta_up_mult,
            beta_down_mult=beta_down_mult,
        )
        self.training_monitor = training_monitor
        self.stop_reason: str | None = None
        self._stops = hard_stop_enabled
        self._needs_a_blowup = sustained_stop
        self._guardrail = Guardrail.start(self._steering, float(initial_beta))
        self._limit = target_kl * hard_stop_mult
        self._curves = RunCurves()  # only a stop that needs a blow-up fills them
        self._trainer: Trainer | None = None
        self._faults = FaultLog()

    @property
    def current_beta(self) -> float:
        """The beta that the next step trains with."""
        return self._guardrail.beta

    def bind_trainer(self, trainer: Trainer) -> None:
        """Take over the trainer's beta, and write every change back to it.

        Args:
            trainer: Any object with a `beta` or `kl_coef`, on itself or on its `args`.
        """
        beta = read_beta(trainer)
        if self._steering.adaptive:
            require_steerable(trainer, "An adaptive beta", otherwise="pass adaptive=False")
        self._trainer = trainer
        if beta is not None:
            self._guardrail = Guardrail.start(self._steering, beta)

    def on_train_begin(
        self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> TrainerControl:
        with self._faults.shield("restoring the KL guardrail"):
            self.stop_reason = None
            self._guardrail = Guardrail.start(self._steering, self.current_beta)
            self._curves = RunCurves()
            if self._trainer is None and self._steering.adaptive:
                logger.warning("GRPOStabilityCallback cannot change beta until you call bind_trainer(trainer).")
            if state.stateful_callbacks.get(_STATE_KEY):
                self._resume(state)
        return control

    def on_log(
        self,
        args: object,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, Any] | None = None,
        **kwargs: object,
    ) -> TrainerControl:
        with self._faults.shield("applying the KL guardrail"):
            if logs and "train_runtime" not in logs and not any(key.startswith("eval_") for key in logs):
                self._on_training_log(state, control, parse_row(state.global_step, logs))
        return control

    def _on_training_log(self, state: TrainerState, control: TrainerControl, row: StepMetrics) -> None:
        previous_beta = self.current_beta
        self._guardrail = self._guardrail.step(row)
        self._write_beta()

        reason = self._reason_to_stop(row)
        if reason is not None:
            self.stop_reason = reason
            control.should_training_stop = True
            logger.warning("GRPOStabilityCallback is stopping the run at step %d: %s", row.step, reason)

        carried = getattr(state, "stateful_callbacks", None)
        if isinstance(carried, dict):
            saved = _Saved(self._guardrail.saved(), self._curves)
            carried[_STATE_KEY] = strict(saved, with_infinities=True)
        if getattr(state, "is_world_process_zero", True):
            self.training_monitor.log_trainer_metrics(
                global_step=row.step,
                trainer_metrics=stability_metrics(row),
                guardrail=self._guardrail.record(previous_beta, row, stopped=reason is not None),
            )

    def _reason_to_stop(self, row: StepMetrics) -> str | None:
        if not self._stops:
            return None
        if self._needs_a_blowup:
            return self._blowup(row)
        if row.kl is not None and row.kl > self._limit:
            return f"KL {row.kl:.3g} is above {self._limit:.3g}."
        return None

    def _blowup(self, row: StepMetrics) -> str | None:
        """The evidence for a critical `kl_blowup`, by the detector that guard() acts on."""
        self._curves.extend(Columns.of([StepMetrics(row.step, reward=row.reward, kl=row.kl, entropy=row.entropy)]))
        stats = RunStats(self._curves, RunContext(target_kl=self._steering.target_kl, kl_limit=self._limit))
        detector = KlBlowup()
        detector.note_reading(stats)
        for finding in detector.findings(stats):
            if finding.severity == "critical":
                return finding.evidence
        return None

    def _resume(self, state: TrainerState) -> None:
        row = state.stateful_callbacks[_STATE_KEY]
        if "trail" in row:
            row = callback_state_from_format_1(row, TRAINER_STATE)
        saved = parse(_Saved, row, TRAINER_STATE)
        self._guardrail = self._guardrail.restored(saved.guardrail)
        self._curves = saved.curves
        self._write_beta()
        if state.is_world_process_zero:
            set_aside_later_rows(self.training_monitor.output_dir, streams.STABILITY, "global_step", state.global_step)

    def _write_beta(self) -> None:
        if self._trainer is not None and self._steering.adaptive:
            write_beta(self._trainer, self.current_beta)
