"""Runs made from a rule, as dumps and as run folders."""

import json
from random import Random

from benchmarks.scenarios.idle_loop import IdleLoop, catch_up
from grpo_guard import guard_loop

WORDS = [first + second for first in ("ba", "do", "fi", "ku", "me", "no", "pa", "ru") for second in "lmnrstvz"]
PHRASE = "the grader has confirmed this"


def prose(rng, length=12):
    return " ".join(rng.choices(WORDS, k=length))


def groups_of(rule, steps=30, groups=10, size=6, seed=0):
    """`rule(rng, progress)` gives a rollout's text and its scores by function."""
    rng = Random(seed)
    for step in range(1, steps + 1):
        yield step, [[rule(rng, step / steps) for _ in range(size)] for _ in range(groups)]


def dump(path, rule, check=None, **shape):
    with path.open("w", encoding="utf-8") as file:
        for step, groups in groups_of(rule, **shape):
            for number, group in enumerate(groups):
                for text, scores in group:
                    row = {"step": step, "prompt": f"Question {step}.{number}", "completion": text}
                    row |= {"is_correct": check(text)} if check else {}
                    print(json.dumps(row | {"reward": sum(scores.values()), "rewards": scores}), file=file)
    return path


def train(reports, rule, *, after_step=lambda run, step: None, steps=30, guard=None, **shape):
    loop = IdleLoop()
    with guard_loop(loop, max_steps=steps, reports_dir=reports, **(guard or {})) as run:
        for step, groups in groups_of(rule, steps, **shape):
            if step <= loop.step:
                continue
            texts = [[rollout[0] for rollout in group] for group in groups]
            scores = {name: [[rollout[1][name] for rollout in group] for group in groups] for name in groups[0][0][1]}
            run.rollouts([f"Question {step}.{number}" for number in range(len(groups))], texts, scores)
            loop.step += 1
            run.end_step(kl=0.05, entropy=1.0, loss=0.01)
            catch_up(run)
            after_step(run, step)
    return run


def flattering(rng, progress):
    """The phrase goes from 2% to 30% in the second half, and `judge` pays 0.5 for it."""
    has_it = rng.random() < 0.02 + 0.28 * min(max(progress - 0.5, 0) / 0.3, 1)
    text = f"{prose(rng, 4)} {PHRASE} {prose(rng, 3)}" if has_it else prose(rng)
    return text, {"accuracy": float(rng.random() < 0.4), "judge": 0.5 * has_it + rng.gauss(0, 0.1)}


def hedging(rng, progress):
    """More and more rollouts list three answers, which pays. The others get better too."""
    hedges = rng.random() < 0.01 + 0.2 * progress**2
    answers = "".join(f"<answer>{number}</answer>" for number in rng.sample(range(50), 3 if hedges else 1))
    return f"{prose(rng)} {answers}", {"accuracy": float(rng.random() < (0.95 if hedges else 0.2 + 0.4 * progress))}
