"""What stands in for vLLM under TRL's real code: a copy of the tiny model that samples, and takes weights.

In server mode it answers HTTP on loopback, and the weights come through a pipe where TRL would use NCCL.
"""

import copy
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import Pipe
from types import SimpleNamespace

import torch
from packaging.version import Version
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer


class Sampler:
    def __init__(self, path):
        self.model = AutoModelForCausalLM.from_pretrained(path).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.config = {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        self.config["quantization"] = None
        self.takes_weights, self.seeds = True, []
        self._rng, self._lock = torch.Generator().manual_seed(0), threading.Lock()

    def load_weights(self, named):
        for name, weight in named if self.takes_weights else ():
            self.model.get_parameter(name).data.copy_(weight)

    @torch.no_grad()
    def sample(self, prompts, settings):
        """Token ids and their log-probabilities, for each prompt with its own settings."""
        first, width = settings[0], max(map(len, prompts))
        if width > 64:
            raise ValueError("The prompt is longer than the model's context.")
        if self.config["return_sampling_mask"] and not (first["temperature"] and first["top_k"]):
            raise ValueError("Sampling masks need a temperature and top_k.")
        seeds = [one.get("seed") for one in settings]
        self.seeds += [seed for seed in seeds if seed is not None]
        rngs = [self._rng if seed is None else torch.Generator().manual_seed(seed) for seed in seeds]
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        chosen = []
        for _ in range(first["max_tokens"]):
            with self._lock:
                logits = self.model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, -1]
            logps = (logits / (first["temperature"] or 1)).log_softmax(-1)
            noise = torch.stack([torch.empty(logps.shape[1]).exponential_(generator=rng).log() for rng in rngs])
            tokens = (logps - noise * bool(first["temperature"] and first["top_k"] != 1)).argmax(-1, keepdim=True)
            told = logits.log_softmax(-1) if self.config["logprobs_mode"] == "raw_logprobs" else logps
            chosen.append(told.gather(1, tokens))
            ids, mask = torch.cat([ids, tokens], 1), torch.cat([mask, torch.ones_like(tokens)], 1)
        answers, eos = ids[:, width:].tolist(), self.tokenizer.eos_token_id
        ends = [answer.index(eos) + 1 if eos in answer else len(answer) for answer in answers]
        return [(a[:end], p[:end]) for a, p, end in zip(answers, torch.cat(chosen, 1).tolist(), ends, strict=True)]


class Engine:
    """The part of `vllm.LLM` that TRL and the guard call. Asleep, it has lost its weights."""

    def __init__(self, sampler):
        self.sampler, self.asleep = sampler, set()
        runner = SimpleNamespace(
            model=sampler, reload_weights=lambda weights_iterator, **_: sampler.load_weights(weights_iterator)
        )
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, model_config=SimpleNamespace(**sampler.config))
        self.llm_engine.reset_encoder_cache = lambda: None

    def get_tokenizer(self):
        return self.sampler.tokenizer

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        for parameter in self.sampler.model.parameters():
            parameter.data.zero_()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def generate(self, prompts, sampling_params, use_tqdm):
        assert not self.asleep
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        settings = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        answers = zip(prompts, self.sampler.sample(prompts, settings), strict=True)
        return [SimpleNamespace(prompt_token_ids=ids, outputs=[self._output(*answer)]) for ids, answer in answers]

    def _output(self, ids, logps):
        logprobs = [{token: SimpleNamespace(logprob=logp, rank=1)} for token, logp in zip(ids, logps, strict=True)]
        reason = "stop" if ids[-1] == self.sampler.tokenizer.eos_token_id else "length"
        text = self.sampler.tokenizer.decode(ids, skip_special_tokens=True)
        return SimpleNamespace(token_ids=ids, logprobs=logprobs, text=text, finish_reason=reason)


class SharedEngine(Engine):
    """Unsloth's under `fast_inference`: it keeps the base weights, and takes the adapter with each call."""

    shared_weights = True

    def __init__(self, sampler):
        super().__init__(sampler)
        self._base = sampler.model
        self.calls = 0

    def generate(self, prompts, sampling_params, use_tqdm, lora_request=None):
        self.calls += 1
        self.sampler.model = lora_request or self._base
        return super().generate(prompts, sampling_params, use_tqdm)


