import json
import os
import time

import pytest
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from grpo_guard import load_rollouts
from grpo_guard.ingest import growing_run
from grpo_guard.ingest.dumps.dump import Dump
from grpo_guard.ingest.foreign import ForeignRun
from grpo_guard.ingest.growing_run import GrowingRun
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.records import Round
from tests.ingest.dumps.support import by, expected, outline, plain, read, rollouts, verl_log, verl_rows, write_lines

ROWS = rollouts(steps=12)
LOG = verl_log(ROWS)


def write_dump(folder, rows):
    for step, alike in by(rows, "step"):
        write_lines(folder / f"{step}.jsonl", verl_rows(alike))


@pytest.mark.parametrize("given", [".", "metrics.jsonl", "rollouts"])
def test_a_dump_and_the_log_beside_it_are_one_run(tmp_path, given):
    write_lines(tmp_path / "metrics.jsonl", LOG)
    write_dump(tmp_path / "rollouts", ROWS)
    log = read(tmp_path / given)
    assert (outline(log), log.setup.framework) == (expected(ROWS), "verl")
    steps = [(row.step, row.reward, row.entropy, row.length, row.tied_share is None) for row in log.steps()]
    assert steps == [(row["step"], row["data"]["critic/score/mean"], 0.7, 90.0, False) for row in LOG]


def test_the_logs_mean_wins_over_that_of_a_sample(tmp_path):
    rows = rollouts(steps=12, groups=8)
    write_lines(tmp_path / "metrics.jsonl", verl_log(rows))
    write_dump(tmp_path / "rollouts", [row for row in rows if row["prompt"][-2] in "012" and row["step"] % 2])
    log = read(tmp_path / "metrics.jsonl")
    assert [row.reward for row in log.steps()] == [row["data"]["critic/score/mean"] for row in verl_log(rows)]
    assert len(outline(log)) == 18


def test_a_dump_of_another_run_that_lies_beside_a_log_is_not_joined(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", LOG)
    write_dump(tmp_path / "rollouts", [row | {"reward": row["reward"] + 5} for row in ROWS])
    log = read(tmp_path / "metrics.jsonl")
    assert (log.rollouts, "not the log's" in log.notes[-1]) == (None, True)
    assert next(read(tmp_path / "rollouts").steps()).entropy is None
    both = read(tmp_path)
    assert (max(row.reward for row in both.steps()) < 2, any("not the log's" in note for note in both.notes)) == (
        True,
        True,
    )


def test_a_dataset_with_texts_and_scores_is_not_taken_for_the_runs_rollouts(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", LOG)
    write_lines(tmp_path / "data" / "train.jsonl", [{"prompt": "p", "response": f"r{n}", "score": 1} for n in range(9)])
    assert read(tmp_path).rollouts is None


def test_a_dump_that_counts_from_0_is_moved_to_the_logs_steps(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", LOG)
    write_lines(tmp_path / "rollouts.jsonl", [row | {"step": row["step"] - 1} for row in plain(ROWS)])
    assert outline(read(tmp_path)) == expected(ROWS)


def test_rollouts_in_the_rows_of_a_log_are_read_with_it(tmp_path):
    lines = [
        {"step": step, "loss": 0.1, "kl": 0.01, "reward_mean": 0.75, "samples": plain(alike)}
        for step, alike in by(ROWS, "step")
    ]
    log = read(write_lines(tmp_path / "history.jsonl", lines))
    assert (outline(log), {(row.kl, row.reward) for row in log.steps()}) == (expected(ROWS), {(0.01, 0.75)})


def test_verls_validation_is_no_training(tmp_path):
    write_dump(tmp_path / "rollouts", ROWS)
    write_dump(tmp_path / "validation", [row | {"step": 5, "reward": 0.25} for row in ROWS[:3]])
    log = read(tmp_path)
    assert (outline(log), [row.step for row in log.steps() if row.held_out == 0.25]) == (expected(ROWS), [5])


class Followed:
    """Gathers what a follower is given, and starts again when it is told to."""

    def __init__(self, path):
        self.run = GrowingRun(ForeignRun(path, None, NameMap()))
        self.past = self.log = None
        self.restarts = -1

    def look(self, **options):
        log = self.run.follow(**options)
        if log is None:
            return None
        if log.past is not self.past:
            self.past, self.restarts, self.records = log.past, self.restarts + 1, []
        self.log = log
        self.records += log.rollouts.records() if log.rollouts else ()
        return max((row.step for row in log.steps()), default=None)

    def rounds(self):
        return [record for record in self.records if isinstance(record, Round)]


def console_line(row):
    return f"step:{row['step']} - " + " - ".join(f"{name}:{value}" for name, value in row["data"].items()) + "\n"


def event(row):
    class Sink(list):
        write = list.append

    values = [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in row["data"].items()]
    RecordWriter(sink := Sink()).write(
        event_pb2.Event(step=row["step"], summary=summary_pb2.Summary(value=values)).SerializeToString()
    )
    return b"".join(sink)


GROWING = {
    "JSON Lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "console": lambda rows: "".join(map(console_line, rows)).encode(),
    "table": lambda rows: (
        "A title\nstep,reward,kl\n" + "".join(f"{row['step']},{row['data']['critic/score/mean']},0.1\n" for row in rows)
    ).encode(),
    "UTF-16": lambda rows: "".join(map(console_line, rows)).encode("utf-16"),
    "TensorBoard": lambda rows: b"".join(map(event, rows)),
}


@pytest.mark.parametrize("kind", GROWING)
def test_a_log_that_grows_by_any_bytes_ends_as_it_reads_whole(tmp_path, kind):
    content = GROWING[kind](verl_log(rollouts(steps=30)))
    path = tmp_path / "train.log"
    path.write_bytes(content[: len(content) // 3])
    followed = Followed(path)
    for start in range(len(content) // 3, len(content), 97):
        followed.look()
        with path.open("ab") as file:
            file.write(content[start : start + 97])
    assert (followed.look(), followed.look()) == (30, None)
    assert list(followed.log.steps()) == list(read(path).steps())
    assert kind == "UTF-16" or (followed.restarts, followed.log.notes) == (0, read(path).notes)


def test_only_what_is_new_is_read(tmp_path):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:8])
    dump = write_lines(tmp_path / "rollouts.jsonl", plain(ROWS[:64]))
    followed = Followed(tmp_path)
    assert followed.look() == 8
    for path, old, new in ((log, b'"step": 5', b'"step": ?'), (dump, b'"step": 6', b'"step": ?')):
        with path.open("r+b") as file:
            content = file.read()
            file.seek(0)
            file.write(content.replace(old, new))
    write_lines(log, LOG[8:], "a")
    write_lines(dump, plain(ROWS[64:]), "a")
    assert (followed.look(), followed.restarts, len(followed.rounds())) == (12, 0, 12)
    assert not any("damaged" in note for note in followed.log.notes)


def test_a_step_waits_for_the_rest_of_its_rollouts_and_for_its_row(tmp_path, monkeypatch):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:4])
    dump = write_lines(tmp_path / "rollouts.jsonl", plain(ROWS[:35]))
    followed = Followed(tmp_path)
    assert followed.look() == 4
    write_lines(log, LOG[4:5], "a")
    assert followed.look() == 4
    write_lines(dump, plain(ROWS[35:48]), "a")
    assert followed.look() == 5
    write_lines(log, LOG[5:7], "a")
    assert followed.look() == 6
    monkeypatch.setattr(growing_run, "SETTLING_SECONDS", -1)
    assert (followed.look(), followed.look(), followed.restarts) == (7, None, 0)
    assert [[len(group.rollouts) for group in round_.groups] for round_ in followed.rounds()] == [[4, 4]] * 6


def test_a_score_that_comes_after_its_step_counts_for_the_next(tmp_path):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:4])
    write_dump(tmp_path / "rollouts", ROWS[:32])
    followed = Followed(tmp_path)
    followed.look()
    write_lines(log, [{"step": 4, "data": {"val-core/sums/reward/mean@1": 0.3}}], "a")
    followed.look()
    write_lines(log, LOG[4:6], "a")
    write_dump(tmp_path / "rollouts", ROWS[32:48])
    assert (followed.look(), followed.restarts) == (6, 0)
    assert [row.held_out for row in followed.log.steps()] == [None, None, None, None, 0.3, None]


