import gzip
import json
import math
import sqlite3
from contextlib import closing

import pytest

from grpo_guard.ingest.formats import read_rows
from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.trackio_database import completion_tables
from tests.support import ROOT

PACKED = ROOT / "tests/fixtures/trackio/project.db.gz"  # trackio wrote it: see write.py beside it


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "my project?.db"
    path.write_bytes(gzip.decompress(PACKED.read_bytes()))
    return path


def change(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_each_run_has_the_trainers_steps_and_its_own_config(database):
    log = read_log(database, "fast")
    assert [(row.step, row.reward) for row in log.steps()] == [(step, 0.9 * step / 30) for step in range(1, 31)]
    assert (log.name, log.planned_steps, log.settings["peft_config.r"]) == ("fast", 30, 8)
    assert [read_log(database, run).settings["learning_rate"] for run in ("slow", "2")] == [1e-6, 1e-5]
    assert not [name for name in log.settings if name.startswith("_")]


def test_steps_that_the_script_passed_are_the_trainers_and_nan_is_kept(database):
    log = read_log(database, "verl")
    assert [row.step for row in log.steps()] == list(range(10, 110, 10))
    assert [row.step for row in log.steps() if math.isnan(row.grad_norm)] == [50]
    assert (log.steps_are_updates, log.planned_steps) == (True, 500)


def test_two_runs_of_one_name_stay_apart(database):
    with pytest.raises(LogError, match=r"4 runs.*slow, fast, verl, verl-\w{8}"):
        read_log(database)


def test_only_new_rows_are_read_while_a_writer_has_the_database_open(database):
    metadata = LogMetadata()
    stored = database.read_bytes()
    assert len([row for row in read_rows(database, metadata) if "train/reward" in row]) == 60
    with closing(sqlite3.connect(database)) as writer:
        insert = "INSERT INTO metrics (run_id, run_name, timestamp, step, metrics) VALUES ('a', 'late', '', ?, ?)"
        writer.execute(insert, (7, json.dumps({"reward": 0.5})))
        writer.commit()
        writer.execute(insert, (8, json.dumps({"reward": 0.6})))
        assert list(read_rows(database, metadata)) == [{"reward": 0.5, "step": 7, "run_name": "late"}]
        writer.commit()
        assert [row["step"] for row in read_rows(database, metadata)] == [8]
        assert database.read_bytes() == stored  # so they were read from the WAL, and nothing was written


def test_a_database_from_before_run_ids_is_read(database):
    change(
        database,
        """CREATE TABLE old AS SELECT id, timestamp, run_name, step, CAST(metrics AS TEXT) AS metrics FROM metrics;
        DROP TABLE metrics; ALTER TABLE old RENAME TO metrics; DROP TABLE configs""",
    )
    assert len(list(read_log(database, "slow").steps())) == 30


def test_tables_come_one_by_one_without_the_closing_copy(database):
    tables = list(completion_tables(database, "fast"))
    assert [[(row["step"], row["completion"]) for row in table] for table in tables] == [
        [(15, "4"), (15, "5")],
        [(30, "4"), (30, "5")],
    ]
    assert list(completion_tables(database, "fast", skip=1)) == tables[1:]
    assert list(completion_tables(database, "verl")) == []


def test_a_damaged_row_is_left_out_with_a_note(database):
    change(database, "UPDATE metrics SET metrics = '{\"train/rew' WHERE id = 8")
    log = read_log(database, "slow")
    assert [row.step for row in log.steps() if row.reward is not None] == [1, *range(3, 31)]
    assert any("1 torn or damaged" in note for note in log.notes)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("DROP TABLE metrics", "no table of metrics"),
        ("ALTER TABLE metrics RENAME TO other; CREATE VIEW metrics AS SELECT * FROM other", "no table of metrics"),
        ("DELETE FROM metrics", "no run has logged"),
    ],
)
def test_a_refusal_names_its_cause(database, script, cause):
    change(database, script)
    with pytest.raises(LogError, match=cause):
        read_log(database)


def test_a_packed_or_cut_database_is_refused(database):
    database.write_bytes(database.read_bytes()[:5000])
    for path, cause in ((PACKED, "Unpack it"), (database, "SQLite cannot read it")):
        with pytest.raises(LogError, match=cause):
            read_log(path)


def test_a_damaged_schema_is_refused(database):
    database.write_bytes(database.read_bytes().replace(b"CREATE TABLE", b"CREATE T\xa5BLE"))
    with pytest.raises(LogError, match="SQLite cannot read it"):
        read_log(database)
