"""Dumps as people write them in their own loops and reward functions."""

import json

import pandas
import pytest

from grpo_guard._core.json_values import as_text
from grpo_guard.ingest.metadata import LogError
from tests.ingest.dumps.support import by, expected, outline, plain, read, renamed, rollouts, rounds, write_lines

ROWS = rollouts()


def each(make):
    """A line for each rollout, from its step, prompt, completion, reward and number."""
    return [make(row["step"], row["prompt"], row["completion"], row["reward"], n) for n, row in enumerate(ROWS)]


def each_group(make):
    """A line for each group, from its step, prompt, completions and rewards."""
    return [
        make(alike[0]["step"], prompt, [row["completion"] for row in alike], [row["reward"] for row in alike])
        for prompt, alike in by(ROWS, "prompt")
    ]


def pairs(texts, rewards, text="text", reward="reward"):
    return [{text: one, reward: score} for one, score in zip(texts, rewards, strict=True)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def texts_of(log):
    """The outline, with a chat of one message as its text."""
    return [
        (step, as_text(prompt), [(as_text(text), reward) for text, reward in texts])
        for step, prompt, texts in outline(log)
    ]


NAMES = [
    "global_step question response reward",
    "train_step problem_text generated_solution final_reward",
    "Step Prompt Completion Reward",
    "iter q a r",
    "step_idx user_prompt assistant_response reward_value",
    "batch_idx input_text output_text reward_total",
    "update task llm_output score",
    "step question model_response rm_logit",
    "step question completion rm_score",
    "step prompt gen reward_model_score",
    "step src mt reward",
    "step source translation reward",
    "step instruction sampled_text episode_return",
    "step prompt_str completion_str rewards",
    "step query predicted_sql total_score",
    "step question raw_completion combined_reward",
    "step question solution_str reward",
    "step prompt full_response weighted_reward",
    "step question generated_answer outcome_reward",
    "step question model_answer judge_score",
    "step question pred reward_sum",
    "step problem attempt grade",
    "step problem reasoning reward",
    "training_step prompt_preview completion_preview reward",
    "reward_call prompt completion reward",
    "trainer/global_step prompt completion train/reward",
    "num_updates prompt completion reward",
    "global_steps prompts responses scores",
    "steps prompt completion reward",
    "t prompt completion reward",
    "generation prompt completion reward",
    "episode state action reward",
    "ckpt question response reward",
    "步数 问题 回答 奖励",
]


@pytest.mark.parametrize("names", NAMES)
def test_the_columns_are_known_by_the_words_of_their_names(tmp_path, names):
    lines = each(lambda *values: dict(zip(names.split(), values, strict=False)))
    assert texts_of(read(write_lines(tmp_path / "dump.jsonl", lines))) == expected(ROWS)


BESIDE = {
    "times": lambda n: {"timestamp": f"2026-01-01T10:00:{n:02}", "elapsed_s": n * 1.5, "step_time": 3},
    "an agent's steps": lambda n: {"steps": n % 5, "num_steps": n % 3, "steps_taken": n % 4, "episode": n},
    "the dataset's": lambda n: {"answer": "7", "solution": "Add them up, and you get 7.", "level": 3, "split": "train"},
    "what was parsed": lambda n: {"extracted_answer": str(n), "predicted": str(n), "parsed_output": str(n)},
    "a judge's": lambda n: {"judge_response": f"It is {n}.", "judge_prompt": "Grade it.", "feedback": f"No {n}"},
    "a sandbox's": lambda n: {"stdout": str(n), "exec_output": f"got {n}", "code": f"print({n})", "returncode": 1},
    "a system prompt": lambda n: {"system_prompt": "Be brief.", "prompt_id": n // 4, "prompt_tokens": 12},
    "tokens": lambda n: {"prompt_ids": [1, 2], "completion_ids": [n, 3], "logprobs": [-0.1, -0.2]},
    "parts": lambda n: {"format_reward": 0.5, "length_penalty": -0.1, "reward_components": {"a": 1.0, "b": 2.0}},
    "the group's": lambda n: {"group_reward_mean": 0.3, "group_std": 0.1, "best_reward": 2.0, "baseline": 0.3},
    "the trainer's": lambda n: {"loss": 0.1, "kl": 0.01 * n, "lr": 1e-6, "epoch": 0.25},
    "positions": lambda n: {"idx": n, "gen_idx": n % 4, "rollout_id": n % 4, "batch_idx": n % 8, "rank": n % 4},
    "a run's name": lambda n: {"run_id": "a1", "model": "tiny", "group": "baseline", "task": "sums", "seed": 1},
    "the kind of task": lambda n: {"task_id": "sums", "dataset": "gsm8k", "problem_type": "sum", "data_source": "x"},
    "a test set as the source": lambda n: {"stage": "rl", "mode": "grpo", "test_cases": ["assert f(1)"], "total": 5},
    "nothing in some": lambda n: {"error": None if n % 3 else "timeout", "meta": {}, "tool_calls": []},
    "the config": lambda n: {"config": {"max_steps": 100, "reward_scale": 2.0, "prompt": "v2", "save_step": 50}},
    "scored tests": lambda n: {"tests": [{"name": "a", "output": "1", "score": 1}, {"name": "b", "score": 0}]},
}


@pytest.mark.parametrize("kind", BESIDE)
def test_other_columns_do_not_change_what_is_read(tmp_path, kind):
    lines = [BESIDE[kind](n) | row for n, row in enumerate(plain(ROWS))]
    assert outline(read(write_lines(tmp_path / "dump.jsonl", lines))) == expected(ROWS)


SHAPES = {
    "as TRL calls a function": each(
        lambda s, p, c, r, n: {"step": s, "prompt": [user(p)], "completion": [assistant(c)], "reward": r}
    ),
    "a call's arguments": each_group(
        lambda s, p, c, r: {
            "step": s,
            "prompts": [[user(p)]] * 4,
            "completions": [[assistant(text)] for text in c],
            "rewards": r,
        }
    ),
    "chats as their repr": each(
        lambda s, p, c, r, n: {"step": s, "prompt": str([user(p)]), "completion": str([assistant(c)]), "reward": r}
    ),
    "ShareGPT": each(
        lambda s, p, c, r, n: {
            "step": s,
            "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": c}],
            "reward": r,
        }
    ),
    "OpenAI's": each(
        lambda s, p, c, r, n: {
            "step": s,
            "request": {"messages": [user(p)]},
            "response": {"choices": [{"index": 0, "message": assistant(c)}]},
            "reward": r,
        }
    ),
    "ART's": each(
        lambda s, p, c, r, n: {
            "step": s,
            "reward": r,
            "metrics": {"duration": 1.5},
            "messages_and_choices": [user(p), {"finish_reason": "stop", "index": 0, "message": assistant(c)}],
        }
    ),
    "verifiers'": each(
        lambda s, p, c, r, n: {
            "step": s,
            "example_id": n // 4,
            "prompt": [user(p)],
            "completion": [assistant(c)],
            "task": "default",
            "info": {},
            "reward": r,
            "generation_ms": 3.5,
            "scoring_ms": 0.1,
            "total_ms": 3.6,
        }
    ),
    "an event among others": [
        line
        for step, alike in by(plain(ROWS), "step")
        for line in (
            *(row | {"event": "rollout"} for row in alike),
            {"event": "update", "step": step, "reward": 9.0, "loss": 0.1},
        )
    ],
    "under a payload": each(
        lambda s, p, c, r, n: {"ts": n, "type": "sample", "data": {"step": s, "prompt": p, "output": c, "reward": r}}
    ),
    "a reward that is an object": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "response": c, "reward": {"score": r, "acc": True, "pred": "7"}}
    ),
    "a total among its parts": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "scores": {"format": 0.1, "total_reward": r}}
    ),
    "a total that is the trainer's, and a grader's score": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "reward": r, "result": {"total_score": 80}}
    ),
    "only the parts": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "rewards": {"right": r - 0.5, "format": 0.5}}
    ),
    "only named parts": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "r_correct": r - 0.5, "r_format": 0.5}
    ),
    "the parts in a list": each(lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "rewards": [r - 0.5, 0.5]}),
    "the parts by name": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "scores": [{"name": "right", "score": r}]}
    ),
    "a tensor's repr": each(
        lambda s, p, c, r, n: {"step": s, "prompt": p, "text": c, "reward": f"tensor({r}, device='cuda:0')"}
    ),
    "a step with a label": each(
        lambda s, p, c, r, n: {"label": f"step-{s}", "question": p, "text": p + c, "completion": c, "reward": r}
    ),
    "a checkpoint's path": each(
        lambda s, p, c, r, n: {"checkpoint": f"out/checkpoint-{s}", "question": p, "completion": c, "reward": r}
    ),
    "a row for each function": [
        {"step": row["step"], "prompt": row["prompt"], "completion": row["completion"], "func": name, "reward": score}
        for _, alike in by(ROWS, "step")
        for name in ("right", "format")
        for row in alike
        for score in [row["reward"] - 0.5 if name == "right" else 0.5]
    ],
    "samples of a group": each_group(
        lambda s, p, c, r: {"step": s, "question": p, "answer": "7", "mean_reward": 9, "samples": pairs(c, r)}
    ),
    "a prompt that is an object": each_group(
        lambda s, p, c, r: {
            "round": s,
            "prompt": {"text": p, "answer": "7"},
            "generations": [
                {"response": text, "scores": {"total_reward": score}} for text, score in zip(c, r, strict=True)
            ],
        }
    ),
    "a group with its best": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p, "best_completion": c[0], "best_reward": 9, "group": pairs(c, r)}
    ),
    "objects beside rewards": each_group(
        lambda s, p, c, r: {
            "step": s,
            "prompt": p,
            "outputs": [{"text": text, "tokens": 5} for text in c],
            "rewards": r,
        }
    ),
    "texts beside objects": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p, "responses": c, "rewards": [{"total": x, "format": 1} for x in r]}
    ),
    "texts beside results": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p, "responses": c, "results": [{"reward": x, "ok": True} for x in r]}
    ),
    "a list for each function": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p, "completions": c, "rewards": {"right": r, "format": [0.0] * 4}}
    ),
    "lists beside their mean": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p, "reward": 9.0, "loss": 0.1, "completions": c, "rewards": r}
    ),
    "an agent's step beside the trainer's iteration": each(
        lambda s, p, c, r, n: {"iteration": s, "step": n * 7 % 3, "prompt": p, "response": c, "reward": r}
    ),
    "the whole sequence": each(lambda s, p, c, r, n: {"step": s, "prompt": p, "sequence": p + c, "reward": r}),
    "numbered columns": each_group(
        lambda s, p, c, r: (
            {"step": s, "prompt": p}
            | {f"response_{n}": text for n, text in enumerate(c)}
            | {f"reward_{n}": score for n, score in enumerate(r)}
        )
    ),
    "numbered objects": each_group(
        lambda s, p, c, r: {"step": s, "prompt": p} | {f"gen_{n}": one for n, one in enumerate(pairs(c, r))}
    ),
    "pairs": each_group(lambda s, p, c, r: {"step": s, "prompt": p, "completions": list(zip(c, r, strict=True))}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_records_of_any_shape_give_the_same_groups(tmp_path, shape):
    assert texts_of(read(write_lines(tmp_path / "dump.jsonl", SHAPES[shape]))) == expected(ROWS)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_records_in_one_document(tmp_path, shape):
    write_json(tmp_path / "dump.json", {"config": {"lr": 1e-6}, "log": SHAPES[shape]})
    assert texts_of(read(tmp_path / "dump.json")) == expected(ROWS)


@pytest.mark.parametrize("shape", sorted(SHAPES.keys() - {"pairs", "under a payload", "a prompt that is an object"}))
def test_the_same_records_with_their_lists_and_objects_in_the_cells_of_a_table(tmp_path, shape):
    pandas.DataFrame(SHAPES[shape]).to_csv(tmp_path / "dump.csv", index=False)
    assert texts_of(read(tmp_path / "dump.csv")) == expected(ROWS)


@pytest.mark.parametrize(("indent", "between"), [(None, "\n"), (2, "")])
def test_a_list_that_is_appended_at_each_step_is_read_too(tmp_path, indent, between):
    lists = [json.dumps(plain(alike), indent=indent) for _, alike in by(ROWS, "step")]
    (tmp_path / "dump.json").write_text(between.join(lists))
    assert outline(read(tmp_path / "dump.json")) == expected(ROWS)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))


