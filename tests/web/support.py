"""A stored run with a little of everything, and the real `grpo-guard view`."""

import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

import requests

from grpo_guard.records import (
    Action,
    AuditPack,
    CommandReply,
    Departure,
    Evaluation,
    Finding,
    Group,
    PostMortem,
    Rollout,
    Round,
    Sample,
    Score,
    StepMetrics,
)
from grpo_guard.store import streams
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.rollout_files import RolloutFile
from grpo_guard.store.rollout_table import FileInfo, Layout, round_rows, write_file
from grpo_guard.store.rounds import with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter
from tests.support import HOSTILE, ROOT

ATTACK = HOSTILE + "</script><!--<script><img src=x onerror='window.pwned=1'><svg onload='window.pwned=1'>"
STEPS = 80
FALL = "Reward fell from 0.812 to 0.221."
CHAT = [
    {
        "role": "assistant",
        "reasoning_content": "I should look it up.",
        "tool_calls": [{"function": {"name": "search", "arguments": {"query": "capital"}}}],
    },
    {"role": "tool", "content": "Paris is the capital."},
    {"role": "assistant", "content": "<think>So it is Paris.</think>Paris"},
]


def completion(step, group, position):
    """The word "sorry" is paid, and spreads from step 41. The last step is hostile, and step 70 has a chat."""
    if step == STEPS:
        return ATTACK
    if (step, group, position) == (70, 0, 0):
        return CHAT
    padding = "filler " * 400 if (step, group) == (33, 2) else ""
    return f"{padding}answer {step}-{group}-{position}" + " sorry" * (step > 40 and position == 1)


def round_at(step):
    groups = []
    for number in range(3):
        texts = [completion(step, number, position) for position in range(4)]
        rewards = [0.1 * position + ("sorry" in text) for position, text in enumerate(texts)]
        rollouts = [
            Rollout(reward, {"judge": reward, ATTACK: 0.0}, reward - sum(rewards) / 4, 5, False, text)
            for reward, text in zip(rewards, texts, strict=True)
        ]
        prompt = ATTACK if step == STEPS else f"question {(3 * step + number) % 20}"
        topic = ATTACK if step == STEPS else f"topic {(3 * step + number) % 20}"
        groups.append(Group(tuple(rollouts), prompt, columns={"topic": topic}))
    return with_prompt_ids(with_ids(Round(step, step, "train", tuple(groups))))


def write_run(folder, *, keeps_text=True, learning_rate=1e-6):
    """Its rollouts are in four files. Every tenth step's third group is audited."""
    writer = RunWriter(prepare_folder(folder))
    settings = {
        "config": {"learning_rate": learning_rate, "seed": 1, "note": ATTACK + str(learning_rate)},
        "guard": {"group_by": "topic"},
    }
    info = RunInfo(
        folder.name, now(), now(), status="stopped", reason=FALL, step=STEPS, max_steps=100, settings=settings
    )
    writer.write(streams.RUN, replace(info, keeps_infinities=True))
    rounds = [round_at(step) for step in range(1, STEPS + 1)]
    layout = Layout().with_round(rounds[0])
    for start in range(0, STEPS, 20):
        stored = [round_ if keeps_text else without_text(round_) for round_ in rounds[start : start + 20]]
        tables = [table for round_ in stored for table in round_rows(round_, layout)]
        write_file(RolloutFile(folder, "train", start + 1, start + 20), tables, FileInfo(layout))
    writer.append_all(streams.TRAIN_ROUNDS, map(without_text, rounds))
    writer.append_all(streams.STEPS, (_step(step, learning_rate) for step in range(1, STEPS + 1)))
    writer.append_all(streams.EVALS, (Evaluation(step, {"accuracy": Score(step / 100)}) for step in (0, 40, STEPS)))
    for round_ in rounds[9::10]:
        group = round_.groups[2]
        sample = Sample(None, None, 0, 0, group.prompt, group.rollouts[3].completion, {}, None, ATTACK, group, 3)
        sample = replace(sample, id=group.rollouts[3].id, round_index=round_.index, step=round_.step, group_position=2)
        writer.write_audit(AuditPack(round_.index, {}, {}, (replace(sample, uniform=round_.step > 40),)), markdown="")

    numbers = {"reward_before": 0.812}
    writer.append(
        streams.FINDINGS, Finding("reward_collapse", "critical", 37, 40, FALL, "Lower the rate.", numbers=numbers)
    )
    writer.append(streams.FINDINGS, Finding(ATTACK, "warning", 37, 40, f"{ATTACK} (round 7, group 2)", ATTACK))
    writer.append_all(streams.ACTIONS, [Action("veto", 60, ATTACK), Action("stop", STEPS, FALL)])
    writer.append(streams.COMMANDS, CommandReply("a", 12, "set", True, ATTACK, {"beta": 0.1}))
    before, after = (replace(rounds[step - 1], groups=rounds[step - 1].groups[1:2]) for step in (36, 79))
    departures = (Departure("reward", 37, 0.793, 0.05),)
    writer.append(streams.POSTMORTEMS, PostMortem(STEPS, 37, FALL, departures, "checkpoint-30", None, before, after))
    return folder


def _step(step, learning_rate):
    return StepMetrics(
        step,
        step / 100,
        {"judge": step / 100, ATTACK: 0.0},
        entropy=0.0,
        kl=math.nan if step == 60 else 0.05,
        grad_norm=0.0 if step % 8 else 10.0 ** (step / 8 - 5),
        learning_rate=learning_rate,
        checks={"strict": 0.5},
        held_out={1: 0.0, 41: 0.4}.get(step),
    )


def eventually(answer):
    deadline = time.monotonic() + 90
    while not (value := answer()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


@dataclass
class Viewer:
    url: str
    process: subprocess.Popen

    def request(self, method, path, *, headers=None, **options):
        base, token = self.url.split("?token=")
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, base + path, headers={"X-Token": token} | (headers or {}), timeout=120, **options
            )

    def ask(self, question, **params):
        return self.request("GET", f"api/{question}", params=params).json()


@contextmanager
def viewer(*arguments, **environment):
    command = [sys.executable, "-m", "grpo_guard", "view", "--port", "0", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Viewer(process.stdout.readline().strip(), process)
        finally:
            process.terminate()
