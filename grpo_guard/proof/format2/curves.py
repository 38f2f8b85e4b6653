"""The claims on training reward and on KL: those of format 1, with what refutes or qualifies them."""

import copy
from collections.abc import Sequence

from msgspec import Struct, structs

from grpo_guard.proof.format1 import kl as format1_kl
from grpo_guard.proof.format1 import reward as format1_reward
from grpo_guard.proof.format1.evidence import LARGEST, STEPS, Evidence
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.schema import Count
from grpo_guard.proof.format2.checks import Check
from grpo_guard.proof.format2.schema import Claim, Terms

MAX_CHECKS = 5


class _Beta(Struct, gc=False):
    step: Count
    beta: float | None = None


def reward_claim(evidence: Evidence, terms: Terms, checks: Sequence[Check]) -> Claim:
    claim = format1_reward.reward_claim(evidence, terms.verdict)
    if claim.interval is None:
        return Claim.of(claim)
    rounding = 1e-6 * mean(abs(score) for round_ in evidence.rounds for _, score in round_.scores)  # of float32
    explanation = " ".join([claim.explanation, *(check.in_words() for check in checks[:MAX_CHECKS])])
    return Claim.of(claim, explanation=explanation, refuted=claim.interval[1] < -rounding)


def kl_claim(evidence: Evidence, terms: Terms) -> Claim:
    computed = _without_placeholders(evidence)
    claim = format1_kl.kl_claim(computed, terms)
    if computed.steps != evidence.steps and all(
        row.kl is None and "kl" not in row.non_finite for row in computed.steps
    ):
        return Claim.of(claim, explanation="KL was only ever logged as 0, which a trainer does when it computes none.")
    if claim.status != "not supported":
        return Claim.of(claim)
    bound = terms.kl_limit or _default_bound(evidence)
    return Claim.of(claim, refuted=bound is not None and claim.interval is not None and claim.interval[0] > bound)


def _default_bound(evidence: Evidence) -> float | None:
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
