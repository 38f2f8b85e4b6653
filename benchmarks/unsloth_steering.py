"""Measures what steering costs under Unsloth's real trainer with compilation on, and whether it still holds KL.

Run it with the Python of the stack that `scripts/test_trl_versions.py --stack unsloth` installs. It needs a C++
compiler. Each run has a process and a compiler cache of its own, and times are CPU seconds, the compiler's included.

A LoRA adapter on the tiny model is steered to half its uncontrolled KL, and the figures leave out the first 100 steps.
The aim is a cost under 10%. One compilation takes as long as about 35 of these tiny steps.
"""

# mypy: allow-untyped-calls

import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.command_line import new_parser
from grpo_guard._core.text import table
from grpo_guard.demo.tasks import COUNTING, LISTS
from tests.adapters.trl.stacks import build_unsloth, patch_unsloth

T = TypeVar("T")

TASKS = {task.name: task for task in (LISTS, COUNTING)}
# As in stability.py, which cannot be imported before Unsloth is.
WARM_UP, SMOOTHING, BAND = 100, 9, 1.5


@dataclass(frozen=True)
class Timed:
    """One run, step by step."""

    seconds: list[float]
    graphs: list[int]  # compiled so far
    betas: list[float]
    kl: list[float]


def save(task: str, folder: Path) -> None:
    from grpo_guard.demo.tiny import save_model

    save_model(folder, TASKS[task])


def timed_run(task: str, model: Path, seed: int, steps: int, target_kl: float | None) -> Timed:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=scratch, UNSLOTH_COMPILE_LOCATION=scratch, OMP_NUM_THREADS="1")
        patch_unsloth(compiled=True)
        import torch._inductor.config
        from torch._dynamo.utils import counters

        from grpo_guard import guard
        from tests.adapters.trl.support import At

        torch._inductor.config.compile_threads = 1  # so that the compiler is a child, whose time is counted
        warnings.simplefilter("ignore")
        logging.getLogger("grpo_guard").setLevel(logging.ERROR)
        settings = {"seed": seed, "max_steps": steps, "logging_steps": 1}
        trainer = build_unsloth(model, Path(scratch, "out"), task=TASKS[task], **settings)
        clock, graphs, betas = [], [], []

        def note(_: object) -> None:
            clock.append(sum(os.times()[:4]))
            graphs.append(counters["stats"]["unique_graphs"])
            betas.append(trainer.beta)

        trainer.add_callback(At("on_step_begin", range(steps + 1), note))
        trainer.add_callback(At("on_step_end", {steps}, note))
        guard(trainer, reports_dir=Path(scratch, "reports"), target_kl=target_kl)
        trainer.train()
    kl = [row["kl"] for row in trainer.state.log_history if "loss" in row]
    return Timed(np.diff(clock).tolist(), graphs[1:], betas[:-1], kl)


def row(task: str, seed: int, target: float, steered: Timed, fixed: Timed) -> tuple[str, ...]:
    seconds = np.array(steered.seconds)
    compiles = np.diff([0, *steered.graphs]) > 0
    late = seconds[WARM_UP:]
    kl = np.median(sliding_window_view(np.array(steered.kl), SMOOTHING), axis=1)[WARM_UP - SMOOTHING + 1 :]
    on_target = np.mean((kl > target / BAND) & (kl < target * BAND))
    fixed_seconds = np.mean(fixed.seconds[WARM_UP:])
    return (
        *(task, str(seed), f"{target:g}", str(len(set(steered.betas)))),
        f"{compiles[WARM_UP:].sum()}, {late[compiles[WARM_UP:]].sum():.1f} s",
        *(f"{fixed_seconds:.3f}", f"{late.mean():.3f}", f"{late.mean() / fixed_seconds - 1:+.0%}", f"{on_target:.0%}"),
    )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--task", action="append", choices=TASKS, help="default: both")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for task in options.task or TASKS:
            model = Path(folder, task)
            in_a_new_process(save, task, model)
            fixed = in_a_new_process(timed_run, task, model, 0, options.steps, None)
            target = round(float(np.median(fixed.kl[WARM_UP:])) / 2, 2)  # half the uncontrolled KL
            for seed in range(options.seeds):
                steered = in_a_new_process(timed_run, task, model, seed, options.steps, target)
                rows.append(row(task, seed, target, steered, fixed))
                print(*rows[-1], sep="; ", flush=True)
    header = ("task", "seed", "target", "betas", "late compiles", "s a step, fixed", "steered", "cost", "on target")
    print(table(header, rows))


def in_a_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