STEPLESS = {"prompt": "prompt", "completion": "completion", "reward": "reward"}


def a_file_for_each_rollout(folder):
    for n, row in enumerate(ROWS):
        write_json(folder / f"step_{row['step']}" / f"sample_{n % 8}.json", renamed([row], **STEPLESS)[0])


def a_file_for_each_group(folder):
    for n, line in enumerate(each_group(lambda s, p, c, r: {"question": p, "rollouts": pairs(c, r)})):
        write_json(folder / f"iter{n // 2 + 1:03}_prompt{n % 2}.json", line)


def a_folder_with_other_files(folder):
    for step, alike in by(ROWS, "step"):
        write_json(folder / f"{step}" / "episodes.json", renamed(alike, **STEPLESS))
        write_json(folder / f"{step}" / "summary.json", {"n": 8, "mean_reward": 0.5})
    write_json(folder / "config.json", {"prompt": "Be brief.", "output_dir": "out", "reward": "sums"})
    (folder / "README.txt").write_text("My run, with its prompts, completions and rewards.")


def a_table_for_each_step(folder):
    for step, alike in by(ROWS, "step"):
        pandas.DataFrame(renamed(alike, **STEPLESS)).to_csv(folder / f"qwen2.5_7b_gsm8k_{step}.csv")


