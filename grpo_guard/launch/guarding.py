"""Guards one trainer, in the command's own process, as its `train()` is called."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import enumeration, printable
from grpo_guard.adapters.trl.capabilities import is_grpo_trainer, unseen_trainer_note
from grpo_guard.adapters.trl.eval_context import preserve_rng_and_mode
from grpo_guard.adapters.trl.protocols import GRPOTrainer, Trainer
from grpo_guard.attach import guard, is_guarded_by_script
from grpo_guard.launch import notes
from grpo_guard.launch.keywords import guard_keywords
from grpo_guard.launch.plan import Plan

Method = Callable[..., object]

_BAD_INPUT = 2
_NO_SETTINGS = "The variables GRPO_GUARD_* did not reach its process. Have your launcher pass them on."


class LaunchedGuard:
    """The guard that `run` has put on a trainer, for all its calls of `train()`.

    Attributes:
        handle: What `guard()` returned.
        own_train: The trainer's own method, for the call at hand.
    """

    def __init__(self, trainer: GRPOTrainer, keywords: dict[str, Any], own_train: Method) -> None:
        self.own_train = own_train
        self._trainer = trainer
        # guard() wraps the object's `train`. That call is under way already, and may have come through another
        # library's wrapper, as under Unsloth. So guard() is shown only the rest of the way.
        attributes = vars(trainer)
        earlier = attributes.get("train")
        attributes["train"] = lambda *args, **kwargs: self.own_train(*args, **kwargs)
        try:
            self.handle = guard(trainer, **keywords)
        finally:
            self._guarded_train = attributes.pop("train")
            if earlier is not None:
                attributes["train"] = earlier

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the trainer gets a guard of its own."""
        return NoneType, ()

    def train(self, *args: object, **kwargs: object) -> object:
        result = self._guarded_train(*args, **kwargs)
        handle = self.handle
        if handle.run_dir is not None:  # the script has no handle to ask
            ending = f"The run {handle.status}, and its verdict is {handle.verdict}. {handle.end_reason or ''}".strip()
            _tell(self._trainer, f"{ending} The report is {handle.run_dir / 'report.md'}")
        return result


def guarded(trainer: Trainer, train: Method) -> Method:
    """What to call in place of a trainer's `train`. A setting that it cannot honour ends the process."""
    name = type(trainer).__name__
    if not is_grpo_trainer(trainer):
        unseen = unseen_trainer_note(trainer)
        notes.leave(unseen or notes.left_alone(trainer))
        if unseen:
            _tell(trainer, f"{name} trains unguarded. {unseen}")
        return train

    plan = Plan.from_environment()
    if plan is None:
        notes.leave(_NO_SETTINGS)
        _tell(trainer, f"{name} trains unguarded. {_NO_SETTINGS}")
        return train
    if is_guarded_by_script(trainer):
        notes.leave(notes.GUARDED)
        unused = ""
        if plan.settings:
            unused = f", and not the {enumeration(list(plan.settings), 'and')} given to `run`"
        _tell(trainer, f"The script calls guard() itself, so its own settings hold{unused}.")
        return train

    launched: LaunchedGuard | None = getattr(trainer, "_grpo_guard_launched", None)
    if launched is None:
        launched = _attach(trainer, plan, train)
    if launched is None:
        return train
    notes.leave(notes.GUARDED)
    launched.own_train = train
    return launched.train


def _attach(trainer: GRPOTrainer, plan: Plan, train: Method) -> LaunchedGuard | None:
    name = type(trainer).__name__
    try:
        with preserve_rng_and_mode(trainer):  # the file of a check may seed a generator, or draw from one
            keywords = guard_keywords(plan)
        launched = LaunchedGuard(trainer, keywords, train)
    except Exception as error:  # noqa: BLE001
        # Without settings there is nothing to refuse, so then the fault is the guard's own.
        if plan.settings and isinstance(error, ValueError | TypeError | OSError | ImportError):
            refusal = _safe(f"{name} was not trained, as it cannot be guarded with these settings. {error}")
            notes.leave(f"{name} could not be guarded with these settings.")
            notes.say(f"grpo-guard: {refusal}")
            raise SystemExit(_BAD_INPUT) from None
        fault = _safe(f"The guard failed on {name} with {type(error).__name__}: {error}")
        notes.leave(fault)
        notes.say(f"grpo-guard: {name} trains unguarded. {fault}")
        return None
    vars(trainer)["_grpo_guard_launched"] = launched
    _tell(trainer, f"Guarding {name}. Follow it in {keywords['reports_dir']}/latest.md")
    return launched


def _tell(trainer: Trainer, text: str) -> None:
    """Write a line to stderr, once however many ranks there are."""
    if trainer.args.process_index == 0:
        notes.say(f"grpo-guard: {_safe(text)}")


def _safe(text: str) -> str:
    return printable(mask_users_text(text))
