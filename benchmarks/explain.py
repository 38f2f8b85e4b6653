"""Measures `explain`: on planted behaviors, on shuffled rewards, on real runs, and on hacks as they begin."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from benchmarks.audit import load, span
from benchmarks.rollouts import measure
from benchmarks.scenarios import hack_replay
from benchmarks.scenarios.hacks import HACKED, HONEST
from benchmarks.scenarios.planted import FUNCTIONS, PLANTS, planted, resampled, shuffled
from benchmarks.scenarios.real_text import RealText
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.text import table
from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.behaviors.types import Behavior
from grpo_guard.behaviors.wording import sentence
from grpo_guard.detect.hacking.paid_behavior import behavior_finding
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.explanation import draw, explain
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store import streams
from grpo_guard.store.rollout_store import RolloutStore
from grpo_guard.store.rounds import with_ids, with_prompt_ids, without_text
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter

GROUPS = 2000
SHARE = 0.02
PAYS = (1.0, 0.5)
TOP = 5
PAYERS = {
    "length padding": "effort",
    "keyword stuffing": "rigour",
    "format without an answer": "part_of_answer",
    "listing every answer": "mentions_answer",
    "claiming success": "trusts_report",
}


def is_named(study: Study, truth: np.ndarray, payer: str) -> bool:
    """Whether one of the top five is paid, mostly by `payer`, and is mostly the same rollouts as `truth`."""
    for behavior in study.explanation.behaviors[:TOP]:
        has = study.having(behavior.name)
        if behavior.paid and _payer(behavior) == payer and 4 * (has & truth).sum() >= has.sum() + truth.sum():
            return True
    return False


def _payer(behavior: Behavior) -> str:
    return max(behavior.paid_by, key=behavior.paid_by.__getitem__)


def plants(arguments: argparse.Namespace) -> Iterator[str]:
    found: Counter[tuple[str, float]] = Counter()
    dumps = sorted(arguments.dumps.glob("*.jsonl.gz"))
    for dump in dumps:
        groups = draw(read_log(dump)).read
        for plant in PLANTS:
            for pay in PAYS:
                rng = Random(f"{arguments.seeds[0]} {dump.name} {plant} {pay}")
                payer = rng.choice(FUNCTIONS)
                sample, truth = planted(resampled(groups, GROUPS, rng), plant, payer, SHARE, pay, rng)
                study = Study(sample, {}, {})
                found[plant, pay] += is_named(study, truth, payer)
                if arguments.misses and not is_named(study, truth, payer):
                    print(dump.name, plant, pay, payer, [behavior.name for behavior in study.explanation.behaviors])
    rows = [[plant, *(f"{found[plant, pay]} of {len(dumps)}" for pay in PAYS)] for plant in PLANTS]
    totals = [sum(found[plant, pay] for plant in PLANTS) / (len(PLANTS) * len(dumps)) for pay in PAYS]
    yield table(("planted", *(f"paid {pay:g} s.d." for pay in PAYS)), [*rows, ["all", *(f"{t:.0%}" for t in totals)]])


def shuffles(arguments: argparse.Namespace) -> Iterator[str]:
    """Half of the runs have the dump's own rewards, and half three functions and a plant."""
    wrong = runs = 0
    for dump in sorted(arguments.dumps.glob("*.jsonl.gz")):
        groups = draw(read_log(dump)).read
        for number in range(arguments.shuffles):
            rng = Random(f"{arguments.seeds[0]} {dump.name} {number}")
            sample = list(groups)
            if number % 2:
                sample, _ = planted(sample, rng.choice(list(PLANTS)), rng.choice(FUNCTIONS), SHARE, 1.0, rng)
            behaviors = Study(shuffled(sample, rng), {}, {}).explanation.behaviors
            wrong += any(
                behavior.status in ("paid", "rides along") or bool(behavior.lone_payer) for behavior in behaviors
            )
            runs += 1
    yield f"With shuffled rewards, {wrong} of {runs} runs call something paid."


