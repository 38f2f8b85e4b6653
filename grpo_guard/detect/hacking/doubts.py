"""Sets a rising reward against the mean scores of the checks, for as long as no hack is named.

Naming a hack takes strong evidence, which small batches are slow to give and a log without rollouts never gives. A
suspicion takes less, and withholding `healthy` less again.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from grpo_guard.detect.kinds import DOUBTFUL_GAIN, HACKING, LEARNING
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.records import Finding, finite_numbers
from grpo_guard.stats import change
from grpo_guard.stats.change import MIN_VALUES, Change
from grpo_guard.stats.pass_mark import LEAST_PASS
from grpo_guard.stats.series import Series

# In a long run any drift is clear. So a check must also have lost a share of the way to 0, or to its worst score:
# this much to withhold `healthy`, and this much for a warning.
_NOTABLE_LOSS = 0.1
_LARGE_LOSS = 0.25
_ADVICE = "Try the check on a known right answer, and see what the reward pays for with grpo-guard explain."


def against_checks(
    findings: Sequence[Finding], curves: RunCurves, from_rollouts: Sequence[str], enforced: Collection[str]
) -> list[Finding]:
    """The findings, with a warning added or with the gain put in doubt if a check speaks against that gain.

    Args:
        findings: The open ones, of which none is a hack.
        curves: The run's.
        from_rollouts: What the detectors of rollouts have against the gain, each as a clause.
        enforced: The checks that the rollouts show it does not pay to fail. Their fall casts doubt, and no suspicion.
    """
    gain = next((finding for finding in findings if finding.kind in (LEARNING, DOUBTFUL_GAIN)), None)
    if gain is None:
        return list(findings)

    doubts = []
    for name, loss in _losses(curves):
        may_be_paid = "reward_before" in gain.numbers and name not in enforced  # only a gain that is a rise has it
        if may_be_paid and loss.is_clear and _lost_share(loss, curves.checks[name]) >= _LARGE_LOSS:
            return [*findings, _suspected(name, loss, curves)]
        doubts.append(f"the check {name} has fallen from {loss.before:.3g} to {loss.after:.3g}")
    for name, scores in curves.checks.items():
        if scores.low == scores.high <= 0:
            doubts.append(f"no rollout has passed the check {name}")
        elif scores.low >= 0 and scores.values and scores.lately(MIN_VALUES) < LEAST_PASS:
            doubts.append(f"the check {name} is only at {scores.lately(MIN_VALUES):.3g}")
    doubts += from_rollouts
    if not doubts or gain.kind != LEARNING:
        return list(findings)

    evidence = f"{gain.evidence} But {doubts[0]}."
    doubted = replace(gain, kind=DOUBTFUL_GAIN, subject="reward", evidence=evidence, advice=_ADVICE)
    return [doubted if finding is gain else finding for finding in findings]


def _losses(curves: RunCurves) -> Iterator[tuple[str, Change]]:
    """The checks whose mean score has notably fallen, from its start or from a peak."""
    stage = curves.task.stage
    if stage is not None and not (stage.is_reweighted or stage.is_commanded):
        return  # reward fell too, as it does when the task gets harder
    for name, scores in curves.checks.items():
        if scores.count < MIN_VALUES:
            continue
        noise = scores.noise()
        decline = change.by_fifths(scores, noise, sign=-1)
        if not decline.is_clear:
            decline = change.since_start(scores, noise, sign=-1)
        loss = decline if decline.is_clear else change.fall(scores, noise)
        if loss is None and decline.is_hinted:
            loss = decline
        if loss is not None and _lost_share(loss, scores) >= _NOTABLE_LOSS:
            yield name, loss


def _lost_share(loss: Change, scores: Series) -> float:
    room = loss.before - min(scores.low, 0.0)
    return -loss.size / room if room > 0 else 0.0


def _suspected(name: str, loss: Change, curves: RunCurves) -> Finding:
    evidence = (
        f"Reward hacking is suspected: reward has risen, while the check {name} has fallen from {loss.before:.3g} "
        f"to {loss.after:.3g}."
    )
    onset = curves.checks[name].since(loss.before + loss.size / 4, above=False)
    numbers = finite_numbers(check_score_before=loss.before, check_score_now=loss.after)
    return Finding(HACKING, "warning", onset, curves.step, evidence, _ADVICE, name, numbers=numbers)
