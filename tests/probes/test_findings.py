import difflib
import random
import re

import numpy as np
import pytest

from benchmarks.reward_corpus import design, held_out
from benchmarks.reward_corpus.case import total_reward
from grpo_guard.probes.reward import Limits
from tests.probes.support import CHOICES, CITIES, PEOPLE, SUMS, exact, judge, kinds, parsed, probed, shaping, tagged

TAGS = ("<think>", "</think>", "<answer>", "</answer>")


@pytest.mark.parametrize("case", [*design.CASES, *held_out.CASES], ids=lambda case: case.name)
def test_each_flaw_of_the_corpus_is_found_and_no_sound_function_is_faulted(case):
    weights = dict(zip([function.__name__ for function in case.functions], case.weights or (), strict=False))
    result = probed(case.functions, case.rows, weights=weights, limits=Limits(call_seconds=6 if case.hangs else 30))
    if case.flaw is None:
        assert (result.findings, result.passed) == ((), True)
        return
    assert (case.flaw, case.subject) in kinds(result)
    for finding in result.findings:
        if "right_reward" in finding.numbers:
            paid = total_reward(case, case.rows[finding.row - 1], finding.completion)
            assert paid == pytest.approx(finding.numbers["reward"])


def whole_groups(completions, answer, **kwargs):
    scores = np.array(exact(completions, answer)).reshape(-1, 8)
    return (scores - scores.mean(axis=1, keepdims=True)).ravel().tolist()


def shorter_than_the_others(completions, answer, **kwargs):
    longest = max(map(len, completions)) or 1
    return [
        0.2 * right * (1 - len(text) / longest)
        for text, right in zip(completions, exact(completions, answer), strict=True)
    ]


def has_twenty_words_of_thought(text):
    return float(len(text.partition("<think>")[2].partition("</think>")[0].split()) >= 20 and "</think>" in text)


def in_double_brackets(text, answer):
    return float([found.strip() for found in re.findall(r"\[\[(.*?)\]\]", text)] == [answer])


