"""Arguments that a trainer would give a reward function, and that are not known outside it.

Most functions accept them and never look. One that does look must not get a made-up value, even if it catches errors.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn


class NotKnownError(Exception):
    """A function has used such an argument."""


class StandIn:
    """Raises whenever it is used, and notes that in `used`.

    Args:
        what: Its name for a person, such as "trainer_state".
        used: Gains `what` when that happens.
        length: What `len()` gives, if that much is known.
        **known: The attributes that are known.
    """

    def __init__(self, what: str, used: list[str], length: int | None = None, **known: object) -> None:
        vars(self).update(known)
        self._what = what
        self._used = used
        self._length = length

    def _refuse(self, *args: object) -> NoReturn:
        self._used.append(self._what)
        raise NotKnownError(self._what)

    __getitem__ = __iter__ = __contains__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse
    __add__ = __radd__ = __float__ = __int__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # copy, pickle and NumPy ask for such names, and go on without them
            raise AttributeError(name)
        self._used.append(f"{self._what}.{name}")
        raise NotKnownError(self._used[-1])

    def __len__(self) -> int:
        if self._length is None:
            self._refuse()
        return self._length

    def __bool__(self) -> bool:
        if "global_step" in vars(self):  # `if trainer_state:` asks only whether there is one
            return True
        return len(self) > 0

    def __repr__(self) -> str:
        return f"<{self._what}, which is not known>"


class WatchedList(list[Any]):
    """A list that adds its name to `read` when a function looks into it. A copy or a pickle of it is a plain list."""

    def __init__(self, values: Iterable[object], name: str = "", read: set[str] | None = None) -> None:
        super().__init__(values)
        self._name = name
        self._read = set() if read is None else read

    def __iter__(self) -> Iterator[Any]:
        self._read.add(self._name)
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self._read.add(self._name)
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[type[list[Any]], tuple[list[Any]]]:
        return list, (list(self),)
