"""Sharded weights on two CPU processes: torchrun -m tests.adapters.trl.sharded KIND NUMBER MODEL."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState

from grpo_guard import guard
from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.launched import ONE_EPOCH
from tests.adapters.trl.support import At, training_logs
from tests.support import rows

CONFIG = {"per_device_train_batch_size": 12, "logging_steps": 1, "save_strategy": "steps", "save_steps": 4}


def pretend_gpus():
    """accelerate shards only where it believes in GPUs. All else is real: torch's FSDP, or DeepSpeed, over gloo."""
    torch.distributed.init_process_group("gloo")
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))


def fsdp(version):
    options = {"version": version, "fsdp_version": version, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": options}


def deepspeed(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": stage}}
    return {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch"}


def shard(tensor):
    tensor = getattr(tensor, "ds_tensor", tensor)
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def state_of(trainer):
    """This rank's share of the weights and of Adam's state."""
    moments = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    return [shard(tensor).double().abs().sum().item() for tensor in (*trainer.model.parameters(), *moments)]


def refusal(trainer, **settings):
    try:
        guard(trainer, **settings)
    except ValueError as error:
        return str(error)


def spoil_shard(model):
    gradients = (shard(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
    next(gradient for gradient in gradients if gradient.numel()).view(-1)[0] = float("nan")


def spoil_gradient(trainer, step):
    """The loss stays finite, so only the norm can tell."""
    factor = {step - 1: float("nan")}
    weight = trainer.model.get_input_embeddings().weight
    weight.register_hook(lambda gradient: gradient * factor.get(trainer.state.global_step, 1))


def run(model, config, spoil, checkpoint=None):
    trainer = build_trainer(model, Path("out"), trainer_arguments=ONE_EPOCH, **CONFIG, **config)
    states, betas = [], []
    trainer.add_callback(At("on_step_end", range(100), lambda _: states.append(state_of(trainer))))
    trainer.add_callback(At("on_step_begin", range(100), lambda _: betas.append(trainer.beta)))
    if trainer.accelerator.process_index == 1:
        spoil(trainer)
    refused = refusal(trainer, rollback="memory")
    handle = guard(trainer, target_kl=0.01)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.accelerator.wait_for_everyone()
    shared = {
        "type": trainer.accelerator.distributed_type.value,
        "refused": refused,
        "step": trainer.state.global_step,
        "stop_reason": handle.stop_reason,
        "run_dir": str(handle.run_dir),
        "betas": betas,
        "records": {name: rows(handle.run_dir / f"{name}.jsonl") for name in ("steps", "actions")},
        "report": (handle.run_dir / "report.md").read_text(encoding="utf-8"),
    }
    held = sum(shard(parameter).numel() for parameter in trainer.model.parameters())
    return {"shared": shared, "states": states, "held": held, "logs": training_logs(trainer)}


def main(kind, number, model):
    """Rank 1 alone is spoiled: in step 3 and from 9 on under FSDP. Then a second run resumes from step 4."""
    pretend_gpus()
    if kind == "fsdp":
        config, bad = fsdp(int(number)), At("on_pre_optimizer_step", {3, *range(9, 100)}, spoil_shard)
        first = run(Path(model), config | {"max_steps": 20}, lambda trainer: trainer.add_callback(bad))
    else:
        config = deepspeed(int(number))
        first = run(Path(model), config | {"max_steps": 9}, lambda trainer: spoil_gradient(trainer, 9))
    second = run(Path(model), config | {"max_steps": 8}, lambda trainer: None, "out/checkpoint-4")
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps([first, second]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
