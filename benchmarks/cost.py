"""Measures what the guard costs the training process in time and memory, for docs/evidence.md. Linux only.

Times are CPU time, except where a step's length is given. rollouts.py counts the analysis process too.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.command_line import new_parser, print_parts
from benchmarks.peer_venv import LOG_PEERS, Peers, add_peer_options, chosen_peers
from benchmarks.scenarios.idle_loop import IdleLoop, catch_up
from grpo_guard import guard_loop
from grpo_guard._core.text import table

PEER_STEPS = 2_000
WRAPPED = ("_generate_and_score_completions", "_generate", "_calculate_rewards", "training_step", "log")
EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_log")


def follow(loop: IdleLoop, run: Any, steps: int, groups: Callable[[int], int]) -> tuple[float, float]:
    """CPU milliseconds a step, on the training thread and on all others."""
    rows, own = list(islice(loop.metrics(), steps)), 0.0
    others = time.process_time() - time.thread_time()
    for start in range(0, steps, 100):
        began = time.thread_time()
        for row in rows[start : start + 100]:
            loop.advance(run, row, groups(loop.step))
        own += time.thread_time() - began
        catch_up(run)
    return 1e3 * own / steps, 1e3 * (time.process_time() - time.thread_time() - others) / steps


def metrics(scratch: Path, peers: Peers) -> Iterator[str]:
    """A loop that hands over logged metrics alone.

    Our detectors run at every early step and less often as a run ages, and we also store the steps. With `target_kl` or
    `rollback` they run at every step.
    """
    log = scratch / "log.jsonl"
    with log.open("w") as file:
        for step, row in enumerate(islice(IdleLoop().metrics(), PEER_STEPS)):
            print(json.dumps({"step": step, **row}), file=file)
    rows = []
    for steps in (PEER_STEPS, 10 * PEER_STEPS):
        with guard_loop(loop := IdleLoop(), max_steps=steps, reports_dir=scratch) as run:
            rows.append(("grpo-guard", f"{steps:,}", *(f"{ms:.3f}" for ms in follow(loop, run, steps, lambda step: 0))))
    for tool in peers.versions:
        (seconds,) = json.loads(subprocess.check_output(peers.log_command(tool, "time", log)))
        rows.append((tool, f"{PEER_STEPS:,}", f"{1e3 * seconds / PEER_STEPS:.3f}", "0"))
    yield table(("tool", "steps", "training thread, ms a step", "other threads, ms a step"), rows)


def growth(scratch: Path, peers: Peers) -> Iterator[str]:
    """100,000 steps, with 8 rollouts at every tenth. Each row is the mean of its last 5,000 steps."""
    rows, stretch = [], 5_000
    with guard_loop(loop := IdleLoop(), max_steps=100_000, reports_dir=scratch / "long") as run:
        while loop.step < 100_000:
            costs = follow(loop, run, stretch, lambda step: step % 10 == 0)
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            if loop.step in (10_000, 50_000, 100_000):
                rows.append((f"{loop.step:,}", *(f"{ms:.2f}" for ms in costs), f"{resident / 1e6:.0f}"))
    yield table(("by step", "training thread, ms a step", "other threads, ms a step", "memory, MB"), rows)


def sinks(scratch: Path, peers: Peers) -> Iterator[str]:
    """200 steps that each wait 50 ms, and stream to a local endpoint that fails."""

    class Failing(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.send_error(500)

        def log_message(self, *arguments: Any) -> None:
            pass

    with ExitStack() as stack:
        failing = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Failing))
        threading.Thread(target=failing.serve_forever, daemon=True).start()
        hanging, down = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))),
            stack.enter_context(socket.socket()),
        )
        down.bind(("127.0.0.1", 0))
        ports = {
            "none": 0,
            "down": down.getsockname()[1],
            "hangs": hanging.getsockname()[1],
            "answers 500": failing.server_port,
        }
        rows = []
        for name, port in ports.items():
            seconds, url = [], f"http://127.0.0.1:{port}" if port else None
            with guard_loop(loop := IdleLoop(), max_steps=200, reports_dir=scratch, stream_url=url) as run:
                for row in islice(loop.metrics(), 200):
                    began = time.perf_counter()
                    time.sleep(0.05)  # as a thread waits for a GPU
                    loop.advance(run, row)
                    seconds.append(time.perf_counter() - began)
            dropped = run.dropped.get("events for the stream", 0)
            rows.append((name, f"{1e3 * median(seconds):.1f}", str(dropped)))
        failing.shutdown()
    yield table(("endpoint", "median step, ms", "events counted as dropped"), rows)


def guarded_cost(trainer: Any, reports: Path) -> tuple[float, float, float]:
    """Seconds a step: wall time, the guard's CPU on the training thread, and the CPU of its other threads."""
    from grpo_guard import guard
    from grpo_guard.adapters.trl.callback import GuardCallback

    spent, background = [0.0], [0.0]

    def clock(owner: Any, name: str, sign: int) -> None:
        method = getattr(owner, name)

        @wraps(method)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.thread_time()
            try:
                return method(*arguments, **keywords)
            finally:
                spent[0] += sign * (time.thread_time() - began)

        setattr(owner, name, timed)

    def note_background(*arguments: Any, **keywords: Any) -> None:
        ours = (thread for thread in threading.enumerate() if thread.name.startswith("grpo-guard"))
        background[0] = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) for thread in ours)

    # The guard's share of a wrapped method is the time around its wrapper less the time inside it.
    for name in WRAPPED:
        clock(trainer, name, -1)
    guard(trainer, reports_dir=reports, target_kl=0.1)
    for name in WRAPPED:
        clock(trainer, name, 1)
    events = {name: getattr(GuardCallback, name) for name in EVENTS}
    for name in EVENTS:
        clock(GuardCallback, name, 1)
    trainer.callback_handler.on_train_end = note_background
    began = time.perf_counter()
    trainer.train()
    wall, steps = time.perf_counter() - began, trainer.state.global_step
    for name, method in events.items():
        setattr(GuardCallback, name, method)
    return wall / steps, spent[0] / steps, background[0] / steps


