import gzip
import json
import math
from pprint import pformat

import pytest
from tensorboard.summary import Writer

from grpo_guard import diagnose
from grpo_guard.ingest import formats, json_document
from grpo_guard.ingest.log import read_log
from grpo_guard.records import StepMetrics
from tests.support import rows, shared

ROWS = [
    {
        "step": step,
        "loss": 0.0,
        "reward": reward,
        "kl": 0.125,
        "completions/mean_length": 281.875,
        "rewards/tag/mean": 0.5,
    }
    for step, reward in ((10, -0.25), (20, 0.5), (30, 1234.5))
]
STEPS = [
    StepMetrics(row["step"], row["reward"], {"tag": 0.5}, length=281.875, kl=0.125, loss=0.0) for row in ROWS
]  # fmt: skip
SUMMARY = {"step": 30, "train_runtime": 9.0, "train_loss": 0.3}
BAR = "\r 50%|\x1b[32m█████\x1b[0m| 1/2 [00:01<00:01]\r"


def lines(rows, show=json.dumps):
    return "".join(show(row) + "\n" for row in rows)


def table(delimiter=",", cell=str, name=str):
    return lines([map(name, ROWS[0]), *(map(cell, row.values()) for row in ROWS)], delimiter.join)


def printed(value):
    return lambda row: "{" + ", ".join(f"'{name}': {value(number)}" for name, number in row.items()) + "}"


def verl(row):
    names = ("step", "actor/pg_loss", "critic/score/mean", "actor/kl_loss", "response_length/mean", "rewards/tag/mean")
    pairs = " - ".join(f"{name}:{value}" for name, value in zip(names, row.values(), strict=True))
    return f"\x1b[36m(TaskRunner pid=7)\x1b[0m {pairs} - actor/ppo_kl:np.float64(9.0)"


def swift(row):
    return repr({"global_step/max_steps": f"{row['step']}/90"} | {k: v for k, v in row.items() if k != "step"})


def html(rows):
    return "<table>" + lines(rows, lambda row: "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>")


STATE = json.dumps({"log_history": [*ROWS, SUMMARY], "max_steps": 90}, indent=2)
UNSLOTH = ["Step", "Training Loss", "reward", "kl", "completions / mean_length", "rewards / tag / mean"]
FILES = {
    "trainer state": STATE,
    "trainer state, torn": STATE[: STATE.index("train_runtime")],
    "trainer state, pasted": f"```json\n{STATE}\n```\n",
    "list": json.dumps(ROWS),
    "columns": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas split": json.dumps({"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]}),
    "indented objects": lines(ROWS, lambda row: json.dumps(row, indent=1)),
    "lines": lines(ROWS),
    "lines, torn": lines(ROWS) + '{"step": 40, "loss": 0.0, "reward": 0.',
    "lines, reversed": lines(ROWS[::-1]),
    "lines from two ranks": lines(row for row in ROWS for _ in range(2)),
    "lines with a closing row of zeros": lines([*ROWS, {"step": 30, "reward": 0, "kl": 0}]),
    "lines, nested": lines({"step": row["step"], "metrics": row} for row in ROWS),
    "lines with pandas' blanks": lines(row | {"eval_reward": math.nan, "train_runtime": math.nan} for row in ROWS),
    "a line for each value": lines({"step": row["step"], name: row[name]} for row in ROWS for name in row),
    "console": "[2025-01-31 21:48] INFO {'reward': 5}\n" + lines(ROWS, lambda row: BAR + repr(row)),
    "console, quoted": lines(ROWS, printed(lambda value: f"'{value}'")),
    "console, numpy": lines(ROWS, printed(lambda value: f"np.float64({value})")),
    "console, tensors": lines(ROWS, printed(lambda value: f"tensor({value}, device='cuda:0')")),
    "console, wrapped": lines(ROWS, lambda row: repr(row).replace(", ", ",\n ")),
    "console, pairs": lines(ROWS, lambda row: "INFO " + " | ".join(f"{name}: {value}" for name, value in row.items())),
    "console, a printed list": repr(ROWS),
    "console, pprint": pformat(ROWS),
    "console, with a step of a plan": lines(ROWS, lambda row: repr(row | {"step": f"{row['step']}/90"})),
    "console, a line of a loop": lines(
        ROWS, lambda row: f"Step {row['step']}/90 | " + " | ".join(f"{k}: {v}" for k, v in row.items() if k != "step")
    ),
    "a list under a line of text": "My run:\n" + json.dumps(ROWS, indent=2),
    "verl's file logger": lines({"step": row["step"], "data": row | {"step": None}} for row in ROWS),
    "a table aligned with spaces": table("   ", lambda value: f"{value:>8}"),
    "verl": lines(ROWS, verl),
    "verl, torn": lines(ROWS, verl) + "step:40 - actor/pg_loss:0.0 - critic/score/mean:0.",
    "ms-swift": lines(ROWS, swift),
    "kaggle": json.dumps([{"stream_name": "stdout", "data": BAR + repr(row) + "\r\n"} for row in ROWS]),
    "kaggle, torn": json.dumps([{"stream_name": "stdout", "data": f"{row}\n"} for row in [*ROWS, ROWS[0]]])[:-30],
    "unsloth's notebook": json.dumps(
        {"cells": [{"outputs": [{"data": {"text/html": [html([UNSLOTH, *(row.values() for row in ROWS)])]}}]}]}
    ),
    "unsloth's table": lines([UNSLOTH, ["--"] * 6, *(map(str, row.values()) for row in ROWS)], " | ".join),
    "csv": table(),
    "csv, torn": table() + "40,0.0,0.",
    "csv with titles and a total": "My run, second try\n\n" + table() + "Total,0,1234.75,,,\n",
    "csv with tabs": table("\t"),
    "csv with decimal commas": table(";", lambda value: f"{value:_}".replace(".", ",").replace("_", ".")),
    "csv with thousands": table(cell=lambda value: f'"{value:,}"'),
    "csv of a W&B history": table(name=lambda name: "train/" + name.replace("step", "global_step")),
    "csv of a W&B chart": table(name=lambda name: '"Step"' if name == "step" else f'"run-7 - train/{name}"'),
    "csv with a line for each value": "step,tag,value\n"
    + lines((f"{row['step']},{name},{row[name]}" for row in ROWS for name in row), str),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_of_a_log_gives_the_same_steps(name, encoding, newline, tmp_path):
    (tmp_path / "log").write_text(FILES[name], encoding=encoding, newline=newline)
    assert list(read_log(tmp_path / "log").steps()) == STEPS


