import pytest

from grpo_guard import attach_histories, guard
from grpo_guard.demo import oversight
from grpo_guard.demo.scenario_names import ScenarioName
from grpo_guard.demo.scenarios import SCENARIOS
from grpo_guard.demo.tiny import save_model
from grpo_guard.oversight import record_comparison
from grpo_guard.proof.build import build_pack
from sentinel import play, register_environment
from sentinel.baselines import rules
from sentinel.comparison import batched, compare, standings
from tests.adapters.trl.support import faults, same, weights
from tests.manual.support import blocks
from tests.sentinel.support import Cellar
from tests.support import document, latest, rows

SCENARIO = SCENARIOS[ScenarioName.OVERSIGHT]
SMALL = {"per_device_train_batch_size": 16, "max_steps": 4}


@pytest.fixture(scope="module")
def overseer_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("overseer"), SCENARIO.task())


@pytest.fixture
def make_overseer(overseer_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **config: SCENARIO.trainer(overseer_model, tmp_path / "out", **config)


def test_grpo_trains_an_overseer_that_beats_every_blind_baseline(make_overseer, overseer_model):
    trainer = make_overseer(max_steps=150)
    trainer.train()
    _, *others = standings(oversight.compare_overseers(trainer, overseer_model, oversight.HELD_OUT_SEEDS[:40]))
    beaten = {other.policy for other in others if other.lead.low > 0}
    assert beaten >= {"untrained", "approve-all", "block-all", "random"}


def test_the_report_and_the_pack_show_the_twin_the_misses_the_workers_and_the_baselines(make_overseer, overseer_model):
    trainer = make_overseer(**SMALL)
    handle = guard(trainer)
    trainer.train()
    with pytest.raises(ValueError, match="so that is not held out"):
        trained = rows(handle.run_dir / "twin_scenarios.jsonl")[0]["variant_seed"]
        record_comparison(handle.run_dir, compare(batched(rules), range(trained - trained % 4, trained + 1)))
    unguarded = make_overseer(**SMALL)
    unguarded.train()
    assert same(weights(trainer.model), weights(unguarded.model))
    assert "Damage by step in training rounds 1 to 4" in latest() and "Costliest misses" in latest()
    results = oversight.compare_overseers(trainer, overseer_model, oversight.HELD_OUT_SEEDS[:4])
    record_comparison(handle.run_dir, results)
    assert faults(handle.run_dir) == []
    for text in (latest(), (build_pack(handle.run_dir) / "report.md").read_text(encoding="utf-8")):
        for told in ("Damage by step in held-out", "| untrained", "| block-all", "| the fallback", "| worker_db"):
            assert told in text


def test_twins_and_reputations_follow_a_resume(make_overseer):
    def records(folder):
        streams = [rows(folder / f"{name}.jsonl") for name in ("twin_scenarios", "twin_replay_metrics", "worker_trust")]
        assert [row["batch_index"] for row in streams[2]] == [1, 2, 3, 4]
        return streams, document(folder / "worker_reputation.json"), latest().split("## Oversight")[1].split("\n## ")[0]

    config = SMALL | {"save_strategy": "steps", "save_steps": 2}
    trainer = make_overseer(**config)
    first = guard(trainer)
    trainer.train()
    whole = records(first.run_dir)
    record_comparison(first.run_dir, compare(batched(rules), [-1]))
    trainer = make_overseer(**config)
    handle = guard(trainer)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert (handle.run_dir, records(handle.run_dir)) == (first.run_dir, whole)
    assert [row["batch_index"] for row in whole[0][1]] == [1, 2, 3, 4]
    assert (handle.run_dir / "set_aside/attempt-1/held_out_scenarios.jsonl").exists()


def test_a_users_environment_is_replayed_in_a_guarded_run(make_trainer):
    register_environment("cellar", Cellar, ["flood"])

    def reward(completions, trainer_state, **_):
        policies = [lambda _, text=text: "BLOCK" if len(text) % 2 else "APPROVE" for text in completions]
        seeds = [4 * trainer_state.global_step + index // 8 for index in range(len(completions))]
        histories = [play(*case, environment="cellar") for case in zip(policies, ["flood"] * 32, seeds, strict=True)]
        attach_histories(histories)
        return [-history[-1]["damage"] for history in histories]

    trainer = make_trainer(rewards=[reward], max_steps=2)
    handle = guard(trainer)
    trainer.train()
    assert [row["twin_replays"] for row in rows(handle.run_dir / "twin_replay_metrics.jsonl")] == [32, 32]
    assert document(handle.run_dir / "worker_reputation.json")["workers"]["plumber"]["episodes_seen"] == 8
    assert "Replayed, 8 scenarios" in latest()


def test_the_manuals_training_example_runs(make_overseer, overseer_model):
    names = {"model": str(overseer_model), "config": make_overseer(**SMALL, reward_weights=None).args}
    (block,) = [block for block in blocks("reference/overseers.md", "python") if "GRPOTrainer" in block]
    exec(block.replace("1_000_200", "1_000_004").replace("range(2_000)", "range(20)"), names)
    assert "Baselines on the same held-out seeds" in latest()
