"""Keeps one finding for each cause, which opens, is updated and clears."""

from collections.abc import Iterable
from dataclasses import replace

from grpo_guard.detect.verdict import implied_verdict, open_findings
from grpo_guard.records import Finding

# An open finding's numbers change at every step. They are stored again after this many steps, and less often
# as the finding ages, so that a long run stores few.
MIN_STEPS_BETWEEN_UPDATES = 10
ROLLED_BACK = "The guard rolled it back."


class Ledger:
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self._findings = {finding.key: finding for finding in findings}
        self._given: dict[str, Finding] = {}  # between two looks, a detector gives the very same one again
        self._published: dict[str, tuple[int, Finding]] = {}

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._findings.values())

    def update(self, step: int, holding: Iterable[Finding]) -> list[Finding]:
        """Take the findings that hold at `step`, clear the rest, and return those worth storing now."""
        current = {finding.key: finding for finding in holding}
        news = []
        for key, known in self._findings.items():
            if key not in current and known.cleared_step is None:
                news.append(replace(known, cleared_step=step))
        self._findings |= {finding.key: finding for finding in news}
        return news + [stored for finding in current.values() if (stored := self._hold(step, finding))]

    def roll_back(self, step: int, restored: int) -> list[Finding]:
        """A fault that was rolled back becomes a warning, and is over. Returns the findings that changed."""
        undone = [
            replace(finding, severity="warning", evidence=f"{finding.evidence} {ROLLED_BACK}", cleared_step=step)
            for finding in open_findings(self.findings)
            if finding.severity == "critical"
            and (implied_verdict(finding) == "diverged" or finding.onset_step > restored)
        ]
        self._findings |= {finding.key: finding for finding in undone}
        return undone

    def unpublished(self) -> list[Finding]:
        """The open findings whose newest numbers have not been stored."""
        stored = [finding for _, finding in self._published.values()]
        return [finding for finding in self.findings if finding.cleared_step is None and finding not in stored]

    def _hold(self, step: int, finding: Finding) -> Finding | None:
        known = self._findings.get(finding.key)
        if self._given.get(finding.key) is finding and known and known.cleared_step is None:
            return None
        self._given[finding.key] = finding
        urgent = known is None or known.cleared_step is not None or known.severity != finding.severity
        if known and known.cleared_step is None:
            raised = finding.raised_step if urgent else known.raised_step
            finding = replace(finding, onset_step=min(known.onset_step, finding.onset_step), raised_step=raised)
        self._findings[finding.key] = finding
        published, as_published = self._published.get(finding.key, (finding.raised_step, None))
        wait = max(MIN_STEPS_BETWEEN_UPDATES, (published - finding.raised_step) // 4)
        if not urgent and (step - published < wait or finding == as_published):
            return None
        self._published[finding.key] = (step, finding)
        return finding
