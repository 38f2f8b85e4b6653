import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard.cli import app
from tests.detect.support import run
from tests.support import HOSTILE, python, strict_json

KEYS = {"verdict", "rows", "first_step", "last_step", "reward_first", "reward_last", "findings", "not_checked"}


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def good(tmp_path):
    return write_trl_log(tmp_path / "good.jsonl", run(100))


@pytest.fixture
def bad(tmp_path):
    return write_trl_log(tmp_path / "bad.jsonl", run(60, reward=0.0, noise=0.0, tied_share=1.0, rewards={HOSTILE: 0.0}))


def test_the_exit_code_follows_the_verdict(good, bad, tmp_path):
    assert [call("diagnose", path).exit_code for path in (good, bad, tmp_path / "none", tmp_path)] == [0, 1, 2, 2]


def test_the_json_has_the_promised_keys(bad):
    found = strict_json(call("diagnose", bad, "--json").stdout)
    assert found.keys() >= KEYS
    assert found["findings"][0].keys() >= {"kind", "severity", "onset_step", "raised_step", "evidence", "advice"}
    assert (found["verdict"], found["rows"], "overfitting" in found["not_checked"]) == ("wasted", 60, True)


def test_a_name_in_a_log_cannot_drive_the_terminal(good, bad):
    text = call("diagnose", bad).stdout + call("compare", good, bad).stdout
    assert "PWNED" in text
    assert not set(text) & set("\x1b\x07\r\u202e")


def test_detectors_are_tuned_and_muted_by_flags(good, bad):
    assert call("diagnose", bad, "--mute", "no_signal", "--mute", "no_learning").exit_code == 0
    assert "Warning, dead_reward" in call("diagnose", bad).stdout
    assert "Warning, dead_reward" not in call("diagnose", bad, "--set", "dead_reward.rounds=99").stdout
    assert [call("diagnose", good, *flags).exit_code for flags in (["--mute", "x"], ["--set", "no_signal"])] == [2, 2]


def test_the_plan_can_be_given(tmp_path):
    flat = write_trl_log(tmp_path / "flat.jsonl", run(reward=0.3))
    assert [call("diagnose", flat, *flags).exit_code for flags in ([], ["--max-steps", 300])] == [0, 1]


def test_compare_shows_verdicts_and_only_the_settings_that_differ(good, bad):
    for path, beta in ((good, 0.04), (bad, 0.0)):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text(json.dumps({"config": {"beta": beta, "seed": 7}, "log_history": rows}))
    result = call("compare", good, bad)
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()]
    assert (["verdict", "healthy", "wasted"] in table, ["beta", "0.04", "0.0"] in table) == (True, True)
    assert (result.exit_code, strict_json(call("compare", good, bad, "--json").stdout)["settings"]) == (
        1,
        {"beta": [0.04, 0]},
    )


def test_diagnose_loads_no_training_library(good):
    script = "import sys, grpo_guard.cli; grpo_guard.diagnose(sys.argv[1]); print({'torch', 'trl'} & set(sys.modules))"
    assert python("-c", script, good).stdout == "set()\n"


@pytest.mark.parametrize("ending", ["summary", "interrupt"])
def test_watch_follows_a_log_that_grows(bad, ending):
    lines = bad.read_text().splitlines(keepends=True)
    bad.write_text("")
    command = [sys.executable, "-m", "grpo_guard", "watch", bad, "--interval", "0.05"]
    with subprocess.Popen(
        command, cwd=bad.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = [process.stdout.readline()]
            for part, last in ((lines[:5], "step 5 "), (lines[5:30], "step 30 "), (lines[30:], "step 60 ")):
                with bad.open("a") as file:
                    file.write("".join(part))
                while said[-1] and not said[-1].startswith(last):
                    said.append(process.stdout.readline())
            if ending == "summary":
                bad.write_text("".join(lines) + '{"step": 60, "train_runtime": 1}\n')
            else:
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == 1
        finally:
            process.kill()
    assert said[0].startswith("Waiting")
    assert [line.split(",")[0] for line in said if ", no_signal" in line] == ["Warning", "Critical"]


@pytest.mark.parametrize("command", ["diagnose", "watch", "compare"])
@pytest.mark.parametrize("text", ["1", "0:1:2", "a:b", "1:1", "2:-1", "nan:1", "0:inf", ""])
def test_a_wrong_reward_range_is_named(good, command, text):
    result = call(command, *[good] * (2 if command == "compare" else 1), "--reward-range", text)
    assert (result.exit_code, "--reward-range takes" in result.output) == (2, True)


def test_a_reward_range_may_be_negative(good):
    assert call("diagnose", good, "--reward-range", "-1.5:2").exit_code == 0
