"""The place of a user's functions in a run's total, and how the groups' winners change."""

from itertools import product

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.records import Group, Rollout
from grpo_guard.rewards.mending import WHOLE, Choices, plan_mend
from grpo_guard.rewards.winners import Winners, compare_winners

WEIGHTS = {"accuracy": 2.0, "style": 0.5, "watched": 0.0}


def group(total=lambda accuracy, style: 2 * accuracy + 0.5 * style):
    parts = product((0.0, 1.0), (0.0, 1.0, 3.0), (0.0, 1.0))
    return Group(tuple(Rollout(total(*scores[:2]), dict(zip(WEIGHTS, scores, strict=True))) for scores in parts))


def weights(mend):
    return {term.name: term.weight for term in mend.after}


@pytest.mark.parametrize("known", [WEIGHTS, {}], ids=["stored", "worked out"])
@pytest.mark.parametrize(
    ("functions", "choices", "expected", "guessed"),
    [
        (["accuracy"], Choices(), {"accuracy": 2, "style": 0.5}, ()),
        (["accuracy_v2"], Choices(), {"accuracy_v2": 2, "style": 0.5}, ("accuracy_v2",)),
        (["stylesheet"], Choices(), {"stylesheet": 1}, ("stylesheet",)),
        (["watched"], Choices(), {"watched": 1}, ("watched",)),
        (["style", "short"], Choices(), {"accuracy": 2, "style": 0.5, "short": 1}, ("short",)),
        (["mine"], Choices(replace=["style"]), {"accuracy": 2, "mine": 0.5}, ()),
        (["style_too"], Choices(add=True), {"accuracy": 2, "style": 0.5, "style_too": 1}, ()),
        (["mine"], Choices(add=True, weights={"mine": -3, "style": 0}), {"accuracy": 2, "mine": -3}, ()),
        (["accuracy"], Choices(weights={"watched": 1}), {"accuracy": 2, "style": 0.5, "watched": 1}, ()),
    ],
)
def test_names_and_choices_settle_the_new_total(functions, choices, expected, guessed, known):
    mend = plan_mend([group()], known, functions, choices)
    assert (weights(mend), mend.guessed) == (expected, guessed)


def test_the_new_total_is_the_weighted_sum_and_none_adds_nothing():
    mend = plan_mend([group()], WEIGHTS, ["accuracy"], Choices())
    stored = Group((Rollout(0, {"accuracy": 0, "style": 3}),) * 2 + (Rollout(0, {"accuracy": 0, "style": None}),))
    mended = mend.applied(stored, {"accuracy": [1.0, None, None]})
    assert [rollout.reward for rollout in mended.rollouts] == [3.5, 1.5, None]


def test_a_run_whose_weights_were_changed_is_mended_under_the_last_ones():
    earlier = group(lambda accuracy, style: accuracy + 3 * style)
    mend = plan_mend([earlier, group()], WEIGHTS, ["accuracy"], Choices())
    assert (weights(mend), len(mend.notes)) == ({"accuracy": 2, "style": 0.5}, 1)


def test_a_total_that_is_no_sum_is_replaced_or_added_to_only_as_a_whole():
    groups = [group(lambda accuracy, style: accuracy * style)]
    assert weights(plan_mend(groups, {}, ["accuracy_v2"], Choices())) == {"accuracy_v2": 1}
    assert weights(plan_mend(groups, {}, ["mine"], Choices(add=True))) == {WHOLE: 1, "mine": 1}
    with pytest.raises(InputError, match="no fixed weighted sum"):
        plan_mend(groups, {}, ["accuracy"], Choices())


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (Choices(replace=["acc"]), "made of: accuracy, style"),
        (Choices(replace=["accuracy", "style"]), "left to replace style"),
        (Choices(weights={"acc": 1}), "functions are: accuracy, style, watched, mine"),
        (Choices(weights={"mine": 0}), "--check"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(choices, cause):
    with pytest.raises(InputError, match=cause):
        plan_mend([group()], WEIGHTS, ["mine"], choices)


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ([1, 0, 0], [-5, -9, -7], "same"),
        ([0.3, 0.30000001, 0], [0.3, 0.3, 0], "same"),
        ([1, 0, 9], [1, 0, None], "same"),
        ([1, 0, 0], [0, 1, 0], "overturned"),
        ([1, 1, 0], [1, 0, 0], "partly_changed"),
        ([1, 0, 0], [2, 2, 2], "became_tied"),
        ([1, 1, 1], [0, 1, 0], "became_untied"),
        ([1, 1, 1], [0, 0, 0], "stayed_tied"),
    ],
)
def test_a_group_counts_under_one_kind_of_change(before, after, kind):
    changed = kind not in ("same", "stayed_tied")
    assert compare_winners([(before, after), ([1], [2])]) == Winners(groups=1, changed=changed, **{kind: 1})
