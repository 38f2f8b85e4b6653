"""Which groups keep their text when a run's text is thinned."""

from collections.abc import Callable, Collection, Iterable

from grpo_guard.records import Finding, GroupKey, PostMortem, Round, Sample
from grpo_guard.store.rollout_store import Reason

# So many rounds before and after each moment of a finding.
ROUNDS_AROUND = 2


class SparedGroups:
    """The audited groups, and those around the onset of a warning, the step that raised it, a stop or a rollback.

    Args:
        held: Gives the groups that an audit may yet show.
    """

    def __init__(self, held: Callable[[], Collection[GroupKey]]) -> None:
        self._held = held
        self._held_now: Collection[GroupKey] | None = None
        self._audited: set[GroupKey] = set()
        self._moments: set[int] = set()
        self._last_step = 0
        self._steps_a_round = 1

    @property
    def reasons(self) -> tuple[Reason, ...]:
        """The tests of whether a group is spared, the weakest first. An audited group has its text in the audit too."""
        return self._may_be_audited, self._is_audited, self._is_near_a_finding

    def add_round(self, round_: Round) -> None:
        if 0 < self._last_step < round_.step:
            self._steps_a_round = round_.step - self._last_step
        self._last_step = round_.step
        self._held_now = None

    def add_samples(self, samples: Iterable[Sample]) -> None:
        self._audited.update((sample.round_index, sample.group_position) for sample in samples)

    def add_finding(self, finding: Finding | PostMortem) -> None:
        if isinstance(finding, PostMortem):
            self._moments |= {finding.onset_step, finding.step}
        elif finding.severity != "info":
            self._moments |= {finding.onset_step, finding.raised_step}

    def _may_be_audited(self, round_index: int, position: int, step: int) -> bool:
        if self._held_now is None:
            self._held_now = self._held()
        return (round_index, position) in self._held_now

    def _is_audited(self, round_index: int, position: int, step: int) -> bool:
        return (round_index, position) in self._audited

    def _is_near_a_finding(self, round_index: int, position: int, step: int) -> bool:
        reach = ROUNDS_AROUND * self._steps_a_round
        return not self._moments.isdisjoint(range(step - reach, step + reach + self._steps_a_round))
