import math

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import to_plain
from grpo_guard.records import StepMetrics
from grpo_guard.store.files import json_line, read_lines
from tests.support import python, rows


def test_a_non_finite_value_is_null_and_stays_apart_from_an_unknown_one(tmp_path):
    path = tmp_path / "steps.jsonl"
    path.write_bytes(json_line(StepMetrics(1, kl=math.inf, rewards={"a.b": math.nan, "c": None})))
    assert rows(path)[0]["non_finite"] == ["rewards.a.b", "kl"]
    (row,) = read_lines(path, StepMetrics)
    assert (row.kl, math.isnan(row.rewards["a.b"]), row.rewards["c"]) == (math.inf, True, None)


def test_a_torn_last_line_is_left_out_and_a_damaged_one_named(tmp_path):
    path = tmp_path / "steps.jsonl"
    path.write_text('{"step": 1}\n{"step": 2, "k')
    assert [row.step for row in read_lines(path, StepMetrics)] == [1]
    path.write_text('{"step": 1}\noops\n{"step": 3}\n')
    with pytest.raises(InputError, match="line 2"):
        list(read_lines(path, StepMetrics))
    path.write_text('{"step": 1, "kl": "high"}\n')
    with pytest.raises(InputError, match="record 1: kl"):
        list(read_lines(path, StepMetrics))


def test_a_write_that_runs_out_of_room_leaves_whole_files(tmp_path):
    script = """
import resource, sys
from grpo_guard import TrainingMonitor
monitor = TrainingMonitor(sys.argv[1])
for limit in (10**6, 300, 10**6):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 10**6))
    monitor.log_trainer_metrics(global_step=limit, trainer_metrics={"note": "x" * 200})
"""
    result = python("-c", script, tmp_path)
    assert (result.returncode, result.stderr.count("Training goes on")) == (0, 1)
    assert [row["global_step"] for row in rows(tmp_path / "training_stability.jsonl")] == [10**6] * 2
    assert {path.name for path in tmp_path.iterdir()} == {"training_stability.jsonl", "latest_summary.json"}


def test_any_object_becomes_plain():
    loop = []
    loop += [loop, loop]
    plain = to_plain({1: loop, "image": object(), "set": {2, 1}, "bytes": b"x"})
    assert plain == {"1": ["<nested too deeply>"] * 2, "image": "<object>", "set": [1, 2], "bytes": "<bytes>"}
