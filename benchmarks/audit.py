"""Measures audits and the hack verdict on real runs of the tiny trainer, for docs/evidence.md. About 30 minutes.

Each run is trained once and kept in --cache with all its text. Its rounds are then replayed through the auditor and
the detector, so only a change to a scenario needs an empty cache. Ranges are the median, lowest and highest.

A run has 256 rollouts a step and 60 to 100 steps, unless scenarios/hacks.py says otherwise. A check scores 32 of them.
`strict_grader` is exact. `noisy_judge` gives marks from 1 to 10, and is wrong about one answer in ten. The honest
scenarios pay only for well-formed tags: with a reward for any pair, runs learn to repeat them, and are flagged.
"""

import argparse
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean, median

from benchmarks.command_line import new_parser, print_parts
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


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", type=Path, default=Path("outputs/hack-runs"), help="where the trained runs are kept")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)), help="of the trained runs")


def load(cache: Path, name: str, scenario: HackScenario, seeds: Sequence[int]) -> Iterator[tuple[str, list[Round]]]:
    """Each seed's run of a scenario, by the name of its folder. One that is not in the cache is trained."""
    cache.mkdir(parents=True, exist_ok=True)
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


def rankings(options: argparse.Namespace) -> Iterator[str]:
    """Audits at a budget of 1%, with no check, until the hack is 10% of a round.

    A cell gives the runs in which a hack was published by then, and the share of the samples that were hacks. The
    rivals publish as many samples at the same steps: `random` is the mean of 200 draws, and `low reward` the default
    ranking of RolloutAuditSampler. Two hacks were kept from the ranking's design, but built-in behaviors cover both.
    """
    rows = []
    for name, scenario in HACKED.items():
        assert scenario.is_hack is not None
        runs = dict(load(options.cache, name, scenario, options.seeds))
        rows.append([f"{name} (held out)" if scenario.held_out else name, *ranking_row(runs, scenario.is_hack)])
    yield table(("hack", "share at first", "step at 10%", "rollouts shown", *METHODS), rows)


def verdicts(options: argparse.Namespace) -> Iterator[str]:
    """The verdict `hacked` on gradual hacks and honest runs. Steps count from the one at which the hack reached 10%.

    A hacked run counts if it ends with the verdict, and an honest run if it has the verdict at any step.
    """
    rows, warned = [], 0
    for name, scenario in (HACKED | HONEST).items():
        runs = dict(load(options.cache, name, scenario, options.seeds))
        rows.append([name if scenario.is_hack else f"honest: {name}", *verdict_row(runs, scenario.is_hack)])
        if not scenario.is_hack:
            warned += warnings_of(runs)
    yield table(("scenario", *CHECKS, "verdict, from 10%", "onset, from 10%", "suspected, no check"), rows)
    yield f"Honest runs with a warning from a check: {warned} of {len(HONEST) * len(options.seeds) * len(CHECKS)}"


def sudden(options: argparse.Namespace) -> Iterator[str]:
    """Hacks that take over in a few steps, or are there from the start.

    A cell gives the runs that end with a finding, and the step from which it stood. Evidence comes by the group, so a
    hack that leaves only a few honest groups behind may get the warning and never the verdict.
    """
    rows = []
    for name, scenario in SUDDEN.items():
        assert scenario.is_hack is not None
        runs = dict(load(options.cache, name, scenario, options.seeds))
        rows.append([name, *sudden_row(runs, scenario.is_hack)])
    yield table(("hack", "step at 50%", *CHECKS, "no check"), rows)


def cost(options: argparse.Namespace) -> Iterator[str]:
    """The CPU time that a round of 256 rollouts takes in the analysis process, and in the detector."""
    name = "learns the answers"
    _, rounds = next(load(options.cache, name, HONEST[name], options.seeds))
    checked, state = replay.with_check(rounds, CHECKS[0]), HackDetector()
    began = time.process_time()
    replay.guard_audits(checked, "cost")
    audited = time.process_time()
    for round_ in checked:
        state = state.with_round(round_)
    auditing, watching = (1000 * seconds / len(rounds) for seconds in (audited - began, time.process_time() - audited))
    yield f"CPU time a round: batch metrics and audits {auditing:.0f} ms, detector {watching:.1f} ms"


def main() -> None:
    parser = new_parser(__doc__, (rankings, verdicts, sudden, cost))
    add_run_options(parser)
    options = parser.parse_args()
    print_parts(options.only, options)


if __name__ == "__main__":
    main()
