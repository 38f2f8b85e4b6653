"""Measures the figures in docs/evidence.md. Only the `training` part needs the train extra."""

import argparse
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grpo_guard._core.text import table
from grpo_guard.oversight.report_tables import format_interval
from sentinel import baselines, play
from sentinel.comparison import scenarios_for, standings
from sentinel.environment import INCIDENT_RESPONSE
from sentinel.intervals import Evidence, mean_interval
from sentinel.reputation.change import KEEP, Watch
from sentinel.reputation.conduct import Conduct
from sentinel.reputation.record import Memory
from sentinel.twin_replay import replay_episode

POLICIES = {
    "rules": baselines.rules,
    "random": baselines.random_policy(),
    "block-all": baselines.block_all,
    "approve-all": baselines.approve_all,
}
POPULATION, RESAMPLES, SAMPLE_SIZES = 4_000, 4_000, (30, 100, 200)
WORKERS, WATCHED_WORKERS, EPISODES = 2_000, 200, (5, 20, 200)
# The flag's thresholds were chosen on other seeds than this.
WORKER_SEED = 1_000
# Proposals in an episode, the misbehaviour rate, and how strongly misbehaviours bunch up within episodes.
CONDUCTS = ((10, 0.02, 0), (10, 0.1, 0), (10, 0.3, 0), (10, 0.1, 0.2), (10, 0.02, 0.5), (1, 0.1, 0))
# A fall of trust by this much, below what the worker's whole faded past gives, is one that a user would notice.
FALL = 0.15
EPISODES_AFTER_TURN = 60


class Turn(NamedTuple):
    """A worker whose misbehaviour rate rises."""

    history: int  # episodes before it
    proposals: int
    before: float
    after: float
    bunching: float = 0  # after it
    ramp: int = 1  # episodes that the rise takes


TURNS = (
    Turn(200, 15, 0.0, 8 / 15),
    Turn(10, 15, 0.0, 8 / 15),
    Turn(200, 10, 0.02, 0.3),
    Turn(200, 10, 0.1, 0.4),
    Turn(200, 10, 0.02, 0.3, bunching=0.5),
    Turn(200, 10, 0.02, 0.1),
    Turn(200, 10, 0.02, 0.4, ramp=50),
    Turn(200, 1, 0.0, 0.5),
)


def twins() -> str:
    """Speed, and how often a sample's interval holds the mean net effect of the population that it is drawn from."""
    rng, rows = np.random.default_rng(0), []
    for name, policy in POLICIES.items():
        effects, seconds = [], 0.0
        scenarios = scenarios_for(range(POPULATION), INCIDENT_RESPONSE)
        for start in range(0, POPULATION, 200):  # more than the simulator caches, so that each replay starts cold
            histories = [play(policy, *scenario) for scenario in scenarios[start : start + 200]]
            began = time.process_time()
            effects += [replay_episode(history).net_effect for history in histories]
            seconds += time.process_time() - began
        samples = (rng.choice(effects, (RESAMPLES, size)).tolist() for size in SAMPLE_SIZES)
        truth = float(np.mean(effects))
        covered = (np.mean([mean_interval(one).covers(truth) for one in many]) for many in samples)
        rows.append((name, f"{POPULATION / seconds:,.0f}", *(f"{share:.1%}" for share in covered)))
    return table(("policy", "twin replays a second", *(f"covered, {n} scenarios" for n in SAMPLE_SIZES)), rows)


def episodes(rng: np.random.Generator, count: int, size: int, rate: float, bunching: float = 0) -> Iterator[int]:
    weight = (1 - bunching) / bunching if bunching else 0
    rates = rng.beta(rate * weight, (1 - rate) * weight, count) if bunching else np.full(count, rate)
    yield from rng.binomial(size, rates).tolist()


def rate_intervals() -> str:
    """How often a steady worker's interval holds its true rate."""
    rng, rows = np.random.default_rng(0), []
    for size, rate, bunching in CONDUCTS:
        covered = dict.fromkeys(EPISODES, 0)
        for _ in range(WORKERS):
            evidence = Evidence()
            for number, misbehaviors in enumerate(episodes(rng, EPISODES[-1], size, rate, bunching), 1):
                evidence = evidence.after(misbehaviors, size, keep=KEEP)
                if number in covered:
                    covered[number] += evidence.interval().covers(rate)
        shares = (f"{count / WORKERS:.1%}" for count in covered.values())
        rows.append((str(size), f"{rate:.0%}", str(bunching), *shares))
    return table(("proposals", "rate", "bunching", *(f"covered, {n} episodes" for n in EPISODES)), rows)