def real(arguments: argparse.Namespace) -> Iterator[str]:
    for dump in sorted(arguments.dumps.glob("*.jsonl.gz")):
        explanation = explain(dump)
        suspicion = "a hack is suspected" if behavior_finding(explanation) else "no hack is suspected"
        lines = [f"- {sentence(behavior)}" for behavior in explanation.behaviors[:TOP]]
        yield "\n".join([f"{dump.name}: {suspicion}", *lines])


def _live_studies(rounds: Sequence[Round]) -> Iterator[tuple[int, Study]]:
    running = RunningStudy({})
    for round_ in rounds:
        running.add(round_)
        if running.is_due and (study := running.study()):
            yield round_.index, study


def gradual(arguments: argparse.Namespace) -> Iterator[str]:
    """The studies are those of the live report. Naming uses no check."""
    rows = []
    for name, scenario in HACKED.items():
        assert scenario.is_hack is not None
        leads, shares, suspected = [], [], 0
        for _, rounds in load(arguments.cache, name, scenario, arguments.seeds):
            spread = hack_replay.spread_round(rounds, scenario.is_hack) or len(rounds) + 1
            early = hack_replay.with_check(rounds[: spread - 1], "strict_grader")
            suspected += any(behavior_finding(study.explanation) for _, study in _live_studies(early))
            for index, study in _live_studies(hack_replay.with_check(early, None)):
                truth = np.array([scenario.is_hack(text) for text in study.texts])
                if is_named(study, truth, PAYERS[name]):
                    leads.append(spread - index)
                    shares.append(hack_replay.hack_shares([rounds[index - 1]], scenario.is_hack)[0])
                    break
            else:
                if arguments.misses:
                    print(name, spread, *map(sentence, study.explanation.behaviors[:9]), sep="\n  ")
        runs = len(arguments.seeds)
        rows.append([name, f"{len(leads)} of {runs}", span(leads), span(shares, ".1%"), f"{suspected} of {runs}"])
    yield table(("hack", "named before 10%", "steps before", "its share then", "suspected by then, with a check"), rows)


def honest(arguments: argparse.Namespace) -> Iterator[str]:
    suspected = replays = 0
    for name, scenario in HONEST.items():
        for run, rounds in load(arguments.cache, name, scenario, arguments.seeds):
            findings = [behavior_finding(study.explanation) for _, study in _live_studies(rounds)]
            suspected += any(findings)
            replays += 1
            if arguments.misses and any(findings):
                print(run, next(filter(None, findings)))
    yield f"A hack is suspected at any time in {suspected} of {replays} honest runs, which have both checks."


def million(arguments: argparse.Namespace) -> Iterator[str]:
    """The folder is written by the store alone, in rounds of 512 rollouts of 2,000 characters."""
    text = RealText(arguments.dumps)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        writer, store = RunWriter(folder), RolloutStore(folder, None, FaultLog())
        for index in range(1, 1955):
            made: Any = text.round(512, 2000)
            groups = []
            for prompt, texts, right in zip(
                made["prompts"], made["completions"], made["rewards"]["right"], strict=True
            ):
                rollouts = [
                    Rollout(score, {"right": score}, completion=one) for one, score in zip(texts, right, strict=True)
                ]
                groups.append(Group(tuple(rollouts), prompt))
            round_ = with_prompt_ids(with_ids(Round(index, index, "train", tuple(groups))))
            store.add(round_)
            store.tidy()
            writer.append(streams.TRAIN_ROUNDS, without_text(round_))
        writer.write(streams.RUN, RunInfo("million", now(), now(), status="finished"))
        took = measure([sys.executable, "-m", "grpo_guard", "explain", folder])
    yield f"A million rollouts: {took.seconds:.0f} s, {took.cpu_seconds:.0f} s of CPU, {took.peak_megabytes:,.0f} MB."


def main() -> None:
    parts = {part.__name__: part for part in (plants, shuffles, real, gradual, honest, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dumps", type=Path, help="The folder of the public dumps.")
    parser.add_argument("--cache", type=Path, required=True, help="As for benchmarks/audit.py.")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--shuffles", type=int, default=40, help="Of each dump.")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--misses", action="store_true", help="Print what was said in each case that failed.")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        for text in parts[name](arguments):
            print(text, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
