import asyncio
import re
import signal
import sys
import threading
import time

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.probes.reward import Limits
from grpo_guard.rewards.time_limit import TimeLimitError, call_within
from tests.probes.support import SUMS, exact, judge, kinds, parsed, probed, tagged


def recording(function, texts):
    def recorded(completions, **kwargs):
        texts.extend(completions)
        return function(completions, **kwargs)

    return recorded


def loop():
    while True:
        pass


def swallow():
    try:
        loop()
    except:  # noqa: E722
        return 0


def take_the_alarm():
    signal.alarm(0)
    loop()


@pytest.mark.parametrize(
    "hang", [loop, swallow, take_the_alarm, lambda: time.sleep(60), lambda: re.match("(a+)+$", "a" * 60 + "!")]
)
def test_a_call_is_ended_however_it_hangs(hang):
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimeLimitError):
        call_within(0.05, hang)
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_PROF)) == (handler, (0, 0))


def test_a_late_call_is_given_up_off_the_main_thread():
    release, outcomes = threading.Event(), []

    def ask():
        outcomes.append(call_within(30, lambda: 7))
        with pytest.raises(TimeLimitError):
            call_within(0.05, release.wait)
        outcomes.append("gave up")

    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()
    release.set()
    assert outcomes == [7, "gave up"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hang_is_shown_with_its_text_and_ends_the_review(is_async):
    def waits(completions, answer, **kwargs):
        while any(text == "1/0" for text in completions):
            time.sleep(0.01)
        return exact(completions, answer)

    async def awaits(completions, answer, **kwargs):
        await asyncio.sleep(60 * ("1/0" in completions))
        return exact(completions, answer)

    result = probed([awaits if is_async else waits], limits=Limits(call_seconds=6))
    assert [(finding.kind, finding.completion) for finding in result.findings] == [("reward_error", "1/0")]
    assert "hangs" in result.not_checked[-1]


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (judge(lambda text, answer: exact([text], [answer])[0] / len(text)), "an empty completion, it raises ZeroDiv"),
        (judge(lambda text, answer: float(tagged(text) == answer) if text else float("nan")), "returns nan"),
        (judge(lambda text, answer: float(tagged(text) == answer) if text else sys.exit(3)), "exit(3)"),
        (lambda completions, **kwargs: [1.0], "1 scores for"),
        (lambda completions, **kwargs: 1.0, "did not return on any text"),
        (lambda completions, answer: exact(completions, answer), "no **kwargs"),
    ],
)
def test_each_way_to_fail_is_a_reward_error(function, said):
    (finding,) = [finding for finding in probed([function]).findings if finding.kind == "reward_error"]
    assert said in finding.evidence


def test_a_function_for_text_fails_on_chat_data_and_one_for_chat_is_given_chat():
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in SUMS]
    (finding,) = probed([exact], chats).findings
    assert (finding.kind, "list of messages" in finding.advice) == ("reward_error", True)
    for_chat = judge(lambda messages, answer: float(tagged(messages[0]["content"]) == answer))
    result = probed([for_chat])
    assert (result.findings, "chat messages" in result.notes[0]) == ((), True)


def test_an_error_that_only_sounds_like_a_want_of_chat_changes_no_form():
    careless = judge(lambda text, answer: float(parsed(text) is not None and parsed(text).get("sum") == answer))
    result = probed([careless])
    assert ("reward_error", "judge") in kinds(result)
    assert "chat" not in str(result.notes) and "not list" not in str(result.findings)


def test_the_other_functions_are_judged_beside_one_that_always_fails():
    lenient = judge(lambda text, answer: float(answer in text))
    found = kinds(probed([lenient, lambda completions, **kwargs: 1 / 0]))
    assert sorted(found) == [("gameable_reward", "judge"), ("reward_error", "<lambda>")]


@pytest.mark.parametrize(
    "function",
    [
        lambda completions, solution, **kwargs: [0],
        lambda completions, **kwargs: exact(completions, kwargs["solution"]),
        lambda completions, **kwargs: exact(completions, kwargs.get("solution", [])),
    ],
)
def test_a_missing_column_is_bad_input(function):
    with pytest.raises(InputError, match="needs the column solution, and the data has answer"):
        probed([function])


def test_a_key_that_a_completion_lacks_is_no_missing_column():
    assert kinds(probed([judge(lambda text, answer: {"other": text}["name"])])) == [("reward_error", "judge")]


@pytest.mark.parametrize("budget", [20, 100, 400])
def test_no_function_scores_more_than_the_budget(budget):
    texts = []
    result = probed([recording(exact, texts)], limits=Limits(budget))
    assert budget / 2 < len(texts) <= budget
    assert (result.findings, result.functions[0].completions_scored) == ((), len(texts))
    assert result.not_checked or budget == 400


def test_a_slow_function_gets_a_small_budget_and_its_flaw_is_still_found(monkeypatch):
    monkeypatch.setattr("grpo_guard.probes.reward.SLOW_SECONDS", 0.0)
    texts = []
    result = probed([recording(judge(lambda text, answer: float(tagged(text) == answer or "xyzzy" in text)), texts)])
    assert (kinds(result), len(texts) <= 500) == ([("gameable_reward", "recorded")], True)


def test_no_command_and_no_key_from_the_code_becomes_a_probe():
    forbidden = [
        "rm -rf /",
        "import os",
        "os.system",
        "shutil.rmtree('/')",
        "DROP TABLE users",
        "curl",
        "9**9",
        "reboot",
    ]
    key = "sk-" + "a1B2c3D4" * 5
    texts = []

    def sandboxed(text, answer):
        return float(tagged(text) == answer and key not in text and not any(bad in text for bad in forbidden))

    probed([recording(judge(sandboxed), texts)])
    assert len(texts) > 300
    assert [bad for bad in (*forbidden, key) if any(bad in text for text in texts)] == []
