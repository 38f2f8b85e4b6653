"""guard_loop(): the same detectors, controller, rollback and report, for a plain training loop."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, SupportsFloat

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.validation import require_count
from grpo_guard.adapters.loop.adapter import LoopAdapter, LoopTrainer, require_protocol
from grpo_guard.adapters.loop.groups import Scores, as_groups
from grpo_guard.config import CALLBACK_SETTINGS, SETTING_NAMES
from grpo_guard.ingest.aliases import parse_row
from grpo_guard.records import LARGEST_REWARD, Round, StepMetrics
from grpo_guard.run.adapter import require_possible, without_uncomputed_kl
from grpo_guard.run.handle import GuardHandle
from grpo_guard.run.settings import prepare_settings
from grpo_guard.run.state import RunStart
from grpo_guard.run.supervisor import Supervisor
from grpo_guard.run.termination import reporting_abrupt_end
from grpo_guard.store.files import prepare_folder


class LoopRun(GuardHandle):
    """The handle of a guarded loop, with the three methods that the loop calls in each step.

    None of them raises for bad data. That is listed in the report as a fault. What they are given is copied at once,
    and secrets in it are masked before it is stored.

    A loop takes every command but a reward's weight and `drop-prompts`, since it computes its own advantages and
    chooses its own prompts.
    """

    def __init__(self, trainer: LoopTrainer, adapter: LoopAdapter, supervisor: Supervisor, max_steps: int) -> None:
        super().__init__(lambda: supervisor)
        self._trainer = trainer
        self._adapter = adapter
        self._supervisor = supervisor
        self._max_steps = max_steps
        self._grad_norm: float | None = None
        self._step_began = time.perf_counter()

    def rollouts(
        self,
        prompts: Sequence[object],
        completions: Sequence[Sequence[object]],
        rewards: Scores | Mapping[str, Scores],
        *,
        lengths: Sequence[Sequence[int]] | None = None,
        truncated: Sequence[Sequence[bool]] | None = None,
    ) -> None:
        """Hand over one generation round. Arrays and tensors may stand for lists.

        Args:
            prompts: One for each group, as text or chat messages.
            completions: A list for each group.
            rewards: A list for each group, with None for a rollout that was not scored. Or a dict of such lists by
                reward function, which are summed.
            lengths: The completions' lengths in tokens, as a list for each group.
            truncated: Whether each completion was cut off at the limit, as a list for each group.
        """
        with self._supervisor.faults.shield("capturing rollouts"):
            groups = as_groups(prompts, completions, rewards, lengths, truncated)
            self._supervisor.on_round(Round(0, self._trainer.step + 1, "train", groups))

    def may_update(self, grad_norm: SupportsFloat) -> bool:
        """Ask before the optimizer's step whether to take it.

        Args:
            grad_norm: The norm of the gradients before clipping, as `clip_grad_norm_` returns it.

        Returns:
            False if the step must be skipped, since the gradients are not finite.
        """
        veto = self._adapter.veto
        veto.usable = True
        veto.refused = False
        with self._supervisor.faults.shield("checking the gradients"):
            self._grad_norm = float(grad_norm)
            # As with a reward, the square of a larger one overflows float32.
            veto.usable = abs(self._grad_norm) < LARGEST_REWARD
        self._supervisor.before_update(self._trainer.step + 1)
        return not veto.refused

    def end_step(self, metrics: Mapping[str, object] | None = None, **more: object) -> None:
        """Call when `trainer.step` has advanced. The guard may now set beta, roll back, stop, or save.

        Args:
            metrics: The step's numbers or tensors, under names such as `kl`, `entropy`, `loss`, `clip_ratio` and
                `held_out`. A loop that does not call `rollouts` passes `reward` too. A `kl` of 0 while beta is 0
                counts as not computed.
            **more: The same, as keywords.
        """
        trainer = self._trainer
        supervisor = self._supervisor
        now = time.perf_counter()
        logged = {"learning_rate": trainer.learning_rate, "grad_norm": self._grad_norm}
        row = StepMetrics(trainer.step)
        with supervisor.faults.shield("reading a step's metrics"):
            logged |= to_plain({**(metrics or {}), **more})
            row = parse_row(trainer.step, logged, beta=trainer.beta, seconds={"whole": now - self._step_began})
            row = without_uncomputed_kl(row)
        self._grad_norm = None
        self._step_began = now

        row = supervisor.after_step(row)
        shares = supervisor.behavior_shares(is_last=trainer.step == self._max_steps)
        supervisor.on_log(trainer.step, _rollout_means(row) | logged | supervisor.own_metrics(trainer.beta) | shares)
        if self._adapter.checkpoints.is_due():
            with supervisor.faults.shield("saving a checkpoint"):
                checkpoint = self._adapter.checkpoints.save(supervisor.before_save, supervisor.after_save)
                supervisor.on_checkpoint(checkpoint)


@contextmanager
def guard_loop(
    trainer: LoopTrainer,
    *,
    max_steps: int,
    output_dir: str | os.PathLike[str] = "checkpoints",
    save_every: int = 0,
    resume_from: str | os.PathLike[str] | None = None,
    run_name: str | None = None,
    **settings: Any,
) -> Iterator[LoopRun]:
    """Guard a training loop of your own, for as long as the `with` block lasts. Wrong settings raise at its start.

    It imports no torch, and serves one process. The guard sees neither the loop's model nor its tokens, so of the
    faults in a set-up it finds only those that the numbers and the text show.

    Args:
        trainer: Has `step`, `learning_rate`, `beta` and `stop()`. To save or resume it also needs `save(folder)` and
            `load(folder)`. docs/how-to/own-loop.md says what each must do.
        max_steps: The planned length of the run.
        output_dir: Where the checkpoints go, as `checkpoint-<step>`.
        save_every: The steps between checkpoints, or 0 for none. The newest two are kept, and those that a rollback
            may need. An earlier attempt's checkpoint of the same step is renamed, not replaced.
        resume_from: A checkpoint. The guard loads it, and goes on in the run folder that it names.
        run_name: What `grpo-guard compare` calls the run.
        **settings: Those of `guard()`, except `checks`, `group_by`, `evaluate`, `keep_best`, `early_stopping` and
            `rollback="memory"`.

    Yields:
        The handle. In each step call its `rollouts`, `may_update` and `end_step`.
    """
    _require_loop_settings(settings)
    guard_settings = prepare_settings(**settings)
    require_count("max_steps", max_steps, at_least=1)
    require_count("save_every", save_every)
    require_protocol(trainer, saves=bool(save_every or resume_from))
    output = Path(output_dir).expanduser().absolute()
    adapter = LoopAdapter(trainer, output, save_every=save_every, max_steps=max_steps)
    require_possible(guard_settings, adapter.capabilities)
    prepare_folder(guard_settings.reports_dir)
    if save_every:
        prepare_folder(output)

    # As the user set them, which a checkpoint overwrites.
    beta = trainer.beta
    learning_rate = trainer.learning_rate
    checkpoint = None
    if resume_from:
        checkpoint = Path(resume_from).expanduser().absolute()
        trainer.load(checkpoint)
    sections: dict[str, dict[str, object]] = {
        "run": {"trainer": type(trainer).__name__},
        "config": {"beta": beta, "learning_rate": learning_rate, "max_steps": max_steps},
    }
    if run_name is not None:
        sections["config"]["run_name"] = str(run_name)
    supervisor = Supervisor(adapter, guard_settings)
    start = RunStart(trainer.step, max_steps, beta, learning_rate, output, checkpoint, sections)
    supervisor.begin(replace(start, restored_learning_rate=trainer.learning_rate))
    with reporting_abrupt_end(supervisor.end):
        yield LoopRun(trainer, adapter, supervisor, max_steps)
    reason = "The loop ended before max_steps." if trainer.step < max_steps else None
    supervisor.end("finished", reason)


def _require_loop_settings(names: Iterable[str]) -> None:
    """Raise TypeError for a keyword that `guard_loop` does not take."""
    for name in names:
        if name in CALLBACK_SETTINGS:
            raise TypeError(
                f"{name} is a callback of a transformers Trainer, so it works with guard() only. "
                "A loop passes its held-out score to end_step, as held_out."
            )
        if name not in SETTING_NAMES:
            close = get_close_matches(name, SETTING_NAMES, 1)
            advice = f"Did you mean {close[0]}?" if close else "It takes the settings of guard()."
            raise TypeError(f"guard_loop has no setting {name!r}. {advice}")


def _rollout_means(row: StepMetrics) -> dict[str, float]:
    """What a trainer would log of a step's rollouts, as far as it is known."""
    means = {"reward": row.reward, "length": row.length, "tied_share": row.tied_share}
    return {name: mean for name, mean in means.items() if mean is not None}
