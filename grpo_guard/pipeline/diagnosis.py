"""The verdict on a whole log or run folder."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo_guard._core.functions import by_name
from grpo_guard.config import GuardSettings
from grpo_guard.detect.hacking.readiness import why_unchecked
from grpo_guard.detect.kinds import HACKING
from grpo_guard.detect.run_curves import RunCurves
from grpo_guard.detect.settings import not_checked, require_valid
from grpo_guard.detect.verdict import cleared_findings, open_findings, verdict_of
from grpo_guard.ingest.log import Log, read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.pipeline.replay import Replayer
from grpo_guard.records import Finding, Setup, Verdict
from grpo_guard.store.run_info import RunInfo


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` returns, and `grpo-guard diagnose --json` prints.

    Attributes:
        verdict: "healthy", "unclear", "wasted", "hacked" or "diverged". docs/findings.md says what each means.
        rows: How many training rows have a finite reward. Of a dump without a log, how many rollouts it has.
        first_step: That of the first such row. None if the log does not number its steps.
        last_step: That of the last.
        reward_first: The reward of the first such row.
        reward_last: That of the last.
        findings: The open ones, worst first, and then those that have cleared.
        not_checked: The kinds that lacked their input, or were muted.
        why_not_checked: The reason for each of those.
        format: What the path was read as.
        notes: What was left out, or had to be assumed.
    """

    verdict: Verdict
    rows: int
    first_step: int | None
    last_step: int | None
    reward_first: float | None
    reward_last: float | None
    findings: tuple[Finding, ...]
    not_checked: tuple[str, ...]
    why_not_checked: Mapping[str, str] = field(default_factory=dict)
    format: str = ""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Replay:
    """A log with its diagnosis, and the curves that this rests on."""

    log: Log
    diagnosis: Diagnosis
    history: RunCurves


def diagnose(
    path: str | os.PathLike[str],
    *,
    detectors: Mapping[str, Any] | None = None,
    run: str | int | None = None,
    reward_range: tuple[float, float] | None = None,
    names: Mapping[str, str] | None = None,
) -> Diagnosis:
    """Judge a run, as `grpo-guard diagnose` does.

    Args:
        path: A run folder, a reports folder, a pack, a checkpoint, or a log or dump (docs/reference/logs.md).
        detectors: Which detectors to tune, mute or add, by kind, as in `guard()`.
        run: One of several runs in a file: its name, or its number from 1.
        reward_range: The lowest and highest total reward that a rollout can get. It replaces a stored run's own.
        names: What `--map` says: a foreign file's name for a field, such as {"reward": "my_score"}.

    Raises:
        ValueError: The path cannot be read as a run, or `detectors` or `reward_range` is wrong.
    """
    detectors = detectors or {}
    require_valid(detectors, ())
    GuardSettings(reward_range=reward_range)  # raises for a wrong one, before a long log is read
    log = read_log(Path(path), None if run is None else str(run), names=NameMap.of((names or {}).items()))
    return replay(log, detectors, reward_range).diagnosis


def replay(log: Log, detectors: Mapping[str, Any], reward_range: tuple[float, float] | None = None) -> Replay:
    """Judge a whole log."""
    return advance(Replayer(log, detectors, reward_range=reward_range), log)


def advance(replayer: Replayer, log: Log) -> Replay:
    """Give a replay the records that are new in its log, and say how the run stands."""
    replayer.advance(log)
    findings, curves = replayer.findings()
    rewarded = replayer.rewarded
    unchecked = unchecked_kinds(replayer.settings, log.setup, log.info, curves.inputs, replayer.checked_steps, findings)

    first_step, reward_first = rewarded.first or (None, None)
    last_step, reward_last = rewarded.last or (None, None)
    if not log.numbered:
        first_step = last_step = None
    rows = rewarded.count
    if log.rollouts and log.rollouts.is_alone:
        rows = replayer.rollouts
        if not log.rollouts.has_total:
            reward_first = reward_last = None
    fault_notes = [f"Failed while {fault.where}: {fault.error}" for fault in replayer.faults.entries()]
    diagnosis = Diagnosis(
        verdict=verdict_of(findings),
        rows=rows,
        first_step=first_step,
        last_step=last_step,
        reward_first=reward_first,
        reward_last=reward_last,
        findings=(*open_findings(findings), *cleared_findings(findings)),
        not_checked=tuple(unchecked),
        why_not_checked=unchecked,
        format=log.format,
        notes=(*log.notes, *replayer.notes, *fault_notes),
    )
    return Replay(log, diagnosis, curves)


def unchecked_kinds(
    settings: GuardSettings,
    setup: Setup,
    info: RunInfo | None,
    inputs: Collection[str],
    checked_steps: Mapping[str, int],
    findings: Collection[Finding],
) -> dict[str, str]:
    """The kinds of failure that a run was not checked for, each with the reason.

    Args:
        settings: Those that it is judged with.
        setup: What is known of the trainer.
        info: None for a foreign log.
        inputs: The fields of StepMetrics that it has had values for.
        checked_steps: On how many steps each independent check gave a score.
        findings: Its findings. A hack that has been found is not listed as not checked.
    """
    reasons = not_checked(inputs, settings.detectors, setup.settings.get("beta"))
    if any(finding.kind == "frozen_weights" and finding.cleared_step is None for finding in findings):
        reasons.pop("lost_updates", None)  # there is no update to lose
    why = why_unchecked(by_name(settings.checks), checked_steps)
    if info and not info.keeps_infinities and settings.checks and not checked_steps:
        why = None  # release 0.1 stored no check's score with its steps
    was_found = any(
        finding.kind == HACKING and finding.cleared_step is None and finding.subject in checked_steps
        for finding in findings
    )
    if why is None or was_found:
        return reasons
    return {HACKING: why} | reasons
