"""Kills guarded runs at random moments, and fills a disk under one. Every folder must open, be searched and pack.

The kills come at up to 50 steps a second, with a text budget so small that files are merged and thinned all the time.
For the second part give --small-disk, an empty folder on a file system of a few megabytes, which this fills.
"""

import logging
import multiprocessing
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import psutil

from benchmarks.command_line import new_parser
from benchmarks.scenarios.idle_loop import GROUP_SIZE, IdleLoop, catch_up
from grpo_guard import diagnose, guard_loop, load_rollouts
from grpo_guard._core.text import table
from grpo_guard.ingest.log import read_log
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_run
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import SILENCE_SECONDS
from grpo_guard.store.writer import RunWriter

STEP_SECONDS = 0.02
SAVE_EVERY = 25
GROUPS = 2
# Small, so that kills also fall while files are merged and thinned.
TEXT_BUDGET_GB = 0.0003
VICTIMS = ("the trainer", "the analysis process", "both")


def train(folder: Path, seed: int, done: Any, goes_on: Any) -> None:
    loop = IdleLoop(seed, characters=2_000)
    settings: dict[str, Any] = {"reports_dir": folder, "csv": True, "text_budget_gb": TEXT_BUDGET_GB}
    logging.disable()
    with guard_loop(loop, max_steps=10**6, output_dir=folder / "out", save_every=SAVE_EVERY, **settings) as run:
        for row in loop.metrics():
            loop.advance(run, row, groups=GROUPS)
            done.value = loop.step
            time.sleep(STEP_SECONDS)
            if not goes_on.value:
                break


def stored_steps(reports: Path, pack: Path) -> list[int]:
    """Raises unless the run opens, is diagnosed, and gives a pack that verifies."""
    diagnose(reports)
    if problems := verify_pack(build_pack(reports, pack)).problems:
        raise SystemExit(f"The pack of {reports} does not verify: {problems}")
    return [row.step for row in read_log(reports).steps()]


def stored_rounds(reports: Path) -> int:
    """Raises unless a search finds each rollout of the first so many rounds once, and text wherever it says."""
    rollouts = load_rollouts(reports)
    rounds = int(rollouts.num_rows) // (GROUPS * GROUP_SIZE)
    expected = sorted([*range(1, rounds + 1)] * GROUPS * GROUP_SIZE)
    with_text = sum(weight > 0 for weight in rollouts["weight"].to_pylist())
    if rollouts["round_index"].to_pylist() != expected or load_rollouts(reports, match=".").num_rows != with_text:
        raise SystemExit(f"The rollouts of {reports} are not whole.")
    return rounds


def kill_once(seed: int, victim: str, folder: Path) -> tuple[int, int]:
    """How many of the last steps and rounds were lost."""
    fork = multiprocessing.get_context("fork")
    done, goes_on = fork.Value("i", 0, lock=False), fork.Value("b", True, lock=False)
    trainer = fork.Process(target=train, args=(folder, seed, done, goes_on))
    trainer.start()
    while not done.value and trainer.is_alive():
        time.sleep(0.005)
    time.sleep(Random(seed).uniform(0, 3))
    (analysis,) = psutil.Process(trainer.pid).children()
    if victim != "the analysis process":
        trainer.kill()
    if victim != "the trainer":
        analysis.kill()
    time.sleep(0.2)
    goes_on.value = False
    trainer.join()
    with suppress(psutil.NoSuchProcess):
        while analysis.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)

    if victim == "the trainer" and "was killed" not in (folder / "latest.md").read_text(encoding="utf-8"):
        raise SystemExit(f"The report does not tell of kill {seed}.")
    if victim == "both":  # nothing is left to say so, and a pack would wait for the rounds of a live run
        _age_heartbeat(find_run(folder))
    steps, rounds = stored_steps(folder, folder / "pack"), stored_rounds(folder)
    if steps != list(range(1, len(steps) + 1)) or min(len(steps), rounds) < done.value // SAVE_EVERY * SAVE_EVERY:
        raise SystemExit(f"Kill {seed} lost more than the tail since the last checkpoint: {steps}")
    return max(done.value - len(steps), 0), max(done.value - rounds, 0)


def kills(count: int) -> str:
    losses: dict[str, list[tuple[int, int]]] = {victim: [] for victim in VICTIMS}
    for seed in range(count):
        victim = VICTIMS[seed % len(VICTIMS)]
        with tempfile.TemporaryDirectory() as name:
            losses[victim].append(kill_once(seed, victim, Path(name)))
    rows = []
    for victim, lost in losses.items():
        figures = [f"{median(of_kind):g}, {max(of_kind)}" for of_kind in zip(*lost, strict=True)]
        rows.append((victim, str(len(lost)), *figures))
    return table(("killed", "times", "steps lost: median, most", "rounds lost: median, most"), rows)


def _age_heartbeat(run: Path) -> None:
    info = RunReader(run).info()
    RunWriter(run).write(streams.RUN, replace(info, heartbeat=info.heartbeat - timedelta(seconds=SILENCE_SECONDS + 1)))


def full_disk(disk: Path) -> str:
    with guard_loop(loop := IdleLoop(), max_steps=300, reports_dir=disk / "reports", csv=True) as run:
        for row in islice(loop.metrics(), 300):
            if loop.step == 100:
                with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
                    while filler.write(bytes(4096)):
                        pass
            elif loop.step == 200:
                (disk / "filler").unlink()
            loop.advance(run, row, groups=2)
            catch_up(run)
    with tempfile.TemporaryDirectory() as name:
        lost = sorted(set(range(1, 301)).difference(stored_steps(disk / "reports", Path(name, "pack"))))
    return f"Disk full in steps 101 to 200: the run {run.status}, its folder whole. Steps lost: {lost[:1] + lost[-1:]}."


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    logging.basicConfig()
    if options.kills:
        print(kills(options.kills), flush=True)
    if options.small_disk:
        print(full_disk(options.small_disk))


if __name__ == "__main__":
    main()
