#!/usr/bin/env python3
"""Checks the guard on one CUDA device, in fp32, bf16 and fp16, and measures its cost there. It downloads nothing.

Use a Python that has grpo-guard[train]. The exit code is 1 if a check fails, and 2 if there is no device.
`--device cpu` runs the same checks without one. That tests this script, and says nothing about GPUs.
"""

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from torch.nn import Module
from torch.optim import Optimizer

from grpo_guard import compare_held_out, diagnose, guard
from grpo_guard.demo.tasks import LISTS
from grpo_guard.demo.tiny import build_trainer, save_model
from grpo_guard.run.handle import GuardHandle
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader

Tensors = Mapping[object, torch.Tensor]

PRECISIONS = {"fp32": "no", "bf16": "bf16", "fp16": "fp16"}  # with accelerate's name for each
# By then fp16's loss scaler has found its scale, and no longer skips steps by itself.
SETTLED_STEP = 12
COST_STEPS = 30
COST_PAIRS = 3


class Failure(Exception):
    """A promise of the guard does not hold."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


@dataclass(frozen=True)
class Bench:
    """Makes the trainers of one check."""

    device: str
    precision: str
    model: Path
    folder: Path

    def trainer(
        self, *callbacks: object, arguments: Mapping[str, object] | None = None, **settings: Any
    ) -> trl.GRPOTrainer:
        torch.manual_seed(0)  # for an adapter's first weights
        trainer = build_trainer(
            self.model,
            self.folder / "out",
            trainer_arguments={"callbacks": list(callbacks), **(arguments or {})},
            use_cpu=self.device == "cpu",
            bf16=self.precision == "bf16",
            fp16=self.precision == "fp16",
            logging_steps=1,
            **settings,
        )
        found = (trainer.model.device.type, trainer.accelerator.mixed_precision)
        require(found == (self.device, PRECISIONS[self.precision]), f"The trainer runs on {found}.")
        return trainer

    def guard(self, trainer: object, **settings: Any) -> GuardHandle:
        return guard(trainer, reports_dir=self.folder / "reports", keep_text=True, **settings)


class At(transformers.TrainerCallback):
    """Calls `act(step, model, optimizer)` at one event of the given steps."""

    def __init__(self, event: str, steps: Collection[int], act: Callable[[int, Module, Optimizer], object]) -> None:
        def call(
            args: object,
            state: transformers.TrainerState,
            control: object,
            model: Module,
            optimizer: Optimizer,
            **_: object,
        ) -> None:
            step = state.global_step if event == "on_step_end" else state.global_step + 1
            if step in steps:
                act(step, model, optimizer)

        setattr(self, event, call)


def weights(model: Module) -> Tensors:
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def weights_and_moments(model: Module, optimizer: Optimizer) -> Tensors:
    tensors = dict(weights(model))
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {(index, name): value.clone() for name, value in moments.items()}
    return tensors


def same(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def poison_gradient(step: int, model: Module, optimizer: Optimizer) -> None:
    next(model.parameters()).grad.view(-1)[0] = float("nan")


def folder_of(run: GuardHandle) -> RunReader:
    """The folder of a run that finished with no fault of the guard."""
    require(run.status == "finished", f"The run {run.status}: {run.end_reason}")
    assert run.run_dir is not None
    reader = RunReader(run.run_dir)
    require(not reader.info().faults, f"The guard had faults: {reader.info().faults}")
    return reader


def identical_weights(bench: Bench, arguments: Callable[[], dict[str, object]] = dict) -> str:
    """A guarded run ends with the unguarded one's weights, and its metrics are TRL's."""

    def random_check(completions: list[str], **_: object) -> object:
        return torch.rand(len(completions), device=bench.device).tolist()

    plain = bench.trainer(max_steps=SETTLED_STEP, arguments=arguments())
    untrained = weights(plain.model)
    plain.train()
    guarded = bench.trainer(max_steps=SETTLED_STEP, arguments=arguments())
    evaluate = {"every_n_steps": 3, "eval_fn": lambda step: {"luck": torch.rand((), device=bench.device)}}
    run = bench.guard(guarded, checks=[random_check], evaluate=evaluate, rollback="memory")
    guarded.train()

    steps = list(folder_of(run).read(streams.STEPS))
    require(not same(weights(plain.model), untrained), "The unguarded run changed no weight.")
    require(same(weights(guarded.model), weights(plain.model)), "The guarded run ended with other weights.")
    logged = [row for row in plain.state.log_history if "loss" in row]
    for step, row in zip(steps, logged, strict=True):
        for name in ("reward", "kl", "entropy"):
            require(abs(getattr(step, name) - row[name]) < 1e-5, f"At step {step.step}, {name} is not TRL's.")
    return "bit-identical, with checks and evals that draw on the device"


def identical_weights_with_lora(bench: Bench) -> str:
    return identical_weights(bench, lambda: {"peft_config": LoraConfig(task_type="CAUSAL_LM")})


def vetoed_steps(bench: Bench, accident: At) -> list[int]:
    """Train through an accident at SETTLED_STEP, which must change neither the weights nor Adam's moments."""
    seen: dict[int, Tensors] = {}
    last = SETTLED_STEP + 3
    recorder = At("on_step_end", range(last + 1), lambda step, *state: seen.update({step: weights_and_moments(*state)}))
    trainer = bench.trainer(accident, recorder, max_steps=last)
    run = bench.guard(trainer)
    trainer.train()
    require(same(seen[SETTLED_STEP - 1], seen[SETTLED_STEP]), "The bad step changed weights or moments.")
    require(not same(seen[SETTLED_STEP], seen[last]), "Training did not go on after the bad step.")
    return [action.step for action in folder_of(run).read(streams.ACTIONS) if action.kind == "veto"]


