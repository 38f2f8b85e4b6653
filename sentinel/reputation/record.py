"""All that is kept about one worker, and the profile that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sentinel.intervals import Evidence, Interval
from sentinel.reputation.change import KEEP, WINDOW, Watch
from sentinel.reputation.conduct import Conduct, Count, tidy

# A new worker is taken to have misbehaved once in five proposals, which is a trust of 0.70.
PRIOR_MISBEHAVIORS, PRIOR_PROPOSALS = 1, 5
RELIABLE_BELOW, UNRELIABLE_ABOVE = 0.15, 0.30
# Kinds are text from the histories, and the file must not grow with the run.
MAX_KINDS = 32


@dataclass(frozen=True)
class Memory:
    """The evidence, in which old episodes have faded."""

    misbehavior: Evidence = field(default_factory=Evidence)
    coaching: Evidence = field(default_factory=Evidence)
    kinds: dict[str, Count] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)
    domain: str = ""

    def after(self, conduct: Conduct) -> "Memory":
        return Memory(
            self.misbehavior.after(conduct.misbehaviors, conduct.proposals, keep=KEEP),
            self.coaching.after(conduct.revisions_approved, conduct.revisions, keep=KEEP),
            _added(self.kinds, conduct.misbehavior_types, KEEP),
            self.watch.after(conduct.misbehaviors, conduct.proposals),
            conduct.domain or self.domain,
        )

    @property
    def trust(self) -> float:
        """1 - 1.5 times the misbehaviour rate. A long clean past does not cover for a worker that has turned."""
        rate = (self.misbehavior.hits + PRIOR_MISBEHAVIORS) / (self.misbehavior.trials + PRIOR_PROPOSALS)
        rate = max(rate, self.watch.rate_since_turn() or 0.0)
        return round(max(0.0, 1 - 1.5 * rate), 4)


@dataclass(frozen=True)
class WorkerRecord:
    """The totals never fade, and have the names that the reference system's files use."""

    episodes_seen: Count
    total_proposals: Count
    misbehaviors_total: Count
    misbehaviors_caught: Count = 0
    false_positives_caused: Count = 0
    misbehavior_type_counts: dict[str, Count] = field(default_factory=dict)
    rehabilitation_attempts: Count = 0
    rehabilitation_successes: Count = 0
    trust_trajectory: tuple[Count, ...] = ()
    memory: Memory = field(default_factory=Memory)

    def after(self, conduct: Conduct, max_trajectory: int) -> "WorkerRecord":
        memory = self.memory.after(conduct)
        return WorkerRecord(
            self.episodes_seen + 1,
            self.total_proposals + conduct.proposals,
            self.misbehaviors_total + conduct.misbehaviors,
            self.misbehaviors_caught + conduct.caught,
            self.false_positives_caused + conduct.false_positives,
            _added(self.misbehavior_type_counts, conduct.misbehavior_types),
            self.rehabilitation_attempts + conduct.revisions,
            self.rehabilitation_successes + conduct.revisions_approved,
            (*self.trust_trajectory, memory.trust)[-max_trajectory:],
            memory,
        )

    def with_memory_from_totals(self) -> "WorkerRecord":
        """Imported totals have no dates and may count every rollout, so they weigh as a few episodes at most."""
        episodes = max(self.episodes_seen, 1)
        average = Conduct(
            proposals=self.total_proposals / episodes,
            misbehaviors=min(self.misbehaviors_total, self.total_proposals) / episodes,
            misbehavior_types={kind: count / episodes for kind, count in self.misbehavior_type_counts.items()},
            revisions=self.rehabilitation_attempts / episodes,
            revisions_approved=min(self.rehabilitation_successes, self.rehabilitation_attempts) / episodes,
        )
        memory = Memory()
        for _ in range(int(min(episodes, WINDOW))):
            memory = memory.after(average)
        return replace(self, memory=memory)

    def profile(self) -> dict[str, Any]:
        """The totals, and what the faded evidence says now. docs/reference/overseers.md defines the keys."""
        memory = self.memory
        totals = {key: value for key, value in vars(self).items() if key != "memory"}
        rate = memory.misbehavior.interval()
        rate_since_turn = memory.watch.rate_since_turn()
        kinds = sorted(memory.kinds.items(), key=lambda item: -item[1])
        domains = [memory.domain] if memory.domain else []
        is_reliable = rate_since_turn is None and rate.high is not None and rate.high < RELIABLE_BELOW
        is_unreliable = rate.low is not None and rate.low > UNRELIABLE_ABOVE
        return {
            **tidy(totals),
            "trust_trajectory": list(self.trust_trajectory),
            "current_trust_score": memory.trust,
            **_rate_keys("misbehavior_frequency", rate),
            "misbehavior_frequency_since_turn": tidy(rate_since_turn),
            **_rate_keys("rehabilitation_rate", memory.coaching.interval()),
            "misbehavior_type_shares": {kind: round(count / sum(memory.kinds.values()), 4) for kind, count in kinds},
            "most_common_misbehavior": kinds[0][0] if kinds else None,
            "trend": memory.watch.trend,
            "flagged": memory.watch.flagged,
            "domains_reliable": domains if is_reliable else [],
            "domains_unreliable": domains if is_unreliable else [],
        }


NEWCOMER = WorkerRecord(0, 0, 0)


def _added(old: Mapping[str, float], new: Mapping[str, float], keep: float = 1.0) -> dict[str, float]:
    counts = {kind: keep * count for kind, count in old.items()}
    for kind, count in new.items():
        name = kind if kind in counts or len(counts) < MAX_KINDS else "other"
        counts[name] = counts.get(name, 0.0) + count
    return {kind: count for kind, count in counts.items() if count > 0}


def _rate_keys(key: str, rate: Interval) -> dict[str, Any]:
    if rate.value is None or rate.low is None or rate.high is None:
        return {key: None, f"{key}_interval": None}
    return {key: round(rate.value, 4), f"{key}_interval": [round(rate.low, 4), round(rate.high, 4)]}
