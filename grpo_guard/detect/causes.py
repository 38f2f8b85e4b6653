"""Weighs a run's findings against each other: a cause takes its symptoms under it, and doubt withholds `healthy`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from grpo_guard.detect.kinds import DOUBTFUL_GAIN, LEARNING
from grpo_guard.detect.registry import kind_of
from grpo_guard.records import Finding


def settled(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, with each open one seen in the light of the others. Settling them twice changes nothing more."""
    findings = list(findings)
    problems = [finding for finding in findings if finding.cleared_step is None and finding.severity != "info"]
    if not problems:
        return findings
    is_doubted = any(map(is_evidence_against, problems))
    result = []
    for finding in findings:
        if finding.cleared_step is None:
            cause = _root_cause(finding, problems)
            if cause is not None:
                finding = _as_symptom(finding, cause)
            if finding.kind == LEARNING and is_doubted:
                finding = replace(finding, kind=DOUBTFUL_GAIN, subject="reward", advice="")
        result.append(finding)
    return result


def is_evidence_against(finding: Finding) -> bool:
    """Whether an open finding keeps a run from being healthy, however its reward rises."""
    kind = kind_of(finding)
    return finding.severity != "info" and kind is not None and kind.rules_out_healthy(finding)


def _as_symptom(finding: Finding, cause: Finding) -> Finding:
    """A critical cause names the verdict: a hack that has frozen the policy is still a hack."""
    finding = replace(finding, advice="", explained_by=cause.kind)
    cause_kind, own_kind = kind_of(cause), kind_of(finding)
    would_outrank = cause_kind and own_kind and own_kind.verdict not in (cause_kind.verdict, "wasted")
    if would_outrank and cause.severity == finding.severity == "critical":
        return replace(finding, severity="warning")
    return finding


def _root_cause(finding: Finding, problems: Sequence[Finding]) -> Finding | None:
    """The end of the chain of causes behind a finding, or None if nothing explains it."""
    chain = [finding]
    while True:
        cause = next((other for other in problems if other not in chain and _explains(other, chain[-1])), None)
        if cause is None:
            return chain[-1] if len(chain) > 1 else None
        chain.append(cause)


def _explains(cause: Finding, other: Finding) -> bool:
    kind = kind_of(cause)
    return kind is not None and kind_of(other) is not None and kind.explains(cause, other)
