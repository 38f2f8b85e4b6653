import json
import lzma
import math
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_guard import diagnose
from grpo_guard.ingest import row_store
from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.metadata import LogError
from grpo_guard.records import StepMetrics
from grpo_guard.stats.columns import Columns
from tests.ingest.test_formats import FILES


@pytest.fixture
def read(tmp_path):
    def read(content, run=None):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / "log", run)

    return read


def steps(first, last, reward):
    return [{"step": step, "reward": reward} for step in range(first, last + 1)]


def rewards(log):
    return [(row.step, row.reward) for row in log.steps()]


def test_a_resume_replaces_the_steps_that_it_trains_again(read):
    log = read(steps(1, 4, 0) + steps(3, 5, 1))
    assert rewards(log) == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]
    assert "2 rows that a resume" in log.notes[0]


def console(rows):
    return "".join(f"{ {'loss': 0.0, 'grad_norm': 0.5} | row!r}\n" for row in rows)


@pytest.mark.parametrize(
    "stray", ["[response] step: 1, reward: 9", '{"step": "first add", "reward": 9}', "{'step': 1, 'reward': 9}", "same"]
)
def test_a_stray_print_or_another_ranks_copy_changes_nothing(read, stray):
    lines = console({"reward": number, "epoch": number / 3} for number in (1, 2, 3)).splitlines()
    text = "".join(f"{line}\n{line if stray == 'same' else stray}\n" for line in lines)
    assert rewards(read(text)) == [(1, 1), (2, 2), (3, 3)]


def test_a_progress_bar_gives_the_plan_and_the_steps_of_a_row(read):
    log = read("".join(f" 1%|#  | {n * 10}/500 [00:01]\r" + console([{"reward": n}]) for n in range(1, 21)))
    assert (log.planned_steps, log.numbered, rewards(log)[-1]) == (500, False, (200, 20))


def test_a_console_that_begins_halfway_is_not_the_whole_run(read):
    text = console({"reward": 0.3 + n % 3 / 50, "epoch": n / 400} for n in range(201, 401))
    assert read(text + "{'train_runtime': 9}\n").planned_steps == 400


def test_a_nested_value_in_the_first_row_does_not_spoil_the_rest(read):
    assert rewards(read([{"step": 1, "reward": {}}, *steps(2, 3, 1)])) == [(2, 1), (3, 1)]


@pytest.mark.parametrize("start", ["step", "step: 1", "{'reward'", "{'loss': 0, 'rewards/a"])
def test_a_huge_run_of_spaces_is_passed_over(read, start):
    assert rewards(read(f"log\n{start}{' ' * 2_000_000}x'}}\n" + console([{"reward": 1}]))) == [(1, 1)]


def test_a_false_start_does_not_hide_the_run_before_it(read):
    assert len(rewards(read(steps(1, 9, 0) + steps(1, 2, 1)))) == 9


def test_rewards_that_disagree_about_a_step_are_noted(read):
    assert "1 row with another reward" in read(steps(1, 1, 0.5) + steps(1, 2, 1)).notes[0]


def test_wandbs_own_counter_is_not_taken_for_optimizer_steps(read, tmp_path):
    read([{"_step": 40 * n, "reward": 0.3 + n % 3 / 50} for n in range(100)])
    assert diagnose(tmp_path / "log").findings == ()


def test_a_restart_is_a_new_run_and_the_last_is_the_default(read):
    rows = steps(1, 3, 0) + steps(1, 2, 1)
    assert (rewards(read(rows)), len(rewards(read(rows, "1")))) == ([(1, 1), (2, 1)], 3)
    assert "run 2 of 2" in read(rows).notes[0]


def test_without_steps_rows_are_counted_and_the_epoch_shows_a_restart(read):
    log = read([{"loss": 0, "reward": reward, "epoch": epoch} for reward in (0, 1) for epoch in (0.0, 0.0, 0.1)])
    assert (log.numbered, rewards(log)) == (False, [(1, 1), (2, 1), (3, 1)])


def test_an_evaluation_is_never_a_training_row(read):
    evaluations = [{"step": 1, "eval_reward": 7}, {"step": 2, "eval_loss": 0, "reward": 8}]  # the second is older TRL's
    log = read([steps(1, 1, 0)[0], *evaluations, {"step": 3, "train_runtime": 5, "reward": 9}])
    assert [(row.reward, row.held_out) for row in log.steps()] == [(0, 7), (None, 8)]


