"""Steering beta towards a KL target, as one pure step. GRPOStabilityCallback and guard() both run this."""

import math
from dataclasses import dataclass, replace

from grpo_guard._core.validation import require_choice, require_number
from grpo_guard.config import CONTROLLERS
from grpo_guard.control.controllers import Band, Controller, GridPI, LogPI, Proportional
from grpo_guard.records import StepMetrics
from grpo_guard.store.files import parse

GuardrailRecord = dict[str, float | str]


@dataclass(frozen=True)
class Steering:
    """The parameters of the rule that steers beta. GRPOStabilityCallback documents each."""

    target_kl: float
    min_beta: float
    max_beta: float
    controller: str = "pi"
    adaptive: bool = True
    low_factor: float = 1.5
    high_factor: float = 1.5
    beta_up_mult: float = 2.0
    beta_down_mult: float = 0.5

    def __post_init__(self) -> None:
        require_choice("controller", self.controller, CONTROLLERS)
        # At a beta of exactly 0 TRL stops measuring KL, so the floor must be above it.
        for name in ("target_kl", "min_beta", "beta_down_mult"):
            require_number(name, getattr(self, name), above=0)
        for name in ("low_factor", "high_factor", "beta_up_mult"):
            require_number(name, getattr(self, name), at_least=1)
        require_number("max_beta", self.max_beta, at_least=self.min_beta)
        if self.beta_down_mult > 1:
            raise ValueError(f"beta_down_mult must be at most 1, not {self.beta_down_mult!r}.")

    def new_controller(self, beta: float) -> Controller:
        start = (beta, self.target_kl, self.min_beta, self.max_beta)
        if self.controller == "band":
            return Band(*start, self.low_factor, self.high_factor, self.beta_up_mult, self.beta_down_mult)
        if self.controller == "proportional":
            return Proportional(*start)
        return GridPI(*start)


@dataclass(frozen=True)
class SavedGuardrail:
    """A guardrail as a checkpoint holds it."""

    steering: Steering
    controller: dict[str, float | None]
    last_step: int | None = None


@dataclass(frozen=True)
class Guardrail:
    """A controller, with the parameters that it was made from."""

    steering: Steering
    controller: Controller
    last_step: int | None = None  # a log may stand for several steps

    @staticmethod
    def start(steering: Steering, beta: float) -> "Guardrail":
        return Guardrail(steering, steering.new_controller(beta))

    @property
    def beta(self) -> float:
        return self.controller.beta

    def step(self, row: StepMetrics) -> "Guardrail":
        """The state after one more step or log."""
        if row.kl is None and row.reward is None:  # it reuses a round, and RLOO has a KL only for each round
            return self
        controller = self.controller
        if self.steering.adaptive and row.kl is not None and not math.isnan(row.kl):
            elapsed = 1 if self.last_step is None else max(row.step - self.last_step, 1)
            controller = controller.step(row.kl, elapsed)
        return Guardrail(self.steering, controller, row.step)

    def record(self, previous_beta: float, row: StepMetrics, *, stopped: bool) -> GuardrailRecord:
        """The `kl_guardrail` object of a row in `training_stability.jsonl`.

        Its keys:
            enabled: Whether beta is steered.
            target_kl, low_threshold, high_threshold: The target, and the two ends of the band around it.
            previous_beta, current_beta: Beta before and after this row.
            action: "increase_beta", "decrease_beta", "hold" or "hard_stop".
            hard_stop_triggered: Whether the run was stopped at this row.

        Under `guard()` the policy adds `dry_run`.
        """
        steering = self.steering
        low = steering.target_kl / steering.low_factor
        high = steering.target_kl * steering.high_factor
        if steering.adaptive and steering.controller == "band" and row.kl is not None:
            went_up, went_down = row.kl > high, row.kl < low  # the band rule names its move even at a bound
        else:
            went_up, went_down = self.beta > previous_beta, self.beta < previous_beta

        action = "hold"
        if stopped:
            action = "hard_stop"
        elif went_up:
            action = "increase_beta"
        elif went_down:
            action = "decrease_beta"
        return {
            "enabled": steering.adaptive,
            "target_kl": steering.target_kl,
            "low_threshold": low,
            "high_threshold": high,
            "previous_beta": previous_beta,
            "current_beta": self.beta,
            "action": action,
            "hard_stop_triggered": stopped,
        }

    def saved(self) -> SavedGuardrail:
        return SavedGuardrail(self.steering, vars(self.controller), self.last_step)

    def restored(self, saved: SavedGuardrail) -> "Guardrail":
        """Carry on from `saved`. If the parameters have changed since, only its beta still applies."""
        steering = self.steering
        if not steering.adaptive:
            return self
        if saved.steering == steering and steering.controller == "pi" and "origin" not in saved.controller:
            # Release 0.1's rule had no grid, and integrated all errors alike. A run goes on by the rule it began with.
            as_released = {"ki_above": saved.controller.get("ki"), "max_integrated_error": 1.0}
            controller: Controller = parse(LogPI, as_released | saved.controller, "The saved controller")
        elif saved.steering == steering:
            controller = parse(type(self.controller), saved.controller, "The saved controller")
        else:
            beta = min(max(saved.controller["beta"] or 0.0, steering.min_beta), steering.max_beta)
            controller = steering.new_controller(beta)
        return replace(self, controller=controller, last_step=saved.last_step)


def stability_metrics(row: StepMetrics) -> dict[str, float]:
    """A step under the names that `training_stability.jsonl` uses."""
    named = {"approx_kl": row.kl, "policy_entropy": row.entropy, "clip_ratio": row.clip_ratio}
    return {name: value for name, value in named.items() if value is not None}
