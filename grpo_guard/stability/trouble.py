"""The three kinds of trouble that stop or roll back a run, and the warnings that fall short of them."""

from dataclasses import dataclass, replace

from grpo_guard.monitor.statistics import finite
from grpo_guard.records import Finding, Severity, StepMetrics
from grpo_guard.stability.blowup import KL_RISE
from grpo_guard.stability.guardrail import Guardrail
from grpo_guard.stability.trail import RECENT, Level, Trail

# Counted in generation rounds, as one bad round is trained on `num_iterations` times.
VETO_LIMIT = 5
VETO_WINDOW = 10
# Long enough that the controller's first overshoot is no warning.
STEADY_STEPS = 25

_GRADIENT_ADVICE = (
    "Look for a reward function that returns NaN or infinity. Otherwise lower learning_rate, or use bf16 over fp16."
)


@dataclass(frozen=True)
class Trouble:
    kind: str
    onset_step: int
    evidence: str
    advice: str
    subject: str = ""

    def finding(self, step: int, *, rolled_back: bool) -> Finding:
        severity: Severity = "warning" if rolled_back else "critical"
        evidence = f"{self.evidence} The guard rolled it back." if rolled_back else self.evidence
        return Finding(self.kind, severity, self.onset_step, step, evidence, self.advice, self.subject)


@dataclass(frozen=True)
class Vetoes:
    count: int = 0
    first_step: int = 0
    recent: tuple[int | None, ...] = ()  # for each recent round, the step of its first veto

    def step(self, row: StepMetrics, *, vetoed: bool) -> "Vetoes":
        new_round = row.length is not None or not self.recent
        recent = (*self.recent, None)[-VETO_WINDOW:] if new_round else self.recent
        if not vetoed:
            return replace(self, recent=recent)
        return Vetoes(self.count + 1, self.first_step or row.step, (*recent[:-1], recent[-1] or row.step))

    @property
    def since(self) -> int | None:
        return next(filter(None, self.recent), None)

    def trouble(self) -> Trouble | None:
        steps = list(filter(None, self.recent))
        if len(steps) < VETO_LIMIT:
            return None
        evidence = f"The gradient was not finite in {len(steps)} of the last {len(self.recent)} rounds."
        return Trouble("non_finite", steps[0], evidence, _GRADIENT_ADVICE, "gradient")

    def warnings(self, step: int) -> list[Finding]:
        if not self.count:
            return []
        evidence = f"The gradient was not finite at step {self.first_step}"
        evidence += f" and {self.count - 1} more." if self.count > 1 else "."
        return [Finding("non_finite", "warning", self.first_step, step, evidence, _GRADIENT_ADVICE, "gradient")]


def kl_blowup(guardrail: Guardrail | None, trail: Trail) -> Trouble | None:
    if not guardrail or not (evidence := guardrail.stop_reason(trail)):
        return None
    advice = "Resume from before it with a lower learning_rate, or a higher beta."
    return Trouble("kl_blowup", guardrail.watch.high_since or trail.rows[-1].step, evidence, advice, "guardrail")


def reward_collapse(trail: Trail) -> Trouble | None:
    before, recent = trail.baseline(), trail.recent()
    if not trail.reward_fell(before, recent) or _pulled_back(trail, before, recent):
        return None
    evidence = f"Reward fell from {before.reward:.3g} to {recent.reward:.3g} and stayed there."
    advice = "Check that the reward functions still work, and lower learning_rate."
    return Trouble("reward_collapse", trail.rows[-RECENT].step, evidence, advice, "guardrail")


def _pulled_back(trail: Trail, before: Level, recent: Level) -> bool:
    """Whether beta is being steered and KL has come well down. That costs reward, and is no fault."""
    betas = finite(row.beta for row in trail.rows)
    earlier_kl = max(before.kl or 0.0, Level.of(trail.rows[:RECENT]).kl or 0.0)
    return len(set(betas)) > 1 and (recent.kl or 0.0) * KL_RISE < earlier_kl


def kl_above_target(guardrail: Guardrail, trail: Trail) -> list[Finding]:
    rows, settings = trail.rows[-STEADY_STEPS:], guardrail.settings
    high = [row for row in rows if row.kl is not None and row.kl > settings.target_kl * settings.high_factor]
    if len(high) < 0.8 * STEADY_STEPS:
        return []
    evidence = (
        f"KL is steady near {Level.of(rows).kl:.3g}, above its target of {settings.target_kl:g}, "
        f"with beta at {rows[-1].beta or guardrail.beta:.3g}. The run shows no harm, so it goes on."
    )
    advice = "Raise target_kl if this KL is acceptable. Otherwise lower learning_rate, or widen beta_range."
    return [Finding("kl_above_target", "warning", high[0].step, rows[-1].step, evidence, advice)]
