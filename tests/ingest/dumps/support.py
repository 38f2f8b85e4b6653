"""One small run, which the tests write down in many ways."""

import json
import random
from itertools import groupby

from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.records import Round
from grpo_guard.stats.descriptive import finite_mean


def rollouts(steps=3, groups=2, size=4, seed=0, first=1):
    """The reward is `accuracy + 0.5 * layout`, and it rises."""
    rng = random.Random(seed)
    rows = []
    for step in range(first, first + steps):
        for group in range(groups):
            for position in range(size):
                accuracy = float(rng.random() < 0.2 + 0.6 * (step - first) / steps or position == 1) * (position > 0)
                layout = float(rng.random() < 0.5)
                text = f'Let me think, "slowly";\nwith {rng.randrange(10**6)} apples and a café it is {position}'
                row = {"step": step, "prompt": f"What is {step} + {group}?", "completion": text}
                rows.append(row | {"reward": accuracy + 0.5 * layout, "accuracy": accuracy, "layout": layout})
    return rows


def by(rows, key):
    return [(value, list(alike)) for value, alike in groupby(rows, lambda row: row[key])]


def renamed(rows, **names):
    """With only these columns, each under its new name."""
    return [{new: row[old] for old, new in names.items()} for row in rows]


def plain(rows):
    return renamed(rows, step="step", prompt="prompt", completion="completion", reward="reward")


def write_lines(path, rows, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def verl_rows(rows):
    return renamed(rows, prompt="input", completion="output", reward="score", step="step")


def verl_log(rows, **more):
    """As its file logger writes the steps of these rollouts."""
    log = []
    for step, alike in by(rows, "step"):
        mean = finite_mean(row["reward"] for row in alike)
        data = {"critic/score/mean": mean, "actor/grad_norm": 0.5, "actor/entropy": 0.7, "response_length/mean": 90.0}
        log.append({"step": step, "data": data | more})
    return log


def with_advantages(rows, size=4, scaled=True):
    for start in range(0, len(rows), size):
        group = rows[start : start + size]
        mean = sum(row["reward"] for row in group) / size
        spread = (sum((row["reward"] - mean) ** 2 for row in group) / (size - 1)) ** 0.5 + 1e-4
        for row in group:
            row["advantage"] = (row["reward"] - mean) / (spread if scaled else 1)
    return rows


def read(path, run=None, **names):
    return read_log(path, run, names=NameMap.of(names.items()))


def rounds(log, split="train"):
    return [record for record in log.rollouts.records() if isinstance(record, Round) and record.split == split]


def outline(log, split="train"):
    """Each group's step, prompt, and completions with their rewards."""
    found = []
    for round_ in rounds(log, split):
        for group in round_.groups:
            found.append((round_.step, group.prompt, [(one.completion, one.reward) for one in group.rollouts]))
    return found


def expected(rows):
    return [
        (alike[0]["step"], prompt, [(row["completion"], row["reward"]) for row in alike])
        for prompt, alike in by(rows, "prompt")
    ]
