"""What to do about the findings of each step: steer beta, roll back or stop. It judges nothing, and acts on nothing.

`detect/alarms.py` says which critical finding is an alarm. With `rollback` the answer is to restore the newest state
from before its onset, and the controller of that step, and to halve the learning rate for the rest of the run. Without
it, or if no such state exists or the tries are used up, the run stops.

Steering skips a KL that the judge does not trust. While `wrong_reference` is open, for one, holding KL down would undo
the model that the run started from.

After a resume with another `target_kl` or controller, steering starts afresh from the checkpoint's beta. With another
`beta`, or after a dry run, it starts from the configured one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from grpo_guard.config import GuardSettings
from grpo_guard.control.guardrail import Guardrail, GuardrailRecord, SavedGuardrail, Steering
from grpo_guard.control.restore_points import known_good_until, last_before, worth_keeping
from grpo_guard.detect.assessment import Assessment, Suspicion
from grpo_guard.detect.onset import ONSET_MARGIN
from grpo_guard.records import Action, ActionKind, Finding, PostMortem, PromptKeys, StepMetrics

ROLLBACK_LEARNING_RATE_FACTOR = 0.5
# Beta moves at every step. Every so many steps, a large move is noted in the list of actions.
BETA_NOTE_STEPS = 25
NOTABLE_BETA_FACTOR = 4.0  # more than one place on the PI rule's grid
# A person can roll back to any of so many of the newest checkpoints.
MAX_SAVED_STEPS = 200

RestorePoints = dict[int, SavedGuardrail | None]  # the controller at each step that a rollback may return to


@dataclass(frozen=True)
class Orders:
    """What every rank must do now."""

    beta: float | None = None
    stop: str | None = None  # the reason
    restore_step: int | None = None
    restore_path: str | None = None  # None for a snapshot in memory
    learning_rate_factor: float = 1.0
    snapshots: frozenset[int] | None = None  # take one, and keep those of these steps
    # Only commands give these.
    values: Mapping[str, float] = field(default_factory=dict)  # under the names that `set` takes
    dropped_prompts: tuple[PromptKeys, ...] = ()  # all of them so far
    save: bool = False


@dataclass
class Decision:
    """The orders for one step, and the records of why they were given. In a dry run there are only the records."""

    orders: Orders = field(default_factory=Orders)
    actions: list[Action] = field(default_factory=list)
    guardrail: GuardrailRecord | None = None
    postmortem: PostMortem | None = None


@dataclass(frozen=True)
class PolicyState:
    """What the policy needs to go on from a checkpoint."""

    guardrail: SavedGuardrail | None
    checkpoints: Mapping[int, SavedGuardrail | None]
    rollbacks: int
    noted_beta: float
    dry_run: bool
    saved_steps: tuple[int, ...] = ()  # of all the checkpoints that led here, unless a rollback has undone them


class InterventionPolicy:
    """Chooses the actions of a live run.

    Args:
        settings: Which interventions the user has asked for.
        beta: The trainer's, from which steering starts.
        locate: Gives the path of a step's checkpoint if it still exists, and protects it from then on.
    """

    def __init__(self, settings: GuardSettings, beta: float, locate: Callable[[int], str | None]) -> None:
        self._settings = settings
        self._locate = locate
        self._configured_beta = beta
        self._noted_beta = beta  # as the list of actions last gave it
        self._guardrail: Guardrail | None = None
        if settings.target_kl is not None:
            self.steer_to(settings.target_kl, beta)
        self._saved_steps: tuple[int, ...] = ()
        self._checkpoints: RestorePoints = {}
        self._snapshots: RestorePoints = {}
        self._stopped_on_finding = False  # a dry run goes on
        self.rollbacks = 0

    @property
    def target_kl(self) -> float | None:
        """The target that beta is being steered to, or None."""
        return self._guardrail.steering.target_kl if self._guardrail else None

    @property
    def is_dry_run(self) -> bool:
        return self._settings.dry_run

    def steer_to(self, target_kl: float, beta: float) -> None:
        """From now on, steer from `beta` towards this target."""
        low, high = self._settings.beta_bounds(self._configured_beta)
        self._noted_beta = min(max(beta, low), high)
        steering = Steering(float(target_kl), low, high, self._settings.controller)
        self._guardrail = Guardrail.start(steering, self._noted_beta)

    def stop_steering(self) -> None:
        """Leave beta as a person has set it."""
        self._guardrail = None

    def begin(self, step: int, suspicion: Suspicion, saved: PolicyState | None, *, new_beta: bool = False) -> Orders:
        """The orders before the first step. `new_beta` says that the user has configured another since `saved`."""
        if saved is not None:
            self._resume(saved, new_beta=new_beta)
            self._saved_steps = saved.saved_steps or tuple(saved.checkpoints)
        if step:
            self._note_saved(step)
        return self._routine_orders(step, suspicion)

    def decide(self, row: StepMetrics, assessment: Assessment) -> Decision:
        """Steer, and answer a new alarm with a rollback or a stop."""
        before = self._guardrail
        if before is not None:
            self._guardrail = before.step(row if assessment.trusts_kl else replace(row, kl=None))

        if assessment.alarm is None:
            decision = Decision(self._routine_orders(row.step, assessment.suspicion))
        elif assessment.is_new:
            decision = self._answer(row.step, assessment.alarm, assessment)
        else:
            decision = Decision()

        if before is not None and self._guardrail is not None:
            stopped = any(action.kind == "stop" for action in decision.actions)
            decision.guardrail = self._guardrail.record(before.beta, row, stopped=stopped)
            decision.guardrail["dry_run"] = self._settings.dry_run
            self._note_beta(row.step, self._guardrail, decision)
        return decision

    def apply_stop_on(self, step: int, changes: Iterable[Finding], decision: Decision) -> None:
        """Add a stop for a finding that the user has named in `stop_on`, unless the run stops or rolls back anyway."""
        if self._stopped_on_finding or decision.orders.stop or decision.orders.restore_step is not None:
            return
        for finding in changes:
            # Only one that has just opened or worsened stops the run, so that it can be resumed.
            is_fresh = finding.raised_step == step and finding.cleared_step is None
            if is_fresh and _is_named(finding, self._settings.stop_on):
                self._stopped_on_finding = True
                self._stop(step, f"{finding.evidence} You chose to stop on {finding.kind}.", decision)
                return

    def note_checkpoint(self, step: int, suspicion: Suspicion) -> PolicyState:
        """Note that the trainer is writing a checkpoint, and return what travels in it."""
        self._checkpoints = _pruned(self._checkpoints, suspicion)
        self._note_saved(step)
        return PolicyState(
            guardrail=self._saved_guardrail(),
            checkpoints=dict(self._checkpoints),
            rollbacks=self.rollbacks,
            noted_beta=self._noted_beta,
            dry_run=self._settings.dry_run,
            saved_steps=self._saved_steps,
        )

    def restore_point(
        self, step: int, at_most: int | None, trouble_since: int | None, *, can_load: bool
    ) -> tuple[int, str | None] | None:
        """Where a person's rollback at `step` goes: a step, with its checkpoint or None for a snapshot.

        That is the newest state up to `at_most`. Without one, it is the newest from before the trouble if there is
        any such, and otherwise the newest.
        """
        limits = [step - 1 if at_most is None else min(at_most, step - 1)]
        if at_most is None and trouble_since is not None:
            limits.insert(0, min(trouble_since - ONSET_MARGIN, step - 1))
        snapshots = () if self._settings.dry_run else self._snapshots  # a dry run only pretends to take them
        candidates = sorted({*snapshots, *(self._saved_steps if can_load else ())}, reverse=True)
        for limit in limits:
            for candidate in candidates:
                if candidate > limit:
                    continue
                if candidate in snapshots:
                    return candidate, None
                path = self._locate(candidate)
                if path:
                    return candidate, path
        return None

    def note_commanded_rollback(self, target: int) -> None:
        """A person has had the weights put back. It counts against no limit."""
        self._go_back_to(target, self._snapshots.get(target) or self._checkpoints.get(target))

    def note_failed_rollback(self) -> None:
        self.rollbacks -= 1

    def needed_checkpoints(self, suspicion: Suspicion) -> set[int]:
        """The steps whose checkpoints a rollback, or a resume after a stop, may still need."""
        return worth_keeping(self._checkpoints, suspicion)

    def _note_saved(self, step: int) -> None:
        self._checkpoints[step] = self._saved_guardrail()
        self._saved_steps = tuple(sorted({*self._saved_steps, step}))[-MAX_SAVED_STEPS:]

    def _go_back_to(self, target: int, guardrail: SavedGuardrail | None) -> None:
        self._restore_guardrail(guardrail)
        self._checkpoints = _up_to(self._checkpoints, target)
        self._snapshots = _up_to(self._snapshots, target)
        self._saved_steps = tuple(step for step in self._saved_steps if step <= target)

    def _resume(self, saved: PolicyState, *, new_beta: bool) -> None:
        # A dry run's controller never felt its own effect, so its beta has run off to a bound.
        if new_beta or saved.dry_run != self._settings.dry_run:
            self._checkpoints = dict.fromkeys(saved.checkpoints)
            self.rollbacks = 0 if saved.dry_run else saved.rollbacks
            return
        self._checkpoints = dict(saved.checkpoints)
        self.rollbacks = saved.rollbacks
        self._noted_beta = saved.noted_beta
        self._restore_guardrail(saved.guardrail)

    def _routine_orders(self, step: int, suspicion: Suspicion) -> Orders:
        snapshots = None
        if self._settings.rollback == "memory" and self._snapshot_is_due(suspicion):
            self._snapshots = _pruned(self._snapshots, suspicion)
            self._snapshots[step] = self._saved_guardrail()
            snapshots = frozenset(self._snapshots)
        if self._settings.dry_run:
            return Orders()
        return Orders(beta=self._beta(), snapshots=snapshots)

    def _snapshot_is_due(self, suspicion: Suspicion) -> bool:
        """Whether to take a snapshot, which is as soon as the newest is known to be good."""
        return not self._snapshots or max(self._snapshots) <= known_good_until(suspicion)

    def _answer(self, step: int, alarm: Finding, assessment: Assessment) -> Decision:
        """Answer a new alarm with a rollback, or else with a stop."""
        checkpoint_step, checkpoint = self._good_checkpoint(alarm.onset_step)
        if self._settings.rollback == "memory":
            target, path = last_before(self._snapshots, alarm.onset_step), None
        elif self._settings.dry_run:  # it protects no checkpoint, where a real run would have
            target, path = last_before(self._checkpoints, alarm.onset_step), checkpoint
        else:
            target, path = checkpoint_step, checkpoint

        decision = Decision()
        limit = self._settings.max_rollbacks
        if not self._settings.rollback:
            self._stop(step, alarm.evidence, decision)
        elif self.rollbacks >= limit:
            self._stop(step, f"{alarm.evidence} Rolling back did not cure it (max_rollbacks={limit}).", decision)
        elif target is None:
            self._stop(step, f"{alarm.evidence} No state from before the trouble is left to roll back to.", decision)
        else:
            self._roll_back(step, target, path, alarm, decision)
        decision.postmortem = PostMortem(
            step, alarm.onset_step, alarm.evidence, assessment.departures, checkpoint, decision.orders.restore_step
        )
        return decision

    def _stop(self, step: int, reason: str, decision: Decision) -> None:
        decision.actions.append(self._action("stop", step, reason))
        if not self._settings.dry_run:
            decision.orders = replace(decision.orders, stop=reason)

    def _roll_back(self, step: int, target: int, path: str | None, alarm: Finding, decision: Decision) -> None:
        self.rollbacks += 1
        tries = f"try {self.rollbacks} of {self._settings.max_rollbacks}"
        reason = f"Back to step {target} at half the learning rate ({tries}). {alarm.evidence}"
        decision.actions.append(self._action("rollback", step, reason))
        if self._settings.dry_run:
            return
        points = self._checkpoints if path else self._snapshots
        self._go_back_to(target, points[target])
        decision.orders = Orders(
            beta=self._beta(),
            restore_step=target,
            restore_path=path,
            learning_rate_factor=ROLLBACK_LEARNING_RATE_FACTOR,
        )

    def _good_checkpoint(self, onset: int) -> tuple[int | None, str | None]:
        """The step and path of the newest checkpoint from before `onset` that is still on disk."""
        steps = set(self._checkpoints)
        step = last_before(steps, onset)
        while step is not None:
            path = self._locate(step)
            if path:
                return step, path
            steps.remove(step)
            step = last_before(steps, onset)
        return None, None

    def _note_beta(self, step: int, guardrail: Guardrail, decision: Decision) -> None:
        noted, beta = self._noted_beta, guardrail.beta
        if step % BETA_NOTE_STEPS or max(beta / noted, noted / beta) < NOTABLE_BETA_FACTOR:
            return
        self._noted_beta = beta
        reason = f"From {noted:.3g} to {beta:.3g}, to hold KL at {guardrail.steering.target_kl:g}."
        decision.actions.append(self._action("set_beta", step, reason))

    def _action(self, kind: ActionKind, step: int, reason: str) -> Action:
        return Action(kind, step, reason, applied=not self._settings.dry_run)

    def _beta(self) -> float | None:
        return self._guardrail.beta if self._guardrail else None

    def _saved_guardrail(self) -> SavedGuardrail | None:
        return self._guardrail.saved() if self._guardrail else None

    def _restore_guardrail(self, saved: SavedGuardrail | None) -> None:
        if self._guardrail and saved:
            self._guardrail = self._guardrail.restored(saved)


def _is_named(finding: Finding, stop_on: Collection[str]) -> bool:
    """Whether `stop_on` names a finding. A kind or "*" takes a critical one, and with ":warning" a warning too."""
    for name in (finding.kind, "*"):
        if finding.severity == "critical" and name in stop_on:
            return True
        if finding.severity != "info" and f"{name}:warning" in stop_on:
            return True
    return False


def _pruned(points: RestorePoints, suspicion: Suspicion) -> RestorePoints:
    return {step: points[step] for step in worth_keeping(points, suspicion)}


def _up_to(points: RestorePoints, last_step: int) -> RestorePoints:
    return {step: guardrail for step, guardrail in points.items() if step <= last_step}
