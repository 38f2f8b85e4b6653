"""Measures KL control, stopping and rollback on real runs of the tiny trainer. Prints the tables of docs/evidence.md.

Finished runs are kept in --cache, so the benchmark can be interrupted. Empty that folder after changing the code.
"""

import argparse
import hashlib
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.scenarios.trials import FAULT_STEP, TASKS, Outcome, Trial, run_trial
from grpo_guard._core.text import table
from grpo_guard.demo.tiny import save_model
from grpo_guard.store.files import parse, read_json, write_json

STEPS, SETTLED, SMOOTHING, BAND = 250, 100, 9, 1.5
# Task, target KL, learning rate. The gains were chosen without the counting task, and on seeds from 100 up.
SETTINGS = [("lists", target, rate) for target in (0.15, 0.4) for rate in (1e-3, 3e-3)] + [("counting", 0.4, 2e-3)]
RULES = ("pi", "proportional", "band", "fixed")
TARGET = 0.4
# Fault, logging_steps, and how many steps the run would go on after it.
STOPS = [
    ("learning rate", 1, 30),
    ("learning rate", 10, 30),
    ("weight noise", 1, 30),
    ("weight noise", 10, 30),
    ("lasting learning rate", 1, 30),
    ("slow blow-up", 1, 145),
]
CHECKPOINTS = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 20, "save_total_limit": 1}

Runs = Callable[[Iterable[Trial]], list[Outcome]]


def control(setting: tuple[str, float, float], rule: str, seeds: range) -> list[Trial]:
    task, target, rate = setting
    guard = None if rule == "fixed" else {"target_kl": target, "controller": rule}
    return [Trial(task, seed, {"max_steps": STEPS, "learning_rate": rate}, guard) for seed in seeds]


def smoothed_kl(outcome: Outcome) -> np.ndarray:
    """The median of the last SMOOTHING steps, from step SMOOTHING on."""
    return np.asarray(np.median(sliding_window_view(np.array(outcome.kl), SMOOTHING), axis=1))


def share_on_target(outcome: Outcome, target: float) -> float:
    kl = smoothed_kl(outcome)[SETTLED - SMOOTHING + 1 :]
    return float(np.sum((kl > target / BAND) & (kl < target * BAND)) / (STEPS - SETTLED))


def final_reward(outcome: Outcome) -> float:
    return float(np.mean(outcome.reward[-30:]))


def control_table(runs: Runs, seeds: range) -> str:
    rows = []
    for setting in SETTINGS:
        for rule in RULES:
            outcomes = runs(control(setting, rule, seeds))
            shares = [share_on_target(outcome, setting[1]) for outcome in outcomes]
            stops = "n/a" if rule == "fixed" else str(sum(bool(outcome.steps_of("stop")) for outcome in outcomes))
            kl = np.median([np.median(np.array(outcome.kl[-(STEPS - SETTLED) :])) for outcome in outcomes])
            reward = np.mean([final_reward(outcome) for outcome in outcomes])
            figures = (f"{np.mean(shares):.1%}", f"{min(shares):.0%}", f"{kl:.2f}", f"{reward:.2f}", stops)
            rows.append((*map(str, setting), rule, *figures))
    header = ("task", "target", "learning rate", "rule", "on target", "worst seed", "median KL", "reward", "stops")
    return table(header, rows)


def stop_table(runs: Runs, seeds: range) -> str:
    rows = []
    for fault, logging_steps, steps in STOPS:
        config = {"max_steps": FAULT_STEP + steps, "logging_steps": logging_steps}
        outcomes = runs(Trial("lists", seed, config, {"target_kl": TARGET}, fault) for seed in seeds)
        delays = [step - FAULT_STEP for outcome in outcomes for step in outcome.steps_of("stop")]
        span = f"{min(delays)} to {max(delays)}" if delays else "n/a"
        rows.append((fault, str(logging_steps), f"{len(delays)} of {len(outcomes)}", span))
    return table(("fault", "logging_steps", "stopped", "steps after the fault"), rows)


def rollback_table(runs: Runs, seeds: range) -> str:
    rows = []
    for name, guard in (("rollback", {"target_kl": TARGET, "rollback": True}), ("unguarded", None)):
        healthy = runs(Trial("lists", seed, CHECKPOINTS, guard) for seed in seeds)
        for fault in (None, "learning rate", "corrupt rewards"):
            outcomes = runs(Trial("lists", seed, CHECKPOINTS, guard, fault) for seed in seeds)
            ratios = [final_reward(hit) / final_reward(spared) for hit, spared in zip(outcomes, healthy, strict=True)]
            recovered = sum(ratio >= 0.9 and len(o.reward) == STEPS for ratio, o in zip(ratios, outcomes, strict=True))
            rows.append(
                (
                    name,
                    fault or "none",
                    f"{recovered} of {len(outcomes)}" if fault else "",
                    f"{np.mean([final_reward(outcome) for outcome in outcomes]):.2f}",
                    f"{min(ratios):.0%}" if fault else "",
                    *(str(sum(len(outcome.steps_of(kind)) for outcome in outcomes)) for kind in ("rollback", "stop")),
                )
            )
    return table(("run", "fault", "within 10%", "reward", "worst seed", "rollbacks", "stops"), rows)


def plot(runs: Runs, seeds: range, path: Path) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    grid = figure.subplots(len(RULES), len(SETTINGS), sharex=True, sharey=True)
    for column, setting in enumerate(SETTINGS):
        grid[0, column].set_title("{}, target {}, lr {}".format(*setting), fontsize=10)
        grid[-1, column].set_xlabel("step")
        for axes, rule in zip(grid[:, column], RULES, strict=True):
            axes.axhspan(setting[1] / BAND, setting[1] * BAND, color="#2a9d6f", alpha=0.2, linewidth=0)
            for kl in map(smoothed_kl, runs(control(setting, rule, seeds))):
                axes.plot(np.arange(len(kl)) + SMOOTHING, kl, color="#1f6fb2", linewidth=0.6, alpha=0.6)
            axes.set(yscale="log", ylim=(0.03, 2), ylabel=f"{rule}: smoothed KL" if column == 0 else "")
    figure.savefig(path, dpi=85)


def quiet() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    logging.getLogger("grpo_guard").setLevel(logging.ERROR)


def cached_run(trial: Trial, cache: Path) -> Outcome:
    path = cache / f"{hashlib.sha256(repr(trial).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        write_json(path, run_trial(trial, cache / trial.task))
    return parse(Outcome, read_json(path), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path("outputs/benchmark_stability"))
    parser.add_argument("--plot", type=Path, default=Path("docs/images/kl-control.png"))
    options = parser.parse_args()
    quiet()
    for name, task in TASKS.items():
        if not (options.cache / name).exists():
            save_model(options.cache / name, task)
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), initializer=quiet) as pool:

        def runs(trials: Iterable[Trial]) -> list[Outcome]:
            return [future.result() for future in [pool.submit(cached_run, trial, options.cache) for trial in trials]]

        for make_table in (stop_table, rollback_table, control_table):
            print(make_table(runs, range(options.seeds)), end="\n\n", flush=True)
        plot(runs, range(options.seeds), options.plot)


if __name__ == "__main__":
    main()
