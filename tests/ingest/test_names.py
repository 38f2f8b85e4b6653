"""Logs whose authors chose the names: which is taken for what, and when that is refused."""

import json
import random

import pytest

from grpo_guard import diagnose
from grpo_guard.ingest.aliases import parse_row
from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.records import StepMetrics
from tests.ingest.framework_logs import write_events
from tests.support import rows, shared

COUNT = 24
STEPS = list(range(1, COUNT + 1))


def curve(level, seed):
    noise = random.Random(seed)
    return [round(level * (1 + step / 50 + noise.gauss(0, 0.2)), 4) for step in STEPS]


REWARD, OTHER, FORMAT, KL, LENGTH = curve(0.4, 0), curve(0.7, 1), curve(0.1, 2), curve(0.01, 3), curve(200, 4)
SUM = [round(reward + bonus, 4) for reward, bonus in zip(REWARD, FORMAT, strict=True)]
RUNNING = [round(sum(REWARD[max(0, end - 8) : end]) / min(end, 8), 4) for end in STEPS]
NOTHING = [None] * COUNT
OCCASIONAL = [value if step % 6 == 0 else None for step, value in zip(STEPS, OTHER, strict=True)]


def as_rows(columns):
    cells = zip(*columns.values(), strict=True)
    return [{name: value for name, value in zip(columns, row, strict=True) if value is not None} for row in cells]


def as_json_lines(columns):
    return "".join(json.dumps(row) + "\n" for row in as_rows(columns))


def as_csv(columns):
    lines = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(",".join("" if cell is None else str(cell) for cell in line) + "\n" for line in lines)


def as_console(columns):
    return "".join(" | ".join(f"{name}: {value}" for name, value in row.items()) + "\n" for row in as_rows(columns))


def as_printed_dictionaries(columns):
    return "".join(f"{row}\n" for row in as_rows(columns))


@pytest.fixture
def read(tmp_path):
    def read(content, form=as_json_lines, **mapped):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / "log").write_text(content if isinstance(content, str) else form(content), encoding="utf-8")
        return read_log(tmp_path / "log", names=NameMap.of(mapped.items()))

    return read


def column(log, field):
    return [getattr(row, field) for row in log.steps()]


OWN_NAMES = [
    ("rl_iteration", "avg_episode_reward", "ref_kl_estimate", "gen_tokens_avg"),
    ("update", "reward_avg", "kl_loss", "avg_response_len"),
    ("iter", "Avg Reward", "KL Div", "Mean Length"),
    ("episode", "mean_return", "kl_ref", "completion_len"),
    ("globalStep", "meanReward", "klDivergence", "avgCompletionTokens"),
    ("it", "r_mean", "kld", "resp_len"),
    ("train_step", "score", "mean_kl", "len_mean"),
    ("batch_idx", "rollout/reward/mean", "policy/kl_to_ref", "rollout/output_length/mean"),
    ("round", "Reward/train", "KL/train", "Length (tokens)"),
    ("optim_step", "env/all/reward/total", "kl_penalty", "mean_seq_len"),
    ("epoch", "train/group_reward_mean", "train/kl_per_token", "train/tokens_per_completion"),
    ("t", "task_reward", "kl_k3", "avg_tokens"),
    ("Iteration", "Total Reward", "approx_kl_ref", "Response Length"),
]


@pytest.mark.parametrize("form", [as_json_lines, as_csv, as_console, json.dumps])
@pytest.mark.parametrize("names", OWN_NAMES, ids=lambda names: names[1])
def test_a_metric_is_known_by_the_words_of_its_name(read, names, form):
    steps = [5 * step for step in STEPS]
    log = read(dict(zip(names, (steps, REWARD, KL, LENGTH), strict=True)), form)
    assert [column(log, field) for field in ("step", "reward", "kl", "length")] == [steps, REWARD, KL, LENGTH]


def test_nested_names_are_read_and_the_notes_say_which_was_taken_for_what(read):
    log = read([{"it": step, "stats": {"reward": {"avg": step / 8, "best": 9}, "kl": 0.5}} for step in (1, 2)])
    assert list(log.steps()) == [StepMetrics(1, 0.125, kl=0.5), StepMetrics(2, 0.25, kl=0.5)]
    assert "step=it, reward=stats/reward/avg, kl=stats/kl" in log.notes[0]


