"""A round as it leaves the trainer: copied at once into bytes, and made plain and masked only where it is read."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn

from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import Masker, secret_variables
from grpo_guard.records import Group, Rollout, Round, Split

_NUMBER_FIELDS = tuple(field.name for field in fields(Rollout) if field.name not in ("completion", "history"))

# A pickle in the pieces in which it was written. One block of many megabytes takes twice as long to fill.
Pieces = tuple[bytes, ...]
# A later protocol would hand over a large bytearray itself, and no copy.
_PROTOCOL = 4


@dataclass(frozen=True)
class Parcel:
    """A round as it was when it was packed, whatever its owner has done to it since. Its text is not yet masked."""

    index: int
    step: int
    split: Split
    group_sizes: tuple[int, ...]
    numbers: Pieces  # these four are pickles of lists, with an item for each rollout
    rows: Pieces  # each group's prompt, and then its columns
    completions: Pieces | None  # None, with `histories`, once they have been dropped
    histories: Pieces | None
    secrets: Mapping[str, str]  # the variables of the environment that it was packed in

    @classmethod
    def of(cls, round_: Round) -> "Parcel":
        rollouts = [rollout for group in round_.groups for rollout in group.rollouts]
        rows: list[object] = []
        for group in round_.groups:
            rows += (group.prompt, group.columns)
        return cls(
            round_.index,
            round_.step,
            round_.split,
            group_sizes=tuple(len(group.rollouts) for group in round_.groups),
            numbers=_pickled(list(map(attrgetter(*_NUMBER_FIELDS), rollouts))),
            rows=_pickled(rows),
            completions=_pickled([rollout.completion for rollout in rollouts]),
            histories=_pickled([rollout.history for rollout in rollouts]),
            secrets=secret_variables(),
        )

    @property
    def rollouts(self) -> int:
        return sum(self.group_sizes)

    @property
    def has_text(self) -> bool:
        return self.completions is not None

    @property
    def size(self) -> int:
        """The bytes of its pickles."""
        return sum(len(piece) for text in self._texts() for piece in text)

    def without_text(self) -> "Parcel":
        """A copy without completions and histories. The prompts stay, since their ids are hashes of their text."""
        return replace(self, completions=None, histories=None)

    def for_another_rank(self) -> "Parcel":
        """A copy without this rank's credentials. Another node may not know them, and must not be sent them."""
        masker = Masker(self.secrets, users_text=True)
        holds_one = self.secrets and any(masker.knows_a_secret_in(b"".join(text)) for text in self._texts())
        parcel = Parcel.of(self.masked()) if holds_one else self
        return replace(parcel, secrets={})

    def masked(self) -> Round:
        """The round. Each text becomes a masked JSON value when it is first read, so a sample costs only its share."""
        return self._unpacked(Masker(self.secrets, users_text=True))

    def unmasked(self) -> Round:
        """The round, only to be packed again with others."""
        return self._unpacked(None)

    def _texts(self) -> list[Pieces]:
        return [part for part in (self.numbers, self.rows, self.completions, self.histories) if part is not None]

    def _unpacked(self, masker: Masker | None) -> Round:
        def sealed(value: object) -> Any:
            return value if masker is None or value is None else _Sealed(value, masker)

        rollout_type, group_type = (Rollout, Group) if masker is None else (_SealedRollout, _SealedGroup)
        completions = _unpickled(self.completions) if self.completions else [None] * self.rollouts
        histories = _unpickled(self.histories) if self.histories else [None] * self.rollouts
        numbers = [dict(zip(_NUMBER_FIELDS, values, strict=True)) for values in _unpickled(self.numbers)]
        if masker is not None:
            numbers = _with_masked_names(numbers, masker)
        parts = zip(numbers, completions, histories, strict=True)
        groups = []
        rows = _unpickled(self.rows)
        for size, prompt, columns in zip(self.group_sizes, rows[::2], rows[1::2], strict=True):
            rollouts = []
            for named, completion, history in islice(parts, size):
                rollouts.append(rollout_type(**named, completion=sealed(completion), history=sealed(history)))
            groups.append(group_type(tuple(rollouts), sealed(prompt), None, sealed(columns)))
        return Round(self.index, self.step, self.split, tuple(groups))


def _with_masked_names(rollouts: list[dict[str, Any]], masker: Masker) -> list[dict[str, Any]]:
    """The rollouts' numbers, without secrets in the functions' names, such as that of a judge's URL."""
    names = {}
    for rollout in rollouts:
        names.update(rollout["rewards"])
        names.update(rollout["checks"])
    if masker.mask(to_plain(names)).keys() == names.keys():
        return rollouts
    return [masker.mask(to_plain(rollout)) for rollout in rollouts]


class _BuiltinsOnly(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError  # pickle asks this about all but its built-in types


def _pickled(values: Sequence[object]) -> Pieces:
    """A copy of the values as a pickle, which is many times as fast to make as one in Python code.

    Objects of other than the built-in types are made plain first, since the reader may lack their classes, and must not
    load torch.
    """
    pieces: list[bytes] = []
    try:
        _BuiltinsOnly(SimpleNamespace(write=pieces.append), _PROTOCOL).dump(values)
    except (pickle.PicklingError, RecursionError):
        return (pickle.dumps(list(map(to_plain, values))),)
    return tuple(pieces)


def _unpickled(pieces: Pieces) -> list[Any]:
    values: list[Any] = pickle.loads(b"".join(pieces))
    return values


@dataclass(frozen=True, slots=True)
class _Sealed:
    value: object
    masker: Masker


class _OpenedOnRead:
    """A field that may be given a sealed value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, value: object) -> None:
        record.__dict__[self._name] = value

    def __get__(self, record: object, owner: type | None = None) -> object:
        if record is None:
            return self
        value = record.__dict__[self._name]
        if type(value) is _Sealed:
            value = record.__dict__[self._name] = value.masker.mask(to_plain(value.value))
        return value


class _SealedRollout(Rollout):
    completion: Any = _OpenedOnRead()
    history: Any = _OpenedOnRead()


class _SealedGroup(Group):
    prompt: Any = _OpenedOnRead()
    columns: Any = _OpenedOnRead()
