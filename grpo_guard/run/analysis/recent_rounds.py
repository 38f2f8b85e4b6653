"""The text that a run holds on to even if it keeps none: its newest rounds, and a few groups for a post-mortem."""

from collections import deque
from dataclasses import replace

from grpo_guard.detect.curves.stages import DIP_ROUNDS
from grpo_guard.records import PostMortem, Round

NEWEST_ROUNDS = 2
# Enough to reach back before the onset of any trouble that the guard acts on.
ROUNDS_FOR_A_POSTMORTEM = DIP_ROUNDS + 10


class RecentRounds:
    """Takes every training round, and holds a bounded few.

    Attributes:
        newest: The last rounds, whole, if `keeps_newest` is set. A run that stores its text has no need of them.
    """

    def __init__(self, *, keeps_newest: bool) -> None:
        self.newest: deque[Round] = deque(maxlen=NEWEST_ROUNDS if keeps_newest else 0)
        self._one_group_each: deque[Round] = deque(maxlen=ROUNDS_FOR_A_POSTMORTEM)

    def add(self, round_: Round) -> None:
        self.newest.append(round_)
        self._one_group_each.append(replace(round_, groups=(round_.groups[0].without_histories(),)))

    def with_examples(self, postmortem: PostMortem) -> PostMortem:
        """The post-mortem with a group from just before its onset, and the newest one."""
        before = after = None
        for round_ in self._one_group_each:
            if round_.step < postmortem.onset_step:
                before = round_
            after = round_
        return replace(postmortem, before=before, after=after)
