"""What a run's overview says in words. Each sentence stands once, so that one event has one set of figures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_guard._core.text import number
from grpo_guard.detect.cures import with_folder
from grpo_guard.detect.verdict import BAD_VERDICTS
from grpo_guard.records import Action, Departure, Finding
from grpo_guard.report import wording
from grpo_guard.report.summary import CRASHED, Problem, RunSummary

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_PROGRESS_BAR = "█░ "


@dataclass(frozen=True)
class Head:
    """Plain text, which a renderer must escape."""

    title: str  # of the browser's tab
    title_start: str  # this, the verdict and `title_end` are the heading
    verdict: str
    title_end: str
    tone: str
    opening: str  # what comes before the problems, if none of them is the answer to "Is it all right?"
    problems: tuple[Problem, ...]
    checkpoint: str | None  # to resume from, if the first problem's advice names it
    closing: str
    reward_notes: tuple[str, ...]
    losses: tuple[str, ...]
    facts: Mapping[str, str]
    folds: Mapping[str, tuple[str, ...]]
    postmortem_reason: str
    departures: tuple[tuple[int, str], ...]  # the step of each, and what moved
    actions: tuple[tuple[Action, str], ...]  # each with as much of its reason as is news


@dataclass(frozen=True)
class Circumstances:
    """What the viewer knows of a summary, and the summary does not."""

    is_partial: bool = False  # whether it has only some of the steps, so that its counts would be wrong
    unread: tuple[str, ...] = ()  # a line for each record that could not be read
    live_folder: Path | None = None  # of a run that takes commands, for the advice that names one


class _Said:
    """The sentences that the page has had so far."""

    def __init__(self) -> None:
        self._sentences: set[str] = set()

    def news(self, text: str) -> str:
        """The sentences of a text that are not among them, and from now on are."""
        sentences = [sentence for sentence in _SENTENCE_END.split(text) if sentence not in self._sentences]
        self._sentences.update(sentences)
        return " ".join(sentences).replace(" -> ", " → ")


def head_of(summary: RunSummary, circumstances: Circumstances) -> Head:
    """The words of a summary."""
    findings, info, postmortem = summary.findings, summary.info, summary.postmortem
    said = _Said()
    folder = circumstances.live_folder or wording.folder_to_control(summary)
    problems = tuple(_with_news_only(problem, said, folder) for problem in findings.nested)
    if postmortem and (findings.problems or findings.cleared):
        said.news(postmortem.reason)  # it is one of these findings, as that stood a moment earlier

    is_answered = findings.verdict in BAD_VERDICTS or findings.lead is not None
    opening = "" if is_answered else said.news(wording.verdict_answer(findings))
    closing = _closing(summary, said) if is_answered else ""
    title, heading = wording.headline(findings), wording.verdict_title(findings)
    losses: tuple[str, ...] = ()
    facts = {"What was read?": wording.source_line(summary, whole_path=False)}
    folds = {"Not checked": tuple(wording.not_checked_lines(summary))}
    folds["How it was read"] = summary.source.notes if summary.source else ()
    if info:
        overview = wording.overview(summary)
        title, losses = overview.title, overview.dropped
        if overview.status in wording.EARLY_ENDINGS:
            heading = title
            closing = f"{closing} {_why_it_ended(summary, said)}".strip()
        progress = overview.progress.lstrip(_PROGRESS_BAR)
        facts = {"How far along?": progress[:1].upper() + progress[1:], "What did the guard do?": overview.actions}
        if summary.forecast:
            facts["Where is it heading?"] = wording.forecast_sentence(summary)
        facts["Run"] = f"{info.run_id}, as of {info.heartbeat:%Y-%m-%d %H:%M:%S} UTC"
        folds = {"Not checked": overview.not_checked, "How it was read": overview.source_notes}
    if circumstances.is_partial:
        facts, folds = {"How far along?": "Its records are still being read."}, {}
    folds["Looks alarming, and is normal"] = tuple(map(wording.note_text, findings.benign))

    title_start, verdict, title_end = heading.partition(findings.verdict)
    may_resume = postmortem and postmortem.rolled_back_to is None and problems and problems[0].finding.advice
    return Head(
        title=title,
        title_start=title_start,
        verdict=verdict,
        title_end=title_end,
        tone="info" if findings.verdict == "unclear" and not problems else findings.verdict,
        opening=opening,
        problems=problems,
        checkpoint=postmortem.checkpoint if postmortem and may_resume else None,
        closing=closing,
        reward_notes=tuple(with_folder(wording.note_text(note), folder) for note in findings.reward_notes),
        losses=(*losses, *circumstances.unread),
        facts=facts,
        folds=folds,
        postmortem_reason=said.news(postmortem.reason) if postmortem else "",
        departures=tuple((each.step, _change(each, summary)) for each in postmortem.departures) if postmortem else (),
        actions=tuple((action, said.news(action.reason)) for action in summary.actions.latest),
    )


def _with_news_only(problem: Problem, said: _Said, folder: Path | None) -> Problem:
    def shortened(finding: Finding) -> Finding:
        return replace(finding, evidence=said.news(finding.evidence))

    finding = replace(shortened(problem.finding), advice=with_folder(said.news(problem.finding.advice), folder))
    return Problem(finding, tuple(map(shortened, problem.symptoms)))


def _closing(summary: RunSummary, said: _Said) -> str:
    """What there is to say of the reward, under a problem that leads."""
    findings = summary.findings
    if findings.verdict == "healthy" and findings.learning:
        return said.news(findings.learning.evidence)
    if findings.verdict == "unclear" and findings.doubt and findings.doubt.advice:
        return said.news(wording.note_text(findings.doubt))
    return ""


def _why_it_ended(summary: RunSummary, said: _Said) -> str:
    if summary.info is None or any(finding.kind == CRASHED for finding in summary.findings.problems):
        return ""
    return said.news(summary.info.reason or "The process has given no sign of life, so it was probably killed.")


def _change(departure: Departure, summary: RunSummary) -> str:
    label = wording.metric_label(departure.metric)
    if departure.after is None:
        return f"{label} was no longer finite"
    if wording.has_figures_for(departure, summary):
        return f"{label} {'fell' if departure.after < departure.before else 'rose'}"
    return f"{label} went from {number(departure.before)} to {number(departure.after)}"
