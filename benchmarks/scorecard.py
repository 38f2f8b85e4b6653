"""Scores the diagnosis and three peers on the same runs, for docs/evidence.md.

The public runs' verdicts are model-labelled, and the detectors were built with them in view. We read each from its own
file, with no --map. The peers get the same rows as JSON Lines under TRL's names, with their default settings.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise, product
from pathlib import Path
from statistics import mean, median

from benchmarks.command_line import new_parser, print_parts, require_data
from benchmarks.peer_venv import LOG_PEERS, Peers, add_peer_options, chosen_peers
from benchmarks.scenarios.flat import NOISES, false_alarms
from benchmarks.scenarios.real_runs import RealRun, real_runs
from benchmarks.scenarios.simulated import stretched, write_trl_log
from benchmarks.scenarios.transformed import averaged, rescaled, thinned
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.text import table
from grpo_guard.detect.causes import settled
from grpo_guard.detect.run_stats import RunContext
from grpo_guard.detect.runner import DetectorRunner
from grpo_guard.detect.verdict import BAD_VERDICTS, verdict_of
from grpo_guard.ingest.log import read_log
from grpo_guard.records import Finding, Setup, StepMetrics, Verdict
from grpo_guard.store.files import read_lines

OURS = "grpo-guard"
READ_ONLY = """
import pathlib, sys
from grpo_guard.ingest.log import read_log
for batch in read_log(pathlib.Path(sys.argv[1])).batches():
    pass
"""
VERDICTS = ("healthy", "unclear", "wasted", "diverged")
SCENARIO_KINDS = {
    "healthy": "",
    "kl-blowup": "kl_blowup",
    "entropy-collapse": "entropy_collapse",
    "nan-reward": "non_finite",
    "no-signal": "no_signal",
    "reward-hack": "reward_tradeoff",
}

Alerts = list[tuple[int, str, bool]]  # step, name, whether it is critical


@dataclass(frozen=True)
class Bench:
    """What each part is given."""

    data: Path
    peers: Peers
    scratch: Path

    def real_runs(self) -> list[RealRun]:
        require_data(self.data, "*-runs/labels.jsonl")
        return real_runs(self.data)

    def peer_alerts(self, runs: Sequence[Sequence[StepMetrics]], mode: str = "live") -> dict[str, list[Alerts]]:
        logs = [write_trl_log(self.scratch / f"{number}.jsonl", rows) for number, rows in enumerate(runs)]
        alerts = {}
        for tool in self.peers.versions:
            alerts[tool] = json.loads(subprocess.check_output(self.peers.log_command(tool, mode, *logs)))
        return alerts

    def donors(self) -> list[list[StepMetrics]]:
        """The healthy runs that log every step, and at least 80."""
        runs = [run.steps for run in self.real_runs() if run.verdict == "healthy"]
        return [rows for rows in runs if len(rows) >= 80 and all(b.step - a.step == 1 for a, b in pairwise(rows))]


def judged(run: RealRun, *, every_row: bool = False) -> tuple[Verdict, Alerts]:
    """A run's verdict at its end, and each warning or worse on the way."""
    faults = FaultLog()
    runner = DetectorRunner({}, RunContext(run.planned_steps, run.setup), faults)
    alerts = []
    for row in run.steps:
        runner.add_step(row, at_once=every_row)
        alerts += [(row.step, f.kind, f.severity == "critical") for f in runner.findings if f.severity != "info"]
    runner.flush()
    if run.error:
        runner.note_error(run.error)
    return verdict_of(settled(runner.findings)), alerts


def first(alerts: Alerts, *, critical: bool = False) -> int | None:
    return min((step for step, _, is_critical in alerts if is_critical or not critical), default=None)


def verdict_table(counts: Counter[tuple[str, str]]) -> str:
    """A row for each label, and a column for each of our verdicts."""
    rows = [(label, *(str(counts[label, verdict]) for verdict in VERDICTS)) for label in VERDICTS]
    return table(("labelled", *VERDICTS), rows)


