"""A training script that knows nothing of `run`. Its arguments are the model's folder and the parts to play."""

import os
import random
import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments
from trl import GRPOTrainer

from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.support import generated_copy

MODEL = Path(sys.argv[1])


def in_the_script(completions, **_):
    return [random.random() for _ in completions]


def make(name, **settings):
    return build_trainer(MODEL, Path(name), **({"max_steps": 2} | settings))


def plain():
    trainer = make("plain", max_steps=4)
    Path("elsewhere").mkdir(exist_ok=True)
    os.chdir("elsewhere")
    trainer.train()
    torch.save(trainer.model.state_dict(), f"weights-{trainer.args.process_index}.pt")


def subclass():
    class Own(GRPOTrainer):
        def train(self):
            print("own train")
            return super().train()

    trainer = make("subclass", trainer_class=Own)
    train = trainer.train
    train()
    train()


def wrapped_copy():
    """As under Unsloth: a generated class, and a wrapper on the object."""
    trainer = make("copy", trainer_class=generated_copy())
    train = trainer.train
    trainer.train = lambda: (print("wrapper"), train())
    trainer.train()
    trainer.train()


def own_guard():
    from grpo_guard import guard

    trainer = make("own")
    trainer.train()
    guard(trainer, reports_dir="own_reports")
    trainer.train()


def others():
    class Supervised(Trainer):
        def train(self):
            print("supervised")

    class PPOTrainer(Trainer):
        def __init__(self):
            self.args, self.reward_model = TrainingArguments("ppo", use_cpu=True, report_to=[]), None

        def train(self):
            print("ppo")

    Supervised(torch.nn.Linear(1, 1), TrainingArguments("sft", use_cpu=True, report_to=[])).train()
    PPOTrainer().train()


def no_reference():
    make("no_reference", beta=0.0).train()
    print("trained without a reference")


for part in sys.argv[2:]:
    globals()[part]()
    sys.modules["grpo_guard.run.analysis.link"]._FAILED_STARTS = 0  # the later runs use a thread, which is quicker
