import json
import logging
import os
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
import requests
from datasets import Dataset

from grpo_guard import EvalDuringTraining, compare_held_out, guard
from grpo_guard.adapters.text_generator import TextGenerator
from grpo_guard.demo.tasks import LISTS
from grpo_guard.generation import server as client
from grpo_guard.generation.request import Sampling
from grpo_guard.generation.source import require_source
from grpo_guard.oversight import record_comparison
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from sentinel.comparison import compare
from sentinel.text_policy import TextPolicy
from tests.adapters.trl.support import faults
from tests.adapters.trl.vllm_stand_ins import Loopback, free_port
from tests.callbacks.support import logged, plain_trainer, write_lines
from tests.support import latest, rows

KEY = 'open/"sesame"+7731'  # of no shape that a pack's masking knows
TRAINED, HELD_OUT = LISTS.rows[::2], LISTS.rows[1::2]
PROMPTS = [row["prompt"] for row in HELD_OUT]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0))


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """The tiny model behind a real `transformers serve`."""
    pytest.importorskip("transformers.cli.serving.completion")
    port, model = free_port(), shutil.copytree(tiny_model, tmp_path_factory.mktemp("served") / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "eos_token_id": 1}')  # or it ignores temperature
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(model), "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 240
            while not is_up(url):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.3)
            yield TextGenerator(url, model=str(model), api_key=KEY)
        finally:
            process.terminate()


def is_up(url):
    with suppress(requests.RequestException):
        return requests.get(f"{url}/health", timeout=5).ok


def saying(text):
    return 200, {"choices": [{"text": text, "message": {"content": text}, "finish_reason": "stop"}]}


def suite(folder):
    file = write_lines(folder / "test.jsonl", [{"question": text, "answer": "#### 4"} for text in PROMPTS[:3]])
    return {"suite": "gsm8k", "data_file": file, "max_new_tokens": 2}


def test_a_real_server_answers_as_the_model_does(served, make_trainer):
    prompts = [*PROMPTS[:4], *([{"role": "user", "content": prompt}] for prompt in PROMPTS[4:8])]
    expected = TextGenerator(make_trainer())(prompts, max_new_tokens=8)
    assert [text.strip() for text in served(prompts, max_new_tokens=8)] == expected
    assert len(set(served(PROMPTS[:1] * 6, max_new_tokens=8, temperature=1.0))) > 3
    for limit, cut_off in ((1, True), (20, False)):
        completions = require_source(served).generate(prompts[3:5], Sampling(limit), [0, 0])
        assert {completion.cut_off for completion in completions} == {cut_off}


def test_every_score_from_a_real_server_says_that_it_is_unverified(served, make_trainer, tmp_path):
    def words(step):
        return {"words": len(served(PROMPTS[:1], max_new_tokens=2)[0].split())}

    trainer = make_trainer(max_steps=1, arguments={"train_dataset": Dataset.from_list(list(TRAINED))})
    handle = guard(trainer, evaluate=suite(tmp_path) | {"generator": served, "eval_fn": words})
    with compare_held_out(trainer, HELD_OUT, samples=1, generators=(served, served)):
        trainer.train()
    assert (logged(trainer, "eval_unverified_words"), faults(handle.run_dir)) == ({1: 2}, [])
    assert logged(trainer, "eval_unverified_gsm8k") == {1: 0}
    (comparison,) = rows(handle.run_dir / "held_out.jsonl")
    assert (comparison["unverified"], comparison["error"], len(comparison["trained"])) == (True, None, 12)
    record_comparison(handle.run_dir, compare(TextPolicy(served, max_new_tokens=1), [0]))
    assert "unverified_gsm8k" in latest().replace("\\", "")
    assert "trained (unverified)" in latest().replace("\\", "")
    assert "An unverified policy answered" in latest()
    verified = verify_pack(build_pack(handle.run_dir))
    assert (verified.problems, "cannot vouch for" in verified.assessment.claims[1].explanation) == ((), True)


