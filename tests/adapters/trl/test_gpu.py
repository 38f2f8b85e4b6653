"""scripts/check_gpu.py holds the checks. With a CUDA device all of them run, and without one some run on the CPU."""

import pytest
import torch

from scripts import check_gpu
from tests.support import ROOT, python


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
def test_every_check_passes_on_the_gpu():
    result = python(ROOT / "scripts/check_gpu.py", timeout=3000)
    assert result.returncode == 0, result.stdout


def test_the_script_passes_a_sound_guard_and_fails_one_that_lets_a_nan_through(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("grpo_guard.run.analysis.link._FAILED_STARTS", 0)  # on a thread, which is quicker
    monkeypatch.setattr(check_gpu, "save_model", lambda folder: tiny_model)
    arguments = ["--device", "cpu", "--precision", "fp32", "--precision", "fp16", "--check", "veto"]
    assert check_gpu.main(arguments) == 0
    output = capsys.readouterr().out
    assert "fp16  not run" in output and "1 of 1 passed" in output

    monkeypatch.setattr("grpo_guard.adapters.trl.veto.GradientVeto.drop_gradients", lambda self: None)
    assert check_gpu.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().out