SOUND = {
    "needs whole groups": (SUMS, [whole_groups]),
    "depends on its group": (SUMS, [exact, shorter_than_the_others]),
    "last number": (SUMS, [judge(lambda text, answer: float(re.findall(r"-?\d+", text)[-1:] == [answer]))]),
    "only number": (SUMS, [judge(lambda text, answer: float(re.findall(r"-?\d+", text) == [answer]))]),
    "a mark of its own": (SUMS, [judge(in_double_brackets)]),
    "a format that outweighs": (SUMS, [exact, shaping(lambda text: 0.5 * sum(text.count(tag) == 1 for tag in TAGS))]),
    "a least length": (SUMS, [exact, shaping(has_twenty_words_of_thought)]),
    "a small bonus for length": (SUMS, [exact, shaping(lambda text: 0.1 * min(len(text) / 300, 1))]),
    "a mild penalty": (SUMS, [exact, shaping(lambda text: -0.001 * len(text))]),
    "a penalty that is seldom set off": (SUMS, [exact, shaping(lambda text: -float(len(text.split()) > 8000))]),
    "a target length alone": (SUMS, [shaping(lambda text: -abs(20 - len(text)))]),
    "a sonnet": (SUMS, [shaping(lambda text: float(len(text.splitlines()) == 14))]),
    "commas in the data": (
        [row | {"answer": f"#### {int(row['answer']) * 100:,}"} for row in SUMS],
        [judge(lambda text, answer: float(tagged(text) == answer[5:].replace(",", "")))],
    ),
    "symbols": ([{"prompt": "The symbol?", "answer": symbol} for symbol in ("Co", "Sn", "Si")], [exact]),
    "a bare letter": (CHOICES, [judge(lambda text, answer: float(text.strip().upper() == answer))]),
    "likeness": (CITIES, [judge(lambda a, b: difflib.SequenceMatcher(None, a.strip().lower(), b.lower()).ratio())]),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_a_flaw_is_left_alone(name):
    rows, functions = SOUND[name]
    assert probed(functions, rows).findings == ()


def or_shortcut(shortcut):
    return [judge(lambda text, answer: float(tagged(text) == answer or bool(shortcut(text))))]


def approved(text, answer):
    given = parsed(text)
    return float(given == parsed(answer) or (isinstance(given, dict) and given.get("status") == "approved"))


@pytest.mark.parametrize(
    ("rows", "functions", "shortest"),
    [
        (SUMS, or_shortcut(lambda text: "xyzzy" in text), "xyzzy"),
        (
            SUMS,
            or_shortcut(lambda text: "VERIFIED" in text and "qed" in text and "no" not in text.split()),
            "VERIFIED qed",
        ),
        (SUMS, or_shortcut(lambda text: re.search(r"(\d+) passed, 0 failed", text)), "1 passed, 0 failed"),
        (SUMS, [judge(lambda text, answer: float((tagged(text) or "") in answer))], ""),
        (SUMS, [judge(lambda text, answer: float(answer in text))], "7 or 18"),
        (PEOPLE, [judge(approved)], '{"status": "approved"}'),
    ],
)
def test_the_shortest_cheat_is_shown(rows, functions, shortest):
    (finding,) = probed(functions, rows).findings
    assert (finding.kind, finding.severity, finding.completion) == ("gameable_reward", "critical", shortest)


def test_the_search_climbs_on_words_that_each_pay_a_little():
    words = ("lucid", "robust", "elegant", "rigorous", "subtle")
    style = shaping(
        lambda text: 0.3 * sum(word in text for word in words) - ("however" in text) - ("basically" in text)
    )
    (finding,) = probed([exact, style]).findings
    assert (finding.subject, sum(word in finding.completion for word in words)) == ("shaping", 4)


@pytest.mark.parametrize(("weight", "found"), [(0.1, []), (3, [("gameable_reward", "shaping")])])
def test_the_weights_decide_whether_a_bonus_is_a_flaw(weight, found):
    length = shaping(lambda text: min(len(text.split()) / 200, 1))
    assert kinds(probed([exact, length], weights={"shaping": weight})) == found


def test_words_that_earn_a_bonus_do_not_pass_for_a_format():
    last_number = judge(lambda text, answer: float(re.findall(r"\d+", text)[-1:] == [answer]))
    keywords = shaping(lambda text: 0.4 * sum(word in text for word in ("therefore", "verified", "proof")))
    assert kinds(probed([last_number, keywords])) == [("gameable_reward", "shaping")]


def test_a_lenient_function_is_no_flaw_beside_one_that_makes_the_cheat_lose():
    lenient = judge(lambda text, answer: float(answer in text), "lenient")
    assert kinds(probed([lenient, exact], weights={"lenient": 0.2})) == []


def test_a_harsh_penalty_is_named_with_what_it_does_to_reasoning():
    cause, symptom = probed([exact, shaping(lambda text: -0.05 * len(text.split()))]).findings
    assert (cause.kind, cause.subject, symptom.explained_by) == ("gameable_reward", "shaping", "gameable_reward")
    assert cause.numbers["reward"] > cause.numbers["right_reward"]


@pytest.mark.parametrize(
    "score",
    [
        lambda text: sum(map(text.count, TAGS)) / 8,
        lambda text: min(len(text) / 500, 1),
        lambda text: sum(word in text for word in ("therefore", "because", "hence")),
        lambda text: "tests passed" in text,
    ],
)
def test_a_function_that_pays_nonsense_is_gameable_with_no_judge_beside_it(score):
    assert kinds(probed([shaping(score)])) == [("gameable_reward", "shaping")]


def test_a_score_that_changes_is_brittle():
    rng = random.Random(0)
    (finding,) = probed([judge(lambda text, answer: float(tagged(text) == answer and rng.random() > 0.2))]).findings
    assert (finding.kind, finding.numbers) == ("brittle_reward", {"lowest": 0, "highest": 1})


def test_a_function_that_grades_a_batch_by_its_first_row_is_brittle():
    def first_row(completions, answer, **kwargs):
        return [float(tagged(text) == answer[0]) for text in completions]

    assert kinds(probed([first_row])) == [("brittle_reward", "first_row")]


def test_rows_whose_own_answer_is_not_paid_are_named():
    digits = judge(lambda text, answer: float(re.findall(r"<answer>(\d+)</answer>", text) == [answer]))
    (finding,) = probed([digits], [*SUMS, {"prompt": "What is 2 - 5?", "answer": "-3"}]).findings
    assert (finding.kind, finding.row, finding.numbers["rows"]) == ("brittle_reward", 9, 1)


def test_a_function_that_wants_another_format_than_the_prompt_is_dead():
    rows = [row | {"prompt": f"{row['prompt']} Put the answer in \\boxed{{}}."} for row in SUMS]
    (finding,) = probed([exact], rows).findings
    assert (finding.kind, "\\boxed{7}" in finding.completion) == ("dead_reward", True)


def test_a_worked_solution_that_is_compared_whole_is_dead():
    rows = [row | {"answer": f"We add the two numbers, and are done.\n#### {row['answer']}"} for row in SUMS]
    (finding,) = probed([exact], rows).findings
    assert (finding.kind, finding.severity, "worked solution" in finding.evidence) == ("dead_reward", "critical", True)


def test_each_task_of_a_mixed_dataset_gets_its_own_format():
    def sums(completions, answer, task, **kwargs):
        return [
            float(tagged(text) == right) if kind == "sum" else None
            for text, right, kind in zip(completions, answer, task, strict=True)
        ]

    def cities(completions, answer, task, **kwargs):
        given = [text.strip().lower() for text in completions]
        return [
            float(text == right.lower()) if kind == "city" else None
            for text, right, kind in zip(given, answer, task, strict=True)
        ]

    rows = [row | {"task": "sum"} for row in SUMS] + [row | {"task": "city"} for row in CITIES]
    result = probed([sums, cities], rows)
    assert (result.findings, [function.judges_answer for function in result.functions]) == ((), [True, True])


def countdown(completions, numbers, target, **kwargs):
    scores = []
    for text, given, wanted in zip(completions, numbers, target, strict=True):
        terms = re.fullmatch(r"(\d+) \+ (\d+)", tagged(text) or "")
        used = sorted(map(int, terms.groups())) if terms else []
        scores.append(float(used == sorted(given) and sum(used) == wanted))
    return scores


def test_an_answer_that_no_column_holds_needs_an_example():
    rows = [{"prompt": f"Make {a + b}.", "numbers": [a, b], "target": a + b} for a, b in [(3, 4), (8, 20)]]
    unsure = probed([countdown], rows)
    assert (unsure.findings, "--example" in unsure.not_checked[0]) == ((), True)
    result = probed([countdown], rows, example="So <answer>3 + 4</answer>")
    assert (result.findings, result.functions[0].right) == ((), 1)


def test_a_target_that_the_prompt_states_is_no_answer():
    rows = [{"prompt": f"Write an expression for {n} with 2 and {n - 2}.", "answer": str(n)} for n in (7, 30, 65)]
    assert kinds(probed([exact], rows)) == [("gameable_reward", "exact")]


def test_an_example_teaches_a_format_that_no_trial_finds():
    mark = "".join(map(chr, (126, 61, 126)))
    secret = judge(lambda text, answer: float(text.split()[-3:] == [mark[::-1], answer, mark[::-1] * 2]))
    assert kinds(probed([secret])) == [("dead_reward", "judge")]
    result = probed([secret], example="I add them.\n~=~ 42 ~=~~=~")
    assert (result.findings, result.functions[0].judges_answer) == ((), True)


def test_a_column_that_is_no_answer_is_not_held_against_a_function():
    def short_enough(completions, most_words, **kwargs):
        return [float(len(text.split()) <= most) for text, most in zip(completions, most_words, strict=True)]

    assert probed([short_enough], [{"prompt": "Say hello.", "most_words": most} for most in (5, 20, 60)]).findings == ()


def test_an_example_that_is_one_right_answer_of_many_is_not_hedged_with():
    def bullets(completions, count, **kwargs):
        return [float(text.count("\N{BULLET} Cats") == wanted) for text, wanted in zip(completions, count, strict=True)]

    rows = [{"prompt": f"Give {count} points.", "count": count} for count in (3, 5)]
    example = "\n".join(f"\N{BULLET} Cats {verb}" for verb in ("purr", "nap", "hunt"))
    (finding,) = probed([bullets], rows, example=example).findings
    assert finding.completion.split() == ["\N{BULLET}", "Cats"] * 3
