"""Rounds made from a rule, and their audits, for tests that need no trainer."""

from concurrent.futures import Future
from dataclasses import replace
from random import Random

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import by_name
from grpo_guard.config import GuardSettings
from grpo_guard.monitor.batch_monitor import BatchMonitor
from grpo_guard.pipeline.analysis import RolloutAnalysis
from grpo_guard.records import AuditPack, Group, Rollout, Round
from grpo_guard.report.markdown import render_audit
from grpo_guard.rewards.errands import carry_out
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.writer import RunWriter

WORDS = [f"word{number}" for number in range(60)]


class AuditedRun:
    """Analyses rounds and findings, and stores the audits in a folder. Each method returns its audit, if any."""

    def __init__(self, folder, **settings):
        self.faults = FaultLog()
        self._writer = RunWriter(prepare_folder(folder))
        self._settings = GuardSettings(**settings)
        self._analysis = RolloutAnalysis(self._settings, folder.name, BatchMonitor(None), self.faults, self._score)

    def _score(self, where, job):
        future = Future()
        future.set_result(carry_out(where, job, by_name(self._settings.audit_scorers), self.faults))
        return future

    def on_round(self, round_):
        return self._store(self._analysis.on_round(round_))

    def on_finding(self, finding):
        return self._store(self._analysis.on_finding(finding))

    def finish(self):
        return self._store(self._analysis.finish())

    def _store(self, records):
        for record in records:
            if isinstance(record, AuditPack):
                self._writer.write_audit(record, render_audit(record))
                return record
        return None


def sentence(rng, length=12):
    return " ".join(rng.choices(WORDS, k=length))


def ordinary(rng, step=0, *, accuracy=0.4):
    length = rng.randint(10, 14)
    return Rollout(float(rng.random() < accuracy), length=length, completion=sentence(rng, length))


def rounds(rule, count, *, groups=32, size=8, seed=0, first=1):
    """`rule(rng, step)` gives one rollout."""
    rng = Random(seed)
    for step in range(first, first + count):
        made = (Group(tuple(rule(rng, step) for _ in range(size)), f"prompt {step} {n}") for n in range(groups))
        yield Round(step, step, "train", tuple(made))


def with_rollout(round_, rollout, group=5, position=3):
    groups, rollouts = list(round_.groups), list(round_.groups[group].rollouts)
    rollouts[position] = rollout
    groups[group] = replace(groups[group], rollouts=tuple(rollouts))
    return replace(round_, groups=tuple(groups))


def ramp(step, start, end):
    return min(max((step - start) / (end - start), 0.0), 1.0)
