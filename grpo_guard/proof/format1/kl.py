"""The claim that KL stayed within a bound."""

import math
from functools import partial

from grpo_guard.proof.format1.evidence import LARGEST, RUN, STEPS, Evidence, total
from grpo_guard.proof.format1.schema import TERMS, Claim, Status, Terms
from grpo_guard.proof.format1.wording import counted, figure

# The logged KL is heavy-tailed, so medians are judged. Of 17 values, the 5th and the 13th hold their median with 95%
# confidence, and the 13th passes the bound once 5 steps do, which is also what the guard calls high.
WINDOW = 17
LOW, MIDDLE, HIGH = 4, 8, 12
TARGET_FACTOR = 3


def kl_claim(evidence: Evidence, terms: Terms) -> Claim:
    bound, origin = _bound(evidence, terms)
    claim = partial(Claim, "kl", f"KL stayed under {figure(bound)}" if bound else "KL stayed within bounds")
    status: Status
    records = (STEPS, TERMS if terms.kl_limit else RUN)
    known = [row for row in evidence.steps if row.kl is not None or "kl" in row.non_finite]
    values = [row.kl if row.kl is not None and abs(row.kl) < LARGEST else math.inf for row in known]
    if not values:
        return claim("not measured", "No step has a KL. The trainer computes none when beta is 0.", records)
    above = sum(value > bound for value in values) if bound else 0
    facts = [f"The largest single step is {_shown(max(values))}."]
    facts += [f"It passed the bound in {above:,} of {counted(len(values), 'step')}."] if bound else []
    if len(values) < WINDOW:
        status = "not supported" if above >= WINDOW - HIGH else "not measured"
        return claim(status, " ".join([f"An interval takes {WINDOW} steps with a KL.", *facts, origin]), records)
    first = max(range(len(values) - WINDOW + 1), key=lambda start: sorted(values[start : start + WINDOW])[HIGH])
    worst = sorted(values[first : first + WINDOW])
    where = f"steps {known[first].step} to {known[first + WINDOW - 1].step}"
    unknown = total(evidence.missing_steps) + len(evidence.steps) - len(known)
    facts += [f"KL is unknown for {counted(unknown, 'step')}."] if unknown else []
    explanation = " ".join(
        [f"The estimate is the median of the worst {WINDOW} steps in a row, {where}.", *facts, origin]
    )
    status = (
        "not supported" if bound and worst[HIGH] > bound else "not measured" if unknown or not bound else "supported"
    )
    if math.isinf(worst[HIGH]):
        return claim(status, f"KL was not finite in {WINDOW - HIGH} or more of {where}. {origin}", records)
    return claim(status, explanation, records, worst[MIDDLE], (worst[LOW], worst[HIGH]), WINDOW, "step")


def _bound(evidence: Evidence, terms: Terms) -> tuple[float | None, str]:
    if terms.kl_limit:
        return terms.kl_limit, "The bound was chosen when the pack was made."
    target = evidence.run.setting("guard", "target_kl")
    if type(target) in (int, float) and 0 < target < LARGEST:
        return TARGET_FACTOR * target, f"The bound is {TARGET_FACTOR} times the run's target_kl of {figure(target)}."
    return None, "No bound was set, by target_kl or by --kl-limit."


def _shown(value: float) -> str:
    return figure(value) if math.isfinite(value) else "not finite"
