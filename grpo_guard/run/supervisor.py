"""The entry point of a guarded run: an adapter hands its records in here, and is told what to do to its trainer.

Every rank has a supervisor and calls it at the same points. Only the main rank decides and writes. Each call to
`gather` stands outside the fault shields, so that a fault on one rank can never leave the others waiting.

Whatever may hold a user's or a model's text is masked here, or packed so that it is masked when it is read, before
any detector, audit, hook or file sees it.

One step goes like this:

1. `on_round_shares` joins the ranks' shares of a round. The main rank copies it into a `Parcel` for the analysis
process.
2. `before_update` asks every rank whether its gradients are finite. If one says no, all drop them.
3. `after_step` has the main rank judge the step, and sends its `Orders` to every rank. The same message says how many
commands wait, so a step without one has no further collective call.
4. Every rank carries out the orders, and then each command in turn. Only then do hooks and sinks hear of the findings.

A fault on another rank appears in the main rank's report.
"""

import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from grpo_guard._core.faults import Fault, FaultLog, logger
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import Masker, mask_users_text
from grpo_guard.config import GuardSettings
from grpo_guard.control.policy import Orders
from grpo_guard.records import Command, Finding, Group, Round, Status, StepMetrics
from grpo_guard.run.adapter import Adapter, Missing, NothingRestored, read_values, require, write_values
from grpo_guard.run.command_desk import possible_commands
from grpo_guard.run.main_rank import MainRank
from grpo_guard.run.parcel import Parcel
from grpo_guard.run.recorder import announce_text
from grpo_guard.run.state import RunStart, Spans, stamp_state
from grpo_guard.run.versions import stack_versions

_NUMBER_TYPES = frozenset((int, float, type(None)))

_Restoration = Literal["restored", "untouched", "broken"]  # what a rollback has done to one rank's state


@dataclass(frozen=True)
class _StartMessage:
    """What the main rank tells the others as a run begins."""

    orders: Orders = field(default_factory=Orders)
    run_dir: Path | None = None
    findings: Sequence[Finding] = ()  # from before a resume
    undone: Spans = ()
    waiting_commands: int = 0


@dataclass(frozen=True)
class _StepMessage:
    """What a rank tells the others after a step. The main rank gives decisions, the others faults and commands."""

    orders: Orders = field(default_factory=Orders)
    changed_findings: Sequence[Finding] = ()
    undone: Spans = ()
    waiting_commands: int = 0
    faults: Sequence[Fault] = ()
    commands: Sequence[Command] = ()  # from that rank's handle


