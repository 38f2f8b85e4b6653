"""A command under `run` is the command. None of these imports a training library."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from tests.launch.support import RUN, run
from tests.support import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="They use signals and a shell.")
NOTHING = "nothing was guarded"

LOOK = """
import sys
modules = sorted(set(sys.modules) - {"atexit"})
import json, os, sitecustomize
seen = [sys.argv, sys.path, modules, sys.stdin.read(), sitecustomize.WHOSE, os.getcwd(), os.getenv("LEAK")]
try:
    os.wait()
except ChildProcessError:
    print(json.dumps(seen))
sys.exit(7)
"""
COUNT_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
count = 0
while signal.sigtimedwait([signal.SIGRTMIN], 0.2):
    count += 1
print(count, flush=True)
signal.pause()
"""
TRAINER = """
class Trainer:
    args = None

    def train(self, steps):
        print("trained", steps)
"""


def test_arguments_stdin_exit_code_path_modules_and_the_users_sitecustomize_are_as_without_run(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("WHOSE = 'mine'")
    (tmp_path / "look.py").write_text(LOOK)
    (tmp_path / "rude.py").write_text("import os; os.chdir('/'); os.environ['LEAK'] = '1'; print('hi'); hook = repr")
    command = [sys.executable, "look.py", "--set", "a b", "--", "", "--help"]
    path = os.pathsep.join(["site", str(ROOT)])
    plain = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, input="typed", capture_output=True, text=True
    )
    result = run("--set", "hooks=rude.py:hook", "--", *command, cwd=tmp_path, path=["site"], stdin="typed")
    assert (result.returncode, json.loads(result.stdout)) == (7, json.loads(plain.stdout))
    assert result.stderr.count(NOTHING) == 1
    assert not (tmp_path / "reports").exists()


def test_a_shell_script_keeps_its_options_without_a_double_dash_and_dies_of_a_broken_pipe(tmp_path):
    (tmp_path / "temporary").mkdir()
    script = 'exec 3>log; echo "$1"; kill -PIPE $$'
    result = run("sh", "-c", script, "name", "--config", cwd=tmp_path, TMPDIR=str(tmp_path / "temporary"))
    assert (result.returncode, result.stdout) == (-signal.SIGPIPE, "--config\n")
    assert result.stderr.count(NOTHING) == 1 and "PYTHONPATH" in result.stderr
    assert list((tmp_path / "temporary").iterdir()) == []


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="Only real-time signals are queued, and can be counted.")
def test_each_signal_arrives_once_whether_it_is_sent_to_the_process_or_to_its_group(tmp_path):
    command = [*RUN, "--", sys.executable, "-c", COUNT_SIGNALS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            os.kill(process.pid, signal.SIGRTMIN)
            os.killpg(process.pid, signal.SIGRTMIN)
            os.killpg(process.pid, signal.SIGINT)
            assert process.stdout.readline() == "2\n"
        finally:
            process.kill()
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGKILL and errors.count(NOTHING) == 1


def test_a_python_that_lacks_the_guard_says_so_and_trains(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/trainer.py").write_text(TRAINER)
    script = "from transformers.trainer import Trainer\nclass Mine(Trainer): reward_funcs = []\nMine().train(3)"
    (tmp_path / "train.py").write_text(script)
    python = tmp_path / "bare/bin/python"
    # Without the checkout, which the tests put into PYTHONPATH.
    result = run("--", "sh", "-c", f'PYTHONPATH="${{PYTHONPATH%%:*}}" {python} train.py', cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "trained 3\n")
    before, after = result.stderr.split(NOTHING)
    assert f"{python} cannot import grpo-guard" in before and f"{python} cannot import grpo-guard" in after
