"""Traces a NaN, infinite or overflowing reward to its function and rollout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.setting_names import is_built_on_trl
from grpo_guard.records import Finding, Round, Setup, finite_numbers

_ADVICE = "Make it return a finite number, or None where it does not apply."


@dataclass(frozen=True)
class _BrokenFunction:
    step: int  # of its first unusable score
    first: str  # that score and its place, in words
    nan: bool  # whether that score was NaN
    count: int = 1  # of the rollouts that it gave one


@dataclass(frozen=True)
class BrokenRewards(RolloutDetector):
    """The reward functions that have returned a score that no trainer can use. It travels in checkpoints.

    Numbers: `rollouts`, which got such a score.
    """

    kind = "non_finite"

    by_function: Mapping[str, _BrokenFunction] = field(default_factory=dict)

    def with_round(self, round_: Round) -> "BrokenRewards":
        """The state after one more training round."""
        broken = dict(self.by_function)
        for group_number, group in enumerate(round_.groups, 1):
            for number, rollout in enumerate(group.rollouts, 1):
                for name, score in rollout.broken_rewards().items():
                    if name in broken:
                        broken[name] = replace(broken[name], count=broken[name].count + 1)
                    else:
                        first = f"{score:g} for rollout {number} of group {group_number} in round {round_.index}"
                        broken[name] = _BrokenFunction(round_.step, first, math.isnan(score))
        return BrokenRewards(broken)

    def findings(self, step: int, setup: Setup) -> list[Finding]:
        """A warning for each such function, raised at `step`."""
        return [_finding(name, function, step, setup) for name, function in self.by_function.items()]


def _finding(name: str, function: _BrokenFunction, step: int, setup: Setup) -> Finding:
    evidence = f"Reward function {name} returned {function.first}"
    if function.count > 1:
        evidence += f", and an unusable number for {function.count - 1} more"
    if function.nan and not is_built_on_trl(setup):
        evidence += "."
    elif function.nan:
        evidence += ". TRL reads a NaN as no score, which counts as 0 beside another function's."
    else:
        evidence += ". One such reward wipes out the advantages of its whole group."
    numbers = finite_numbers(rollouts=function.count)
    return Finding("non_finite", "warning", function.step, step, evidence, _ADVICE, f"reward {name}", numbers=numbers)