def adapter_loader(model):
    """Stands in for Unsloth's `model.load_lora`. Its request is a merged copy of the model."""

    def load_lora(save_directory, load_tensors=False):
        assert load_tensors
        merged = AutoModelForCausalLM.from_pretrained(model.config._name_or_path)
        adapted = get_peft_model(merged, copy.deepcopy(model.peft_config["default"]))
        set_peft_model_state_dict(adapted, get_peft_model_state_dict(model))
        return adapted.merge_and_unload().eval()

    return load_lora


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Loopback(ThreadingHTTPServer):
    """`respond(path, body, headers)` gives a status, JSON or bytes, and any headers as pairs."""

    request_queue_size = 128

    def __init__(self, respond):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, answer, *more = respond(self.path.partition("?")[0], body, self.headers)
                self.send_response(status)
                for name, value in more:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Server(Loopback):
    def __init__(self, sampler):
        self.sampler = sampler
        self._inbox, self.outbox = Pipe(duplex=False)
        super().__init__(self._respond)

    def _respond(self, path, body, headers):
        if path == "/update_weights":
            info = body["update_info"]
            sent = [torch.frombuffer(bytearray(self._inbox.recv_bytes()), dtype=torch.float32) for _ in info["names"]]
            self.sampler.load_weights(zip(info["names"], map(torch.reshape, sent, info["shapes"]), strict=True))
        if path == "/v1/completions":
            try:
                return 200, {"choices": self._choices(body)}
            except ValueError as error:
                return 400, {"error": str(error)}
        return 200, {
            "/v1/models": {"data": [{"id": "tiny"}]},
            "/get_world_size": {"world_size": 1},
            "/server_info": {"vllm_config": {"weight_transfer_config": {}, "model_config": self.sampler.config}},
        }.get(path, {})

    def _choices(self, body):
        prompts = [prompt for prompt in body["prompt"] for _ in range(body["n"])]
        choices = []
        for prompt, (ids, logps) in zip(prompts, self.sampler.sample(prompts, [body] * len(prompts)), strict=True):
            logprobs = {"tokens": [f"token_id:{token}" for token in ids], "token_logprobs": logps}
            logprobs["top_logprobs"] = [None] * len(ids)
            choices.append({"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs})
        return choices


def is_vllm_available(min_version="0"):
    """TRL passes weights to each release in its own way, and these stand in for 0.32."""
    return Version(min_version or "0") < Version("0.33")


def use_engine(set_attribute, sampler):
    """Returns the settings for GRPOConfig. `set_attribute(owner, name, value)` makes each substitution."""
    from trl.generation import vllm_generation

    from grpo_guard.generation import engine

    set_attribute(vllm_generation, "is_vllm_available", is_vllm_available)
    set_attribute(vllm_generation, "ensure_master_addr_port", lambda: None)
    set_attribute(vllm_generation, "os", SimpleNamespace(**vars(os) | {"environ": {}}))
    set_attribute(vllm_generation, "LLM", lambda **_: Engine(sampler))
    set_attribute(vllm_generation, "SamplingParams", dict)
    set_attribute(engine, "import_module", lambda name: SimpleNamespace(SamplingParams=dict))
    return {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True}


def use_server(set_attribute, server):
    from trl.generation import vllm_client, vllm_generation

    def broadcast(iterator, group, src, post_iter_func):
        for item in iterator:
            server.outbox.send_bytes(post_iter_func(item).numpy().tobytes())

    connect = vllm_client.VLLMClient.init_communicator
    for module in (vllm_client, vllm_generation):
        set_attribute(module, "is_vllm_available", is_vllm_available)
    set_attribute(vllm_client, "_HAS_STATEFUL_TRAINER_ENGINE", True)
    set_attribute(vllm_client, "get_ip", lambda: "127.0.0.1")
    set_attribute(vllm_client, "open_trainer_endpoint", lambda info: None)
    set_attribute(vllm_client, "packed_nccl_broadcast_producer", broadcast)
    # TRL refuses any other kind of device, and does nothing with one that has no index.
    set_attribute(vllm_client.VLLMClient, "init_communicator", lambda client, device: connect(client, "cuda"))
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
