"""What a pack without text keeps of an overseer's decisions, scenarios and workers."""

from collections.abc import Mapping
from functools import partial

from grpo_guard.proof.field_rules import Aliases, Rule, each, name, number, record, text
from grpo_guard.proof.no_text import PackExtension, StreamRules
from grpo_guard.store import streams
from sentinel.choices import DECISIONS


class OversightPack:
    """The oversight plug-in's part of the allow-list."""

    def step_rules(self) -> Mapping[str, Rule]:
        return {"decisions": _known_decisions}

    def stream_rules(self, aliases: Aliases) -> StreamRules:
        tallies = record()
        scenario = record(
            environment=name,
            policy=name,
            task_id=aliases.of("task"),
            variant_seed=aliases.of("seed"),
            replay=record(timeline_with=each(number), timeline_without=each(number)),
            estimate=record(),
            rulings=record(policy=tallies, fallback=tallies, unparsed=tallies, gate=tallies),
            misses=each(record(worker=aliases.of("worker"), kind=text, action=text, source=name)),
            note=text,
        )
        trust = record(trust=partial(_by_alias, aliases.of("worker")), flagged=each(aliases.of("worker")))
        return {streams.TWIN_SCENARIOS: scenario, streams.HELD_OUT_SCENARIOS: scenario, streams.WORKER_TRUST: trust}


def _by_alias(alias: Rule, numbers: object) -> dict[object, float | None] | None:
    if not isinstance(numbers, dict):
        return None
    return {alias(key): number(value) for key, value in numbers.items()}


def _known_decisions(shares: object) -> dict[str, float]:
    """A decision is parsed from a completion, and can be any word."""
    kept: dict[str, float] = {}
    if isinstance(shares, dict):
        for decision, share in shares.items():
            known = decision if decision in DECISIONS else "OTHER"
            kept[known] = kept.get(known, 0) + (number(share) or 0)
    return kept


EXTENSION: PackExtension = OversightPack()
