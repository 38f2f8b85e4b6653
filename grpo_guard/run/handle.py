"""What a user holds of a guarded run."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType

from grpo_guard._core.faults import logger
from grpo_guard.audit.dropped_prompts import read_prompt_file
from grpo_guard.control.commands import new_command
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.pipeline.reviews import with_later_evidence
from grpo_guard.records import Command, CommandReply, Finding, Status, Verdict
from grpo_guard.run.supervisor import Supervisor
from grpo_guard.standalone.training_monitor import TrainingMonitor

LatestRun = Callable[[], Supervisor | None]


class GuardHandle:
    """A view of the trainer's latest run, and a way to command it. Before `train()` it is empty.

    Each call of `train()` that does not resume is a new run.

    A command may be given on any thread and any rank, and returns at once. It is carried out at the end of the step, on
    all ranks, and `commands` then has the reply. The same command on several ranks counts once. What it changes goes on
    holding after a rollback and after a resume. A dry run obeys commands too, but refuses `target_kl`.
    """

    def __init__(self, latest: LatestRun) -> None:
        self._latest = latest

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a trainer is not guarded, so where the original holds its handle, the copy holds None."""
        return NoneType, ()

    @property
    def status(self) -> Status | None:
        """One of "running", "finished", "stopped" (by the guard or a command), "crashed" or "interrupted"."""
        run = self._latest()
        return run.status if run else None

    @property
    def stop_reason(self) -> str | None:
        """Why the guard or a command stopped the run, or None. `train()` returns normally after such a stop."""
        run = self._latest()
        return run.stop_reason if run else None

    @property
    def end_reason(self) -> str | None:
        """Why the run did not reach its last step, whoever ended it."""
        run = self._latest()
        return run.end_reason if run else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The latest state of every finding, the cleared ones too. A healthy run has some of severity "info".

        After the run's end they also take in a later review or held-out comparison, as its report does.
        """
        run = self._latest()
        if run is None:
            return ()
        if run.status == "running" or run.run_dir is None:
            return run.findings
        return with_later_evidence(run.findings, run.run_dir)

    @property
    def verdict(self) -> Verdict | None:
        """One of "healthy", "wasted", "diverged", "hacked" or "unclear"."""
        return verdict_of(self.findings) if self._latest() else None

    @property
    def dropped(self) -> dict[str, int]:
        """What the guard could not keep, as counts by kind. Empty if it kept all. Only the main rank knows.

        The kinds are "steps", "rollouts", "texts" (of rollouts whose numbers are stored), "other_records",
        "unranked_rollouts" (stored, but not searched for audits), and "events for" each sink.
        """
        run = self._latest()
        if run is None or run.main_rank is None:
            return {}
        return run.main_rank.dropped()

    @property
    def run_dir(self) -> Path | None:
        """The run folder, once training has started."""
        run = self._latest()
        return run.run_dir if run else None

    @property
    def monitor(self) -> TrainingMonitor | None:
        """The run's batch metrics, on the main rank. While the run trains, a call waits for its earlier records."""
        run = self._latest()
        if run is None or run.main_rank is None:
            return None
        return run.main_rank.recorder.monitor

    @property
    def commands(self) -> tuple[CommandReply, ...]:
        """The replies to the latest commands, those of `grpo-guard control` too. Only the main rank knows."""
        run = self._latest()
        if run is None or run.main_rank is None:
            return ()
        return tuple(run.main_rank.commands.replies)

    def set(
        self, name: str | Mapping[str, float] | None = None, value: float | None = None, /, **values: float
    ) -> None:
        """Change some values together, as in `set(learning_rate=5e-7, beta=0.1)` or `set("weight.length", 0.5)`.

        All are set, or none.

        - `learning_rate` holds from the next step, and the schedule decays from there. During a warm-up it is the rate
          at which that ends.
        - `beta` ends the steering, if there is any. The stop on a blow-up stays.
        - `target_kl` starts the steering, moves its target, or takes it up again.
        - `weight.FUNCTION` holds from the next generation round. With 0 the function is only observed.

        Args:
            name: "learning_rate", "beta", "target_kl" or "weight.FUNCTION"; or a dict of values by such names.
            value: The new value of that name.
            **values: The same, as keywords.

        Raises:
            ValueError: A name is none of these, or its value is no usable number.
        """
        given: dict[str, object] = dict(values)
        if isinstance(name, Mapping):
            given |= name
        elif name is not None:
            given[name] = value
        self._submit(new_command("set", given))

    def save(self) -> None:
        """Have the trainer write a checkpoint, whatever `save_strategy` is. `save_total_limit` counts it."""
        self._submit(new_command("save"))

    def stop(self) -> None:
        """Have the trainer write a checkpoint, and end the run with the status "stopped"."""
        self._submit(new_command("stop"))

    def rollback(self, step: int | None = None) -> None:
        """Put the weights and the optimizer back to a checkpoint or a snapshot, and go on.

        The learning rate stays as it is. A run that has checkpoints then writes one, so that a resume does not load
        what was undone.

        Args:
            step: The latest step to go back to. By default it is the newest state from before any trouble.
        """
        self._submit(new_command("rollback", to_step=step))

    def drop_prompts(self, file: str | os.PathLike[str]) -> None:
        """Train on these prompts no more.

        Others, drawn at random from the dataset, take their places. Evaluations keep all their prompts. A file that
        matches no row, or leaves none, is refused.

        Args:
            file: From `grpo-guard prompts --out`, or with one of these on each line: a prompt, its id, or a JSON object
                of column values such as `{"task_id": "geometry"}`.
        """
        self._submit(new_command("drop-prompts", prompts=read_prompt_file(Path(file))))

    def _submit(self, command: Command) -> None:
        run = self._latest()
        if run is None:
            raise RuntimeError(f"There is no run to take {command.action} yet. Call it once train() is under way.")
        if run.status == "running":
            run.submit(command)
        else:
            logger.warning("grpo-guard ignored %s, as the run has ended.", command.action)
