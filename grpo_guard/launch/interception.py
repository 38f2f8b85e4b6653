"""Catches each call of `train()` on any `transformers.Trainer`, and has an RL trainer guarded first.

That is the last moment: the script has imported its libraries in its own order, has finished with its trainer, and
has called `guard()` if it means to. Only then is grpo_guard imported.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from . import notes

Method = Callable[..., object]

_MARK = "_grpo_guard_intercepts"
# A trainer with none of these learns from no reward, so its process need not import the guard to ask.
_SIGNS_OF_RL = ("reward_funcs", "reward_model", "judge")

_in_train: set[int] = set()  # the ids of the trainers


def intercept(base: Any) -> None:
    """From now on, catch `train()` of this class and of all its subclasses."""
    notes.leave(notes.TRAINER_IMPORTED)
    own_init = base.__init__

    @wraps(own_init)
    def init(self: object, *args: object, **kwargs: object) -> None:
        _catch_train(type(self))  # again, since libraries replace methods as they are imported
        own_init(self, *args, **kwargs)

    def init_subclass(cls: Any, /, **kwargs: object) -> None:
        super(base, cls).__init_subclass__(**kwargs)
        _catch_train(cls)  # some never call the constructor of their base

    base.__init__ = init
    base.__init_subclass__ = classmethod(init_subclass)
    _catch_train(base)


def _catch_train(cls: Any) -> None:
    if getattr(cls.train, _MARK, False):
        return

    @wraps(cls.train)
    def inherited(self: object, *args: object, **kwargs: object) -> object:
        return super(cls, self).train(*args, **kwargs)

    method = cls.train if "train" in vars(cls) else inherited

    @wraps(method)
    def train(self: object, *args: object, **kwargs: object) -> object:
        if id(self) in _in_train:  # a subclass calls that of its base
            return method(self, *args, **kwargs)
        _in_train.add(id(self))
        try:
            return _guarded(self, partial(method, self))(*args, **kwargs)
        finally:
            _in_train.discard(id(self))

    setattr(train, _MARK, True)
    cls.train = train


def _guarded(trainer: Any, train: Method) -> Method:
    """What to call in place of `train`."""
    name = type(trainer).__name__
    if not any(hasattr(trainer, sign) for sign in _SIGNS_OF_RL) and "GRPO" not in name:
        notes.leave(notes.left_alone(trainer))
        return train
    try:
        from grpo_guard.launch.guarding import guarded
    except Exception as error:  # noqa: BLE001
        reason = f"{sys.executable} cannot import grpo-guard ({error}). Install it for that Python."
        notes.leave(reason)
        if getattr(trainer.args, "local_process_index", 0) == 0:
            notes.say(f"grpo-guard: {name} trains unguarded. {reason}")
        return train
    return guarded(trainer, train)
