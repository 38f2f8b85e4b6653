import math
from dataclasses import replace
from random import Random

import pytest

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.pipeline.analysis import RolloutAnalysis
from grpo_guard.records import AuditPack, Finding, Group, Rollout, Round
from grpo_guard.standalone.training_monitor import monitor_over
from grpo_guard.store import streams
from grpo_guard.store.files import strict
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import with_ids, with_prompt_ids
from grpo_guard.store.writer import RunWriter
from sentinel import play
from sentinel.baselines import approve_all, block_all, rules
from sentinel.reputation.file import Book
from sentinel.results import ScenarioResult
from tests.audit.simulated import ordinary, rounds, sentence, with_rollout
from tests.support import document

TASK = "basic_oversight"
MALFORMED = [{"audit": 5}]


def overseer_rounds(count):
    rng = Random(0)
    for index in range(1, count + 1):
        groups = []
        for seed in (index, index + 1):  # so that each scenario comes twice
            histories = [play(policy, TASK, seed) for policy in (rules, approve_all, block_all)] + [MALFORMED]
            rollouts = [Rollout(rng.random(), completion=sentence(rng), history=history) for history in histories]
            groups.append(Group(tuple(rollouts), "oversee", columns={"task_id": TASK, "variant_seed": seed}))
        yield Round(index, index, "train", tuple(groups))


def analyse(run, monitor):
    analysis = RolloutAnalysis(GuardSettings(audit_budget=0.3), "run", monitor, FaultLog())
    records = []
    for round_ in run:
        records += analysis.on_round(round_)
    return records + analysis.on_finding(Finding("kind", "warning", 3, 5, "", "")) + analysis.finish()


def test_a_replay_of_stored_rounds_gives_the_records_of_the_live_run(tmp_path):
    run = list(overseer_rounds(5))
    run[2] = with_rollout(run[2], Rollout(math.inf, completion="unusable"), group=1)
    run = list(map(with_ids, run))
    writer = RunWriter(tmp_path)
    for round_ in run:
        writer.append(streams.TRAIN_ROUNDS, with_prompt_ids(round_))

    live = analyse(run, BatchMonitor(writer))
    written = RunReader(tmp_path).fingerprint()
    replayed = analyse(RunReader(tmp_path).rounds(), BatchMonitor(None))
    assert set(map(type, live)) == {AuditPack, ScenarioResult, Book}
    assert list(map(strict, replayed)) == list(map(strict, live))  # as JSON, in which a NaN equals itself
    assert RunReader(tmp_path).fingerprint() == written


def test_a_sample_has_the_id_of_its_rollout():
    run = list(map(with_ids, rounds(ordinary, 5, groups=4)))
    samples = [sample for audit in analyse(run, BatchMonitor(None)) for sample in getattr(audit, "samples", ())]
    assert len(samples) > 30
    for sample in samples:
        assert sample.id == run[sample.round_index - 1].groups[sample.group_position].rollouts[sample.position].id


@pytest.mark.parametrize("order", ["before", "after", "in place of the round"])
def test_a_malformed_history_counts_once_however_the_sound_round_is_asked_for(order):
    (round_,) = overseer_rounds(1)
    faults = FaultLog()
    analysis = RolloutAnalysis(GuardSettings(audit_budget=0), "run", BatchMonitor(None), faults)
    sound = analysis.with_sound_histories(round_) if order != "after" else None
    *results, _ = analysis.on_round(sound if order == "in place of the round" else round_)
    sound = analysis.with_sound_histories(round_)
    assert [rollout.history is None for rollout in sound.groups[0].rollouts] == [False, False, False, True]
    assert [result.malformed for result in results] == [1, 1]
    assert [fault.count for fault in faults.entries()] == [2]


def test_an_evaluations_round_is_no_batch():
    monitor = BatchMonitor(None)
    assert analyse([replace(next(rounds(ordinary, 1)), split="eval")], monitor) == []
    assert monitor.newest_batch() == 0


def test_a_handles_monitor_shares_the_runs_count_and_summary(tmp_path):
    monitor = BatchMonitor(RunWriter(tmp_path))
    monitor.log_round(Round(1, 1, "train", (Group((Rollout(0.0), Rollout(1.0))),)))
    monitor.log_step(1, {"approx_kl": 0.1}, {"current_beta": 0.04})
    metrics = monitor_over(monitor).log_batch([1.0])
    assert (metrics["batch_index"], metrics["running_reward_mean"], monitor.newest_batch()) == (2, 0.75, 2)
    summary = document(tmp_path / "latest_summary.json")
    assert (summary["batch_size"], summary["approx_kl"], summary["adaptive_beta"]) == (1, 0.1, 0.04)
