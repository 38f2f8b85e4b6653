import os
import subprocess
import sys

from tests.support import ROOT

RUN = [sys.executable, "-m", "grpo_guard", "run"]


def run(*arguments, cwd, path=(), stdin="", **variables):
    """`grpo-guard run` with these arguments, and with these folders first in PYTHONPATH."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))} | variables
    command = [*RUN, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=600)