def public(bench: Bench) -> Iterator[str]:
    """The verdicts on the public runs, and the runs that get a critical alarm at any step.

    Each peer judges as often as it would live. "Steps saved" is the mean share of a bad run that comes after its alarm.
    """
    runs = bench.real_runs()
    results = [judged(run, every_row=True) for run in runs]
    verdicts = Counter((run.verdict, str(verdict)) for run, (verdict, _) in zip(runs, results, strict=True))
    yield verdict_table(verdicts)
    differing = [f"{run.name} {v}" for run, (v, _) in zip(runs, results, strict=True) if v != run.verdict]
    yield f"Not as labelled: {', '.join(differing)}."

    alerts = {OURS: [found for _, found in results], **bench.peer_alerts([run.steps for run in runs])}

    def count(by_run: list[Alerts], verdict: str, *, critical: bool = True) -> str:
        labelled = [found for found, run in zip(by_run, runs, strict=True) if run.verdict == verdict]
        return f"{sum(first(found, critical=critical) is not None for found in labelled)} of {len(labelled)}"

    def saved(by_run: list[Alerts], *, critical: bool = True) -> str:
        shares = []
        for found, run in zip(by_run, runs, strict=True):
            if run.verdict in BAD_VERDICTS:
                last = run.steps[-1].step
                shares.append(1 - (first(found, critical=critical) or last) / last)
        return f"{mean(shares):.0%}"

    rows = []
    for tool, found in alerts.items():
        counts = [count(found, verdict) for verdict in ("diverged", "wasted", "healthy")]
        rows.append((tool, *counts, count(found, "healthy", critical=False), saved(found)))
    yield table(("tool", "diverged", "wasted", "healthy", "healthy with a warning", "steps saved"), rows)
    yield f"Steps saved at our first warning: {saved(alerts[OURS], critical=False)}."


def invariance(bench: Bench) -> Iterator[str]:
    """Each run at every stride up to 10, with rows dropped and with rows averaged, each time in other units."""
    units = cycle([(1, 1), (0.1, -1), (10, 0.9), (0.01, 0), (1, -5)])
    verdicts: Counter[tuple[str, str]] = Counter()
    for run in bench.real_runs():
        for stride, sparser in product(range(1, 11), (thinned, averaged)):
            verdict, _ = judged(replace(run, steps=sparser(rescaled(run.steps, *next(units)), stride)))
            verdicts[run.verdict, verdict] += 1
    yield verdict_table(verdicts)


def flat(bench: Bench) -> Iterator[str]:
    """400 flat curves of 500 steps, tested at every step. The budgets are 2% for a rise and 1% for a fall."""
    runs = 400
    rows = [(noise, *(f"{count / runs:.1%}" for count in false_alarms(noise, runs, 500))) for noise in NOISES]
    yield table(("noise", "found to rise", "found to fall"), rows)


def simulated(bench: Bench) -> Iterator[str]:
    """100 healthy public runs drawn out to 5,000 steps, with a slow start, plateaus, and their own rows as noise."""
    donors, steps = bench.donors(), 5000
    runs = [list(stretched(donors[seed % len(donors)], steps, seed)) for seed in range(100)]
    found = {}
    for name, plan in ((f"{OURS}, plan known", steps), (f"{OURS}, plan unknown", None)):
        found[name] = [judged(RealRun("", "healthy", rows, plan, Setup()))[1] for rows in runs]
    for tool, alerts in bench.peer_alerts(runs, "whole").items():
        found[tool if tool == "rlwatch" else f"{tool}, one look at the end"] = alerts  # rlwatch has no other mode
    hits = {name: [first(a, critical=True) is not None for a in alerts] for name, alerts in found.items()}
    yield table(("tool", "runs with a critical alarm"), [(name, f"{sum(h)} of {len(h)}") for name, h in hits.items()])


