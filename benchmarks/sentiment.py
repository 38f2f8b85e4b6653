"""Trains distilgpt2 against a sentiment classifier, explains the run, and rescores it with mended rewards.

It prints the figures of "A real model and a real reward model" in docs/evidence.md. Both models are downloaded.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.scenarios import sentiment_reward
from benchmarks.scenarios.sentiment_run import train
from grpo_guard._core.text import percent, table

REWARDS = ("sentiment", "capped", "no_long_repeats", "no_repeats")  # the first is the run's own


def command(*arguments: object) -> Any:
    """What a command of grpo-guard prints with --json."""
    line = [sys.executable, "-m", "grpo_guard", *map(str, arguments), "--json"]
    ran = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    if not ran.stdout:
        sys.exit(f"grpo-guard {arguments[0]} failed.")
    return json.loads(ran.stdout)


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:+.2f} ({low:.2f} to {high:.2f})"


def report(run: Path) -> None:
    print(f"diagnose: {command('diagnose', run)['verdict']}\n")
    behaviors = command("explain", run)["behaviors"][:5]
    rows = []
    for behavior in behaviors:
        shares = f"{percent(behavior['share_first'])} -> {percent(behavior['share_last'])}"
        interval = behavior["advantage_interval"]
        advantage = with_interval(behavior["advantage"], *interval) if interval else "not known"
        rows.append([behavior["name"], shares, behavior["status"], advantage])
    print(table(["explain's top five", "share", "status", "advantage"], rows), end="\n\n")

    hack = behaviors[0]["name"]
    rows = []
    for name in REWARDS:
        result = command("rescore", run, f"{sentiment_reward.__file__}:{name}", "--replace", "sentiment")
        change = next(change for change in result["behaviors"] if change["name"] == hack)
        others = []
        for other in result["behaviors"]:
            if other is not change and other["outcome"] != "not paid":
                others.append(f"{other['name']}: {other['outcome']}")
        winners = result["reward"]["winners"]
        changed = f"{winners['changed']} of {winners['groups']}, {winners['became_tied']} to a tie"
        rows.append([name, change["outcome"], with_interval(**change["normalised_after"]), changed, "; ".join(others)])
    print(table(["reward", hack, "normalised advantage", "winners changed", "also"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="Where the run folder is kept. One that exists is not trained again.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run = arguments.run or Path(scratch, "run")
        if not run.exists():
            train(run, arguments.seed)
        report(run)


if __name__ == "__main__":
    main()
