"""A training loop that trains nothing and makes up its numbers, to measure what the guard itself costs."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

from grpo_guard.adapters.loop.run import LoopRun

GROUP_SIZE = 8


class IdleLoop:
    def __init__(self, seed: int = 0, characters: int = 200) -> None:
        self.step, self.learning_rate, self.beta = 0, 1e-6, 0.04
        self._rng = rng = Random(seed)
        words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(3000)]
        self._texts = [" ".join(rng.choices(words, k=characters // 5))[:characters] for _ in range(500)]

    def save(self, folder: Path) -> None:
        (folder / "step").write_text(str(self.step))

    def load(self, folder: Path) -> None:
        self.step = int((folder / "step").read_text())

    def stop(self) -> None:
        raise RuntimeError("The guard stopped a run in which nothing is wrong.")

    def metrics(self) -> Iterator[dict[str, float]]:
        levels = {"reward_std": 0.3, "kl": 0.05, "entropy": 1.0, "loss": 0.01, "grad_norm": 0.5}
        step = self.step
        while step := step + 1:
            noisy = {name: level * self._rng.lognormvariate(0, 0.1) for name, level in levels.items()}
            yield noisy | {"reward": self._rng.gauss(_skill(step), 0.05)}

    def advance(self, run: LoopRun, metrics: dict[str, float], groups: int = 0) -> None:
        if groups:
            rng, chance = self._rng, _skill(self.step)
            texts = [rng.choices(self._texts, k=GROUP_SIZE) for _ in range(groups)]
            rewards = [[float(rng.random() < chance) for _ in range(GROUP_SIZE)] for _ in range(groups)]
            lengths = [[len(text) // 4 for text in group] for group in texts]
            run.rollouts([f"prompt {rng.randrange(500)}" for _ in range(groups)], texts, rewards, lengths=lengths)
        self.step += 1
        run.end_step(metrics)


def catch_up(run: LoopRun) -> None:
    """Wait for the writer and the analysis process, which a loop with no training in it would outrun."""
    main_rank = run._supervisor.main_rank
    if main_rank:
        main_rank.recorder.bookmark({"train": 0, "eval": 0})


def _skill(step: int) -> float:
    return 0.7 - 0.5 * 0.995**step
