"""The main rank's part of a guarded run: it judges each step, and has everything recorded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_guard.detect.live import LiveDetection, SavedDetection
from grpo_guard.faults import FaultLog, logger
from grpo_guard.recorder import Recorder
from grpo_guard.records import Action, Finding, PostMortem, Round, Status, StepMetrics
from grpo_guard.settings import GuardSettings
from grpo_guard.stability.policy import Orders, SavedPolicy, StabilityPolicy
from grpo_guard.store import run_folder as layout
from grpo_guard.store.claim import Claim, claim_again, claim_new
from grpo_guard.store.files import parse, read_json, write_json
from grpo_guard.store.protected import ProtectedCheckpoints
from grpo_guard.store.resume import Bookmark

STATE_FILE = "grpo_guard_state.json"


@dataclass(frozen=True)
class RunStart:
    step: int
    max_steps: int
    beta: float  # as the user set it
    learning_rate: float
    output_dir: Path
    checkpoint: Path | None  # that training resumes from
    settings: Mapping[str, Mapping[str, Any]]
    versions: Mapping[str, Any]
    notes: tuple[str, ...] = ()
    warnings: tuple[Finding, ...] = ()  # about the set-up


@dataclass(frozen=True)
class GuardState:
    """What travels in each of the trainer's checkpoints."""

    bookmark: Bookmark | None
    rounds: Mapping[str, int]
    policy: SavedPolicy
    detection: SavedDetection
    beta: float  # as the user set it
    learning_rate: float  # the configured one that the checkpoint's schedule stands for
    format_version: int = layout.FORMAT_VERSION


