"""One dump: its rollouts as groups, step by step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from grpo_guard._core.masking import Masker
from grpo_guard._core.text import first_few
from grpo_guard.ingest.dumps.entries import Entry
from grpo_guard.ingest.dumps.files import DumpFile
from grpo_guard.ingest.dumps.flatten import name_in_file
from grpo_guard.ingest.dumps.groups import NO_GROUPS, grouped
from grpo_guard.ingest.dumps.layout import Layout
from grpo_guard.ingest.dumps.reader import DumpReader, StepKey
from grpo_guard.ingest.dumps.scores import Roles, as_group, choose_roles
from grpo_guard.ingest.dumps.spool import Place
from grpo_guard.ingest.dumps.weights import Weights, find_weights
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError
from grpo_guard.records import Group, StepMetrics
from grpo_guard.stats.thinning import evenly_spaced

# What the columns are is told from so many steps, spread over the run, and from so many groups of each.
_SAMPLE_STEPS = 32
_SAMPLE_GROUPS = 128
_NAMES_SHOWN = 8
_FORMATS = {"trl": "TRL's completions", "ms-swift": "ms-swift's completions", "verl": "verl's rollouts"}
_SHOWN_FIELDS = ("completion", "prompt", "reward", "step", "length")


@dataclass(frozen=True)
class DumpSource:
    """Where a dump lies."""

    name: str  # for a person
    layouts: Mapping[str, Layout]  # of each family of its files, the training rollouts' first
    files: Callable[[], list[DumpFile]]  # as they are now
    left_out: Mapping[str, list[DumpFile]] = field(default_factory=dict)  # other families of rollouts among them

    @property
    def layout(self) -> Layout:
        return next(iter(self.layouts.values()))


class Dump:
    """Call `read`, then `interpret`, and then ask for groups. For a dump that grows, do so again and again.

    Attributes:
        steps: Where the rollouts lie that have been read and not forgotten.
        roles: What its other columns are.
        weights: Of the functions, if it has no total.
        last_size: How many rollouts the last step had that it has forgotten.
    """

    def __init__(self, source: DumpSource, names: NameMap, wanted: str | None) -> None:
        self.source = source
        self.steps: dict[StepKey, list[Place]] = {}
        self.roles = Roles()
        self.weights: Weights | None = None
        self.last_size = 0
        self._names = names
        self._reader = DumpReader(names, wanted)
        self._masker = Masker(users_text=True)
        self._sample: dict[int, list[list[Entry]]] = {}  # without their text, by step
        self._grouped_by = NO_GROUPS
        self._has_training = False

    @property
    def numbered(self) -> bool:
        return self._reader.numbered

    @property
    def has_rollouts(self) -> bool:
        """Whether any have been read, also after an error."""
        return self._reader.rollouts > 0

    @property
    def kinds(self) -> Mapping[str, type]:
        return self._reader.kinds

    @property
    def format(self) -> str:
        framework = self.source.layout.framework
        if framework == "trl" and self._reader.form == "parquet":
            return "completions parquet"
        return _FORMATS.get(framework, f"rollouts as {self._reader.form}")

    def read(self, *, follows: bool, to_the_end: bool) -> bool:
        """Take what is new in its files, and return whether there was any."""
        files = [(file, self.source.layouts[file.family]) for file in self.source.files()]
        if not self._reader.read(files, follows=follows, to_the_end=to_the_end):
            if not self._sample:
                raise LogError("it holds no rollouts.")
            return False
        self._take_stock()
        training = [step for split, step in self.steps if split == "train"]
        for step in evenly_spaced(training, _SAMPLE_STEPS):
            groups, self._grouped_by = self._grouped(("train", step))
            self._sample[step] = [
                [entry._replace(prompt=None, completion=None) for entry in group] for group in groups[:_SAMPLE_GROUPS]
            ]
        if len(self._sample) > 2 * _SAMPLE_STEPS:
            self._sample = {step: self._sample[step] for step in evenly_spaced(sorted(self._sample), _SAMPLE_STEPS)}
        return True

    def interpret(self, logged: Iterable[StepMetrics]) -> None:
        """Decide what the columns are, and how the total is made, with the help of its log's steps if there are any."""
        groups = [group for of_step in self._sample.values() for group in of_step]
        self.roles = choose_roles(groups, self._reader.kinds, self.source.layout, self._names)
        if self.source.layout.reward is None:
            if not self.roles.functions:
                raise LogError("no column is a rollout's reward. Name it with --map reward=NAME.")
            self.weights = find_weights(self.roles.functions, self._sample, logged)

    def groups(self, key: StepKey, keeps: Callable[[int], bool] | None = None) -> tuple[Group, ...]:
        """Those of one step, with their secrets masked. One whose position is not kept has no rollouts."""
        groups, _ = self._grouped(key)
        if keeps is not None:
            groups = [group if keeps(position) else [] for position, group in enumerate(groups)]
        return self._as_groups(groups)

    def sampled_groups(self) -> dict[int, tuple[Group, ...]]:
        """Some of the training groups, without their text, by their step."""
        return {step: self._as_groups(groups) for step, groups in self._sample.items()}

    def size(self, key: StepKey) -> int:
        """How many rollouts a step has."""
        return self._reader.size(self.steps[key])

    def training_size(self) -> tuple[int, int]:
        """The rollouts, and the characters of their completions."""
        places = [place for (split, _), places in self.steps.items() if split == "train" for place in places]
        return self._reader.size(places), self._reader.characters(places)

    def forget(self, last_step: float) -> None:
        """Drop the rollouts up to this step, which have been used."""
        for key in self.steps:
            if key[0] == "train" and key[1] <= last_step:
                self.last_size = self.size(key)
        self._reader.forget(last_step)
        self._take_stock()

    def notes(self) -> Iterator[str]:
        """Which name was taken for what, and what was left out or assumed."""
        layout, roles = self.source.layout, self.roles
        taken = [
            f"{name_in_file(name)} as the {field}"
            for field, name in layout.taken().items()
            if field in _SHOWN_FIELDS and name_in_file(name) != field
        ]
        if roles.functions and not layout.is_table_of_functions:
            taken.append(f"{_listed(roles.functions)} as reward functions")
        if roles.checks:
            taken.append(f"{_listed(roles.checks)} as independent checks")
        if taken and (not layout.framework or roles.checks):
            yield f"Read from the dump: {'; '.join(taken)}. --map FIELD=NAME chooses otherwise."
        if self._grouped_by == NO_GROUPS:
            yield "The dump has no prompts or group ids, so each rollout stands alone. --map group=NAME names an id."
        elif not layout.framework:
            yield f"Within a step, rollouts were grouped by {self._grouped_by}."
        if layout.sums_a_list:
            yield f"A rollout's reward is the sum of its list {name_in_file(layout.reward or '')}."
        if layout.completion is None:
            yield "The dump has no completions. If it does, name them with --map completion=NAME."
        if roles.unread:
            yield f"Not read from the dump: {_listed(roles.unread)}. --map rewards=NAME or checks=NAME reads one."
        if self.source.left_out:
            yield f"Other files of rollouts were not read: {_listed(self.source.left_out)}. Name one to read it."
        if self.weights and self.weights.note:
            yield self.weights.note
        if not self._has_training:
            yield "All the rollouts are marked as an evaluation's, and were judged as if they were the training's."
        yield from self._reader.notes()

    def _take_stock(self) -> None:
        self.steps = self._reader.steps()
        self._has_training |= any(split == "train" for split, _ in self.steps)
        if not self._has_training:
            self.steps = {("train", step): places for (_, step), places in self.steps.items()}

    def _grouped(self, key: StepKey) -> tuple[list[list[Entry]], str]:
        trusts_ids = self._names.field_of(name_in_file(self.source.layout.group or "")) == "group"
        return grouped(self._reader.entries(self.steps[key]), trusts_ids=trusts_ids)

    def _as_groups(self, groups: Iterable[list[Entry]]) -> tuple[Group, ...]:
        weights = self.weights.values if self.weights else None
        return tuple(as_group(group, self.roles, weights, self._masker) if group else Group(()) for group in groups)


def _listed(names: Iterable[str]) -> str:
    return first_few(list(map(name_in_file, names)), _NAMES_SHOWN)
