"""What `--config` and `--set` come to, and what is refused before the command starts."""

import inspect
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from grpo_guard import guard
from grpo_guard.cli import app
from grpo_guard.launch.config_file import NAMES, read_plan
from grpo_guard.launch.keywords import guard_keywords, validate
from tests._core.support import TAIL

FUNCTIONS = """
def strict(completions, **_):
    return [0.0] * len(completions)

def lenient(completions, **_):
    return [1.0] * len(completions)

def shouts(completion):
    return completion.isupper()

def score(step):
    return {"accuracy": 1.0}

class Keeper(list):
    send = list.append

BOTH = [strict, lenient]
"""
CLEAN = '# Größe\ntarget_kl = 0.05\ngroup_by = "größe"\n\n[detectors]\ntruncation = false\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with a file of functions. What loading it does to this process is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(FUNCTIONS)
    with mock.patch.dict(os.environ):
        yield
    for name in ("mine", "mine_", "checks"):
        sys.modules.pop(name, None)


def keywords(toml=None, *assignments, file="guard.toml"):
    if toml is not None:
        Path(file).write_bytes(toml if isinstance(toml, bytes) else toml.encode())
    plan = read_plan(None if toml is None else Path(file), assignments)
    validate(plan, ["python", "train.py"])
    return guard_keywords(plan)


def refusal(*arguments):
    with mock.patch("grpo_guard.launch.command.become") as become:
        result = CliRunner().invoke(app, ["run", *arguments])
    assert (result.exit_code, become.called) == (2, False), result.output
    return result.output


def test_run_knows_every_setting_of_guard():
    assert set(NAMES) == set(inspect.signature(guard).parameters) - {"trainer"}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("target_kl", "target-kl").rstrip(),
        "[guard]\n" + CLEAN.replace("[detectors]", "[guard.detectors]"),
        '[project]\nname = "x"\n[tool.ruff]\n[tool.grpo-guard]\n' + CLEAN.replace("[det", "[tool.grpo-guard.det"),
    ],
    ids=["bom", "utf-16", "cp1252", "dashes", "table", "pyproject"],
)
def test_a_file_as_people_save_it_gives_the_same_settings(saved, tmp_path):
    expected = {"target_kl": 0.05, "group_by": "größe", "detectors": {"truncation": False}}
    assert keywords(saved) == expected | {"reports_dir": str(tmp_path / "reports")}


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("target_kl=.05", 0.05),
        ("target_kl = 5e-2", 0.05),
        ("rollback=True", True),
        ("rollback=memory", "memory"),
        ("rollback='memory'", "memory"),
        ("keep_text=false", False),
        ("group_by=2024", "2024"),
        ("group_by=a#b", "a#b"),
        ("reward_range=-1:2.5", [-1, 2.5]),
        ("reward_range=(0, 1)", [0, 1]),
        ("reward_range=[0,1]", [0, 1]),
        ("stop_on=no_signal:warning", ["no_signal:warning"]),
        ("stop_on=[non_finite, no_signal:warning]", ["non_finite", "no_signal:warning"]),
        ('stop_on=["non_finite"]', ["non_finite"]),
        ("detectors.no_signal.tied_share=0.9", {"no_signal": {"tied_share": 0.9}}),
        ("detectors={truncation = false}", {"truncation": False}),
        ("behaviors.api_key=sk-[a-z]+", {"api_key": "sk-[a-z]+"}),
        ("behaviors.cache=cached", {"cache": "cached"}),
        ("behaviors.digits=[0-9]", {"digits": "[0-9]"}),
        ("behaviors.answer=answer:yes", {"answer": "answer:yes"}),
    ],
)
def test_a_value_is_read_as_a_shell_leaves_it(assignment, value):
    assert keywords(None, assignment)[assignment.partition("=")[0].partition(".")[0].strip()] == value


