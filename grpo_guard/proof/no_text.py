"""Takes all prompt and completion text out of a run's records, by naming what may stay.

A file that is not named here or by a plug-in is left out, and so is a field without a rule, unless it is one number.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from grpo_guard._core.plugins import extensions
from grpo_guard.detect.kinds import DOUBTFUL_GAIN
from grpo_guard.detect.registry import kind_of
from grpo_guard.proof.field_rules import (
    Aliases,
    Rule,
    by_name,
    each,
    empty,
    error,
    name,
    nothing,
    number,
    record,
    text,
    unquoted,
)
from grpo_guard.records import Finding
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.streams import Stream

StreamRules = dict[Stream[object], Rule]

_NAMED_SETTINGS = (
    "trainer", "model", "reward_functions", "reward_weights", "checks", "controller", "rollback", "beta_range",
    "stop_on", "commands", "loss_type", "optim", "lr_scheduler_type", "scale_rewards", "importance_sampling_level",
    "multi_objective_aggregation", "vllm_mode",
)  # fmt: skip


class PackExtension(Protocol):
    """The extension point "pack": what may stay of a plug-in's records in a pack without text."""

    def step_rules(self) -> Mapping[str, Rule]:
        """For the fields that it adds to a step."""

    def stream_rules(self, aliases: Aliases) -> StreamRules:
        """For a record of each stream that it writes."""


class AllowList:
    """The rule for each file of one run folder, with what its resumes set aside."""

    def __init__(self, run: RunReader) -> None:
        readers = [run, *run.attempts()]
        self._aliases = Aliases()
        self._ranks = _sample_ranks(run, readers)
        self._has_users_findings = _has_users_findings(readers)

        group = self._group()
        stream_rules = self._stream_rules(group)
        audit = record(reward_schedule=empty, monitor_summary=empty, samples=each(self._sample(group)))
        self._rules: dict[Path, Rule] = {}
        for reader in readers:
            for stream, rule in stream_rules.items():
                self._rules[reader.path(stream)] = rule
            for path in reader.audit_files():
                self._rules[path] = audit

    def rule_for(self, path: Path) -> Rule | None:
        """The rule for each record of a file. None for a file that must be left out."""
        if path not in self._rules:
            return None
        return partial(_with_non_finite, self._rules[path])

    def _stream_rules(self, group: Rule) -> StreamRules:
        plugins: tuple[PackExtension, ...] = extensions("pack")
        step_fields = dict.fromkeys(("rewards", "reward_stds", "weights", "checks", "seconds"), by_name(number))
        for plugin in plugins:
            step_fields.update(plugin.step_rules())
        round_ = record(split=name, groups=each(group))
        rules: StreamRules = {
            streams.RUN: self._run,
            streams.VERSIONS: by_name(name),
            streams.STEPS: record(**step_fields),
            streams.TRAIN_ROUNDS: round_,
            streams.EVAL_ROUNDS: round_,
            streams.EVALS: record(scores=by_name(record())),
            streams.ACTIONS: self._action,
            streams.COMMANDS: self._command,
            streams.FINDINGS: self._finding,
            streams.POSTMORTEMS: record(reason=self._reason, checkpoint=name, departures=each(record(metric=name))),
            streams.BATCH_METRICS: record(monitoring_mode=name),
            streams.STABILITY: record(kl_guardrail=record(action=name)),
            streams.LABELS: record(sample_id=self._ranks.get, label=name, labelled_at=name),
            streams.COMPARISONS: record(
                started_at=name,
                reward_functions=each(name),
                checks=each(name),
                start=each(group),
                trained=each(group),
                error=error,
            ),
            streams.EXPLANATION: record(
                behaviors=each(self._behavior), marks=record(groups=each(each(number)), signs=each(_signs))
            ),
        }
        for plugin in plugins:
            rules.update(plugin.stream_rules(self._aliases))
        return rules

    def _group(self) -> Rule:
        scores = by_name(number)
        # A rollout's id is a hash of its text, by which anyone could confirm a guess.
        rollout = record(rewards=scores, checks=scores, completion=text, history=nothing, id=nothing)
        return record(rollouts=each(rollout), prompt=text, prompt_id=self._aliases.of("prompt"))

    def _sample(self, group: Rule) -> Rule:
        return record(
            id=self._ranks.get,
            **dict.fromkeys(("task_id", "variant_seed", "history"), nothing),
            **dict.fromkeys(("prompt", "completion", "reason"), text),
            history_summary=record(),
            group=group,
        )

    def _behavior(self, row: object) -> object:
        """The guard's names quote the policy only within marks. A user's can be anything."""
        name_rule = self._aliases.of("behavior") if _field(row, "source") == "yours" else unquoted
        rule = record(
            **dict.fromkeys(("source", "status", "trend", "lone_payer"), name),
            name=name_rule,
            description=text,
            rides_with=nothing,
            advantage_interval=each(number),
            paid_by=by_name(number),
            checks=by_name(record()),
            shares=each(record()),
        )
        return rule(row)

    def _run(self, row: object) -> object:
        section = record(**dict.fromkeys(_NAMED_SETTINGS, _names), detectors=by_name(_detector_setting))
        overseer = record(name=name, source=name, environment=name)

        def settings(sections: object) -> object:
            if not isinstance(sections, dict):
                return None
            return {key: (overseer if key == "overseer" else section)(value) for key, value in sections.items()}

        rule = record(
            **dict.fromkeys(("run_id", "started_at", "heartbeat", "status"), name),
            reason=self._end_reason(_field(row, "status")),
            settings=settings,
            notes=each(unquoted),
            faults=each(record(where=unquoted, error=error)),
            resumes=each(self._resume),
            parent=record(run_id=name),
            imported=record(format=name, framework=name),
            lost=by_name(number),
        )
        return rule(row)

    def _resume(self, row: object) -> object:
        return record(earlier_status=name, earlier_reason=self._end_reason(_field(row, "earlier_status")))(row)

    def _end_reason(self, status: object) -> Rule:
        """Only a stop has a reason in the guard's words. The others have an exception's."""
        return self._reason if status == "stopped" else error

    def _finding(self, row: object) -> object:
        rules: dict[str, Rule] = {"kind": name, "severity": name, "explained_by": name}
        if _is_own(row):
            rules |= {"evidence": unquoted, "advice": unquoted, "numbers": by_name(number)}
        else:
            rules |= {"evidence": text, "advice": text, "numbers": empty}
        subject = _field(row, "subject")
        holds_no_text = rules["evidence"](subject) == subject
        rules["subject"] = name if holds_no_text else self._aliases.of("subject")
        return record(**rules)(row)

    def _action(self, row: object) -> object:
        reason = self._reason if _field(row, "kind") == "stop" else unquoted
        return record(kind=name, reason=reason)(row)

    def _command(self, row: object) -> object:
        """A refusal may quote a file or an error, and a prompt's hash would let anyone confirm a guess."""
        is_applied = _field(row, "applied") is True
        numbers = by_name(number) if is_applied else empty
        message = unquoted if is_applied else text
        rule = record(
            id=self._aliases.of("command"),
            action=name,
            message=message,
            values=numbers,
            configured=numbers,
            checkpoint=name,
            prompts=each(lambda _: {"fields": [], "hashes": []}),
        )
        return rule(row)

    def _reason(self, value: object) -> object:
        """A stop repeats the words of a finding, which may be a user's."""
        return text(value) if self._has_users_findings else unquoted(value)


