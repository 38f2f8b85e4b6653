import json

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_guard import TextGenerator
from grpo_guard.callbacks.evaluation import EvalDuringTraining
from grpo_guard.evals import suites
from grpo_guard.evals.answers import answer
from grpo_guard.evals.suites.item import asking
from grpo_guard.generation.request import Completion
from grpo_guard.generation.source import require_source
from tests.callbacks.support import FakeLink, logged, plain_trainer, write_lines

SUM = {"question": "A hall has 25 rows of 50 seats. How many seats?", "answer": "25*50=<<25*50=1250>>1250\n#### 1,250"}
CAPITAL = {"question": "Which is in France?", "subject": "places", "choices": ["Oslo", "Paris", "Rome", "Bern"]}
CAPITAL["answer"] = 1
FUNCTION = {"name": "rail.book", "parameters": {"type": "dict", "properties": {}, "required": ["city"]}}
TRIP = {"city": ["New York", "NYC"], "seats": [1, ""], "price": [20.0, ""], "extras": [[{"bike": [True]}], ""]}


def bfcl_file(folder, name, truth):
    row = {"id": name, "question": [[{"role": "user", "content": "Book a train."}]], "function": [FUNCTION]}
    if truth is not None:
        write_lines(folder / "possible_answer/BFCL_v3_simple.json", [{"id": name, "ground_truth": truth}])
    return write_lines(folder / "BFCL_v3_simple.json", [row])


def marks(suite, file, right, wrong):
    (item,) = suites.load(suite, file, None)
    given = {reply: item.is_right(Completion(reply) if isinstance(reply, str) else reply) for reply in right + wrong}
    assert given == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


def test_gsm8k_marks_the_final_number(tmp_path):
    right = ["#### 1250", "So 25 x 50 = 1,250.", "#### $1,250.00 for 25 rows", r"\boxed{1{,}250} in 2 steps"]
    right += ["<think>#### 3</think><answer>1250</answer> 7", "#### 1. Multiply\nThat gives 1250", "seats-1250"]
    right += [Completion("#### 1250\nQuestion: 2+2?\n#### 4\nQue", cut_off=True), r"\boxed{1250 \text{ seats}}"]
    right += ["#### 1250, in 25 rows"]
    wrong = [
        "",
        "#### 12500",
        "#### -1250",
        "1250 or 1300",
        "1250\n#### 1300",
        "#### 1250.5",
        r"\boxed{\frac{1250}{2}}",
    ]
    wrong += ["<think>it is 1250", Completion("First, 1250", cut_off=True), "0.1250"]
    marks("gsm8k", write_lines(tmp_path / "test.jsonl", [SUM]), right, wrong)


def test_mmlu_marks_the_chosen_letter(tmp_path):
    right = ["B", "B. Paris", "(B)", "Answer: B", "A city in France. The answer is **B**.", r"\boxed{B}"]
    right += ["<think>Answer: A</think>B", "**Answer:** B. Paris", "The correct option is B) Paris"]
    wrong = ["", "Bern", "C", "B or C", "Answer: B, C", "B. Paris\nC. Rome", "Answer: B. No, the answer is D"]
    marks("mmlu", write_lines(tmp_path / "test.jsonl", [CAPITAL]), right, wrong)
    file = write_lines(tmp_path / "first.jsonl", [CAPITAL | {"answer": 0}])
    marks("mmlu", file, ["A", "Answer: A because it is"], ["A city such as Rome", "A. Oslo\nB. Paris"])


def test_bfcl_marks_a_call_by_its_structure(tmp_path):
    call = {"name": "rail.book", "arguments": {"city": "nyc"}}
    right = ["[rail.book(city='new-york')]", "```python\nrail.book(seats=1, city='NYC', price=20)\n```"]
    right += [f"Sure. <tool_call>{json.dumps(call)}</tool_call>", "rail.book(city='NYC', extras=[{'bike': true}])"]
    wrong = [
        "",
        "I would call rail.book for NYC",
        "[book(city='NYC')]",
        "[rail.book()]",
        "[rail.book('NYC')]",
        "(" * 500,
    ]
    extras = ("seats=2", "seats='1'", "seats=True", "seats=1.0", "meal=1", "extras=[{}]", "extras=[{'bike': 1}]")
    wrong += [f"[rail.book(city='NYC', {extra})]" for extra in extras] + [json.dumps([call, call]), "[1]", "\0"]
    marks("bfcl", bfcl_file(tmp_path, "simple_0", [{"rail.book": TRIP}]), right, wrong)


def test_bfcl_takes_parallel_calls_in_any_order_and_no_call_where_none_fits(tmp_path):
    file = bfcl_file(tmp_path, "parallel_0", [{"rail.book": {"city": ["a", "b"]}}, {"rail.book": {"city": ["a"]}}])
    both = "[rail.book(city='{}'), rail.book(city='{}')]".format
    marks("bfcl", file, [both("a", "b"), both("b", "a")], [both("b", "b"), "[rail.book(city='a')]"])
    wrong = ["", "[rail.book(city='a')]", Completion("[rail.book(city=", cut_off=True)]
    marks("bfcl", bfcl_file(tmp_path / "other", "irrelevance_0", None), ["No function fits.", "[]"], wrong)


