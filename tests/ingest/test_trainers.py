import json

import pytest

from grpo_guard.ingest.log import read_log

TRL_ROW = {"loss": 0.0, "grad_norm": 0.5, "reward": 0.5, "frac_reward_zero_std": 0.1, "epoch": 0.1}


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "log").write_text("\n".join(map(str, lines)), encoding="utf-8")
        return read_log(tmp_path / "log")

    return read


def column(log, field):
    return [getattr(row, field) for row in log.steps()]


def test_trls_spreads_ratio_and_time_are_read(read):
    more = {"rewards/f/mean": 0.5, "rewards/f/std": 0.2, "sampling/importance_sampling_ratio/mean": 0.9, "step_time": 7}
    log = read("Successfully installed peft-0.17.1 trl-0.24.0", TRL_ROW | more)
    (row,) = log.steps()
    assert (row.rewards, row.reward_stds, row.importance_ratio, row.step_seconds) == ({"f": 0.5}, {"f": 0.2}, 0.9, 7)
    assert (log.setup.framework, log.setup.version) == ("trl", "0.24.0")
    assert (log.setup.settings["use_vllm"], log.setup.settings["beta"]) == (True, 0)


def test_verls_extremes_time_and_memory_are_read(read):
    log = read(
        "step:1 - actor/kl_loss:0.1 - actor/pg_clipfrac:0.0 - critic/score/mean:0.5 - critic/score/max:1.0"
        " - critic/score/min:-1.0 - timing_s/step:30 - perf/max_memory_allocated_gb:60 - perf/cpu_memory_used_gb:90"
    )
    (row,) = log.steps()
    assert (row.reward_low, row.reward_high, row.step_seconds, row.memory_gb, row.host_memory_gb) == (-1, 1, 30, 60, 90)
    assert log.setup.framework == "verl"
    assert log.setup.settings == {"actor_rollout_ref.actor.use_kl_loss": True, "clips_updates": False}


def test_ms_swifts_time_a_step_comes_from_its_time_so_far(read):
    rows = []
    for step, elapsed in ((5, "50s"), (10, "2m 30s"), (15, "1h 2m 30s")):
        rows.append(TRL_ROW | {"global_step/max_steps": f"{step}/90", "elapsed_time": elapsed, "memory(GiB)": 20.5})
    log = read(*rows)
    assert (column(log, "step_seconds"), column(log, "memory_gb")) == ([None, 20, 720], [20.5] * 3)
    assert log.setup.framework == "ms-swift"


def test_the_trainers_progress_bar_gives_the_time_a_step_and_an_evaluations_does_not(read):
    lines = []
    for step, elapsed in ((1, "00:40"), (2, "01:00"), (3, "01:30")):
        bars = [f" 1%|#| {step}/90 [{elapsed}<10:00]", "100%|#| 8/8 [00:12<00:00]"]
        lines += [*bars, TRL_ROW | {"grad_norm": step / 7}]
    assert column(read(*lines), "step_seconds") == [None, 20, 30]


def test_a_row_that_each_rank_prints_with_its_own_time_is_one_row(read):
    assert column(read(TRL_ROW | {"step_time": 7.1}, TRL_ROW | {"step_time": 7.3}), "step_seconds") == [7.1]


def test_a_log_with_names_of_its_own_is_of_no_known_trainer(read):
    assert read(json.dumps({"step": 1, "reward": 0.5, "loss": 0.1})).setup.framework == ""


@pytest.mark.parametrize("statistic", ["group_std", "max", "median", "p90", "nan_count"])
def test_a_statistic_of_a_reward_function_is_no_function(read, statistic):
    (row,) = read(json.dumps({"step": 1, "rewards/acc": 0.5, f"rewards/acc/{statistic}": 0.4})).steps()
    assert row.rewards == {"acc": 0.5}


def test_a_gold_score_is_the_held_out_score_only_of_a_log_that_has_no_other(read):
    rows = [json.dumps({"step": step, "reward": 1.0, "gold_acc": step / 10}) for step in (1, 2)]
    assert column(read(*rows), "held_out") == [0.1, 0.2]
    assert column(read(*rows, json.dumps({"step": 2, "eval_reward": 3.0})), "held_out") == [None, 3]


def test_a_time_that_cannot_be_read_does_not_refuse_the_log(read):
    assert column(read("step,reward,step_time", "1,0.5,1m 20s", "2,0.6,80", ""), "step_seconds") == [None, 80]


def test_a_last_line_without_an_end_is_read_if_it_is_whole(read):
    lines = ["step:1 - critic/score/mean:0.1 - actor/entropy:0.4"]
    lines.append("step:2 - critic/score/mean:0.2 - val/test_score:0.5 - actor/entropy:0.4")
    assert column(read(*lines, "step:3 - critic/score/mean:0.3 - actor/entropy:0.4"), "reward") == [0.1, 0.2, 0.3]
    torn = read(*lines, "step:3 - critic/score/mean:0.")
    assert (column(torn, "reward"), len(torn.notes)) == ([0.1, 0.2], 1)


def test_a_row_that_was_pasted_without_its_first_brace_is_read(read):
    assert column(read(str(TRL_ROW)[1:]), "reward") == [0.5]


def test_verls_completions_are_not_cut_off_because_they_fill_a_narrower_batch(tmp_path):
    longest_and_shares = [(512, 0.25), (300, 0.01), (7, 1.0), (512, 0.5)]
    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step, (longest, share) in enumerate(longest_and_shares, 1):
            data = {"critic/score/mean": 0.5, "response_length/max": longest, "response_length/clip_ratio": share}
            print(json.dumps({"step": step, "data": data}), file=file)
    assert [row.truncated_share for row in read_log(tmp_path / "metrics.jsonl").steps()] == [0.25, 0, 0, 0.5]
