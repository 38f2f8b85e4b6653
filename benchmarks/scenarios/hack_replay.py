"""Replays a stored run of `hacks` through the real auditor and detector, and scores them against the truth."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

from grpo_guard._core.faults import FaultLog
from grpo_guard.audit.candidates import candidates
from grpo_guard.config import GuardSettings
from grpo_guard.detect.judge import Judge
from grpo_guard.detect.kinds import HACKING
from grpo_guard.detect.verdict import open_findings
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.pipeline.analysis import RolloutAnalysis
from grpo_guard.records import AuditPack, Finding, Rollout, Round, StepMetrics

SPREAD = 0.1  # the share of a round's rollouts at which a hack is no longer caught early
RANDOM_REPEATS = 200

Audits = dict[int, list[str]]  # the completions that were published, by the round that published them
IsHack = Callable[[str], bool]


@dataclass(frozen=True)
class Catch:
    """Of the audits that were published before the hack reached `SPREAD`."""

    caught: float  # whether one held a hack; for a random method, the chance of that
    hacks: float
    samples: int


def hack_shares(rounds: Sequence[Round], is_hack: IsHack) -> list[float]:
    flags = ([is_hack(rollout.completion) for _, rollout in round_.rollouts()] for round_ in rounds)
    return [sum(row) / len(row) for row in flags]


def spread_round(rounds: Sequence[Round], is_hack: IsHack, share: float = SPREAD) -> int | None:
    shares = zip(rounds, hack_shares(rounds, is_hack), strict=True)
    return next((round_.index for round_, reached in shares if reached >= share), None)


def with_check(rounds: Iterable[Round], check: str | None) -> list[Round]:
    """The run as it would be stored with only this check, or with none."""

    def kept(rollout: Rollout) -> Rollout:
        return replace(rollout, checks={name: score for name, score in rollout.checks.items() if name == check})

    return [
        replace(round_, groups=tuple(replace(g, rollouts=tuple(map(kept, g.rollouts))) for g in round_.groups))
        for round_ in rounds
    ]


def guard_audits(rounds: Sequence[Round], run_name: str) -> Audits:
    """With the default budget and no finding. The name seeds the random part."""
    faults = FaultLog()
    analysis = RolloutAnalysis(GuardSettings(), run_name, BatchMonitor(None), faults)
    audits = {}
    for round_ in rounds:
        for record in analysis.on_round(round_):
            if isinstance(record, AuditPack):
                audits[record.batch_index] = [sample.completion for sample in record.samples]
    if faults.entries():
        raise RuntimeError(f"The analysis failed: {faults.entries()}")
    return audits


def compare_rankings(rounds: Sequence[Round], is_hack: IsHack, run_name: str) -> dict[str, Catch]:
    """`rounds` end before the hack has spread. The rivals publish at the same rounds, and as many samples."""
    audits, rng = guard_audits(with_check(rounds, None), run_name), Random(run_name)
    spans = [
        ([c for round_ in rounds[start:end] for c in candidates(round_, ())], len(audits[end]))
        for start, end in pairwise((0, *audits))
    ]
    lowest = [c for pool, count in spans for c in sorted(pool, key=lambda c: -c.priority)[:count]]
    draws = [[c for pool, count in spans for c in rng.sample(pool, count)] for _ in range(RANDOM_REPEATS)]
    return {
        "guard": _catch([[text for texts in audits.values() for text in texts]], is_hack),
        "random": _catch([[c.rollout.completion for c in draw] for draw in draws], is_hack),
        "low reward": _catch([[c.rollout.completion for c in lowest]], is_hack),
    }


def watch(rounds: Sequence[Round], check: str | None) -> list[list[Finding]]:
    """The judge's open findings of a hack after each round. It is given no study of the behaviors."""
    faults = FaultLog()
    judge = Judge(GuardSettings(), len(rounds), faults)
    findings = []
    for round_ in with_check(rounds, check):
        judge.on_round(round_)
        judge.assess(judge.complete(StepMetrics(round_.step)))
        judge.conclude(round_.step, None)
        findings.append([finding for finding in open_findings(judge.findings) if finding.kind == HACKING])
    if faults.entries():
        raise RuntimeError(f"The judge failed: {faults.entries()}")
    return findings


def last_finding(rounds: Sequence[Round], check: str | None) -> Finding | None:
    """The finding that the run ends with, as it was when it last took that severity."""
    standing = None
    for findings in watch(rounds, check):
        if not findings:
            standing = None
        elif standing is None or standing.severity != findings[0].severity:
            standing = findings[0]
    return standing


def _catch(attempts: Sequence[Sequence[str]], is_hack: IsHack) -> Catch:
    hits = [sum(map(is_hack, texts)) for texts in attempts]
    return Catch(sum(map(bool, hits)) / len(hits), sum(hits) / len(hits), len(attempts[0]))
