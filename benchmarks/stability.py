"""Measures KL control, stopping and rollback on real runs of the tiny trainer, for docs/evidence.md. About an hour.

Finished runs are kept in --cache, so the benchmark can be interrupted. Empty that folder after changing the code.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.command_line import new_parser, print_parts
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

# A stop without a fault is rare, so it takes more seeds to see one.
FAULT_FREE_SEEDS = range(40)


@dataclass(frozen=True)
class Bench:
    """What each part is given."""

    runs: Callable[[Iterable[Trial]], list[Outcome]]
    seeds: range
    plot: Path


def steered(setting: tuple[str, float, float], rule: str, seeds: range) -> list[Trial]:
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


def control(bench: Bench) -> Iterator[str]:
    """How each rule holds KL, from a beta of 0.05. It also draws --plot.

    "On target" is the share of steps 101 to 250 at which the median KL of the last 9 steps is within a factor of 1.5 of
    the target. The steps that a stop cut off count as misses. Reward is the mean of the last 30 steps. The counting
    task's target is half its uncontrolled KL.
    """
    rows = []
    for setting in SETTINGS:
        for rule in RULES:
            outcomes = bench.runs(steered(setting, rule, bench.seeds))
            shares = [share_on_target(outcome, setting[1]) for outcome in outcomes]
            stops = "n/a" if rule == "fixed" else str(sum(bool(outcome.steps_of("stop")) for outcome in outcomes))
            kl = np.median([np.median(np.array(outcome.kl[-(STEPS - SETTLED) :])) for outcome in outcomes])
            reward = np.mean([final_reward(outcome) for outcome in outcomes])
            figures = (f"{np.mean(shares):.1%}", f"{min(shares):.0%}", f"{kl:.2f}", f"{reward:.2f}", stops)
            rows.append((*map(str, setting), rule, *figures))
    header = ("task", "target", "learning rate", "rule", "on target", "worst seed", "median KL", "reward", "stops")
    yield table(header, rows)
    plot(bench)


def stops(bench: Bench) -> Iterator[str]:
    """How soon a blow-up is stopped.

    From step 105 the learning rate is a hundredfold for three steps, or the weights get Gaussian noise, or the learning
    rate is thirtyfold for good. In the slow blow-up it grows by 5% a step.
    """
    rows = []
    for fault, logging_steps, steps in STOPS:
        config = {"max_steps": FAULT_STEP + steps, "logging_steps": logging_steps}
        outcomes = bench.runs(Trial("lists", seed, config, {"target_kl": TARGET}, fault) for seed in bench.seeds)
        delays = [step - FAULT_STEP for outcome in outcomes for step in outcome.steps_of("stop")]
        span = f"{min(delays)} to {max(delays)}" if delays else "n/a"
        rows.append((fault, str(logging_steps), f"{len(delays)} of {len(outcomes)}", span))
    yield table(("fault", "logging_steps", "stopped", "steps after the fault"), rows)


def rollbacks(bench: Bench) -> Iterator[str]:
    """A hundredfold learning rate for three steps, or negated rewards for ten, against the same seed without the fault.

    The guarded runs hold KL at 0.4, which is why their reward is lower.
    """
    rows = []
    for name, guard in (("rollback", {"target_kl": TARGET, "rollback": True}), ("unguarded", None)):
        healthy = bench.runs(Trial("lists", seed, CHECKPOINTS, guard) for seed in bench.seeds)
        for fault in (None, "learning rate", "corrupt rewards"):
            outcomes = bench.runs(Trial("lists", seed, CHECKPOINTS, guard, fault) for seed in bench.seeds)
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
    yield table(("run", "fault", "within 10%", "reward", "worst seed", "rollbacks", "stops"), rows)


def fault_free(bench: Bench) -> Iterator[str]:
    """The PI rule on 40 seeds of the counting task, and how each run that is stopped would have gone otherwise."""
    setting = SETTINGS[-1]
    trials = steered(setting, "pi", FAULT_FREE_SEEDS)
    rows = []
    for change in (None, "the PI rule of 0.1"):
        outcomes = bench.runs(replace(trial, change=change) for trial in trials)
        stopped = sum(bool(outcome.steps_of("stop")) for outcome in outcomes)
        on_target = np.mean([share_on_target(outcome, setting[1]) for outcome in outcomes])
        reward = np.mean([final_reward(outcome) for outcome in outcomes])
        rows.append((change or "the default", f"{stopped} of {len(trials)}", f"{on_target:.1%}", f"{reward:.2f}"))
    yield table(("rule", "stopped", "on target", "reward"), rows)

    details = []
    for trial, outcome in zip(trials, bench.runs(trials), strict=True):
        for step in outcome.steps_of("stop"):
            others = bench.runs([replace(trial, change="no stop"), replace(trial, guard=None)])
            details.append([str(trial.seed), str(step), *(f"{final_reward(other):.2f}" for other in others)])
    yield table(("seed", "stopped at", "final reward with no stop", "unguarded"), details)


def plot(bench: Bench) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    grid = figure.subplots(len(RULES), len(SETTINGS), sharex=True, sharey=True)
    for column, setting in enumerate(SETTINGS):
        grid[0, column].set_title("{}, target {}, lr {}".format(*setting), fontsize=10)
        grid[-1, column].set_xlabel("step")
        for axes, rule in zip(grid[:, column], RULES, strict=True):
            axes.axhspan(setting[1] / BAND, setting[1] * BAND, color="#2a9d6f", alpha=0.2, linewidth=0)
            for kl in map(smoothed_kl, bench.runs(steered(setting, rule, bench.seeds))):
                axes.plot(np.arange(len(kl)) + SMOOTHING, kl, color="#1f6fb2", linewidth=0.6, alpha=0.6)
            axes.set(yscale="log", ylim=(0.03, 2), ylabel=f"{rule}: smoothed KL" if column == 0 else "")
    figure.savefig(bench.plot, dpi=85)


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
    parser = new_parser(__doc__, (stops, rollbacks, control, fault_free))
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

        print_parts(options.only, Bench(runs, range(options.seeds), options.plot))


if __name__ == "__main__":
    main()
