"""Runs the guard on a real vLLM, with the demo's tiny model. Exits with 1 if a check fails.

    python -m benchmarks.check_vllm colocate
    python -m benchmarks.check_vllm server     # starts `vllm serve` on loopback; with GPUs it takes the first two

TRL sends weights to a server by NCCL alone. So with no GPU, they go through a file that the server reloads.

With no GPU, unpack vLLM's source release, and install its requirements/common.txt and numba beside a CPU build of
torch 2.13.0, with no Triton. This builds only the kernels that a Llama needs, and leaves its Python code unchanged:

    sh benchmarks/build_vllm_cpu.sh vllm-0.28.0
    export PYTHONPATH=vllm-0.28.0 VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}

import requests
import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.generation import vllm_client, vllm_generation

from benchmarks.command_line import new_parser
from grpo_guard import compare_held_out, guard
from grpo_guard.adapters.text_generator import TextGenerator
from grpo_guard.adapters.trl.sampler_gap import gap_notes
from grpo_guard.demo.faults import LearningRateBurst
from grpo_guard.demo.tasks import LISTS
from grpo_guard.demo.tiny import _warm_up, build_trainer, save_model
from grpo_guard.generation.server import ServerError
from sentinel.comparison import compare
from sentinel.text_policy import TextPolicy

GPU = torch.cuda.is_available()
# The same weights give the same log-probabilities but for rounding, which a GPU does more of.
ROUNDING = 0.02 if GPU else 0.001
TRAINED, HELD_OUT = LISTS.rows[::2], LISTS.rows[1::2]
PROMPTS = [row["prompt"] for row in HELD_OUT]
BURST = range(33, 36)
START_SECONDS = 600

results: list[tuple[bool, str]] = []


class EvaluatesFirst(TrainerCallback):
    """Runs before the guard, so vLLM holds the bad weights of the very step that is then rolled back."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if BURST.start <= state.global_step < BURST.stop + 8:
            self._trainer.evaluate()


def check(passed: Any, claim: str) -> None:
    results.append((bool(passed), claim))


def rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def greedy(model: Any, tokenizer: Any) -> list[str]:
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=8)
    return list(tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def check_answers(what: str, generator: TextGenerator, expected: list[str]) -> None:
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    answers = [text.strip() for text in generator([*PROMPTS, *chats], max_new_tokens=8)]
    same = sum(map(str.__eq__, answers, expected * 2))
    check(same >= len(answers) - 2 * GPU, f"{what} answers as model.generate does: {same} of {len(answers)}")
    first, again = (generator(PROMPTS[:1] * 16, max_new_tokens=8, temperature=1.0) for _ in range(2))
    check(first == again and len(set(first)) > 8, f"{what} repeats a seed's samples: {len(set(first))} of 16 differ")


def check_stale_weights(trainer: Any, handle: Any) -> None:
    trainer.vllm_generation.sync_weights = lambda: None
    trainer.args.max_steps = 25
    trainer.train()
    del trainer.vllm_generation.sync_weights
    found = [finding.evidence for finding in handle.findings if finding.kind == "sampler_mismatch"]
    check(found, f"a vLLM that gets no weights is named: {found}")


def check_training(trainer: Any, handle: Any) -> None:
    trainer.add_callback(LearningRateBurst(BURST, 100))
    trainer.add_callback(EvaluatesFirst(trainer))
    trainer.args.max_steps = 55
    with compare_held_out(trainer, HELD_OUT):
        trainer.train()
    gaps = [row["sampler_gap"] for row in rows(handle.run_dir / "steps.jsonl")]
    undone = [row["step"] for row in rows(handle.run_dir / "actions.jsonl") if row["kind"] == "rollback"]
    check(len(gaps) == 55 and max(gaps) < ROUNDING, f"the gap is recorded at every step: at most {max(gaps):.1g}")
    after = [f"{gaps[step]:.1g} after step {step}" for step in undone]
    check(undone and all(gaps[step] < ROUNDING for step in undone), f"vLLM gets the restored weights: a gap of {after}")
    faults = json.loads((handle.run_dir / "run.json").read_text(encoding="utf-8"))["faults"]
    check(not faults and all(one.kind != "sampler_mismatch" for one in handle.findings), f"no false alarm: {faults}")
    (comparison,) = rows(handle.run_dir / "held_out.jsonl")
    start, trained = (
        sum(rollout["reward"] for group in comparison[side] for rollout in group["rollouts"]) / (4 * len(HELD_OUT))
        for side in ("start", "trained")
    )
    check(trained > start and not comparison["unverified"], f"held-out reward rises: {start:.2f} to {trained:.2f}")


def check_outside(generator: TextGenerator, what: str, expected: list[str]) -> None:
    check_answers(what, generator, expected)
    name = compare(TextPolicy(generator, max_new_tokens=2), range(2))[0].policy
    check(name == "trained (unverified)", f"an overseer plays through {what}, as {name!r}")


@contextmanager
def serving(model: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(model), "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--logprobs-mode", "processed_logprobs"]
    command += ["--dtype", "float32", "--max-model-len", "512", "--gpu-memory-utilization", "0.2"]
    command += ["--weight-transfer-config", '{"backend": "nccl"}'] if GPU else ["--distributed-executor-backend", "uni"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | ({"CUDA_VISIBLE_DEVICES": "1"} if GPU else {})
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            wait_for(server, url := f"http://127.0.0.1:{port}")
            yield url
        finally:
            server.terminate()


def wait_for(server: Any, url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.get(f"{url}/health", timeout=5).ok:
                return
        time.sleep(1)
    sys.exit("The vLLM server did not start. Its log is above.")


def send_weights_by_file(folder: Path) -> None:
    def send(client: Any, metadata: Any, weights: Any) -> None:
        save_file({name: weight.contiguous() for name, weight in weights}, folder / "model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        client.session.post(f"{client.base_url}/collective_rpc", json=call).raise_for_status()

    folder.mkdir()
    vllm_client.VLLMClient.init_communicator = lambda *_, **__: None
    vllm_client.VLLMClient.update_named_params = send


def make_model(folder: Path) -> Path:
    """vLLM's kernels have no heads of 16, so the demo's model is warmed up again with one head of 32."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 512}
    model = AutoModelForCausalLM.from_pretrained(save_model(folder), **heads)
    _warm_up(model, AutoTokenizer.from_pretrained(folder), LISTS)
    model.save_pretrained(folder)
    return folder


def run(model: Path, folder: Path, url: str | None) -> None:
    settings: dict[str, Any] = {"vllm_mode": "server", "vllm_server_base_url": url}
    if url is None:
        # TRL leaves the precision to vLLM, which would halve it. The checks are sharper without that rounding.
        vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32")
        settings = {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.2, "vllm_enable_sleep_mode": GPU}
    data = {"train_dataset": Dataset.from_list(list(TRAINED)), "eval_dataset": Dataset.from_list(list(HELD_OUT[:1]))}
    trainer = build_trainer(model, folder / "out", trainer_arguments=data, use_vllm=True, use_cpu=not GPU, **settings)
    handle = guard(trainer, reports_dir=folder / "reports", target_kl=0.2, rollback="memory")
    check_training(trainer, handle)
    expected = greedy(trainer.model, trainer.processing_class)
    untrained = greedy(AutoModelForCausalLM.from_pretrained(model), trainer.processing_class)
    check(expected != untrained, "training changed the answers, so the next checks can fail")
    check_answers("the trainer's vLLM", TextGenerator(trainer), expected)
    if url:
        check_outside(TextGenerator(url, model=str(model), api_key=secrets.token_hex()), "the OpenAI API", expected)
        try:
            TextGenerator(url, model="absent")(PROMPTS)
            check(False, "a wrong model name is refused")
        except ServerError as error:
            check("absent" in str(error), "a wrong model name is refused")
    else:
        llm = trainer.vllm_generation.llm
        trainer.vllm_generation.sync_weights()
        if GPU:
            llm.wake_up(tags=["kv_cache"])
        check_outside(TextGenerator(llm), "a vllm.LLM", expected)
    check(gap_notes(trainer) == (), f"no setting is blamed for a gap: {gap_notes(trainer)}")
    trainer.accelerator.state._mixed_precision = "bf16"
    check("in float32 and the trainer in bfloat16" in str(gap_notes(trainer)), "vLLM's precision is read")
    trainer.accelerator.state._mixed_precision = "no"
    # vLLM keeps the trained weights, and the trainer starts again.
    trainer.model.load_state_dict(AutoModelForCausalLM.from_pretrained(model).state_dict())
    check_stale_weights(trainer, handle)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("mode", choices=("colocate", "server"))
    mode = parser.parse_args().mode
    if not GPU:
        os.environ |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    stack = ", ".join(f"{name} {version(name)}" for name in ("vllm", "trl", "transformers", "torch"))
    try:
        with tempfile.TemporaryDirectory() as name:
            model = make_model(Path(name, "model"))
            if mode == "colocate":
                return run(model, Path(name), None)
            if not GPU:
                send_weights_by_file(Path(name, "sent"))
            with serving(model) as url:
                run(model, Path(name), url)
    finally:
        print(f"\n{mode} on {torch.cuda.get_device_name() if GPU else 'a CPU'}: {stack}")
        print(*(f"{'ok    ' if passed else 'FAILED'} {claim}" for passed, claim in results), sep="\n")


if __name__ == "__main__":
    main()
    sys.exit(not all(passed for passed, _ in results))
