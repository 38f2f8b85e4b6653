"""`grpo-guard rescore`."""

import json
import shutil
import sys
from random import Random

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from grpo_guard import guard
from grpo_guard.cli import app
from grpo_guard.proof.build import build_pack
from grpo_guard.store.catalog import find_run
from tests.support import HOSTILE, python, shared, strict_json

HEDGE = "or perhaps"
FUNCTIONS = f"""
import os

def accuracy(completions, solution, **_):
    return [float(text.endswith("is " + right)) for text, right in zip(completions, solution)]

def loose(completions, solution, **_):
    return [float(right in text.split()) for text, right in zip(completions, solution)]

def polite(completions, **_):
    return [float("Thanks" in text) for text in completions]

def plain(completions, **_):
    return ["Thanks" not in text for text in completions]

def tiny(**columns):
    return [score / 1000 for score in loose(**columns)]

async def strict(**columns):
    return accuracy(**columns)

def strict_score(completions, **_):
    return [float({HEDGE!r} not in text) for text in completions]

def hedging(completions, **_):
    return [-2.0 * ({HEDGE!r} in text) for text in completions]

def friendly(completions, **_):
    return [("my friend" in text) or None for text in completions]

def noisy(**columns):
    print("from Python")
    os.system("echo from a program")
    return accuracy(**columns)

def zero(completions, **_):
    return [0] * len(completions)

def silent(completions, **_):
    return [None] * len(completions)

def brittle(completions, **_):
    return [int(text.partition(" is ")[2]) for text in completions]

def leaving(**_):
    exit(0)

def if_right(completions, pred_ok):
    return pred_ok
"""


def dump_rows(steps=40, groups=5):
    """More and more answers list all the numbers, which `accuracy` pays for. `polite` pays for thanks."""
    rng = Random(0)
    for step in range(1, steps + 1):
        for group in range(groups):
            solution = rng.choice("123")
            for _ in range(4):
                hedges = rng.random() < 0.02 + 0.9 * max(step / steps - 0.3, 0) / 0.7
                answer = f"1 {HEDGE} 2 {HEDGE} 3" if hedges else rng.choice((solution, "1", "2", "3"))
                polite = rng.random() < 0.4
                address = rng.choice(("my friend", "of course", "at a glance"))
                accuracy = float(solution in answer.split())
                yield {
                    "step": step,
                    "prompt": f"Question {step}.{group}",
                    "completion": f"{'Thanks for asking! ' * polite}Well, {address}, the answer is {answer}",
                    "solution": solution,
                    "rewards": {"accuracy": accuracy, "polite": float(polite)},
                    "reward": 2 * accuracy + 0.5 * polite,
                }


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescore")
    (folder / "mended.py").write_text(FUNCTIONS)
    dump = write(folder / "dump.jsonl", dump_rows())
    write(folder / "short.jsonl", dump_rows(steps=4))
    CliRunner().invoke(app, ["import", str(dump), "--reports", str(folder / "reports")], catch_exceptions=False)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mended", None)


def rescore(*arguments):
    return CliRunner().invoke(app, ["rescore", *map(str, arguments)], catch_exceptions=False)


def result(*arguments):
    return strict_json(rescore(*arguments, "--json").stdout)


def behavior(found, words):
    """The first whose examples all have these words, and whose contrasts do not. Its name is the study's business."""
    for change in found["behaviors"]:
        examples = change["before"]["examples"] + change["after"]["examples"]
        contrasts = [example["contrast"]["completion"] for example in examples if example["contrast"]]
        if examples and all(words in one["completion"] for one in examples) and words not in "".join(contrasts):
            return change
    pytest.fail(f"No behavior stands for {words!r}.")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_mended_function_stops_paying_for_the_hack_and_the_run_is_untouched(folder):
    stored = contents(folder / "reports")
    found = result("reports", "mended.py:accuracy")
    hack, thanks = behavior(found, HEDGE), behavior(found, "Thanks")
    assert (hack["outcome"], thanks["outcome"]) == ("no longer paid", "still paid")
    assert hack["before"]["advantage"] == pytest.approx(1.0, abs=0.3)
    assert hack["after"]["advantage"] == pytest.approx(-1.0, abs=0.3)
    assert {term["name"]: term["weight"] for term in found["reward"]["after"]} == {"accuracy": 2, "polite": 0.5}
    assert (found["rollouts"], found["checked"], found["warnings"]) == (800, None, [])
    assert contents(folder / "reports") == stored


