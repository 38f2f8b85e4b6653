"""From a pack's records and terms to its claims, and to the files that state them."""

import json
from functools import cache
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from grpo_guard import records
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.proof.format1 import wording
from grpo_guard.proof.format1.bad_news import bad_news
from grpo_guard.proof.format1.damage import damage_claim
from grpo_guard.proof.format1.evidence import VERSIONS, Evidence
from grpo_guard.proof.format1.hacks import hack_claim
from grpo_guard.proof.format1.held_out import held_out_claim
from grpo_guard.proof.format1.kl import kl_claim
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.reward import reward_claim
from grpo_guard.proof.format1.schema import Assessment, Claim, Terms

MAX_ACTIONS = 100
MAX_ROWS = 60
_KEY_CONFIG = ("seed", "learning_rate", "beta", "loss_type", "num_generations", "max_completion_length")


def assess(evidence: Evidence, terms: Terms) -> Assessment:
    verdict = _verdict(evidence)
    claims = (
        reward_claim(evidence, verdict),
        held_out_claim(evidence),
        kl_claim(evidence, terms),
        hack_claim(evidence, terms, verdict),
        damage_claim(evidence),
    )
    return Assessment(
        run_id=wording.line(evidence.run.run_id, 100),
        status=evidence.run.status,
        verdict=verdict,
        step=evidence.last_step,
        max_steps=evidence.run.max_steps,
        groups=sum(round_.groups for round_ in evidence.rounds),
        rollouts=sum(round_.rollouts for round_ in evidence.rounds),
        bad_news=bad_news(evidence, terms),
        claims=claims,
    )


def json_file(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n"


def settings_file(evidence: Evidence) -> bytes:
    return json.dumps({**evidence.run.settings, "versions": _versions(evidence)}, indent=2).encode() + b"\n"


def summary_file(assessment: Assessment, evidence: Evidence, terms: Terms) -> bytes:
    sections = evidence.run.settings
    config = {name: value for name, value in sections.get("config", {}).items() if name in _KEY_CONFIG}
    text = _template().render(
        assessment=assessment,
        run=evidence.run,
        terms=terms,
        claim_rows=[claim_row(claim) for claim in assessment.claims],
        actions=evidence.actions[:MAX_ACTIONS],
        more_actions=max(0, len(evidence.actions) - MAX_ACTIONS),
        versions=_rows(_versions(evidence)),
        settings=_rows({**sections.get("run", {}), **config, **sections.get("guard", {})}),
    )
    return text.rstrip("\n").encode() + b"\n"


def claim_row(claim: Claim) -> tuple[str, str, str, str, str]:
    if claim.estimate is None or claim.interval is None:
        return claim.statement, claim.status, "", "", ""
    shown = wording.percent if claim.name == "hack_rate" else wording.figure
    interval = " to ".join(map(shown, claim.interval))
    return claim.statement, claim.status, shown(claim.estimate), interval, wording.counted(claim.count, claim.unit)


def _verdict(evidence: Evidence) -> str:
    last = {(finding.kind, finding.subject): finding for finding in evidence.findings}
    return verdict_of(records.Finding(**msgspec.structs.asdict(finding), advice="") for finding in last.values())


def _versions(evidence: Evidence) -> dict[str, Any]:
    return document(evidence.contents, VERSIONS, dict[str, Any]) if VERSIONS in evidence.contents.files else {}


def _rows(values: dict[str, Any]) -> list[tuple[str, str]]:
    shown = ((name, value if isinstance(value, str) else json.dumps(value)) for name, value in values.items())
    return [(wording.line(name, 40), wording.line(value, 70)) for name, value in shown][:MAX_ROWS]


@cache
def _template() -> Template:
    loader = PackageLoader("grpo_guard.proof.format1", ".")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"inert": wording.inert, "counted": wording.counted}
    return environment.get_template("summary.md.j2", globals={"table": wording.table})