def test_a_new_format_is_a_reader_and_a_line_in_the_table(tmp_path, monkeypatch):
    def read(log, metadata):
        metadata.format = "mine"
        for line in log.lines(skip=len("MINE\n")):
            step, reward = line.split(">")
            yield {"global_step": step, "reward_mean": reward}

    mine = formats.Format(lambda log: log.text_head.startswith("MINE\n"), read)
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, mine])
    (tmp_path / "log").write_bytes(gzip.compress("MINE\r\n1>0.25\r\n2>0.5\r\n".encode("utf-16")))
    log = read_log(tmp_path / "log")
    assert (log.format, list(log.steps())) == ("mine", [StepMetrics(1, 0.25), StepMetrics(2, 0.5)])


def test_gzip_and_utf16_without_a_mark(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(table().encode("utf-16-be")))
    assert list(read_log(tmp_path / "log").steps()) == STEPS


@pytest.mark.parametrize("name", ["trainer state", "ms-swift"])
def test_the_planned_length_is_found(name, tmp_path):
    (tmp_path / "log").write_text(FILES[name])
    assert read_log(tmp_path / "log").planned_steps == 90


def test_a_large_trainer_state_is_streamed_with_its_nan_and_its_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(json_document, "_CHUNK", 700)
    monkeypatch.setattr(json_document, "_WHOLE_CHARACTERS", 1000)
    history = [{"step": step, "reward": step / 8, "kl": math.nan if step == 77 else 0.5} for step in range(1, 201)]
    (tmp_path / "log").write_text(json.dumps({"log_history": history, "max_steps": 900}, indent=2))
    log = read_log(tmp_path / "log")
    assert [(row.reward, row.kl == 0.5) for row in log.steps()] == [(s / 8, s != 77) for s in range(1, 201)]
    assert (log.format, log.planned_steps) == ("trainer state", 900)


def test_tensorboard_events_are_read_and_a_flipped_byte_is_noticed(tmp_path):
    writer = Writer(str(tmp_path / "runs" / "first"))
    for row in ROWS:
        for name in list(row)[1:]:
            writer.add_scalar(f"train/{name}", row[name], row["step"])
    writer.close()
    assert list(read_log(tmp_path).steps()) == STEPS
    (path,) = tmp_path.glob("runs/*/*")
    path.write_bytes(path.read_bytes().replace(b"\x00\x00\x80\xbe", b"\x00\x00\x80\x3e"))  # the sign of -0.25
    log = read_log(tmp_path)
    assert [row.reward for row in log.steps()] == [None, 0.5, 1234.5]
    assert log.notes == ("Left out: 1 torn or damaged record.",)


def test_an_output_folder_gives_its_newest_checkpoint(tmp_path):
    for step, count in ((90, 1), (100, 3)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"log_history": ROWS[:count]}))
    assert list(read_log(tmp_path).steps()) == STEPS


def test_every_public_log_is_read_as_labelled():
    keys = ("rows", "first_step", "last_step", "reward_first", "reward_last")
    for label in rows(shared("public-runs/labels.jsonl")):
        diagnosis = diagnose(shared(f"public-runs/{label['file']}"))
        assert [getattr(diagnosis, key) for key in keys] == [label[key] for key in keys], label["file"]
        unchecked = [kind in diagnosis.not_checked for kind in ("kl_blowup", "entropy_collapse")]
        has_kl = label["has_kl"] and label["file"] != "run-14.md"  # whose KL is 0 in every row
        assert unchecked == [not has_kl, not label["has_entropy"]], label["file"]