class Lead:
    def __init__(self, settings: GuardSettings, start: RunStart, faults: FaultLog) -> None:
        self._settings, self._start, self._faults = settings, start, faults
        saved = self._read_state(start.checkpoint) if start.checkpoint else None
        self._acts = bool(settings.target_kl or settings.rollback) and not settings.dry_run
        self._learning_rate, factor = start.learning_rate, 1.0
        if saved and saved.learning_rate != start.learning_rate:
            factor = self._meet_new_learning_rate(saved.learning_rate)
        self._rounds = {"train": 0, "eval": 0}
        self._postmortem: PostMortem | None = None
        self._detection = LiveDetection(
            settings, start.max_steps, faults, saved.detection if saved else SavedDetection()
        )
        self.recorder: Recorder | None = None  # the guard still acts when it cannot write
        with faults.shield("opening the run folder"):
            claim = self._claim(saved)
            self._rounds |= saved.rounds if saved and claim.resumed else {}
            self.recorder = Recorder(claim, settings, start.versions, faults)
        self.run_dir = self.recorder.folder if self.recorder else None
        self._protected = ProtectedCheckpoints(start.output_dir, self.run_dir.name if self.run_dir else "run")
        if start.checkpoint:
            self._protected.note(start.step, start.checkpoint)
        self._policy = StabilityPolicy(settings, start.beta, self._locate)
        new_beta = saved is not None and saved.beta != start.beta
        orders = self._policy.begin(start.step, saved.policy if saved else None, new_beta=new_beta)
        self.first_orders = replace(orders, learning_rate_factor=factor)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._detection.ledger.findings

    def on_round(self, round_: Round) -> None:
        self._rounds[round_.split] += 1
        round_ = replace(round_, index=self._rounds[round_.split])
        if self.recorder:
            self.recorder.round(round_)
        self._detection.on_round(round_)

    def on_veto(self, step: int, reason: str) -> None:
        self._act(self._policy.veto(step, reason))

    def on_failed_rollback(self, step: int, reason: str) -> None:
        self._act(Action("stop", step, reason))
        if self.recorder and self._postmortem:
            told = f"{self._postmortem.reason} {reason}"
            self.recorder.postmortem(replace(self._postmortem, reason=told, rolled_back_to=None))

    def on_step(self, row: StepMetrics) -> tuple[Orders, list[Finding]]:
        """The orders for every rank, and the findings that have changed."""
        row, guardrail = self._detection.complete(row), None
        try:
            decision = self._policy.decide(row)
            guardrail = decision.guardrail
        finally:
            if self.recorder:
                self.recorder.step(row, guardrail)
        self._postmortem = decision.postmortem or self._postmortem
        for action in decision.actions:
            self._act(action)
        orders = decision.orders
        news = self._detection.step(row, [*self._start.warnings, *decision.findings], orders.restore_step)
        if not orders.stop and orders.restore_step is None and (reason := self._detection.stop_reason(row.step, news)):
            self._act(Action("stop", row.step, reason, applied=not self._settings.dry_run))
            orders = orders if self._settings.dry_run else replace(orders, stop=reason)
        if self.recorder:
            for finding in news:
                self.recorder.finding(finding)
            if decision.postmortem:
                self.recorder.postmortem(decision.postmortem)
        return orders, news

    def protect_checkpoints(self, step: int, due_for_deletion: Collection[Path]) -> None:
        if not self._acts:
            return
        needed = self._policy.needed_checkpoints(step)
        self._protected.release_all_but(needed)
        for saved in needed:
            if self._protected.original(saved) in due_for_deletion:
                self._protected.protect(saved)

    def save_state(self, step: int, checkpoint: Path) -> None:
        mark = self.recorder.bookmark(self._rounds["train"]) if self.recorder else None
        state = GuardState(
            mark,
            self._rounds,
            self._policy.save(step),
            self._detection.saved(),
            self._start.beta,
            self._learning_rate,
        )
        checkpoint.mkdir(parents=True, exist_ok=True)
        write_json(checkpoint / STATE_FILE, state, durable=True)

    def close(self, status: Status, reason: str | None) -> None:
        if self.recorder:
            for finding in self._detection.ledger.unpublished():
                self.recorder.finding(finding)
            self.recorder.close(status, reason)
        if status == "finished":
            self._protected.release_all_but(())
        elif status == "stopped" and self._acts and self._postmortem and self._postmortem.checkpoint:
            self._protected.make_independent(Path(self._postmortem.checkpoint))

    def _meet_new_learning_rate(self, saved: float) -> float:
        """The trainer ignores a new rate in favour of the checkpoint's, though lowering it is the usual cure."""
        wanted = self._start.learning_rate
        if self._acts and saved > 0:
            return wanted / saved
        note = f"learning_rate={wanted:g} has no effect: the trainer goes on with the checkpoint's {saved:g}."
        self._start, self._learning_rate = replace(self._start, notes=(*self._start.notes, note)), saved
        return 1.0

    def _act(self, action: Action) -> None:
        if action.kind == "rollback" and action.applied:
            logger.warning("grpo-guard is rolling back at step %d. %s", action.step, action.reason)
        if self.recorder:
            self.recorder.action(action)

    def _locate(self, step: int) -> str | None:
        path = self._protected.find(step)
        if path and self._acts:
            with self._faults.shield("protecting a checkpoint"):
                path = self._protected.protect(step)
        return str(path) if path else None

    def _read_state(self, checkpoint: Path) -> GuardState | None:
        if (path := checkpoint / STATE_FILE).exists():
            with self._faults.shield("reading its state from the checkpoint"):
                row = read_json(path)
                layout.require_known_format(row, layout.FORMAT_VERSION, path)
                return parse(GuardState, row, path)
        return None

    def _claim(self, saved: GuardState | None) -> Claim:
        start, reports, now = self._start, self._settings.reports_dir, layout.now()
        info = layout.RunInfo(
            "", now, now, step=start.step, max_steps=start.max_steps, settings=start.settings, notes=start.notes
        )
        if saved and saved.bookmark:
            with self._faults.shield("reopening the run folder"):
                if claim := claim_again(reports, info, saved.bookmark):
                    for fault in claim.info.faults:
                        self._faults.add(fault)
                    return claim
        if start.checkpoint:
            why = (
                f"its folder, {saved.bookmark.folder.name}, is missing, in use, or has gone on from another checkpoint"
                if saved and saved.bookmark
                else "the checkpoint names no guarded run"
            )
            info = replace(info, notes=(*info.notes, f"Steps up to {start.step} are not in these records: {why}."))
        return claim_new(reports, info)
