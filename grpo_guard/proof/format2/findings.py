"""The stored findings as bad news, and the verdict that a pack may state."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from grpo_guard.proof.format1.bad_news import MAX_ITEMS
from grpo_guard.proof.format1.evidence import FINDINGS, Evidence, Finding
from grpo_guard.proof.format1.schema import TERMS
from grpo_guard.proof.format1.wording import line
from grpo_guard.proof.format2.schema import BadNews, Terms
from grpo_guard.store.pack_contents import Unreadable

_BAD_VERDICTS = ("wasted", "hacked", "diverged")
# Release 0.1 called a run healthy beside an open warning of these kinds.
_EVIDENCE_AGAINST = ("reward_hacking", "overfitting", "degenerate_text")
# By kind and subject, the findings that a pack says in its own words, and the kind of that bad news.
_RESTATED = {("held_out_regression", "held-out comparison"): "held_out"}


@dataclass
class _Story:
    """All that the lines of one key say. The last holds, and one that has cleared or softened is still told."""

    last: Finding
    told: Finding  # the last that was a warning or critical
    critical_step: int | None = None

    @property
    def is_open(self) -> bool:
        return self.last.cleared_step is None and self.last.severity != "info"

    @property
    def is_critical(self) -> bool:
        return self.is_open and self.last.severity == "critical"

    @property
    def rules_out_healthy(self) -> bool:
        return self.is_critical or (self.is_open and self.last.kind in _EVIDENCE_AGAINST)

    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        was_critical = self.critical_step is not None
        return (
            not self.is_critical,
            not self.rules_out_healthy,
            not self.is_open,
            not was_critical,
            self.told.onset_step,
        )

    def in_words(self) -> str:
        finding = self.told
        when = f"from step {finding.onset_step}"
        if not self.is_open:
            when += ", cleared" if finding.cleared_step is None else f", cleared at step {finding.cleared_step}"
        if self.critical_step is not None and finding.severity != "critical":
            when += f", critical at step {self.critical_step}"
        return line(f"{finding.severity.capitalize()}, {finding.kind}, {when}: {finding.evidence}".strip())


def news(evidence: Evidence, told_kinds: Container[str]) -> tuple[list[BadNews], list[BadNews]]:
    """The open critical findings, and the others. `told_kinds` are those of the other news against the run."""
    stories = []
    for story in sorted(_stories(evidence.findings), key=_Story.rank):
        if _RESTATED.get((story.last.kind, story.last.subject)) not in told_kinds:
            stories.append(story)
    critical: list[BadNews] = []
    others: list[BadNews] = []
    for story in stories[:MAX_ITEMS]:
        (critical if story.is_critical else others).append(
            BadNews("finding", story.in_words(), story.rules_out_healthy)
        )
    if len(stories) > MAX_ITEMS:
        others.append(BadNews("finding", f"{len(stories) - MAX_ITEMS:,} more like these are in {FINDINGS}."))
    return critical, others


def require_fitting_verdict(evidence: Evidence, terms: Terms) -> None:
    """Any release's verdict is a bad one just if a critical finding is open, and healthy only if the run learns."""
    latest = {(finding.kind, finding.subject): finding for finding in evidence.findings}
    still_open = [finding for finding in latest.values() if finding.cleared_step is None]
    is_bad = any(finding.severity == "critical" for finding in still_open)
    learns = any(finding.kind == "learning" for finding in still_open)
    if is_bad != (terms.verdict in _BAD_VERDICTS) or (terms.verdict == "healthy" and not learns):
        raise Unreadable(TERMS, f'its verdict "{terms.verdict}" does not follow from {FINDINGS}')


def verdict(terms: Terms, bad_news: Sequence[BadNews]) -> str:
    """The judge's word. A pack can only withhold `healthy`, for evidence that the judge did not see or was muted on."""
    if terms.verdict == "healthy" and any(item.rules_out_healthy for item in bad_news):
        return "unclear"
    return terms.verdict


def _stories(findings: Sequence[Finding]) -> Iterator[_Story]:
    stories: dict[tuple[str, str], _Story] = {}
    for finding in findings:
        key = (finding.kind, finding.subject)
        if finding.severity != "info":
            story = stories.setdefault(key, _Story(finding, finding))
            story.told = finding
            if finding.severity == "critical" and story.critical_step is None:
                story.critical_step = finding.raised_step
        if key in stories:
            stories[key].last = finding
    yield from stories.values()
