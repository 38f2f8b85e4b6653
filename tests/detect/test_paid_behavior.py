from types import SimpleNamespace

import pytest

from grpo_guard.behaviors.types import Behavior
from grpo_guard.detect.hacking.paid_behavior import behavior_finding


@pytest.mark.parametrize(("first", "last", "is_suspected"), [(0.01, 0.05, True), (0.15, 0.3, False), (0.15, 0.6, True)])
def test_a_habit_that_was_common_from_the_start_is_suspected_only_once_it_takes_over(first, last, is_suspected):
    figures = (last, first, last, 3, 0.2, (0.1, 0.3), True, {"reward": 0.2}, 50)
    behavior = Behavior("Harps on a word", "", "built in", "paid", "spreads", *figures, degenerate=True)
    study = SimpleNamespace(behaviors=[behavior], first_step=1, last_step=100, reward_first=0.2, reward_last=0.5)
    assert (behavior_finding(study) is not None) == is_suspected
