"""Keeps one finding for each cause, which opens, is updated and clears."""

from collections.abc import Iterable
from dataclasses import replace

from grpo_guard.detect.hacking.paid_behavior import is_from_a_behavior
from grpo_guard.detect.verdict import implied_verdict, open_findings
from grpo_guard.records import Finding

# An open finding's numbers change at every step. They are stored again after this many steps, and less often
# as the finding ages, so that a long run stores few.
_MIN_STEPS_BETWEEN_UPDATES = 10


def rolled_back(finding: Finding) -> Finding:
    """What is left of a critical finding once its cause has been undone."""
    return replace(finding, severity="warning", evidence=f"{finding.evidence} The guard rolled it back.")


class Ledger:
    """The latest state of every finding that a run has had. Its methods return the changes that are worth storing."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings = {finding.key: finding for finding in findings}
        self._given: dict[str, Finding] = {}  # until it runs again, a detector gives the very same object
        self._published: dict[str, tuple[int, Finding]] = {}  # with the step at which each was last returned

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._findings.values())

    def dated(self, finding: Finding) -> Finding:
        """With the earliest onset that it has had since it opened, which is the one that reports show."""
        known = self._open_twin(finding)
        if known is None or finding.onset_step <= known.onset_step:
            return finding
        return replace(finding, onset_step=known.onset_step)

    def update(self, step: int, still_open: Iterable[Finding]) -> list[Finding]:
        """Take the findings that are open at `step`, and clear the rest. Of two with one key, the later holds."""
        current = {finding.key: finding for finding in still_open}
        changes = []
        for key, known in self._findings.items():
            if key not in current and known.cleared_step is None:
                self._findings[key] = replace(known, cleared_step=step)
                changes.append(self._findings[key])
        for finding in current.values():
            changed = self._take(step, finding)
            if changed is not None:
                changes.append(changed)
        return changes

    def roll_back(self, step: int, restored_step: int) -> list[Finding]:
        """Clear the critical findings that a rollback has undone."""
        changes = []
        for finding in open_findings(self.findings):
            is_undone = implied_verdict(finding) == "diverged" or finding.onset_step > restored_step
            if finding.severity == "critical" and is_undone:
                self._findings[finding.key] = replace(rolled_back(finding), cleared_step=step)
                changes.append(self._findings[finding.key])
        return changes

    def unpublished(self) -> list[Finding]:
        """The open findings whose newest numbers have not been returned."""
        published = [finding for _, finding in self._published.values()]
        return [finding for finding in self.findings if finding.cleared_step is None and finding not in published]

    def _open_twin(self, finding: Finding) -> Finding | None:
        """Its earlier state, unless that has cleared or rests on other evidence."""
        known = self._findings.get(finding.key)
        if known is None or known.cleared_step is not None or is_from_a_behavior(known) != is_from_a_behavior(finding):
            return None
        return known

    def _take(self, step: int, finding: Finding) -> Finding | None:
        known = self._open_twin(finding)
        if known is not None and self._given.get(finding.key) is finding:
            return None
        self._given[finding.key] = finding

        is_urgent = known is None or known.severity != finding.severity
        if known is not None:
            raised_step = finding.raised_step if is_urgent else known.raised_step
            finding = replace(self.dated(finding), raised_step=raised_step)
        self._findings[finding.key] = finding

        published_step, as_published = self._published.get(finding.key, (finding.raised_step, None))
        wait = max(_MIN_STEPS_BETWEEN_UPDATES, (published_step - finding.raised_step) // 4)
        has_new_cause = known is not None and known.explained_by != finding.explained_by
        if not is_urgent and not has_new_cause and (step - published_step < wait or finding == as_published):
            return None
        self._published[finding.key] = (step, finding)
        return finding
