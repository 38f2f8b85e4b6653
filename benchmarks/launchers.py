"""Trains under each launcher twice, with and without `grpo-guard run`, and compares the weights. Linux only.

Each run has 10 steps of the tiny model, and the guarded one has a check that draws random numbers. The saved weights
are compared byte for byte. The exit code is 1 if a run was not guarded, or ended with other weights.
"""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.command_line import new_parser
from grpo_guard._core.text import table
from grpo_guard.demo.tasks import LISTS
from grpo_guard.demo.tiny import SETTINGS, save_model
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader

STEPS = 10
BIN = Path(sys.executable).parent
RUN = [sys.executable, "-m", "grpo_guard", "run"]
REWARDS = ["grpo_guard.demo.tasks.on_topic", "grpo_guard.demo.tasks.four_words"]

SCRIPT = f"""
from pathlib import Path
from grpo_guard.demo.tiny import build_trainer

trainer = build_trainer(Path("../model"), Path("out"), max_steps={STEPS})
trainer.train()
trainer.save_model()
"""
CHECK = """
import random

def noisy(completions, **_):
    return [random.random() for _ in completions]
"""
TRL_CONFIG = SETTINGS | {
    "model_name_or_path": "../model",
    "dataset_name": "../data",
    "reward_funcs": REWARDS,
    "output_dir": "out",
    "max_steps": STEPS,
}
AXOLOTL_CONFIG = {
    "base_model": "../model",
    "rl": "grpo",
    "trl": {"reward_funcs": REWARDS, "num_generations": 8, "max_completion_length": 8, "beta": 0.05, "use_vllm": False},
    "datasets": [{"path": "../data/train.jsonl", "ds_type": "json", "split": "train"}],
    "skip_prepare_dataset": True,
    "dataset_num_proc": 1,
    "sequence_len": 64,
    "micro_batch_size": 32,
    "gradient_accumulation_steps": 1,
    "learning_rate": 0.002,
    "optimizer": "adamw_torch",
    "max_steps": STEPS,
    "seed": 42,
    "bf16": False,
    "output_dir": "out",
}


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def command_of(launcher: str, axolotl: Path | None) -> list[str]:
    local = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    # Without --multi_gpu, accelerate starts several processes only through MPI. The trainer still uses the CPU.
    accelerate = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port"]
    commands = {
        "python": [sys.executable, "../train.py"],
        "trl grpo": [f"{BIN}/trl", "grpo", "--config", "../trl.yaml"],
        "torchrun": [f"{BIN}/torchrun", "--nproc_per_node", "2", *local, "../train.py"],
        "accelerate launch": [f"{BIN}/accelerate", "launch", *accelerate, free_port(), "../train.py"],
        "axolotl train": [f"{axolotl}/bin/axolotl", "train", "../axolotl.yaml"],
    }
    return commands[launcher]


def prepare(folder: Path) -> None:
    save_model(folder / "model")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in LISTS.rows))
    (folder / "train.py").write_text(SCRIPT)
    (folder / "checks.py").write_text(CHECK)
    for name, config in (("trl", TRL_CONFIG), ("axolotl", AXOLOTL_CONFIG)):
        (folder / f"{name}.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()))


def cpu_seconds(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> float:
    folder.mkdir(exist_ok=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(
    launcher: str, folder: Path, environment: Mapping[str, str], axolotl: Path | None
) -> tuple[list[str], bool]:
    """A row of the table, and whether all is as it should be."""
    plain, guarded = folder / f"{launcher} plain", folder / f"{launcher} guarded"
    cpu_seconds(command_of(launcher, axolotl), plain, environment)
    cpu_seconds(
        [*RUN, "--set", "checks=../checks.py:noisy", "--", *command_of(launcher, axolotl)], guarded, environment
    )
    untrained, first, second = (
        (path / "model.safetensors").read_bytes() for path in (folder / "model", plain / "out", guarded / "out")
    )
    (run_dir,) = guarded.glob("reports/run-*")
    reader = RunReader(run_dir)
    steps = sum("noisy" in step.checks for step in reader.read(streams.STEPS))
    rollouts = sum(len(group.rollouts) for round_ in reader.rounds() for group in round_.groups)
    faults = len(reader.info().faults)
    is_identical = first == second != untrained
    row = [launcher, f"{steps} of {STEPS}", str(rollouts), str(faults), "identical" if is_identical else "DIFFERENT"]
    return row, is_identical and steps == STEPS and not faults


def start_up(folder: Path, environment: Mapping[str, str]) -> str:
    """What `run` itself costs, and what it adds to each Python that does not train."""
    pythons = 200
    loop = ["sh", "-c", f'for i in $(seq {pythons}); do "$0" -c pass; done', sys.executable]
    own, plain, hooked = (
        median(cpu_seconds(command, folder, environment) for _ in range(3))
        for command in ([*RUN, "--", "true"], loop, [*RUN, "--", *loop])
    )
    added = 1e3 * (hooked - own - plain) / pythons
    each = 1e3 * plain / pythons
    return f"run takes {own:.2f} s of CPU. A Python starts in {each:.1f} ms, and {added:+.1f} ms under it."


def main() -> int:
    launchers = ["python", "trl grpo", "torchrun", "accelerate launch"]
    parser = new_parser(__doc__)
    parser.add_argument("--only", action="append", choices=[*launchers, "axolotl train"], help="can be repeated")
    parser.add_argument("--axolotl", type=Path, metavar="VENV", help="an environment with Axolotl and grpo-guard")
    chosen = parser.parse_args()
    if chosen.axolotl:
        launchers.append("axolotl train")
    elif "axolotl train" in (chosen.only or ()):
        parser.error("axolotl train needs --axolotl.")

    rows, verdicts = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder)
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
            "HF_HOME": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        for launcher in chosen.only or launchers:
            programs = chosen.axolotl / "bin" if launcher == "axolotl train" else BIN
            path = {"PATH": os.pathsep.join((str(programs), environment["PATH"]))}
            row, is_right = compare(launcher, folder, environment | path, chosen.axolotl)
            print(*row, sep=", ", file=sys.stderr)
            rows.append(row)
            verdicts.append(is_right)
        print(table(("command", "steps guarded", "rollouts stored", "faults", "weights"), rows))
        if not chosen.only:
            print(f"\n{start_up(folder, environment)}")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
