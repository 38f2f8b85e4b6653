#!/usr/bin/env python3
"""The same command as `grpo-guard proof`: with no arguments, it packs the newest run in ./reports."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    # Someone who came by `bootstrap.py` has the package in .venv, and may not have activated it.
    venv_python = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if find_spec("grpo_guard") is None:
        if not venv_python.exists() or Path(sys.prefix) == ROOT / ".venv":
            sys.exit(f"grpo-guard is not installed. Run: pip install {ROOT}")
        os.execv(venv_python, [str(venv_python), __file__, *sys.argv[1:]])

    from grpo_guard.cli import app

    app(["proof", *sys.argv[1:]], prog_name="grpo-guard")


if __name__ == "__main__":
    main()
