"""Measures what keeping every rollout costs, and how fast they are searched, for docs/evidence.md. Linux only.

The text is that of public runs, whose characters beyond ASCII cost more to copy. A passage comes again only megabytes
later, so no compressed page holds it twice. The million rollouts take 5 GB of disk with their copy as JSON Lines.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.command_line import new_parser, print_parts
from benchmarks.scenarios.idle_loop import IdleLoop, catch_up
from benchmarks.scenarios.real_text import RealText, groups_of, take_step
from grpo_guard import guard_loop, load_rollouts
from grpo_guard._core.text import table
from grpo_guard.store.catalog import find_run
from grpo_guard.store.search import Query, Results, search

PATTERN = r"(?i)final answer is \\boxed"
CONDITION = "reward > 1.5 AND length > 590"
REPEATS = 5
_MEASURED = """
import resource, subprocess, sys, time
began = time.perf_counter()
output = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True).stdout
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output[:20])
"""


class Measured(NamedTuple):
    """What one command took."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    first_word: str  # of its output


def analysis_process() -> psutil.Process:
    (child,) = [child for child in psutil.Process().children() if "analysis.process" in " ".join(child.cmdline())]
    return child


def peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def steps(scratch: Path, text: RealText) -> Iterator[str]:
    """A loop hands over rollouts, and then waits as it would for a GPU. The last case outruns the analysis process.

    The trainer's time is the CPU time of all its threads, and the analysis process's is for a step too.
    """
    rows = []
    for rollouts, characters, seconds, count in (
        (512, 8_000, 1.0, 60),
        (8_192, 30_000, 30.0, 5),
        (512, 8_000, 0.0, 200),
    ):
        spent = 0.0
        with guard_loop(loop := IdleLoop(), max_steps=count, reports_dir=scratch) as run:
            for _ in range(count):
                round_ = text.round(rollouts, characters)
                began = time.process_time()
                take_step(loop, run, round_)
                time.sleep(seconds)
                spent += time.process_time() - began
            ended = time.perf_counter()
            catch_up(run)
            child = analysis_process()
            theirs = f"{1e3 * sum(child.cpu_times()[:2]) / count:,.0f} ms, {peak_megabytes(child):,.0f} MB"
        dropped = ", ".join(f"{lost / count / rollouts:.0%} {kind}" for kind, lost in run.dropped.items())
        waited = f"{time.perf_counter() - ended:.1f}"
        case = f"{rollouts:,} of {characters:,}"
        rows.append((case, f"{seconds:g}", f"{1e3 * spent / count:,.1f}", theirs, waited, dropped or "nothing"))
    header = ("rollouts, characters", "step, s", "trainer, ms", "analysis process", "wait at the end, s", "dropped")
    yield table(header, rows)


def hung(scratch: Path, text: RealText) -> Iterator[str]:
    """The analysis process blocks on a file from step 5, as it would on a lost mount. Memory must stay bounded."""
    rows = []
    with guard_loop(loop := IdleLoop(), max_steps=1_500, reports_dir=scratch) as run:
        for _ in range(1_500):
            take_step(loop, run, text.round(512, 8_000))
            if loop.step == 5:
                catch_up(run)
                # An empty pipe takes the place of a file that each report reads.
                (scratch / ".latest_run").unlink()
                os.mkfifo(scratch / ".latest_run")
            if loop.step in (5, 100, 500, 1_000, 1_500):
                sizes = [process.memory_info().rss / 2**20 for process in (psutil.Process(), analysis_process())]
                rows.append((f"{loop.step:,}", *(f"{size:.0f}" for size in sizes)))
        ended = time.perf_counter()
    yield table(("step", "trainer, MB", "analysis process, MB"), rows)
    yield f"The run ended after {time.perf_counter() - ended:.0f} s more, having dropped {run.dropped}."


