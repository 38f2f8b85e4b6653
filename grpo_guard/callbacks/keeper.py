"""BestCheckpointKeeper: keeps the best checkpoints of a run, and points at the best and the newest."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from grpo_guard._core.validation import require_choice, require_count
from grpo_guard.adapters.trl.protocols import TrainerControl, TrainerState, TrainingArguments
from grpo_guard.callbacks import checkpoint_metadata as metadata
from grpo_guard.callbacks.base import TRAINING_METRICS, MetricCallback, from_main_rank
from grpo_guard.records import is_finite
from grpo_guard.stats.metrics import lower_is_better
from grpo_guard.store.checkpoints import (
    CheckpointStore,
    ancestor_state,
    finished_checkpoints,
    point,
    require_symbolic_links,
)
from grpo_guard.store.files import prepare_folder

BEST = "best"
LATEST = "latest"
BYTES_A_PARAMETER = 16  # a float32 weight and Adam's two moments, with a third to spare


@dataclass
class _Progress:
    """What the keeper knows of one call of `train()`. Only the main rank's is filled in."""

    first_step: int = 0  # above 0 after a resume
    adopted: bool = False  # whether the checkpoints from before `first_step` have been taken over
    scores: dict[int, float | None] = field(default_factory=dict)  # of this run's checkpoints, by step
    requested: set[int] = field(default_factory=set)  # saves that the trainer would not have made
    marked_undone: set[int] = field(default_factory=set)
    logged_step: int | None = None  # of the metric's newest value
    logged_value: float | None = None


