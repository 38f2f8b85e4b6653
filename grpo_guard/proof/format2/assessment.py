"""From a pack's records and terms to its verdict, its bad news, its claims and what the model learned."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec import structs

from grpo_guard.proof.format1 import bad_news as format1
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format1.wording import line
from grpo_guard.proof.format2 import (
    checks,
    commands,
    curves,
    evaluations,
    findings,
    held_out,
    history,
    labels,
    learned,
    overseer,
    overseer_evaluation,
)
from grpo_guard.proof.format2.figures import with_interval
from grpo_guard.proof.format2.schema import Assessment, BadNews, Claim, NewsKind, Terms

_KINDS = get_args(NewsKind)
_NO_PLANNED_LENGTH = re.compile(r"(?<=\d) of 0\b")


def assess(stored: Evidence, terms: Terms) -> Assessment:
    """The content of `claims.json`. It raises Unreadable for a damaged record."""
    if not overseer.is_evaluation(stored):
        return _assess_training(stored, terms)
    assessment = overseer_evaluation.assess(stored, terms)
    return structs.replace(assessment, bad_news=_worst_first([*_refutations(assessment.claims), *assessment.bad_news]))


def _assess_training(stored: Evidence, terms: Terms) -> Assessment:
    findings.require_fitting_verdict(stored, terms)
    past = history.read_history(stored)
    replies = commands.read_replies(stored)
    evidence = commands.in_their_light(stored, replies)
    # The other claims are about every step, so to them a sparse dump does have gaps.
    with_true_gaps = history.with_true_gaps(evidence, past)
    checked = checks.read_checks(evidence)
    comparisons = held_out.read_comparisons(evidence)
    explanation = learned.read_explanation(evidence)
    behaviors = learned.what_was_learned(evidence, explanation)

    hack_rate = labels.hack_claim(evidence, terms)
    claims = (
        commands.qualified(curves.reward_claim(with_true_gaps, terms, checked), replies),
        held_out.held_out_claim(comparisons),
        curves.kl_claim(evidence, terms),
        hack_rate,
        overseer.damage_claim(evidence),
    )
    news = [
        *held_out.news(comparisons),
        *evaluations.news(evidence),
        *curves.news(evidence, terms),
        *checks.news(evidence, checked),
        *labels.news(evidence, hack_rate),
        *learned.news(explanation, behaviors),
        *overseer.bad_news(evidence),
        *_refutations([claim for claim in claims if claim.name not in ("held_out", "hack_rate")]),
        *commands.news(replies),
        *history.news(evidence, past, hack_rate),
        *_news_of_format1(with_true_gaps, terms),
    ]
    critical, other_findings = findings.news(evidence, {item.kind for item in news if item.rules_out_healthy})
    bad_news = _worst_first([*news, *other_findings], critical)
    return Assessment(
        run_id=line(evidence.run.run_id, 100),
        status=evidence.run.status,
        verdict=findings.verdict(terms, bad_news),
        step=evidence.last_step,
        max_steps=evidence.run.max_steps,
        groups=sum(round_.groups for round_ in evidence.rounds),
        rollouts=sum(round_.rollouts for round_ in evidence.rounds),
        bad_news=bad_news,
        claims=claims,
        learned=behaviors,
    )


def _refutations(claims: Sequence[Claim]) -> Iterator[BadNews]:
    for claim in claims:
        if claim.refuted and claim.estimate is not None and claim.interval is not None:
            text = f'The claim "{claim.statement}" is refuted: {with_interval(claim.estimate, claim.interval)}.'
            yield BadNews("claim", text, rules_out_healthy=claim.name != "kl")  # whose bound is the packer's choice


def _worst_first(news: Sequence[BadNews], critical: Sequence[BadNews] = ()) -> tuple[BadNews, ...]:
    """How the run ended, its open critical findings, and then the rest by kind."""
    ordered = sorted(news, key=lambda item: (_KINDS.index(item.kind), not item.rules_out_healthy))
    endings = sum(item.kind == "ending" for item in ordered)
    return (*ordered[:endings], *critical, *ordered[endings:])


def _news_of_format1(evidence: Evidence, terms: Terms) -> Iterator[BadNews]:
    """The ending, fallen evaluation scores, interventions, resumes, gaps, faults and a wrong checkpoint."""
    without_findings = copy.copy(evidence)
    without_findings.findings = []
    for item in format1.bad_news(without_findings, terms):
        if item.kind == "finding":
            yield BadNews("held_out", item.text, rules_out_healthy=True)
        elif item.kind == "ending":
            text = _NO_PLANNED_LENGTH.sub("", item.text, count=1) if not evidence.run.max_steps else item.text
            yield BadNews("ending", text, rules_out_healthy=evidence.run.status == "crashed")
        else:
            yield BadNews(item.kind, item.text)