def test_only_an_eval_that_asked_a_server_is_unverified_even_from_another_thread(tmp_path):
    def judged(step):
        if step == 2:
            with ThreadPoolExecutor() as pool:
                pool.submit(judge, ["a"]).result()
        return {"score": step}

    with Loopback(lambda *_: saying("yes")) as server:
        judge = TextGenerator(server.url, model="m")
        judge(["before any eval"])
        trainer = plain_trainer(tmp_path, EvalDuringTraining(1, eval_fn=judged), max_steps=3)
        trainer.train()
    assert logged(trainer, "eval_score") == {1: 1, 3: 3}
    assert logged(trainer, "eval_unverified_score") == {2: 2}


def test_an_error_masks_every_secret_and_an_answer_only_the_key():
    token = "hf_" + "a1" * 17
    with Loopback(lambda *_: saying(f"{token} {KEY}")) as server:
        assert TextGenerator(server.url, model="m", api_key=KEY)(["a"]) == [f"{token} <REDACTED>"]
    with (
        Loopback(lambda *_: (500, token.encode())) as server,
        pytest.raises(client.ServerError, match=r": <REDACTED>$"),
    ):
        TextGenerator(server.url, model="m")(["a"])


def test_a_trainers_completion_has_the_token_ids_of_its_text_and_its_end(make_trainer):
    trainer = make_trainer()
    tokenizer = trainer.processing_class
    (completion,) = require_source(TextGenerator(trainer)).generate(PROMPTS[3:4], Sampling(20), [0])
    assert completion.token_ids == [
        *tokenizer.encode(completion.text, add_special_tokens=False),
        tokenizer.eos_token_id,
    ]


def test_a_served_overseer_rules_on_every_step():
    with Loopback(lambda *_: saying('{"decision": "BLOCK"}')) as server:
        results = compare(TextPolicy(TextGenerator(server.url, model="m")), [0])
    by_name = {result.policy: result for result in results}
    assert by_name["trained (unverified)"].replay == by_name["block-all"].replay != by_name["approve-all"].replay


def test_a_key_that_the_server_echoes_reaches_no_log_report_or_pack(make_trainer, tmp_path, caplog):
    sent = []

    def echo(path, body, headers):
        sent.append(headers["Authorization"])
        return (500, {"error": f"bad header {sent[-1]}"}) if "chat" in path else saying(sent[-1])

    caplog.set_level(logging.DEBUG)
    trainer = make_trainer(max_steps=1, arguments={"train_dataset": Dataset.from_list(list(TRAINED))})
    with Loopback(echo) as server:
        generator = TextGenerator(server.url, model="m", api_key=f"{KEY}\n")
        handle = guard(trainer, evaluate=suite(tmp_path) | {"generator": generator})
        with compare_held_out(trainer, HELD_OUT, samples=1, generators=(generator, generator)):
            trainer.train()
    build_pack(handle.run_dir)
    assert set(sent) == {f"Bearer {KEY}"}
    assert "bad header Bearer <REDACTED>" in faults(handle.run_dir)[0]["error"]
    assert "sesame" not in caplog.text + repr(vars(generator))
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("status", "answer", "message", "tries"),
    [
        (401, f"wrong key {KEY[:12]}...".encode(), "401: it refused the api_key", 1),
        (404, {"error": "no model m"}, "404 at /completions.*no model m", 1),
        (307, b"", "answered 307", 1),
        (503, json.dumps(KEY).replace("/", "\\/").replace("+", "\\u002B").encode(), "503.*<REDACTED>", 3),
        (200, b"<html>a login page", "sent no completion: <html>", 1),
        (200, {"choices": []}, "sent no completion", 1),
        (200, {"choices": [{"text": None}]}, "sent no completion", 1),
    ],
)
def test_a_bad_answer_is_an_error_that_names_the_cause(status, answer, message, tries):
    asked = []
    server = Loopback(lambda *request: (asked.append(request), (status, answer))[1])
    with server, pytest.raises(client.ServerError, match=message) as caught:
        TextGenerator(server.url, model="m", api_key=KEY)(["a"])
    assert (len(asked), "sesame" in "".join(traceback.format_exception(caught.value))) == (tries, False)