def test_every_published_layout_of_mmlu_gives_the_same_question(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([CAPITAL]), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("Which is in France?,Oslo,Paris,Rome,Bern,B\r\n", encoding="utf-8-sig")
    (tmp_path / "c.json").write_text(json.dumps([CAPITAL], indent=2), encoding="utf-16")
    items = [item for file in tmp_path.iterdir() for item in suites.load("mmlu", file, None)]
    assert [item.messages for item in items] == [items[0].messages] * 3
    assert "Which is in France?\nA. Oslo\nB. Paris\n" in items[0].messages[0]["content"]
    assert all(item.is_right(Completion("B")) for item in items)


def test_a_limit_takes_the_same_sample_from_all_over_the_file(tmp_path):
    file = write_lines(tmp_path / "test.jsonl", [SUM | {"question": f"{number} seats"} for number in range(100)])
    first, second = ([int(i.messages[0]["content"].split()[0]) for i in suites.load("gsm8k", file, 10)] for _ in "12")
    assert first == second
    assert len(set(first)) == 10
    assert max(first) > 50


@pytest.mark.parametrize(
    ("suite", "text", "message"),
    [
        ("gsm8k", "", "holds no questions"),
        ("gsm8k", json.dumps(SUM) + "\n\n{oops", "line 3: not valid JSON"),
        ("gsm8k", json.dumps(SUM) + '\n{"prompt": "x"}', "line 2: 'question' is missing. It has 'prompt'"),
        ("gsm8k", json.dumps(CAPITAL), "'answer' must end in"),
        ("gsm8k", "PAR1 and no more", "damaged Parquet"),
        ("mmlu", json.dumps(CAPITAL | {"answer": 4}), "'answer' must be A to D"),
        ("bfcl", json.dumps({"id": "simple_0", "function": [FUNCTION]}), "has no answer in .*possible_answer"),
        ("bfcl", json.dumps({"id": "multi_turn_base_0"}), "is not of a simple"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place(tmp_path, suite, text, message):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        EvalDuringTraining(suite=suite, data_file=tmp_path / "data.json")


def test_without_a_file_the_suite_comes_from_the_hub(tmp_path, monkeypatch):
    def download(repository, file, *, repo_type):
        return str((tmp_path / repo_type / repository / file).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    bfcl_file(tmp_path / "dataset/gorilla-llm/Berkeley-Function-Calling-Leaderboard", "simple_0", [{"rail.book": TRIP}])
    assert len(suites.load("bfcl", None, None)) == 1
    with pytest.raises(ValueError, match=r"Cannot get gsm8k from the hub.*openai/gsm8k.*data_file"):
        suites.load("gsm8k", None, None)


def test_a_suite_scores_what_the_model_really_says(tiny_model, tmp_path):
    """The model is taught to answer 7, which is right for three questions in four."""
    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    tokenizer.add_tokens(["7"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    file = write_lines(tmp_path / "test.jsonl", [{"question": "oak", "answer": f"#### {n}"} for n in (7, 7, 3, 7)])
    prompt = tokenizer(suites.load("gsm8k", file, 1)[0].messages[0]["content"])["input_ids"]
    seven = tokenizer("7 <eos>")["input_ids"]
    data = [{"input_ids": prompt + seven, "labels": [-100] * len(prompt) + seven}] * 8
    evaluation = EvalDuringTraining(30, "gsm8k", data_file=file, max_new_tokens=8, at_start=True)
    link = FakeLink(evaluation)
    settings = {"max_steps": 30, "learning_rate": 0.02, "per_device_eval_batch_size": 3}
    trainer = plain_trainer(tmp_path, evaluation, model=model, tokenizer=tokenizer, data=data, **settings)
    trainer.train()
    assert logged(trainer, "eval_gsm8k") == {0: 0.0, 30: 0.75}
    score = link.evaluations[-1].scores["gsm8k"]
    assert (score.low, score.high, score.count) == pytest.approx((0.1941, 0.9937, 4), abs=1e-4)


def test_the_wording_of_a_question_stays_since_scores_depend_on_it(tmp_path):
    (mmlu,) = suites.load("mmlu", write_lines(tmp_path / "mmlu.jsonl", [CAPITAL]), None)
    assert mmlu.messages == asking(
        "Which is in France?\nA. Oslo\nB. Paris\nC. Rome\nD. Bern\n"
        'Reply with "Answer: " and the letter of the right choice.'
    )
    (gsm8k,) = suites.load("gsm8k", write_lines(tmp_path / "gsm8k.jsonl", [SUM]), None)
    assert gsm8k.messages == asking(
        SUM["question"] + '\nWork it out step by step, and end with "#### " and the number.'
    )


def test_a_reply_does_not_depend_on_its_batch(make_trainer):
    source = require_source(TextGenerator(make_trainer()))
    prompts = [asking("name four trees"), asking("please please list four metals")]
    with torch.no_grad():
        together = answer(source, prompts, 8)
        assert together == [reply for prompt in prompts for reply in answer(source, [prompt], 8)]
        assert all(reply.text for reply in together)
        assert answer(source, prompts, 1)[0].cut_off
