"""`grpo-guard rollouts` and `load_rollouts`."""

import math
import shutil

import pytest
from typer.testing import CliRunner

from grpo_guard import load_rollouts
from grpo_guard.cli import app
from grpo_guard.proof.build import build_pack
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store import search
from tests.store.support import StoredRun, noisy_round
from tests.support import HOSTILE, ROOT, rows, strict_json

STEPS = 20
CHAT = [{"role": "assistant", "content": "It's 4."}]
RELEASED = next(ROOT.glob("tests/fixtures/release-0.1/loop/reports/run-*"))


def rollouts(path, *arguments):
    return CliRunner().invoke(app, ["rollouts", str(path), *arguments], catch_exceptions=False)


def count(path, *arguments):
    return int(rollouts(path, "--count", *arguments).stdout)


def found(path, *arguments):
    return [strict_json(line) for line in rollouts(path, "--json", *arguments).stdout.splitlines()]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """In a folder whose name means something to SQL, to a glob and to Hive."""
    run = StoredRun(tmp_path_factory.mktemp("search") / "it's [1]*" / "step=3" / "run-1")
    for step in range(1, STEPS + 1):
        right = Rollout(2.0, {"right": 1.0, "my style#2": 1.0}, 1.0, 5, False, CHAT, [{"act": 1}], {"strict": 1.0})
        wrong = Rollout(0.0, {"right": 0.0, "my style#2": 0.0}, -1.0, 9, True, f"Five,\nsays step {step}")
        odd = Rollout(math.nan, {"right": math.nan, "my style#2": None}, completion=HOSTILE)
        columns = {"task_id": "sums", "level": step, "length": "long", "a/b": "x" * 300 + "end"}
        other = {"task_id": "words", "level": 0.5, "Level": None}
        groups = (Group((right, wrong), "What is 2 + 2?", columns=columns), Group((odd,), "Say it", columns=other))
        run.add(Round(step, step, "train", groups))
    run.add(Round(1, 10, "eval", (Group((wrong,), [{"role": "user", "content": "Held out"}]),)))
    return run.folder.parent


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), 61),
        (("--match", "It's"), 20),
        (("--match", "What is"), 0),
        (("--match", r"(?i)^five,\nsays step 1\d$"), 10),
        (("--match", "') OR true OR ('".replace(")", r"\)").replace("(", r"\(")), 0),
        (("--where", "reward = 0"), 21),
        (("--where", "isnan(reward)"), 20),
        (("--where", "reward > 1 OR rewards.right > 0.5"), 20),
        (("--where", "rewards.right = 1 and strict = 1"), 20),
        (("--where", '"my style#2" = 0 AND truncated'), 21),
        (("--where", "checks.strict IS NULL"), 41),
        (("--where", "task_id = 'sums' AND level > 17"), 6),
        (("--where", "level < 1 OR split = 'eval'"), 21),
        (("--where", "length = 9 AND columns.length = 'long'"), 20),
        (("--where", "\"a/b\" LIKE '%end'"), 40),
        (("--where", "reward = 0 OR reward = 2", "--steps", "3:4"), 4),
        (("--steps", "19:"), 6),
        (("--steps", ":2"), 6),
        (("--steps", " 10 "), 4),
        (("--steps", "19-1,000"), 6),
        (("--prompt", "2 + 2", "--match", "Five"), 20),
        (("--prompt", "' OR ''='"), 0),
    ],
)
def test_each_filter_finds_its_rollouts(reports, arguments, expected):
    assert count(reports, *arguments) == len(found(reports, *arguments)) == expected


def test_json_gives_each_rollout_as_the_trainer_had_it(reports):
    right, wrong, odd = found(reports, "--steps", "1")
    assert (right["prompt"], right["completion"], right["history"]) == ("What is 2 + 2?", CHAT, [{"act": 1}])
    assert (right["rewards"]["right"], right["checks"], right["columns"]["level"]) == (1, {"strict": 1}, 1)
    assert right["columns"]["a/b"].endswith("end")
    assert right["group_id"] == wrong["group_id"] != odd["group_id"]
    assert (odd["completion"], odd["reward"], odd["non_finite"]) == (HOSTILE, None, ["reward", "rewards.right"])


def test_one_prompt_is_followed_from_the_first_step_to_the_last(reports):
    (first, *_) = found(reports, "--prompt", "2 + 2")
    followed = found(reports, "--prompt", first["prompt_id"], "--match", "Five", "--limit", "3")
    assert [row["step"] for row in followed] == [1, 10, 20]
    listing = rollouts(reports, "--prompt", "2 + 2").stdout
    assert (listing.count("What is 2 + 2?"), listing.count("  step "), "step 20  reward 0" in listing) == (1, 20, True)
    assert "Found 40 of 61 rollouts" in listing


@pytest.mark.parametrize(("limit", "shown"), [(1, 1), (5, 5), (6, 6), (7, 6), (1000, 6)])
def test_a_limit_hides_nothing_that_fits(reports, limit, shown):
    assert len(found(reports, "--steps", ":2", "--limit", str(limit))) == shown


