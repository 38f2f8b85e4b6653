"""The main rank's part of a live run: it feeds the pipeline, and hands what comes out to the recorder and the sinks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from grpo_guard._core.faults import FaultLog, logger
from grpo_guard.config import GuardSettings
from grpo_guard.control.commands import in_force
from grpo_guard.control.policy import Decision, InterventionPolicy, Orders
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.verdict import VERDICT_CODES, implied_verdict, open_findings, verdict_of
from grpo_guard.pipeline.steps import Pipeline
from grpo_guard.records import (
    Action,
    Command,
    CommandReply,
    Evaluation,
    Finding,
    PostMortem,
    Round,
    Setup,
    Status,
    StepMetrics,
    is_finite,
)
from grpo_guard.run.adapter import Capabilities, Missing, read_values
from grpo_guard.run.analysis.remote_judge import RemoteRolloutJudge
from grpo_guard.run.command_desk import CommandDesk
from grpo_guard.run.console import Console
from grpo_guard.run.opening import claim_folder, settle_learning_rate
from grpo_guard.run.parcel import Parcel
from grpo_guard.run.protection import CheckpointProtection
from grpo_guard.run.recorder import FolderRecorder, Recorder
from grpo_guard.run.resources import ResourceMeter
from grpo_guard.run.standing_commands import Carried, carry_later, carry_standing, configured_values
from grpo_guard.run.state import LEFT_OVER, GuardState, RunStart, Spans, read_state, write_state
from grpo_guard.sinks.outputs import Outputs, build_sinks
from grpo_guard.store.checkpoints import step_of
from grpo_guard.store.inbox import Delivery, set_aside_replies
from grpo_guard.store.reader import RunReader
from grpo_guard.store.stamps import is_overwritten


class MainRank:
    """Opens a run, or goes on with the one in `start.checkpoint`. The supervisor calls it on the training thread.

    Attributes:
        recorder: Writes the run folder. If there is none to write, it does nothing, and the guard still acts.
        commands: Answers a person's commands.
        first_orders: What every rank must do before the first step.
        undone: The steps that a rollback has undone, or that a stop blames.
    """

    def __init__(self, settings: GuardSettings, start: RunStart, capabilities: Capabilities, faults: FaultLog) -> None:
        saved = None
        if start.checkpoint:
            saved = read_state(start.checkpoint, faults)
            # A run without the guard that saves over a checkpoint leaves the guard's file in place.
            if saved and is_overwritten(start.checkpoint, saved.stamp):
                saved = None
                start = replace(start, notes=(*start.notes, LEFT_OVER))
        self._settings = settings
        self._capabilities = capabilities
        self._faults = faults
        self._configured = configured_values(start, settings.target_kl, capabilities)
        carried = carry_standing(
            saved.commands if saved else (), start.step, self._configured, capabilities, dry_run=settings.dry_run
        )
        steered = replace(settings, target_kl=carried.values.get("target_kl", settings.target_kl))
        self._configured_beta = start.beta
        self._learning_rate = settle_learning_rate(steered, start, saved)
        self._output_dir = start.output_dir
        self._step = start.step
        self._round_counts = {"train": 0, "eval": 0}
        self._postmortem: PostMortem | None = None
        self._rollback: Decision | None = None  # that the ranks are carrying out
        self._changes: list[Finding] = []  # that the other ranks have yet to hear of
        self._continues_folder = False
        self._check_scores: dict[str, tuple[float, int]] = {}  # each check's sum and count of steps since the last log
        self.undone: Spans = saved.undone if saved else ()

        setup = Setup.of_guarded_run(start.settings, start.versions)
        self.recorder = Recorder()
        with faults.shield("opening the run folder"):
            self._open_folder(replace(start, notes=(*start.notes, *self._learning_rate.notes)), saved, setup)
        run_id = self.run_dir.name if self.run_dir else "run"

        self._protection = CheckpointProtection(start, run_id, faults, intervenes=steered.intervenes)
        rollout_judge = partial(RemoteRolloutJudge, link=self.recorder.link)
        self._judge = Judge(settings, start.max_steps, faults, saved.judge if saved else None, setup, rollout_judge)
        self._rollouts = cast(RemoteRolloutJudge, self._judge.rollouts)
        self._console = Console(self.run_dir, evidence_is_shown=settings.terminal)
        self._resources = ResourceMeter()
        self._policy = InterventionPolicy(steered, start.beta, self._protection.locate)
        self._pipeline = Pipeline(self._judge, self._policy, faults)
        self.commands = CommandDesk(capabilities, self._policy, self._configured, self._on_reply, faults)
        self.first_orders = self._begin(saved, carried)

        self._outputs = Outputs(run_id, settings.hooks, (*build_sinks(settings), *start.sinks), faults, self.findings)
        self._outputs.status(start.step, "running")
        self.recorder.count_dropped_events(self._outputs.dropped)
        found = self._judge.begin()
        for finding in found:
            self.recorder.add(finding)
        with faults.shield("telling of a finding"):
            self.tell(start.step, found)

    @property
    def run_dir(self) -> Path | None:
        return self.recorder.folder

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._judge.findings

    def on_round(self, round_: Round) -> None:
        """Number a round, and pass it on. It is not masked, so only its parcel's text is ever read."""
        self._round_counts[round_.split] += 1
        round_ = replace(round_, index=self._round_counts[round_.split])
        self._rollouts.add(Parcel.of(round_))
        self._pipeline.add(round_)

    def on_evaluation(self, evaluation: Evaluation) -> None:
        self.recorder.add(evaluation)
        self._pipeline.add(evaluation)

    def on_veto(self, step: int, reason: str) -> None:
        veto = Action("veto", step, reason, applied=not self._settings.dry_run)
        self.recorder.add(veto)
        self._pipeline.add(veto)

    def on_step(self, row: StepMetrics) -> tuple[Orders, StepMetrics]:
        """Judge a step, and return the orders and the completed row. After a rollback, call `on_rollback`."""
        self._step = row.step
        with self._faults.shield("measuring time and memory"):
            row = self._resources.measured(row)
        self._pass_on_reviews()
        outcome = self._pipeline.step(row, may_fail_to_restore=True)
        for name, score in outcome.row.checks.items():
            if is_finite(score):
                total, steps = self._check_scores.get(name, (0.0, 0))
                self._check_scores[name] = (total + score, steps + 1)
        decision = outcome.decision
        self.recorder.add_step(outcome.row, decision.guardrail)
        self._note_changes(outcome.changes)
        if decision.orders.restore_step is None:
            self._record(decision)
        else:
            self._rollback = decision
            logger.warning("grpo-guard is rolling back at step %d. %s", row.step, decision.actions[0].reason)
        self.recorder.end_step()
        return decision.orders, outcome.row

    def on_rollback(self, failure: str | None) -> None:
        """The ranks have restored a state, or for the reason given have not, and stop."""
        decision, self._rollback = self._rollback, None
        if failure is not None:
            postmortem = None
            if decision and decision.postmortem:
                self._policy.note_failed_rollback()
                reason = f"{decision.postmortem.reason} {failure}"
                postmortem = replace(decision.postmortem, reason=reason, rolled_back_to=None)
            self._record(Decision(Orders(stop=failure), [Action("stop", self._step, failure)], postmortem=postmortem))
        elif decision and decision.orders.restore_step is not None:
            self._note_changes(self._judge.roll_back(self._step, decision.orders.restore_step))
            self._record(decision)
        self.recorder.end_step()

    def take_commands(self, row: StepMetrics, from_handle: Sequence[Command]) -> None:
        """Queue the commands that have come through the run folder and the handle."""
        self.commands.on_step(row)
        self.commands.receive(self.recorder.new_commands())
        self.receive(from_handle)

    def receive(self, commands: Sequence[Command]) -> None:
        self.commands.receive(Delivery(command.id, command) for command in commands)

    def orders_for_command(self, stop_reason: str | None) -> Orders | None:
        """The orders for the oldest command that waits. None if it is refused."""
        onsets = list(self._judge.suspicion(self._step).open_since)
        for finding in open_findings(self.findings):
            if finding.severity == "critical" and implied_verdict(finding) != "wasted":
                onsets.append(finding.onset_step)
        return self.commands.orders_for_next(self._step, min(onsets, default=None), stop_reason)

    def take_changes(self) -> list[Finding]:
        """The findings that have changed since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def on_log(self, step: int, row: Mapping[str, object]) -> None:
        """Pass on a row that the trainer has logged."""
        self.recorder.add_log_event(self._outputs.log(step, row, verdict=verdict_of(self.findings)))

    def tell(self, step: int, changes: Sequence[Finding]) -> None:
        """Give changed findings to the console, the hooks and the sinks."""
        self._console.tell(changes)
        for finding in sorted(changes, key=lambda finding: finding.explained_by is not None):  # the causes first
            self._outputs.finding(step, finding)

    def dropped(self) -> dict[str, int]:
        """What was never stored, by kind, and the events that never reached each sink, by its name."""
        events = {f"events for {name}": count for name, (count, _) in self._outputs.dropped().items()}
        return self._faults.losses() | events

    def own_metrics(self) -> dict[str, float]:
        """What the guard adds to a row of the trainer's log.

        That is `guard/verdict` (1 healthy, 0 unclear, -1 wasted, -2 hacked, -3 diverged), `guard/findings` (those open,
        of warning or worse), `guard/vetoes` and `guard/rollbacks`. `guard/check/<name>` is a check's mean score since
        the last call, and is left out if it scored nothing.
        """
        check_scores, self._check_scores = self._check_scores, {}
        checks = {f"guard/check/{name}": total / steps for name, (total, steps) in check_scores.items()}
        return checks | {
            "guard/verdict": VERDICT_CODES[verdict_of(self.findings)],
            "guard/findings": sum(finding.severity != "info" for finding in open_findings(self.findings)),
            "guard/vetoes": self._judge.veto_count,
            "guard/rollbacks": self._policy.rollbacks,
        }

    def known_good_steps(self) -> set[int]:
        """The steps whose checkpoints a rollback, or a resume after a stop, may still need."""
        return self._policy.needed_checkpoints(self._judge.suspicion(self._step))

    def resume_checkpoint(self) -> Path | None:
        """The checkpoint from which the report's post-mortem says to resume, if it does."""
        postmortem = self._postmortem
        if postmortem is None or postmortem.checkpoint is None or postmortem.rolled_back_to is not None:
            return None
        return Path(postmortem.checkpoint)

    def protect_checkpoints(self, step: int, due_for_deletion: Collection[Path]) -> None:
        """Call before the trainer saves at `step`, and rotates these checkpoints away."""
        needed = self._policy.needed_checkpoints(self._judge.suspicion(step))
        named = self.resume_checkpoint()
        if named is not None:
            needed.add(step_of(named) or 0)
        self._protection.before_rotation(needed, due_for_deletion)

    def on_checkpoint(self, checkpoint: Path) -> None:
        """The trainer has written a checkpoint, and rotated others away."""
        self.commands.on_checkpoint(checkpoint.absolute())
        named = self.resume_checkpoint()
        if self._postmortem and named is not None and not named.exists():  # a dry run protects none
            self._postmortem = replace(self._postmortem, checkpoint=None)
            self.recorder.add(self._postmortem)

    def save_state(self, step: int, checkpoint: Path) -> None:
        """Put the guard's state into the checkpoint that the trainer is about to write."""
        policy_state = self._policy.note_checkpoint(step, self._judge.suspicion(step))
        commanded_rate = None
        if any("learning_rate" in reply.values for reply in self.commands.standing):
            commanded_rate = read_values(self._capabilities, ["learning_rate"])["learning_rate"]
        state = GuardState(
            bookmark=self.recorder.bookmark(self._round_counts),
            rounds=self._round_counts,
            policy=policy_state,
            judge=self._judge.state(),
            beta=self._configured_beta,
            learning_rate=self._learning_rate.configured,
            undone=self.undone,
            output_dir=self._output_dir,
            commands=self.commands.standing,
            highest_learning_rate=commanded_rate,
        )
        write_state(checkpoint, state)

    def close(self, status: Status, reason: str | None) -> None:
        """Answer the last commands, give the last verdict, and wait for the records and the report."""
        with self._faults.shield("taking a command"):
            self.commands.receive(self.recorder.new_commands(is_last=True))
            self.commands.close(self._step)
        changes = []
        with self._faults.shield("running the detectors"):
            self.recorder.catch_up()
            self._pass_on_reviews()
            changes = self._judge.finish(self._step, reason if status == "crashed" else None)
        with self._faults.shield("closing the sinks"):
            self.tell(self._step, changes)
            self._outputs.status(self._step, status, reason, verdict=verdict_of(self.findings))
        for finding in changes:
            self.recorder.add(finding)
        self.recorder.close(status, reason)
        self._protection.close(status, self._postmortem)

    def _note_changes(self, changes: Sequence[Finding]) -> None:
        self._changes += changes
        for finding in changes:
            self.recorder.add(finding)

    def _record(self, decision: Decision) -> None:
        for action in decision.actions:
            self.recorder.add(action)
        postmortem = decision.postmortem
        if postmortem is None:
            return
        checkpoints = self._capabilities.checkpoints
        if decision.orders.stop and postmortem.checkpoint and not isinstance(checkpoints, Missing):
            with self._faults.shield("protecting a checkpoint"):  # the trainer may yet save once more, and rotate
                kept = self._protection.kept(postmortem.checkpoint, checkpoints.due_for_deletion())
                postmortem = replace(postmortem, checkpoint=kept)
        self._postmortem = postmortem
        self.recorder.add(postmortem)
        self.undone += _undone_by(decision, postmortem)

    def _on_reply(self, reply: CommandReply) -> None:
        self.recorder.add(reply)
        self._note_changes(self._judge.on_command(reply))
        if reply.rolled_back_to is not None:
            self.undone += ((reply.rolled_back_to + 1, reply.step - 1),)
        if reply.applied and "target_kl" in reply.values:
            self._protection.intervenes = True
        self._console.tell_of_command(reply)

    def _pass_on_reviews(self) -> None:
        """Give the judge what reviewers' labels and the last study of the behaviors say."""
        finding = self.recorder.label_finding
        self._judge.on_review([replace(finding, raised_step=self._step)] if finding else [])
        study_findings = self.recorder.study_findings()
        if study_findings is not None:
            self._judge.on_study([replace(found, raised_step=self._step) for found in study_findings])

    def _open_folder(self, start: RunStart, saved: GuardState | None, setup: Setup) -> None:
        claim = claim_folder(self._settings.reports_dir, start, saved, self._faults)
        if saved and claim.resumed:
            self._round_counts |= saved.rounds
            self._continues_folder = True
        self.recorder = FolderRecorder(claim, self._settings, setup, start.versions, self._faults)

    def _begin(self, saved: GuardState | None, carried: Carried) -> Orders:
        """The orders before the first step, which put back what the checkpoint's commands and steering had set."""
        values = carried.values
        values.pop("target_kl", None)
        if "beta" in values:
            self._policy.stop_steering()
        elif any("beta" in reply.values for reply in carried.replies) and self._configured_beta > 0:
            values["beta"] = self._configured_beta  # a loop's checkpoint has brought the one that was commanded
        commanded_rate = values.pop("learning_rate", None)
        if commanded_rate and saved and saved.highest_learning_rate:
            values["learning_rate"] = saved.highest_learning_rate  # the schedule has gone on since the command
        with self._faults.shield("taking a command"):
            self._carry_over(carried)

        suspicion = self._judge.suspicion(self._step)
        if saved is None:
            orders = self._policy.begin(self._step, suspicion, None)
        else:
            new_beta = saved.beta != self._configured_beta
            orders = self._policy.begin(self._step, suspicion, saved.policy, new_beta=new_beta)
        return replace(
            orders,
            learning_rate_factor=self._learning_rate.factor,
            values=values,
            dropped_prompts=self.commands.dropped_prompts,
        )

    def _carry_over(self, carried: Carried) -> None:
        """Take up the commands of earlier attempts."""
        for reply in carried.standing:
            self.commands.standing = in_force(self.commands.standing, reply)
            if not self._continues_folder:  # its records must show them too
                message = f"It was given at step {reply.step:,} of the run that wrote the checkpoint, and still holds."
                self.recorder.add(replace(reply, step=self._step, message=message))
        for reply in carried.replies:
            self.commands.reply(reply)
        if self._continues_folder and self.run_dir:
            later = carry_later(set_aside_replies(RunReader(self.run_dir)), self._step, self._configured)
            for reply in later.replies:
                self.commands.reply(reply)
            self.commands.receive(later.again)


def _undone_by(decision: Decision, postmortem: PostMortem) -> Spans:
    """The steps that a rollback has undone, or that a stop blames."""
    if postmortem.rolled_back_to is not None:  # what is saved or scored at this step is the restored state
        return ((postmortem.rolled_back_to + 1, postmortem.step - 1),)
    if decision.orders.stop:
        return ((postmortem.onset_step, postmortem.step),)
    return ()
