"""Measures how often a pack supports "reward improved". Prints the table of docs/evidence.md.

The real runs are kept in --cache. Empty that folder after changing the tiny trainer or the guard's records.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.scenarios.resampled import CONDITIONS, resampled_run
from grpo_guard._core.text import table
from grpo_guard.proof.format1.assessment import assess
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format1.schema import RECORDS, Terms
from grpo_guard.store import streams
from grpo_guard.store.pack_contents import own_folder
from grpo_guard.store.reader import RunReader

RUNS, STEPS, SEEDS = 200, 100, (1, 2, 3)
LENGTHS = (30, 100, 300)


def real_run(cache: Path, task: str, learning_rate: float, seed: int) -> Path:
    folder = cache / f"{task}-{learning_rate:g}-{seed}"
    if not folder.exists():
        import transformers

        from benchmarks.scenarios.trials import TASKS
        from grpo_guard import guard
        from grpo_guard.demo.tiny import build_trainer, save_model

        transformers.logging.disable_progress_bar()
        model = cache / task if (cache / task).exists() else save_model(cache / task, TASKS[task])
        settings: dict[str, Any] = {"max_steps": STEPS, "learning_rate": learning_rate, "seed": seed}
        trainer = build_trainer(model, cache / "out", task=TASKS[task], **settings)
        handle = guard(trainer, reports_dir=cache / "reports")
        trainer.train()
        shutil.copytree(str(handle.run_dir), folder / RECORDS)
    return folder


def supported(folder: Path) -> bool:
    return assess(Evidence(own_folder(folder)), Terms()).claims[0].status == "supported"


def false_support(still: list[Path], scratch: Path) -> str:
    pools = [list(RunReader(folder / RECORDS).read_as(streams.TRAIN_ROUNDS, dict)) for folder in still]
    rows = []
    for condition in CONDITIONS:
        hits = 0
        for number in range(RUNS):
            rounds = LENGTHS[number // len(pools) % len(LENGTHS)]
            resampled_run(scratch / RECORDS, pools[number % len(pools)], rounds, Random(number), condition)
            hits += supported(scratch)
        rows.append((condition, f"{hits} of {RUNS} ({hits / RUNS:.1%})"))
    return table(("runs that do not learn", '"reward improved" is supported'), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("outputs/benchmark-proof"))
    options = parser.parse_args()
    real = {
        rate: [real_run(options.cache, task, rate, seed) for task in ("lists", "counting") for seed in SEEDS]
        for rate in (0.0, 2e-3)
    }
    with tempfile.TemporaryDirectory() as scratch:
        print(false_support(real[0.0], Path(scratch)))
        for rate, folders in real.items():
            print(f"Real runs at a learning rate of {rate:g}: {sum(map(supported, folders))} of {len(folders)}.")


if __name__ == "__main__":
    main()