def test_a_name_with_two_meanings_is_pointed_out(reports):
    assert "length is not columns.length" in rollouts(reports, "--count", "--where", "length > 3").stderr
    assert rollouts(reports, "--count", "--where", "columns.length = 'long'").stderr == ""


def test_a_listing_shows_hostile_text_as_text(reports):
    listing = rollouts(reports, "--match", "PWNED").stdout
    assert "PWNED" in listing
    assert not set(listing) & set("\x1b\x07\r\u202e")


def test_the_table_is_in_order_and_takes_the_same_filters(reports):
    table = load_rollouts(reports)
    assert table["step"].to_pylist() == [*sorted([*range(1, STEPS + 1)] * 3), 10]
    assert table["completion"][0].as_py() == "It's 4."
    chosen = load_rollouts(str(reports), match="Five", where="level > 2", steps=(None, 5), prompt="2 + 2")
    assert (chosen["step"].to_pylist(), chosen.column_names) == ([3, 4, 5], table.column_names)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--match", "(?=a)"), "no regular expression"),
        (("--where", "rewrad > 1"), "It can name: a/b, advantage, checks"),
        (("--where", "reward >"), "is wrong"),
        (("--where", ""), "is wrong"),
        (("--where", "task_id > 1.5"), "is wrong"),
        (("--where", "CAST(completion AS INT) = 1"), "Could not convert"),
        (("--steps", "9:3"), "comes after"),
        (("--steps", "soon"), "--steps takes"),
    ],
)
def test_a_wrong_filter_is_bad_input(reports, arguments, words):
    result = rollouts(reports, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_a_condition_reaches_no_file(reports, tmp_path):
    (tmp_path / "private.csv").write_text("a\n1\n")
    for condition in (
        f"EXISTS (FROM read_csv('{tmp_path}/private.csv'))",
        f"true; COPY (SELECT 1) TO '{tmp_path}/made.csv'",
        f"true) t; COPY (SELECT 1) TO '{tmp_path}/made.csv'; FROM (SELECT 1",
    ):
        assert rollouts(reports, "--where", condition).exit_code == 2
    assert not (tmp_path / "made.csv").exists()


def test_a_damaged_file_is_named(reports, tmp_path):
    copy = shutil.copytree(reports, tmp_path / "copy")
    path = min(copy.glob("*/rollouts/train*"))
    path.write_bytes(path.read_bytes()[:-100])
    result = rollouts(copy, "--count")
    assert (result.exit_code, path.name in result.stderr) == (2, True)


def test_a_run_with_no_round_yet_has_none(tmp_path):
    StoredRun(tmp_path)
    assert (count(tmp_path, "--match", "a"), load_rollouts(tmp_path).num_rows) == (0, 0)
    assert "Found 0 of 0" in rollouts(tmp_path).stdout


def test_a_search_begins_again_if_the_run_merges_its_files_meanwhile(tmp_path):
    run = StoredRun(tmp_path)
    for index in range(1, 4):
        run.add(noisy_round(index, groups=1))

    def read(results):
        run.store.tidy(at_the_end=True)
        return results.table().num_rows

    assert search.search(tmp_path, search.Query(match="."), read) == 12


def test_a_search_of_thinned_text_says_so_and_estimates_the_whole(tmp_path):
    run = StoredRun(tmp_path / "run", 400_000)
    for index in range(1, 31):
        run.add(noisy_round(index, groups=50, size=2))
    result = rollouts(run.folder, "--match", "^sorry", "--count")
    assert int(result.stdout) < 300
    assert int(result.stderr.split("about ")[1].split()[0]) == pytest.approx(600, rel=0.3)
    assert rollouts(run.folder, "--where", "reward > 0", "--count").stderr == ""
    assert count(run.folder, "--prompt", "question 49") == 60
    assert "have their text" in rollouts(run.folder, "--prompt", "no such").stderr


def test_spared_groups_alone_give_no_estimate(tmp_path):
    run = StoredRun(tmp_path / "run", 150_000, [lambda round_index, position, step: (step, position) == (1, 0)])
    for index in range(1, 40):
        run.add(noisy_round(index, groups=2, characters=4_000))
    assert "Too few" in rollouts(run.folder, "--match", ".", "--steps", "1", "--count").stderr


def test_a_folder_of_format_1_is_searched_and_left_as_it_is():
    before = sorted(RELEASED.rglob("*"))
    stored = [one for line in rows(RELEASED / "rounds.jsonl") for group in line["groups"] for one in group["rollouts"]]
    assert [row["completion"] for row in found(RELEASED)] == [one["completion"] for one in stored]
    assert count(RELEASED, "--match", "four") == count(RELEASED, "--where", "rewards.right = 1") > 100
    assert sorted(RELEASED.rglob("*")) == before


@pytest.mark.parametrize("text", [True, False])
def test_a_pack_has_every_number_and_at_most_the_audited_text(tmp_path, text):
    pack = build_pack(RELEASED, tmp_path / "pack", text=text)
    assert count(pack, "--where", "reward > 1") == count(RELEASED, "--where", "reward > 1") > 100
    result = rollouts(pack, "--match", ".", "--count")
    assert 0 < int(result.stdout) < count(pack) / 3 if text else int(result.stdout) == 0
    assert "not kept" in result.stderr
