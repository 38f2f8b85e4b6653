"""Has the real library write offline runs, each into a folder of its name under the working directory."""

import math
import traceback
from contextlib import suppress
from pathlib import Path

import wandb

STEPS = 200


def start(name, **config):
    Path(name).mkdir()
    return wandb.init(dir=name, name=name, config=config)


def train(run, steps=STEPS, *, then=None):
    """As verl logs: with `step=`, and a step's row in parts."""
    run.log({"val-core/gsm8k/reward/mean@1": 0.1}, step=0)
    for step in range(1, steps + 1):
        run.log({"critic/score/mean": step / STEPS, "padding": "x" * 300}, step=step)
        run.log({"actor": {"grad_norm": math.nan if step == 5 else 1.0, "kl_loss": 0.01}}, step=step)
        run.log({"histogram": wandb.Histogram([1, 2, 3], num_bins=2)}, step=step)
    if then:
        raise then


def main():
    trainer = {"total_training_steps": STEPS}
    with start("finished", trainer=trainer, api_key="hunter2hunter2") as run:
        run.config.update({"algorithm": {"kl_ctrl": {"kl_coef": 0.001}}, "long": "y" * 100_000})
        train(run)
    with suppress(ValueError), start("crashed", trainer=trainer) as run:
        train(run, 20, then=ValueError("no good"))
    run = start("closed after a crash", trainer=trainer)
    try:
        train(run, 20, then=ValueError("no good"))
    except ValueError:
        traceback.print_exc()
        run.finish(exit_code=0)
    for name, code in (("interrupted", 255), ("exited", 3)):
        run = start(name)
        train(run, 20)
        run.finish(exit_code=code)
    with start("counted") as run:
        for step in range(1, 21):
            run.log({"reward": step / 20})
    with start("own step") as run:
        for step in range(1, 21):
            run.log({"tokens": 5})
            run.log({"reward": step / 20, "global_step": step})
            run.log({"tokens": 7})


if __name__ == "__main__":
    main()
