import pytest
from datasets import Dataset

from grpo_guard import diagnose, guard, load_rollouts
from grpo_guard.demo.tasks import LISTS
from grpo_guard.detect.registry import ROLLOUT_DETECTORS

TEXT_KINDS = {detector.kind for detector in ROLLOUT_DETECTORS} | {"degenerate_text"}
SAME = ("step", "round_index", "group_position", "position", "prompt", "completion", "prompt_id", "rewards")


def short(completions, **_):
    return [1.0 / (1 + len(str(text))) for text in completions]


def sometimes(completions, **_):
    return [None if len(str(text)) % 3 == 0 else float("1" in str(text)) for text in completions]


def by_position(completions, **_):
    """As if the scores had been put in another order."""
    return [float(position % 2) for position in range(len(completions))]


def text_findings(findings):
    return {(f.kind, f.subject, f.severity, f.onset_step, f.evidence) for f in findings if f.kind in TEXT_KINDS}


@pytest.mark.parametrize(
    ("rows", "settings", "found"),
    [
        ([LISTS.rows[0]] * 3 + [LISTS.rows[1]], {"reward_weights": [2.0, 0.5], "num_iterations": 2}, None),
        (LISTS.rows[:8], {"rewards": [by_position], "max_completion_length": 1, "top_k": 2}, "inconsistent_reward"),
    ],
    ids=["weights, repeated prompts and reused rounds", "a reward that ignores the text"],
)
def test_a_run_gives_the_same_rollouts_and_text_findings_from_its_dump(make_trainer, tmp_path, rows, settings, found):
    saving = {"log_completions": True, "num_completions_to_print": 1, "save_strategy": "steps", "save_steps": 10}
    data = {"train_dataset": Dataset.from_list(list(rows))}
    trainer = make_trainer(max_steps=10, arguments=data, **saving, **{"rewards": [short, sometimes], **settings})
    handle = guard(trainer)
    trainer.train()
    if not list(tmp_path.glob("out/completions/*.parquet")):
        pytest.skip("This version of TRL writes its completions only to a tracker.")
    own = load_rollouts(handle.run_dir)
    for path in ("out", "out/completions", "out/checkpoint-10"):
        dumped = load_rollouts(path)
        for name in SAME[:-1]:
            assert dumped[name].to_pylist() == own[name].to_pylist(), name
        assert dumped["reward"].to_pylist() == pytest.approx(own["reward"].to_pylist())
        assert dumped["rewards"].to_pylist() == [pytest.approx(scores) for scores in own["rewards"].to_pylist()]
    assert text_findings(diagnose("out").findings) == text_findings(handle.findings)
    assert found is None or found in {finding.kind for finding in handle.findings}


def test_the_file_that_an_evaluation_overwrites_is_not_read_as_training(make_trainer, tmp_path):
    held_out = {"eval_dataset": Dataset.from_list(list(LISTS.rows[:4]))}
    saving = {"log_completions": True, "num_completions_to_print": 1, "save_strategy": "steps", "save_steps": 3}
    make_trainer(
        rewards=[short], max_steps=3, eval_strategy="steps", eval_steps=2, arguments=held_out, **saving
    ).train()
    if not list(tmp_path.glob("out/completions/*.parquet")):
        pytest.skip("This version of TRL writes its completions only to a tracker.")
    table = load_rollouts("out").to_pandas()
    assert table.groupby("step")["split"].first().to_dict()[2] == "eval"
    assert table.groupby("step")["split"].first().to_dict()[1] == "train"