def test_the_first_row_of_a_step_holds_and_later_ones_fill_it_in(read):
    rows = [{"step": 1, "rewards/a": 1, "rewards/b": 2}, {"step": 1, "reward": 9, "rewards/a": 5, "kl": 0.5}]
    assert list(read(rows).steps()) == [StepMetrics(1, 9.0, {"a": 1.0, "b": 2.0}, kl=0.5)]


def test_a_nan_is_a_blank_only_where_the_row_has_no_rollouts(read):
    rows = [{"step": step, "reward": math.nan, "length": length, "loss": 0} for step, length in ((1, 9), (2, math.nan))]
    assert repr(rewards(read(rows))) == "[(1, nan), (2, None)]"


def test_runs_side_by_side_must_be_chosen(read):
    text = "Step,a - reward,a - reward__MIN,b - reward\n1,0.5,0,\n2,0.75,0,0.25\n"
    assert rewards(read(text, "b")) == [(2, 0.25)]
    with pytest.raises(LogError, match="Choose one with --run: a, b"):
        read(text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("step,reward\n", "no rows"),
        ([{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}], "not the log of an RL run. It has: step, loss"),
        ([{"step": 1, "loss": 0.7, "rewards/chosen": 1, "rewards/margins": 2}] * 2, "not the log of an RL run"),
        ("step,loss\n1,2\n", "no column is a reward"),
        ('step,reward\n1,"1,234"\n', "line 2, column reward: '1,234' may have a decimal comma"),
        ("step,reward\n1,0,5\n", "line 2 has 3 cells under 2 headings"),
        ("step,reward,reward\n1,0,1\n", "two columns"),
        ("step,reward\n1,high\n", "'high' is not a number"),
        ("step,reward\n0.5,1\n", "whole number"),
        ('{"step": [1, 2], "reward": [1]}', "differ in length"),
        ('{"a": ' * 5000, "nested deeper"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (b"PAR1 torn", "not a whole parquet"),
        (bytes(range(256)) * 9, "binary"),
        (lzma.compress(random.Random(0).randbytes(9000)), "binary"),
        ([{f"rewards/{n}": 1 for n in range(201)}] * 2, "limit of 200"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_gets_its_cause(read, content, cause):
    with pytest.raises(LogError, match=cause):
        read(content)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(row_store, "MAX_ROWS", 5)
    with pytest.raises(LogError, match="limit of 5 rows"):
        read(steps(1, 6, 0))


def test_nothing_in_a_log_is_run(read, tmp_path):
    with pytest.raises(LogError, match="no row has a reward"):
        read(f"{{'loss': 0, 'reward': open({str(tmp_path / 'made')!r}, 'w')}}\n")
    assert not (tmp_path / "made").exists()


VALUES = st.sampled_from([0.0, 0.5, 2.0, None, math.nan])
ROWS = st.fixed_dictionaries({"reward": VALUES}, optional={"kl": VALUES, "eval_reward": VALUES, "loss": VALUES})


@given(st.lists(st.tuples(st.integers(0, 2), ROWS, st.integers(1, 9)), max_size=8), st.booleans())
def test_batches_hold_the_same_values_as_steps(pieces, numbered):
    rows, step = [{"reward": 1.0, "step": 1}] * 2, 1
    for gap, row, repeats in pieces:
        rows += [row | {"step": (step := step + gap)} for _ in range(repeats)]
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "log").write_text(json.dumps([row if numbered else row | {"step": None} for row in rows]))
        log, joined = read_log(Path(folder, "log")), Columns()
        expected = Columns.of(list(log.steps()))
        patch.setattr("grpo_guard.ingest.steps.BATCH_STEPS", 3)
        for batch in log.batches():
            joined.add(batch, 0, len(batch.steps))
    assert (joined.steps, repr(sorted(joined.values.items()))) == (
        expected.steps,
        repr(sorted(expected.values.items())),
    )


@given(st.sampled_from(sorted(FILES)), st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(name, data):
    content = FILES[name].encode()
    start = data.draw(st.integers(0, len(content)))
    damage = data.draw(st.sampled_from([b"", b"\0", b"{", b"]", b'"', b",", b"\n", b"-", b"1e999", b"NaN", b"\xff"]))
    with TemporaryDirectory() as folder:
        Path(folder, "log").write_bytes(content[:start] + damage + content[start + data.draw(st.integers(0, 30)) :])
        try:
            assert diagnose(Path(folder, "log")).verdict == "unclear"
        except LogError as error:
            assert str(error).startswith("Cannot read")
