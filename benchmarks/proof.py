"""Measures proof packs: how often one supports a false claim, and what a million rollouts cost to pack and verify.

The real runs are kept in --cache. Empty that folder after changing the tiny trainer or the guard's records.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.command_line import new_parser, print_parts
from benchmarks.rollouts import measure
from benchmarks.scenarios.idle_loop import GROUP_SIZE, IdleLoop, catch_up
from benchmarks.scenarios.resampled import CONDITIONS, resampled_run
from grpo_guard import guard_loop
from grpo_guard._core.text import table
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format1.schema import RECORDS
from grpo_guard.proof.format2.assessment import assess
from grpo_guard.proof.format2.schema import Terms
from grpo_guard.store import streams
from grpo_guard.store.audits import audit_path
from grpo_guard.store.pack_contents import own_folder
from grpo_guard.store.reader import RunReader

RUNS, STEPS, SEEDS = 200, 100, (1, 2, 3)
LENGTHS = (30, 100, 300)
MILLION = 1_000_000
# Of the million, so many are really played. The run folder is then made of copies of their records.
PLAYED = 10_000
# Rollouts in a round, and characters in a completion. The first has the most text, and the second the most records.
SHAPES = ((1_000, 8_000), (16, 500))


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
    """No finding bears on this claim's status, so the runs' own are left out."""
    evidence = Evidence(own_folder(folder))
    evidence.findings = []
    return assess(evidence, Terms()).claims[0].status == "supported"


def false_support(cache: Path, scratch: Path) -> Iterator[str]:
    """The tiny model trains on two tasks with three seeds each, for 100 steps at a learning rate of 0.

    For each row, 200 runs of 30, 100 or 300 rounds are drawn from those with replacement, and the rows after the first
    also alter what was drawn. The claim "reward improved" should be supported in at most 5% of them.
    """
    real = {
        rate: [real_run(cache, task, rate, seed) for task in ("lists", "counting") for seed in SEEDS]
        for rate in (0.0, 2e-3)
    }
    pools = [list(RunReader(folder / RECORDS).read_as(streams.TRAIN_ROUNDS, dict)) for folder in real[0.0]]
    drawn = scratch / "drawn"
    rows = []
    for condition in CONDITIONS:
        hits = 0
        for number in range(RUNS):
            rounds = LENGTHS[number // len(pools) % len(LENGTHS)]
            resampled_run(drawn / RECORDS, pools[number % len(pools)], rounds, Random(number), condition)
            hits += supported(drawn)
        rows.append((condition, f"{hits} of {RUNS} ({hits / RUNS:.1%})"))
    yield table(("runs that do not learn", '"reward improved" is supported'), rows)
    for rate, folders in real.items():
        yield f"Real runs at a learning rate of {rate:g}: {sum(map(supported, folders))} of {len(folders)}."


def million(_: Path, scratch: Path) -> Iterator[str]:
    """`proof` and `verify` with their defaults, on a run folder of a million rollouts.

    A guarded loop with default settings plays 10,000 of them. Its records and audits are then repeated under later
    step numbers, which gives a real run's sizes, since a pack holds nothing of `rollouts/`.
    """
    rows = []
    for rollouts, characters in SHAPES:
        run = _played(scratch / f"reports-{rollouts}", rollouts, characters)
        _repeat(run, MILLION // PLAYED)
        pack = scratch / "pack"
        packing = measure([sys.executable, "-m", "grpo_guard", "proof", run, "--out", pack])
        verifying = measure([sys.executable, "-m", "grpo_guard", "verify", pack])
        files = [path.stat().st_size for path in pack.rglob("*") if path.is_file()]
        held = json.loads((pack / "claims.json").read_text())["rollouts"]
        costs = [f"{each.cpu_seconds:.0f} s, {each.peak_megabytes:.0f} MB" for each in (packing, verifying)]
        size = f"{sum(files) / 1e6:,.0f} MB in {len(files):,} files"
        rows.append((f"{held:,}", f"{rollouts:,}", f"{characters:,}", size, *costs, verifying.first_word))
        shutil.rmtree(pack)
        shutil.rmtree(run)
    header = ("rollouts", "a round", "characters", "pack", "`proof`, CPU and peak", "`verify`", "result")
    yield table(header, rows)


def _played(reports: Path, rollouts: int, characters: int) -> Path:
    steps = PLAYED // rollouts
    with guard_loop(loop := IdleLoop(characters=characters), max_steps=steps, reports_dir=reports) as run:
        for _, metrics in zip(range(steps), loop.metrics(), strict=False):
            loop.advance(run, {"kl": metrics["kl"], "entropy": metrics["entropy"]}, rollouts // GROUP_SIZE)
            catch_up(run)
    return Path(str(run.run_dir))


def _repeat(run: Path, times: int) -> None:
    """Make a run of one round a step so many times as long."""
    info = json.loads((run / streams.RUN.file).read_text())
    steps = info["step"]

    def later(row: dict[str, Any], shift: int) -> dict[str, Any]:
        counters = row.keys() & {"step", "index", "global_step", "batch_index", "round_index"}
        return row | {name: row[name] + shift for name in counters if row[name] is not None}

    for stream in (streams.STEPS, streams.TRAIN_ROUNDS, streams.BATCH_METRICS, streams.STABILITY):
        rows = list(RunReader(run).read_as(stream, dict))
        with (run / stream.file).open("a") as file:
            for shift in range(steps, times * steps, steps):
                file.writelines(json.dumps(later(row, shift)) + "\n" for row in rows)
    for path in RunReader(run).audit_files():
        audit = json.loads(path.read_text())
        for shift in range(steps, times * steps, steps):
            samples = [later(sample, shift) | {"id": f"{sample['id']}-{shift}"} for sample in audit["samples"]]
            copy = later(audit, shift) | {"samples": samples}
            audit_path(path.parent, audit["batch_index"] + shift).write_text(json.dumps(copy, indent=2))
    (run / streams.RUN.file).write_text(json.dumps(info | {"step": times * steps, "max_steps": times * steps}))


def main() -> None:
    parser = new_parser(__doc__, (false_support, million))
    parser.add_argument("--cache", type=Path, default=Path("outputs/benchmark-proof"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_parts(options.only, options.cache, Path(scratch))


if __name__ == "__main__":
    main()