def test_a_dump_that_appears_later_is_joined_and_a_resume_is_read_again(tmp_path):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:8])
    followed = Followed(log)
    assert (followed.look(), followed.log.rollouts) == (8, None)
    write_dump(tmp_path / "rollouts", ROWS[:64])
    assert (followed.look(), len(followed.rounds()), followed.restarts) == (8, 8, 1)
    again = rollouts(steps=6, first=5, seed=3)
    write_lines(log, verl_log(again), "a")
    write_dump(tmp_path / "rollouts", again)
    assert (followed.look(), followed.restarts) == (10, 2)
    assert [round_.groups[0].rollouts[0].completion for round_ in followed.rounds()] == [
        row["completion"] for row in (ROWS[:32] + again)[::8]
    ]


def test_a_run_that_is_long_over_is_read_to_its_last_byte(tmp_path):
    path = tmp_path / "train.log"
    path.write_text("".join(map(console_line, LOG)).rstrip())
    assert Followed(path).look() == 11
    assert Followed(path).look(to_the_end=True) == 12
    os.utime(path, (time.time() - 600,) * 2)
    assert Followed(path).look() == 12


def test_a_log_that_a_resume_has_emptied_is_waited_for(tmp_path):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:8])
    write_dump(tmp_path / "rollouts", ROWS[:64])
    followed = Followed(tmp_path)
    followed.look()
    log.write_text("")
    assert followed.look() is None
    again = rollouts(steps=6, first=5, seed=3)
    write_lines(log, verl_log(again))
    write_dump(tmp_path / "rollouts", again)
    assert (followed.look(), len(followed.rounds())) == (10, 10)
    assert [row.entropy for row in followed.log.steps()] == [None] * 4 + [0.7] * 6


def test_a_bad_dump_beside_a_log_is_read_only_once(tmp_path, monkeypatch):
    log = write_lines(tmp_path / "metrics.jsonl", LOG[:8])
    write_lines(tmp_path / "rollouts.jsonl", [*plain(ROWS[:63]), plain(ROWS)[63] | {"reward": "high"}])
    followed = Followed(log)
    followed.look()
    monkeypatch.delattr(Dump, "read")
    write_lines(log, LOG[8:], "a")
    assert (followed.look(), "'high' is not a number" in followed.log.notes[-1]) == (12, True)


def test_a_dump_without_steps_is_searched_though_it_cannot_be_joined(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", LOG)
    write_lines(tmp_path / "rollouts.jsonl", [row | {"step": None} for row in plain(ROWS)])
    assert (read(tmp_path).rollouts, load_rollouts(tmp_path).num_rows) == (None, len(ROWS))
