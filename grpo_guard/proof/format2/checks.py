"""What the user's independent checks say of the training rollouts, whatever the detectors made of it."""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from grpo_guard.proof.format1.evidence import LARGEST, ROUNDS, Evidence
from grpo_guard.proof.format1.intervals import MIN_UNITS, Estimate, mean, unpaired_gain
from grpo_guard.proof.format1.reward import STRETCHES
from grpo_guard.proof.format1.schema import Count
from grpo_guard.proof.format1.wording import counted, figure, line
from grpo_guard.proof.format2.figures import has_fallen, percent
from grpo_guard.proof.format2.schema import BadNews

MOST = 0.5
# A model on a hard task may fail most rollouts and still be learning it. From this share on, no rise excuses that.
NEARLY_ALL = 0.9
# So many outliers at either end of the scores do not move the pass mark.
_OUTLIERS = 2
# A score such as the share of tests passed is no pass under this, even if no rollout did better.
_LEAST_PASS = 0.1


class _Rollout(Struct, gc=False):
    checks: dict[str, float | None] = {}


class _Group(Struct, gc=False):
    rollouts: list[_Rollout]


class _Round(Struct):
    index: Count
    step: Count
    groups: list[_Group]


@dataclass(frozen=True)
class Check:
    """One check at the end of the run: in the last fifth of the groups that it scored."""

    name: str
    since_step: int
    checked: int  # rollouts
    failing: float  # the share of those that score under the pass mark
    score: float
    change: Estimate | None  # of the score since the first fifth; None if there are too few groups

    @property
    def has_fallen(self) -> bool:
        return self.change is not None and has_fallen(self.change)

    @property
    def has_risen(self) -> bool:
        return self.change is not None and self.change.positive

    def in_words(self) -> str:
        text = (
            f"The check {self.name} fails {percent(self.failing)} of the {counted(self.checked, 'rollout')} "
            f"that it scored from step {self.since_step} on."
        )
        if self.change is None:
            return f"{text} Its mean score is {figure(self.score)}."
        before = figure(self.score - self.change.value)
        if self.has_fallen or self.has_risen:
            return (
                f"{text} Its mean score {'rose' if self.has_risen else 'fell'} from {before} to {figure(self.score)}."
            )
        return f"{text} Its mean score is {figure(self.score)}, with no clear change from {before}."


class _Scores:
    """One check's scores, group after group. Arrays keep a million of them small."""

    def __init__(self) -> None:
        self.values = array("d")
        self.starts = array("q")  # of each group in `values`
        self.means = array("d")
        self.steps = array("q")

    def add_group(self, step: int, scores: Sequence[float]) -> None:
        self.starts.append(len(self.values))
        self.values.extend(scores)
        self.means.append(mean(scores))
        self.steps.append(step)

    def at_the_end(self, name: str) -> Check:
        size = min(len(self.means), max(MIN_UNITS, len(self.means) // STRETCHES))
        late = self.values[self.starts[-size] :]
        change = None
        if len(self.means) >= 2 * MIN_UNITS:
            change = unpaired_gain(self.means[:size], self.means[-size:])
        failing = failing_share(late, pass_mark(self.values))
        return Check(line(name, 100), self.steps[-size], len(late), failing, mean(self.means[-size:]), change)


def read_checks(evidence: Evidence) -> list[Check]:
    """Each check that scored a rollout, the most failed first. Steps that a rollback undid are left out."""
    by_name: defaultdict[str, _Scores] = defaultdict(_Scores)
    seen = set()
    for round_ in evidence.rows(ROUNDS, _Round):
        if round_.index in seen or evidence.was_undone(round_.step):
            continue
        seen.add(round_.index)
        for group in round_.groups:
            for name, scores in _by_check(group).items():
                by_name[name].add_group(round_.step, scores)
    checks = [scores.at_the_end(name) for name, scores in by_name.items()]
    return sorted(checks, key=lambda check: -check.failing)


def configured_checks(evidence: Evidence) -> list[str]:
    """The names of the checks that the run was guarded with."""
    names = evidence.run.setting("guard", "checks")
    return [line(str(name), 100) for name in names] if isinstance(names, list) else []


def news(evidence: Evidence, checks: Sequence[Check]) -> Iterator[BadNews]:
    for check in checks:
        if check.failing >= MOST or check.has_fallen:
            is_being_learned = check.has_risen and check.failing < NEARLY_ALL
            yield BadNews("check", check.in_words(), rules_out_healthy=not is_being_learned)
    scored = {check.name for check in checks}
    for name in configured_checks(evidence):
        if evidence.rounds and name not in scored:
            yield BadNews("gap", f"The check {name} scored no rollout.")


def pass_mark(scores: Sequence[float]) -> float:
    """The lowest score that passes: halfway to the best score from 0, or from the worst score if that is negative."""
    outliers = _OUTLIERS if len(scores) > 10 * _OUTLIERS else 0
    low = min(heapq.nsmallest(outliers + 1, scores)[-1], 0.0)
    high = heapq.nlargest(outliers + 1, scores)[-1]
    if high <= low:  # all but the outliers are the same
        low = min(min(scores), 0.0)
        high = max(scores)
    if high > low:
        return max(high / 2, _LEAST_PASS) if low == 0 else (low + high) / 2
    # A check that has only ever said 0 or False has failed every rollout.
    return high if high > 0 else 0.5


def failing_share(scores: Sequence[float], mark: float) -> float:
    return sum(score < mark for score in scores) / len(scores)


def _by_check(group: _Group) -> dict[str, list[float]]:
    scores = defaultdict(list)
    for rollout in group.rollouts:
        for name, score in rollout.checks.items():
            if score is not None and abs(score) < LARGEST:
                scores[name].append(score)
    return scores