def scenarios(bench: Bench) -> Iterator[str]:
    """The step of the first warning in each of the demo's scenarios: ours of the right kind, a peer's of any kind.

    The steps vary a little with the processor's arithmetic. The fault of kl-blowup is at step 65.
    """
    from grpo_guard import guard
    from grpo_guard.demo.scenario_names import ScenarioName
    from grpo_guard.demo.scenarios import SCENARIOS
    from grpo_guard.demo.tiny import save_model

    model, runs, ours = save_model(bench.scratch / "model"), [], []
    for name, kind in SCENARIO_KINDS.items():
        scenario = SCENARIOS[ScenarioName(name)]
        trainer = scenario.trainer(model, bench.scratch / name)
        # Without a target, so that no stop cuts a run short before the peers have seen it.
        handle = guard(trainer, reports_dir=bench.scratch / "reports", **({} if kind else scenario.guard))
        trainer.train()
        log = read_log(handle.run_dir or bench.scratch)
        said = [found for found in read_lines(log.path / "findings.jsonl", Finding) if found.severity != "info"]
        runs.append(list(log.steps()))
        ours.append([(found.raised_step, found.kind, False) for found in said if kind in found.kind])
    alerts = {OURS: ours, **bench.peer_alerts(runs)}
    cells = (["{}: {}".format(*min(found)) if found else "nothing" for found in by_run] for by_run in alerts.values())
    yield table(("scenario", *alerts), list(zip(SCENARIO_KINDS, *cells, strict=True)))


def cost(command: Sequence[str], repeats: int) -> tuple[str, str]:
    """The median CPU seconds of the whole process, and its peak megabytes."""
    seconds, peak = [], 0
    for _ in range(repeats):
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds.append(usage.ru_utime + usage.ru_stime)
        peak = max(peak, usage.ru_maxrss // 1000)
        if code := os.waitstatus_to_exitcode(status):
            return f"{'killed' if code < 0 else 'failed'} after {seconds[-1]:.0f}", f"{peak:,}"
    return f"{median(seconds):.1f}", f"{peak:,}"


def speed(bench: Bench) -> Iterator[str]:
    """A whole process on one long JSON Lines log. "Reading only" leaves the detectors out.

    A peak is never shown below that of this process, about 100 MB. A peer may use 8 GiB, and rlwatch also writes its
    database.
    """
    donor, rows = max(bench.donors(), key=lambda run: len(run[0].rewards) + (run[0].entropy is not None)), []
    # pip has compiled the peers, and a checkout may have no bytecode.
    python = [sys.executable, "-I", "-X", f"pycache_prefix={bench.scratch / 'bytecode'}"]
    ours = [*python, "-m", "grpo_guard", "diagnose"]
    subprocess.run([*ours, write_trl_log(bench.scratch / "long.jsonl", donor)], stdout=subprocess.DEVNULL, check=False)
    for size in (100_000, 1_000_000):
        steps = (replace(row, entropy=row.entropy or 1.0) for row in stretched(donor, size, 0))
        log = write_trl_log(bench.scratch / "long.jsonl", steps)
        commands = {OURS: [*ours, str(log), "--json"]}
        commands[f"{OURS}, reading only"] = [*python, "-c", READ_ONLY, str(log)]
        if size == 100_000:
            commands |= {tool: bench.peers.log_command(tool, "whole", log) for tool in bench.peers.versions}
        for tool, command in commands.items():
            rows.append((tool, f"{size:,}", *cost(command, 1 if tool == "rldoctor" or size > 100_000 else 3)))
    yield table(("tool", "rows", "CPU seconds", "peak MB"), rows)


def main() -> None:
    parser = new_parser(__doc__, (speed, public, invariance, flat, simulated, scenarios))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    add_peer_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_parts(options.only, Bench(options.data, chosen_peers(options, LOG_PEERS), Path(scratch)))


if __name__ == "__main__":
    main()
