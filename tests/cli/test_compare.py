import gzip
import json
import shutil
from random import Random

import pytest
from typer.testing import CliRunner

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard import guard_loop
from grpo_guard.cli import app
from grpo_guard.records import Evaluation, Score
from grpo_guard.store import streams
from grpo_guard.store.files import strict
from tests.detect.support import run
from tests.support import HOSTILE, ROOT, strict_json


def call(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


def compared(*arguments):
    result = call(*arguments, "--json")
    assert result.exit_code in (0, 1), result.output
    return strict_json(result.stdout)


def notes(found):
    return " ".join(found["ranking_notes"])


def towards(top):
    return lambda step: 0.1 + (top - 0.1) * min(step / 60, 1)


def write(path, top, *, config=None, held_out=None, seed=0, **curves):
    """A trainer state whose reward climbs to `top`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_trl_log(path, run(100, seed=seed, **{"reward": towards(top), **curves}))
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if held_out is not None:
        rows += [{"step": step, "eval_reward": towards(held_out)(step)} for step in range(10, 101, 10)]
    path.write_text(json.dumps({"config": config or {}, "log_history": sorted(rows, key=lambda row: row["step"])}))
    return path


class Loop:
    step, learning_rate, beta = 0, 1e-5, 0.0

    def stop(self):
        pass


def train(reports, name, top):
    loop, random = Loop(), Random(0)
    with guard_loop(loop, max_steps=40, run_name=name, reports_dir=reports) as handle:
        while loop.step < 40:
            loop.step += 1
            handle.end_step(reward=towards(top)(2 * loop.step) + random.gauss(0, 0.01))
    return handle.run_dir


@pytest.fixture(scope="module")
def guarded_sweep(tmp_path_factory):
    reports = tmp_path_factory.mktemp("sweep") / "reports"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo_guard.run.analysis.link._FAILED_STARTS", 0)
        return reports, [train(reports, name, top).name for name, top in (("low", 0.4), ("high", 0.9), ("mid", 0.6))]


@pytest.fixture
def reports(guarded_sweep, tmp_path):
    """A reports folder, and its run folders from the oldest on."""
    folder = shutil.copytree(guarded_sweep[0], tmp_path / "reports")
    return folder, [folder / name for name in guarded_sweep[1]]


def test_a_reports_folder_gives_all_its_runs_by_name(reports):
    found = compared(reports[0])
    assert [(one["name"], one["rank"]) for one in found["runs"]] == [("low", 3), ("high", 1), ("mid", 2)]
    assert (found["ranking"], found["ranked_by"]) == (["high", "mid", "low"], "reward")


def test_beside_another_path_a_reports_folder_is_its_newest_run(reports, tmp_path):
    found = compared(write(tmp_path / "other.json", 0.9), reports[0])
    assert [one["name"] for one in found["runs"]] == ["other.json", "mid"]


@pytest.mark.parametrize("stream", [streams.RUN, streams.STEPS])
def test_a_damaged_run_hides_no_other(reports, stream):
    folder, runs = reports
    (runs[2] / stream.file).write_text("{\n[\n")
    found = compared(folder)
    assert (found["ranking"], [runs[2].name in why for why in found["left_out"]]) == (["high", "low"], [True])
    assert runs[2].name in call(folder).stdout


def test_evaluations_count_to_the_last_and_a_cost_ranks_lowest_first(reports):
    folder, runs = reports
    for run_dir, last in zip(runs, (1.0, 3.0, 2.0), strict=True):
        evaluations = [Evaluation(step, {"perplexity": Score(value)}) for step, value in ((20, 5.0), (40, last))]
        (run_dir / streams.EVALS.file).write_text("".join(json.dumps(strict(one)) + "\n" for one in evaluations))
    found = compared(folder)
    assert (found["ranking"], found["ranked_by"]) == (["low", "mid", "high"], "held-out perplexity")
    assert "too few scores" in notes(found)


def test_a_check_ranks_before_the_reward(reports):
    folder, runs = reports
    for run_dir, score in zip(runs, (0.7, 0.5, 0.6), strict=True):
        steps = run_dir / streams.STEPS.file
        rows = [json.loads(line) | {"checks": {"exact": score}} for line in steps.read_text().splitlines()]
        steps.write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = compared(folder)
    assert (found["ranking"], found["ranked_by"]) == (["low", "mid", "high"], "check exact")


def test_a_held_out_score_ranks_only_if_the_sound_runs_share_it(tmp_path):
    write(tmp_path / "a.json", 0.9, held_out=0.5)
    write(tmp_path / "b.json", 0.7, held_out=0.65)
    write(tmp_path / "broke.json", 0.9, grad_norm=lambda step: float("nan") if step > 90 else 0.5)
    found = compared(tmp_path)
    assert (found["ranking"], found["ranked_by"]) == (["b.json", "a.json", "broke.json"], "held-out score")
    write(tmp_path / "c.json", 0.8)
    found = compared(tmp_path)
    assert (found["ranking"][:3], found["ranked_by"]) == (["a.json", "c.json", "b.json"], "reward")


def test_the_late_stretch_counts_and_not_the_last_point(tmp_path):
    write(tmp_path / "lucky", 0.5, reward=lambda step: 1.0 if step == 100 else towards(0.5)(step))
    write(tmp_path / "steady", 0.7)
    found = compared(tmp_path)
    assert found["ranking"] == ["steady", "lucky"]
    assert found["runs"][1]["score"] == pytest.approx(0.7, abs=0.02)


def test_a_lead_within_noise_is_called_that(tmp_path):
    for seed, top in enumerate((0.7, 0.7, 0.5)):
        write(tmp_path / f"seed{seed}", top, seed=seed)
    found = compared(tmp_path)
    assert [one["within_noise"] for one in sorted(found["runs"], key=lambda one: one["rank"])] == [False, True, False]
    assert "no clear winner" in notes(found)


@pytest.mark.parametrize(
    ("curves", "reason"),
    [
        ({"degenerate_share": lambda step: float(step > 60)}, "looping text"),
        ({"length": lambda step: 3.0 if step > 60 else 201.0}, "collapsed length"),
        ({"grad_norm": lambda step: float("nan") if step > 90 else 0.5}, "non_finite"),
    ],
)
def test_a_degenerate_run_does_not_win_on_its_reward(tmp_path, curves, reason):
    write(tmp_path / "degenerate", 0.95, **curves)
    write(tmp_path / "sound", 0.5)
    found = compared(tmp_path)
    assert (found["ranking"], found["runs"][0]["held_back_by"]) == (["sound", "degenerate"], reason)
    assert f"held back: {reason}" in call(tmp_path).stdout


@pytest.mark.parametrize(
    ("weights", "is_comparable"),
    [({"right": 1, "form": 1}, True), ({"right": 1, "form": 2}, False), ({"right": 1, "brief": 1}, False)],
)
def test_other_functions_or_weights_make_rewards_incomparable(tmp_path, weights, is_comparable):
    random = Random(0)
    for name, own in (("a", {"right": 1, "form": 1}), ("b", weights)):
        rows = []
        for step in range(1, 101):
            scores = {function: towards(0.8)(step) + random.gauss(0, 0.03) for function in own}
            total = round(sum(own[function] * score for function, score in scores.items()), 3)
            rows.append({"step": step, "reward": total} | {f"rewards/{key}/mean": scores[key] for key in own})
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert ("not comparable" not in notes(compared(tmp_path))) == is_comparable


def test_labels_are_short_and_unique(tmp_path):
    configs = {
        "x/lr1/checkpoint-100": {"run_name": "trainer_output", "output_dir": "trainer_output"},
        "x/lr2": {"run_name": None},
        "y/lr2": {},
        "seed1": {"run_name": "same"},
        "seed2": {"run_name": "same"},
        "named": {"run_name": HOSTILE},
    }
    paths = [write(tmp_path / name / "trainer_state.json", 0.8, config=config) for name, config in configs.items()]
    names = [one["name"] for one in compared(*paths)["runs"]]
    assert names[:5] == ["lr1", "x/lr2", "y/lr2", "same (seed1)", "same (seed2)"]
    assert compared(paths[0], paths[0])["ranking"] == ["lr1 #1", "lr1 #2"]
    assert not set(call(*paths).stdout) & set("\x1b\x07\r\u202e")


def test_a_file_of_several_runs_gives_them_all(tmp_path):
    database = tmp_path / "project.db"
    database.write_bytes(gzip.decompress((ROOT / "tests/fixtures/trackio/project.db.gz").read_bytes()))
    found = compared(database)
    assert [one["name"][:4] for one in found["runs"]] == ["slow", "fast", "verl", "verl"]
    assert found["settings"]["learning_rate"] == [1e-6, 1e-5, None, None]
    assert compared(database, "--run", "slow", "--run", "fast")["ranking"] == ["fast", "slow"]


def test_one_run_is_no_sweep(tmp_path, reports):
    for step in (50, 100):
        write(tmp_path / f"out/checkpoint-{step}/trainer_state.json", 0.8)
    paths = (tmp_path / "out", reports[1][0], write(tmp_path / "one.json", 0.8), tmp_path / "none.json")
    assert [call(path).exit_code for path in paths] == [2, 2, 2, 2]


def test_twenty_runs_fit_a_terminal(tmp_path):
    for number in range(20):
        config = {"run_name": f"qwen2.5-1.5b-instruct-gsm8k-grpo-sweep-{number}", "seed": number}
        write(tmp_path / f"{number}/trainer_state.json", 0.5 + number / 50, config=config, noise=0.01)
    (tmp_path / "launch.sh").write_text("python train.py")
    tables = [line for line in call(tmp_path).stdout.splitlines() if line.startswith("|")]
    assert (len(tables), max(map(len, tables)) <= 120) == (44, True)
    assert "sweep-19" in tables[2]
    assert compared(tmp_path)["left_out"] == []
