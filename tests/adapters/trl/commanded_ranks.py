"""Trains on two ranks, commands them from the command line, kills them, and resumes. Run it as a module."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import torch

from grpo_guard import guard
from grpo_guard.demo.tasks import LISTS
from grpo_guard.demo.tiny import build_trainer
from grpo_guard.run.analysis import link
from tests.adapters.trl.support import At

EVERY_STEP = range(100)
DROPPED = [row["prompt"] for row in LISTS.rows[::2]]
# Each is sent as the step of its key begins.
FIRST_ATTEMPT = {
    2: "set learning_rate=1e-3 beta=0.2",
    4: "save",
    6: "set weight.second=0.25",
    8: "drop-prompts dropped.txt",
    10: "rollback",
    12: "set learning_rate=5e-4 target_kl=0.05",
}
KILLED_AT = 14
SECOND_ATTEMPT = {14: "stop"}
PATIENCE_SECONDS = 240


def wait_until(condition, processes=()):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.is_alive() for process in processes)
        time.sleep(0.02)


def train(model, rank, port, attempt, commands):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=socket.if_nameindex()[0][1])
    link._FAILED_STARTS = 0  # analysis on a thread, which dies with its rank
    # On a resume, transformers 4 loads the optimizer onto "cpu:0", which torch does not know.
    torch.serialization.register_package(9, lambda storage: None, lambda storage, location: storage)
    prompts_seen = []

    def first(prompts, completions, **_):
        prompts_seen[:] = prompts
        return [float(len(set(completion.split()))) for completion in completions]

    def second(completions, **_):
        return [float(len(completion) % 3) for completion in completions]

    # With 12 rollouts a rank, one group of 8 spans the two.
    trainer = build_trainer(Path(model), Path("out"), rewards=[first, second], per_device_train_batch_size=12)
    handle = guard(trainer)

    def begin(model):
        step = trainer.state.global_step + 1
        if rank == 1:  # as on a node that does not share the disk
            mock.patch("torch.load", side_effect=FileNotFoundError).start()
        elif step in commands or step == KILLED_AT:
            earlier = set(handle.run_dir.glob("*.command"))
            Path(f"{attempt}-reached-{step}").touch()
            wait_until(lambda: set(handle.run_dir.glob("*.command")) - earlier)

    def note(model):
        moments = [state["exp_avg"].double().sum().item() for state in trainer.optimizer.state.values()]
        row = {
            "step": trainer.state.global_step + 1,
            "learning_rate": trainer.optimizer.param_groups[0]["lr"],
            "beta": trainer.beta,
            "weights": trainer.reward_weights.tolist(),
            "model": [sum(parameter.double().sum().item() for parameter in model.parameters()), sum(moments)],
            "prompts": prompts_seen,
        }
        with Path(f"{attempt}-rank{rank}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    trainer.add_callback(At("on_step_begin", EVERY_STEP, begin))
    trainer.add_callback(At("on_pre_optimizer_step", EVERY_STEP, note))
    trainer.train(resume_from_checkpoint=attempt == "second")


def control(words):
    command = [sys.executable, "-m", "grpo_guard", "control", "reports", *words.split()]
    subprocess.run(command, check=True)


def run_attempt(model, attempt, commands):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")  # so that torch and TRL are imported once
    ranks = [context.Process(target=train, args=(model, rank, port, attempt, commands)) for rank in range(2)]
    for process in ranks:
        process.start()
    try:
        for step, words in commands.items():
            wait_until(Path(f"{attempt}-reached-{step}").exists, ranks)
            control(words)
        if attempt == "first":
            wait_until(Path(f"{attempt}-reached-{KILLED_AT}").exists, ranks)
            return
        for process in ranks:
            process.join(PATIENCE_SECONDS)
            assert process.exitcode == 0
    finally:
        for process in ranks:
            process.kill()
            process.join()


if __name__ == "__main__":
    Path("dropped.txt").write_text("\n".join(DROPPED))
    run_attempt(sys.argv[1], "first", FIRST_ATTEMPT)
    control("stop --wait 0")  # run.json still says that it is running
    run_attempt(sys.argv[1], "second", SECOND_ATTEMPT)