def veto(bench: Bench) -> str:
    """A NaN gradient just before the optimizer changes nothing."""
    vetoes = vetoed_steps(bench, At("on_pre_optimizer_step", [SETTLED_STEP], poison_gradient))
    require(vetoes == [SETTLED_STEP], f"The vetoes were at steps {vetoes}.")
    return "a NaN just before the optimizer is refused"


def overflow(bench: Bench) -> str:
    """An overflow in the backward pass is refused, or in fp16 is left to the loss scaler."""

    def overflow_once(step: int, model: Module, optimizer: Optimizer) -> None:
        def hook(gradient: torch.Tensor) -> torch.Tensor:
            handle.remove()
            return torch.full_like(gradient, float("inf"))

        handle = next(model.parameters()).register_hook(hook)

    vetoes = vetoed_steps(bench, At("on_step_begin", [SETTLED_STEP], overflow_once))
    if bench.precision == "fp16":
        require(not vetoes, f"The guard vetoed steps {vetoes}, which are the loss scaler's to skip.")
        return "an overflow in backward is left to the loss scaler"
    require(vetoes == [SETTLED_STEP], f"The vetoes were at steps {vetoes}.")
    return "an overflow in backward is refused"


def rollback(bench: Bench, source: str) -> str:
    """Repeated vetoes bring back the weights and moments of an earlier step, from "memory" or a "checkpoint"."""
    after: dict[int, Tensors] = {}  # as the next step begins, and so after a rollback
    recorder = At(
        "on_step_begin", range(33), lambda step, *state: after.update({step - 1: weights_and_moments(*state)})
    )
    accident = At("on_pre_optimizer_step", range(24, 29), poison_gradient)
    trainer = bench.trainer(accident, recorder, max_steps=32, save_strategy="steps", save_steps=10)
    run = bench.guard(trainer, rollback=source, target_kl=0.1)
    trainer.train()

    folder = folder_of(run)
    rollbacks = [(found.step, found.rolled_back_to) for found in folder.read(streams.POSTMORTEMS)]
    require([step for step, _ in rollbacks] == [28], f"It rolled back as (at, to): {rollbacks}.")
    target = rollbacks[0][1]
    require(target is not None and same(after[28], after[target]), f"The state is not that of step {target}.")
    require(not same(after[28], after[27]) and not same(after[28], after[31]), "The weights stood still.")
    require(diagnose(folder.folder).verdict == run.verdict, "The stored run has another verdict.")
    return f"weights and moments went from step 28 back to step {target}"


def resume(bench: Bench) -> str:
    """A resumed run goes on in its folder, with the beta that steering had reached."""

    def betas(checkpoint: str | None) -> tuple[Path, list[float | None]]:
        trainer = bench.trainer(max_steps=12, save_strategy="steps", save_steps=8)
        run = bench.guard(trainer, target_kl=0.02)
        trainer.train(resume_from_checkpoint=checkpoint)
        folder = folder_of(run)
        return folder.folder, [step.beta for step in folder.read(streams.STEPS)]

    folder, whole = betas(None)
    resumed_folder, resumed = betas(str(bench.folder / "out/checkpoint-8"))
    require(whole[8] != whole[0], "Beta was not steered.")
    require((resumed_folder, len(resumed)) == (folder, 12), "The resumed run did not go on in its folder.")
    require(resumed[:9] == whole[:9], "The resumed run began with another beta.")
    return "steering goes on where it was"


