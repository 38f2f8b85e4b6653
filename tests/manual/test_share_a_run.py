import shutil
import subprocess

import pytest
from datasets import Dataset

from grpo_guard.demo.tasks import LISTS, on_topic
from tests.manual.support import blocks, commands, grpo_guard
from tests.support import rows

PAGE = "how-to/share-a-run.md"


def test_a_run_is_compared_packed_signed_and_verified_as_the_page_says(make_trainer, tmp_path):
    def is_correct(completions, task_id, **_):
        return [score == 1 for score in on_topic(completions, task_id)]

    trainer = make_trainer(max_steps=2, arguments={"train_dataset": Dataset.from_list(list(LISTS.rows[::2]))})
    (example,) = blocks(PAGE, "python")
    exec(example, {"trainer": trainer, "is_correct": is_correct, "held_out_dataset": LISTS.rows[1::2]})
    (comparison,) = rows(next(tmp_path.glob("reports/run-*/held_out.jsonl")))
    assert comparison["checks"] == ["is_correct"]

    for words in commands(PAGE):
        if words[0] == "grpo-guard":
            result = grpo_guard(words)
            assert result.exit_code == 0, result.output
        elif shutil.which(words[0]):
            subprocess.run(words, check=True, capture_output=True)
        else:
            pytest.skip(f"{words[0]} is not on PATH.")
    assert "Signed by the key that you gave" in result.output