def trainers(scratch: Path, peers: Peers) -> Iterator[str]:
    """Real trainers under `target_kl`, one of which is downloaded. Each share is of the step's wall time."""
    from datasets import Dataset
    from peft import LoraConfig

    from grpo_guard.demo.tasks import LISTS
    from grpo_guard.demo.tiny import build_trainer, save_model

    def of_full_length(completions: list[str], **_: Any) -> list[float]:
        if min(map(len, completions)) < 7900:
            raise SystemExit("This TRL does not decode its completions where this script expects.")
        return [text.count("e") / 200 for text in completions]

    wide = build_trainer(
        save_model(scratch / "tiny"),
        scratch,
        rewards=[of_full_length],
        trainer_arguments={"train_dataset": Dataset.from_list(list(LISTS.rows) * 20)},
        per_device_train_batch_size=512,
        max_steps=30,
    )
    texts = IdleLoop(0, 8000)._texts
    # The tiny model writes eight tokens at most, so its tokenizer is made to decode them as 8,000 characters.
    wide.processing_class.batch_decode = lambda rows, **_: [texts[hash(tuple(row)) % len(texts)] for row in rows]
    real = build_trainer(
        Path("HuggingFaceTB/SmolLM2-135M-Instruct"),
        scratch,
        rewards=LISTS.rewards,
        trainer_arguments={"peft_config": LoraConfig(r=8, target_modules="all-linear")},
        per_device_train_batch_size=8,
        max_completion_length=16,
        learning_rate=1e-5,
        max_steps=15,
    )
    rows = []
    for name, trainer in {
        "the tiny model, 32 rollouts": build_trainer(scratch / "tiny", scratch, max_steps=300),
        "the tiny model, 512 rollouts of 8,000 characters": wide,
        "SmolLM2-135M with LoRA, 8 rollouts": real,
    }.items():
        wall, own, background = guarded_cost(trainer, scratch / "reports")
        rows.append((name, f"{wall:.2f}", *(f"{1e3 * cost:.1f} ({cost / wall:.2%})" for cost in (own, background))))
    yield table(("run", "step, s", "training thread, ms", "other threads, ms"), rows)


def imports(scratch: Path, peers: Peers) -> Iterator[str]:
    """The time that `import grpo_guard` takes."""
    script = "import time; began = time.perf_counter(); import grpo_guard; print(time.perf_counter() - began)"
    seconds = median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(9))
    yield f"import grpo_guard: {seconds:.3f} s."


def main() -> None:
    parser = new_parser(__doc__, (growth, metrics, sinks, imports, trainers))
    add_peer_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_parts(options.only, Path(scratch), chosen_peers(options, LOG_PEERS))


if __name__ == "__main__":
    main()
