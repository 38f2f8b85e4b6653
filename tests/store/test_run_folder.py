import json
import math
from dataclasses import replace
from datetime import timedelta

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.records import Action, Evaluation, Group, Rollout, Round, Score, StepMetrics
from grpo_guard.store import streams
from grpo_guard.store.catalog import RunCatalog, find_run
from grpo_guard.store.reader import RunReader
from grpo_guard.store.resume import bookmark, set_aside_later_records
from grpo_guard.store.rounds import with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter
from tests.support import ROOT

TOKEN = "hf_" + "aB3" * 12
BESIDE = (streams.TRAIN_ROUNDS, streams.EVAL_ROUNDS, streams.EVALS, streams.ACTIONS)


def a_round(index, split="train", completion="4"):
    return Round(index, index, split, (Group((Rollout(1.0, completion=completion),) * 2, "2+2?"),))


def start_run(reports, age=0):
    folder = RunCatalog(reports).create_run_folder()
    started = now() - timedelta(hours=age)
    RunWriter(folder).write(streams.RUN, RunInfo(folder.name, started, started))
    return folder


def test_a_reader_gives_each_record_once_however_the_bytes_arrive(tmp_path):
    content = b"".join(json.dumps({"step": step}).encode() + b"\n" for step in range(1, 13))
    reader, seen = RunReader(tmp_path), []
    for end in range(len(content) + 1):
        (tmp_path / streams.STEPS.file).write_bytes(content[:end])
        seen += [row.step for row in reader.read_new(streams.STEPS)]
    assert seen == list(range(1, 13))


def test_records_come_back_in_the_order_in_which_they_happened_at_every_point_of_a_run(tmp_path):
    happened = []
    for step in (1, 2, 3):
        happened += [
            (streams.TRAIN_ROUNDS, a_round(step)),
            (streams.ACTIONS, Action("veto", step, "")),
            (streams.EVALS, Evaluation(step, {"accuracy": Score(0.5)})),
            (streams.STEPS, StepMetrics(step)),
            (streams.ACTIONS, Action("set_beta", step, "")),
        ]
    happened.append((streams.EVAL_ROUNDS, a_round(3, "eval")))
    records = [record for _, record in happened]
    writer, follower, seen = RunWriter(tmp_path), RunReader(tmp_path), []
    for stream, record in happened:
        writer.append(stream, record)
        seen += follower.read_new_in_order(BESIDE, to_the_end=False)
        assert seen == records[: len(seen)]
    assert seen[-1] == StepMetrics(3)
    assert [*seen, *follower.read_new_in_order(BESIDE, to_the_end=True)] == records


def test_a_damaged_line_is_named_by_its_number_in_the_whole_file(tmp_path):
    reader, path = RunReader(tmp_path), tmp_path / streams.STEPS.file
    path.write_text('{"step": 1}\n{"step": 2}\n')
    assert len(list(reader.read_new(streams.STEPS))) == 2
    path.write_text(path.read_text() + "oops\n")
    with pytest.raises(InputError, match="line 3"):
        list(reader.read_new(streams.STEPS))


def test_an_infinity_keeps_its_sign_and_stays_apart_from_nan(tmp_path):
    RunWriter(tmp_path).append(streams.STEPS, StepMetrics(1, kl=math.inf, loss=-math.inf, entropy=math.nan))
    (row,) = RunReader(tmp_path).read(streams.STEPS)
    assert (row.kl, row.loss, math.isnan(row.entropy), row.reward) == (math.inf, -math.inf, True, None)


@pytest.mark.parametrize("stream", streams.ALL, ids=lambda stream: stream.file)
def test_no_stream_takes_a_secret_in_a_value_or_a_key(stream, tmp_path):
    writer, record = RunWriter(tmp_path), {TOKEN.upper(): 0.5, "text": [f"it is {TOKEN}"], "api_key": "plain-but-long"}
    if stream.record is bytes:
        writer.write_rendered(stream, f"it is {TOKEN}")
    elif stream.file.endswith(".jsonl"):
        writer.replace_lines(stream, [record])
        writer.append(stream, record)
    else:
        writer.write(stream, record)
    content = (tmp_path / stream.file).read_text().lower()
    assert "it is <redacted>" in content
    assert TOKEN[3:].lower() not in content and "plain" not in content


def test_one_line_in_the_table_makes_a_stream_that_is_written_read_and_cut_at_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "ALL", list(streams.ALL))
    scores = streams._stream("scores.jsonl", Score)
    folder = start_run(tmp_path)
    RunWriter(folder).append(scores, Score(1.0))
    mark = bookmark(folder, 0)
    RunWriter(folder).append(scores, Score(2.0))
    set_aside_later_records(folder, mark)
    reader = RunReader(folder)
    assert [list(each.read(scores)) for each in (reader, *reader.attempts())] == [[Score(1.0)], [Score(2.0)]]


def ids(rounds):
    return [rollout.id for round_ in rounds for _, rollout in round_.rollouts()]


@pytest.mark.parametrize("keep_text", [False, True])
def test_a_rollout_has_the_same_id_whether_or_not_its_text_is_kept(keep_text, tmp_path):
    rounds = [with_ids(a_round(index)) for index in (1, 2)]
    RunWriter(tmp_path).replace_lines(
        streams.TRAIN_ROUNDS, [(with_prompt_ids if keep_text else without_text)(r) for r in rounds]
    )
    assert ids(RunReader(tmp_path).rounds()) == ids(rounds)
    assert len(set(ids(rounds))) == 4


def test_the_rollout_that_takes_anothers_place_after_a_resume_has_another_id():
    assert not set(ids([with_ids(a_round(1))])) & set(ids([with_ids(a_round(1, completion="four"))]))


def test_a_run_that_was_stored_without_ids_gets_those_of_its_samples():
    reader = RunReader(next(ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*")))
    rounds = {round_.index: round_ for round_ in reader.rounds()}
    samples = list(reader.samples())
    in_place = [rounds[s.round_index].groups[s.group_position].rollouts[s.position].id for s in samples]
    assert in_place == [sample.id for sample in samples] != []


def test_the_catalogue_lists_the_newest_first_and_a_damaged_run_hides_no_other(tmp_path):
    damaged, old, new = start_run(tmp_path), start_run(tmp_path, age=2), start_run(tmp_path, age=-1)
    (damaged / streams.RUN.file).write_text("{")
    (tmp_path / "notes").mkdir()
    entries = RunCatalog(tmp_path).runs()
    assert [entry.folder for entry in entries] == [new, damaged, old]
    assert [entry.info and entry.info.run_id for entry in entries] == [new.name, None, old.name]
    assert "not valid JSON" in entries[1].error
    assert find_run(tmp_path) == new


def test_an_older_run_does_not_stand_in_for_a_newest_one_that_cannot_be_read(tmp_path):
    start_run(tmp_path, age=1)
    newest = start_run(tmp_path)
    RunWriter(newest).write(streams.RUN, replace(RunReader(newest).info(), format_version=99))
    with pytest.raises(InputError, match="format 99"):
        find_run(tmp_path)