@pytest.mark.parametrize(
    "name",
    [
        *("total_steps", "tokens_per_sec", "tokens/s", "best_reward", "reward_ema", "approx_kl", "ppo_kl", "max_kl"),
        *("prompt_length", "target_kl", "time/reward", "reward_time_s", "max_length", "total_tokens", "num_tokens"),
        *("length_penalty", "entropy_coef", "cross_entropy", "zero_reward_fraction", "reward_p90", "teacher_kl"),
        *("reward_when_correct", "reward_per_token"),
        *("accuracy", "train_acc", "format_accuracy", "eval_format_acc", "policy_ratio", "value_loss", "batch_size"),
    ],
)
def test_a_name_that_only_sounds_like_a_metric_is_not_read(read, name):
    log = read({"iter": STEPS, name: OTHER, "reward_avg": REWARD})
    assert list(log.steps()) == [StepMetrics(step, reward) for step, reward in zip(STEPS, REWARD, strict=True)]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        *(("kl_coef", "beta"), ("zero_adv_fraction", "tied_share"), ("frac_degenerate_groups", "tied_share")),
        *(("truncation_rate", "truncated_share"), ("clip_frac", "clip_ratio"), ("policy_entropy", "entropy")),
        *(("Grad Norm", "grad_norm"), ("policy_loss", "loss"), ("train_loss", "loss"), ("std_reward", "reward_std")),
        *(("eval_gsm8k_reward", "held_out"), ("val_acc", "held_out"), ("gold_acc", "held_out")),
        *(("test/pass@1", "held_out"), ("true_reward", "held_out"), ("vllm_kl", "sampler_kl")),
    ],
)
def test_the_lesser_metrics_are_known_by_their_words_too(read, name, field):
    expected = [
        StepMetrics(s, reward, **{field: value}) for s, reward, value in zip(STEPS, REWARD, FORMAT, strict=True)
    ]
    assert list(read({"step": STEPS, name: FORMAT, "reward": REWARD}).steps()) == expected


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("format_reward_avg", "format"),
        ("reward/format", "format"),
        ("length_reward", "length"),
        ("gsm8k_reward", "gsm8k"),
    ],
)
def test_a_reward_with_a_word_of_its_own_is_a_function(read, name, function):
    first = next(read({"step": STEPS, name: FORMAT, "reward_avg": SUM}).steps())
    assert first == StepMetrics(1, SUM[0], {function: FORMAT[0]})


