import gzip
import json
import random

import pandas
import pytest

from grpo_guard import diagnose, load_rollouts
from grpo_guard._core.json_values import as_text
from grpo_guard.ingest.metadata import LogError
from tests.ingest.dumps.support import (
    by,
    expected,
    outline,
    plain,
    read,
    renamed,
    rollouts,
    rounds,
    verl_rows,
    with_advantages,
    write_lines,
)
from tests.support import rows as json_rows
from tests.support import shared

ROWS = rollouts()
FRAME = pandas.DataFrame(plain(ROWS))


def chat(role, text):
    return {"role": role, "content": text}


def column(rows, name):
    return [row[name] for row in rows]


def groups_of(rows):
    return [
        {"question": prompt, "rollouts": renamed(alike, completion="text", reward="score")}
        for prompt, alike in by(rows, "prompt")
    ]


LINES = {
    "plain": plain(ROWS),
    "own names": renamed(ROWS, step="iteration", prompt="question", completion="model_output", reward="total_reward"),
    "camel case": renamed(ROWS, step="globalStep", prompt="promptText", completion="generatedText", reward="Score"),
    "a name that says nothing": renamed(ROWS, step="step", prompt="query", completion="y", reward="r"),
    "the model's answer": renamed(ROWS, step="step", prompt="problem", completion="answer", reward="reward"),
    "verl": verl_rows(ROWS),
    "beside the dataset's output": [
        {"step": r["step"], "instruction": r["prompt"], "output": "7", "text": r["completion"], "reward": r["reward"]}
        for r in ROWS
    ],
    "beside a preview and statistics": [
        r | {"completion_preview": "Let", "completion_len": 3, "mean_reward": 9.0, "normalized_reward": 5.0}
        for r in plain(ROWS)
    ],
    "nested": [
        {
            "meta": {"step": r["step"]},
            "prompt": r["prompt"],
            "response": {"text": r["completion"]},
            "reward": {"total": r["reward"], "format": 1},
        }
        for r in ROWS
    ],
    "numbers as text": [r | {"step": str(r["step"]), "reward": str(r["reward"])} for r in plain(ROWS)],
    "after a line of settings": [{"model": "tiny", "lr": 1e-6}, *plain(ROWS)],
    "parallel lists for a group": [
        {
            "step": a[0]["step"],
            "prompt": p,
            "completions": column(a, "completion"),
            "rewards": column(a, "reward"),
            "reward_mean": 9,
        }
        for p, a in by(ROWS, "prompt")
    ],
    "parallel lists for a step": [
        {
            "step": s,
            "prompts": [p for p, _ in by(a, "prompt")],
            "responses": column(a, "completion"),
            "scores": column(a, "reward"),
        }
        for s, a in by(ROWS, "step")
    ],
    "lists of lists": [
        {
            "step": s,
            "prompts": [p for p, _ in by(a, "prompt")],
            "generations": [column(g, "completion") for _, g in by(a, "prompt")],
            "rewards": [column(g, "reward") for _, g in by(a, "prompt")],
        }
        for s, a in by(ROWS, "step")
    ],
    "groups in a step, under its mean": [
        {"step": s, "reward": 9.0, "groups": groups_of(a)} for s, a in by(ROWS, "step")
    ],
    "a position that is no group": [r | {"sample_idx": n % 4, "group_index": n % 4} for n, r in enumerate(plain(ROWS))],
    "an id for each row": [r | {"uid": f"u{n}"} for n, r in enumerate(plain(ROWS))],
}


@pytest.mark.parametrize("layout", LINES)
def test_json_lines_in_any_layout_give_the_same_groups(tmp_path, layout):
    assert outline(read(write_lines(tmp_path / "dump.jsonl", LINES[layout]))) == expected(ROWS)


FILES = {
    "a.csv": lambda path: FRAME.to_csv(path),
    "b.csv": lambda path: FRAME.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252"),
    "c.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16", lineterminator="\r\n"),
    "d.csv": lambda path: path.write_text(f"My run\n\n{FRAME.to_csv(index=False)}\n", encoding="utf-8-sig"),
    "pasted.csv": lambda path: path.write_text(f"```\n{FRAME.to_csv(index=False, sep='|').replace('|', '| ')}```\n"),
    "a.parquet": FRAME.to_parquet,
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "line.json": lambda path: FRAME.to_json(path, orient="records"),
    "columns.json": FRAME.to_json,
    "table.json": lambda path: FRAME.to_json(path, orient="split"),
    "by_step.json": lambda path: path.write_text(json.dumps({f"step_{s}": groups_of(a) for s, a in by(ROWS, "step")})),
    "indented.jsonl": lambda path: path.write_text("\n".join(json.dumps(row, indent=1) for row in plain(ROWS))),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, plain(ROWS))).encode())),
}


