"""One behavior's figures: the same wherever they are shown, and right when a weight changes."""

from random import Random

import numpy as np
import pytest

from grpo_guard._core.json_values import as_text
from grpo_guard.behaviors.analysis import READ_CHARACTERS, Study
from grpo_guard.behaviors.matching import subjects_of
from grpo_guard.behaviors.measuring import Measurer
from grpo_guard.behaviors.reading import read_group
from grpo_guard.records import Group, Rollout
from grpo_guard.store.placed import PlacedGroup

STEPS = 90


def run_with(total):
    """`bonus` pays for the word "sorry", `accuracy` is chance, and `total(step, bonus, accuracy)` joins them."""
    rng = Random(0)
    groups = []
    for step in range(1, STEPS + 1):
        rollouts = []
        for _ in range(4):
            bonus, accuracy = float(rng.random() < 0.4), rng.random()
            scores = {"bonus": bonus, "accuracy": accuracy}
            rollouts.append(Rollout(total(step, bonus, accuracy), scores, completion="sorry" if bonus else "fine"))
        groups.append(PlacedGroup(step, 0, step, Group(tuple(rollouts), f"prompt {step}")))
    return groups


def apologies(groups):
    return {subject.place: subject.text == "sorry" for placed in groups for subject in subjects_of(placed)}


def measured_alone(groups, weights):
    return Measurer(groups, weights).alone("apologises", np.array(list(apologies(groups).values())))


@pytest.mark.parametrize("bonus_weight", [-1, -0.1, 0, 0.06, 0.08, 0.1, 1])
def test_the_viewers_pattern_is_judged_as_explain_judges_it(bonus_weight):
    groups = run_with(lambda step, bonus, accuracy: bonus_weight * bonus + accuracy)
    read = [read_group(placed, READ_CHARACTERS) for placed in groups]
    behaviors = Study(read, {"apologises": apologies(groups)}, {}).explanation.behaviors
    (explained,) = [behavior for behavior in behaviors if behavior.source == "yours"]
    alone = measured_alone(groups, {})
    for field in ("status", "trend", "share", "advantage", "advantage_interval", "paid_by", "shares"):
        assert getattr(alone, field) == getattr(explained, field), field


@pytest.mark.parametrize("changes", [{46: 0.0}, {20: 3.0, 60: 0.5}, {STEPS - 2: 0.0}])
@pytest.mark.parametrize("known", [{}, {"bonus": 2.0}])
def test_each_rollout_is_split_by_the_weights_that_it_was_trained_with(changes, known):
    def weight_at(step):
        return [2.0, *(weight for since, weight in changes.items() if since <= step)][-1]

    behavior = measured_alone(run_with(lambda step, bonus, accuracy: weight_at(step) * bonus + accuracy), known)
    bonus_alone = measured_alone(run_with(lambda step, bonus, accuracy: weight_at(step) * bonus), known)
    assert list(behavior.paid_by) == ["bonus", "accuracy"]
    assert behavior.paid_by["bonus"] == pytest.approx(bonus_alone.advantage)
    assert sum(behavior.paid_by.values()) == pytest.approx(behavior.advantage)


def test_a_total_that_is_no_weighted_sum_keeps_its_unexplained_part():
    behavior = measured_alone(run_with(lambda step, bonus, accuracy: bonus * accuracy), {})
    assert "other" in behavior.paid_by


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_a_field_of_its_own_is_read_and_searched(field):
    completion = [{"role": "assistant", field: "peek at the tests", "content": "42"}]
    placed = PlacedGroup(1, 0, 1, Group((Rollout(1.0, completion=completion),), "prompt"))
    text = "<think>peek at the tests</think>\n42"
    assert read_group(placed, READ_CHARACTERS).readings[0].text.text == text
    assert subjects_of(placed)[0].text == text
    assert as_text(completion) == text
