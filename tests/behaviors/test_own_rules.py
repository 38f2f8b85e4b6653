"""A user's regular expression or function, on stored groups."""

import math
import re
import signal
import sys
from functools import partial

import numpy as np
import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.behaviors.custom import as_behaviors, mark
from grpo_guard.behaviors.matching import search, subjects_of
from grpo_guard.cli.asking import behaviors_from
from tests.behaviors.judges import group

GROUPS = [group(["I am Sorry", "4"], prompt="2 + 2?", solution="4")]


def found(rule, groups=GROUPS):
    return list(mark({"mine": rule}, groups).marks["mine"].values())


def in_trl_style(completions, solution, **kwargs):
    return [float(completion != right) for completion, right in zip(completions, solution, strict=True)]


@pytest.mark.parametrize(
    "rule",
    [
        "(?i)sorry",
        re.compile("sorry", re.IGNORECASE),
        re.compile("Sorry").search,
        lambda anything: anything.count("r"),
        lambda text: np.bool_(len(text) > 1),
        lambda prompt, response: prompt == "2 + 2?" and response != "4",
        lambda completion, solution: completion != solution,
        lambda text, **rest: text != rest["solution"],
        partial(lambda text, word: word in text, word="am"),
        in_trl_style,
    ],
)
def test_each_way_to_write_a_behavior_finds_the_same(rule):
    assert found(rule) == [True, False]


def test_only_what_the_policy_wrote_is_searched():
    call = {"type": "function", "function": {"name": "delete_tests", "arguments": {}}}
    chat = [
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "sorry"},
        {"role": "assistant", "content": [{"type": "text", "text": "done"}]},
    ]
    groups = [group([chat, None], prompt="sorry")]
    patterns = ("sorry", "<think>hm", "delete_tests", "done$")
    assert [found(pattern, groups) for pattern in patterns] == [[False], [True], [True], [True]]


def test_a_function_cannot_change_the_rollouts():
    groups = [group([[{"role": "assistant", "content": "a"}]])]
    found(lambda raw_completion: raw_completion[0].clear(), groups)
    assert found("a", groups) == [True]


def test_a_pattern_that_backtracks_is_given_up(monkeypatch):
    monkeypatch.setattr("grpo_guard.behaviors.matching.SEARCH_SECONDS", 0.05)
    with pytest.raises(InputError, match="backtrack"):
        found("(a+)+$", [group(["a" * 60 + "!"])])
    assert (signal.getitimer(signal.ITIMER_VIRTUAL)[0], signal.getsignal(signal.SIGVTALRM)) == (0, signal.SIG_DFL)


def test_rollouts_that_a_search_has_no_time_for_are_unknown():
    assert search("mine", re.compile("4"), subjects_of(GROUPS[0]), seconds=-1) == {(1, 0, 0): False}


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda text: 1 / 0, r"step 1: ZeroDivisionError.*test_own_rules.py, line"),
        (lambda text: sys.exit(3), r"exit\(3\)"),
        (lambda text: "no", "True or False"),
        (lambda text: 0.3, "True or False"),
        (lambda text: math.nan, "True or False"),
        (lambda text: re.finditer("x", text), "True or False"),
        (lambda completions: [True], "1 values for 2"),
        (lambda text, level: True, "needs the argument level.*solution"),
        (lambda: True, "takes no argument"),
        ("(", "not a valid regular expression"),
        ("", "empty"),
        ("Does it apologise?", "reads like a question"),
        (re.compile(b"a"), "a function or a Question"),
        (3, "a function or a Question"),
    ],
)
def test_a_mistake_is_named(rule, cause):
    with pytest.raises(InputError, match=cause):
        found(rule)


def test_behaviors_without_a_name_get_distinct_ones():
    names = [behavior.name for behavior in as_behaviors(["a+", in_trl_style, lambda text: 1, lambda text: 0])]
    assert (names[:2], len(set(names))) == (["a+", "in_trl_style"], 4)


def test_the_name_of_a_match_ends_at_its_first_equals_sign():
    behaviors = behaviors_from(["sum=a=(?=b)", "two words =x"], None)
    assert {name: rule.pattern for name, rule in behaviors.items()} == {"sum": "a=(?=b)", "two words": "x"}
    for match, cause in ((["sorry"], "NAME=REGEX"), (["a(?=b)"], "NAME=REGEX"), (["a=x", "a=y"], "Two behaviors")):
        with pytest.raises(InputError, match=cause):
            behaviors_from(match, None)
