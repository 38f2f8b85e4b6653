import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.adapters.trl.support import faults, on_two_ranks


def sharded_runs(kind, number, model, folder):
    """What holds under any sharding. Returns the first run, as each rank saw it."""
    on_two_ranks("tests.adapters.trl.sharded", kind, number, model, cwd=folder)
    firsts, seconds = zip(*(json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)), strict=True)
    run = firsts[0]["shared"]
    assert (run, run["type"], faults(Path(run["run_dir"]))) == (firsts[1]["shared"], kind.upper(), [])
    assert "sharded the weights.\nDrop rollback" in run["refused"]
    for row, log in zip(run["records"]["steps"][:8], firsts[0]["logs"][:8], strict=True):
        for name in ("reward", "kl", "entropy", "grad_norm", "learning_rate"):
            assert row[name] == pytest.approx(log[name], abs=1e-6), name
    for first, second in zip(firsts, seconds, strict=True):
        assert second["shared"]["run_dir"] == run["run_dir"]
        assert second["shared"]["betas"] == run["betas"][4:8] != [0.05] * 4
        assert second["states"] == first["states"][4:8]
    whole = sum(tensor.numel() for tensor in load_file(model / "model.safetensors").values())
    if (kind, number) != ("deepspeed", 2):  # which shards only gradients and the optimizer
        assert firsts[0]["held"] / whole == pytest.approx(0.5, abs=0.02)
    return firsts


def test_under_fsdp_one_ranks_bad_shard_is_refused_by_all_and_a_resume_is_exact(tiny_model, tmp_path):
    firsts = sharded_runs("fsdp", 2, tiny_model, tmp_path)
    run = firsts[0]["shared"]
    vetoes = [action["step"] for action in run["records"]["actions"] if action["kind"] == "veto"]
    assert (vetoes, run["step"], "not finite" in run["stop_reason"]) == ([3, 9, 10, 11, 12], 12, True)
    for states in (first["states"] for first in firsts):
        assert [step for step in range(2, 13) if states[step - 1] == states[step - 2]] == vetoes


@pytest.mark.skipif(not find_spec("deepspeed"), reason="scripts/test_trl_versions.py --stack deepspeed runs this.")
@pytest.mark.parametrize("stage", [2, 3])
def test_under_deepspeed_beta_is_steered_and_the_report_says_that_the_veto_is_off(tiny_model, tmp_path, stage):
    run = sharded_runs("deepspeed", stage, tiny_model, tmp_path)[0]["shared"]
    assert "Non-finite updates are not refused: DeepSpeed" in run["report"]
    assert all(action["kind"] != "veto" for action in run["records"]["actions"])
    assert run["records"]["steps"][-1]["non_finite"] == ["grad_norm"]
