"""What a trainer's settings say, before it trains, about the gap between vLLM's log-probabilities and its own.

vLLM samples from its own copy of the weights, with its own kernels. The gap is the mean absolute difference between its
log-probability of each sampled token and the trainer's, in nats. These settings cause one without any fault:

- Another precision, or quantized weights. vLLM halves a float32 model by default, which gives a few hundredths.
- A temperature other than 1, with a server that returns raw log-probabilities.
- `top_k`, `top_p` or `min_p`, as vLLM renormalizes over the tokens that are left. With vLLM 0.28 or later and
  `--return-sampling-mask`, the trainer does so too.
- `repetition_penalty`, which the trainer does not apply.
"""

from collections.abc import Iterator
from typing import Any

from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.generation.request import UNFILTERED

# Older TRL does not have this setting, and neither corrects for the gap nor logs it.
_CORRECTION = "vllm_importance_sampling_correction"
_MIXED_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


def gap_notes(trainer: GRPOTrainer) -> tuple[str, ...]:
    """The report's notes on the gap. On the main rank of server mode, this asks the server for its settings."""
    if not trainer.args.use_vllm:
        return ()
    if not getattr(trainer.args, _CORRECTION, False):
        return (
            "The gap between vLLM's and the trainer's log-probabilities, and so whether vLLM gets the new weights: "
            f"TRL measures it only with {_CORRECTION}=True.",
        )
    causes = "; ".join(_causes(trainer))
    if not causes:
        return ()
    return (f"How much of the sampler's gap is a fault, since the settings cause some: {causes}.",)


def _causes(trainer: GRPOTrainer) -> Iterator[str]:
    args = trainer.args
    backend = getattr(trainer, "vllm_generation", None)
    vllm = _model_config(backend)
    trainer_precision = compute_precision(trainer)
    vllm_precision = str(vllm.get("dtype", "")).removeprefix("torch.")
    if vllm_precision and vllm_precision != trainer_precision:
        yield f"vLLM computes in {vllm_precision} and the trainer in {trainer_precision}"
    if vllm.get("quantization"):
        yield f"vLLM's weights are quantized with {vllm['quantization']}"
    if str(vllm.get("logprobs_mode")).startswith("raw"):
        if args.temperature != 1:
            yield f"vLLM leaves temperature={args.temperature:g} out (start it with --logprobs-mode processed_logprobs)"
        return
    filters = list(UNFILTERED)
    # With the tokens that each draw was among, the trainer renormalizes as vLLM does.
    if getattr(backend, "return_sampling_mask", False):
        filters = ["repetition_penalty"]
    for name in filters:
        value = getattr(args, name, None)
        if value not in (None, -1, UNFILTERED[name]):
            yield f"{name}={value:g} is in vLLM's log-probabilities and not in the trainer's"


def compute_precision(trainer: GRPOTrainer) -> str:
    """The number format of the trainer's forward pass, such as "bfloat16"."""
    mixed = _MIXED_PRECISIONS.get(trainer.accelerator.mixed_precision)
    return mixed or str(trainer.model.dtype).removeprefix("torch.")


def _model_config(backend: Any) -> dict[str, object]:
    """vLLM's own settings, from its engine in this process or else from its server. Empty if neither answers."""
    engine = getattr(getattr(backend, "llm", None), "llm_engine", None)
    if engine:
        return dict(vars(engine.model_config))
    try:
        return dict(backend.vllm_client.get_server_info()["model_config"])
    except Exception:  # noqa: BLE001 (TRL raises plain Exception, and a note must not cost the run its settings)
        return {}