def held_out(bench: Bench) -> str:
    """`compare_held_out` samples both models on the device."""
    trainer = bench.trainer(max_steps=3, arguments={"train_dataset": Dataset.from_list(list(LISTS.rows[::2]))})
    run = bench.guard(trainer)
    with compare_held_out(trainer, LISTS.rows[1::2], samples=2):
        trainer.train()
    (comparison,) = folder_of(run).read(streams.COMPARISONS)
    require(comparison["error"] is None, f"The comparison failed: {comparison['error']}")
    require(len(comparison["trained"]) == len(LISTS.rows[1::2]), "Some prompts were not scored.")
    return "both models were sampled"


def step_time_and_memory(bench: Bench, *, is_guarded: bool) -> tuple[float, float]:
    """A run's median step in milliseconds, and the device memory in MB that it took at its peak."""
    is_cuda = bench.device == "cuda"
    ends = []

    def note_time(*_: object) -> None:
        if is_cuda:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    gc.collect()
    trainer = bench.trainer(At("on_step_end", range(COST_STEPS + 1), note_time), max_steps=COST_STEPS)
    run = bench.guard(trainer) if is_guarded else None
    before = 0
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    trainer.train()
    if run:
        folder_of(run)
    peak = torch.cuda.max_memory_allocated() - before if is_cuda else 0
    return 1e3 * median(later - earlier for earlier, later in pairwise(ends)), peak / 1e6


def cost(bench: Bench) -> str:
    """A measurement, with no limit to pass. The model is tiny, so read the milliseconds and not their share."""
    plain, guarded = [], []
    for _ in range(COST_PAIRS):
        plain.append(step_time_and_memory(bench, is_guarded=False))
        guarded.append(step_time_and_memory(bench, is_guarded=True))
    plain_ms, plain_mb = map(median, zip(*plain, strict=True))
    guarded_ms, guarded_mb = map(median, zip(*guarded, strict=True))
    memory = f", and {guarded_mb - plain_mb:+.1f} MB of device memory" if bench.device == "cuda" else ""
    return f"{guarded_ms - plain_ms:+.1f} ms on a step of {plain_ms:.1f} ms{memory}"


CHECKS: dict[str, Callable[[Bench], str]] = {
    "weights": identical_weights,
    "weights-lora": identical_weights_with_lora,
    "veto": veto,
    "overflow": overflow,
    "rollback-memory": lambda bench: rollback(bench, "memory"),
    "rollback-checkpoint": lambda bench: rollback(bench, "checkpoint"),
    "resume": resume,
    "held-out": held_out,
    "cost": cost,
}


def passes(name: str, bench: Bench) -> bool:
    """Run one check, and print its line."""
    label = f"{bench.precision}  {name:<20}"
    try:
        print(f"{label} ok      {CHECKS[name](bench)}", flush=True)
    except Exception as error:  # noqa: BLE001
        if not isinstance(error, Failure):
            traceback.print_exc()
        print(f"{label} FAILED  {error}", flush=True)
        return False
    return True


def unsupported(device: str, precision: str) -> str | None:
    """Why this precision cannot be checked on this device, or None if it can."""
    if precision == "fp16" and device == "cpu":
        return "it needs a GPU"
    if precision == "bf16" and device == "cuda" and not torch.cuda.is_bf16_supported():
        return "this device lacks it"
    return None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="default: all; can be repeated")
    parser.add_argument("--check", action="append", choices=CHECKS, help="default: all; can be repeated")
    chosen = parser.parse_args(argv)
    hardware = "a CPU"
    if chosen.device == "cuda":
        # Given several devices, the trainer would use them all. Both variables are read when CUDA is first used.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if not torch.cuda.is_available():
            parser.error("There is no CUDA device. --device cpu runs the same checks without one.")
        torch.use_deterministic_algorithms(True, warn_only=True)  # or two unguarded runs would differ too
        hardware = torch.cuda.get_device_name()
    print(f"On {hardware}: torch {torch.__version__}, transformers {transformers.__version__}, TRL {trl.__version__}")

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"))
        for precision in dict.fromkeys(chosen.precision or PRECISIONS):
            obstacle = unsupported(chosen.device, precision)
            if obstacle:
                print(f"{precision}  not run, as {obstacle}")
                continue
            for name in dict.fromkeys(chosen.check or CHECKS):
                results.append(passes(name, Bench(chosen.device, precision, model, Path(scratch, precision, name))))
    print(f"{sum(results)} of {len(results)} passed.")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    logging.getLogger("grpo_guard").setLevel(logging.ERROR)  # the accidents are on purpose, and a fault fails its check
    sys.exit(main())
