"""Ranks runs: the sound ones first, and among equals by the most trustworthy score that they share.

A score's interval is of the noise within one run, and says nothing of another seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from grpo_guard._core.text import enumeration
from grpo_guard.detect.causes import is_evidence_against
from grpo_guard.detect.hacking.detector import SUSPECTED
from grpo_guard.detect.held_out import HeldOutRegression
from grpo_guard.detect.kinds import HACKING
from grpo_guard.detect.labels import is_from_labels
from grpo_guard.records import Finding, Setup
from grpo_guard.report.late_level import LateLevel
from grpo_guard.report.summary import RunSummary
from grpo_guard.report.trends import Trend
from grpo_guard.stats.metrics import lower_is_better

# Even as warnings, these say that the text which earns the reward is not what was wanted.
_DEGENERATE_KINDS = {
    "degenerate_text": "looping text",
    "length_collapse": "collapsed length",
    "reasoning_collapse": "collapsed reasoning",
    HACKING: "a failing check",
}
# A run with less than this share of the longest one's steps has had less time to learn.
_SHORT_RUN = 0.8
# The total is a weighted sum of the functions' scores, but for the rounding of a printed log.
_ROUNDING = 0.005
_MAX_NAMED = 4
_LATE_STRETCH = "It is the mean over a run's late stretch, with its 95% interval."


@dataclass(frozen=True)
class Measure:
    """What runs can be ranked by."""

    label: str
    reason: str  # why it is to be trusted over the reward
    is_cost: bool = False
    is_reward: bool = False  # so it means the same only under the same reward functions and weights


REWARD = Measure("reward", "", is_reward=True)
_HELD_OUT = Measure("held-out score", "it is measured on prompts that were not trained on", is_reward=True)


class _Tier(IntEnum):
    """No score lifts a run above one of an earlier tier."""

    SOUND = 0
    FAULTY = 1  # it was wasted or crashed, or there is other evidence against it
    DEGENERATE = 2


@dataclass(frozen=True)
class Standing:
    """One run's place."""

    name: str
    rank: int  # from 1
    score: float | None  # the mean of the ranking's measure over the run's late stretch
    score_margin: float | None  # half the width of its 95% interval
    reward_late: float | None  # over that stretch
    held_back_by: str | None  # why it ranks behind all sound runs
    within_noise: bool  # whether it cannot be told from the first run, which it is not itself


@dataclass(frozen=True)
class Ranking:
    """Runs with their places, and what a reader must know to rely on those."""

    measure: Measure
    why: str  # on the choice of the measure, for a person
    standings: tuple[Standing, ...]  # in the order in which the runs were given
    notes: tuple[str, ...]

    @property
    def order(self) -> list[int]:
        """The positions of the standings, the best run's first."""
        return sorted(range(len(self.standings)), key=lambda position: self.standings[position].rank)


@dataclass(frozen=True)
class _Entry:
    name: str
    summary: RunSummary
    tier: _Tier
    flaw: str | None
    level: LateLevel | None


def rank(names: Sequence[str], summaries: Sequence[RunSummary]) -> Ranking:
    """Rank runs, which have these unique names."""
    measure, why = _chosen_measure(summaries)
    entries = []
    for name, summary in zip(names, summaries, strict=True):
        tier, flaw = _tier(summary, measure)
        entries.append(_Entry(name, summary, tier, flaw, LateLevel.of(_curves(summary).get(measure, Trend()))))
    ranked = sorted(entries, key=lambda entry: _sort_key(entry, measure))
    places = {entry.name: place for place, entry in enumerate(ranked, 1)}

    standings = []
    for entry in entries:
        level = entry.level
        reward = LateLevel.of(entry.summary.metrics["reward"])
        standing = Standing(
            entry.name,
            places[entry.name],
            score=level.mean if level else None,
            score_margin=level.margin if level else None,
            reward_late=reward.mean if reward else None,
            held_back_by=entry.flaw,
            within_noise=entry is not ranked[0] and bool(_is_within_noise(ranked[0], entry)),
        )
        standings.append(standing)
    notes = [*_notes_on_the_lead(ranked, measure), _length_note(entries)]
    return Ranking(measure, why, tuple(standings), tuple(filter(None, notes)))