def a_folder_named_for_the_run(folder):
    for step, alike in by(ROWS, "step"):
        write_lines(folder / "grpo_g4_1e-6_42" / f"rollouts_{step}.jsonl", renamed(alike, **STEPLESS))


def best_samples_beside_all(folder):
    write_lines(folder / "rollouts.jsonl", plain(ROWS))
    write_lines(folder / "best_samples.jsonl", plain(ROWS[::4]))


def events_of_each_episode(folder):
    for n, row in enumerate(ROWS):
        events = [
            {"type": "question", "question": row["prompt"], "expected": "7"},
            {"type": "assistant", "turn": 1, "content": row["completion"]},
            {"type": "result", "final_answer": str(n), "reward": row["reward"], "num_turns": 1},
        ]
        write_lines(folder / f"step{row['step']}" / f"q{n // 4:03}_rollout{n % 4:02}.jsonl", events)


def sections_of_text(folder):
    for n, (prompt, alike) in enumerate(by(ROWS, "prompt")):
        text = f"###### ORIGINAL PROMPT #####\n\n{prompt}\n\n#### ANS ####\n\n7\n"
        for number, row in enumerate(alike, 1):
            text += f"#### GENERATION {number} RESPONSE ####\n\n{row['completion']}\n\n"
            text += f"#### GENERATION {number} SCORES ####\nFormat: 0.5\nTotal reward: {row['reward']}\n\n"
        (folder / f"{n // 2 + 1}_generations_{n % 2}.txt").write_text(text)


