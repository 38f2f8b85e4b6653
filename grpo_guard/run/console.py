"""Tells the person who started a run what they must not miss."""

from collections.abc import Sequence
from pathlib import Path

from grpo_guard._core.faults import logger
from grpo_guard._core.findings_page import entry_url
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import one_line
from grpo_guard.detect.causes import is_evidence_against
from grpo_guard.detect.cures import with_folder
from grpo_guard.detect.registry import has_entry, kind_of
from grpo_guard.detect.verdict import open_findings
from grpo_guard.records import CommandReply, Finding, Severity

# They name a cause that the user can remove, whether or not a symptom has come yet.
_PLAIN_CAUSES = ("truncation", "dead_reward")


class Console:
    """Logs each cause as it opens, and each finding as it turns critical. Symptoms are left to the report.

    Args:
        run_dir: The run's folder, for the commands in advice.
        evidence_is_shown: Whether `terminal=True` prints each finding's evidence already, so that only advice is new.
    """

    def __init__(self, run_dir: Path | None = None, *, evidence_is_shown: bool = False) -> None:
        self._run_dir = run_dir
        self._evidence_is_shown = evidence_is_shown
        self._told: dict[str, Severity] = {}  # by key

    def tell(self, changes: Sequence[Finding]) -> None:
        """Take the findings that have just opened, changed or cleared."""
        for finding in open_findings(changes):
            if self._told.get(finding.key) in (finding.severity, "critical") or not _is_urgent(finding):
                continue
            self._told[finding.key] = finding.severity
            self._log(finding)

    def tell_of_command(self, reply: CommandReply) -> None:
        verb = "took" if reply.applied else "refused"
        words = mask_users_text(f"{reply.label} after step {reply.step:,}. {reply.message}")
        logger.warning("grpo-guard %s %s", verb, one_line(words))

    def _log(self, finding: Finding) -> None:
        parts = [with_folder(finding.advice, self._run_dir)]
        if not self._evidence_is_shown:
            parts.insert(0, finding.evidence)
        text = " ".join(one_line(part) for part in parts if part)
        if not text:
            return
        if has_entry(finding.kind, finding.subject):
            text += f" More: {entry_url(finding.kind)}"
        when = f"at step {finding.raised_step:,}" if finding.raised_step else "before the first step"
        logger.warning("grpo-guard found %s (%s) %s. %s", finding.kind, finding.severity, when, text)


def _is_urgent(finding: Finding) -> bool:
    if finding.severity == "info" or finding.explained_by is not None:
        return False
    if finding.severity == "critical" or finding.kind in _PLAIN_CAUSES or is_evidence_against(finding):
        return True
    kind = kind_of(finding)
    return kind is not None and (kind.subject == "set-up" or bool(kind.symptoms))
