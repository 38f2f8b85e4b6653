"""Brings later evidence into a run's findings: reviewers' labels, and the comparison on held-out prompts.

Neither passes through the live judge's records. Labels come from another process, during the run or long after it, and
a comparison is made once training has ended.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.audit.labels import SampleRef
from grpo_guard.detect.causes import settled
from grpo_guard.detect.held_out import Comparison, HeldOutRegression, comparison_finding, is_from_a_comparison
from grpo_guard.detect.kinds import DOUBTFUL_GAIN, HACKING, LEARNING
from grpo_guard.detect.labels import MIN_HACKED_GROUPS, LabelledSample, is_from_labels, labels_finding
from grpo_guard.detect.ledger import Ledger
from grpo_guard.records import Finding
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import RewardsOnly
from grpo_guard.store.writer import RunWriter


class LabelFollower:
    """Follows the labels of a run folder. While there is no new one, a call costs one look at the file's size.

    Args:
        folder: The run's. After a resume it needs a new follower.
        detectors: The user's choices, as in `guard()`. With reward hacking muted, no label counts.
    """

    def __init__(self, folder: Path, detectors: Mapping[str, object]) -> None:
        self._reader = RunReader(folder)
        self._is_muted = detectors.get(HACKING) is False
        self._size_read = 0
        self._places: dict[str, tuple[int, Hashable]] = {}  # the step and group of each audit sample, by its id
        self._newest_audit = 0
        self._finding: Finding | None = None

    def finding(self, step: int) -> Finding | None:
        """What the labels say now. If that is new, it is raised at `step`. A damaged file raises InputError, once."""
        size = self._reader.size(streams.LABELS)
        if size != self._size_read and not self._is_muted:
            self._size_read = size
            self._finding = labels_finding(self._labelled_samples(), step)
        return self._finding

    def _labelled_samples(self) -> list[LabelledSample]:
        """Those that describe the policy: not of an attempt that was set aside, nor of steps that were rolled back."""
        labels = self._reader.labels()
        if sum(label.label == "hack" for label in labels.values()) < MIN_HACKED_GROUPS:
            return []  # the audits can be large, so they are read only when they may matter
        self._read_new_audits()
        restored = {row.step: row.rolled_back_to for row in self._reader.read(streams.POSTMORTEMS)}
        undone = [range(target + 1, step + 1) for step, target in restored.items() if target is not None]
        samples = []
        for sample_id, label in labels.items():
            if sample_id not in self._places:
                continue
            step, group = self._places[sample_id]
            if not any(step in steps for steps in undone):
                samples.append(LabelledSample(label, step, group))
        return samples

    def _read_new_audits(self) -> None:
        for index in self._reader.audit_indices():
            if index < self._newest_audit:  # the newest is read again, as a second audit of its round replaces it
                continue
            for sample in self._reader.samples([index]):
                ref = SampleRef.of(sample, index)
                self._places[ref.id] = (sample.step or 0, ref.group)
            self._newest_audit = index


class ComparisonFollower:
    """Follows the held-out comparisons of a run folder. It takes `LabelFollower`'s arguments.

    Attributes:
        problem: Why the comparison cannot be read, if so. What the run has stored of it then holds.
    """

    def __init__(self, folder: Path, detectors: Mapping[str, object]) -> None:
        self.problem: str | None = None
        self._reader = RunReader(folder)
        self._is_muted = detectors.get(HeldOutRegression.kind) is False
        self._size_read = 0
        self._finding: Finding | None = None

    def applied_to(self, findings: list[Finding], step: int) -> list[Finding]:
        """The latest state of every finding, with what the comparison says now."""
        size = self._reader.size(streams.COMPARISONS)
        if size != self._size_read and not self._is_muted:
            self._size_read = size
            try:
                self._finding, self.problem = self._read(), None
            except InputError as error:
                self.problem = f"The held-out comparison was not judged. {error}"
        if self.problem or (self._finding is None and not any(map(is_from_a_comparison, findings))):
            return findings
        return _replaced(findings, is_from_a_comparison, self._finding, step)

    def _read(self) -> Finding | None:
        started_at = self._reader.info().started_at  # a resume changes it, and makes earlier comparisons stale
        stored = self._reader.read_as(streams.COMPARISONS, Comparison)
        comparisons = [comparison for comparison in stored if comparison.started_at == started_at]
        if not comparisons:
            return None
        trained_prompts = set()
        for round_ in self._reader.read_as(streams.TRAIN_ROUNDS, RewardsOnly):
            trained_prompts |= {group.prompt_id for group in round_.groups}
        return comparison_finding(comparisons, trained_prompts)


def reviewed(findings: Iterable[Finding], from_labels: Finding | None, step: int) -> list[Finding]:
    """The latest state of every finding, with `from_labels` in place of what the labels said before, and settled."""
    return _replaced(findings, is_from_labels, from_labels, step)


def _replaced(
    findings: Iterable[Finding], is_old: Callable[[Finding], bool], new: Finding | None, step: int
) -> list[Finding]:
    ledger = Ledger(findings)
    was_open = [finding for finding in ledger.findings if finding.cleared_step is None]
    still_open = [finding for finding in was_open if not is_old(finding)]
    if new is None and len(still_open) < len(was_open):
        still_open = list(map(undoubted, still_open))
    if new is not None:
        still_open.insert(0, new)  # a check that is named "labels" has the same key, and its word holds
    open_kinds = {finding.kind for finding in still_open}
    for position, finding in enumerate(still_open):
        if finding.explained_by is not None and finding.explained_by not in open_kinds:
            still_open[position] = replace(finding, explained_by=None)
    resettled = settled(still_open)
    causes = {finding.kind for finding in resettled if finding.explained_by is None}
    for position, finding in enumerate(still_open):
        if finding.explained_by in causes:  # of two causes that could explain it, the run has named this one
            resettled[position] = replace(resettled[position], explained_by=finding.explained_by)
    ledger.update(step, resettled)
    return list(ledger.findings)


def undoubted(finding: Finding) -> Finding:
    """A gain as it was before other findings put it in doubt. One that is doubtful in itself has advice, and stays."""
    if finding.kind == DOUBTFUL_GAIN and finding.subject and not finding.advice:
        return replace(finding, kind=LEARNING, subject="")
    return finding


def with_later_evidence(findings: Iterable[Finding], folder: Path) -> tuple[Finding, ...]:
    """The findings of a run that has ended, with its labels and comparisons. If those cannot be read, as they are."""
    findings = list(findings)
    with suppress(InputError, OSError):
        findings = _with_later_evidence(findings, RunReader(folder))
    return tuple(findings)


def _with_later_evidence(findings: list[Finding], reader: RunReader) -> list[Finding]:
    info = reader.info()
    from_labels = LabelFollower(reader.folder, info.guard.detectors).finding(info.step)
    if from_labels is not None or any(map(is_from_labels, findings)):
        findings = reviewed(findings, from_labels, info.step)
    return ComparisonFollower(reader.folder, info.guard.detectors).applied_to(findings, info.step)


def changed_by_review(reader: RunReader) -> list[Finding]:
    """The findings that a run folder's labels and comparison open, change or clear, beyond the stored ones."""
    stored = {finding.key: finding for finding in reader.read(streams.FINDINGS)}
    findings = _with_later_evidence(list(stored.values()), reader)
    return [finding for finding in findings if finding != stored.get(finding.key)]


def store_review(folder: Path) -> bool:
    """Add what the labels and the comparison change to the stored findings, from which a pack takes its verdict.

    It is for a folder that no run is writing. A live run takes in its labels by itself. Returns whether anything
    has changed.
    """
    writer = RunWriter(folder)
    changes = changed_by_review(RunReader(folder))
    for finding in changes:
        writer.append(streams.FINDINGS, finding)
    return bool(changes)
