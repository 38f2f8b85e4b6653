"""Builds a RunSummary from records, in bounded memory: a live run's, a stored run's, or a foreign log's steps."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from grpo_guard._core.json_values import as_text
from grpo_guard.audit.prompt_ledger import PromptLedger
from grpo_guard.behaviors.running import stored_explanation
from grpo_guard.behaviors.types import Explanation
from grpo_guard.pipeline.diagnosis import Replay, unchecked_kinds
from grpo_guard.pipeline.reviews import changed_by_review
from grpo_guard.records import (
    Action,
    ActionKind,
    AuditPack,
    CommandReply,
    Evaluation,
    Finding,
    Group,
    PostMortem,
    Round,
    Score,
    Setup,
    StepMetrics,
    is_finite,
)
from grpo_guard.report.extension import SectionSummary, section_builders
from grpo_guard.report.summary import (
    ActionSummary,
    ColumnValueSummary,
    EvalRewardSummary,
    FindingSummary,
    LogSource,
    PromptSummary,
    RunSummary,
    ScoreSummary,
    Timing,
)
from grpo_guard.report.trends import TREND_POINTS, StepCurveBuilder, Trend, TrendBuilder, at_first_and_lately
from grpo_guard.stats.columns import BATCH_STEPS, Columns
from grpo_guard.stats.descriptive import finite_mean
from grpo_guard.stats.forecast import forecast
from grpo_guard.stats.series import Series
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import RewardsOnly
from grpo_guard.store.run_info import RunInfo
from grpo_guard.store.streams import Stream

MAX_COLUMN_VALUES = 200
_MAX_SCORES = 30
_MAX_LISTED_ACTIONS = 20
_MAX_MARKED_ACTIONS = 500  # a chart with more lines across it shows nothing else
# Prompts come in random order, so the first stand for the rest.
_MAX_PROMPTS = 10_000
_COLUMN_VALUE_WINDOW = 20  # groups; one is noisier than a whole step
_PACE_STEPS = 50
_MIN_SHOWN_SAMPLES = 3

_STREAMS: tuple[Stream[Any], ...] = (
    streams.STEPS,
    streams.TRAIN_ROUNDS,
    streams.EVAL_ROUNDS,
    streams.EVALS,
    streams.ACTIONS,
    streams.COMMANDS,
    streams.FINDINGS,
    streams.POSTMORTEMS,
)


class SummaryBuilder:
    """Takes a run's records as they come, and gives its summary at any time.

    Args:
        group_by: The dataset column by whose values the reward is broken down.
        step_curves: Also keeps metrics step by step, as the HTML page needs.
    """

    def __init__(self, group_by: str | None = None, step_curves: StepCurveBuilder | None = None) -> None:
        self._steps = _Steps(step_curves)
        self._rounds = _TrainingRounds(group_by)
        self._eval_reward = _EvalReward()
        self._scores: dict[str, _ScoreHistory] = {}
        self._actions = _Actions()
        self._commands: deque[CommandReply] = deque(maxlen=_MAX_MARKED_ACTIONS)
        self._findings: dict[str, Finding] = {}
        self._postmortem: PostMortem | None = None
        self._audit: AuditPack | None = None
        self._explanation: Explanation | None = None
        self._sections = section_builders()

    @property
    def last_step(self) -> int:
        self._steps.flush()
        return self._steps.last_step

    def add(self, record: object) -> None:
        """Take in one record, or a batch of steps as Columns. What the core does not know goes to the plug-ins."""
        match record:
            case StepMetrics():
                self._steps.add_row(record)
            case Columns():
                self._steps.add_batch(record)
            case Round(split="train"):
                self._rounds.add(record)
            case Round():
                self._eval_reward.add(record)
            case Evaluation():
                self._add_scores(record)
            case Action():
                self._actions.add(record)
            case CommandReply():
                self._commands.append(replace(record, prompts=()))
            case Finding():
                self._findings[record.key] = record
            case PostMortem():
                self._postmortem = record
            case AuditPack():
                self._audit = _topped_up(record, self._audit)
            case Explanation():
                self._explanation = record
            case _:
                for section in self._sections:
                    section.add(record)

    def read(self, reader: RunReader) -> None:
        """Take in the records of a run folder that `reader` has not yet given. Call it again to follow the run."""
        for stream in _STREAMS:
            for record in reader.read_new_as(stream, RewardsOnly if stream.record is Round else stream.record):
                self.add(record)
        self._audit = None
        for pack in reader.audits(reader.audit_indices()[-_MIN_SHOWN_SAMPLES:]):
            self.add(pack)
        self._explanation = stored_explanation(reader)
        for section in self._sections:
            section.read(reader)

    def summary(self, info: RunInfo) -> RunSummary:
        """The summary of a guarded run, with the findings that it recorded."""
        self._steps.flush()
        trends = self._steps.trends
        inputs = self._steps.inputs
        if not trends.kl_was_computed:
            inputs = inputs - {"kl"}
        setup = Setup.of_guarded_run(info.settings, {})
        checked_steps = {name: trend.count for name, trend in trends.checks().items()}
        return self._summary(
            info,
            source=None,
            findings=FindingSummary.of(self._findings.values()),
            unchecked=unchecked_kinds(info.guard, setup, info, inputs, checked_steps, self._findings.values()),
            planned_steps=info.max_steps or None,
            going_on=info.status == "running" and not info.silent,
        )

    def replay_summary(self, replay: Replay) -> RunSummary:
        """The summary of a diagnosed run or log, with the findings of that diagnosis."""
        self._steps.flush()
        log, diagnosis = replay.log, replay.diagnosis
        source = LogSource(
            path=log.shown_path,
            format=log.format,
            rows=diagnosis.rows,
            rows_are_completions=bool(log.rollouts and log.rollouts.is_alone),
            first_step=diagnosis.first_step,
            last_step=diagnosis.last_step,
            settings=log.settings,
            notes=diagnosis.notes,
        )
        return self._summary(
            log.info,
            source=source,
            findings=FindingSummary.of(diagnosis.findings),
            unchecked=dict(diagnosis.why_not_checked),
            planned_steps=log.planned_steps,
            going_on=not log.finished and not (log.info and log.info.silent),
        )

    def _summary(
        self,
        info: RunInfo | None,
        *,
        source: LogSource | None,
        findings: FindingSummary,
        unchecked: dict[str, str],
        planned_steps: int | None,
        going_on: bool,
    ) -> RunSummary:
        steps = self._steps
        if info and info.step < steps.last_step:  # a killed run's steps are ahead of its last heartbeat
            info = replace(info, step=steps.last_step)
        metrics = steps.trends.metrics()
        reward_forecast = None
        # The method was tested on runs that had not broken.
        is_unbroken = findings.verdict == "healthy" or findings.lead is None or findings.lead.kind == "no_learning"
        if going_on and is_unbroken and findings.verdict != "diverged":
            reward_range = info.guard.reward_range if info else None
            reward_forecast = forecast(metrics["reward"].points, planned_steps, reward_range)
        return RunSummary(
            info=info,
            source=source,
            findings=findings,
            not_checked=unchecked,
            steps=steps.count,
            last_step=steps.last_step,
            planned_steps=planned_steps,
            metrics=metrics,
            functions=steps.trends.functions(),
            observers=_observers(info, steps.weights),
            checks=steps.trends.checks(),
            kl_is_placeholder=steps.trends.kl_is_placeholder,
            step_curves=steps.step_curves.curves() if steps.step_curves else None,
            forecast=reward_forecast,
            timing=Timing(dict(steps.seconds), finite_mean(steps.recent_seconds)),
            rollouts=self._rounds.rollouts,
            unscored_rollouts=self._rounds.unscored,
            group_by=self._rounds.group_by,
            column_values=self._rounds.column_values(),
            prompts=PromptSummary.of(self._rounds.prompts),
            scores={name: history.summary() for name, history in self._scores.items()},
            eval_reward=self._eval_reward.summary(),
            actions=self._actions.summary(),
            commands=tuple(self._commands),
            postmortem=self._postmortem,
            audit=self._audit,
            explanation=self._explanation,
            sections=self._section_summaries(),
        )

    def _section_summaries(self) -> tuple[SectionSummary, ...]:
        summaries = []
        for section in self._sections:
            summary = section.summary()
            if summary is not None:
                summaries.append(summary)
        return tuple(summaries)

    def _add_scores(self, evaluation: Evaluation) -> None:
        for name, score in evaluation.scores.items():
            if name not in self._scores and len(self._scores) < _MAX_SCORES:
                self._scores[name] = _ScoreHistory(evaluation.step, score)
            if name in self._scores:
                self._scores[name].add(evaluation.step, score)


def summarize_run(reader: RunReader, step_curves: StepCurveBuilder | None = None) -> RunSummary:
    """The summary of all that a run folder holds, with its labels and held-out comparison as they stand now."""
    info = reader.info()
    builder = SummaryBuilder(info.guard.group_by, step_curves)
    builder.read(RunReader(reader.folder))  # from the start, whatever `reader` has given already
    for finding in changed_by_review(reader):
        builder.add(finding)
    return builder.summary(info)


def summarize_replay(replay: Replay, step_curves: StepCurveBuilder | None = None) -> RunSummary:
    """The summary of a diagnosis, from the log's steps alone. It leaves a run folder's rounds unread."""
    builder = SummaryBuilder(step_curves=step_curves)
    for batch in replay.log.batches():
        builder.add(batch)
    if replay.log.info:
        for reply in RunReader(replay.log.path).read(streams.COMMANDS):
            builder.add(reply)
    return builder.replay_summary(replay)


def _topped_up(audit: AuditPack, earlier: AuditPack | None) -> AuditPack:
    """The audits of a small run may have one sample each, so the newest of those before are shown with it."""
    ids = {sample.id for sample in audit.samples}
    older = [sample for sample in earlier.samples if sample.id not in ids] if earlier else []
    return replace(audit, samples=(*audit.samples, *older[: max(_MIN_SHOWN_SAMPLES - len(audit.samples), 0)]))


def _observers(info: RunInfo | None, weights: Mapping[str, float]) -> frozenset[str]:
    """The reward functions whose weight is 0, going by the newest step that has weights, or else by the settings."""
    if not weights and info:
        weights = Setup.of_guarded_run(info.settings, {}).reward_weights
    return frozenset(name for name, weight in weights.items() if weight == 0)


class _Steps:
    """The steps so far. Single rows wait for `flush`, as series take a batch many times faster."""

    def __init__(self, step_curves: StepCurveBuilder | None) -> None:
        self.count = 0
        self.last_step = 0
        self.inputs: set[str] = set()  # the fields of StepMetrics that have had a value
        self.weights: dict[str, float] = {}  # the newest of each reward function
        self.trends = TrendBuilder()
        self.step_curves = step_curves
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.recent_seconds: deque[float] = deque(maxlen=_PACE_STEPS)
        self._waiting: list[StepMetrics] = []

    def add_row(self, row: StepMetrics) -> None:
        for phase, seconds in row.seconds.items():
            self.seconds[phase] += seconds
        self.recent_seconds.append(sum(row.seconds.values()))
        self._waiting.append(row)
        if len(self._waiting) == BATCH_STEPS:
            self.flush()

    def flush(self) -> None:
        rows, self._waiting = self._waiting, []
        if rows:
            self.add_batch(Columns.of(rows))

    def add_batch(self, batch: Columns) -> None:
        self.flush()
        if not batch.steps:
            return
        self.count += len(batch.steps)
        self.last_step = batch.steps[-1]
        for name, column in batch.values.items():
            field = name.partition("/")[0]
            if field not in self.inputs and column.count(None) < len(column):
                self.inputs.add(field)
        for name, column in batch.parts("weights").items():
            known = [weight for weight in column if weight is not None]
            if known:
                self.weights[name] = known[-1]
        self.trends.add(batch)
        if self.step_curves:
            self.step_curves.add(batch)


class _TrainingRounds:
    """Counts of the rollouts, and their rewards by prompt and by the value of a dataset column."""

    def __init__(self, group_by: str | None) -> None:
        self.group_by = group_by
        self.rollouts = 0
        self.unscored = 0
        self.prompts = PromptLedger(_MAX_PROMPTS)
        self._by_value: defaultdict[str | None, _ColumnValue] = defaultdict(_ColumnValue)

    def add(self, round_: Round) -> None:
        self.prompts.add(round_)
        for group in round_.groups:
            self.rollouts += len(group.rollouts)
            self.unscored += sum(rollout.reward is None for rollout in group.rollouts)
            if self.group_by is None or self.group_by not in group.columns:
                continue
            value: str | None = as_text(group.columns[self.group_by])
            if value not in self._by_value and len(self._by_value) >= MAX_COLUMN_VALUES:
                value = None
            self._by_value[value].add(round_.step, group)

    def column_values(self) -> tuple[ColumnValueSummary, ...]:
        rows = [groups.summary(value) for value, groups in self._by_value.items()]
        return tuple(sorted(rows, key=lambda row: (row.reward_lately is None, row.reward_lately or 0)))


class _ColumnValue:
    """The groups that share one value of the column."""

    def __init__(self) -> None:
        self._reward = Series.empty()
        self._tied = Series.empty()

    def add(self, step: int, group: Group) -> None:
        self._reward.record([step], [finite_mean(rollout.reward for rollout in group.rollouts)])
        self._tied.record([step], [float(group.tied)])

    def summary(self, value: str | None) -> ColumnValueSummary:
        at_first, lately = at_first_and_lately(self._reward, _COLUMN_VALUE_WINDOW)
        _, tied = at_first_and_lately(self._tied, _COLUMN_VALUE_WINDOW)
        return ColumnValueSummary(value, self._tied.count, at_first, lately, tied)


class _EvalReward:
    """The mean reward of each evaluation. One has several rounds, so the newest is open until its step is over."""

    def __init__(self) -> None:
        self._earlier = Series.empty(resolution=TREND_POINTS)
        self._step: int | None = None
        self._total = 0.0
        self._scored = 0

    def add(self, round_: Round) -> None:
        if round_.step != self._step:
            if self._step is not None:
                self._earlier.record([self._step], [self._mean()])
            self._step = round_.step
            self._total = 0.0
            self._scored = 0
        for _, rollout in round_.rollouts():
            if is_finite(rollout.reward):
                self._total += rollout.reward
                self._scored += 1

    def summary(self) -> EvalRewardSummary | None:
        if self._step is None:
            return None
        series = deepcopy(self._earlier)
        series.record([self._step], [self._mean()])
        return EvalRewardSummary(self._step, self._mean(), self._scored, Trend.of(series))

    def _mean(self) -> float | None:
        if not self._scored:
            return None
        return self._total / self._scored


class _ScoreHistory:
    """One named score of the evaluations."""

    def __init__(self, step: int, score: Score) -> None:
        self._first = self._latest = (step, score)
        self._series = Series.empty(resolution=TREND_POINTS)

    def add(self, step: int, score: Score) -> None:
        self._latest = (step, score)
        self._series.record([step], [score.value])

    def summary(self) -> ScoreSummary:
        return ScoreSummary(*self._first, *self._latest, Trend.of(self._series))


class _Actions:
    """A count of all the actions, and the few that a report lists or marks in its charts."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[ActionKind, bool]] = Counter()
        self._latest: deque[Action] = deque(maxlen=_MAX_LISTED_ACTIONS)
        self._interventions: deque[Action] = deque(maxlen=_MAX_MARKED_ACTIONS)
        self._vetoes: list[Action] = []

    def add(self, action: Action) -> None:
        self._counts[action.kind, action.applied] += 1
        self._latest.append(action)
        if action.kind in ("stop", "rollback"):
            self._interventions.append(action)
        elif action.kind == "veto" and len(self._vetoes) < _MAX_MARKED_ACTIONS:
            self._vetoes.append(action)

    def summary(self) -> ActionSummary:
        return ActionSummary(dict(self._counts), tuple(self._latest), tuple(self._interventions), tuple(self._vetoes))