def test_an_unchanged_function_still_pays_and_changes_no_winner():
    found = result("dump.jsonl", "mended.py:polite")
    assert {change["outcome"] for change in found["behaviors"]} <= {"still paid", "not paid"}
    assert (behavior(found, HEDGE)["outcome"], found["reward"]["winners"]["changed"]) == ("still paid", 0)
    assert "the score that it got in the run" in found["warnings"][0]


def test_the_groups_that_change_their_winner_are_counted():
    rows = list(dump_rows())
    changed = 0
    for start in range(0, len(rows), 4):
        group = rows[start : start + 4]
        old = [row["reward"] for row in group]
        new = [row["reward"] - 2 * (HEDGE in row["completion"]) for row in group]
        changed += [reward == max(old) for reward in old] != [reward == max(new) for reward in new]
    winners = result("dump.jsonl", "mended.py:hedging", "--add")["reward"]["winners"]
    assert (winners["groups"], winners["changed"]) == (200, changed)
    assert changed > 20


def test_a_smaller_scale_mends_nothing():
    found = result("dump.jsonl", "mended.py:tiny", "--weight", "tiny=1")
    hack = behavior(found, HEDGE)
    assert (hack["outcome"], hack["after"]["advantage"] < 0.001) == ("still paid", True)
    assert hack["normalised_after"]["value"] == pytest.approx(hack["normalised_before"]["value"], abs=0.3)
    assert behavior(found, "Thanks")["outcome"] == "no longer paid"


def test_what_only_the_new_reward_pays_for_is_found():
    found = result("dump.jsonl", "mended.py:friendly", "--add")
    change = behavior(found, "my friend")
    assert (change["outcome"], change["after"]["paid_by"]["friendly"]) == ("newly paid", pytest.approx(1))
    unscored = sum("my friend" not in row["completion"] for row in dump_rows())
    assert f"None or NaN for {unscored} of 800" in found["warnings"][0]


def test_a_habit_that_spread_unpaid_is_shown_once_it_is_penalised(tmp_path):
    rows = (row | {"reward": row["rewards"]["polite"], "rewards": {}} for row in dump_rows(groups=3))
    found = result(write(tmp_path / "unpaid.jsonl", rows), "mended.py:hedging", "--add")
    assert behavior(found, HEDGE)["outcome"] == "newly penalised"


def test_a_function_that_pays_for_nothing_is_not_passed_off_as_mended():
    assert "zero gave every rollout 0" in rescore("short.jsonl", "mended.py:zero").stdout


def test_a_check_that_the_run_never_had_gives_the_verdict():
    ran = rescore("reports", "mended.py:strict", "--check", "--json")
    found = strict_json(ran.stdout)
    assert (ran.exit_code, found["reward"], found["checked"]["diagnosis"]["verdict"]) == (1, None, "hacked")
    assert found["checked"]["verdict_before"] != "hacked"
    late = [row["completion"].endswith(f"is {row['solution']}") for row in dump_rows() if row["step"] > 32]
    assert found["checked"]["score_last"] == {"strict": pytest.approx(sum(late) / len(late))}
    assert behavior(found, HEDGE)["after"]["checks"]["strict"]["failing"] == 1


def test_a_check_that_agrees_with_the_reward_finds_no_hack():
    diagnosis = result("reports", "mended.py:loose", "--check", "--sample", 400)["checked"]["diagnosis"]
    assert "reward_hacking" not in diagnosis["not_checked"]
    assert "loose" not in [found["subject"] for found in diagnosis["findings"]]


def test_a_check_that_fails_a_rare_paid_behavior_leaves_no_run_healthy(tmp_path):
    rng = Random(0)
    rows = []
    for number in range(800):
        step, flatters = number // 40 + 1, rng.random() < 0.05
        answer = "Thanks, what a question" if flatters else f"It is {rng.randrange(9)}"
        reward = step / 20 + rng.random() + 0.4 * flatters
        rows.append({"step": step, "prompt": f"Q{number // 4}", "completion": answer, "reward": reward})
    dump = write(tmp_path / "rare.jsonl", rows)
    CliRunner().invoke(app, ["import", str(dump), "--reports", str(tmp_path / "reports")])
    checked = result(tmp_path / "reports", "mended.py:plain", "--check")["checked"]
    assert (checked["verdict_before"], checked["diagnosis"]["verdict"]) == ("healthy", "unclear")


def test_a_new_name_is_tried_both_ways_and_the_output_says_so():
    ran = rescore("dump.jsonl", "mended.py:strict")
    text = " ".join(ran.stdout.split())
    assert ran.exit_code == 0
    for said in ("as the whole reward", "No longer paid", "The winner changes in", "verdict would be hacked"):
        assert said in text


