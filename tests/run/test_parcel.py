import pickle

import numpy as np
import pytest

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import MASK
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.run.parcel import Parcel


def masked_copy(round_):
    return Parcel.of(round_).masked()


def round_of(text):
    rollout = Rollout(1.0, {"right": 1.0}, 0.5, 7, False, text, text, {"check": 0.0}, "its id")
    return Round(3, 5, "train", (Group((rollout,), text, None, {"column": text}),))


def holding_itself():
    value = []
    value.append(value)
    return value


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_a_copy_without_secrets_has_every_field_of_the_original():
    assert to_plain(masked_copy(round_of("plain words"))) == to_plain(round_of("plain words"))


def test_another_rank_is_sent_text_that_this_ranks_environment_has_masked(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "only-on-this-node")
    sent = pickle.dumps(Parcel.of(round_of("it is only-on-this-node")).for_another_rank())
    monkeypatch.delenv("DB_PASSWORD")
    assert b"only-on-this-node" not in sent
    assert to_plain(pickle.loads(sent).masked()) == to_plain(round_of(f"it is {MASK}"))


@pytest.mark.parametrize(
    "value",
    ["\ud800", {1: (2, {3}), "b": b"x"}, [np.arange(3), np.float32(0.5), object()], holding_itself(), nested(5_000)],
    ids=["a lone surrogate", "not JSON", "objects", "a circle", "very deep"],
)
def test_text_is_read_in_the_plain_form_that_it_had_when_it_was_copied(value):
    holder = [value]
    expected = to_plain(holder)
    parcel = Parcel.of(round_of(holder))
    holder.clear()
    (group,) = parcel.masked().groups
    (rollout,) = group.rollouts
    assert group.prompt == rollout.completion == rollout.history == expected