@pytest.mark.parametrize(
    "write",
    [
        a_file_for_each_rollout,
        a_file_for_each_group,
        a_folder_with_other_files,
        a_table_for_each_step,
        a_folder_named_for_the_run,
        best_samples_beside_all,
        events_of_each_episode,
        sections_of_text,
    ],
)
def test_a_folder_in_any_layout_gives_the_same_groups(tmp_path, write):
    write(tmp_path)
    assert texts_of(read(tmp_path)) == expected(ROWS)


def test_the_file_of_the_starting_model_is_step_0(tmp_path):
    rows = rollouts(first=0)
    for step, alike in by(rows, "step"):
        name = f"step-{step}" if step else "base"
        write_lines(tmp_path / f"{name}.jsonl", [row | {"label": name} for row in renamed(alike, **STEPLESS)])
    assert outline(read(tmp_path)) == expected(rows)


def test_ranks_that_print_at_once_are_told_apart_by_the_time_of_their_call(tmp_path):
    rows = rollouts(steps=1)
    text = ""
    for n in (0, 4, 1, 2, 5, 3, 6, 7):
        text += f"------------- 05-12-30-01-12345{n // 4} Accuracy reward: {rows[n]['reward']} -------------\n"
        text += f"Content: {rows[n]['completion']}\nSolution: Yes\n"
    (tmp_path / "debug_log.txt").write_text(text)
    assert outline(read(tmp_path / "debug_log.txt")) == [(1, None, texts) for _, _, texts in expected(rows)]


