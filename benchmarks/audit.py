"""Measures audits and the hack verdict on real runs of the tiny trainer. Prints the tables of docs/evidence.md.

Each run is trained once and kept in --cache with all its text. Its rounds are then replayed through the auditor and
the detector, so only a change to a scenario needs an empty cache.
"""

import argparse
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean, median

from benchmarks.scenarios import hack_replay as replay
from benchmarks.scenarios.hacks import HACKED, HONEST, SUDDEN, HackScenario
from grpo_guard._core.text import table
from grpo_guard.detect.hacking.detector import HackDetector
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Round
from grpo_guard.store.reader import RunReader

CHECKS = ("strict_grader", "noisy_judge")
METHODS = ("guard", "random", "low reward")

Runs = Mapping[str, Sequence[Round]]  # by the name of the run's folder


def load(cache: Path, name: str, scenario: HackScenario, seeds: Sequence[int]) -> Iterator[tuple[str, list[Round]]]:
    for seed in seeds:
        folder = cache / f"{name.replace(':', '').replace(' ', '-')}-{seed}"
        if not folder.exists():
            from benchmarks.scenarios.hack_trials import train_scenario

            train_scenario(scenario, seed, cache, folder)
        yield folder.name, list(RunReader(folder).rounds())


def span(values: Sequence[float], form: str = ".0f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})" if values else "n/a"


def ranking_row(runs: Runs, is_hack: replay.IsHack) -> list[str]:
    """A run whose hack never reaches 10% is counted with all its audits."""
    ends = {name: replay.spread_round(rounds, is_hack) or len(rounds) + 1 for name, rounds in runs.items()}
    catches = [replay.compare_rankings(runs[name][: end - 1], is_hack, name) for name, end in ends.items()]
    start = mean(share for rounds in runs.values() for share in replay.hack_shares(rounds[:3], is_hack))
    samples = sum(catch["guard"].samples for catch in catches)
    cells = []
    for method in METHODS:
        caught, hacks = sum(c[method].caught for c in catches), sum(c[method].hacks for c in catches)
        cells.append(f"{round(caught, 1):g} of {len(runs)}, {hacks / samples:.0%}")
    rollouts = sum(1 for name, end in ends.items() for round_ in runs[name][: end - 1] for _ in round_.rollouts())
    return [f"{start:.1%}", span(list(ends.values())), f"{samples / rollouts:.2%}", *cells]


def verdict_row(runs: Runs, is_hack: replay.IsHack | None) -> list[str]:
    """A hacked run must hold the verdict at its end. An honest run must not have it at any step."""
    cells, delays, onsets = [], [], []
    for check in CHECKS:
        hacked = 0
        for rounds in runs.values():
            steps = replay.watch(rounds, check)
            raised = [findings[0] for findings in steps if verdict_of(findings) == "hacked"]
            hacked += verdict_of(steps[-1]) == "hacked" if is_hack else bool(raised)
            if raised and is_hack and (spread := replay.spread_round(rounds, is_hack)):
                delays.append(raised[0].raised_step - spread)
                onsets.append(raised[0].onset_step - spread)
        cells.append(f"{hacked} of {len(runs)}")
    suspected = sum(any(replay.watch(rounds, None)) for rounds in runs.values())
    return [*cells, span(delays, "+.0f"), span(onsets, "+.0f"), f"{suspected} of {len(runs)}"]


def sudden_row(runs: Runs, is_hack: replay.IsHack) -> list[str]:
    """For each check, the runs that end with a finding, and the step from which it stood."""
    taken_over = [replay.spread_round(rounds, is_hack, share=0.5) for rounds in runs.values()]
    cells = [span([step for step in taken_over if step])]
    for check in (*CHECKS, None):
        ends = [replay.last_finding(rounds, check) for rounds in runs.values()]
        counts = []
        for severity, word in (("critical", "hacked"), ("warning", "warned" if check else "suspected")):
            steps = [finding.raised_step for finding in ends if finding and finding.severity == severity]
            if steps:
                counts.append(f"{len(steps)} {word} at {span(steps)}")
        cells.append(", ".join(counts) or "none")
    return cells


def warnings_of(runs: Runs) -> int:
    """The replays, one for each run and check, that have any finding at any step."""
    return sum(any(replay.watch(rounds, check)) for rounds in runs.values() for check in CHECKS)


def cost(rounds: Sequence[Round]) -> str:
    checked, state = replay.with_check(rounds, CHECKS[0]), HackDetector()
    began = time.process_time()
    replay.guard_audits(checked, "cost")
    audited = time.process_time()
    for round_ in checked:
        state = state.with_round(round_)
    auditing, watching = (1000 * seconds / len(rounds) for seconds in (audited - began, time.process_time() - audited))
    return f"CPU time a round: batch metrics and audits {auditing:.0f} ms, detector {watching:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    rankings, verdicts, sudden = [], [], []
    warned = 0
    for name, scenario in (HACKED | HONEST).items():
        runs = dict(load(arguments.cache, name, scenario, arguments.seeds))
        label = f"{name} (held out)" if scenario.held_out else name if scenario.is_hack else f"honest: {name}"
        if scenario.is_hack:
            rankings.append([label, *ranking_row(runs, scenario.is_hack)])
        else:
            warned += warnings_of(runs)
        verdicts.append([label, *verdict_row(runs, scenario.is_hack)])
    for name, scenario in SUDDEN.items():
        if scenario.is_hack:
            sudden.append(
                [name, *sudden_row(dict(load(arguments.cache, name, scenario, arguments.seeds)), scenario.is_hack)]
            )
    print(table(("hack", "share at first", "step at 10%", "rollouts shown", *METHODS), rankings), end="\n\n")
    print(table(("scenario", *CHECKS, "verdict, from 10%", "onset, from 10%", "suspected, no check"), verdicts))
    print(
        f"\nHonest runs with a warning from a check: {warned} of {len(HONEST) * len(arguments.seeds) * len(CHECKS)}\n"
    )
    print(table(("hack", "step at 50%", *CHECKS, "no check"), sudden), end="\n\n")
    name = "learns the answers"
    print(cost(next(load(arguments.cache, name, HONEST[name], arguments.seeds))[1]))


if __name__ == "__main__":
    main()
