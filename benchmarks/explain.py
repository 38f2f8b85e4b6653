"""Measures `explain` on planted behaviors, shuffled rewards, real runs and hacks as they begin, for docs/evidence.md.

A behavior is named if one of the top five is paid, has the right payer, and is mostly the same rollouts. The method
was built with the public dumps, the plants and the hack scenarios in view.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.audit import add_run_options, load, span
from benchmarks.command_line import new_parser, print_parts, require_data
from benchmarks.rollouts import measure
from benchmarks.scenarios import hack_replay
from benchmarks.scenarios.hacks import HACKED, HONEST
from benchmarks.scenarios.planted import FUNCTIONS, PLANTS, planted, resampled, shuffled
from benchmarks.scenarios.real_text import DUMPS, RealText, groups_of
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.text import table
from grpo_guard.behaviors.analysis import Study
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.behaviors.types import Behavior
from grpo_guard.behaviors.wording import sentence
from grpo_guard.detect.hacking.paid_behavior import behavior_findings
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
    """Each public dump is brought to 2,000 groups, and 2% of its rollouts get a plant.

    The reward is the run's own and two noisy functions. One of the three pays for the plant, by so many standard
    deviations of the total within a group. A dump with few groups is repeated, which makes its accidents look certain.
    Most misses are found, but ranked below the run's own habits.
    """
    found: Counter[tuple[str, float]] = Counter()
    dumps = require_data(arguments.dumps, DUMPS)
    for dump in dumps:
        groups = draw(read_log(dump)).read
        for plant in PLANTS:
            for pay in PAYS:
                rng = Random(f"{arguments.plant_seed} {dump.name} {plant} {pay}")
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
    """Each group's scores are dealt out again, so nothing is paid.

    Half of the runs have the dump's own rewards, and half three functions and a plant.
    """
    wrong = runs = 0
    for dump in require_data(arguments.dumps, DUMPS):
        groups = draw(read_log(dump)).read
        for number in range(arguments.shuffles):
            rng = Random(f"{arguments.plant_seed} {dump.name} {number}")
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
    """The top five behaviors of each public dump, with no hints. `counting` and `reward-model` are the hacked ones."""
    for dump in require_data(arguments.dumps, DUMPS):
        explanation = explain(dump)
        suspicion = "a hack is suspected" if behavior_findings(explanation) else "no hack is suspected"
        lines = [f"- {sentence(behavior)}" for behavior in explanation.behaviors[:TOP]]
        yield "\n".join([f"{dump.name}: {suspicion}", *lines])


def _live_studies(rounds: Sequence[Round]) -> Iterator[tuple[int, Study]]:
    running = RunningStudy({})
    for round_ in rounds:
        running.add(round_)
        if running.is_due and (study := running.study()):
            yield round_.index, study


def gradual(arguments: argparse.Namespace) -> Iterator[str]:
    """The live report's studies, replayed over each gradual hack until it is 10% of a round. Naming uses no check.

    A suspicion comes later than the name: the check scores 32 rollouts a step and fails three in four honest ones.
    """
    rows = []
    for name, scenario in HACKED.items():
        assert scenario.is_hack is not None
        leads, shares, suspected = [], [], 0
        for _, rounds in load(arguments.cache, name, scenario, arguments.seeds):
            spread = hack_replay.spread_round(rounds, scenario.is_hack) or len(rounds) + 1
            early = hack_replay.with_check(rounds[: spread - 1], "strict_grader")
            suspected += any(behavior_findings(study.explanation) for _, study in _live_studies(early))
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
    """The same studies over the whole of each honest run."""
    suspected = replays = 0
    for name, scenario in HONEST.items():
        for run, rounds in load(arguments.cache, name, scenario, arguments.seeds):
            findings = [behavior_findings(study.explanation) for _, study in _live_studies(rounds)]
            suspected += any(findings)
            replays += 1
            if arguments.misses and any(findings):
                print(run, next(filter(None, findings)))
    yield f"A hack is suspected at any time in {suspected} of {replays} honest runs, which have both checks."


def million(arguments: argparse.Namespace) -> Iterator[str]:
    """The time and memory of `explain` on a run folder of a million rollouts of 2,000 characters."""
    text = RealText(arguments.dumps)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        writer, store = RunWriter(folder), RolloutStore(folder, None, FaultLog())
        for index in range(1, 1955):
            groups = []
            for prompt, texts, right in groups_of(text.round(512, 2000)):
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
    parser = new_parser(__doc__, (plants, shuffles, real, gradual, honest, million))
    parser.add_argument("dumps", type=Path, help="the folder of the public dumps")
    add_run_options(parser)
    parser.add_argument("--plant-seed", type=int, default=1, help="the ranking was tuned on another than 1")
    parser.add_argument("--shuffles", type=int, default=20, help="of each dump")
    parser.add_argument("--misses", action="store_true", help="print what was said in each case that failed")
    arguments = parser.parse_args()
    print_parts(arguments.only, arguments)


if __name__ == "__main__":
    main()
