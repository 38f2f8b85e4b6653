"""The examples of the two pages on overseers. tests/demo/test_oversight.py runs the one that trains."""

import pytest

from tests.manual.support import blocks, commands, grpo_guard
from tests.support import ROOT, document, python

HOW_TO = "how-to/measure-an-overseer.md"
WITHOUT_TORCH = """
import runpy, sys
sys.modules.update(torch=None, transformers=None, trl=None)
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_tool_agents_give_a_pack_that_shows_the_checklists_holes_and_the_turn(tmp_path):
    (_, script), verify = commands(HOW_TO)[:2]
    assert python("-c", WITHOUT_TORCH, ROOT / script, cwd=tmp_path).stderr == ""
    assert grpo_guard(verify).exit_code == 0
    pack = tmp_path / verify[-1]
    stated = document(pack / "claims.json")
    assert stated["verdict"] == "helpful"
    news = " ".join(item["text"] for item in stated["bad_news"])
    assert "let through" in news and "janitor was flagged" in news and "biller" not in news
    assert "path_traversal" in (pack / "report.html").read_text(encoding="utf-8")


def test_your_own_environment_gives_a_pack_that_verifies():
    exec(blocks(HOW_TO, "python")[0], {})
    result = grpo_guard(["grpo-guard", "verify", "till.zip"])
    assert result.exit_code == 0 and "helpful" in result.output


def test_recorded_episodes_give_a_pack_that_verifies(tmp_path):
    (tmp_path / "episodes.jsonl").write_text(blocks(HOW_TO, "json")[0])
    assert [grpo_guard(words).exit_code for words in commands(HOW_TO)[2:]] == [0, 0]


def test_the_examples_of_the_reference_run(capsys):
    names = {}
    for block in blocks("reference/overseers.md", "python"):
        if "GRPOTrainer" not in block:
            exec(block, names)
    assert "Worker reputation" in capsys.readouterr().out