def _curves(summary: RunSummary) -> dict[Measure, Trend]:
    """All that a run can be ranked by, the most trustworthy first."""
    curves = {}
    for name in sorted(summary.scores, key=lower_is_better):
        measure = Measure(f"held-out {name}", "it comes from the runs' evaluations", lower_is_better(name))
        curves[measure] = summary.scores[name].trend
    for name, trend in summary.checks.items():
        curves[Measure(f"check {name}", "it is an independent check, which the runs were not trained on")] = trend
    if summary.eval_reward:
        curves[_HELD_OUT] = summary.eval_reward.trend
    elif not summary.scores:  # else that curve is one of the scores
        curves[_HELD_OUT] = summary.metrics["held_out"]
    curves = {measure: trend for measure, trend in curves.items() if trend.count}
    return curves | {REWARD: summary.metrics["reward"]}


def _chosen_measure(summaries: Sequence[RunSummary]) -> tuple[Measure, str]:
    """A run that broke before its first evaluation does not bring the sound ones down to their reward."""
    curves = list(map(_curves, summaries))
    sound = [own for own, summary in zip(curves, summaries, strict=True) if _tier(summary, REWARD)[0] == _Tier.SOUND]
    contenders = sound or curves
    for measure in contenders[0]:
        is_shared = all(measure in own for own in contenders) and sum(measure in own for own in curves) > 1
        if is_shared and measure != REWARD:
            direction = ", lowest first" if measure.is_cost else ""
            return measure, f"Ranked by {measure.label}{direction}, since {measure.reason}. {_LATE_STRETCH}"
    reason = "no run has a held-out score or an independent check"
    if any(len(own) > 1 for own in curves):
        reason = "the runs share no held-out score or independent check"
    return REWARD, f"Ranked by reward, since {reason}. {_LATE_STRETCH}"


def _tier(summary: RunSummary, measure: Measure) -> tuple[_Tier, str | None]:
    """With the reason, for a run that is not sound."""
    verdict, problems = summary.findings.verdict, summary.findings.problems
    degenerate = [finding for finding in problems if finding.kind in _DEGENERATE_KINDS]
    critical = [finding for finding in problems if finding.severity == "critical"]
    if verdict in ("hacked", "diverged") or degenerate:
        return _Tier.DEGENERATE, _flaws([*critical[:1], *degenerate])
    against = critical + list(filter(is_evidence_against, problems))
    if measure != REWARD:  # then the score itself shows what overfitting has cost
        against = [finding for finding in against if finding.kind != "overfitting"]
    if against:
        return _Tier.FAULTY, _flaws(against[:1])
    return _Tier.SOUND, None


def _flaws(findings: Sequence[Finding]) -> str:
    flaws = []
    for finding in findings:
        if finding.kind == HACKING and finding.subject == SUSPECTED:
            flaws.append("a suspected hack")
        elif finding.kind == HeldOutRegression.kind:
            flaws.append("a worse held-out score")
        elif is_from_labels(finding):
            flaws.append("samples labelled as hacks")
        elif finding.kind == HACKING and finding.severity == "critical":
            flaws.append("a reward hack")
        else:
            flaws.append(_DEGENERATE_KINDS.get(finding.kind, finding.kind))
    return ", ".join(dict.fromkeys(flaws))


def _sort_key(entry: _Entry, measure: Measure) -> tuple[_Tier, float]:
    if entry.level is None:
        return entry.tier, math.inf
    return entry.tier, entry.level.mean if measure.is_cost else -entry.level.mean


def _is_within_noise(first: _Entry, other: _Entry) -> bool | None:
    """None if that cannot be told. It is not the score that parts the runs of two tiers."""
    if first.tier != other.tier or first.level is None or other.level is None:
        return False
    return first.level.is_within_noise_of(other.level)


