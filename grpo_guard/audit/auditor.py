"""Decides which rounds of a guarded run are audited. It runs on the writer's thread."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo_guard.audit.sampler import RolloutAuditSampler
from grpo_guard.faults import FaultLog
from grpo_guard.records import AuditPack, Finding, Round
from grpo_guard.settings import GuardSettings
from grpo_guard.store import run_folder as layout


class Auditor:
    """Each method returns the audit that it wrote, if any."""

    def __init__(self, run_folder: Path, settings: GuardSettings, faults: FaultLog, *, resumed: bool) -> None:
        self._sampler = RolloutAuditSampler(
            run_folder / layout.AUDIT,
            10,
            3,
            ranking="mixed",
            on_write_error=faults.write_failed,
        )
        self._broken_functions: set[str] = set()
        self._last: tuple[Round, Mapping[str, Any]] | None = None

    def on_round(self, round_: Round, batch_metrics: Mapping[str, Any]) -> AuditPack | None:
        self._last = (round_, batch_metrics)
        # A function's first unusable reward is audited at once, so that the text behind it is kept.
        broken = {name for _, rollout in round_.rollouts() for name in rollout.broken_rewards()}
        news, self._broken_functions = broken - self._broken_functions, self._broken_functions | broken
        scheduled = self._sampler.every and round_.index % self._sampler.every == 0
        return self.close() if scheduled or round_.index == 1 or news else None

    def on_finding(self, finding: Finding) -> AuditPack | None:
        return None

    def close(self) -> AuditPack | None:
        return self._last and self._sampler._record(self._last[0].index, self._last[0].groups, self._last[1])
