"""Home-made logs: the shapes in which people print tables, nest JSON and mix samples with their steps."""

import json

import pandas
import pytest

from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from tests.ingest.test_names import KL, REWARD, STEPS, column

ROWS = [{"step": step, "reward": reward, "kl": kl} for step, reward, kl in zip(STEPS, REWARD, KL, strict=True)]
SAMPLES = [{"prompt": "1 + 1?", "response": text, "reward": reward} for text, reward in (("It is 2.", 1), ("No.", 0))]


def table(head, line):
    return head + "\n" + "".join(line.format(**row) + "\n" for row in ROWS)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def with_samples(samples=SAMPLES):
    return [line for row in ROWS for line in (*(sample | {"step": row["step"]} for sample in samples), row)]


LAYOUTS = {
    "headings of several words": table("Step  Mean Reward   Policy KL", "{step}  {reward}  {kl}"),
    "a pasted notebook table": table("Step Training Loss reward kl rewards / tag", "{step} 0.0 {reward} {kl} 0.5"),
    "headings in a comment": table("# step reward kl", "{step} {reward} {kl}"),
    "a printed data frame": pandas.DataFrame(ROWS).to_string() + "\n",
    "a drawn box": table("┏━┳━┳━┓\n┃ Step ┃ Reward ┃ KL ┃\n┡━╇━╇━┩", "│ {step} │ {reward} │ {kl} │") + "└─┴─┴─┘\n",
    "messages between rows": table("Step | Reward | KL\n=====+====", "{step} | {reward} | {kl}\n  >> saved it"),
    "a key for each step": json.dumps(
        {f"step_{row['step']}": {"reward": row["reward"], "kl": row["kl"]} for row in ROWS}
    ),
    "steps inside epochs": json.dumps(
        [{"epoch": epoch, "avg_reward": 9, "steps": ROWS[epoch * 12 :][:12]} for epoch in (0, 1)]
    ),
    "steps and values by metric": json.dumps(
        {"train/reward": {"steps": STEPS, "values": REWARD}, "train/kl": {"steps": STEPS, "values": KL}}
    ),
    "all rewards beside their means": json.dumps({"mean_rewards": REWARD, "kl": KL, "all_rewards": REWARD * 4}),
    "lists in a code fence": f"```json\n{json.dumps({'step': STEPS, 'reward': REWARD, 'kl': KL}, indent=1)}\n```",
    "a total under a column of dates": table("date,step,reward,kl", "1 May,{step},{reward},{kl}") + "Total,300,9,1\n",
    "a table from a web page": table("Step  Mean Reward  KL", "{step}  {reward}  {kl}").replace(" ", "\xa0"),
    "prints from a web page": table("", "step {step}, avg reward: {reward}, mean kl: {kl}").replace(" ", "\xa0"),
    "rewards by group": json_lines(row | {"reward": [[row["reward"]] * 2] * 2} for row in ROWS),
    "samples between the steps": json_lines(with_samples()),
    "samples without a reward": json_lines(with_samples([{"prompt": "1 + 1?", "response": text} for text in "ab"])),
    "samples in a table": pandas.DataFrame(with_samples()).to_csv(index=False),
    "samples inside each step": json_lines(
        {"step": row["step"], "mean_reward": row["reward"], "kl": row["kl"], "samples": SAMPLES} for row in ROWS
    ),
    "episodes that have steps": pandas.DataFrame(
        {"episode": STEPS, "total_reward": REWARD, "kl": KL, "steps": [step * 3 % 11 for step in STEPS]}
    ).to_csv(index=False),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log", **mapped):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_log(tmp_path / name, names=NameMap.of(mapped.items()))

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_curves(read, layout):
    log = read(LAYOUTS[layout])
    assert (column(log, "step"), column(log, "kl")) == (STEPS, KL)
    assert column(log, "reward") == pytest.approx(REWARD)


@pytest.mark.parametrize(
    "evaluations", [{"eval_steps": [10, 20], "eval_accuracies": [0.25, 0.5]}, {"val_acc": {"10": 0.25, "20": 0.5}}]
)
def test_a_short_list_of_evaluations_is_placed_by_its_own_steps(read, evaluations):
    log = read(json.dumps({"steps": STEPS, "rewards": REWARD} | evaluations))
    assert {row.step: row.held_out for row in log.steps() if row.held_out} == {10: 0.25, 20: 0.5}


def test_a_curve_from_tensorboard_is_named_by_its_file_or_by_the_user(read):
    text = table("Wall time,Step,Value", "1700000000.5,{step},{reward}")
    assert column(read(text, "run-a-tag-train_reward.csv"), "reward") == REWARD
    assert column(read(text, reward="Value"), "reward") == REWARD
    with pytest.raises(LogError, match="--map reward=Value"):
        read(text, "run-a-tag-train_loss.csv")


def test_mixed_groups_are_those_not_tied_and_an_entropy_of_zero_was_not_computed(read):
    row = next(read(json_lines(row | {"frac_mixed_groups": 0.75, "entropy": 0.0} for row in ROWS)).steps())
    assert (row.tied_share, row.entropy) == (0.25, None)


def test_the_score_of_trls_older_trainers_is_read_without_their_kl_penalty(read):
    log = read(json_lines({"objective/scores": reward, "objective/rlhf_reward": reward - 1} for reward in REWARD))
    assert column(log, "reward") == REWARD