def million(scratch: Path, text: RealText) -> Iterator[str]:
    """500 rounds of 2,000 completions of 2,000 characters, stored by a guarded loop with default settings.

    Times are wall time of the whole command with the files in the page cache, and for `rollouts` the median of five.
    `grep`, and pandas in chunks, read the same rollouts as JSON Lines.
    """
    reports = scratch / "million"
    dump = scratch / "million.jsonl"
    if not dump.exists():
        _train_a_million(reports, dump, text)
    run = find_run(reports)
    parts = {"rollouts/": "rollouts/*", "rounds.jsonl": "rounds.jsonl", "audit/": "audit/*"}
    sizes = [f"{name} {sum(path.stat().st_size for path in run.glob(glob)) / 1e6:,.0f}" for name, glob in parts.items()]
    yield f"MB of disk: {', '.join(sizes)}. The same rollouts as JSON Lines: {dump.stat().st_size / 1e6:,.0f}."

    ours = (sys.executable, "-m", "grpo_guard")
    in_pandas = (
        "import pandas; print(sum(int(({}).sum()) for c in pandas.read_json({!r}, lines=True, chunksize=20_000)))"
    )
    commands: dict[str, Sequence[object]] = {
        "`rollouts --where`": (*ours, "rollouts", run, "--where", CONDITION, "--count"),
        "pandas, by number": (sys.executable, "-c", in_pandas.format("(c.reward > 1.5) & (c.length > 590)", str(dump))),
        "`rollouts --match`": (*ours, "rollouts", run, "--match", PATTERN, "--count"),
        "`grep -ic`": ("grep", "-ic", r'"completion": ".*final answer is \\\\boxed', dump),
        "pandas, by text": (
            sys.executable,
            "-c",
            in_pandas.format(f"c.completion.str.contains({PATTERN!r})", str(dump)),
        ),
        "`prompts`": (*ours, "prompts", run),
        "`proof`": (*ours, "proof", run, "--out", scratch / "pack"),
        "`verify`": (*ours, "verify", scratch / "pack"),
    }
    shutil.rmtree(scratch / "pack", ignore_errors=True)
    rows = []
    for name, command in commands.items():
        trials = [measure(command) for _ in range(REPEATS if "rollouts" in name else 1)]
        found = trials[0].first_word if trials[0].first_word.isdecimal() else ""
        seconds = median(trial.seconds for trial in trials)
        megabytes = max(trial.peak_megabytes for trial in trials)
        rows.append((name, f"{seconds:.2f}", f"{megabytes:,.0f}", found))
    yield table(("command", "seconds", "peak MB", "found"), rows)
    for name, query in (("by number", Query(where=CONDITION)), ("by text", Query(match=PATTERN))):
        seconds = median(timeit.repeat(partial(search, run, query, Results.counts), number=1, repeat=REPEATS))
        yield f"Without Python's start and the imports, the search {name} takes {seconds:.2f} s."


def imports(scratch: Path, text: RealText) -> Iterator[str]:
    """A million rollouts in one file, with those of each step spread over it, as ranks may write them."""
    dump = scratch / "dump" / "rollouts.jsonl"
    dump.parent.mkdir()
    with dump.open("w", encoding="utf-8") as file:
        for rank in range(2):
            for step in range(1, 501):
                for prompt, texts, right in groups_of(text.round(1_000, 2_000)):
                    for completion, reward in zip(texts, right, strict=True):
                        row = {"step": step, "rank": rank, "prompt": prompt, "completion": completion, "reward": reward}
                        file.write(json.dumps(row, ensure_ascii=False) + "\n")
    ours = (sys.executable, "-m", "grpo_guard")
    commands = {
        "`import`": (*ours, "import", dump, "--reports", scratch / "reports"),
        "`diagnose`": (*ours, "diagnose", dump),
        "`rollouts`": (*ours, "rollouts", dump, "--match", PATTERN, "--count"),
    }
    rows = []
    for name, command in commands.items():
        took = measure(command)
        rows.append((name, f"{took.seconds:,.0f}", f"{took.cpu_seconds:,.0f}", f"{took.peak_megabytes:,.0f}"))
        print(*rows[-1], file=sys.stderr, flush=True)  # each takes minutes
    stored = search(find_run(scratch / "reports"), Query(), Results.counts).with_text
    yield f"The dump has {dump.stat().st_size / 1e6:,.0f} MB. The import holds the text of {stored:,} rollouts."
    yield table(("command", "seconds", "CPU seconds", "peak MB"), rows)


def _train_a_million(reports: Path, dump: Path, text: RealText) -> None:
    with guard_loop(loop := IdleLoop(), max_steps=500, reports_dir=reports) as run:
        for _ in range(500):
            take_step(loop, run, text.round(2_000, 2_000))
            catch_up(run)
    if run.dropped:
        raise SystemExit(f"The run has dropped {run.dropped}.")
    with dump.open("w", encoding="utf-8") as file:
        for first in range(1, 501, 20):
            columns = ["step", "reward", "rewards", "length", "prompt", "completion"]
            for row in load_rollouts(reports, steps=(first, first + 19)).select(columns).to_pylist():
                file.write(json.dumps(row, ensure_ascii=False) + "\n")


def measure(command: Sequence[object]) -> Measured:
    """The command starts from a small process, as a child inherits its parent's peak."""
    words = subprocess.check_output([sys.executable, "-c", _MEASURED, *map(str, command)], text=True).split()
    return Measured(float(words[0]), float(words[1]), float(words[2]), words[3])


def main() -> None:
    parser = new_parser(__doc__, (steps, hung, million, imports))
    parser.add_argument("dumps", type=Path, help="a folder of real rollouts, as *.jsonl.gz with a `completion`")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the million rollouts for another time")
    options = parser.parse_args()
    for part in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.cache if options.cache and part is million else Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            print_parts([part], folder, RealText(options.dumps))


if __name__ == "__main__":
    main()
