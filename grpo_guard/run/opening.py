"""What a run settles before its first step: the learning rate of a resume, and the folder that it writes to."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_guard._core.faults import FaultLog
from grpo_guard.config import GuardSettings
from grpo_guard.run.state import GuardState, RunStart
from grpo_guard.store import streams
from grpo_guard.store.claim import Claim, claim_again, claim_new
from grpo_guard.store.reader import RunReader
from grpo_guard.store.resume import Bookmark
from grpo_guard.store.run_info import Parent, RunInfo, now


@dataclass(frozen=True)
class LearningRate:
    """The learning rate that a run goes on with."""

    configured: float  # the one that the trainer's schedule stands for from now on
    factor: float = 1.0  # by which the schedule must first be scaled
    notes: tuple[str, ...] = ()


def settle_learning_rate(settings: GuardSettings, start: RunStart, saved: GuardState | None) -> LearningRate:
    """The learning rate that a resumed run goes on with.

    On a resume the trainer ignores a new rate for the checkpoint's, though a lower one is the usual cure. With
    `target_kl` or `rollback` the schedule is scaled to the new rate, also if the checkpoint was saved without the
    guard. Otherwise the guard must not change training, and only notes that the new rate has no effect.
    """
    wanted = start.learning_rate
    restored = start.restored_learning_rate if saved is None else saved.learning_rate
    was_commanded = False
    for command in saved.commands if saved else ():
        if "learning_rate" in command.values and command.configured.get("learning_rate") != wanted:
            was_commanded = True
            restored = start.restored_learning_rate  # the schedule no longer stands for the configured one
    if restored is None or math.isclose(restored, wanted) or not start.schedule_is_restored:
        return LearningRate(wanted)
    if (settings.intervenes or was_commanded) and restored > 0:
        return LearningRate(wanted, factor=wanted / restored)
    note = f"learning_rate={wanted:g} has no effect: the trainer goes on with the checkpoint's {restored:g}."
    return LearningRate(restored, notes=(note,))


def claim_folder(reports: Path, start: RunStart, saved: GuardState | None, faults: FaultLog) -> Claim:
    """The folder of the run that wrote the checkpoint if that can go on, or else a new one whose notes say why.

    In the old folder, what came after the checkpoint moves to `set_aside/attempt-N/`. A run with another `output_dir`
    or `reports_dir` is a branch: it gets a folder that names its parent, and the parent's is left as it is. A new
    folder is also made if the old one is missing, is still being written, or has since gone on from an earlier
    checkpoint.
    """
    started = now()
    info = RunInfo(
        "", started, started, step=start.step, max_steps=start.max_steps, settings=start.settings, notes=start.notes
    )
    why_not = "the checkpoint names no guarded run"
    if saved is not None and saved.bookmark is not None:
        parent = saved.bookmark.folder.name
        why_not = f"this run has branched off from {parent}, which is left as it is"
        if not _is_branch(reports, start, saved, saved.bookmark):
            with faults.shield("reopening the run folder"):
                claim = claim_again(reports, info, saved.bookmark)
                if claim is not None:
                    for fault in claim.info.faults:
                        faults.add(fault)
                    faults.lose(claim.info.lost)
                    return claim
            why_not = (
                f"its folder, {parent}, is not in {reports.name}, is in use, or has gone on from another checkpoint"
            )
        info = replace(info, parent=_parent(saved.bookmark.folder, start.step, faults))
    if start.checkpoint:
        info = replace(info, notes=(*info.notes, f"Steps up to {start.step} are not in these records: {why_not}."))
    return claim_new(reports, info)


def _parent(folder: Path, step: int, faults: FaultLog) -> Parent:
    """Labels are often given after a checkpoint was saved, so they are read from the parent's folder if it is there."""
    verdicts = []
    if (folder / streams.LABELS.file).exists():
        with faults.shield("reading the parent run's labels"):
            reader = RunReader(folder)
            labels = reader.labels()
            for sample in reader.samples():
                if sample.id in labels and (sample.step or 0) <= step:
                    verdicts.append(labels[sample.id].label)
    return Parent(folder.name, step, len(verdicts), verdicts.count("hack"))


def _is_branch(reports: Path, start: RunStart, saved: GuardState, mark: Bookmark) -> bool:
    """Whether the run saves elsewhere than the checkpoint's own did. One whose folders were moved is the same run."""
    output_dir = start.output_dir.resolve()
    if saved.output_dir is not None and saved.output_dir.resolve() == output_dir:
        return False
    if start.checkpoint is None or not start.checkpoint.resolve().is_relative_to(output_dir):
        return True
    # The checkpoint has been put into a new output_dir: with the rest of its run, or alone to start another.
    if saved.output_dir is None or not saved.output_dir.exists():
        return False
    return mark.folder.resolve() == (reports / mark.folder.name).resolve()
