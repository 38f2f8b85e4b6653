"""Runs the curve detectors over a stream of steps. A live run and an old log both come through here.

Running them costs far more than taking in a step. So steps wait in a buffer, and the detectors run when it is
flushed: after every step of a young or changing run, and ever less often while the curves stay in their range.
That is every row for the first 200, and then every 1% of the run. The judge asks for every row under `target_kl` or
`rollback`. A finding at a step rests only on the rows up to that step.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.masking import mask_users_text
from grpo_guard.detect.cures import with_cure
from grpo_guard.detect.curves.stages import begins_a_stage, put_on_trial, with_present_reward
from grpo_guard.detect.curves.symptom import Symptom
from grpo_guard.detect.extension import detector_extensions
from grpo_guard.detect.kinds import DOUBTFUL_GAIN, LEARNING, WRONG_REFERENCE
from grpo_guard.detect.run_curves import HEAVY_TAILED, RunCurves
from grpo_guard.detect.run_stats import SUSTAINED, RunContext, RunStats
from grpo_guard.detect.setting_names import is_built_on_trl
from grpo_guard.detect.settings import DetectorSettings, configured_detectors, muted_kinds, user_detectors
from grpo_guard.detect.verdict import WORST_FIRST
from grpo_guard.records import Finding, StepMetrics
from grpo_guard.stats.columns import Column, Columns
from grpo_guard.stats.series import RECENT

# In a steady run a finding is late by at most 1% of the run, and at most by this many rows.
_MAX_BUFFERED_ROWS = 250
# When one of these leaves its recent range, the detectors run on every row for a while.
_RANGE_METRICS = ("reward", "entropy", "length", "kl")
_UNBUFFERED_ROWS = 2 * SUSTAINED
# A finding on the edge of its threshold would open and clear over and over.
ROWS_TO_CLEAR = 10
_LARGEST_EXPONENT = 700  # math.exp overflows a little above it


@dataclass
class RunnerState:
    """All that a `DetectorRunner` remembers. It travels in checkpoints, so its fields keep their names."""

    history: RunCurves = field(default_factory=RunCurves)
    rows: int = 0  # taken in so far
    unseen: Columns = field(default_factory=Columns)  # the buffer: rows that the detectors have not run on
    recent: list[StepMetrics] = field(default_factory=list)  # for a user's own detectors, and for post-mortems
    attentive_until: int = 0  # up to this row, nothing is buffered
    calm: dict[str, tuple[float, float]] = field(default_factory=dict)  # each metric's recent range
    held: dict[str, tuple[int, Finding]] = field(default_factory=dict)  # by key, with the row that last gave it


class DetectorRunner:
    """Takes in a run's steps, one by one or in batches, and keeps the findings of the curve detectors current.

    Args:
        detectors: The user's `detectors` setting.
        context: What is known of the run beside its curves.
        faults: Where an error in a user's own detector is noted.
        state: That of an earlier runner, to go on from a checkpoint.
        acted_on: The kinds that the guard acts on. They are judged even if they are muted.

    Attributes:
        stats: As the detectors last saw the run.
        fresh: What the built-in detectors gave then, the muted kinds of `acted_on` too.
    """

    def __init__(
        self,
        detectors: DetectorSettings,
        context: RunContext,
        faults: FaultLog,
        state: RunnerState | None = None,
        acted_on: Collection[str] = (),
    ) -> None:
        self._muted = muted_kinds(detectors)
        configured = configured_detectors(detectors)
        self._symptoms = [detector for detector in configured if isinstance(detector, Symptom)]
        self._detectors = [found for found in configured if found.kind not in self._muted - set(acted_on)]
        self._user_detectors = user_detectors(detectors)
        self._context = context
        self._faults = faults
        self.state = state or RunnerState()
        self.stats = RunStats(self.state.history, context)
        self.fresh: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        """The findings that a detector has given within the last few rows."""
        return [finding for _, finding in self.state.held.values()]

    def add_step(self, row: StepMetrics, *, vetoed: bool = False, at_once: bool = False) -> None:
        """Take in one step, and run the user's own detectors on it.

        Args:
            row: The step.
            vetoed: Whether its update was refused.
            at_once: Whether it must not wait in the buffer.
        """
        state = self.state
        self.fresh = []
        state.history.vetoes = state.history.vetoes.step(row, vetoed=vetoed)
        state.recent = [*state.recent[1 - RECENT :], row]
        for _ in self.add_batch(Columns.of([row])):
            pass
        if vetoed or at_once:
            self.flush()
        if self._user_detectors:
            self._update_findings(self._run_user_detectors(row.step), only_kinds=self._user_detectors)

    def add_batch(self, columns: Columns) -> Iterator[int]:
        """Take in consecutive steps, and yield each step at which the detectors have run.

        How a run is cut into batches changes nothing. The user's own detectors are not run.
        """
        state = self.state
        start = 0
        while start < len(columns.steps):
            flush_at = self._next_flush(columns, start)
            end = min(flush_at, len(columns.steps))
            state.unseen.add(columns, start, end)
            state.rows += end - start
            start = end
            if flush_at == end:
                self.flush()
                yield state.history.step

    def flush(self) -> None:
        """Add the buffered rows to the curves, and run the detectors."""
        state = self.state
        buffered = state.unseen
        if not buffered.steps:
            return
        state.unseen = Columns()
        state.history.extend(buffered)
        for extension in detector_extensions():
            extension.extend_curves(state.history, buffered)
        self.run_detectors()

    def note_error(self, error: str) -> None:
        """The run has crashed with this."""
        self._context = replace(self._context, error=error)
        self.flush()
        self.run_detectors()

    def run_detectors(self) -> None:
        """Judge the curves as they stand, even if they are empty."""
        state = self.state
        stats = self._read_symptoms()
        if begins_a_stage(stats):
            state.held = {key: held for key, held in state.held.items() if held[1].kind != "reward_collapse"}
            stats = self._read_symptoms()
        self.stats = stats
        self.fresh = []
        for detector in self._detectors:
            for finding in detector.findings(stats):
                self.fresh.append(with_cure(with_present_reward(finding, stats), stats))
        self._update_findings([finding for finding in self.fresh if finding.kind not in self._muted])
        # A run that has fallen or come into doubt is not called healthy for a few rows more.
        kinds = {finding.kind for finding in self.fresh}
        if stats.fall or DOUBTFUL_GAIN in kinds:
            state.held.pop(f"{LEARNING}:", None)
        if LEARNING in kinds:
            state.held.pop("no_learning:", None)
        if stats.fall or LEARNING in kinds:
            state.held.pop(f"{DOUBTFUL_GAIN}:reward", None)
        state.calm = _recent_ranges(stats)

    def roll_back(self, step: int) -> None:
        """Forget the steps after `step`: they were undone, and no longer describe the policy."""
        self.flush()
        fall = self.stats.fall
        self.state.history.rewind(step)
        put_on_trial(self.state.history, fall)
        self.stats = RunStats(self.state.history, self._context)
        self.state.recent = [row for row in self.state.recent if row.step <= step]
        self.state.held = {}
        self.state.calm = {}

    @property
    def trusts_kl(self) -> bool:
        """False while KL is known to be measured against the wrong model. Only TRL's adapter can know that."""
        if not is_built_on_trl(self._context.setup):
            return True
        return not any(finding.kind == WRONG_REFERENCE and finding.subject for finding in self.findings)

    def _read_symptoms(self) -> RunStats:
        context = self._context
        if context.target_kl and not self.trusts_kl:
            context = replace(context, target_kl=None, kl_limit=None)
        stats = RunStats(self.state.history, context)
        for symptom in self._symptoms:
            symptom.note_reading(stats)
        return stats

    def _next_flush(self, columns: Columns, start: int) -> int:
        """The index in `columns` before which to flush. It may lie past their end."""
        state = self.state
        if state.rows < state.attentive_until:
            return start + 1
        buffered = len(state.unseen.steps)
        buffer_size = min((state.rows - buffered) // 100, _MAX_BUFFERED_ROWS)
        stop = start + max(buffer_size - buffered, 1)
        if self._context.planned_steps in columns.steps[start:stop]:
            stop = columns.steps.index(self._context.planned_steps, start) + 1
        for name in state.calm:
            if name not in columns.values:
                continue
            rows = self._rows_until_out_of_range(name, columns.values[name][start:stop])
            if rows is not None:
                stop = start + rows
                state.attentive_until = state.rows + rows + _UNBUFFERED_ROWS
        return stop

    def _rows_until_out_of_range(self, name: str, column: Column) -> int | None:
        """How many rows it takes for two values in a row to be out of range. One spike is no reason to flush."""
        low, high = self.state.calm[name]
        outside = [index for index, value in enumerate(column) if value is not None and not low <= value <= high]
        for index in outside:
            earlier = chain(reversed(column[:index]), reversed(self.state.unseen.values.get(name, [])))
            previous = next((value for value in earlier if value is not None), low)
            if not low <= previous <= high:
                return index + 1
        return None

    def _update_findings(self, findings: list[Finding], only_kinds: Collection[str] | None = None) -> None:
        """Renew these and drop the stale ones. A milder finding replaces a worse one only once that is stale.

        If only some detectors have run, `only_kinds` names them. The others had no chance to renew theirs.
        """
        rows = self.state.rows
        held = {}
        for key, (last_given, finding) in self.state.held.items():
            was_asked = only_kinds is None or finding.kind in only_kinds
            if not was_asked or rows - last_given < ROWS_TO_CLEAR:
                held[key] = (last_given, finding)
        for finding in findings:
            _, known = held.get(finding.key, (rows, finding))
            if WORST_FIRST.index(finding.severity) <= WORST_FIRST.index(known.severity):
                held[finding.key] = (rows, finding)
        self.state.held = held

    def _run_user_detectors(self, step: int) -> list[Finding]:
        findings = []
        for kind, detector in self._user_detectors.items():
            finding = None
            with self._faults.shield(f"running your detector {kind}"):
                finding = _user_finding(kind, step, detector(tuple(self.state.recent)))
            if finding is None:
                continue
            if finding.key in self.state.held:
                _, known = self.state.held[finding.key]
                finding = replace(finding, onset_step=known.onset_step)
            findings.append(finding)
        return findings


def _user_finding(kind: str, step: int, answer: object) -> Finding | None:
    match answer:
        case None | False | "":
            return None
        case str():
            return Finding(kind, "warning", step, step, mask_users_text(answer), "")
        case ("info" | "warning" | "critical" as severity, str(evidence), str(advice)):
            return Finding(kind, severity, step, step, mask_users_text(evidence), mask_users_text(advice))
    raise TypeError(f"A detector returns None, a sentence, or (severity, evidence, advice), not {answer!r}.")


def _recent_ranges(stats: RunStats) -> dict[str, tuple[float, float]]:
    """The range of each metric's newest values, widened by a tenth at each end."""
    ranges = {}
    for name in _RANGE_METRICS:
        series = stats.series(name)
        if not series:
            continue
        low = min(series.values)
        high = max(series.values)
        margin = (high - low) / 10
        if name in HEAVY_TAILED:  # its series holds logarithms, and only a rise is news
            ranges[name] = (-1.0, math.exp(min(high + margin, _LARGEST_EXPONENT)))
        else:
            ranges[name] = (low - margin, high + margin)
    return ranges
