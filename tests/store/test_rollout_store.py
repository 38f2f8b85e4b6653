"""The Parquet files of a run: whole, open to other tools, and within their budget."""

import math
import shutil
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import duckdb
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_guard import load_rollouts
from grpo_guard._core.json_values import to_plain
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store import rollout_table
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rollout_files import rollout_files
from grpo_guard.store.rollout_store import set_aside_rollouts
from tests.store.support import StoredRun, noisy_round

BUDGET = 600_000
ROUNDS = 150

text = st.text(st.characters(), max_size=8) | st.sampled_from(["\ud800", "a\udfffb", "null", "\\ud800"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2),
    max_leaves=4,
)
chats = st.lists(st.fixed_dictionaries({"role": st.sampled_from(["assistant", "tool"]), "content": text}), max_size=2)


@settings(max_examples=100)
@given(values | chats, (values | chats).filter(lambda value: value is not None), values, st.dictionaries(text, values))
def test_any_value_comes_back_as_it_went_in(tmp_path_factory, prompt, completion, history, columns):
    run = StoredRun(tmp_path_factory.mktemp("run"))
    group = Group((Rollout(1.0, completion=completion, history=history),), prompt, columns=columns | {"x": "y" * 300})
    stored = run.add(Round(1, 1, "train", (group,)))
    assert list(RunReader(run.folder).rounds()) == [stored]


def test_many_rounds_end_up_in_few_files_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout_table, "ROW_GROUP_BYTES", 5_000)
    run = StoredRun(tmp_path)
    rounds = [run.add(noisy_round(index, groups=3, characters=400)) for index in range(1, 276)]
    assert [(file.first, file.last) for file in rollout_files(tmp_path)][:2] == [(1, 256), (257, 272)]
    run.store.tidy(at_the_end=True)
    assert [path.name for path in tmp_path.glob("rollouts/*")] == ["train-0000001-0000275-v3.parquet"]
    assert list(RunReader(tmp_path).rounds()) == rounds


def test_duckdb_pandas_and_datasets_open_the_files_also_when_a_score_came_late(tmp_path):
    import datasets

    run = StoredRun(tmp_path / "run")
    early = Rollout(1.0, {"right": 1.0}, completion="early")
    late = Rollout(math.nan, {"right": math.nan, "style": 0.5}, completion="late", checks={"strict": 0.0})
    for index, split, rollout in ((1, "train", early), (1, "eval", early), (2, "train", late)):
        run.add(Round(index, index, split, (Group((rollout,), "prompt", columns={"level": index}),)))
    while run.store.widen_one():
        pass
    pattern = str(run.folder / "rollouts/*.parquet")
    assert duckdb.sql(f"SELECT completion FROM '{pattern}' WHERE rewards.style = 0.5").fetchall() == [("late",)]
    assert sorted(pandas.read_parquet(run.folder / "rollouts")["completion"]) == ["early", "early", "late"]
    dataset = datasets.Dataset.from_parquet(pattern, cache_dir=str(tmp_path / "cache"))
    assert [row["checks"] for row in dataset] == [{"strict": None}, {"strict": None}, {"strict": 0.0}]


def test_a_merge_that_a_kill_has_left_half_done_doubles_no_row(tmp_path):
    run = StoredRun(tmp_path / "run")
    for index in range(1, 6):
        run.add(noisy_round(index, groups=1))
    parts = shutil.copytree(run.folder / "rollouts", tmp_path / "parts")
    run.store.tidy(at_the_end=True)
    shutil.copytree(parts, run.folder / "rollouts", dirs_exist_ok=True)
    (run.folder / "rollouts/.draft.tmp").write_bytes(b"PAR1")
    assert load_rollouts(run.folder).num_rows == 20
    StoredRun(run.folder).store.add(noisy_round(5, groups=1))
    assert len(list(run.folder.glob("rollouts/*"))) == 1


def test_a_resume_cuts_a_file_at_the_checkpoint(tmp_path):
    run = StoredRun(tmp_path / "run")
    for index in range(1, 20):
        run.add(noisy_round(index, groups=1))
    run.add(replace(noisy_round(1, groups=1), split="eval"))
    (tmp_path / "aside").mkdir()
    set_aside_rollouts(run.folder, {"train": 10, "eval": 0}, tmp_path / "aside")
    assert sorted(set(pandas.read_parquet(run.folder / "rollouts")["step"])) == [*range(1, 11)]
    aside = pandas.read_parquet(tmp_path / "aside/rollouts")
    assert sorted(aside["step"][aside["position"] == 0]) == [1, *range(11, 20)]


