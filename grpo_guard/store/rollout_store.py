"""Writes a run's `rollouts/`: a file for each round at once, merged into larger ones later, and within a disk budget.

Past the budget, old files are thinned. A group keeps its text if its lot, a random number that depends only on its
place, is under 1 / weight. Its rows then carry that weight, and the others' carry 0. A group that is spared keeps the
weight that it had. Since nothing that spares a group depends on its lot, every weight has a mean of 1, and a weighted
share of the texts estimates that of all rollouts without bias.

A plain count does not, as the newest quarter of the budget is spared, and so are the groups that the caller has
`reasons` for. The budget bounds only this folder: not the JSON Lines files, the audits, or what a resume has set
aside.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import FaultLog
from grpo_guard.records import Round, Split
from grpo_guard.store import rollout_table
from grpo_guard.store.rollout_files import RolloutFile, remove_leftovers, rollout_files
from grpo_guard.store.rollout_table import TEXT_COLUMNS, FileInfo, Layout, round_rows, row_groups, write_file

# So many files of a like size are merged, so a row is written again only a few times.
MERGED_AT_ONCE = 16
# Before compression. One file is the most that is written in one go, which takes about a second.
MAX_FILE_BYTES = 80 * 2**20
# The newest text is thinned last, since a finding comes some steps after the onset that it will want kept.
UNTHINNED_SHARE = 0.25
# Of the budget. The text keeps this much even if the numbers, which are never thinned, take more than the rest.
_TEXT_SHARE = 0.5
# A file is thinned whole, so it must be small beside the budget.
_FILES_IN_THE_BUDGET = 8
# Of the budget. If the spared groups take more, too little is left for a sample of the others.
_SPARED_SHARE = 0.6
# Only a budget that is smaller than the files' own overhead gets here.
_MAX_WEIGHT = 2**30

# Whether a training group is spared, from its round's index, its position there, and its step.
Reason = Callable[[int, int, int], bool]


@dataclass(frozen=True)
class _Stored:
    """A file, with what its footer says."""

    file: RolloutFile
    info: FileInfo
    size: int
    text_size: int
    uncompressed_size: int

    @classmethod
    def read(cls, file: RolloutFile) -> "_Stored":
        text_size = uncompressed_size = 0
        with rollout_table.opened(file) as parquet:
            for row_group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
                uncompressed_size += row_group.total_byte_size
                for column in map(row_group.column, range(row_group.num_columns)):
                    if column.path_in_schema in TEXT_COLUMNS:
                        text_size += column.total_compressed_size
            return cls(file, rollout_table.info_of(parquet), file.path.stat().st_size, text_size, uncompressed_size)

    @property
    def thinning(self) -> tuple[int, int]:
        return self.info.weight, self.info.given_up

    @property
    def magnitude(self) -> int:
        return int(math.log(self.file.last - self.file.first + 1.5, MERGED_AT_ONCE))


class RolloutStore:
    """The one writer of a run's Parquet files. It goes on from those that are there. Text must come masked.

    Args:
        run: The run's folder.
        budget: In bytes, or None to keep all text.
        faults: Told of a file that is damaged.
        reasons: Why a group is spared, the weakest first. If the spared groups take most of the budget, the weakest
            reason that still holds is given up.

    Attributes:
        weight: That to which old files are being thinned.
    """

    def __init__(self, run: Path, budget: int | None, faults: FaultLog, reasons: Sequence[Reason] = ()) -> None:
        self._run = run
        self._budget = budget
        self._reasons = reasons
        self._faults = faults
        self._files: dict[Split, list[_Stored]] = {}
        self._layout = Layout()
        self._take_stock()
        self.weight = max((stored.info.weight for stored in self._all()), default=1)
        self._given_up = max((stored.info.given_up for stored in self._all()), default=0)
        self._spared_shares: dict[RolloutFile, float] = {}  # of the text of each thinned file

    def add(self, round_: Round) -> None:
        """Store a round that has its ids. One that is already stored, as after a restart, is left as it is."""
        files = self._files[round_.split]
        if files and round_.index <= files[-1].file.last:
            return
        self._layout = self._layout.with_round(round_)
        file = RolloutFile(self._run, round_.split, round_.index, round_.index)
        write_file(file, round_rows(round_, self._layout), FileInfo(self._layout))
        files.append(_Stored.read(file))

    def tidy(self, *, at_the_end: bool = False) -> None:
        """Merge the newest files if there are enough of them, and thin old ones until all fit the budget."""
        try:
            self._tidy(at_the_end=at_the_end)
        except (FileNotFoundError, InputError):  # someone has made room, or a file has been damaged
            self._take_stock()
            self._tidy(at_the_end=at_the_end)

    def widen_one(self) -> bool:
        """Give one old file the scores that came later, so that all have one schema. False if there is none to do."""
        for stored in self._all():
            if stored.info.layout.scores != self._layout.scores and stored.file.path.exists():
                self._replace([stored], row_groups(stored.file))
                return True
        return False

    def _take_stock(self) -> None:
        remove_leftovers(self._run)
        self._files = {"train": [], "eval": []}
        for file in rollout_files(self._run):
            try:
                stored = _Stored.read(file)
            except InputError as error:
                self._faults.record("reading its stored text, and has set a file aside", error)
                file.path.rename(file.path.with_name(f"_{file.path.stem}.damaged"))  # readers skip such a name
                continue
            self._files[file.split].append(stored)
            self._layout = self._layout.joined(stored.info.layout)

    def _tidy(self, *, at_the_end: bool) -> None:
        for files in self._files.values():
            while neighbours := self._newest_to_merge(files, at_the_end=at_the_end):
                self._replace(neighbours, chain.from_iterable(row_groups(each.file) for each in neighbours))
        while self._is_over_budget() and self._thin_one():
            pass

    def _all(self) -> Iterator[_Stored]:
        return chain.from_iterable(self._files.values())

    def _newest_to_merge(self, files: Sequence[_Stored], *, at_the_end: bool) -> list[_Stored]:
        neighbours: list[_Stored] = []
        for stored in reversed(files):
            is_larger = stored.magnitude > files[-1].magnitude and not at_the_end
            if is_larger or stored.thinning != files[-1].thinning or not self._fit_one_file([stored, *neighbours]):
                break
            if neighbours and not _are_adjacent(stored, neighbours[0]):
                break
            neighbours.insert(0, stored)
        is_full = not self._fit_one_file([*neighbours, *neighbours[-1:]])
        if len(neighbours) >= MERGED_AT_ONCE or (len(neighbours) > 1 and (at_the_end or is_full)):
            return neighbours
        return []

    def _fit_one_file(self, files: Sequence[_Stored]) -> bool:
        if self._budget is not None and sum(each.text_size for each in files) > self._budget / _FILES_IN_THE_BUDGET:
            return False
        return sum(each.uncompressed_size for each in files) <= MAX_FILE_BYTES

    def _is_over_budget(self) -> bool:
        return self._budget is not None and sum(stored.text_size for stored in self._all()) > self._text_room()

    def _text_room(self) -> float:
        budget = self._budget or 0
        numbers = sum(stored.size - stored.text_size for stored in self._all())
        return max(budget - numbers, _TEXT_SHARE * budget)

    def _thin_one(self) -> bool:
        """Thin the oldest file that is due, or else make all of them due. False if there is nothing left to thin."""
        old = self._old_files()
        due = [stored for stored in old if stored.thinning != (self.weight, self._given_up)]
        if due:
            self._thin(self._with_thinned_neighbour(min(due, key=lambda stored: stored.info.weight)))
            return True
        if not old or self.weight >= _MAX_WEIGHT:
            return False
        spared = sum(stored.text_size * self._spared_shares.get(stored.file, 0) for stored in old)
        if spared > _SPARED_SHARE * self._text_room() and self._given_up < len(self._reasons):
            self._given_up += 1
        else:
            self.weight *= 2
        return True

    def _thin(self, neighbours: Sequence[_Stored]) -> None:
        kept: Counter[bool] = Counter()  # rows with text, by whether they were spared
        tables = chain.from_iterable(row_groups(each.file) for each in neighbours)
        info = FileInfo(self._layout, self.weight, self._given_up)
        thinned = self._replace(neighbours, (self._thinned(table, kept) for table in tables), info)
        self._spared_shares[thinned.file] = kept[True] / max(kept.total(), 1)

    def _old_files(self) -> list[_Stored]:
        """All but the newest of training, the oldest first."""
        train = list(self._files["train"])
        room = UNTHINNED_SHARE * self._text_room()
        while train and train[-1].info.weight == 1 and (room := room - train[-1].text_size) >= 0:
            train.pop()
        return [*self._files["eval"], *train]

    def _with_thinned_neighbour(self, stored: _Stored) -> list[_Stored]:
        """Files shrink as they are thinned, so each joins the one before it while they fit together."""
        files = self._files[stored.file.split]
        position = files.index(stored)
        pair = files[max(position - 1, 0) : position + 1]
        is_thinned = pair[0].thinning == (self.weight, self._given_up)
        if is_thinned and _are_adjacent(pair[0], stored) and self._fit_one_file(pair[:1] * 2):
            return pair
        return [stored]

    def _thinned(self, table: pa.Table, kept: Counter[bool]) -> pa.Table:
        reasons = self._reasons[self._given_up :]
        weights = []
        is_spared = is_drawn = False
        for row in table.select(["group_id", "split", *rollout_table.PLACE, "step", "weight"]).to_pylist():
            if row["position"] == 0:
                place = (row["round_index"], row["group_position"], row["step"])
                is_spared = row["split"] == "train" and any(spares(*place) for spares in reasons)
                is_drawn = self._lot(row["group_id"]) < 1 / self.weight
            weight = row["weight"]
            if weight and not is_spared:
                weight = self.weight if is_drawn else 0
            weights.append(weight)
            kept[is_spared] += weight > 0
        return rollout_table.without_unweighted_text(rollout_table.reweighted(table, weights))

    def _lot(self, group_id: str) -> float:
        digest = hashlib.blake2b(f"{self._run.name} {group_id}".encode(errors="replace"), digest_size=8).digest()
        return int.from_bytes(digest, "big") / 2**64

    def _replace(self, old: Sequence[_Stored], tables: Iterator[pa.Table], info: FileInfo | None = None) -> _Stored:
        version = max(each.file.version for each in old) + 1
        file = replace(old[0].file, last=old[-1].file.last, version=version)
        write_file(file, tables, info or replace(old[0].info, layout=self._layout))
        stored = _Stored.read(file)
        files = self._files[file.split]
        position = files.index(old[0])
        files[position : position + len(old)] = [stored]
        for each in old:
            self._spared_shares.pop(each.file, None)
            each.file.path.unlink()
        return stored


def _are_adjacent(earlier: _Stored, later: _Stored) -> bool:
    """A gap is not merged over, so that the files' names show it."""
    return earlier.file.last + 1 == later.file.first


def set_aside_rollouts(run: Path, last_rounds: Mapping[Split, int], aside: Path) -> None:
    """Move the rounds after these, which are by split, to the folder of an earlier attempt."""
    remove_leftovers(run)
    for file in rollout_files(run):
        last = last_rounds[file.split]
        if file.last <= last:
            continue
        later = replace(file, run=aside, first=max(file.first, last + 1))
        later.path.parent.mkdir(exist_ok=True)
        if file.first > last:
            file.path.rename(later.path)
            continue
        with rollout_table.opened(file) as parquet:
            info = rollout_table.info_of(parquet)
        for part in (later, replace(file, last=last)):
            write_file(part, (rollout_table.rounds_between(t, part.first, part.last) for t in row_groups(file)), info)
        file.path.unlink()
