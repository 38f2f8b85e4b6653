"""What a person's commands mean for a pack: they are told, and no claim gains by them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
from msgspec import Struct

from grpo_guard.proof.format1.evidence import LARGEST, ROUNDS, STEPS, Evidence, ScoredRound, merged
from grpo_guard.proof.format1.intervals import mean
from grpo_guard.proof.format1.schema import RECORDS, Count
from grpo_guard.proof.format1.wording import counted, line
from grpo_guard.proof.format2.schema import BadNews, Claim

COMMANDS = f"{RECORDS}/commands.jsonl"
MAX_TOLD = 100


class Reply(Struct):
    """One line of `commands.jsonl`."""

    step: Count
    action: str | None
    applied: bool
    message: str | None
    values: dict[str, float | None] = {}
    rolled_back_to: Count | None = None


class _Weights(Struct, gc=False):
    weights: dict[str, float | None] = {}


class _Rollout(Struct, gc=False):
    reward: float | None
    rewards: dict[str, float | None] = {}


class _Group(Struct, gc=False):
    rollouts: list[_Rollout]
    prompt_id: str | None = None


class _Round(Struct):
    index: Count
    groups: list[_Group]


def read_replies(evidence: Evidence) -> list[Reply]:
    return list(evidence.rows(COMMANDS, Reply))


def in_their_light(evidence: Evidence, replies: Sequence[Reply]) -> Evidence:
    """The evidence without the steps that a person rolled back, and with every reward under the last weights."""
    evidence = copy.copy(evidence)
    undone = [(reply.rolled_back_to + 1, reply.step) for reply in replies if reply.rolled_back_to is not None]
    evidence.undone = merged([*evidence.undone, *(span for span in undone if span[0] <= span[1])])
    if _has_set_a_weight(replies):
        evidence.rounds = _reweighted(evidence)
    return evidence


def qualified(claim: Claim, replies: Sequence[Reply]) -> Claim:
    """A claim with what the commands mean for it."""
    if claim.name != "reward" or claim.estimate is None:
        return claim
    records = (*claim.records, COMMANDS)
    if claim.unit != "prompt" and any(reply.applied and reply.action == "drop-prompts" for reply in replies):
        why = "Prompts were dropped on command, and too few recur, so a gain cannot be told from easier prompts."
        return Claim(claim.name, claim.statement, "not measured", why, records)
    if _has_set_a_weight(replies):
        explanation = f"{claim.explanation} Weights were changed on command, so every reward is taken with the last."
        return msgspec.structs.replace(claim, explanation=explanation, records=records)
    return claim


def news(replies: Sequence[Reply]) -> Iterator[BadNews]:
    """Those that were carried out come first, as the first screen may have room for only one."""
    for reply in sorted(replies, key=lambda reply: not reply.applied)[:MAX_TOLD]:
        values = [f"{name}={value:g}" for name, value in reply.values.items() if value is not None]
        label = line(" ".join([reply.action or "that could not be read", *values]), 200)
        message = reply.message or ""
        fate = "was carried out" if reply.applied else "was refused"
        yield BadNews("command", line(f"After step {reply.step}, the command {label} {fate}. {message}".strip()))
    if len(replies) > MAX_TOLD:
        yield BadNews("command", f"See {COMMANDS} for {counted(len(replies) - MAX_TOLD, 'more command')}.")


def _has_set_a_weight(replies: Sequence[Reply]) -> bool:
    return any(name.startswith("weight.") for reply in replies if reply.applied for name in reply.values)


def _reweighted(evidence: Evidence) -> list[ScoredRound]:
    weights: dict[str, float | None] = {}
    for row in evidence.rows(STEPS, _Weights):
        weights = row.weights or weights
    scores = {}
    for round_ in evidence.rows(ROUNDS, _Round):
        by_group = [(group.prompt_id, _totals(group, weights)) for group in round_.groups]
        scores[round_.index] = tuple((prompt, mean(totals)) for prompt, totals in by_group if totals)
    return [replace(round_, scores=scores[round_.index]) for round_ in evidence.rounds]


def _totals(group: _Group, weights: dict[str, float | None]) -> list[float]:
    totals = []
    for rollout in group.rollouts:
        total = sum((weights.get(name) or 0.0) * (score or 0.0) for name, score in rollout.rewards.items())
        if rollout.reward is not None and abs(total) < LARGEST:
            totals.append(total)
    return totals
