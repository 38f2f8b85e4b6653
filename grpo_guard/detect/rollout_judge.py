"""The part of the judge that reads rollouts. It is the costly part, so a live run has it done in another process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.registry import ROLLOUT_DETECTORS, measure_rollouts
from grpo_guard.records import Finding, Rollout, Round, Setup, StepMetrics
from grpo_guard.stats.repetition import degenerate_share, sampled
from grpo_guard.store.files import parse

Detectors = dict[str, RolloutDetector]  # each with its state, by the name of its class


@dataclass(frozen=True)
class RolloutReading:
    """All that the rest of the judge needs from the rollouts so far. It is small, and the detectors are not."""

    findings: tuple[Finding, ...] = ()
    elaborators: tuple[RolloutDetector, ...] = ()  # the detectors that add to other detectors' findings
    metrics: Mapping[str, Any] = field(default_factory=dict)  # the fields of StepMetrics that this step's text gives
    doubts: tuple[str, ...] = ()  # as `RolloutDetector.doubts` gives them
    enforced_checks: tuple[str, ...] = ()  # likewise


class RolloutJudge:
    """Runs the detectors of rollouts. Text must be masked before it comes here.

    Args:
        detectors: As `starting_detectors` gives them, or as they stood at the end of a step.
        setup: What is known of the trainer.
        faults: Where a detector's errors go.
    """

    def __init__(self, detectors: Detectors, setup: Setup, faults: FaultLog) -> None:
        self._detectors = dict(detectors)
        self._setup = setup
        self._faults = faults
        self._rollouts: list[Rollout] = []  # of the step in progress
        self._reading: RolloutReading | None = None

    def on_round(self, round_: Round) -> None:
        """Take a training round."""
        self._reading = None
        self._rollouts += (rollout for _, rollout in round_.rollouts())
        for name, detector in self._detectors.items():
            with self._faults.shield(_looking_for(detector)):
                self._detectors[name] = detector.with_round(round_)

    def reading(self, step: int) -> RolloutReading:
        """What the rounds so far show. Its findings may have been raised at an earlier step."""
        if self._reading is None:
            findings: list[Finding] = []
            doubts: list[str] = []
            enforced: list[str] = []
            for detector in self._detectors.values():
                with self._faults.shield(_looking_for(detector)):
                    findings += detector.findings(step, self._setup)
                    doubts += detector.doubts()
                    enforced += detector.enforced_checks()
            elaborators = tuple(filter(_elaborates, self._detectors.values()))
            self._reading = RolloutReading(
                tuple(findings), elaborators, self._metrics(), tuple(doubts), tuple(enforced)
            )
        return self._reading

    def end_step(self) -> None:
        """Later rounds belong to the next step."""
        self._rollouts = []
        if self._reading is not None:
            self._reading = replace(self._reading, metrics={})

    def detectors(self) -> Detectors:
        return dict(self._detectors)

    def change_detectors(self, change: Callable[[RolloutDetector], RolloutDetector]) -> None:
        """Replace each detector's state, as after a rollback."""
        self._reading = None
        self._detectors = {name: change(detector) for name, detector in self._detectors.items()}

    def _metrics(self) -> dict[str, Any]:
        blank = row = StepMetrics(0)
        if self._rollouts:
            with self._faults.shield("reading the completions"):
                rollouts = sampled(self._rollouts)
                row = replace(row, degenerate_share=degenerate_share([rollout.completion for rollout in rollouts]))
                row = measure_rollouts(row, rollouts)
        return {name: value for name, value in vars(row).items() if value != getattr(blank, name)}


def starting_detectors(muted: Collection[str], saved: Mapping[str, Any], faults: FaultLog) -> Detectors:
    """Those whose kinds are not muted, each with its state from a checkpoint if there is one."""
    detectors = {}
    for detector in ROLLOUT_DETECTORS:
        if detector.kind in muted:
            continue
        name = detector.__name__
        detectors[name] = detector()
        if name in saved:
            with faults.shield("reading its state from the checkpoint"):
                detectors[name] = parse(detector, saved[name], name)
    return detectors


def with_reading(findings: Sequence[Finding], reading: RolloutReading, step: int, faults: FaultLog) -> list[Finding]:
    """Other detectors' findings with what the rollouts add to them, and then the rollouts' own, raised at `step`."""
    for detector in reading.elaborators:
        with faults.shield(_looking_for(detector)):
            findings = [detector.elaborate(found) if found.kind == detector.kind else found for found in findings]
    return [*findings, *(replace(finding, raised_step=step) for finding in reading.findings)]


def _looking_for(detector: RolloutDetector) -> str:
    """Where a fault of this detector is said to be."""
    return f"looking for {detector.kind.replace('_', ' ')}"


def _elaborates(detector: RolloutDetector) -> bool:
    return type(detector).elaborate is not RolloutDetector.elaborate