def test_set_goes_over_the_file_and_a_list_grows_with_each_set():
    toml = 'target_kl = 0.05\ncsv = true\nchecks = "mine.py:BOTH"\n[detectors]\ntruncation = false'
    assert [check.__name__ for check in keywords(toml)["checks"]] == ["strict", "lenient"]
    given = keywords(
        toml, "target_kl=none", "checks=mine:lenient", "checks=mine.py:strict", "detectors.no_signal=false"
    )
    assert [check.__name__ for check in given["checks"]] == ["lenient", "strict"]
    assert given["detectors"] == {"truncation": False, "no_signal": False}
    assert given["csv"] and "target_kl" not in given


def test_paths_in_the_file_start_at_the_file_and_those_of_set_at_the_working_directory(tmp_path):
    Path("configs").mkdir()
    Path("configs/mine.py").write_text("def strict(completions, **_): return 'beside the file'")
    toml = 'reports_dir = "runs"\nchecks = ["mine.py:strict"]\n[keep_best]\nout_dir = "best"\nmetric = "reward"'
    given = keywords(toml, file="configs/guard.toml")
    assert (given["reports_dir"], given["keep_best"].out_dir) == (
        str(tmp_path / "configs/runs"),
        tmp_path / "configs/best",
    )
    assert given["checks"][0]([]) == "beside the file"
    assert keywords(toml, "reports_dir=runs", file="configs/guard.toml")["reports_dir"] == str(tmp_path / "runs")
    assert not list(tmp_path.rglob("runs"))


def test_every_kind_of_object_can_be_named(monkeypatch):
    monkeypatch.setenv("JUDGE", TAIL)
    given = keywords("""
        sinks = ["mine.py:Keeper"]
        hooks = "mine.py:score"
        early_stopping = {metric = "eval_accuracy", patience = 3}
        evaluate = {every_n_steps = 5, eval_fn = "mine.py:score"}
        detectors = {my_rule = "mine.py:shouts"}
        [behaviors]
        sorry = '\\bsorry\\b'
        shouts = "mine.py:shouts"
        loud = {function = "mine:shouts"}
        lies = {question = "Does it lie?", judge = "http://localhost:8000/v1", model = "m", api_key = "${JUDGE}"}
    """)
    mine = sys.modules["mine"]
    assert (type(given["sinks"][0]), given["hooks"], given["evaluate"].eval_fn) == (
        mine.Keeper,
        [mine.score],
        mine.score,
    )
    assert (given["early_stopping"].metric, given["detectors"]) == ("eval_accuracy", {"my_rule": mine.shouts})
    lies = given["behaviors"].pop("lies")
    assert lies.text == "Does it lie?" and lies.source.key.get_secret_value() == TAIL
    assert given["behaviors"] == {"sorry": r"\bsorry\b", "shouts": mine.shouts, "loud": mine.shouts}


