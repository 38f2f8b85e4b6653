import copy
import io

import numpy as np
import pytest
import torch
import trl.trainer.utils
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from grpo_guard import attach_histories, guard
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import MASK, mask_users_text
from grpo_guard.adapters.trl.capture import short_floats
from grpo_guard.adapters.trl.media import noted_columns, noted_messages
from tests.adapters.trl.support import At, faults
from tests.support import whole_rounds

STARTS = ("hf_", "api_org_", "sk-", "task-", "github_pat_", "AKIA", "ASIA", "AIza", "xoxz-")
STARTS += (*(f"gh{kind}_" for kind in "pousrx"), *(f"xox{kind}-" for kind in "baprs"))
PIECES = st.one_of(
    st.builds(lambda start, letter, count: start + letter * count, *map(st.sampled_from, (STARTS, "aZ7_-", range(45)))),
    st.sampled_from(("-----BEGIN RSA PRIVATE KEY-----", "-----END PRIVATE KEY-----", " ", "\n", "é", "x")),
)


@pytest.mark.skipif(not hasattr(trl.trainer.utils, "redact_secrets"), reason="This TRL masks nothing.")
@settings(max_examples=600)
@given(st.lists(PIECES, max_size=6).map("".join))
def test_what_trl_masks_is_masked(text):
    ours = mask_users_text(text)
    assert trl.trainer.utils.redact_secrets(ours) == ours


def test_stored_text_is_masked_and_is_what_the_reward_step_saw(make_trainer, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "value-of-the-key")
    told = []

    def leaky(prompts, completions, **_):
        completions[:] = [[{"role": "tool", "content": f"{text} value-of-the-key"}] for text in completions]
        histories = [[{"output": "ghp_" + "z" * 36}] for _ in completions]
        attach_histories(histories)
        told.extend(parts[0] for parts in (*completions, *histories))
        return [float(index % 3) for index in range(len(prompts))]

    trainer = make_trainer(rewards=[leaky], max_steps=2, save_strategy="steps", save_steps=1)
    trainer.add_callback(At("on_pre_optimizer_step", {1, 2}, lambda _: [part.clear() for part in told]))
    handle = guard(trainer, keep_text=True, audit_budget=0.1, checks=[lambda prompts, **_: [0.0] * len(prompts)])
    trainer.train()
    assert faults(handle.run_dir) == []
    rollout = whole_rounds(handle.run_dir)[1]["groups"][0]["rollouts"][0]
    assert (rollout["completion"][0]["content"].endswith(MASK), rollout["history"]) == (True, [{"output": MASK}])
    for path in (path for path in handle.run_dir.parents[1].rglob("*") if path.is_file()):
        assert b"value-of-the-key" not in path.read_bytes() and b"ghp_zzz" not in path.read_bytes(), path


@given(st.lists(st.floats(width=32, allow_nan=False), max_size=20))
def test_stored_scores_are_short_and_lose_nothing(values):
    assert np.array_equal(np.float32(short_floats(torch.tensor(values))), np.float32(values))
    assert short_floats(torch.tensor([0.1, -0.7, 1e30, 0.0, 123.456])) == [0.1, -0.7, pytest.approx(1e30), 0.0, 123.456]


@pytest.mark.parametrize(
    "picture",
    [np.full((4, 4, 3), 251), [[251] * 3], {"bytes": b"251"}, "data:image/png;base64,251", "251" * 100],
    ids=["array", "lists", "bytes", "data address", "base64"],
)
def test_a_picture_in_any_form_is_noted_and_not_stored(picture):
    chat = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]
    before = repr(copy.deepcopy(chat))
    stored = to_plain([noted_messages(chat), noted_columns({"image": picture}), noted_columns({"images": [picture]})])
    assert (str(stored).count("<image"), "251" in str(stored), "What?" in str(stored)) == (3, False, True)
    assert repr(chat) == before


def test_a_note_tells_pictures_apart_and_survives_a_damaged_one():
    file = io.BytesIO()
    Image.effect_noise((64, 48), 50).save(file, "PNG")
    pictures = [Image.new("RGB", (64, 48), colour) for colour in ("red", "red", "blue")]
    pictures += [Image.open(io.BytesIO(file.getvalue()[:200])), "photos/cat.png"]
    red, again, blue, damaged, path = noted_columns({"images": pictures})["images"]
    assert (red[:12], red == again != blue, damaged, path) == ("<image 64x48", True, "<image>", "photos/cat.png")