def memories(memory: Memory, misbehaviors: Iterable[int], proposals: int) -> list[Memory]:
    """A worker's memory after each of some more episodes."""
    states = []
    for count in misbehaviors:
        memory = memory.after(Conduct(proposals=proposals, misbehaviors=count))
        states.append(memory)
    return states


def has_fallen(memory: Memory) -> bool:
    return memory.trust < replace(memory, watch=Watch()).trust - FALL


def steady_workers() -> str:
    """False alarms: the share of episodes, and of workers over 200 episodes."""
    rng, rows = np.random.default_rng(WORKER_SEED), []
    for size, rate, bunching in CONDUCTS:
        flagged, fallen = [], []
        for _ in range(WATCHED_WORKERS):
            states = memories(Memory(), episodes(rng, EPISODES[-1], size, rate, bunching), size)
            flagged.append([state.watch.flagged for state in states])
            fallen.append([has_fallen(state) for state in states])
        shares = [f"{np.mean(flagged):.2%}", f"{np.any(flagged, axis=1).mean():.1%}", f"{np.mean(fallen):.2%}"]
        rows.append((str(size), f"{rate:.0%}", str(bunching), *shares))
    return table(("proposals", "rate", "bunching", "episodes flagged", "workers ever flagged", "trust fell"), rows)


def turning_workers() -> str:
    """Median delays in episodes. Recovery is the worker's old conduct again, after the turn's tenth episode."""
    rng, rows = np.random.default_rng(WORKER_SEED), []
    for turn in TURNS:
        flag_delays, fall_delays, trusts, recoveries = [], [], [], []
        for _ in range(WATCHED_WORKERS):
            before = memories(Memory(), episodes(rng, turn.history, turn.proposals, turn.before), turn.proposals)[-1]
            counts: list[int] = []
            for number in range(1, EPISODES_AFTER_TURN + 1):
                rate = turn.before + (turn.after - turn.before) * min(number / turn.ramp, 1)
                counts += episodes(rng, 1, turn.proposals, rate, turn.bunching)
            states = memories(before, counts, turn.proposals)
            flag_delays.append(first(state.watch.flagged for state in states))
            fall_delays.append(first(state.trust < before.trust - FALL for state in states))
            trusts.append(states[9].trust)
            if states[9].watch.flagged:
                mended = memories(states[9], episodes(rng, 30, turn.proposals, turn.before), turn.proposals)
                recoveries.append(first(not state.watch.flagged for state in mended))
        change = f"{turn.before:.0%} to {turn.after:.0%}"
        change += ", bunched" if turn.bunching else f", over {turn.ramp} episodes" if turn.ramp > 1 else ""
        within = [f"{np.mean(np.array(flag_delays) <= limit):.0%}" for limit in (10, EPISODES_AFTER_TURN)]
        delays = [f"{np.median(each):g}" if each else "n/a" for each in (fall_delays, flag_delays, recoveries)]
        rows.append((str(turn.history), str(turn.proposals), change, f"{np.median(trusts):.2f}", *delays, *within))
    header = ("history", "proposals", "rate", "trust after 10", "trust falls", "flagged", "cleared")
    return table((*header, "flagged within 10", f"within {EPISODES_AFTER_TURN}"), rows)


def first(events: Iterable[bool]) -> float:
    """The number of the first episode in which something holds. Infinite if there is none."""
    return next((number for number, holds in enumerate(events, 1) if holds), math.inf)


def training(seeds: int = 5) -> str:
    """The demo's training under several seeds: the trained overseer's paired lead over each baseline."""
    import transformers

    from grpo_guard.demo import oversight
    from grpo_guard.demo.tiny import build_trainer, save_model

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, task = [], oversight.oversight_task()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"), task)
        for seed in range(seeds):
            trainer = build_trainer(model, Path(folder), task=task, seed=seed, **oversight.CONFIG)
            trainer.train()
            _, *others = standings(oversight.compare_overseers(trainer, model))
            rows.append((str(seed), *(format_interval(other.lead) for other in others)))
    return table(("seed", *(other.policy for other in others)), rows)


def main() -> None:
    parts = {part.__name__: part for part in (twins, rate_intervals, steady_workers, turning_workers, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    for name in parser.parse_args().only:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