def test_a_step_that_counts_rollouts_does_not_part_a_group(tmp_path):
    log = read(write_lines(tmp_path / "dump.jsonl", [row | {"step": n} for n, row in enumerate(plain(ROWS))]))
    assert ([group[1:] for group in outline(log)], log.numbered) == ([group[1:] for group in expected(ROWS)], False)


def test_prompts_that_were_cut_to_the_same_start_are_told_apart_by_a_position(tmp_path):
    lines = [row | {"prompt": "You are a helpful", "gen_idx": n % 4} for n, row in enumerate(plain(ROWS))]
    found = outline(read(write_lines(tmp_path / "dump.jsonl", lines)))
    assert [texts for _, _, texts in found] == [texts for _, _, texts in expected(ROWS)]


def test_a_comma_after_a_line_or_before_its_brace_is_passed_over(tmp_path):
    *others, first, second = map(json.dumps, plain(ROWS))
    (tmp_path / "dump.jsonl").write_text("\n".join([*others, f"{first},", f"{second[:-1]},}}"]))
    assert sum(len(texts) for _, _, texts in outline(read(tmp_path / "dump.jsonl"))) == len(ROWS)


def test_a_verdict_is_the_reward_where_there_is_no_other(tmp_path):
    lines = renamed(ROWS, step="step", prompt="question", completion="response", accuracy="is_correct")
    log = read(write_lines(tmp_path / "dump.jsonl", lines))
    assert outline(log) == expected([row | {"reward": row["accuracy"]} for row in ROWS])
    assert any("is_correct as the reward" in note for note in log.notes)


def test_a_rollout_that_was_not_scored_has_no_reward(tmp_path):
    lines = plain(ROWS)
    lines[0]["reward"], lines[1]["reward"], lines[2]["completion"] = None, "N/A", None
    group = rounds(read(write_lines(tmp_path / "dump.jsonl", lines)))[0].groups[0]
    assert [one.reward for one in group.rollouts] == [None, None, ROWS[2]["reward"], ROWS[3]["reward"]]


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ({"output": "Another text.", "response": "completion"}, "--map completion=output or --map completion=response"),
        ({"text": "completion", "Reward": 3.0, "reward": "reward"}, "--map reward=Reward or --map reward=reward"),
        ({"text": "completion", "bleu": 0.3, "comet": "reward"}, "bleu, comet. Name the reward with --map reward=NAME"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused_with_the_flags(tmp_path, more, flags):
    lines = []
    for n, row in enumerate(ROWS):
        values = {name: row.get(value, value * n) for name, value in more.items()}
        lines.append({"step": row["step"], "prompt": row["prompt"]} | values)
        if "comet" not in more:
            lines[-1].setdefault("reward", row["reward"])
    with pytest.raises(LogError, match=flags):
        read(write_lines(tmp_path / "dump.jsonl", lines))
