"""Reads the examples off the manual's pages, and runs them as a reader would."""

import re
import shlex

from typer.testing import CliRunner

from grpo_guard.cli import app
from tests.support import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(name, language):
    """The fenced blocks of one language on a page under docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.S | re.M)


def commands(name):
    """The words of each shell command on a page."""
    lines = "".join(blocks(name, "bash")).replace("\\\n", " ").splitlines()
    return [words for words in (shlex.split(line, comments=True) for line in lines) if words]


def grpo_guard(words, typed=None):
    """Run one `grpo-guard` command in this process."""
    assert words[0] == "grpo-guard", words
    return CliRunner().invoke(app, words[1:], input=typed, catch_exceptions=False)
