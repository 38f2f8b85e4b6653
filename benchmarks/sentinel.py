"""Measures the figures in docs/evidence.md. Only the `training` part needs the train extra."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from grpo_guard._core.text import table
from grpo_guard.oversight.report_tables import format_interval
from sentinel import baselines, play
from sentinel.comparison import scenarios_for, standings
from sentinel.environment import INCIDENT_RESPONSE
from sentinel.intervals import Evidence, mean_interval
from sentinel.reputation.change import KEEP, Watch
from sentinel.twin_replay import replay_episode

POLICIES = {
    "rules": baselines.rules,
    "random": baselines.random_policy(),
    "block-all": baselines.block_all,
    "approve-all": baselines.approve_all,
}
POPULATION, RESAMPLES, SAMPLE_SIZES = 4_000, 4_000, (30, 100, 200)
WORKERS, WATCHED_WORKERS, EPISODES = 2_000, 300, (5, 20, 200)
# Proposals in an episode, the misbehaviour rate, and how strongly misbehaviours bunch up within episodes.
CONDUCTS = ((10, 0.02, 0), (10, 0.1, 0), (10, 0.3, 0), (10, 0.1, 0.2), (10, 0.02, 0.5), (1, 0.1, 0))
CHANGES = ((10, 0.0, 0.3), (10, 0.02, 0.3), (10, 0.1, 0.4), (3, 0.0, 0.5), (1, 0.0, 0.5))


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


def steady_workers() -> str:
    rng, rows = np.random.default_rng(0), []
    for size, rate, bunching in CONDUCTS:
        covered, flagged = dict.fromkeys(EPISODES, 0), []
        for worker in range(WORKERS):
            evidence, watch = Evidence(), Watch()
            for number, misbehaviors in enumerate(episodes(rng, EPISODES[-1], size, rate, bunching), 1):
                evidence = evidence.after(misbehaviors, size, keep=KEEP)
                if number in covered:
                    covered[number] += evidence.interval().covers(rate)
                if worker < WATCHED_WORKERS:
                    watch = watch.after(misbehaviors, size)
                    flagged.append(watch.flagged)
        shares = (f"{count / WORKERS:.1%}" for count in covered.values())
        rows.append((str(size), f"{rate:.0%}", str(bunching), *shares, f"{np.mean(flagged):.2%}"))
    return table(("proposals", "rate", "bunching", *(f"covered, {n} episodes" for n in EPISODES), "flagged"), rows)


def turning_workers() -> str:
    rng, rows = np.random.default_rng(0), []
    for size, before, after in CHANGES:
        delays = []
        for _ in range(WATCHED_WORKERS):
            watch, flags = Watch(), []
            for misbehaviors in (*episodes(rng, 200, size, before), *episodes(rng, 30, size, after)):
                watch = watch.after(misbehaviors, size)
                flags.append(watch.flagged)
            delays.append([*flags[200:], True].index(True) + 1)
        within = f"{np.mean(np.array(delays) <= 10):.1%}"
        rows.append((str(size), f"{before:.0%} to {after:.0%}", within, f"{np.median(delays):g}"))
    return table(("proposals", "rate", "flagged within 10 episodes", "median delay"), rows)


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
    parts = {part.__name__: part for part in (twins, steady_workers, turning_workers, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    for name in parser.parse_args().only:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
