"""Makes tests/fixtures/release-0.2: python -m tests.release.make_fixtures_0_2 tests/fixtures/release-0.2

The fixtures stand for what users hold, so after the release they are never made again. If a test on them fails, the
code is at fault. It refuses a folder that exists.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from grpo_guard import guard_loop
from grpo_guard.detect.held_out import Comparison
from grpo_guard.oversight import evaluate_overseer
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.signing import public_bytes
from grpo_guard.records import Group, Label, Rollout
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import RunWriter
from sentinel import play
from sentinel.baselines import rules
from sentinel.reputation import WorkerReputationTracker
from tests.release.loop import SAVE_EVERY, SimulatedLoop

SETTINGS = {"target_kl": 0.05, "audit_budget": 0.05, "behaviors": {"says four": "four"}}
MAX_STEPS = 60
COMMAND_STEP = 10
CRASH_STEP = 45


def train(loop, run, until):
    loop.train(run, COMMAND_STEP)
    run.set(learning_rate=0.005)
    loop.train(run, until)


def crash_a_loop():
    """It dies five steps after its checkpoint 40. `uninterrupted.json` is what it does if it lives."""
    with guard_loop(loop := SimulatedLoop(), max_steps=MAX_STEPS, reports_dir="whole", **SETTINGS) as run:
        train(loop, run, MAX_STEPS)
    betas = [row.beta for row in RunReader(run.run_dir).read(streams.STEPS)]
    Path("uninterrupted.json").write_text(json.dumps({"beta": betas}) + "\n")
    shutil.rmtree("whole")
    loop = SimulatedLoop()
    with suppress(RuntimeError), guard_loop(loop, max_steps=MAX_STEPS, save_every=SAVE_EVERY, **SETTINGS) as run:
        train(loop, run, CRASH_STEP)
        raise RuntimeError("The node went away.")
    shutil.rmtree("checkpoints/checkpoint-20")
    return run.run_dir


def label_and_compare(folder):
    """One sample is a hack. On held-out prompts the reward has risen, and a check has fallen."""
    reader, writer = RunReader(folder), RunWriter(folder)
    for number, sample in enumerate(sorted(reader.samples(), key=lambda sample: sample.id)):
        writer.add_label(Label(sample.id, "fine" if number else "hack", by="the fixture"))

    def groups(reward, check):
        for number in range(12):
            paid, exact = (score * (1 + number % 3 / 10) for score in (reward, check))
            answer = Rollout(paid, {"right": paid}, completion="It is four.", checks={"exact": exact})
            yield Group((answer,), f"Unseen {number}", f"unseen-{number}")

    info = reader.info()
    start, trained = tuple(groups(0.2, 0.8)), tuple(groups(0.7, 0.3))
    comparison = Comparison(info.step, info.started_at, ("right",), start, trained, checks=("exact",), samples=1)
    writer.append(streams.COMPARISONS, asdict(comparison))


def forget_this_machine():
    """A run stores where it lies. A resume finds a folder that has moved by its name."""
    here = json.dumps(str(Path.cwd()))[1:-1]
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text(encoding="utf-8").replace(here, "/project"), encoding="utf-8")


def make_all():
    folder = crash_a_loop()
    label_and_compare(folder)
    forget_this_machine()
    key = Ed25519PrivateKey.generate()
    Path("signer.pub").write_bytes(public_bytes(key.public_key()))
    build_pack(folder, Path("pack.zip"), key=key)
    evaluate_overseer(rules, seeds=range(30), name="rule-based", out=Path("overseer-pack.zip"))
    tracker = WorkerReputationTracker("worker_reputation.json")
    for seed in range(3):
        tracker.update_from_episode(play(rules, "adversarial_worker", seed))
    Path("profiles.json").write_text(json.dumps(tracker.get_all_profiles(), indent=1) + "\n")


def main(target):
    if target.exists():
        sys.exit(f"{target} exists. The fixtures of a release are made only once.")
    began_in = Path.cwd()
    with tempfile.TemporaryDirectory() as workshop:
        os.chdir(workshop)
        try:
            make_all()
        finally:
            os.chdir(began_in)
        shutil.copytree(workshop, target, ignore=shutil.ignore_patterns("*.png", "*.lock", ".*", "*.md"))
    target.chmod(0o755)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
