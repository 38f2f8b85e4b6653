import math
from pathlib import Path

import pytest

from tests.adapters.trl.support import actions, faults, on_two_ranks
from tests.support import document, rows, whole_rounds


def test_two_processes_act_as_one(tiny_model, tmp_path):
    on_two_ranks("tests.adapters.trl.launched", "two_ranks", tiny_model, cwd=tmp_path)

    main, other = (document(tmp_path / f"rank-{rank}.json") for rank in (0, 1))
    assert main["shared"] == other["shared"]
    run, run_dir = main["shared"], Path(main["shared"]["run_dir"])
    assert (run["processes"], run["step"]) == (2, 40)
    assert "not finite in 5 of the last" in run["stop_reason"]
    assert len(set(run["betas"])) > 2
    assert all(map(math.isfinite, run["weights"]))
    assert not (tmp_path / "reports-1").exists()

    vetoes = actions(run_dir, "veto")
    assert [veto["step"] for veto in vetoes] == [3, 36, 37, 38, 39, 40]
    assert all("on rank 1" in veto["reason"] for veto in vetoes)
    assert "Back to step 20" in actions(run_dir, "rollback")[0]["reason"]
    told = {fault["where"] for fault in faults(run_dir)}
    assert told == {"capturing rollouts on rank 1", "reading a step's metrics on rank 1"}

    rounds = whole_rounds(run_dir)
    assert [round_["step"] for round_ in rounds] == [step for step in range(1, 41) if step != 5]
    for round_ in rounds:
        texts = [rollout["completion"] for group in round_["groups"] for rollout in group["rollouts"]]
        assert texts == main["completions"][round_["step"] - 1] + other["completions"][round_["step"] - 1]
        assert all(group["prompt"].endswith(group["columns"]["task_id"]) for group in round_["groups"])
    for row, logged in zip(rows(run_dir / "steps.jsonl"), run["logged"], strict=True):
        assert [row["reward"], row["tied_share"]] == pytest.approx(logged, abs=1e-6)