def test_secrets_travel_in_variables_that_the_guard_masks(monkeypatch):
    monkeypatch.setenv("ROOM", "kitchen")
    assignments = ("alerts=json://localhost/${ROOM}", "stream_url=http://localhost/hunter2hunter2")
    given = keywords(None, *assignments)
    assert (given["alerts"], given["stream_url"]) == (["json://localhost/kitchen"], "http://localhost/hunter2hunter2")
    variables = read_plan(None, assignments).variables()
    assert "localhost" not in json.dumps({name: value for name, value in variables.items() if "SECRET" not in name})


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("targetkl=0.1", "Did you mean target_kl?"),
        ("target_kl", "NAME=VALUE"),
        ("target_kl=", "has no value"),
        ("target_kl=0,05", "target_kl must be a finite number"),
        ("target_kl=-1", "must be above 0"),
        ("rollback=yes", "rollback must be one of"),
        ("reward_range=1", "reward_range must be (lowest, highest)"),
        ("reports_dir=mine.py/runs", "Cannot write to"),
        ("checks=strict", "FILE.py:NAME"),
        ("checks=absent.py:strict", "There is no file"),
        ("checks=mine.py:strct", "Did you mean strict?"),
        ("checks=mine.py:Keeper", "is not a function"),
        ("detectors.truncaton=false", "Did you mean truncation?"),
        ("stop_on=nothing", "stop_on has 'nothing'"),
        ("behaviors.open=(", "not a valid regular expression"),
        ("behaviors.lies.judge=http://localhost", "a question and its judge"),
        ("evaluate.every_n_step=5", "Did you mean every_n_steps?"),
        ("evaluate=gsm8k", "evaluate.NAME"),
        ("keep_best.metric=reward", "needs keep_best.out_dir"),
        ("alerts=${NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE, which is not set"),
        (f"alerts=nowhere://{TAIL}", "Apprise cannot use alert URL 1"),
        (f"alerts:nowhere://{TAIL}?a=b", "NAME=VALUE"),
        (f"stream_url={TAIL}", "must start with http"),
    ],
)
def test_a_wrong_set_is_refused_with_its_cause_and_without_its_secret(assignment, words):
    output = refusal("--set", assignment, "--", sys.executable)
    assert words in output and TAIL not in output


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("rolback = true", "Did you mean rollback?"),
        ("rollback = True", "small letters"),
        ("rollback = \u201cmemory\u201d", "curly quotes"),
        ("target_kl: 0.05", "target_kl = 0.05"),
        ('reports_dir = "C:\\Users\\me"', "single quotes"),
        ('reports_dir = "C:\\runs"', "single quotes"),
        ('[behaviors]\nsorry = "\\bsorry\\b"', "single quotes"),
        ("group_by = 2024-01-01", "in quotes"),
        ("[detectors]\ntarget_kl = 0.05", "above the first [table]"),
        ('[behaviors]\nrollback = "memory"', "above the first [table]"),
        ("[tool.ruff]", "no [tool.grpo-guard]"),
        (f'alerts = "nowhere://{TAIL}', "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause_and_without_its_secret(toml, words):
    Path("guard.toml").write_text(toml, encoding="utf-8")
    output = refusal("--config", "guard.toml", "--", sys.executable)
    assert words in output and TAIL not in output


def test_a_missing_file_or_program_is_refused():
    assert "Cannot read absent.toml" in refusal("--config", "absent.toml", "--", sys.executable)
    assert "put it after --" in refusal("--config", "trl.yaml", "--", sys.executable)
    assert "python mine.py" in refusal("--", "mine.py")
    assert "no such program" in refusal("--", "pythn", "mine.py")
    assert TAIL not in refusal("--", f"KEY={TAIL}", "python")


@pytest.mark.parametrize("command", [(sys.executable, "train.py"), ("sh", "job.sh")])
def test_a_check_in_the_training_script_is_looked_up_without_running_the_script(command):
    ending = "main()" if "train.py" in command else "trainer.train()"
    Path("train.py").write_text(f"open('ran', 'w')\n{FUNCTIONS}\n{ending}")
    named = ["checks", "sinks", "hooks", "detectors.mine", "behaviors.mine", "evaluate.eval_fn"]
    validate(read_plan(None, [*(f"{name}=train.py:strict" for name in named), "stop_on=mine"]), command)
    wrong = ("--set", "evaluate.eval_fn=train.py:score", "--set", "evaluate.every=5")
    assert "Did you mean every_n_steps?" in refusal(*wrong, "--", *command)
    assert "Did you mean strict?" in refusal("--set", "checks=train.py:strct", "--", *command)
    assert not Path("ran").exists()


@pytest.mark.parametrize("reference", ["train:strict", "checks.py:borrowed"])
def test_no_way_of_naming_a_check_runs_the_script_again(reference, monkeypatch):
    Path("train.py").write_text(f"open('ran', 'w')\n{FUNCTIONS}")
    Path("checks.py").write_text("from train import strict as borrowed")
    plan = read_plan(None, [f"checks={reference}"])
    validate(plan, [sys.executable, "train.py"])
    sys.modules.pop("checks", None)
    script = types.ModuleType("__main__")
    script.__file__, script.strict = "train.py", lambda completions, **_: []
    monkeypatch.setitem(sys.modules, "__main__", script)
    assert (guard_keywords(plan)["checks"], Path("ran").exists()) == ([script.strict], False)
    assert "train" not in sys.modules
