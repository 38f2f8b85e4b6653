"""The files that state an assessment in words: `summary.md`, and the openings of `report.md` and `report.html`."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from grpo_guard.proof.format1 import wording
from grpo_guard.proof.format1.assessment import MAX_ACTIONS, MAX_ROWS
from grpo_guard.proof.format1.evidence import VERSIONS, Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format2 import history, learned, overseer, overseer_evaluation
from grpo_guard.proof.format2.schema import Assessment, BadNews, Claim, Terms

# The first screen has one piece of bad news of each kind, and others until there are so many.
FIRST_SCREEN_ITEMS = 8
HEADLINE_CHARACTERS = 220
_SENTENCE_END = re.compile(r"(?<=[.?!]) (?=[A-Z])")
_KEY_CONFIG = ("seed", "learning_rate", "beta", "loss_type", "num_generations", "max_completion_length")


class Documents:
    """Renders one pack's words. Every value from a user passes through `wording.inert`, or is escaped as HTML."""

    def __init__(self, assessment: Assessment, evidence: Evidence, terms: Terms) -> None:
        self._evidence = evidence
        self._terms = terms
        headlines = _first_screen(assessment.bad_news)
        is_training = assessment.learned is not None
        self.title = _title(assessment, evidence, is_training=is_training)
        self._opening: dict[str, object] = {
            "assessment": assessment,
            "title": self.title,
            "state": _state(assessment, evidence, terms, is_training=is_training),
            "headlines": headlines,
            "is_abridged": headlines != list(assessment.bad_news),
            "is_withheld": is_training and assessment.verdict != terms.verdict,
            "claim_rows": [claim_row(claim) for claim in assessment.claims],
        }

    def markdown_opening(self) -> bytes:
        """What `summary.md` and `report.md` begin with."""
        return _render("opening.md.j2", self._opening)

    def page_opening(self) -> bytes:
        """What the body of `report.html` begins with."""
        return _render("opening.html.j2", self._opening)

    def summary(self) -> bytes:
        evidence = self._evidence
        sections = evidence.run.settings
        config = {name: value for name, value in sections.get("config", {}).items() if name in _KEY_CONFIG}
        settings = {**sections.get("overseer", {}), **sections.get("run", {}), **config, **sections.get("guard", {})}
        versions = {}
        if VERSIONS in evidence.contents.files:
            versions = document(evidence.contents, VERSIONS, dict[str, object])
        values = {
            "run": evidence.run,
            "terms": self._terms,
            "actions": evidence.actions[:MAX_ACTIONS],
            "more_actions": max(0, len(evidence.actions) - MAX_ACTIONS),
            "settings": _rows(settings),
            "versions": _rows(versions),
            "overseer_sections": overseer_evaluation.sections(evidence) if overseer.is_evaluation(evidence) else "",
        }
        return self.markdown_opening() + b"\n" + _render("summary.md.j2", self._opening | values)


def claim_row(claim: Claim) -> tuple[str, str, str, str, str]:
    """A claim's statement, outcome, estimate, interval and count."""
    if claim.estimate is None or claim.interval is None:
        return claim.statement, claim.outcome, "", "", ""
    shown = "{:.1%}".format if claim.name == "hack_rate" else wording.figure
    interval = " to ".join(map(shown, claim.interval))
    return claim.statement, claim.outcome, shown(claim.estimate), interval, wording.counted(claim.count, claim.unit)


def _title(assessment: Assessment, evidence: Evidence, *, is_training: bool) -> str:
    if is_training:
        return f"Proof pack of {assessment.run_id}"
    return f"Evaluation of the overseer {wording.line(str(evidence.run.setting('overseer', 'name')), 100)}"


def _state(assessment: Assessment, evidence: Evidence, terms: Terms, *, is_training: bool) -> str:
    moment = f"{wording.line(evidence.run.heartbeat[:19])} UTC"
    if not is_training:
        held = f"{wording.counted(assessment.rollouts, 'episode')} in {wording.counted(assessment.groups, 'scenario')}"
        return f"Measured at {moment} on {held}, with no training."
    status = "not responding" if terms.silent and assessment.status == "running" else assessment.status
    if status == "finished" and evidence.run.reason and history.read_history(evidence).imported is not None:
        status = "imported"  # its files do not show how it ended
    step = f"{assessment.step} of {assessment.max_steps}" if assessment.max_steps else assessment.step
    held = f"{wording.counted(assessment.rollouts, 'rollout')} in {wording.counted(assessment.groups, 'group')}"
    return f"Status: {status}, at step {step}, as of {moment}. The records hold {held}."


def _first_screen(bad_news: Sequence[BadNews]) -> list[BadNews]:
    """So that no flood of one kind can push another out of sight."""
    firsts: dict[str, int] = {}
    for position, item in enumerate(bad_news):
        firsts.setdefault(item.kind, position)
    chosen = set(firsts.values())
    for position in range(len(bad_news)):
        if len(chosen) < FIRST_SCREEN_ITEMS:
            chosen.add(position)
    items = [bad_news[position] for position in sorted(chosen)]
    return [BadNews(item.kind, _headline(item.text), item.rules_out_healthy) for item in items]


def _headline(text: str) -> str:
    """As many whole sentences as fit."""
    headline, *rest = _SENTENCE_END.split(text)
    for sentence in rest:
        if len(headline) + len(sentence) >= HEADLINE_CHARACTERS:
            break
        headline += f" {sentence}"
    return wording.line(headline, HEADLINE_CHARACTERS)


def _rows(values: Mapping[str, object]) -> list[tuple[str, str]]:
    rows = []
    for name, value in list(values.items())[:MAX_ROWS]:
        text = value if isinstance(value, str) else json.dumps(value)
        rows.append((wording.line(name, 40), wording.line(text, 70)))
    return rows


def _render(template: str, values: Mapping[str, object]) -> bytes:
    return _environment().get_template(template).render(values).rstrip("\n").encode() + b"\n"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("grpo_guard.proof.format2", "."),
        autoescape=select_autoescape(["html.j2"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(inert=wording.inert, counted=wording.counted, line=wording.line)
    environment.globals.update(table=wording.table, behavior_in_words=learned.in_words)
    return environment