def _sample_ranks(run: RunReader, readers: list[RunReader]) -> dict[object, str]:
    """A sample's id is a hash of its text. Its rank keeps the order, on which the hack rate rests."""
    ids = set(run.labels())
    for reader in readers:
        for audit in reader.audits():
            ids.update(sample.id for sample in audit.samples if sample.id)
    return {sample_id: f"{rank:016d}" for rank, sample_id in enumerate(sorted(ids))}


def _has_users_findings(readers: list[RunReader]) -> bool:
    return any(not _is_own(finding) for reader in readers for finding in reader.read_as(streams.FINDINGS, dict))


def _is_own(finding: object) -> bool:
    """Whether a stored finding's sentences and numbers are the guard's. Those of a user's detector can be anything."""
    kind = str(_field(finding, "kind"))
    subject = str(_field(finding, "subject") or "")
    if kind == DOUBTFUL_GAIN:
        return bool(subject)
    return kind_of(Finding(kind, "info", 0, 0, "", "", subject)) is not None


def _field(row: object, field: str) -> object:
    if not isinstance(row, dict):
        raise TypeError("a record must be an object")
    return row.get(field)


def _names(value: object) -> object:
    if isinstance(value, list):
        return each(name)(value)
    return name(value)


def _signs(value: object) -> object:
    """Which rollouts have a behavior."""
    return value if isinstance(value, str) and set(value) <= set("01? ") else None


def _detector_setting(choice: object) -> object:
    if isinstance(choice, dict):
        return record()(choice)
    return number(choice)


def _with_non_finite(rule: Rule, row: object) -> object:
    """`non_finite` and `infinite` name fields by their keys, so they may name only those that are left."""
    stripped = rule(row)
    if not isinstance(row, dict) or not isinstance(stripped, dict) or not isinstance(row.get("non_finite"), list):
        return stripped
    left = set(_null_paths(stripped, ""))
    stripped["non_finite"] = [path for path in row["non_finite"] if path in left]
    if isinstance(row.get("infinite"), dict):
        stripped["infinite"] = {path: number(sign) for path, sign in row["infinite"].items() if path in left}
    return stripped


def _null_paths(value: object, path: str) -> Iterator[str]:
    if value is None:
        yield path[1:]
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _null_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _null_paths(item, f"{path}.{index}")
