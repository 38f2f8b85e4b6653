"""The claims on training reward and on KL: those of format 1, with what refutes or qualifies them."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import median

from msgspec import Struct, structs

from grpo_guard.proof.format1 import kl as format1_kl
from grpo_guard.proof.format1 import reward as format1_reward
from grpo_guard.proof.format1.evidence import LARGEST, STEPS, Evidence
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.schema import Count
from grpo_guard.proof.format1.wording import figure
from grpo_guard.proof.format2.checks import Check, configured_checks
from grpo_guard.proof.format2.schema import BadNews, Claim, Terms

MAX_CHECKS = 5
# One step's KL can spike by chance. So many in a row at the very end may be the final weights' own.
_FINAL_STEPS = 2
# Whatever the bound, KL has leapt once it is over 1 and this many times what it just was.
_LEAP = 30


class _Beta(Struct, gc=False):
    step: Count
    beta: float | None = None


def reward_claim(evidence: Evidence, terms: Terms, checks: Sequence[Check]) -> Claim:
    claim = format1_reward.reward_claim(evidence, terms.verdict)
    if claim.interval is None:
        return Claim.of(claim)
    rounding = 1e-6 * mean(abs(score) for round_ in evidence.rounds for _, score in round_.scores)  # of float32
    sentences = [claim.explanation, *(check.in_words() for check in checks[:MAX_CHECKS])]
    if claim.status == "supported" and configured_checks(evidence) and not checks:
        sentences.append("No check scored a rollout, so the gain could come from a hack.")
    return Claim.of(claim, explanation=" ".join(sentences), refuted=claim.interval[1] < -rounding)


def kl_claim(evidence: Evidence, terms: Terms) -> Claim:
    computed = _without_placeholders(evidence)
    claim = format1_kl.kl_claim(computed, terms)
    if computed.steps != evidence.steps and all(
        row.kl is None and "kl" not in row.non_finite for row in computed.steps
    ):
        return Claim.of(claim, explanation="KL was only ever logged as 0, which a trainer does when it computes none.")
    bound = _bound(evidence, terms)
    if claim.status != "not supported":
        excess = _final_excess(_kl_values(computed), bound)
        if excess is None:
            return Claim.of(claim)
        return Claim.of(claim, status="not supported", explanation=f"{excess} {claim.explanation}")
    return Claim.of(claim, refuted=bound is not None and claim.interval is not None and claim.interval[0] > bound)


def news(evidence: Evidence, terms: Terms) -> Iterator[BadNews]:
    """KL that is high as the records end, even if too briefly for a finding or for the claim's interval."""
    values = _kl_values(_without_placeholders(evidence))
    if len(values) > format1_kl.WINDOW:
        usual = median(values[-format1_kl.WINDOW - 1 :])
        leap = _final_excess(values, max(1.0, _LEAP * usual))
        if leap is not None:
            yield BadNews("ending", f"{leap} Just before, it was about {figure(usual)}.", rules_out_healthy=True)
            return
    excess = _final_excess(values, _bound(evidence, terms))
    if excess is not None:
        yield BadNews("claim", excess)


def _kl_values(evidence: Evidence) -> list[float]:
    """Those of the steps that have one and were not undone. One that is not finite counts as infinite."""
    values = []
    for row in evidence.steps:
        if (row.kl is not None or "kl" in row.non_finite) and not evidence.was_undone(row.step):
            values.append(row.kl if row.kl is not None and abs(row.kl) < LARGEST else math.inf)
    return values


def _final_excess(values: Sequence[float], bound: float | None) -> str | None:
    if bound is None:
        return None
    above = list(takewhile(lambda value: value > bound, reversed(values)))
    if len(above) < _FINAL_STEPS:
        return None
    last = figure(above[0]) if math.isfinite(above[0]) else "not finite"
    return f"KL was over {figure(bound)} on each of the last {len(above):,} steps, and on the very last it was {last}."


def _bound(evidence: Evidence, terms: Terms) -> float | None:
    if terms.kl_limit:
        return terms.kl_limit
    target = evidence.run.setting("guard", "target_kl")
    if type(target) in (int, float) and 0 < target < LARGEST:
        return float(format1_kl.TARGET_FACTOR * target)
    return None


def _without_placeholders(evidence: Evidence) -> Evidence:
    """Some trainers log 0 for a KL that they did not compute: throughout, or on the steps whose beta is 0."""
    is_always_zero = all(row.kl in (None, 0) and "kl" not in row.non_finite for row in evidence.steps)
    betas = {row.step: row.beta for row in evidence.rows(STEPS, _Beta) if row.beta is not None}
    configured = evidence.run.setting("config", "beta")
    steps = []
    for row in evidence.steps:
        if row.kl == 0 and (is_always_zero or betas.get(row.step, configured) == 0):
            row = structs.replace(row, kl=None)
        steps.append(row)
    computed = copy.copy(evidence)
    computed.steps = steps
    return computed
