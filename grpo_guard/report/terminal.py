"""Renders a diagnosis as plain text for a terminal."""

import shutil
import textwrap
from collections.abc import Iterable
from pathlib import Path

from grpo_guard._core.findings_page import entry_url
from grpo_guard._core.text import one_line
from grpo_guard.detect.cures import with_folder
from grpo_guard.report import wording
from grpo_guard.report.summary import FindingSummary, RunSummary

TRENDS = ("reward", "held_out", "kl", "entropy", "length", "tied_share", "truncated_share")
_SPARKLINE_WIDTH = 32
_MAX_FUNCTIONS = 12


def diagnosis_text(summary: RunSummary) -> str:
    """What `grpo-guard diagnose` prints."""
    findings = summary.findings
    head = wrapped(wording.headline(findings))
    answer = wording.verdict_answer(findings)
    head += wrapped(answer)
    head += wrapped(wording.source_line(summary))
    cleared = []
    for finding in findings.cleared:
        cleared.append(f"{finding.kind}, steps {finding.onset_step:,} to {finding.cleared_step:,}: {finding.evidence}")
    reward_notes = []
    for finding in findings.reward_notes:
        reward_notes += wrapped(f"{wording.REWARD_NOTE} {wording.note_text(finding)}")
    paragraphs = [
        head,
        wrapped(wording.forecast_sentence(summary)),
        _problem_lines(findings, already_said=answer, folder=wording.folder_to_control(summary)),
        bullets("Commands", map(wording.command_line, summary.commands[-wording.MAX_LISTED_COMMANDS :])),
        _trend_lines(summary),
        reward_notes,
        bullets("Cleared", cleared),
        bullets("Looks alarming, and is normal", map(wording.note_text, findings.benign)),
        bullets("Not checked", wording.not_checked_lines(summary)),
    ]
    if summary.source:
        paragraphs.append(bullets("About the log", summary.source.notes))
    paragraphs.append(entry_lines(findings.kinds_with_entries))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _problem_lines(findings: FindingSummary, already_said: str, folder: Path | None) -> list[str]:
    lines = []
    for problem in findings.nested:
        lines += wrapped(with_folder(wording.format_finding(problem.finding, already_said), folder), "  - ")
        for symptom in problem.symptoms:
            lines += wrapped(f"{wording.SYMPTOM} {wording.format_finding(symptom)}", "      - ")
    if not lines:
        return []
    return ["Findings", *lines]


def _trend_lines(summary: RunSummary) -> list[str]:
    measured = [name for name in wording.with_illustrations(summary, TRENDS) if summary.metrics[name].count]
    if not measured:
        return []
    return wording.trend_lines(summary, measured, width=_SPARKLINE_WIDTH, name_limit=26, max_functions=_MAX_FUNCTIONS)


def entry_lines(kinds: Iterable[str]) -> list[str]:
    """The links to these kinds' entries in the manual, under a heading. None is wrapped, so that it can be clicked."""
    links = [f"  {entry_url(kind)}" for kind in dict.fromkeys(kinds)]
    if not links:
        return []
    return ["Causes and cures", *links]


def bullets(heading: str, items: Iterable[str]) -> list[str]:
    """A list under its heading, or nothing if it is empty."""
    lines = []
    for item in items:
        lines += wrapped(item, "  - ")
    if not lines:
        return []
    return [heading, *lines]


def wrapped(text: str, prefix: str = "") -> list[str]:
    """A paragraph as lines that fit the terminal. The first begins with `prefix`."""
    width = min(max(shutil.get_terminal_size((110, 24)).columns, 40), 120)
    wrapper = textwrap.TextWrapper(width, prefix, " " * len(prefix), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(one_line(text, 2000))
