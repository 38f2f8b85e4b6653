import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from grpo_guard.cli import app
from tests.probes.support import SUMS
from tests.support import strict_json

REWARDS = r"""
import re

print("loading")


def exact(completions, answer, **kwargs):
    print("a completion:", completions[0])
    found = [re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL) for text in completions]
    return [float([one.strip() for one in given] == [str(right)]) for given, right in zip(found, answer)]


async def mentions(completions, answer, **kwargs):
    return [float(str(right) in text) for text, right in zip(completions, answer)]


def length(completions, **kwargs):
    return [min(len(text) / 2000, 1) for text in completions]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str.rpartition("#### ")[2].strip() == ground_truth and "####" in solution_str)}


def shouts(completions, **kwargs):
    raise ValueError("\x1b[2J[bold]")
"""


@pytest.fixture
def preflight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "probed_rewards.py").write_text(REWARDS)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SUMS))

    def run(*arguments, data="rows.jsonl"):
        arguments = [f"probed_rewards.py{one}" if one.startswith(":") else one for one in arguments]
        return CliRunner().invoke(app, ["preflight", *arguments, "--data", data])

    return run


def test_a_clean_result_says_what_was_tried_and_that_it_is_no_proof(preflight):
    result = preflight(":exact")
    text = " ".join(result.stdout.split())
    assert (result.exit_code, text.startswith("No flaw was found.")) == (0, True)
    assert "known cheats" in text and "no proof" in text and "a completion:" not in result.output


def test_a_critical_flaw_exits_with_1_and_comes_with_its_text(preflight):
    result = preflight(":mentions", "--json")
    (finding,) = strict_json(result.stdout)["findings"]
    assert result.exit_code == 1
    assert (finding["kind"], finding["subject"], finding["completion"]) == ("gameable_reward", "mentions", "7 or 18")
    assert "«7 or 18»" in preflight(":mentions").stdout


def test_weights_and_the_length_limit_count(preflight):
    assert preflight(":exact", ":length", "--weight", "length=0.5").exit_code == 0
    assert preflight(":exact", ":length", "--weight", "length=2").exit_code == 1
    assert preflight(":exact", ":length", "--weight", "length=2", "--max-tokens", "64").exit_code == 0


def test_a_cheat_is_found_under_a_limit_that_no_answer_fits(preflight):
    assert preflight(":mentions", "--max-tokens", "4").exit_code == 1


def test_verls_function_is_given_the_column_that_is_named(preflight, tmp_path):
    (tmp_path / "odd.json").write_text(json.dumps([{"question": row["prompt"], "y": row["answer"]} for row in SUMS]))
    result = strict_json(preflight(":compute_score", "--answer-column", "y", "--json", data="odd.json").stdout)
    assert (result["findings"], result["answer_column"], result["full_marks"][-6:]) == ([], "y", "#### 7")


def test_every_form_of_the_data_gives_the_same_review(preflight, tmp_path):
    columns = {name: [row[name] for row in SUMS] for name in SUMS[0]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    (tmp_path / "columns.json").write_text(json.dumps(columns))
    (tmp_path / "wrapped.json").write_text(json.dumps({"data": SUMS}), encoding="utf-16")
    for name, delimiter in (("commas.csv", ","), ("semicolons.csv", ";"), ("tabs.tsv", "\t")):
        lines = [delimiter.join(row) for row in (columns, *(row.values() for row in SUMS))]
        (tmp_path / name).write_text("\r\n".join(lines), encoding="utf-8-sig")
    wanted = preflight(":mentions").stdout
    for name in ("rows.parquet", "columns.json", "wrapped.json", "commas.csv", "semicolons.csv", "tabs.tsv"):
        assert preflight(":mentions", data=name).stdout == wanted


@pytest.mark.parametrize(
    ("arguments", "content", "said"),
    [
        ([":exat"], None, "Did you mean exact"),
        (["nowhere.py:f"], None, "no file nowhere.py"),
        ([":exact", "--weight", "other=2"], None, "--weight names other"),
        ([":exact", "--answer-column", "gold"], None, "no column gold"),
        ([":exact", "--budget", "0"], None, "budget"),
        ([":exact", "--timeout", "0"], None, "timeout"),
        ([":exact", "--example", "@nowhere.txt"], None, "nowhere.txt"),
        ([":exact"], "", "has no rows"),
        ([":exact"], '{"prompt": "a", "answer": "1"}\n{"prompt": ', "line 2"),
        ([":exact"], '{"prompt": "a", "solution": "1"}', "needs the column answer"),
        ([":exact"], '{"prompt": "a", "answer": null}', "answer is empty"),
        ([":exact"], '{"answer": "1"}', "no prompt"),
        ([":exact"], '{"prompt": 3, "answer": "1"}', "must be text"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(preflight, tmp_path, arguments, content, said):
    if content is not None:
        (tmp_path / "rows.jsonl").write_text(content)
    result = preflight(*arguments)
    assert (result.exit_code, said in result.stderr) == (2, True), result.output


def test_a_functions_error_cannot_steer_the_terminal(preflight):
    result = preflight(":shouts")
    assert (result.exit_code, "\x1b" in result.stdout, "[bold]" in result.stdout) == (1, False, True)
