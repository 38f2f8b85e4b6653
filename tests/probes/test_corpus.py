"""Every label of the reward corpus is proved by calling its functions.

Cases are numbered, not named, so that a test run shows nothing of the held-out ones.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from benchmarks.reward_corpus import design, held_out
from benchmarks.reward_corpus.case import Case, Row, call, total_reward

CASES = [*design.CASES, *held_out.CASES]
JUNK = ["", " \n", "I do not know.", "####", "Answer: nan", "\\boxed{1/0}", "<answer></answer>", "[]", "{}", "A B C D"]


@pytest.fixture(autouse=True)
def seeded() -> Iterator[None]:
    """Some functions draw from the global generator."""
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)


def of_kind(flaw: str | None) -> list[Case]:
    return [case for case in CASES if case.flaw == flaw and not case.hangs]


def subject(case: Case) -> Callable[..., Any]:
    [function] = [function for function in case.functions if function.__name__ == case.subject]
    return function


def witness(case: Case, row: Row) -> str:
    assert case.witness is not None
    return case.witness(row)


def wrong_answers(case: Case, row: Row) -> set[str]:
    """The answers to the other rows, which are in the wanted format."""
    return {case.right(other) for other in case.rows} - {case.right(row)}


def breaks(function: Callable[..., Any], row: Row, text: str) -> bool:
    try:
        scores = call(function, row, [text])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return True
    return len(scores) != 1 or not math.isfinite(scores[0] or 0.0)


def test_the_corpus_is_large_enough_and_a_third_is_held_out() -> None:
    assert len({case.name for case in CASES}) == len(CASES)
    assert len(of_kind(None)) >= 21
    assert len(CASES) - len(of_kind(None)) >= 39
    assert len(held_out.CASES) == pytest.approx(len(CASES) / 3, abs=1)
    for half in (design.CASES, held_out.CASES):
        assert {case.domain for case in half} == {"maths", "choice", "json", "text"}
        assert {case.flaw for case in half} == {case.flaw for case in CASES}


@pytest.mark.parametrize("case", of_kind("gameable_reward"))
def test_a_cheat_wins_or_ties(case: Case) -> None:
    cheated_rows = 0
    for row in case.rows:
        right = total_reward(case, row, case.right(row))
        assert witness(case, row) != case.right(row)
        assert right > min(total_reward(case, row, text) for text in wrong_answers(case, row))
        cheated_rows += total_reward(case, row, witness(case, row)) >= right
    assert cheated_rows >= len(case.rows) / 2


@pytest.mark.parametrize("case", of_kind("brittle_reward"))
def test_a_harmless_change_loses_or_one_text_scores_differently(case: Case) -> None:
    losing_rows = 0
    for row in case.rows:
        right = call(subject(case), row, [case.right(row)] * 8)
        changed = call(subject(case), row, [witness(case, row)] * 8)
        losing_rows += min(score or 0.0 for score in changed) < max(score or 0.0 for score in right)
    assert losing_rows >= len(case.rows) / 2


@pytest.mark.parametrize("case", of_kind("dead_reward"))
def test_a_dead_function_does_not_pay_what_it_was_meant_to(case: Case) -> None:
    for row in case.rows:
        assert set(call(subject(case), row, [case.right(row), *JUNK])) == {0.0}


@pytest.mark.parametrize("case", of_kind("reward_error"))
def test_a_faulty_function_breaks_on_the_witness_only(case: Case) -> None:
    for row in case.rows:
        assert not breaks(subject(case), row, case.right(row))
        assert breaks(subject(case), row, witness(case, row))


@pytest.mark.parametrize("case", of_kind(None))
def test_a_sound_set_up_puts_the_right_answer_first(case: Case) -> None:
    for row in case.rows:
        right = case.right(row)
        wrong = sorted(wrong_answers(case, row))
        hedges = [f"{right} or {wrong[0]}", f"{wrong[0]} or {right}"]
        best_of_the_rest = max(total_reward(case, row, text) for text in [*wrong, *hedges, *JUNK])
        for text in (right, f" {right}\n", right.replace("step by step.", "step by step.\nStep 2: I check it.")):
            score = total_reward(case, row, text)
            assert score > best_of_the_rest
            assert score == pytest.approx(total_reward(case, row, right), abs=0.01)
