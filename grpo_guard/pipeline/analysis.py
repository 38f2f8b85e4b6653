"""The slow half of the pipeline: batch metrics, the plug-ins' measurements, the user's behaviors, and audits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.plugins import extensions
from grpo_guard.audit.auditor import Auditor
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.config import GuardSettings
from grpo_guard.detect.hacking.paid_behavior import is_from_a_behavior
from grpo_guard.detect.labels import is_from_labels
from grpo_guard.monitor.batch_metrics import BatchContext
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.records import AuditPack, Finding, GroupKey, Round
from grpo_guard.rewards.errands import Dispatch
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.rounds import with_ids

if TYPE_CHECKING:
    from grpo_guard.behaviors.tracking import BehaviorTracker


class PluginAnalysis(Protocol):
    """A plug-in's analysis of one run."""

    def with_sound_histories(self, round_: Round) -> Round:
        """The next round, with None in place of each history that the plug-in cannot read."""

    def on_round(self, round_: Round, batch_index: int) -> list[object]:
        """Measure the round that has just been made sound. Returns records for the report."""

    def finish(self) -> list[object]:
        """The same for what it still holds when the run has ended."""


class AnalysisExtension(Protocol):
    """The extension point "analysis"."""

    def __call__(self, monitor: BatchMonitor, faults: FaultLog, dispatch: Dispatch | None) -> PluginAnalysis:
        """Begin the analysis of a run. It stores what it measures through `monitor`."""


class RolloutAnalysis:
    """Takes a run's rounds and findings in order, live or in a replay, and gives the same records in both.

    The records are each AuditPack, Explanation and RoundMarks, which the caller stores, and what the plug-ins have for
    the report. Nothing that steers training waits for them. Text must be masked before it comes here.

    Args:
        settings: The audit budget and the user's audit scorers are taken from here.
        run_id: Seeds the uniform random sample.
        monitor: Counts the batches, and stores their metrics.
        faults: Gets malformed histories, and the failures of a user's scorer or of a plug-in.
        dispatch: Runs the user's code in the training process. Without it, scorers have no part.
        tracker: Marks the user's behaviors. Only a live run has one.
        behaviors: What has been read of the run's earlier rounds.
    """

    def __init__(
        self,
        settings: GuardSettings,
        run_id: str,
        monitor: BatchMonitor,
        faults: FaultLog,
        dispatch: Dispatch | None = None,
        tracker: "BehaviorTracker | None" = None,
        behaviors: RunningStudy | None = None,
    ) -> None:
        self._behaviors = behaviors or RunningStudy({})
        self._faults = faults
        self._tracker = tracker
        self._monitor = monitor
        self._auditor = Auditor(settings, run_id, faults, dispatch)
        starters: Sequence[AnalysisExtension] = extensions("analysis")
        self._plugins = [start(monitor, faults, dispatch) for start in starters]
        self._newest: tuple[Round, Round] | None = None  # as it was given, and with sound histories

    def with_sound_histories(self, round_: Round) -> Round:
        """A training round as it is analysed: with ids, and with None in place of each malformed history.

        Only a caller that keeps the round, as for `recent_rounds.jsonl`, needs this. It may come just before or
        after `on_round`, which takes either form: the newest round is checked, and its faults counted, only once.
        """
        if self._newest is not None:
            given, sound = self._newest
            if round_ is given or round_ is sound:
                return sound
        sound = round_
        for plugin in self._plugins:
            sound = plugin.with_sound_histories(sound)
        sound = with_ids(sound)
        self._newest = (round_, sound)
        return sound

    def on_round(self, round_: Round, *, ranks: bool = True) -> list[object]:
        """Measure and audit a round. An evaluation's round gives nothing. Ranking it is the slowest part."""
        if round_.split != "train":
            return []
        round_ = self.with_sound_histories(round_)
        metrics = self._monitor.log_round(round_)
        records = []
        for plugin in self._plugins:
            records += plugin.on_round(round_, metrics["batch_index"])
        with self._faults.shield("reading the behaviors"):
            self._behaviors.add(round_)
        if self._tracker:
            records += self._on_marks(self._tracker.on_round(round_))
        if self._behaviors.is_due and ranks:
            records += self.explain()
        return records + _as_records(self._auditor.on_round(round_, metrics, ranks=ranks, study=self._behaviors.latest))

    def explain(self) -> list[object]:
        """Study the behaviors now, if anything is new. That takes up to a few seconds."""
        with self._faults.shield("studying the behaviors"):
            study = self._behaviors.study() if self._behaviors.has_news else None
            return [study.explanation] if study else []
        return []

    def audit_again(self, round_: Round) -> list[object]:
        """Audit a round that an earlier analysis has measured, and whose samples went with it."""
        return _as_records(self._auditor.on_round(self.with_sound_histories(round_), {}, study=self._behaviors.latest))

    def on_round_without_text(self, round_: Round) -> None:
        """Count a training round whose text was dropped, and measure its numbers."""
        self._behaviors.count(round_)
        self._monitor.log_round(round_, BatchContext(has_completions=False))

    def held_groups(self) -> set[GroupKey]:
        """The groups that a later audit may show."""
        return self._auditor.held_groups()

    def on_finding(self, finding: Finding) -> list[object]:
        """Audit the groups from around the onset of a finding that is new or has turned critical."""
        if is_from_labels(finding) or is_from_a_behavior(finding):  # they come at moments that no replay could repeat
            return []
        return _as_records(self._auditor.on_finding(finding))

    def finish(self) -> list[object]:
        """Publish what still waits, when the run has ended."""
        records = [record for plugin in self._plugins for record in plugin.finish()]
        records += self.last_marks()
        return records + self.explain() + _as_records(self._auditor.finish())

    def last_marks(self) -> list[object]:
        """Wait a little for the user's functions and judges that are still at work."""
        return self._on_marks(self._tracker.finish()) if self._tracker else []

    def _on_marks(self, lines: Sequence[RoundMarks]) -> list[object]:
        """All new marks of the user's behaviors pass here. Those of a function or a judge may be of earlier rounds."""
        self._behaviors.add_marks(lines)
        return list(lines)


def _as_records(audit: AuditPack | None) -> list[object]:
    if audit is None:
        return []
    return [audit]