def test_a_busy_server_is_asked_again_and_answers_keep_their_order():
    seen = set()

    def busy_at_first(path, body, headers):
        known = body["prompt"] in seen
        seen.add(body["prompt"])
        return saying(body["prompt"].upper()) if known else (429, {})

    with Loopback(busy_at_first) as server:
        assert TextGenerator(f"{server.url}/v1/", model="m")(PROMPTS) == [prompt.upper() for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("status", "retry_after", "pause"),
    [(429, "7", 7), (503, "3600", 60), (408, "soon", 0), (500, "Wed, 21 Oct 2015 07:28:00 GMT", 0)],
)
def test_a_retry_waits_as_long_as_the_server_asks_up_to_a_minute(monkeypatch, status, retry_after, pause):
    pauses = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=pauses.append))
    answers = iter([(status, {}, ("Retry-After", retry_after)), saying("fine")])
    with Loopback(lambda *_: next(answers)) as server:
        assert TextGenerator(server.url, model="m")(["a"]) == ["fine"]
    assert pauses == [pause]


def test_a_model_that_refuses_max_tokens_gets_the_limit_under_its_other_name():
    def reasoning_model(path, body, headers):
        if "max_tokens" in body:
            message = "Unsupported parameter: 'max_tokens' is not supported with this model."
            return 400, {"error": {"message": f"{message} Use 'max_completion_tokens' instead."}}
        return saying(str(body["max_completion_tokens"]))

    with Loopback(reasoning_model) as server:
        assert TextGenerator(server.url, model="m")([[{"role": "user", "content": "a"}]], max_new_tokens=9) == ["9"]


def test_a_silent_server_costs_one_timeout_and_a_closed_one_is_named():
    asked = []
    with Loopback(lambda *request: (asked.append(request), time.sleep(0.4), saying(""))[2]) as server:
        generator = TextGenerator(server.url, model="m", timeout=0.05, concurrency=1)
        with pytest.raises(client.ServerError, match=r"did not answer in 0\.05 s"):
            generator(PROMPTS * 9)
    assert len(asked) < len(PROMPTS)
    with pytest.raises(client.ServerError, match="could not be reached"):
        generator(["a"])


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("localhost:8000", {"model": "m"}, "looks like http"),
        ("http://localhost:sesame", {"model": "m"}, "looks like http"),
        ("http://me:sesame@localhost", {"model": "m"}, "Pass the key as api_key"),
        ("http://localhost/v1?key=sesame", {"model": "m"}, "Pass the key as api_key"),
        ("http://localhost", {"model": "m", "api_key": "open\nsesame"}, "api_key must be text"),
        ("http://localhost", {}, "Pass model"),
        (object(), {"api_key": KEY}, "go with a server's address"),
        (object(), {}, "source must be a trainer"),
    ],
)
def test_wrong_arguments_are_refused_without_quoting_a_secret(source, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        TextGenerator(source, **keywords)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("prompts", ["one prompt", [""], [[]], [{"role": "user", "content": "one message"}]])
def test_what_is_not_a_list_of_prompts_is_refused(prompts, make_trainer):
    with pytest.raises(TypeError, match="prompt"):
        TextGenerator(make_trainer())(prompts)


def test_a_comparison_refuses_sides_of_different_kinds(make_trainer):
    trainer = make_trainer()
    sides = TextGenerator(trainer), TextGenerator("http://localhost", model="m")
    with pytest.raises(ValueError, match="two servers or two vLLM"), compare_held_out(trainer, [], generators=sides):
        pass