class Supervisor:
    """One rank's part in one guarded run.

    An adapter calls `begin`; then for each step `on_round` or `on_round_shares`, `before_update` and `after_step`,
    with `on_log`, `before_save`, `after_save` and `on_checkpoint` where its trainer logs and saves; and at last `end`.

    Attributes:
        main_rank: What judges and records. None on the other ranks, and where it failed to start.
        stop_reason: Why the guard stopped the run.
        early_reason: Why another callback ended it.
        end_reason: Why it did not reach its last step, whoever ended it.
        undone: The steps that a rollback has undone, or that a stop blames.
    """

    def __init__(self, adapter: Adapter, settings: GuardSettings) -> None:
        self._adapter = adapter
        self._process_id = os.getpid()
        self._capabilities = adapter.capabilities
        self._settings = settings
        self._findings: dict[str, Finding] = {}  # what the other ranks have been told
        self._from_handle: deque[Command] = deque()  # any thread may add to it
        self._has_checkpoint = False
        self.faults = FaultLog()
        self.main_rank: MainRank | None = None
        self.status: Status = "running"
        self.stop_reason: str | None = None
        self.early_reason: str | None = None
        self.end_reason: str | None = None
        self.undone: Spans = ()
        self.run_dir: Path | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """All the findings so far, the cleared ones too."""
        if self.main_rank:
            return self.main_rank.findings
        return tuple(self._findings.values())

    def open(self, start: RunStart) -> None:
        """Begin on this rank alone. Enough to report a crash that comes before the first step."""
        if self._adapter.is_main:
            with self.faults.shield("starting"):
                self.main_rank = MainRank(self._settings, self._completed(start), self._capabilities, self.faults)
                self.run_dir = self.main_rank.run_dir

    def begin(self, start: RunStart) -> None:
        """Begin on every rank. The adapter says what it knows of its trainer, and the rest is added here."""
        self.open(start)
        if self.run_dir and not isinstance(self._capabilities.rollouts, Missing):
            with self.faults.shield("starting"):
                announce_text(self.run_dir, self._settings)
        own = _StartMessage()
        if self.main_rank:
            main = self.main_rank
            own = _StartMessage(main.first_orders, self.run_dir, self.findings, main.undone, main.commands.waiting)
        message = self._adapter.gather(own)[0]
        self.run_dir = message.run_dir
        self.undone = message.undone
        self._note_findings(message.findings)
        self._has_checkpoint = start.checkpoint is not None
        failure = self._carry_out(message.orders, start.step)
        if failure and self._adapter.is_main:
            self.faults.tell(Fault("taking up the commands from before the resume", failure))
        self._obey_commands(message.waiting_commands, start.step)

    def submit(self, command: Command) -> None:
        """Take a command from this rank's handle, on any thread. It waits for the end of a step."""
        self._from_handle.append(command)

    def on_round(self, round_: Round) -> None:
        """Take a whole round, on the main rank. Its text is copied at once, so the trainer may change it afterwards."""
        if self.main_rank:
            with self.faults.shield("checking a round"):
                self.main_rank.on_round(round_)

    def on_round_shares(self, shares: Sequence[Round] | None, group_size: int) -> None:
        """Take this rank's share of rounds that all the ranks generated together. Every rank must call it.

        Args:
            shares: This rank's rollouts of each round, or None if it failed to capture them. In rank order, a
                share's first group may be the rest of the one before it.
            group_size: How many rollouts a whole group has.
        """
        own = None
        if shares is not None and not self._adapter.is_main:
            # Packed here, since an error within the collective would leave the other ranks waiting.
            with self.faults.shield("capturing rollouts"):
                own = [Parcel.of(share).for_another_rank() for share in shares]
        parcels = self._adapter.gather_on_main(own)[1:]
        # A round with one rank's share missing would give wrong numbers. The trainer's own means stand in for it.
        if self.main_rank is None or shares is None or None in parcels:
            return
        with self.faults.shield("capturing rollouts"):
            others = [list(map(Parcel.unmasked, of_rank)) for of_rank in parcels if of_rank is not None]
            for shares_by_rank in zip(shares, *others, strict=True):
                with self.faults.shield("checking a round"):
                    self.main_rank.on_round(joined_shares(shares_by_rank, group_size))

    def before_update(self, step: int) -> None:
        """Refuse the coming optimizer step on every rank, if any rank's gradients are not finite."""
        veto = self._capabilities.veto
        if isinstance(veto, Missing):
            return
        usable = True
        with self.faults.shield("checking the gradients"):
            usable = veto.gradients_are_usable()
        usable_by_rank = self._adapter.gather(usable)
        if all(usable_by_rank):
            return
        with self.faults.shield("refusing an update"):
            if not self._settings.dry_run:
                veto.drop_gradients()
            if self.main_rank:
                self.main_rank.on_veto(step, _veto_reason(usable_by_rank))

    def after_step(self, row: StepMetrics) -> StepMetrics:
        """Have a step judged, and carry out the orders. Returns `row`, on the main rank with what its rollouts show."""
        orders = Orders()
        own_commands = self._take_from_handle()
        if self.main_rank:
            with self.faults.shield("judging a step"):
                orders, row = self.main_rank.on_step(row)
            with self.faults.shield("taking a command"):
                self.main_rank.take_commands(row, own_commands)
        decided = self._share(orders, own_commands)
        changed_findings = list(decided.changed_findings)
        self._carry_out(decided.orders, row.step)
        self._obey_commands(decided.waiting_commands, row.step)
        if decided.orders.restore_step is not None or decided.waiting_commands:
            changed_findings += self._share(Orders(), ()).changed_findings
        if self.main_rank:  # only now, so that no hook or sink comes before the guard's own orders
            with self.faults.shield("telling of a finding"):
                self.main_rank.tell(row.step, changed_findings)
        return row

    def own_metrics(self, beta: float) -> dict[str, float]:
        """The guard's numbers for the trainer's log. Empty off the main rank."""
        if self.main_rank:
            with self.faults.shield("adding its metrics to a log"):
                return self.main_rank.own_metrics() | {"guard/beta": float(beta)}
        return {}

    def behavior_shares(self, *, is_last: bool) -> dict[str, float]:
        """The shares of the user's behaviors, for that log. They come when ready, and only the last row waits."""
        if self.main_rank:
            with self.faults.shield("adding its metrics to a log"):
                return self.main_rank.recorder.behavior_shares(is_last=is_last)
        return {}

    def on_log(self, step: int, row: Mapping[str, object]) -> None:
        """Pass a row of the trainer's log on to the hooks, the sinks and the metrics file."""
        if self.main_rank:
            with self.faults.shield("passing on a log row"):
                # The outputs mask every event. A row with more than numbers holds the user's text, and needs more.
                if not _NUMBER_TYPES.issuperset(map(type, row.values())):
                    row = mask_users_text(to_plain(row))
                self.main_rank.on_log(step, row)

    def before_save(self, step: int, checkpoint: Path) -> None:
        """Put the guard's state into a checkpoint that the trainer is about to write."""
        checkpoints = self._capabilities.checkpoints
        if self.main_rank is None or isinstance(checkpoints, Missing):
            return
        with self.faults.shield("protecting a checkpoint"):
            self.main_rank.protect_checkpoints(step, checkpoints.due_for_deletion())
        with self.faults.shield("saving its state in a checkpoint"):
            self.main_rank.save_state(step, checkpoint)

    def after_save(self, checkpoint: Path) -> None:
        """Note in the guard's state which files the trainer has now written, so that a later overwrite shows."""
        if self.main_rank:
            with self.faults.shield("saving its state in a checkpoint"):
                stamp_state(checkpoint)

    def on_checkpoint(self, checkpoint: Path) -> None:
        """A checkpoint is whole, and has its name."""
        self._has_checkpoint = True
        if self.main_rank:
            with self.faults.shield("taking a command"):
                self.main_rank.on_checkpoint(checkpoint)

    def end(self, status: Status, reason: str | None) -> None:
        """End the run on this rank, and write its last report. Only the first call counts."""
        # A forked child that leaves by an exception passes through here too, and the run is not its to end.
        if self.status != "running" or os.getpid() != self._process_id:
            return
        if status == "finished" and self.stop_reason:
            status = "stopped"
            reason = self.stop_reason
        self.status = status
        self.end_reason = reason
        if self.main_rank:
            with self.faults.shield("closing the run"):
                self.main_rank.receive(self._take_from_handle())
                self.main_rank.close(status, reason)
        if not isinstance(self._capabilities.snapshot_rollback, Missing):
            self._capabilities.snapshot_rollback.forget_snapshots()

    def _completed(self, start: RunStart) -> RunStart:
        """The adapter's description, with what is the same for every adapter, and without secrets."""
        masker = Masker(any_field_value=True)
        sections = {"guard": self._settings.stored(), **start.settings}
        commands = possible_commands(self._capabilities, dry_run=self._settings.dry_run)
        sections["run"] = {**sections.get("run", {}), "commands": commands}
        notes = [*self._capabilities.blind_spots(), *start.notes]
        return replace(
            start, settings=masker.mask(to_plain(sections)), versions=stack_versions(), notes=tuple(masker.mask(notes))
        )

    def _note_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._findings[finding.key] = finding

    def _take_from_handle(self) -> list[Command]:
        return [self._from_handle.popleft() for _ in range(len(self._from_handle))]

    def _share(self, orders: Orders, own_commands: Sequence[Command]) -> _StepMessage:
        """Every rank learns what the main rank has decided, which is returned. The main rank learns of the others."""
        main = self.main_rank
        own = _StepMessage()
        if main:
            own = _StepMessage(orders, main.take_changes(), main.undone, main.commands.waiting)
        elif not self._adapter.is_main:
            own = _StepMessage(faults=self.faults.take_new(), commands=own_commands)
        messages = self._adapter.gather(own)
        decided = messages[0]
        self.undone = decided.undone
        self._note_findings(decided.changed_findings)
        if self._adapter.is_main:
            for rank, message in enumerate(messages):
                for fault in message.faults:
                    self.faults.add(replace(fault, where=f"{fault.where} on rank {rank}"))
        if main and any(message.commands for message in messages):
            main.receive(_not_repeated(own_commands, [message.commands for message in messages]))
        return decided

    def _obey_commands(self, count: int, step: int) -> None:
        """Carry out the waiting commands. All ranks must know `count`.

        They go one at a time, so that each meets the run as the one before has left it.
        """
        for _ in range(count):
            orders = None
            if self.main_rank:
                with self.faults.shield("taking a command"):
                    orders = self.main_rank.orders_for_command(self.stop_reason)
            orders = self._adapter.gather(orders)[0]
            if orders is None:
                continue
            failure = self._carry_out(orders, step, on_command=True)
            if self.main_rank:
                with self.faults.shield("taking a command"):
                    self.main_rank.commands.conclude(orders, failure)

    def _carry_out(self, orders: Orders, step: int, *, on_command: bool = False) -> str | None:
        """Apply orders to this rank's trainer. Returns why not, if a rollback or a person's change has failed.

        The guard's own orders follow from the settings, which were checked against the capabilities before training.
        """
        if orders.restore_step is not None:
            failure = self._roll_back(step, orders.restore_step, orders.restore_path, on_command=on_command)
            if failure:
                return failure
        if orders.stop:
            self._stop(step, orders.stop)
        if orders.beta is not None:
            with self.faults.shield("setting beta"):
                require(self._capabilities.steering, "target_kl").set_beta(orders.beta)
        if orders.learning_rate_factor != 1:
            with self.faults.shield("setting the learning rate"):
                require(self._capabilities.learning_rate, "rollback").scale_learning_rate(orders.learning_rate_factor)
        if orders.snapshots is not None:
            with self.faults.shield("taking a snapshot"):
                require(self._capabilities.snapshot_rollback, "rollback").take_snapshot(step, orders.snapshots)
        if orders.save:
            require(self._capabilities.commands.saving, "save").save_after_this_step()
        if orders.dropped_prompts:
            with self.faults.shield("dropping prompts"):
                require(self._capabilities.commands.dropping, "drop-prompts").set_dropped(orders.dropped_prompts)
        return self._set_values(orders.values) if orders.values else None

    def _set_values(self, values: Mapping[str, float]) -> str | None:
        """Set values on all the ranks or on none, or their weights would drift apart. Returns why, if on none."""
        earlier: Mapping[str, float] = {}
        failure = None
        try:
            earlier = read_values(self._capabilities, values)
            write_values(self._capabilities, values)
        except Exception as error:  # noqa: BLE001  # the other ranks must hear of it
            failure = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        failures = [failure for failure in self._adapter.gather(failure) if failure is not None]
        if not failures:
            return None
        with self.faults.shield("taking a command back"):
            now = read_values(self._capabilities, earlier)
            write_values(self._capabilities, {name: value for name, value in earlier.items() if value != now[name]})
        return failures[0]

    def _roll_back(self, step: int, target: int, checkpoint: str | None, *, on_command: bool) -> str | None:
        """Go back on every rank, to a checkpoint or else to the snapshot of `target`. Returns why not, if not."""
        outcome = self._restore_everywhere(target, checkpoint)
        if outcome == "untouched" and on_command:
            return f"{checkpoint} cannot be read, so the run goes on as it was."
        failure = None
        if outcome != "restored":
            failure = f"The rollback to step {target} failed, so the weights cannot be trusted."
            self._stop(step, failure)
        saving = self._capabilities.commands.saving
        # Otherwise a resume from the newest checkpoint could load the weights that were just rejected.
        if not failure and not isinstance(saving, Missing) and (saving.saves_regularly or self._has_checkpoint):
            saving.save_after_this_step()
        if self.main_rank:
            with self.faults.shield("rolling back"):
                self.main_rank.on_rollback(failure)
        return failure

    def _restore_everywhere(self, target: int, checkpoint: str | None) -> _Restoration:
        """Restore on every rank, and return what came of it.

        A rank that fares otherwise than the main one, as on a node with no shared disk, is sent that one's state.
        """
        loading = self._capabilities.checkpoint_rollback
        snapshots = self._capabilities.snapshot_rollback
        own: _Restoration = "restored"
        error = None
        try:
            if checkpoint:
                require(loading, "rollback").restore_checkpoint(Path(checkpoint))
            else:
                require(snapshots, "rollback").restore_snapshot(target)
        except Exception as raised:  # noqa: BLE001  # the other ranks must hear of it
            own = "untouched" if isinstance(raised, NothingRestored) else "broken"
            error = raised
        if error is not None and (self._adapter.is_main or own == "broken"):
            self.faults.record("rolling back", error)
        outcomes = self._adapter.gather(own)
        if outcomes[0] == "broken" or len(set(outcomes)) == 1:
            return outcomes[0]
        is_copied = False
        with self.faults.shield("copying the main rank's weights"):
            require(loading if checkpoint else snapshots, "rollback").copy_main_rank()
            is_copied = True
        return outcomes[0] if all(self._adapter.gather(is_copied)) else "broken"

    def _stop(self, step: int, reason: str) -> None:
        self.stop_reason = reason
        self._adapter.stop()
        if self._adapter.is_main:
            logger.warning("grpo-guard is stopping the run at step %d. %s", step, reason)


def _not_repeated(own: Sequence[Command], by_rank: Sequence[Sequence[Command]]) -> list[Command]:
    """The other ranks' commands, without those that repeat another rank's. A callback runs on every rank."""
    known = [replace(command, id="") for command in own]
    new = []
    for commands in by_rank:
        new += [command for command in commands if replace(command, id="") not in known]
        known += [replace(command, id="") for command in commands]
    return new


def joined_shares(shares: Sequence[Round], group_size: int) -> Round:
    """One round from every rank's share of it. A group that spans ranks is put together again."""
    groups: list[Group] = []
    for share in shares:
        for group in share.groups:
            if groups and len(groups[-1].rollouts) < group_size:
                groups[-1] = replace(groups[-1], rollouts=groups[-1].rollouts + group.rollouts)
            else:
                groups.append(group)
    return replace(shares[0], groups=tuple(groups))


def _veto_reason(usable_by_rank: Sequence[bool]) -> str:
    if not any(usable_by_rank):
        return "The gradient was not finite."
    ranks = [str(rank) for rank, usable in enumerate(usable_by_rank) if not usable]
    return f"The gradient was not finite on rank {', '.join(ranks)}."
