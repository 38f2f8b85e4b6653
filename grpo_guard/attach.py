"""guard(): the one line that a user adds."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from grpo_guard._core.functions import ScoreFunction
from grpo_guard.adapters.trl import setup
from grpo_guard.adapters.trl.adapter import TrlAdapter
from grpo_guard.adapters.trl.callback import GuardCallback
from grpo_guard.adapters.trl.capabilities import require_grpo_trainer
from grpo_guard.callbacks.evaluation import EvalDuringTraining
from grpo_guard.callbacks.keeper import BestCheckpointKeeper
from grpo_guard.callbacks.stopping import EarlyStopping
from grpo_guard.config import TEXT_BUDGET_GB
from grpo_guard.records import Hook, Sink
from grpo_guard.run.adapter import require_possible
from grpo_guard.run.handle import GuardHandle
from grpo_guard.run.settings import prepare_settings
from grpo_guard.store.files import prepare_folder

C = TypeVar("C")

# The dataset column by which reward is broken down, unless the user names another.
DEFAULT_GROUP_BY = "task_id"


def guard(
    trainer: object,
    *,
    target_kl: float | None = None,
    reports_dir: str | os.PathLike[str] = "reports",
    dry_run: bool = False,
    rollback: bool | str = False,
    max_rollbacks: int = 3,
    controller: str = "pi",
    beta_range: tuple[float, float] | None = None,
    reward_range: tuple[float, float] | None = None,
    group_by: str | None = None,
    keep_text: bool | None = None,
    text_budget_gb: float = TEXT_BUDGET_GB,
    checks: Sequence[ScoreFunction] | ScoreFunction = (),
    check_samples: int = 32,
    behaviors: object = None,
    audit_budget: float = 0.01,
    audit_scorers: Sequence[ScoreFunction] | ScoreFunction = (),
    detectors: Mapping[str, Any] | None = None,
    stop_on: Collection[str] = (),
    evaluate: EvalDuringTraining | Mapping[str, Any] | None = None,
    keep_best: BestCheckpointKeeper | Mapping[str, Any] | None = None,
    early_stopping: EarlyStopping | Mapping[str, Any] | None = None,
    stream_url: str | None = None,
    alerts: Sequence[str] | str = (),
    terminal: bool = False,
    metrics_file: bool = True,
    csv: bool = False,
    sinks: Sequence[Sink] = (),
    hooks: Sequence[Hook | tuple[float, Hook]] = (),
) -> GuardHandle:
    """Watch a GRPOTrainer, report on it in `reports_dir/latest.md`, and refuse its non-finite updates.

    Call it once, on every rank, before `trainer.train()`. A wrong setting, or one that this trainer cannot honour,
    raises here. After that a fault in the guard is logged once on the `grpo_guard` logger and listed in the report, and
    training goes on.

    A `copy.deepcopy` of a guarded trainer is not guarded, so call this on the copy. A `trainer.evaluate()` outside
    `train()` is not recorded. After a stop by the guard, `train()` returns normally, and the handle's `stop_reason`
    says why.

    Args:
        trainer: A `trl.GRPOTrainer` or `trl.RLOOTrainer`, a subclass, a generated copy such as Unsloth's, or
            ms-swift's `GRPOTrainer`.
        target_kl: Steer beta to hold KL here, and stop a sustained blow-up. The trainer's beta must be above 0.
            It holds the typical step's KL, so a mean over many steps reads higher. Holding KL down costs reward, and
            does not prevent reward hacking.
        reports_dir: Holds `latest.md`, and a folder for each run.
        dry_run: Record what the guard would do, and do none of it. Non-finite updates go through too.
        rollback: Go back to a good state, at half the learning rate, instead of stopping. True or "checkpoint" uses
            the trainer's checkpoints; plan disk for two more than `save_total_limit`. "memory" keeps three to five
            snapshots in each rank's RAM, at 12 bytes a trained parameter with AdamW in float32. The step count and the
            data go on, so the undone steps are spent.
        max_rollbacks: Trouble after this many rollbacks stops the run.
        controller: The rule that steers beta: "pi", "proportional" or "band". Do not use "proportional" under
            Unsloth, which would compile its loss again at every step.
        beta_range: The lowest and highest beta. By default (0.001, 10), widened to hold the trainer's beta and a
            tenth of it.
        reward_range: The lowest and highest total reward that a rollout can get. With it the guard can tell a solved
            task from a stuck one.
        group_by: The dataset column by which the report breaks reward down. By default "task_id", if there is one.
        keep_text: Whether to store each rollout's prompt, completion and history beside its numbers. By default they
            are stored within `text_budget_gb`. True stores all, and False none.
        text_budget_gb: The disk space for that text. It also takes at most a quarter of the disk's free space. Past
            that, a random sample of the groups keeps its text. Every rollout's numbers are always kept.
        checks: Functions with TRL's reward signature that never reach the gradient. With them the guard can tell a
            reward hack.
        check_samples: How many rollouts of each round the checks score.
        behaviors: Your own behaviors to track, as a dict by name or a list. Each is a regular expression, a function of
            a completion's text, or a `Question`.
        audit_budget: The share of rollouts that go into audits, for a person to read. 0 turns audits off.
        audit_scorers: Functions that give your own reasons to read a rollout. See docs/reference/python.md.
        detectors: By kind of finding: False to mute its detector, a dict of settings to tune it, or a function of
            your own to add. See docs/reference/python.md.
        stop_on: The kinds of finding that stop the run when they turn critical. "kind:warning" stops at a warning.
        evaluate: An `EvalDuringTraining`, or a dict of its arguments.
        keep_best: A `BestCheckpointKeeper`, or a dict of its arguments.
        early_stopping: An `EarlyStopping`, or a dict of its arguments.
        stream_url: Post each event to this address, as JSON. `{run_id}` in it is filled in.
        alerts: Apprise URLs that are told of findings and bad endings. They need the `alerts` extra, and are never
            stored or logged.
        terminal: Print a plain line for each logged step.
        metrics_file: Store every logged row in the run folder's `metrics_rank0000.jsonl`.
        csv: Store those rows as CSV too.
        sinks: Objects with a `send(event)` method. Each is called on a thread of its own.
        hooks: Functions of one event, called on the main rank's training thread, before the sinks. What one adds to
            `event["metrics"]` reaches the sinks and files. Give one as `(priority, function)` to order them; the lowest
            runs first, and the default is 0.

    Returns:
        A handle with the status, verdict and findings of the trainer's latest run, through which that run can also be
        changed, saved or stopped.

    Raises:
        TypeError: The guard does not take this trainer, or cannot call one of the given functions.
        ValueError: A setting is wrong, the trainer cannot honour it, or the trainer is already guarded.
    """
    trainer = require_grpo_trainer(trainer, "guard()")
    if is_guarded_by_script(trainer):
        raise ValueError("This trainer is already guarded. Call guard() once, with all the settings.")
    adapter = TrlAdapter(trainer)
    if group_by is None and adapter.sees_rollouts and DEFAULT_GROUP_BY in (adapter.dataset.columns() or ()):
        group_by = DEFAULT_GROUP_BY
    # In the order in which they must run: a score exists before anything judges by it.
    callbacks = (
        _callback("evaluate", EvalDuringTraining, evaluate),
        _callback("early_stopping", EarlyStopping, early_stopping),
        _callback("keep_best", BestCheckpointKeeper, keep_best),
    )
    settings = prepare_settings(
        target_kl=target_kl,
        reports_dir=reports_dir,
        dry_run=dry_run,
        rollback=rollback,
        max_rollbacks=max_rollbacks,
        controller=controller,
        beta_range=beta_range,
        reward_range=reward_range,
        group_by=group_by,
        keep_text=keep_text,
        text_budget_gb=text_budget_gb,
        checks=checks,
        check_samples=check_samples,
        behaviors=behaviors,
        audit_budget=audit_budget,
        audit_scorers=audit_scorers,
        detectors=detectors,
        stop_on=stop_on,
        stream_url=stream_url,
        alerts=alerts,
        terminal=terminal,
        metrics_file=metrics_file,
        csv=csv,
        sinks=sinks,
        hooks=hooks,
    )
    require_possible(settings, adapter.capabilities)
    if adapter.is_main:
        prepare_folder(settings.reports_dir)
    if adapter.is_main and target_kl is not None:
        dropout = setup.dropout_warning(trainer)
        if dropout:
            warnings.warn(f"{dropout.evidence} {dropout.advice}", stacklevel=2)

    # Nothing above has touched the trainer, so that after a refusal guard() can be called again.
    for callback in callbacks:
        if callback is not None and callback not in trainer.callback_handler.callbacks:
            trainer.add_callback(callback)
    guard_callback = GuardCallback(trainer, adapter, settings)
    handle = GuardHandle(lambda: guard_callback.supervisor)
    trainer._grpo_guard = handle
    trainer._grpo_guard_checks = settings.checks
    return handle


def is_guarded_by_script(trainer: object) -> bool:
    """Whether the user's own code has called `guard()` on this trainer. The guard of `grpo-guard run` gives way."""
    handle = getattr(trainer, "_grpo_guard", None)
    if handle is None:
        return False
    launched = getattr(trainer, "_grpo_guard_launched", None)
    return launched is None or launched.handle is not handle


def _callback(setting: str, kind: type[C], choice: object) -> C | None:
    """The callback that a setting asks for, given as it is or as a dict of its arguments."""
    if isinstance(choice, Mapping):
        return kind(**choice)
    if choice is None or isinstance(choice, kind):
        return choice
    raise ValueError(f"{setting} must be a {kind.__name__} or a dict of its arguments, not {choice!r}.")