@pytest.mark.parametrize("name", FILES)
def test_any_kind_of_file_gives_the_same_groups(tmp_path, name):
    FILES[name](tmp_path / name)
    assert outline(read(tmp_path / name)) == expected(ROWS)


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.jsonl",
        "rollouts/step_{:04}.jsonl",
        "out/global_step{}/samples.jsonl",
        "gen_{}_rank0.jsonl",
        "step{}_2026010{}_1200.jsonl",
    ],
)
def test_a_file_or_folder_for_each_step_gives_its_step(tmp_path, pattern):
    rows = rollouts(steps=4, first=8)  # whose names do not sort as their numbers do
    for step, alike in by(rows, "step"):
        write_lines(
            tmp_path / pattern.format(step, step - 7),
            renamed(alike, prompt="prompt", completion="response", reward="reward"),
        )
    assert outline(read(tmp_path)) == expected(rows)


def test_files_of_several_ranks_and_rows_in_any_order_are_put_together(tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_guard.ingest.dumps.spool._WAITING_BYTES", 5000)
    rows = plain(rollouts(steps=12))
    shuffled = random.Random(0).sample(rows, len(rows))
    for rank in range(2):
        write_lines(tmp_path / f"rollouts_rank{rank}.jsonl", shuffled[rank::2])
    found = [(step, prompt, sorted(texts)) for step, prompt, texts in outline(read(tmp_path))]
    assert sorted(found) == sorted((step, prompt, sorted(texts)) for step, prompt, texts in expected(rows))


def test_a_whole_conversation_is_parted_into_prompt_and_completion(tmp_path):
    turns = [chat("assistant", "Call."), chat("tool", "3")]
    lines = [
        {
            "step": r["step"],
            "messages": [
                chat("system", "Be brief."),
                chat("user", r["prompt"]),
                *turns,
                chat("assistant", r["completion"]),
            ],
            "reward": r["reward"],
        }
        for r in ROWS
    ]
    (_, prompt, texts), *others = outline(read(write_lines(tmp_path / "a.jsonl", lines)))
    assert (prompt[-1], len(others), len(texts)) == (chat("user", ROWS[0]["prompt"]), 5, 4)
    assert texts[0][0] == [*turns, chat("assistant", ROWS[0]["completion"])]


def test_the_turns_of_an_episode_are_one_rollout(tmp_path):
    lines = [
        r | {"turns": [{"response": r.pop("completion"), "reward": 0}, {"response": "Done.", "reward": 0}]}
        for r in plain(ROWS)
    ]
    (group, *_) = rounds(read(write_lines(tmp_path / "a.jsonl", lines)))[0].groups
    assert [(len(one.completion), one.reward) for one in group.rollouts] == [(2, row["reward"]) for row in ROWS[:4]]


def test_nemo_rl_wraps_each_value_in_a_list(tmp_path):
    for step, alike in by(ROWS, "step"):
        lines = [
            {
                "content": [[r["prompt"], r["completion"]]],
                "rewards": [9.0],
                "filtered_rewards": [r["reward"]],
                "input_lengths": [50],
                "advantages": [[0.1, 0.1]],
                "idx": n,
            }
            for n, r in enumerate(alike)
        ]
        write_lines(tmp_path / f"train_data_step{step}.jsonl", lines)
    write_lines(
        tmp_path / "val_data_step2.jsonl",
        [{"content": [[chat("user", "q"), chat("assistant", "a")]], "rewards": [0.25]}],
    )
    log = read(tmp_path)
    assert outline(log) == expected(ROWS)
    assert [(row.held_out, row.length) for row in log.steps()] == [(None, None), (0.25, None), (None, None)]


def test_rollouts_without_text_still_give_their_groups(tmp_path):
    for step, alike in by(ROWS, "step"):
        lines = [
            {
                "split": "train",
                "iteration": step,
                "group_idx": n // 4,
                "traj_idx": n % 4,
                "total_reward": r["reward"],
                "final_reward": 0.0,
                "steps": [{"step_idx": 0, "reward": 1.0, "logs": {}}],
            }
            for n, r in enumerate(alike)
        ]
        write_lines(tmp_path / f"iteration_{step:06}" / "train_rollout_summaries.jsonl", lines)
    assert outline(read(tmp_path)) == [
        (step, None, [(None, reward) for _, reward in texts]) for step, _, texts in expected(ROWS)
    ]


def test_the_debug_text_of_a_reward_function_is_a_dump(tmp_path):
    rows = rollouts(steps=20)
    text = ""
    for row in rows:
        text += f"------------- 05-12-30-01-123456 Accuracy reward: {row['reward']} -------------\n"
        text += f"Content: {row['completion']}\nSolution: it is long\nSolution: {row['prompt']}\n"
    (tmp_path / "debug_log.txt").write_text(text)
    log = read(tmp_path / "debug_log.txt")
    assert [texts for _, _, texts in outline(log)] == [
        [(f"{text}\nSolution: it is long", reward) for text, reward in texts] for _, _, texts in expected(rows)
    ]
    assert (log.numbered, len(rounds(log))) == (False, 3)


def swift_line(rows, step):
    table = {
        "step": [str(step)] * len(rows),
        "prompt": column(rows, "prompt"),
        "completion": column(rows, "completion"),
    }
    return table | {
        "MathAccuracy": column(rows, "accuracy"),
        "Format": column(rows, "layout"),
        "advantages": column(rows, "advantage"),
        "entropy": [0.3] * len(rows),
    }


def test_ms_swift_repeats_a_table_and_adds_an_evaluations(tmp_path):
    rows = with_advantages(rollouts(steps=6, groups=4))
    lines = [swift_line(alike, step) for step, alike in by(rows, "step")]
    evaluation = with_advantages(rollouts(steps=1, seed=5))
    lines[2:2] = [swift_line(evaluation, 2)]
    lines += [lines[-1] | {"step": ["7"] * 16}, lines[-1] | {"step": ["7"] * 16}]
    log = read(write_lines(tmp_path / "completions.jsonl", lines))
    assert outline(log) == expected(rows)
    assert [(step, len(texts)) for step, _, texts in outline(log, "eval")] == [(2, 4), (2, 4)]
    assert (log.setup.framework, next(log.steps()).weights) == ("ms-swift", {"MathAccuracy": 1.0, "Format": 0.5})


@pytest.mark.parametrize(
    ("weights", "scaled", "found"),
    [((1, 1), True, (1, 1)), ((2, 0.5), False, (2, 0.5)), ((2, -0.5), True, (1, -0.25)), ((3, 0), True, (1, 0))],
)
def test_the_advantages_give_the_weights_of_the_functions(tmp_path, weights, scaled, found):
    rows = [r | {"reward": weights[0] * r["accuracy"] + weights[1] * r["layout"]} for r in rollouts(steps=5)]
    frame = pandas.DataFrame(with_advantages(rows, scaled=scaled)).drop(columns="reward")
    frame.to_parquet(tmp_path / "a.parquet")
    assert tuple(next(read(tmp_path / "a.parquet").steps()).weights.values()) == found


@pytest.mark.parametrize("order", ["aab", "aba", "aaa"])
def test_a_prompt_that_comes_twice_in_a_step_is_two_groups_if_the_advantages_say_so(tmp_path, order):
    rows = with_advantages([r | {"prompt": order[n // 4]} for n, r in enumerate(plain(rollouts(steps=1, groups=3)))])
    assert [(prompt, len(texts)) for _, prompt, texts in outline(read(write_lines(tmp_path / "a.jsonl", rows)))] == [
        (prompt, 4) for prompt in order
    ]


def test_one_prompt_with_different_images_is_told_apart_by_its_right_answer(tmp_path):
    rows = [
        r | {"prompt": "How many?", "ground_truth": r["prompt"], "answer": r["completion"][-1]} for r in plain(ROWS)
    ]
    first = rounds(read(write_lines(tmp_path / "a.jsonl", rows)))[0]
    assert [(dict(group.columns), len(group.rollouts)) for group in first.groups] == [
        ({"ground_truth": f"What is 1 + {n}?"}, 4) for n in (0, 1)
    ]


def test_one_answer_that_is_right_for_one_image_and_wrong_for_another_is_no_inconsistency(tmp_path):
    rows = rollouts(steps=30, groups=4)
    is_red = random.Random(0).choices((0, 1), k=len(rows))
    for number, row in enumerate(rows):
        row["completion"] = "yes" if number % 2 else "no"
        row["reward"] = float(number % 2 == is_red[number // 4])
    found = []
    for prompt in ("Is it red?", "<image> Is it red?"):
        lines = with_advantages([row | {"prompt": prompt} for row in plain(rows)])
        found.append(
            "inconsistent_reward" in {f.kind for f in diagnose(write_lines(tmp_path / "a.jsonl", lines)).findings}
        )
    assert found == [True, False]


def test_scores_are_functions_or_checks_and_other_columns_are_the_datasets(tmp_path):
    rng = random.Random(0)
    rows = [
        r
        | {
            "rewards": {"format": r.pop("layout")},
            "correct": bool(r.pop("accuracy")),
            "is_solved": rng.random() < 0.5,
            "gold_score": 0.5,
            "topic": "sums",
            "logp": rng.random(),
            "num_tokens": 7,
            "finish_reason": "length",
        }
        for r in rollouts()
    ]
    log = read(write_lines(tmp_path / "a.jsonl", rows))
    group = rounds(log)[0].groups[0]
    one = group.rollouts[0]
    assert (set(one.rewards), set(one.checks), group.columns) == (
        {"format", "correct"},
        {"is_solved", "gold_score"},
        {"topic": "sums"},
    )
    assert (one.length, one.truncated, any("Not read from the dump: logp." in note for note in log.notes)) == (
        7,
        True,
        True,
    )


def test_an_ambiguous_dump_is_refused_with_the_flags_and_read_with_one(tmp_path):
    rows = [r | {"response_a": r["completion"], "response_b": r.pop("completion").upper()} for r in plain(ROWS)]
    path = write_lines(tmp_path / "a.jsonl", rows)
    with pytest.raises(LogError, match="--map completion=response_a or --map completion=response_b"):
        read(path)
    assert outline(read(path, completion="response_a")) == expected(ROWS)
    with pytest.raises(LogError, match=r"'respons_a', which it does not have"):
        read(write_lines(path, plain(ROWS)), completion="respons_a")


def test_a_reward_under_a_name_of_its_own_is_asked_for(tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl",
        [r | {"id": 3} for r in renamed(ROWS, step="t", prompt="prompt", completion="completion", reward="goodness")],
    )
    with pytest.raises(LogError, match=r"goodness.*--map reward=NAME"):
        read(path)
    assert outline(read(path, reward="goodness", step="t")) == expected(ROWS)
    assert load_rollouts(path, names={"reward": "goodness"}).num_rows == len(ROWS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reward": "high"}, "record 9, reward: 'high' is not a number"),
        ({"step": -1}, "record 9, step: '-1' is no step"),
    ],
)
def test_a_bad_value_is_named_with_its_place(tmp_path, change, cause):
    rows = plain(ROWS)
    rows[8] |= change
    with pytest.raises(LogError, match=cause):
        read(write_lines(tmp_path / "a.jsonl", rows))


def test_a_torn_record_and_a_half_written_file_are_left_out_with_a_note(tmp_path):
    for step, alike in by(plain(ROWS), "step"):
        pandas.DataFrame(alike).to_parquet(tmp_path / f"{step}.parquet")
    (tmp_path / "4.parquet").write_bytes(b"PAR1 and no more")
    log = read(tmp_path)
    assert (outline(log), "1 file, such as 4.parquet" in log.notes[-1]) == (expected(ROWS), True)
    path = write_lines(tmp_path / "torn" / "a.jsonl", plain(ROWS))
    path.write_text(path.read_text() + '{"step": 4, "prom')
    log = read(path)
    assert (outline(log), "1 torn or damaged record" in log.notes[-1]) == (expected(ROWS), True)


def test_a_resume_replaces_steps_and_a_new_start_is_another_run(tmp_path):
    first, again = plain(rollouts(steps=10)), plain(rollouts(steps=8, first=5, seed=1))
    assert outline(read(write_lines(tmp_path / "a.jsonl", first + again))) == expected(first[:32] + again)
    false_start = plain(rollouts(steps=3, seed=2))
    path = write_lines(tmp_path / "a.jsonl", first + false_start)
    assert (outline(read(path)), outline(read(path, "2"))) == (expected(first), expected(false_start))


def test_a_step_that_starts_again_in_each_epoch_goes_on(tmp_path):
    rows = [r | {"epoch": (r["step"] - 1) // 4, "step": (r["step"] - 1) % 4 + 1} for r in plain(rollouts(steps=12))]
    assert outline(read(write_lines(tmp_path / "a.jsonl", rows))) == expected(rollouts(steps=12))


def test_a_log_with_a_sample_in_each_row_stays_a_log(tmp_path):
    rows = [{"step": step, "loss": 0.1, "reward": 0.5, "prompt": "p", "completion": f"c{step}"} for step in range(9)]
    log = read(write_lines(tmp_path / "a.jsonl", rows))
    assert (log.rollouts, [row.loss for row in log.steps()]) == (None, [0.1] * 9)


@pytest.mark.parametrize("metrics", [{}, {"loss": 0.1}])
def test_a_log_of_several_runs_with_a_remark_in_each_row_stays_a_log(tmp_path, metrics):
    rows = [
        {"step": n % 10, "reward": 0.5, "hard": [{"task": "a b"}], "remark": f"Remark {n}" + " and so on" * 9} | metrics
        for n in range(30)
    ]
    assert read(write_lines(tmp_path / "a.jsonl", rows)).rollouts is None


def test_a_folder_with_the_dumps_of_two_runs_is_refused(tmp_path):
    for run in ("seed1", "seed2"):
        write_lines(tmp_path / run / "rollouts.jsonl", plain(ROWS))
    with pytest.raises(LogError, match="2 dumps of rollouts: seed1/rollouts"):
        read(tmp_path)


def test_secrets_are_masked_and_half_a_character_is_kept(tmp_path):
    token = "hf_" + "a1" * 17
    rows = [
        r | {"prompt": f"{r['prompt']} {token}", "completion": f"\ud83d {token}", "api_key": token} for r in plain(ROWS)
    ]
    table = load_rollouts(write_lines(tmp_path / "a.jsonl", rows))
    assert (table.num_rows, token in str(table.to_pylist())) == (len(ROWS), False)


@pytest.mark.parametrize("name", ["search-agent", "reward-model", "ultrasound", "charts", "counting"])
def test_every_real_dump_is_read_whole(name):
    (label,) = (row for row in json_rows(shared("rollouts/labels.jsonl")) if row["file"].startswith(name))
    path = shared(f"rollouts/{label['file']}")
    found = sorted((step, as_text(text), reward) for step, _, texts in outline(read(path)) for text, reward in texts)
    lines = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    assert found == sorted((row["step"], row["completion"], row["reward"]) for row in lines)
    assert (len(found), len({step for step, _, _ in found})) == (label["rollouts"], label["steps"])


def test_a_folder_of_completions_gives_ties_and_degenerate_text(tmp_path):
    for step in (1, 2):
        columns = {"step": [step] * 4, "prompt": list("aabb"), "completion": ["!!!!", "!!!!", "x", str(step)]}
        columns |= {"tag": [0.0, 0.0, 1.0, 0.0], "advantage": [0.0, 0.0, 1.0, -1.0]}
        pandas.DataFrame(columns).to_parquet(tmp_path / f"completions_{step:05}.parquet")
    steps = [
        (row.step, row.reward, row.rewards, row.tied_share, row.degenerate_share) for row in read(tmp_path).steps()
    ]
    assert steps == [(step, 0.25, {"tag": 0.25}, 0.5, 0.5) for step in (1, 2)]
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.rows, diagnosis.reward_last, diagnosis.findings[0].kind) == (8, None, "degenerate_text")


@pytest.mark.parametrize("split", ["heldout", "holdout", "ood", "unseen"])
def test_rows_that_are_marked_as_held_out_are_no_training(tmp_path, split):
    rows = rollouts(steps=3)
    lines = [row | {"split": "train"} for row in rows] + [row | {"split": split} for row in rollouts(steps=1, seed=5)]
    log = read(write_lines(tmp_path / "rollouts.jsonl", lines))
    assert (outline(log), bool(outline(log, "eval"))) == (expected(rows), True)
