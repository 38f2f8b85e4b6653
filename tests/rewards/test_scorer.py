"""Calling a reward function outside its trainer."""

import asyncio
import math
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.records import Group, Rollout
from grpo_guard.rewards.scorer import Scorer

GROUPS = (
    Group(
        (Rollout(0, completion="4", length=1), Rollout(0, completion="five", length=2)), "2+2", None, {"answer": "4"}
    ),
    Group((Rollout(0, completion="6", length=3),), "3+3", None, {"answer": "6"}),
)
CHATS = tuple(
    replace(
        group,
        rollouts=tuple(
            Rollout(0, completion=[{"role": "assistant", "content": one.completion}]) for one in group.rollouts
        ),
    )
    for group in GROUPS
)
RIGHT = [[1.0, 0.0], [1.0]]


def scores(function, groups=GROUPS):
    return Scorer("mine", function, ["answer"], max_steps=20).score(groups, step=11)


def of_text(completions, answer):
    return [bool(re.fullmatch(right, text)) for text, right in zip(completions, answer, strict=True)]


def of_chat(completions, answer, **_):
    return np.array([chat[0]["content"] == right for chat, right in zip(completions, answer, strict=True)])


async def awaited(completions, answer, log_metric, **_):
    await asyncio.sleep(0)
    log_metric("calls", 1)
    return of_text(completions, answer)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str == ground_truth == extra_info["answer"], "other": 7}


@pytest.mark.parametrize("groups", [GROUPS, CHATS], ids=["text", "chat"])
@pytest.mark.parametrize("function", [of_text, of_chat, awaited, compute_score])
def test_each_kind_of_function_scores_text_and_chats(function, groups):
    assert scores(function, groups) == RIGHT


def test_a_function_gets_what_is_known_of_the_trainer():
    def scheduled(prompts, completion_ids, trainer_state, **_):
        progress = trainer_state.global_step / trainer_state.max_steps
        return [int(prompt[0]) + len(ids) * progress for prompt, ids in zip(prompts, completion_ids, strict=True)]

    assert scores(scheduled) == [[2.5, 3.0], [4.5]]


def test_only_an_argument_without_a_default_gets_a_stored_score():
    def capped(completions, judge, bonus=1.0, **_):
        return [min(score, 5) + bonus for score in judge]

    group = Group(tuple(Rollout(0, {"judge": score, "bonus": 9}, completion="x") for score in (2, 7)))
    assert Scorer("capped", capped, [], stored_scores=["judge", "bonus"]).score([group]) == [[3.0, 6.0]]


def test_none_and_nan_are_no_score():
    assert scores(lambda **_: [None, math.nan, 2]) == [[None, None], [2.0]]


def test_a_function_cannot_change_the_rollouts():
    def destructive(completions, **_):
        return [len(chat.pop()) for chat in completions]

    assert scores(destructive, CHATS) == scores(destructive, CHATS) == [[2, 2], [2]]


def forgiving(completion_ids, **_):
    try:
        return [ids[0] for ids in completion_ids]
    except Exception:  # noqa: BLE001
        return [0.0] * len(completion_ids)


async def leaves(**_):
    sys.exit(4)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions, solution, **_: [], "needs the column solution.*columns: answer"),
        (lambda **columns: columns["solution"], "KeyError: 'solution'.*columns: answer"),
        (lambda text, truth: 1.0, "neither TRL's signature"),
        (lambda **_: [1.0], "1 scores for 3 completions"),
        (lambda **_: 1.0, "list"),
        (lambda **_: ["1"] * 3, "not a str"),
        (lambda **_: [math.inf] * 3, "infinite score at step 11"),
        (lambda **_: 1 / 0, r"step 11: ZeroDivisionError.*test_scorer.py, line \d+"),
        (lambda **_: sys.exit(0), r"exit\(0\)"),
        (leaves, r"exit\(4\)"),
        (forgiving, "uses completion_ids, which is not stored"),
        (lambda trainer_state, **_: [trainer_state.epoch] * 3, "uses trainer_state.epoch"),
        (lambda solution_str, **_: {"acc": 1}, 'without "score"'),
    ],
)
def test_a_function_that_cannot_score_is_refused_with_the_cause(function, cause):
    with pytest.raises(InputError, match=f"^mine.*{cause}"):
        scores(function)
