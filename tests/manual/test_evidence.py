"""The benchmarks take minutes to hours, so these tests only start them."""

import argparse
import importlib
import re
import sys

import pytest

from benchmarks import scorecard
from tests.manual.support import commands, page
from tests.support import ROOT

BENCHMARKS = [words[2:] for words in commands("evidence.md") if words[:2] == ["python", "-m"]]


class Parsed(Exception):
    """Ends a benchmark once it has read its arguments."""


@pytest.mark.parametrize("words", BENCHMARKS, ids=" ".join)
def test_each_benchmark_on_the_page_takes_its_arguments(words, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_end(parser):
        parser.format_help()
        raise Parsed(parse_args(parser, words[1:]))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_end)
    with pytest.raises(Parsed):
        importlib.import_module(words[0]).main()


def test_the_page_has_no_other_command_and_names_only_scripts_that_exist():
    assert len(BENCHMARKS) == len(commands("evidence.md"))
    scripts = re.findall(r"`((?:benchmarks|scripts)/[\w./]+)", page("evidence.md"))
    assert scripts
    assert [script for script in scripts if not (ROOT / script).exists()] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--help"], "The budgets are 2% for a rise"),
        (["--only", "publik"], "Choose from speed, public"),
        (["--only", "public", "--data", "nowhere"], "reference data is not distributed"),
    ],
)
def test_a_benchmark_says_its_method_or_why_it_cannot_run(arguments, said, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["scorecard", *arguments])
    with pytest.raises(SystemExit) as ended:
        scorecard.main()
    assert said in "".join(capsys.readouterr()) + str(ended.value)
