#!/usr/bin/env python3
"""Runs every command of docs/tutorial.md on the real model, in a copy of examples/tutorial.

It fails if a command's exit code is not the one that the page gives. With --publish, the output becomes reports/sample
and the README's picture, which takes the dev extra and Chromium. A test holds the page's quotations to that output.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "reports/sample"
PICTURE = ROOT / "docs/images/report.png"
FAILS = "# exits with 1"


def commands() -> list[str]:
    """The page's shell commands, but for the one that enters the folder."""
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"^```bash\n(.*?)^```", page, re.S | re.M)).splitlines()
    return [line for line in lines if not line.startswith("cd ")]


def run(command: str, folder: Path) -> str:
    """Run one command with this environment's programs, and return it with what it printed."""
    print(f"$ {command}", flush=True)
    words = shlex.split(command, comments=True)
    environment = os.environ | {"PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))}
    ran = subprocess.run(words, cwd=folder, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    print(ran.stdout, flush=True)
    expected = int(command.endswith(FAILS))
    if ran.returncode != expected:
        sys.exit(f"The command exited with {ran.returncode}, and the page says {expected}.")
    return f"$ {command}\n{ran.stdout}"


def publish(folder: Path, transcript: str) -> None:
    """Keep the first run's report, with its links and paths made relative to the repository."""
    run_folder = min(folder.glob("reports/run-*"))
    shutil.rmtree(SAMPLE, ignore_errors=True)
    (SAMPLE / "audit").mkdir(parents=True)
    for name in ("trends.png", "audit/latest.md"):
        shutil.copyfile(run_folder / name, SAMPLE / name)
    report = (run_folder / "report.md").read_text(encoding="utf-8")
    (SAMPLE / "report.md").write_text(report.replace("](findings.md", "](../../docs/findings.md"), encoding="utf-8")
    transcript = transcript.replace(f"{ROOT.as_uri()}/", "").replace(f"{folder}{os.sep}", "")
    (SAMPLE / "transcript.txt").write_text(transcript, encoding="utf-8")
    take_picture(folder / "report.html")


def take_picture(page: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1200, "height": 1000})
        tab.goto(page.as_uri())
        tab.wait_for_selector("canvas")
        tab.screenshot(path=PICTURE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a new folder to work in and keep; default: a temporary one")
    parser.add_argument("--publish", action="store_true", help="replace reports/sample and the README's picture")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary, "tutorial")).resolve()
        if folder.exists():
            parser.error(f"{folder} exists. Name a new folder.")
        folder.mkdir(parents=True)
        for source in (ROOT / "examples/tutorial").glob("*.py"):
            shutil.copy(source, folder)
        transcript = "\n".join(run(command, folder) for command in commands())
        if options.publish:
            publish(folder, transcript)


if __name__ == "__main__":
    main()
