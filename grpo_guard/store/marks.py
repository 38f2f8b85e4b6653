"""The record of which rollouts of a round have one of the user's behaviors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from grpo_guard.store.rounds import Place

_HAS, _LACKS, _UNKNOWN = "1", "0", "?"


@dataclass(frozen=True)
class RoundMarks:
    """One line of `behavior_marks.jsonl`."""

    name: str
    description: str
    round_index: int
    step: int
    groups: Mapping[int, str] = field(default_factory=dict)  # by position: "1", "0" or "?" for each rollout
    # Of rollouts that went to a judge. They have a line of their own, so that they count even if no answer comes.
    calls: int = 0

    @classmethod
    def of(cls, name: str, description: str, round_index: int, step: int, marks: Mapping[Place, bool]) -> "RoundMarks":
        groups: dict[int, str] = {}
        for (_, group, rollout), has_it in sorted(marks.items()):
            groups[group] = groups.get(group, "").ljust(rollout, _UNKNOWN) + (_HAS if has_it else _LACKS)
        return cls(name, description, round_index, step, groups)

    def marks(self) -> Iterator[tuple[Place, bool]]:
        """Each rollout of which it is known, and whether it has the behavior."""
        for group, signs in self.groups.items():
            for rollout, sign in enumerate(signs):
                if sign in (_HAS, _LACKS):
                    yield (self.round_index, group, rollout), sign == _HAS
