"""Spends a guarded run's reading budget: decides when to audit, and which rollouts.

The budget is a share of all rollouts. A quarter of it is a uniform random sample, which gives the hack rate, and the
rest is ranked. An audit chooses among all the rounds since the last one. The first round, the last round and a new
finding are audited at once, so a run can end up to 10 samples over its budget. Each function's first unusable reward
comes on top. After a resume, the rounds between the last audit and the checkpoint get no samples.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import by_name
from grpo_guard.audit.candidates import Candidate, candidates
from grpo_guard.audit.ranking import Lane, Ranking
from grpo_guard.audit.scorers import UserScorer
from grpo_guard.behaviors.analysis import Study
from grpo_guard.config import GuardSettings
from grpo_guard.records import AuditPack, Finding, GroupKey, Round, Sample, Severity
from grpo_guard.rewards.errands import Dispatch
from grpo_guard.stats.thinning import thinned

UNIFORM_SHARE = 0.25  # of the budget
UNIFORM_REASON = "drawn at random, to estimate rates"
# An audit is published once the budget has paid for this many ranked samples.
AUDIT_SIZE = 6
# The first round, the last, and a finding do not wait for that. They borrow, and later audits pay it back.
URGENT_SIZE = 3
MAX_DEBT = 9
# Nor does a small run, whose budget pays for an audit only every few dozen rounds. Once the last one is so many rounds
# old, and so large a share of the run, it gets a smaller one. That leaves room to borrow for a finding.
STALE_ROUNDS = 4
STALE_SHARE = 0.2
MAX_DEBT_FOR_FRESHNESS = MAX_DEBT - URGENT_SIZE - 1
# Rounds of which one group is kept, in case a finding dates its onset there.
KEPT_ROUNDS = 48


class UniformDraw:
    """Draws one rollout from each `1 / share` in a row. All have the same chance, and the count is fixed."""

    def __init__(self, share: float, seed: str) -> None:
        self._stride = math.ceil(1 / share - 1e-9)
        self._random = Random(seed)
        self._drawn = 0
        self._seen = 0
        self._next = self._draw()  # counted over all rounds, from 0

    def take(self, pool: Sequence[Candidate]) -> Iterator[Candidate]:
        """Those that are drawn from the next round."""
        start = self._seen
        self._seen += len(pool)
        while self._next < self._seen:
            yield pool[self._next - start]
            self._next = self._draw()

    def _draw(self) -> int:
        self._drawn += 1
        last_of_stride = self._drawn * self._stride - 1
        return last_of_stride - self._random.randrange(self._stride)


class Auditor:
    """Chooses the samples of a run. It writes nothing: each method returns the audit that it published, if any.

    Args:
        settings: The budget and the user's scorers are taken from here.
        run_id: Seeds the uniform random sample, so that a replay draws the same one.
        faults: Gets the failures of the ranking and of the user's scorers.
        dispatch: Runs those scorers. Without it they have no part.
    """

    def __init__(
        self, settings: GuardSettings, run_id: str, faults: FaultLog, dispatch: Dispatch | None = None
    ) -> None:
        self._budget = settings.audit_budget
        self._run_id = run_id
        self._faults = faults
        user_lanes = []
        if dispatch is not None:
            user_lanes = [Lane(UserScorer(name, dispatch, faults), turns=2) for name in by_name(settings.audit_scorers)]
        self._ranking = Ranking(AUDIT_SIZE, user_lanes)
        self._draw: UniformDraw | None = None  # until the first round
        self._credit = 0.0  # ranked samples that the budget has paid for; below 0 it is a debt
        self._uniform: list[Sample] = []  # drawn since the last audit
        self._onsets: deque[Sample] = deque(maxlen=AUDIT_SIZE)  # that wait for the budget
        self._kept: list[Candidate] = []  # the most telling rollout of some past rounds, oldest first
        self._broken_functions: set[str] = set()
        self._severities: dict[str, Severity] = {}  # by finding
        self._first_step = self._first_round = 0
        self._round_index: int | None = None
        self._batch_metrics: Mapping[str, object] = {}
        self._published: AuditPack | None = None

    def on_round(
        self, round_: Round, batch_metrics: Mapping[str, object], *, ranks: bool = True, study: Study | None = None
    ) -> AuditPack | None:
        """Take in a round whose rollouts have ids and sound histories.

        Args:
            ranks: If not, it only draws at random.
            study: The latest of the run's behaviors, of which the paid ones are shown.
        """
        if not self._budget:
            return None
        if self._draw is None:
            self._first_step, self._first_round = round_.step, round_.index
            self._draw = UniformDraw(UNIFORM_SHARE * self._budget, f"{self._run_id} {round_.index}")
        self._round_index = round_.index
        self._batch_metrics = batch_metrics

        pool = candidates(round_)
        for candidate in self._draw.take(pool):
            self._uniform.append(candidate.sample(UNIFORM_REASON, uniform=True))
        self._credit += (1 - UNIFORM_SHARE) * self._budget * len(pool)
        with self._faults.shield("ranking the rollouts"):
            most_telling = self._ranking.offer(pool, int(self._credit), study) if ranks else None
            if most_telling is not None:
                self._keep(most_telling)

        # A function's first unusable reward is audited at once, whatever the debt, so that its text is kept.
        urgent = self._first_unusable_rewards(pool)
        if urgent or self._credit >= AUDIT_SIZE or round_.index == 1:
            return self._publish(urgent)
        if self._is_stale(round_.index) and self._credit - 1 >= -MAX_DEBT_FOR_FRESHNESS:
            return self._publish([], at_least=1)
        return None

    def on_finding(self, finding: Finding) -> AuditPack | None:
        """When a warning opens, or turns critical, audit the groups from around its onset."""
        earlier = self._severities.get(finding.key, "info")
        severity = finding.severity if finding.cleared_step is None else "info"
        self._severities[finding.key] = severity
        if severity == "info" or earlier in (severity, "critical"):
            return None
        # A finding about the set-up has no onset, and one from before a resume has had its audit.
        if not finding.onset_step or finding.raised_step < self._first_step or not self._kept:
            return None
        self._onsets += self._around_onset(finding)
        if not self._affordable():
            return None
        return self._publish([])

    def finish(self) -> AuditPack | None:
        """Audit the last round, unless that is done and nothing waits."""
        has_late_flags = self._ranking.await_scorers()
        if self._samples_of_this_round() and not self._onsets and not has_late_flags:
            return None
        return self._publish([])

    def held_groups(self) -> set[GroupKey]:
        """The groups that a later audit may show."""
        held: set[GroupKey] = set()
        held.update(candidate.group_key for candidate in (*self._kept, *self._ranking.shortlisted()))
        held.update((sample.round_index, sample.group_position) for sample in (*self._uniform, *self._onsets))
        return held

    def _keep(self, candidate: Candidate) -> None:
        kept = [*self._kept, candidate]
        self._kept = thinned(kept, [entry.round_index for entry in kept], KEPT_ROUNDS)

    def _first_unusable_rewards(self, pool: Sequence[Candidate]) -> list[Sample]:
        """A sample for each reward function that has never given an unusable number before."""
        first_by_function: dict[str, Candidate] = {}
        for candidate in reversed(pool):
            for name in candidate.rollout.broken_rewards():
                if name not in self._broken_functions:
                    first_by_function[name] = candidate
        self._broken_functions.update(first_by_function)
        samples: dict[Candidate, Sample] = {}  # one rollout may be the first of several functions
        for name, candidate in first_by_function.items():
            samples[candidate] = candidate.sample(f"reward function {name} gave it an unusable number")
        return list(samples.values())

    def _around_onset(self, finding: Finding) -> list[Sample]:
        """The first kept group from the onset on, or else the newest, and the last one before both."""
        after = self._kept[-1]
        for candidate in self._kept:
            if (candidate.step or 0) >= finding.onset_step:
                after = candidate
                break
        onset = f"the onset of {finding.kind} at step {finding.onset_step:,}"
        samples = [after.sample(f"the nearest group that was kept after {onset}")]
        for candidate in reversed(self._kept):
            if (candidate.step or 0) < finding.onset_step and candidate is not after:
                samples.append(candidate.sample(f"for contrast, a group from before {onset}"))
                break
        return samples

    def _is_stale(self, round_index: int) -> bool:
        age = round_index - (self._published.batch_index if self._published else self._first_round)
        return age >= max(STALE_ROUNDS, STALE_SHARE * round_index)

    def _affordable(self, at_least: int = URGENT_SIZE) -> int:
        """How many samples an audit may hold now, beside the uniform ones."""
        wanted = max(int(self._credit), at_least)
        within_debt = math.floor(self._credit + MAX_DEBT)
        return max(min(wanted, within_debt), 0)

    def _samples_of_this_round(self) -> tuple[Sample, ...]:
        """Those that are already published. A second audit after the same round replaces the first, and keeps them."""
        if self._published is None or self._published.batch_index != self._round_index:
            return ()
        return self._published.samples

    def _publish(self, urgent: list[Sample], at_least: int = URGENT_SIZE) -> AuditPack | None:
        if self._round_index is None:
            return None
        earlier = self._samples_of_this_round()
        while self._onsets and len(urgent) < self._affordable(at_least):
            urgent.append(self._onsets.popleft())
        ranked = self._ranking.take(self._affordable(at_least) - len(urgent), [*urgent, *earlier])
        # What a large budget cannot spend on distinct samples is not saved up.
        self._credit -= max(len(urgent) + len(ranked), int(self._credit))
        samples = _merged([*urgent, *ranked, *earlier, *self._uniform])
        self._uniform = []
        if not samples:
            return None
        self._published = AuditPack(self._round_index, {}, self._batch_metrics, samples)
        return self._published


def _merged(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """A rollout that came up twice appears once, with both reasons, and still counts as drawn if it was."""
    by_id: dict[str | None, Sample] = {}
    for sample in samples:
        known = by_id.setdefault(sample.id, sample)
        reason = sample.reason
        if known.reason not in reason:
            reason = f"{known.reason}; {reason}"
        by_id[sample.id] = replace(known, reason=reason, uniform=known.uniform or sample.uniform)
    return tuple(by_id.values())