def test_a_damaged_file_is_set_aside_and_costs_only_its_text(tmp_path):
    run = StoredRun(tmp_path)
    for index in range(1, 4):
        run.add(noisy_round(index, groups=1))
    rollout_files(tmp_path)[1].path.write_bytes(b"")
    run = StoredRun(tmp_path)
    run.add(noisy_round(4, groups=1))
    run.store.tidy(at_the_end=True)
    found = load_rollouts(tmp_path, where="position = 0")
    assert (found["step"].to_pylist(), found["weight"].to_pylist()) == ([1, 2, 3, 4], [1, 0, 1, 1])
    assert (len(run.faults.entries()), len(pandas.read_parquet(tmp_path / "rollouts"))) == (1, 12)


def test_the_budget_holds_after_someone_has_deleted_the_files_to_make_room(tmp_path):
    run = StoredRun(tmp_path, 200_000)
    for index in range(1, 40):
        if index == 10:
            shutil.rmtree(tmp_path / "rollouts")
        run.add(noisy_round(index))
    assert (run.size <= 200_000, load_rollouts(tmp_path).num_rows) == (True, 39 * 64)


def spared_round(round_index, position, step):
    return step in (7, 8)


@pytest.fixture(scope="module")
def thinned(tmp_path_factory):
    """Five times the budget, with a restart halfway. It has the largest size that the files had after any round."""
    folder = tmp_path_factory.mktemp("thinned") / "run"
    largest = 0
    for index in range(1, ROUNDS + 1):
        if index in (1, ROUNDS // 2):
            run = StoredRun(folder, BUDGET, [spared_round])
        run.add(noisy_round(index, characters=900, groups=8))
        largest = max(largest, run.size)
    return run, largest, load_rollouts(folder).to_pylist()


def test_the_files_stay_within_the_budget_and_use_most_of_it(thinned):
    run, largest, _ = thinned
    assert 0.7 * BUDGET < run.size <= largest <= BUDGET


def test_thinning_takes_the_text_of_whole_groups_and_no_numbers(thinned):
    *_, rows = thinned
    assert len(rows) == ROUNDS * 8 * 4
    weights = defaultdict(set)
    for row in rows:
        weights[row["group_id"]].add(row["weight"])
        assert (row["completion"] is not None) == (row["prompt"] is not None) == (row["weight"] > 0)
        assert row["reward"] is not None
    assert {len(of_group) for of_group in weights.values()} == {1}
    assert max(row["weight"] for row in rows) >= 8


def test_spared_groups_and_the_newest_keep_their_text_at_a_weight_of_one(thinned):
    *_, rows = thinned
    assert {row["weight"] for row in rows if row["step"] in (7, 8, ROUNDS - 1, ROUNDS)} == {1}


def test_weighted_counts_are_unbiased_even_if_the_spared_groups_are_unlike_the_rest(tmp_path):
    def says_sorry(round_index, position, step):
        return (round_index + position) % 5 == 0 and round_index % 2 == 0

    weighted, plain = [], []
    for seed in range(12):
        run = StoredRun(tmp_path / f"run-{seed}", 300_000, [says_sorry])
        for index in range(1, 21):
            run.add(noisy_round(index, groups=50, size=2, characters=800, seed=seed))
        rows = [row for row in load_rollouts(run.folder).to_pylist() if row["weight"]]
        sorry = [row for row in rows if row["completion"].startswith("sorry")]
        weighted.append(sum(row["weight"] for row in sorry) / 2_000)
        plain.append(len(sorry) / len(rows))
    assert fmean(weighted) == pytest.approx(0.2, abs=0.02)
    assert fmean(plain) > 0.35


def test_the_budget_holds_when_nearly_all_is_spared_and_the_weaker_reason_goes_first(tmp_path):
    run = StoredRun(tmp_path, BUDGET, [lambda *_: True, spared_round])
    for index in range(1, 80):
        run.add(noisy_round(index, characters=900, groups=8))
        assert run.size <= BUDGET
    assert set(load_rollouts(tmp_path, steps=(7, 8))["weight"].to_pylist()) == {1}


def test_a_budget_below_one_round_ends_with_the_numbers_alone(tmp_path):
    run = StoredRun(tmp_path, 100)
    for index in range(1, 4):
        run.add(noisy_round(index))
    rows = load_rollouts(tmp_path).to_pylist()
    assert (len(rows), to_plain({row["completion"] for row in rows})) == (192, [None])