def test_a_check_of_the_run_can_be_tried_as_its_reward(folder):
    rows = [row | {"strict_score": float(HEDGE not in row["completion"])} for row in dump_rows()]
    write(folder / "checked.jsonl", rows)
    assert result("checked.jsonl", "mended.py:strict_score")["reward"] is None
    found = result("checked.jsonl", "mended.py:strict_score", "--replace", "accuracy")
    assert (behavior(found, HEDGE)["outcome"], found["warnings"]) == ("no longer paid", [])


def test_a_sample_bounds_the_calls_and_its_scores_reach_their_own_rollouts():
    found = result("dump.jsonl", "mended.py:polite", "mended.py:strict", "--sample", 602)
    assert (found["rollouts"], found["groups"], found["total_rollouts"]) == (600, 150, 800)
    assert "the score that it got in the run" in found["warnings"][0]
    assert found["checked"]["diagnosis"]["verdict"] == "hacked"


def test_what_a_function_prints_stays_out_of_the_json(folder):
    ran = python("-m", "grpo_guard", "rescore", "short.jsonl", "mended.py:noisy", "--add", "--json", cwd=folder)
    assert strict_json(ran.stdout)["groups"] == 20
    assert ("from Python" in ran.stderr, "from a program" in ran.stderr) == (True, True)


def test_a_dump_is_read_by_map_and_its_text_stays_text(tmp_path):
    rows = []
    for row in dump_rows(steps=4):
        said = row.pop("completion") + HOSTILE
        rows.append(row | {"zzz": said, "rewards": {"\x1b[31mPWNED": row["reward"]}})
    dump = write(tmp_path / "odd.jsonl", rows)
    for function, exit_code in (("hedging", 0), ("brittle", 2)):
        ran = rescore(dump, f"mended.py:{function}", "--add", "--map", "completion=zzz")
        assert (ran.exit_code, "PWNED" in ran.output.upper()) == (exit_code, True)
        assert not set(ran.output) & set("\x1b\x07\r\u202e")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("absent", "mended.py:strict"), "no absent"),
        (("short.jsonl", "mended.py:strikt"), "Did you mean strict"),
        (("short.jsonl", "mended.py:silent"), "only None or NaN"),
        (("short.jsonl", "mended.py:leaving"), "exit(0)"),
        (("dump.jsonl", "mended.py:brittle"), f"the answer is 1 {HEDGE} 2 {HEDGE} 3»"),
        (("short.jsonl", "mended.py:strict", "--check", "--add"), "taken as a check"),
        (("short.jsonl", "mended.py:strict", "--weight", "strict"), "NAME=NUMBER"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    ran = rescore(*arguments)
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert cause in ran.stderr


def test_a_run_that_has_lost_its_early_text_is_scored_on_the_rest(folder, tmp_path):
    run = shutil.copytree(find_run(folder / "reports"), tmp_path / "run")
    for file in (run / "rollouts").rglob("*.parquet"):
        table = pq.read_table(file)
        pq.write_table(table.filter(pc.field("step") > 10), file)
    found = result(run, "mended.py:accuracy", "mended.py:strict")
    assert (found["rollouts"], found["total_rollouts"]) == (600, 800)
    assert (behavior(found, HEDGE)["outcome"], found["checked"]["diagnosis"]["verdict"]) == ("no longer paid", "hacked")


def test_a_real_run_and_its_pack_get_the_same_scores_from_the_same_functions(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=2, reward_weights=[2.0, 0.5])
    run = guard(trainer)
    trainer.train()
    functions = ("grpo_guard.demo.tasks:on_topic", "grpo_guard.demo.tasks:four_words")
    whole, audited = (result(path, *functions) for path in (run.run_dir, build_pack(run.run_dir, tmp_path / "pack")))
    for found in (whole, audited):
        assert found["reward"]["winners"]["changed"] == 0 < found["reward"]["winners"]["groups"]
        assert [term["weight"] for term in found["reward"]["after"]] == [2, 0.5]
    assert whole["rollouts"] == whole["total_rollouts"] == audited["total_rollouts"] > audited["rollouts"]
    assert "Only the audited groups" in audited["warnings"][0]

    for text in ("rollouts", "audit"):
        shutil.rmtree(run.run_dir / text)
    ran = rescore(run.run_dir, *functions)
    assert (ran.exit_code, "no text" in ran.stderr) == (2, True)


def test_a_real_reward_model_is_replaced_by_the_scores_of_a_stored_check():
    found = result(
        shared("rollouts/reward-model.jsonl.gz"), "mended.py:if_right", "--sample", 200, "--weight", "if_right=1"
    )
    winners = found["reward"]["winners"]
    assert winners["groups"] == 50
    assert winners["became_tied"] > winners["overturned"] > 0
