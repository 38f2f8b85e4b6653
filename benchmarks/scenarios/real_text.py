"""Rounds of real completions at any size, for a loop that trains nothing."""

import gzip
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.command_line import require_data
from benchmarks.scenarios.idle_loop import GROUP_SIZE, IdleLoop
from grpo_guard.adapters.loop.run import LoopRun

DUMPS = "*.jsonl.gz"
PROMPTS = 20_000
PROMPT_CHARACTERS = 300


class RealText:
    """The completions of the public dumps, end to end and cut into pieces.

    A piece comes again only after all the others, which is some megabytes later, so no compressed page holds it twice.
    """

    def __init__(self, dumps: Path) -> None:
        completions = []
        for path in require_data(dumps, DUMPS):
            with gzip.open(path) as file:
                completions += [json.loads(line)["completion"] for line in file]
        self.whole = "\n".join(dict.fromkeys(completions))
        self._position = 0
        self._rng = Random(0)

    def piece(self, characters: int) -> str:
        if self._position + characters > len(self.whole):
            self._position = self._rng.randrange(characters)
        self._position += characters
        return self.whole[self._position - characters : self._position]

    def round(self, rollouts: int, characters: int) -> dict[str, Any]:
        """The arguments of `run.rollouts`, with two reward functions."""
        rng = self._rng
        numbers = [rng.randrange(PROMPTS) for _ in range(rollouts // GROUP_SIZE)]
        right = [[float(rng.random() < number % 5 / 4) for _ in range(GROUP_SIZE)] for number in numbers]
        return {
            "prompts": [
                f"{number} {self.whole[number * 100 : number * 100 + PROMPT_CHARACTERS]}" for number in numbers
            ],
            "completions": [[self.piece(characters) for _ in range(GROUP_SIZE)] for _ in numbers],
            "rewards": {"right": right, "format": [[float(rng.random() < 0.97) for _ in row] for row in right]},
            "lengths": [[characters // 4 + rng.randrange(100) for _ in row] for row in right],
        }


def groups_of(round_: Mapping[str, Any]) -> Iterator[tuple[str, list[str], list[float]]]:
    """The prompt, the completions and their first reward, for each group of a `RealText.round`."""
    return zip(round_["prompts"], round_["completions"], round_["rewards"]["right"], strict=True)


def take_step(loop: IdleLoop, run: LoopRun, round_: dict[str, Any]) -> None:
    run.rollouts(**round_)
    loop.step += 1
    run.end_step(kl=0.05, entropy=1.0, loss=0.01)
