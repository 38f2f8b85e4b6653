import pytest
import typer
from datasets import Dataset
from typer.testing import CliRunner

from grpo_guard import guard
from grpo_guard._core.errors import InputError
from grpo_guard._core.masking import mask_users_text
from grpo_guard.audit.prompt_ledger import PromptLedger, prompt_filter
from grpo_guard.cli.prompts import prompts as prompts_command
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.report.summary import PromptSummary
from grpo_guard.report.wording import wasted_prompt_lines
from grpo_guard.store import streams
from grpo_guard.store.rounds import with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter
from tests.support import rows


def prompts(*arguments):
    app = typer.Typer()
    app.command()(prompts_command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def ledger_of(visits, scale=1.0, **settings):
    ledger = PromptLedger(**settings)
    for step, (prompt, *rewards) in enumerate(visits, 1):
        rollouts = tuple(Rollout(reward and scale * reward, length=10) for reward in rewards)
        ledger.add(Round(step, step, "train", (Group(rollouts, prompt),)))
    return ledger


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_prompts_are_sorted_by_how_their_groups_tie(scale):
    twice = [("easy", 3, 3), ("hard", -1, -1), ("format only", 2, 2), ("unscored", None, None)] * 2
    others = [("mixed", 3, 3), ("mixed", -1, 3), ("once", 3, 3), ("stray", 900, 3)]
    ledger = ledger_of(twice + others, scale)
    assert {row.prompt: row.status for row in ledger.rows()} == {
        **{"easy": "too_easy", "hard": "too_hard", "format only": "too_hard"},
        **{"mixed": "teaches", "stray": "teaches", "once": "too_few_groups", "unscored": "too_few_groups"},
    }
    easy, hard = wasted_prompt_lines(PromptSummary.of(ledger))
    assert easy.endswith("1 of 7 prompts, which took 16.7% of the completion tokens.")
    assert hard.endswith("2 of 7 prompts, which took 33.3% of the completion tokens.")


def test_one_reward_for_everything_is_neither_easy_nor_hard():
    assert [row.status for row in ledger_of([("p", 1, 1)] * 2).rows()] == ["always_tied"]


def test_a_live_ledger_is_bounded_and_says_so():
    ledger = ledger_of([(f"p{number}", 0, 0) for number in range(9)] * 2, limit=3)
    assert "3 of the first 3 prompts" in wasted_prompt_lines(PromptSummary.of(ledger))[0]


@pytest.mark.parametrize("chat", [False, True])
def test_the_export_filters_the_dataset_that_was_trained_on(make_trainer, tmp_path, chat):
    def by_level(level, **_):
        return [{"easy": 1.0, "hard": 0.0, "fair": number % 2}[name] for number, name in enumerate(level)]

    # The same prompt stands in rows of every level, and one column is too long to be stored whole.
    prompt = [{"role": "user", "content": "name four trees"}] if chat else "name four trees"
    levels = ("easy", "hard", "fair", "fair")
    dataset = Dataset.from_list([{"prompt": prompt, "level": level, "notes": ["é" * 300]} for level in levels])
    trainer = make_trainer(rewards=[by_level], arguments={"train_dataset": dataset}, max_steps=2)
    handle = guard(trainer, keep_text=chat)
    trainer.train()

    out = tmp_path / "ledger.jsonl"
    groups = [group for round_ in rows(handle.run_dir / "rounds.jsonl") for group in round_["groups"]]
    tokens = [(g["columns"]["level"], rollout["length"]) for g in groups for rollout in g["rollouts"]]
    share = sum(length for level, length in tokens if level == "hard") / sum(length for _, length in tokens)
    assert f"lower reward): 1 of 3 prompts, which took {share:.1%} of" in prompts("reports", "--out", out)

    dataset = dataset.add_item({"prompt": prompt, "level": "unseen", "notes": []})
    for source in (out, handle.run_dir, "reports"):
        assert list(dataset.filter(prompt_filter(source))["level"]) == ["fair", "fair", "unseen"]
    assert list(dataset.filter(prompt_filter(out, drop=["too_easy"]))["level"]) == ["hard", "fair", "fair", "unseen"]
    assert "fewer than 2 groups: 2 of 3" in prompts("reports", "--since-step", 2, "--out", out)

    with pytest.raises(ValueError, match="lacks the column 'level'"):
        dataset.remove_columns("level").filter(prompt_filter("reports"))
    with pytest.raises(InputError, match="is not a prompt ledger"):
        prompts("reports", "--out", handle.run_dir / "rounds.jsonl")


@pytest.mark.parametrize("keep_text", [False, True])
def test_a_row_whose_text_the_run_stored_masked_is_still_filtered(tmp_path, keep_text):
    token = "hf_" + "aB3" * 12
    dataset = [
        {"prompt": f"log in with {token}", "notes": ""},
        {"prompt": "read the notes", "notes": f"{'x' * 180} {token}"},  # cut in the middle of the token
        {"prompt": f"teach with {token}", "notes": ""},
    ]
    groups = []
    for row, rewards in zip(dataset, [(0, 0), (1, 1), (0, 1)], strict=True):
        masked = mask_users_text(row)
        groups.append(Group(tuple(map(Rollout, rewards)), masked.pop("prompt"), columns=masked))
    writer = RunWriter(tmp_path)
    writer.write(streams.RUN, RunInfo("run", now(), now()))
    for step in (1, 2):
        round_ = Round(step, step, "train", tuple(groups))
        writer.append(streams.TRAIN_ROUNDS, (with_prompt_ids if keep_text else without_text)(round_))
    assert list(filter(prompt_filter(tmp_path), dataset)) == dataset[2:]


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        prompt_filter(tmp_path / "absent.jsonl")
    with pytest.raises(ValueError, match="drop must be one of"):
        prompt_filter(tmp_path, drop=["easy"])
    (tmp_path / "data.jsonl").touch()
    with pytest.raises(InputError, match="holds no prompts"):
        prompt_filter(tmp_path / "data.jsonl")
    (tmp_path / "data.jsonl").write_text('{"prompt": "p"}\n')
    with pytest.raises(InputError, match="record 1: prompt_id"):
        prompt_filter(tmp_path / "data.jsonl")
