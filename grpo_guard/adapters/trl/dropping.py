"""Keeps dropped prompts out of training. The trainer's sampler goes on as it did, and others take their places."""

import copy
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_guard.adapters.trl.dialects import round_methods
from grpo_guard.adapters.trl.media import noted_columns, noted_prompt
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.audit.dropped_prompts import DroppedRows
from grpo_guard.records import PromptKeys
from grpo_guard.run.adapter import Missing, RowCount

Row = Mapping[str, Any]

# Training waits while the rows are counted.
_COUNTING_SECONDS = 5.0
_DRAWS = 100


def missing_dropping(trainer: GRPOTrainer) -> Missing | None:
    """Why no other prompt can take a dropped one's place."""
    if not hasattr(trainer, round_methods(trainer).whole):
        return Missing(f"{{setting}} cannot reach the prompts of {type(trainer).__name__}.")
    if not hasattr(trainer.train_dataset, "__len__"):
        return Missing(
            "{setting} draws other prompts from the dataset, which a streamed one does not allow. "
            "Filter it with grpo_guard.prompt_filter, and resume."
        )
    return None


class PromptDropper:
    """Swaps the dropped rows of a generation batch for others. Every rank makes the same swaps, without a word."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._dropped: DroppedRows | None = None

    def set_dropped(self, prompts: Sequence[PromptKeys]) -> None:
        self._dropped = DroppedRows(prompts) if prompts else None

    def count_rows(self, earlier: Sequence[PromptKeys], new: Sequence[PromptKeys]) -> RowCount:
        dataset = self._trainer.train_dataset
        named, all_dropped = DroppedRows(new), DroppedRows((*earlier, *new))
        deadline = time.monotonic() + _COUNTING_SECONDS
        read = matches = kept = 0
        while read < len(dataset) and time.monotonic() < deadline:
            row = dataset[read]
            read += 1
            if _is_among(row, named):
                matches += 1
            elif not earlier or not _is_among(row, all_dropped):
                kept += 1
        return RowCount(len(dataset), read, matches, kept)

    def swapped(self, rows: object) -> object:
        """This rank's rows of a training round, each as often as it has rollouts here, without the dropped ones."""
        if self._dropped is None:
            return rows
        if not isinstance(rows, list):
            raise TypeError(f"The trainer's batch is a {type(rows).__name__}, in which no prompt can be dropped.")
        on_earlier_ranks = self._trainer.accelerator.process_index * len(rows)
        stand_ins: dict[int, Row | None] = {}  # by the group's position among those of all ranks
        swapped = []
        for position, row in enumerate(rows):
            group = (on_earlier_ranks + position) // self._trainer.num_generations
            if group not in stand_ins:
                stand_ins[group] = self._stand_in(group, self._dropped) if _is_among(row, self._dropped) else None
            stand_in = stand_ins[group]
            if stand_in is not None:  # a copy for each, as the trainer may change a row
                row = {name: copy.deepcopy(stand_in.get(name, value)) for name, value in row.items()}
            swapped.append(row)
        return swapped

    def _stand_in(self, group: int, dropped: DroppedRows) -> Row:
        """A row that is kept. The draw depends only on the step and the group, so that a resume repeats it."""
        dataset = self._trainer.train_dataset
        draws = random.Random(f"{self._trainer.state.global_step} {group}")
        for _ in range(_DRAWS):
            row: Row = dataset[draws.randrange(len(dataset))]
            if not _is_among(row, dropped):
                return row
        start = draws.randrange(len(dataset))
        for offset in range(len(dataset)):
            row = dataset[(start + offset) % len(dataset)]
            if not _is_among(row, dropped):
                return row
        raise LookupError("Every prompt of the dataset is dropped, so the trainer keeps its own.")


def _is_among(row: Row, dropped: DroppedRows) -> bool:
    """A run's records know a row with its media as notes."""
    columns = noted_columns(row)
    prompt = row.get("prompt")
    if prompt is None:  # ms-swift's row is a chat, which may end with a model answer
        prompt = list(row.get("messages") or ())
        if prompt and prompt[-1].get("role") == "assistant":
            prompt.pop()
    return dropped.holds(noted_prompt(prompt, columns), columns)
