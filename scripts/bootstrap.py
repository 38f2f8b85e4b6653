#!/usr/bin/env python3
"""Installs grpo-guard into ./.venv, then runs the demo or the tests. Needs nothing but Python 3.10 or newer.

python3 scripts/bootstrap.py demo [ARGUMENTS OF grpo-guard demo]
python3 scripts/bootstrap.py test [ARGUMENTS OF pytest]
python3 scripts/bootstrap.py install
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = (str(PYTHON), "-m", "pip", "install", "--disable-pip-version-check")

# On Linux, PyPI's torch is a CUDA build of several gigabytes. No CUDA build can satisfy a "+cpu" version.
CPU_TORCH = "torch==2.13.0+cpu"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"

COMMANDS = {
    "demo": ("train", ("-m", "grpo_guard", "demo")),
    "test": ("train,dev", ("-m", "pytest", "-n", "2")),
    "install": ("train,dev", None),
}


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and succeeds("nvidia-smi", "--list-gpus")


def install_cpu_torch() -> None:
    print(f"No GPU found: installing {CPU_TORCH}", flush=True)
    # First from wherever pip is set up to look, such as a mirror or a folder of wheels.
    if not succeeds(*PIP, CPU_TORCH):
        subprocess.run([*PIP, "--no-deps", "--index-url", CPU_TORCH_INDEX, CPU_TORCH], check=True)


def install(extras: str) -> None:
    if not succeeds_with_python("-m", "pip", "--version"):
        venv.create(VENV, with_pip=True)
    if sys.platform == "linux" and not succeeds_with_python("-m", "pip", "show", "torch") and not has_gpu():
        install_cpu_torch()
    print(f"Installing grpo-guard[{extras}] into {VENV}", flush=True)
    subprocess.run([*PIP, "--quiet", "--editable", f"{ROOT}[{extras}]"], check=True)


def succeeds_with_python(*arguments: str) -> bool:
    return PYTHON.exists() and succeeds(str(PYTHON), *arguments)


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(__doc__, file=sys.stderr)
        return 2
    extras, command = COMMANDS[sys.argv[1]]
    try:
        install(extras)
    except subprocess.CalledProcessError as error:
        print(f"The install failed at: {' '.join(map(str, error.cmd))}", file=sys.stderr)
        return 1
    if command is None:
        return 0
    return subprocess.call([str(PYTHON), *command, *sys.argv[2:]], cwd=ROOT if sys.argv[1] == "test" else None)


if __name__ == "__main__":
    sys.exit(main())