@pytest.mark.parametrize(
    ("columns", "total"),
    [
        ({"reward_mean": REWARD, "mean_reward": REWARD}, REWARD),
        ({"avg_reward": RUNNING, "batch_reward": REWARD}, REWARD),
        ({"total_reward": [8 * reward for reward in REWARD], "mean_reward": REWARD}, REWARD),
        ({"reward": REWARD, "format_reward": FORMAT, "total_reward": SUM}, SUM),
        ({"task_reward": REWARD, "style_reward": FORMAT, "objective_reward_x": SUM}, SUM),
        ({"task_reward": REWARD, "format_reward": FORMAT}, SUM),
        ({"mean_reward": OCCASIONAL, "episode_reward": REWARD}, REWARD),
        ({"reward_ema": RUNNING}, RUNNING),
        ({"proxy_reward": REWARD, "gold_reward": OTHER}, REWARD),
        ({"success_rate": REWARD, "loss": OTHER}, REWARD),
        ({"accuracy": REWARD, "kl": KL}, REWARD),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_values_settle_which_name_is_the_total(read, columns, total):
    assert column(read({"step": STEPS, **columns}), "reward") == pytest.approx(total)


@pytest.mark.parametrize("names", [("reward_a", "reward_b"), ("reward_mean", "Avg Reward"), ("score", "return")])
def test_a_total_that_is_in_doubt_is_refused_with_the_flags_that_choose(read, names):
    columns = {"step": STEPS, names[0]: REWARD, names[1]: OTHER}
    with pytest.raises(LogError, match=f"--map reward={names[0]} or --map '?reward={names[1]}"):
        read(columns)
    assert column(read(columns, reward=names[1]), "reward") == OTHER


def test_a_lesser_metric_that_is_in_doubt_is_left_out_with_the_flag(read):
    log = read({"step": STEPS, "reward": REWARD, "kl_a": KL, "kl_b": FORMAT})
    assert column(log, "kl") == NOTHING
    assert "--map kl=kl_a or --map kl=kl_b" in log.notes[0]


@pytest.mark.parametrize("form", [as_json_lines, as_csv])
@pytest.mark.parametrize(
    "names", [("loss", "accuracy"), ("entropy", "mean_token_accuracy"), ("chosen_reward", "rejected_reward")]
)
def test_a_log_of_other_training_is_refused_with_its_names(read, names, form):
    with pytest.raises(LogError, match=f"It has: step, {names[0]}, {names[1]}.*--map reward=NAME"):
        read({"step": STEPS, names[0]: OTHER, names[1]: REWARD}, form)


@pytest.mark.parametrize("form", [as_json_lines, as_csv, as_console, as_printed_dictionaries, json.dumps])
def test_a_map_reads_names_whose_words_say_nothing(read, form):
    columns = {"tick": [2 * step for step in STEPS], "payoff": REWARD, "drift": KL, "judge": OTHER}
    log = read(columns, form, step="tick", reward="payoff", kl="drift", checks="judge")
    assert list(log.steps())[-1] == StepMetrics(2 * COUNT, REWARD[-1], kl=KL[-1], checks={"judge": OTHER[-1]})


def test_a_map_wins_over_a_standard_name_and_can_turn_one_off(read):
    log = read({"step": STEPS, "reward": OTHER, "mine": REWARD, "kl": KL}, reward="mine", kl="")
    assert (column(log, "reward"), column(log, "kl")) == (REWARD, NOTHING)


def test_a_map_reaches_tensorboards_tags(tmp_path):
    write_events(tmp_path, [(step, {"payoff": step / 8}) for step in STEPS])
    assert column(read_log(tmp_path, names=NameMap.of([("reward", "payoff")])), "reward") == [s / 8 for s in STEPS]


def test_a_known_trainers_kl_is_not_guessed_from_an_unknown_name(read):
    log = read({"step": STEPS, "critic/score/mean": REWARD, "actor/kl_cov": KL, "val/test_score/a": OCCASIONAL})
    assert (column(log, "kl"), log.setup.settings["predates_dapo"]) == (NOTHING, True)


def test_a_curve_never_mixes_two_columns(read):
    log = read({"step": STEPS, "reward": REWARD, "kl": [None, *KL[1:]], "kl_loss": FORMAT})
    assert column(log, "kl") == [None, *KL[1:]]


def test_an_accuracy_is_held_out_only_if_it_is_not_the_training_batchs(read):
    assert column(read({"step": STEPS, "reward": REWARD, "accuracy": OCCASIONAL}), "held_out") == OCCASIONAL
    assert column(read({"step": STEPS, "reward": REWARD, "test_acc": REWARD}), "held_out") == NOTHING


@pytest.mark.parametrize("form", [as_json_lines, as_csv])
def test_a_row_that_is_labelled_as_an_evaluations_is_no_training_row(read, form):
    log = read({"step": [1, 1, 2, 2], "split": ["val", "train", "train", "val"], "reward": [7, 1, 2, 8]}, form)
    assert (column(log, "reward"), column(log, "held_out")) == ([1, 2], [7, 8])


def test_a_documents_list_of_evaluations_is_no_second_run(read):
    document = {"train": [{"step": 1, "reward": 1}, {"step": 2, "reward": 2}], "eval": [{"step": 1, "reward": 7}]}
    assert column(read(document, json.dumps), "held_out") == [7, None]


def test_lists_of_points_and_of_each_rollouts_reward_are_read(read):
    assert column(read({"reward": [[5, 0.5], [10, 0.75]], "kl": [[10, 0.25]]}, json.dumps), "kl") == [None, 0.25]
    assert column(read('step,rewards\n1,"[0.0, 1.0]"\n2,"[1.0, 1.0]"\n'), "reward") == [0.5, 1]


@pytest.mark.parametrize(
    "counters",
    [
        {"epoch": [index // 12 for index in range(COUNT)], "step": [index % 12 + 1 for index in range(COUNT)]},
        {"iteration": [index // 2 for index in range(COUNT)], "step": [index % 2 + 1 for index in range(COUNT)]},
        {"epoch": [index % 2 for index in range(COUNT)]},
        {"step": [index % 3 for index in range(COUNT)]},
        {"step": [0] * COUNT},
        {"iteration": [index // 12 for index in range(COUNT)]},
        {"step": [index // 12 for index in range(COUNT)], "update": STEPS},
        {"batch": [8] * COUNT, "num_steps": [3, 9, 4] * 8},
    ],
    ids=lambda counters: " ".join(f"{name} {values[:3]}" for name, values in counters.items()),
)
def test_no_row_is_lost_to_a_counter_that_repeats_or_starts_again(read, counters):
    log = read({**counters, "reward": REWARD})
    assert (column(log, "step"), column(log, "reward")) == (STEPS, REWARD)


def test_a_row_for_each_rollout_gives_the_mean_of_each_step(read):
    log = read([{"step": step, "reward": reward} for step in STEPS for reward in (0, 0, 0, 1)])
    assert column(log, "reward") == [0.25] * COUNT


def test_metrics_that_come_one_after_the_other_meet_at_their_steps(read):
    log = read(as_rows({"step": STEPS, "kl": KL}) + as_rows({"step": STEPS, "reward": REWARD}))
    assert (column(log, "reward"), column(log, "kl")) == (REWARD, KL)


def test_a_line_of_json_for_each_value_is_read(read):
    log = read([{"step": step, "tag": tag, "value": step / 4} for step in (1, 2) for tag in ("avg_reward", "kl")])
    assert list(log.steps()) == [StepMetrics(1, 0.25, kl=0.25), StepMetrics(2, 0.5, kl=0.5)]


def test_the_steps_are_found_among_a_documents_other_lists(read):
    document = {"config": {"rewards": ["format", "exact"]}, "samples": [{"reward": 9}], "losses": [1], "kls": [1]}
    assert column(read(document | {"history": as_rows({"it": STEPS, "r": REWARD})}, json.dumps), "reward") == REWARD


def test_messages_between_the_rows_of_a_printed_table_are_passed_over(read):
    log = read("step  reward  kl\n1  0.25  0.5\nSaved the model to out/a, and went on\n2  0.5  0.5\n")
    assert column(log, "reward") == [0.25, 0.5]


def test_a_share_in_percent_is_scaled_and_a_count_is_no_share(read):
    log = read({"step": [1, 2], "reward": [0, 1], "truncated_pct": [50, 25], "truncated": [3, 0]})
    assert column(log, "truncated_share") == [0.5, 0.25]


@pytest.mark.parametrize(
    ("field", "names"),
    [
        ("reward", "reward_mean mean_reward rewards_mean avg_reward average_reward total_reward rewards"),
        ("reward", "rewards/total_reward objective/scores critic/score/mean train/reward"),
        ("reward_std", "rewards_std std_reward"),
        ("reward_low", "reward_min min_reward rewards_min"),
        ("length", "length response_length completion_length completions/mean_length"),
        ("kl", "kl_divergence kl_mean objective/kl"),
        ("entropy", "policy_entropy entropy_mean policy/entropy_avg"),
        ("learning_rate", "lr"),
        ("loss", "training_loss"),
        ("held_out", "held_out eval_reward eval_reward_mean val_reward"),
    ],
)
def test_a_live_row_is_read_by_the_released_names(field, names):
    assert {getattr(parse_row(1, {name: 0.5}), field) for name in names.split()} == {0.5}


def test_a_live_row_is_not_guessed_at():
    names = "score return kl_loss format_reward accuracy eval_acc seq_len num_tokens train_loss clip_ratio/low_mean"
    assert parse_row(1, dict.fromkeys(names.split(), 0.5)) == StepMetrics(1)


def test_every_further_public_log_is_read_as_labelled():
    for label in rows(shared("more-runs/labels.jsonl")):
        log = read_log(shared(f"more-runs/{label['file']}"))
        rewards = [reward for reward in column(log, "reward") if reward is not None]
        assert (len(rewards), rewards[0], rewards[-1]) == (label["rows"], label["reward_first"], label["reward_last"])


@pytest.mark.parametrize(
    ("name", "count", "verdict"),
    [("own-names.jsonl", 90, "diverged"), ("own-console.log", 80, "healthy"), ("pasted-row.log", 1, "unclear")],
)
def test_the_shared_logs_with_names_of_their_own_are_judged(name, count, verdict):
    diagnosis = diagnose(shared(f"../cases/logs/{name}"))
    assert (diagnosis.rows, diagnosis.verdict) == (count, verdict)