class BestCheckpointKeeper(MetricCallback):
    """Keeps the best checkpoints by a logged metric, with the links `out_dir/best` and `out_dir/latest`.

    A finished run leaves the `keep` best and the newest. An eval score that ranks among the best gets a checkpoint even
    between save steps, or with `save_strategy="no"`, if the disk has room. Each checkpoint gets a `metadata.json`. Only
    the main rank touches files, so nodes need a shared disk.

    It never removes a checkpoint without a finite score, an unfinished one, another run's, the one that
    `load_best_model_at_end` needs, or the one that the guard's report says to resume from. While a guarded run trains,
    it also spares those that a rollback may need. `save_total_limit` still applies to the trainer's own folder, so with
    it the best are hard-linked into `kept/`.

    A new run in the same `out_dir`, or a resume from an earlier step, moves the kept checkpoints that are not its own
    to `earlier-<time>/`. It refuses to run inside `hyperparameter_search`.

    Args:
        out_dir: The trainer's `output_dir`, where it then removes the other scored checkpoints but the newest. Or a
            folder of its own, which leaves the trainer's checkpoints alone. It must allow symbolic links.
        metric: A name in the trainer's logs; `solved` also finds `eval_solved`. A checkpoint's score is the value
            logged at its step.
        keep: How many of the best to keep. Of two equal scores, the earlier stays.
        minimize: Whether lower is better. By default it is for the name of a cost, such as `eval_ppl` or
            `eval_error_rate`. Set it yourself for any other cost, such as a latency or a toxicity score.
    """

    def __init__(
        self, out_dir: str | os.PathLike[str], metric: str, keep: int = 3, minimize: bool | None = None
    ) -> None:
        super().__init__(metric)
        require_count("keep", keep, at_least=1)
        require_choice("minimize", minimize, (True, False, None))
        self.out_dir = Path(out_dir).expanduser().resolve()
        self.keep = keep
        self.minimize = lower_is_better(metric) if minimize is None else minimize
        self._store = CheckpointStore(self.out_dir)
        self._progress = _Progress()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if control.should_save and not self.metric.startswith("eval_"):
            control.should_log = True  # or a checkpoint between two logs would have no score

    on_epoch_end = on_step_end

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        from_main_rank(None)  # waits until every rank has written its part
        if not state.is_world_process_zero:
            return
        step = state.global_step
        self._progress.scores[step] = self._value_at(step)
        with self._shield("writing a checkpoint's metadata"):
            checkpoint = self._store.original(step)
            verdict = self._link.verdict if self._link else None
            metadata.write(checkpoint, metadata.describe(self._trainer, checkpoint, vars(state), verdict))
        self._tidy(state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.on_step_begin(args, state, control)  # a run that resumed at its end has had no step
        super().on_train_end(args, state, control)
        if state.is_world_process_zero:
            self._tidy(state)

    # Before the first step

    def _prepare(self, state: TrainerState) -> None:
        args = self._trainer.args
        if state.is_hyper_param_search:
            raise ValueError("hyperparameter_search moves its checkpoints. Use one trainer and keeper for each trial.")
        if args.save_strategy == "no" and self.metric in TRAINING_METRICS:
            raise ValueError(f'BestCheckpointKeeper by {self.metric} needs checkpoints, but save_strategy is "no".')
        output_dir = Path(args.output_dir).resolve()
        if self.out_dir == output_dir:
            self._store = CheckpointStore(output_dir)
        else:
            self._store = CheckpointStore(output_dir, pin_folder=self.out_dir)
        problem = None
        if state.is_world_process_zero:
            problem = self._folder_problem()
        problem = from_main_rank(problem)  # a rank that raised alone would leave the others waiting
        if problem:
            raise ValueError(problem)

    @property
    def _in_output_dir(self) -> bool:
        """Whether the trainer's own checkpoints are the keeper's to remove."""
        return self.out_dir == self._store.folder

    def _folder_problem(self) -> str | None:
        callbacks = self._trainer.callback_handler.callbacks
        out_dirs = [callback.out_dir for callback in callbacks if isinstance(callback, type(self))]
        if len(out_dirs) > 1 and (self._in_output_dir or len(set(out_dirs)) < len(out_dirs)):
            return "Several keepers each need an out_dir of their own, other than the trainer's output_dir."
        for name in (BEST, LATEST):
            link = self.out_dir / name
            if link.exists() and not link.is_symlink():
                return f"{link} is in the way of the keeper's link. Move it, or choose another out_dir."
        try:
            require_symbolic_links(prepare_folder(self.out_dir))
        except OSError as error:
            return str(error)
        return None

    def _start(self, state: TrainerState) -> None:
        self._progress = _Progress(first_step=state.global_step)
        if state.is_world_process_zero:
            self._tidy(state)

    def _adopt(self, state: TrainerState) -> None:
        """Take over the checkpoints that led to the one that this run began with, and no others."""
        store = self._store
        store.clear_leftovers()
        history = dict(self._history(state))
        foreign_pins = []
        for folder in (store.folder, store.pin_folder):
            for step, checkpoint in finished_checkpoints(folder).items():
                is_earlier = step <= self._progress.first_step
                saved_state = ancestor_state(checkpoint, state.log_history) if is_earlier else None
                if saved_state:
                    self._progress.scores[step] = history.get(step)
                    described = metadata.read(checkpoint)
                    if described is None:
                        metadata.write(checkpoint, metadata.describe(self._trainer, checkpoint, saved_state, None))
                    elif described.get("undone"):
                        self._progress.marked_undone.add(step)
                elif store.is_pin(checkpoint):
                    foreign_pins.append(checkpoint)
                elif is_earlier:  # the trainer overwrites a later one when it gets there
                    store.note_foreign(step)
        store.set_aside(foreign_pins)
        self._progress.adopted = True

    # When the metric is logged

    def _observe(self, state: TrainerState, value: float) -> None:
        self._progress.logged_step = state.global_step
        self._progress.logged_value = value

    def _value_at(self, step: int) -> float | None:
        if self._progress.logged_step != step:
            return None
        return self._progress.logged_value

    def _confer(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """Ask for a checkpoint after an eval that ranks among the best, since evals need not fall on save steps."""
        wanted = False
        with self._shield("asking for a checkpoint"):
            if not control.should_save and self._deserves_checkpoint(state.global_step):
                # A save that fills the disk would raise inside the trainer.
                self._store.require_room(BYTES_A_PARAMETER * self._trainer.get_num_trainable_parameters())
                wanted = True
        if from_main_rank(wanted):
            self._progress.requested.add(state.global_step)
            control.should_save = True

    def _deserves_checkpoint(self, step: int) -> bool:
        value = self._value_at(step)
        is_eval_score = (self._logged_name or "").startswith("eval_")
        if step == 0 or value is None or not is_eval_score:
            return False
        if self._progress.scores.get(step) == value:  # it has one
            return False
        return step in self._ranked(self._progress.scores | {step: value})[: self.keep]

    def _ranked(self, scores: Mapping[int, float | None]) -> list[int]:
        """The steps that may count as best, best first. Of two equals, the earlier leads."""
        sign = 1 if self.minimize else -1
        costs = {}
        for step, score in scores.items():
            if is_finite(score) and step not in self._progress.marked_undone and not self._undone(step):
                costs[step] = sign * score
        return sorted(costs, key=lambda step: (costs[step], step))

    # After each save, and at both ends of training

    def _tidy(self, state: TrainerState) -> None:
        """Pin the best checkpoints, move the links, and only then remove the others."""
        with self._shield("keeping the best checkpoints"):
            if not self._progress.adopted:
                self._adopt(state)
            self._forget_deleted()
            self._mark_undone()
            known_good = self._known_good_steps()
            best = self._best_steps(known_good)
            if not self._in_output_dir or self._trainer.args.save_total_limit:
                for step in best:
                    self._store.pin(step)
            newest = max(self._progress.scores, default=None)
            self._move_links(best, newest)
            needed = {newest, state.best_global_step, *known_good}
            for step in self._progress.scores.keys() - best:
                self._release(step, needed=step in needed)

    def _forget_deleted(self) -> None:
        for step in list(self._progress.scores):
            if not self._store.copies(step):
                del self._progress.scores[step]
                self._progress.marked_undone.discard(step)

    def _mark_undone(self) -> None:
        for step in self._progress.scores.keys() - self._progress.marked_undone:
            if not self._undone(step):
                continue
            self._progress.marked_undone.add(step)
            for checkpoint in self._store.copies(step):
                described = metadata.read(checkpoint)
                if described:
                    metadata.write(checkpoint, described | {"undone": True})

    def _known_good_steps(self) -> set[int]:
        """The steps that the guard may yet go back to, or name in a post-mortem.

        Even a guard that only watches needs them: it stops a run whose gradients stay non-finite, and a dry run writes
        post-mortems too. Once training has ended no more trouble can be found, so none is needed.
        """
        if self._link is None or not self._training:
            return set()
        return set(self._link.known_good_steps())

    def _best_steps(self, known_good: set[int]) -> list[int]:
        ranked = self._ranked(self._progress.scores)
        best = ranked[: self.keep]
        if known_good:  # a rollback may yet undo all of those, so the best that it cannot reach stays too
            out_of_reach = [step for step in ranked if step <= min(known_good)]
            best += out_of_reach[:1]
        return best

    def _move_links(self, best: list[int], newest: int | None) -> None:
        best_checkpoint = None
        if best:
            best_checkpoint = self._store.find(best[0])
        point(self.out_dir / BEST, best_checkpoint)
        newest_checkpoint = None
        if newest is not None:
            newest_checkpoint = self._store.copies(newest)[-1]  # the copy that `_release` leaves
        point(self.out_dir / LATEST, newest_checkpoint)

    def _release(self, step: int, *, needed: bool) -> None:
        """Remove the copies of a checkpoint that is not among the best, as far as they are the keeper's."""
        copies = self._store.copies(step)
        if needed or not is_finite(self._progress.scores[step]):
            copies = copies[:-1]  # one stays: the trainer's own, if that is still there
        for checkpoint in copies:
            is_ours = self._in_output_dir or self._store.is_pin(checkpoint) or step in self._progress.requested
            if is_ours and not self._is_named_for_resume(checkpoint):
                self._store.remove(checkpoint)

    def _is_named_for_resume(self, checkpoint: Path) -> bool:
        named = self._link.resume_checkpoint() if self._link else None
        return named is not None and named.resolve() == checkpoint.resolve()
