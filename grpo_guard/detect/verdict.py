"""The one word for a run, from its findings alone."""

from collections.abc import Iterable

from grpo_guard.detect.kinds import LEARNING
from grpo_guard.records import Finding, Verdict

BAD_VERDICTS: tuple[Verdict, ...] = ("diverged", "hacked", "wasted")  # the first that applies is given
# For charts, which take only numbers.
VERDICT_CODES: dict[Verdict, int] = {"healthy": 1, "unclear": 0, "wasted": -1, "hacked": -2, "diverged": -3}

WORST_FIRST = ("critical", "warning", "info")


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """The worst verdict of any open critical finding. With none, a run is healthy only if it is seen to learn."""
    still_open = [finding for finding in findings if finding.cleared_step is None]
    implied = {implied_verdict(finding) for finding in still_open if finding.severity == "critical"}
    for verdict in BAD_VERDICTS:
        if verdict in implied:
            return verdict
    if any(finding.kind == LEARNING for finding in still_open):
        return "healthy"
    return "unclear"


def implied_verdict(finding: Finding) -> Verdict:
    """The verdict that a finding gives if it is critical. That of a user's own detector says that the run broke."""
    # Imported late: the command line and the pack's verifier load this module, and often need no detector.
    from grpo_guard.detect.registry import kind_of

    kind = kind_of(finding)
    return kind.verdict if kind else "diverged"


def open_findings(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that have not cleared: the worst first, and among equals the earliest.

    A cause is followed by its symptoms, and ranks as high as the worst of them.
    """
    ranked = sorted((finding for finding in findings if finding.cleared_step is None), key=_rank)
    causes = {finding.kind for finding in ranked if finding.explained_by is None}
    families: dict[str, list[Finding]] = {}
    explaining = causes & {finding.explained_by for finding in ranked}
    for finding in ranked:
        if finding.explained_by in explaining:
            families.setdefault(str(finding.explained_by), []).append(finding)
        else:
            families.setdefault(finding.kind if finding.kind in explaining else finding.key, []).append(finding)
    ordered = []
    for family in families.values():
        ordered += sorted(family, key=lambda finding: finding.explained_by is not None)
    return ordered


def cleared_findings(findings: Iterable[Finding]) -> list[Finding]:
    """The warnings and critical findings that are over, in the order given."""
    return [finding for finding in findings if finding.cleared_step is not None and finding.severity != "info"]


def _rank(finding: Finding) -> tuple[int, bool, int, int]:
    from grpo_guard.detect.causes import is_evidence_against

    leads = finding.severity == "critical" or is_evidence_against(finding)
    verdict = BAD_VERDICTS.index(implied_verdict(finding))
    return WORST_FIRST.index(finding.severity), not leads, verdict, finding.onset_step
