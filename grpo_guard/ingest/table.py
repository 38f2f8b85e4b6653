"""Rows of a log as NumPy columns, in which a value that a row lacks is not the same as a NaN that it logged."""

import numpy as np

from grpo_guard.stats.arrays import Flags, Floats


class Table:
    """A fixed number of rows. Any column may be asked for, also one that no row has."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._values: dict[str, Floats] = {}
        self._present: dict[str, Flags] = {}

    def __len__(self) -> int:
        return self._length

    def names(self, prefix: str = "") -> list[str]:
        """The columns whose names begin so."""
        return [name for name in self._values if name.startswith(prefix)]

    def values(self, name: str) -> Floats:
        """A column, with NaN in the rows that lack it."""
        if name not in self._values:
            return np.full(self._length, np.nan)
        return self._values[name]

    def has(self, *names: str) -> Flags:
        """The rows that have any of these."""
        rows = np.zeros(self._length, dtype=bool)
        for name in names:
            if name in self._present:
                rows |= self._present[name]
        return rows

    def has_number(self, *names: str) -> Flags:
        """The rows in which any of these is there, and is not NaN."""
        rows = np.zeros(self._length, dtype=bool)
        for name in names:
            if name in self._values:
                rows |= ~np.isnan(self._values[name])
        return rows

    def has_nan(self, name: str) -> Flags:
        """The rows that logged NaN for it."""
        return self.has(name) & ~self.has_number(name)

    def put(self, name: str, rows: Flags, values: Floats | float) -> None:
        """Give those rows a value each, or one for all."""
        if name not in self._values:
            self._values[name] = self.values(name)
            self._present[name] = self.has(name)
        self._values[name][rows] = values
        self._present[name] |= rows

    def drop(self, name: str, rows: Flags) -> None:
        """Take the value from those rows."""
        if name in self._values:
            self._values[name][rows] = np.nan
            self._present[name] &= ~rows
