"""The tutorial on the tiny model. scripts/run_tutorial.py runs it on the real one, and keeps what it printed."""

import runpy
import shutil
import sys

from tests.manual.support import blocks, commands, grpo_guard
from tests.support import ROOT, document

PAGE = "tutorial.md"
EXAMPLE = ROOT / "examples/tutorial"
TRANSCRIPT = ROOT / "reports/sample/transcript.txt"


def squeezed(text):
    return " ".join(text.split())


def test_all_that_the_page_quotes_is_from_the_script_or_from_its_real_run():
    sources = [squeezed(path.read_text(encoding="utf-8")) for path in (TRANSCRIPT, EXAMPLE / "train.py")]
    for block in blocks(PAGE, "text"):
        assert any(squeezed(block) in source for source in sources), block


def test_the_real_run_had_the_commands_that_the_page_has_now():
    lines = TRANSCRIPT.read_text(encoding="utf-8").splitlines()
    ran = [line.partition("#")[0].split()[1:] for line in lines if line.startswith("$ ")]
    assert ran == commands(PAGE)[1:]


def test_every_command_runs(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(EXAMPLE, tmp_path / "tutorial", ignore=shutil.ignore_patterns("reports", "*.zip"))
    )
    monkeypatch.setitem(sys.modules, "rewards", None)  # so that the example's module is gone afterwards
    del sys.modules["rewards"]
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    exit_codes = []
    for words in commands(PAGE)[1:]:
        if words[0] == "python":
            monkeypatch.setattr(sys, "argv", [*words[1:], "--model", str(tiny_model), "--steps", "2"])
            runpy.run_path(words[1], run_name="__main__")
        else:
            exit_codes.append(grpo_guard(words).exit_code)
    assert exit_codes == [1] + [0] * 7  # preflight finds the flaw, and two steps are too few for a verdict
    runs = [document(path)["settings"] for path in tmp_path.glob("tutorial/reports/run-*/run.json")]
    assert sorted((run["run"]["reward_functions"], run["guard"]["checks"]) for run in runs) == [
        (["correct"], ["one_answer"]),
        (["one_answer"], []),
    ]
