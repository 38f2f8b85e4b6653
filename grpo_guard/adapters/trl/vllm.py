"""Borrows the vLLM that a TRL trainer samples from.

TRL's own generation call is passed over. It gives all prompts one seed, and in server mode a failed request would
leave the other ranks waiting for ever.

Each call sends the current weights first, and TRL sends them again before the next step, so it costs one more transfer.
An engine in sleep mode is woken and put back to sleep. ms-swift's engine is not borrowed, nor is that of a TRL without
`vllm_generation`: there `model.generate` answers.
"""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import torch
from accelerate.utils import gather_object

from grpo_guard.adapters.trl.protocols import Accelerator, GRPOTrainer, Trainer
from grpo_guard.generation.engine import Engine
from grpo_guard.generation.request import Sampling
from grpo_guard.generation.server import CONCURRENCY, ask_concurrently

TokenIds = list[int]


class _Client(Protocol):
    """TRL's `VLLMClient`."""

    def generate(
        self, prompts: list[TokenIds], *, generation_kwargs: Mapping[str, object]
    ) -> Mapping[str, list[TokenIds]]: ...


class _Backend(Protocol):
    """TRL's `VLLMGeneration`."""

    mode: str  # "server" or "colocate"
    accelerator: Accelerator
    vllm_client: _Client  # in server mode, on the main rank
    llm: Any  # when colocated, a `vllm.LLM`; vLLM is no dependency
    tensor_parallel_size: int
    tp_group: object
    enable_sleep_mode: bool
    _llm_weights_sleeping: bool

    def sync_weights(self) -> None: ...


class VllmTrainer(GRPOTrainer, Protocol):
    """A GRPO trainer whose vLLM can be borrowed."""

    vllm_generation: _Backend


@dataclass(frozen=True)
class _Request:
    """What one rank asks for, or several together."""

    prompts: list[TokenIds]
    seeds: list[int]


def is_usable(trainer: Trainer) -> TypeGuard[VllmTrainer]:
    """Whether the trainer has a vLLM that takes token ids."""
    backend = getattr(trainer, "vllm_generation", None)
    if backend is None or not hasattr(backend, "sync_weights"):  # older TRL keeps its vLLM elsewhere
        return False
    if _shares_base_weights(backend) and _adapter_loader(trainer) is None:
        return False
    # Older TRL also sends it text. It took token ids once it took images apart.
    return "images" in inspect.signature(backend.generate).parameters


def generate(
    trainer: VllmTrainer, prompts: Sequence[TokenIds], sampling: Sampling, seeds: Sequence[int]
) -> list[TokenIds]:
    """Completions from the trainer's weights as they are now. Every rank must call it."""
    backend = trainer.vllm_generation
    request = _Request(list(prompts), list(seeds))
    # The trainer sends its own again: these may be averaged weights, or be rolled back before the next step.
    trainer._last_loaded_step = -1
    if backend.mode == "server":
        return _from_server(backend, request, sampling)
    with _awake(backend), _adapter_request(trainer) as lora_request:
        return _from_engine(backend, Engine(backend.llm, lora_request=lora_request), request, sampling)


def _shares_base_weights(backend: object) -> bool:
    """Under Unsloth's `fast_inference` the engine holds the base model for good, and `sync_weights` does nothing."""
    is_shared = getattr(getattr(backend, "llm", None), "shared_weights", False)
    return bool(is_shared or getattr(backend, "unsloth_fast_inference_lora", False))


def _adapter_loader(trainer: Trainer) -> Callable[..., object] | None:
    """Unsloth's function that hands the adapter's present weights to vLLM."""
    backends = getattr(getattr(trainer, "vllm_generation", None), "_unsloth_load_lora", None)
    return backends or getattr(trainer.model, "load_lora", None)


@contextmanager
def _adapter_request(trainer: VllmTrainer) -> Iterator[object]:
    """The `lora_request` without which the engine would answer as the base model. None if it needs none."""
    load_lora = _adapter_loader(trainer)
    if load_lora is None or not _shares_base_weights(trainer.vllm_generation):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="grpo-guard-lora-") as folder:  # Unsloth writes the adapter's config there
        yield load_lora(folder, load_tensors=True)


def _from_server(backend: _Backend, request: _Request, sampling: Sampling) -> list[TokenIds]:
    def ask(prompt: TokenIds, seed: int) -> TokenIds:
        settings = sampling.for_vllm(seed, sampling_mask=getattr(backend, "return_sampling_mask", False))
        output = backend.vllm_client.generate([prompt], generation_kwargs=settings)
        return list(output["completion_ids"][0])

    by_rank = gather_object([request])
    outcome: list[TokenIds] | str = []
    try:
        backend.sync_weights()
        if backend.accelerator.is_main_process:  # the only one with a client
            joined = _joined(by_rank)
            outcome = ask_concurrently(ask, joined.prompts, joined.seeds, CONCURRENCY)
    except Exception as error:  # noqa: BLE001 (TRL raises plain Exception, and every rank must hear of it)
        outcome = str(error)
    main_ranks_outcome = gather_object([outcome])[0]
    if isinstance(main_ranks_outcome, str):
        raise RuntimeError(f"The trainer's vLLM server failed: {main_ranks_outcome}")
    return _share_of(backend.accelerator.process_index, main_ranks_outcome, by_rank)


def _from_engine(backend: _Backend, engine: Engine, request: _Request, sampling: Sampling) -> list[TokenIds]:
    """Ranks that split one copy of the model must all run the same prompts."""
    by_rank = [request] * backend.tensor_parallel_size
    rank = 0
    if backend.tensor_parallel_size > 1:
        torch.distributed.all_gather_object(by_rank, request, group=backend.tp_group)
        rank = torch.distributed.get_rank(backend.tp_group)
        backend.accelerator.wait_for_everyone()  # as TRL does: vLLM's collectives can race with the trainer's
    joined = _joined(by_rank)
    completions = engine.generate_from_ids(joined.prompts, sampling, joined.seeds)
    return _share_of(rank, [list(completion.token_ids or ()) for completion in completions], by_rank)


@contextmanager
def _awake(backend: _Backend) -> Iterator[None]:
    """In sleep mode the trainer needs the engine's memory back, whatever happens."""
    try:
        backend.sync_weights()
        if backend.enable_sleep_mode:
            backend.llm.wake_up(tags=["kv_cache"])
        yield
    finally:
        if backend.enable_sleep_mode:
            backend.llm.sleep(level=2)
            backend._llm_weights_sleeping = True


def _joined(by_rank: Sequence[_Request]) -> _Request:
    joined = _Request([], [])
    for request in by_rank:
        joined.prompts.extend(request.prompts)
        joined.seeds.extend(request.seeds)
    return joined


def _share_of(rank: int, completions: list[TokenIds], by_rank: Sequence[_Request]) -> list[TokenIds]:
    """One rank's part of the completions of a joined request."""
    start = sum(len(request.prompts) for request in by_rank[:rank])
    return completions[start : start + len(by_rank[rank].prompts)]
