"""Judges a run again, with the scores of independent checks that it never had."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from grpo_guard.behaviors.types import Explanation
from grpo_guard.detect.hacking.detector import SUSPECTED
from grpo_guard.detect.hacking.paid_behavior import behavior_findings, is_from_a_behavior
from grpo_guard.detect.kinds import HACKING
from grpo_guard.ingest.log import Log
from grpo_guard.pipeline.diagnosis import Diagnosis, advance
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.records import Finding, Group, GroupKey, Round, StepMetrics
from grpo_guard.stats.descriptive import finite_mean
from grpo_guard.store.reader import Timed
from grpo_guard.store.run_info import RunInfo

GroupScores = Mapping[str, Sequence[float | None]]  # by check, a score for each rollout


def diagnose_with_checks(
    log: Log, names: Collection[str], scores: Mapping[GroupKey, GroupScores], explanation: Explanation
) -> Diagnosis:
    """The diagnosis that a run would have had with more checks.

    Args:
        log: The run.
        names: Of the checks. One of the run's own with such a name no longer counts.
        scores: Of the training groups that they have scored.
        explanation: Of those groups, with their scores.
    """
    return advance(_CheckedReplayer(log, names, scores, explanation), log).diagnosis


def with_checks(group: Group, names: Collection[str], scores: GroupScores) -> Group:
    """A group with these scores, and without any that the run has stored under one of `names`."""
    rollouts = []
    for position, rollout in enumerate(group.rollouts):
        kept = {name: score for name, score in rollout.checks.items() if name not in names}
        new = {name: of_check[position] for name, of_check in scores.items()}
        rollouts.append(replace(rollout, checks=kept | new))
    return replace(group, rollouts=tuple(rollouts))


class _CheckedReplayer(Replayer):
    def __init__(
        self, log: Log, names: Collection[str], scores: Mapping[GroupKey, GroupScores], explanation: Explanation
    ) -> None:
        super().__init__(log, {})
        self._names = names
        self._scores = scores
        self._explanation = explanation
        self._since_last_step: defaultdict[str, list[float | None]] = defaultdict(list)
        # Also where some text may be lacking. The findings that the live run stored then hold beside the new ones.
        self._with_rounds = log.info is not None

    def _add(self, record: Timed) -> None:
        if isinstance(record, Round) and record.split == "train":
            groups = []
            for position, group in enumerate(record.groups):
                scores = self._scores.get((record.index, position), {})
                groups.append(with_checks(group, self._names, scores))
                for name, of_check in scores.items():
                    self._since_last_step[name] += of_check
            record = replace(record, groups=tuple(groups))
        super()._add(record)

    def _add_step(self, row: StepMetrics) -> None:
        """The judge does not fill in the step of a dump, and only a step with a score counts as checked."""
        means = {name: finite_mean(self._since_last_step.pop(name, ())) for name in self._names}
        super()._add_step(replace(row, checks={**row.checks, **means}))

    def _study_the_behaviors(self) -> None:
        """The stored studies of a run folder never saw these checks either."""
        self._judge.on_study(behavior_findings(self._explanation))

    def _stored_findings(self, info: RunInfo) -> Iterator[Finding]:
        """In a run with a check, the hack detector does not guess."""
        for finding in super()._stored_findings(info):
            is_a_guess = finding.subject == SUSPECTED and not is_from_a_behavior(finding)
            if finding.kind != HACKING or not (is_a_guess or finding.subject in self._names):
                yield finding
