"""Finding the functions that a user names on the command line."""

import sys
from pathlib import Path

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.rewards.loading import load_functions

REWARDS = """
from functools import partial

def accuracy(completions, **_): return 1
def style(completions, **_): return 2
class Grader:
    def __call__(self, completions, **_): return 3
    def strict(self, completions, **_): return 4

grader = Grader()
lenient = partial(style)
both = [accuracy, style]
table = {"right": accuracy}
LIMIT = 3
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_rewards.py").write_text(REWARDS)
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def results(*references):
    return {name: function([]) for name, function in load_functions(references).items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["style", "accuracy"], {"style": 2, "accuracy": 1}),
        (["grader", "grader.strict", "lenient"], {"grader": 3, "strict": 4, "lenient": 2}),
        (["both"], {"accuracy": 1, "style": 2}),
        (["table"], {"right": 1}),
    ],
)
@pytest.mark.parametrize("source", ["my_rewards.py", "my_rewards"])
def test_a_name_may_hold_any_callable_or_several(source, names, expected):
    assert results(*(f"{source}:{name}" for name in names)) == expected


def test_a_file_imports_its_neighbours_as_a_script_or_as_part_of_a_package():
    package = Path("my project/graders")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "tens.py").write_text("TEN = 10")
    (package / "ones.py").write_text("ONE = 1")
    (package / "main.py").write_text("from .tens import TEN\nfrom ones import ONE\ndef f(_): return TEN + ONE")
    assert results(f"{package}/main.py:f") == {"f": 11}


def test_a_file_is_run_once_without_our_arguments_and_not_as_main():
    Path("train-v1.2.py").write_text(
        "import argparse\nargparse.ArgumentParser().parse_args()\nopen('runs', 'a').write('x')\n"
        "f = g = len\nif __name__ == '__main__': raise RuntimeError"
    )
    assert results("train-v1.2.py:f", "./train-v1.2.py:g") == {"f": 0, "g": 0}
    assert Path("runs").read_text() == "x"


def test_a_file_does_not_hide_the_module_that_has_its_name():
    Path("json.py").write_text("import json\ndef f(_): return json.loads('5')")
    assert results("json.py:f") == {"f": 5}
    assert hasattr(sys.modules["json"], "loads")


def test_a_file_as_windows_saves_it_is_read():
    Path("GRADER.PY").write_bytes("def f(_):\r\n    return 'é'\r\n".encode("utf-8-sig"))
    assert results("GRADER.PY:f") == {"f": "é"}


def test_an_edit_counts_at_once():
    for value in (1, 2):
        Path("edited.py").write_text(f"def f(_): return {value}")
        assert results("edited.py:f") == {"f": value}


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [
        ("", "my_rewards.py", "FILE.py:NAME"),
        ("", "my_rewards.py:", "FILE.py:NAME"),
        ("", "absent.py:f", "no file absent.py"),
        ("", "my_rewards.py:acuracy", "Did you mean accuracy"),
        ("", "my_rewards.py:zzz", "accuracy, style"),
        ("", "my_rewards.py:LIMIT", "this int"),
        ("", "my_rewards.py:Grader", "this class"),
        ("import not_installed", "bad.py:f", "No module named 'not_installed'"),
        ("def f(:", "bad.py:f", r"SyntaxError.*bad.py, line 1"),
        ("\n1 / 0", "bad.py:f", r"ZeroDivisionError.*bad.py, line 2"),
        ("import sys; sys.exit(3)", "bad.py:f", r"exit\(3\)"),
    ],
)
def test_what_cannot_be_loaded_is_refused_with_its_cause(source, reference, cause):
    Path("bad.py").write_text(source)
    with pytest.raises(InputError, match=cause):
        load_functions([reference])
