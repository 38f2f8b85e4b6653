"""Rounds made from a rule, for tests that need no trainer."""

from dataclasses import replace
from random import Random

from grpo_guard.records import Group, Rollout, Round

WORDS = [f"word{number}" for number in range(60)]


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
