"""Counts the updates that were refused for a gradient that is not finite."""

from dataclasses import dataclass, replace

from grpo_guard.records import StepMetrics

# Counted in generation rounds, as one bad round is trained on `num_iterations` times.
_VETO_WINDOW = 10


@dataclass(frozen=True)
class Vetoes:
    """The refused updates of a run."""

    count: int = 0
    first_step: int = 0
    recent: tuple[int | None, ...] = ()  # for each recent round, the step of its first veto

    def step(self, row: StepMetrics, *, vetoed: bool) -> "Vetoes":
        """The state after one more step."""
        recent = self.recent
        is_new_round = row.length is not None or row.reward is not None or not recent
        if is_new_round:
            recent = (*recent, None)[-_VETO_WINDOW:]
        if not vetoed:
            return replace(self, recent=recent)
        first_in_round = recent[-1] or row.step
        return Vetoes(self.count + 1, self.first_step or row.step, (*recent[:-1], first_in_round))

    @property
    def recent_steps(self) -> list[int]:
        """The first veto of each recent round that has had one."""
        return list(filter(None, self.recent))