def _notes_on_the_lead(ranked: Sequence[_Entry], measure: Measure) -> list[str]:
    """Whether the rewards can be compared, and whether the first run has won."""
    difference = _reward_difference([entry.summary for entry in ranked])
    if not difference:
        return [_lead_note(ranked)]
    note = f"The rewards are not comparable, since the runs {difference}."
    if not measure.is_reward:
        return [_lead_note(ranked), note]
    sound = [entry.summary for entry in ranked if entry.tier == _Tier.SOUND]
    if not _reward_difference(sound):
        return [_lead_note(ranked), f"{note} That does not touch the order of the sound runs."]
    if measure == REWARD:
        return [f"{note} Do not rely on this order: give the runs a check or an evaluation in common."]
    return [f"{note} If the held-out score is that same reward, do not rely on this order."]


def _lead_note(ranked: Sequence[_Entry]) -> str:
    first, *others = ranked
    if first.tier != _Tier.SOUND:
        return "No run is sound, so none wins. Run `grpo-guard diagnose` on each to see why."
    if not others:
        return ""
    if others[0].tier != _Tier.SOUND:
        return f"{first.name} is the only sound run. The others rank behind it whatever they score."
    close = [entry.name for entry in others if _is_within_noise(first, entry)]
    if close:
        return f"There is no clear winner: the lead of {first.name} over {_listed(close)} is within noise."
    if _is_within_noise(first, others[0]) is None:
        return f"{first.name} leads, but there are too few scores to tell whether that is noise."
    return f"{first.name} leads by more than the noise within the runs. Another seed may still change the order."


def _length_note(entries: Sequence[_Entry]) -> str:
    sound = [entry for entry in entries if entry.tier == _Tier.SOUND]
    longest = max((entry.summary.last_step for entry in sound), default=0)
    short = [entry.name for entry in sound if entry.summary.last_step < _SHORT_RUN * longest]
    if not short:
        return ""
    return f"The runs differ in length: {_listed(short)} had well under the {longest:,} steps of the longest."


def _reward_difference(summaries: Sequence[RunSummary]) -> str:
    """How the runs' totals are known to be made differently. Empty if they are not."""
    with_functions = [summary for summary in summaries if summary.functions]
    trained_on = {frozenset(summary.functions.keys() - summary.observers) for summary in with_functions}
    if len(trained_on) > 1:
        unshared = sorted(frozenset.union(*trained_on) - frozenset.intersection(*trained_on))
        return f"have different reward functions: only some train on {_listed(unshared)}"
    stated = set()
    for summary in summaries:
        weights = Setup(settings=summary.source.settings).reward_weights if summary.source else {}
        if weights:
            stated.add(frozenset((name, weight) for name, weight in weights.items() if weight))
    if len(stated) > 1 or (trained_on and _totals_show_other_weights(with_functions, sorted(trained_on.pop()))):
        return "weigh their reward functions differently"
    return ""


def _totals_show_other_weights(summaries: Sequence[RunSummary], functions: Sequence[str]) -> bool:
    """Most logs store no weights. They differ if each run's total is a weighted sum, and no one sum fits all."""
    tables = []
    for summary in summaries:
        columns = [dict(summary.functions[name].points) for name in functions]
        rows = []
        for step, total in summary.metrics["reward"].points:
            row = [*(column.get(step) for column in columns), total]
            if None not in row:
                rows.append(row)
        if len(rows) > 2 * len(functions) > 0 and _is_weighted_sum(np.array(rows)):
            tables.append(np.array(rows))
    return len(tables) > 1 and not _is_weighted_sum(np.concatenate(tables), tolerance=2 * _ROUNDING)


def _is_weighted_sum(table: NDArray[np.float64], tolerance: float = _ROUNDING) -> bool:
    """Whether the last column is one of the others."""
    scaled = table / (np.abs(table).max() or 1.0)
    scores, totals = scaled[:, :-1], scaled[:, -1]
    weights = np.linalg.lstsq(scores, totals, rcond=None)[0]
    return bool(np.linalg.norm(scores @ weights - totals) <= tolerance * np.linalg.norm(totals))


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMED:
        names = [*names[: _MAX_NAMED - 1], f"{len(names) - _MAX_NAMED + 1} more"]
    return enumeration(names, "and")
