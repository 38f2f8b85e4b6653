"""Finds the files of a dump, and reads from their names which step each is of."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.flatten import Flattener, Leaf
from grpo_guard.ingest.dumps.layout import Layout, NoDump, choose_layout
from grpo_guard.ingest.dumps.records import form_of
from grpo_guard.ingest.dumps.values import STARTING_MODEL
from grpo_guard.ingest.formats import opened
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.records import Split

_SAMPLE_ROLLOUTS = 256
_SAMPLE_CHARACTERS = 2**24
# A family's first file may be empty, or half written.
_FILES_TRIED = 3
# Where a file has only a rollout or two, those of so many files show which columns they share.
_FEWEST_ROLLOUTS = 16
# What a path may call its step, the surest first.
_STEP_WORDS = ("step", "iter|iteration|checkpoint|ckpt|update", "round|batch", "epoch")
_STEPS = [re.compile(rf"(?:{words})s?[-_= ]?(\d{{1,12}})", re.IGNORECASE) for words in _STEP_WORDS]
_EPOCH = _STEPS[-1]
# A number of its own, or else one that ends a name. Those in `qwen2.5_7b` and `gsm8k` are neither.
_BARE_STEPS = (re.compile(r"(?<![a-zA-Z\d.])(\d{1,9})(?![a-zA-Z\d.])"), re.compile(r"(?<![\d.])(\d{1,9})$"))
_COUNT = re.compile(r"(?<!\d)\d{1,9}(?!\d)")
_SUFFIXES = re.compile(r"(?:\.[a-zA-Z]+)+$")
_TRLS_FILE = re.compile(r"completions_\d{5,}\.parquet")
_TABLE_SUFFIX = re.compile(r"_(\d{1,12})_[0-9a-f]{8,}\.table\.json$")  # W&B's count of calls, and a hash
_KEY = re.compile(r'"([^"\\]{1,60})" ?:')
_DATE = r"(?<!\d)20\d\d-?\d\d-?\d\d[-_T\d]*"
_UUID = re.compile(r"[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}")
_HASH = r"(?<![a-z\d])(?=[a-f]*\d)[a-f\d]{6,}(?![a-z\d])"
_LETTERED_HASH = re.compile(rf"(?=\d*[a-f]){_HASH}")
# Such a number tells runs apart, and so does a date.
_OF_A_RUN = re.compile(rf"(?<![a-z])(?:run|seed|exp|trial|version|v|lr)[-_=]?\d+|{_DATE}", re.IGNORECASE)
_OF_A_PART = re.compile(r"(?:rank|shard|part|chunk|gpu|worker|proc|process|pid|node|of)[-_=]?\d+", re.IGNORECASE)
_PLAIN_STEP = re.compile(r"(?:[a-z_]*(?:completion|rollout|sample|generation)s?[-_])?(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class DumpFile:
    """One file, with what its path says."""

    path: Path
    step: int | None
    split: Split
    family: str  # the pattern of its path, which the files of the other steps share


def families(files: Iterable[Path], root: Path | None) -> dict[str, list[DumpFile]]:
    """The files that differ only in their numbers, each family in the order of these."""
    found = defaultdict(list)
    for path in files:
        file = describe(path, root or path.parent)
        found[file.family].append(file)
    _add_starting_model(found)
    for family, members in found.items():
        members = found[family] = _across_epochs(_by_changing_number(members, root), root)
        members.sort(key=lambda file: (file.step or 0, [int(n[:18]) for n in re.findall(r"\d+", str(file.path))]))
    return dict(sorted(found.items()))


def _add_starting_model(found: dict[str, list[DumpFile]]) -> None:
    """Make `base.jsonl` step 0 of `step-#.jsonl`."""
    for family, files in list(found.items()):
        parts = STARTING_MODEL.split(family)
        if len(parts) != 2 or files[0].step is not None:
            continue
        pattern = re.compile(r"[a-zA-Z_-]*#".join(map(re.escape, parts)))
        later = next(filter(pattern.fullmatch, found), None)
        if later and all(file.step for file in found[later]):
            found[later] += [replace(file, step=0, family=later) for file in found.pop(family)]


def _by_changing_number(files: list[DumpFile], root: Path | None) -> list[DumpFile]:
    """Where no word in the paths says which of their numbers is the step, it is the first that differs among them."""
    numbers = []
    for file in files:
        name = str(file.path).removeprefix(str(root or file.path.parent))
        if _first_number(_STEPS, name) is not None or _TABLE_SUFFIX.search(name):
            return files
        numbers.append(_COUNT.findall(_without_noise(name)))
    for counts in zip(*numbers, strict=False):
        if len(set(counts)) > 1:
            return [replace(file, step=int(count)) for file, count in zip(files, counts, strict=True)]
    return files


def _across_epochs(files: list[DumpFile], root: Path | None) -> list[DumpFile]:
    """With steps that go on, where the paths count them from the start in each epoch."""
    by_epoch = defaultdict(list)
    for file in files:
        epoch = _EPOCH.search(str(file.path).removeprefix(str(root or file.path.parent)))
        if epoch is None or file.step is None:
            return files
        by_epoch[int(epoch[1])].append((file.step, file))
    counted = []
    last = -1
    for _, members in sorted(by_epoch.items()):
        steps = [step for step, _ in members]
        offset = max(last + 1 - min(steps), 0)
        counted += [replace(file, step=step + offset) for step, file in members]
        last = max(steps) + offset
    return counted


def describe(path: Path, root: Path) -> DumpFile:
    """`root` is the folder that the user gave, or the file itself."""
    name = path.name if path == root else path.relative_to(root).as_posix()
    split: Split = "eval" if vocabulary.names_an_evaluation(name) else "train"
    table = _TABLE_SUFFIX.search(name)
    if table:
        return DumpFile(path, int(table[1]), split, _TABLE_SUFFIX.sub("_#.table.json", name))
    folder, slash, file_name = name.rpartition("/")
    if _first_number(_STEPS, file_name) is not None:  # then a time in it is that of the step
        file_name = re.sub(_DATE, "#", file_name)
    family = re.sub(
        rf"({_OF_A_RUN.pattern})|{_HASH}|\d+",
        lambda number: number[1] or "#",
        _UUID.sub("#", folder + slash + file_name),
        flags=re.IGNORECASE,
    )
    return DumpFile(path, _step_in(name, is_alone=path == root), split, family)


def _step_in(name: str, *, is_alone: bool) -> int | None:
    labelled = _first_number(_STEPS, name)
    if labelled is not None:
        return labelled
    stem = _SUFFIXES.sub("", name)
    if is_alone:
        plain = _PLAIN_STEP.fullmatch(stem)
        return int(plain[1]) if plain and not _OF_A_RUN.search(stem) else None
    return _first_number(_BARE_STEPS, _without_noise(stem))


def _without_noise(name: str) -> str:
    for noise in (_UUID, _OF_A_RUN, _OF_A_PART, _LETTERED_HASH):
        name = noise.sub("", name)
    return name


def _first_number(patterns: Iterable[re.Pattern[str]], text: str) -> int | None:
    for pattern in patterns:
        found = pattern.search(text)
        if found:
            return int(found[1])
    return None


def layout_of(files: list[DumpFile], names: NameMap) -> Layout:
    """From the first rollouts of a family. Raises NoDump if it holds none that can be told."""
    problem = NoDump("it holds no rollouts.")
    leaves: list[Leaf] = []
    for number, file in enumerate(files[:_FEWEST_ROLLOUTS]):
        if len(leaves) >= _FEWEST_ROLLOUTS or (not leaves and number == _FILES_TRIED):
            break
        try:
            leaves += islice(_first_leaves(file.path, names), _SAMPLE_ROLLOUTS)
        except LogError as error:
            problem = NoDump(str(error))
    if not leaves:
        raise problem
    one_step = files[0].step is not None and len(files) > 1
    is_trls_file = _TRLS_FILE.fullmatch(files[0].path.name) is not None
    return choose_layout(leaves, names, one_step=one_step, is_trls_file=is_trls_file)


def _first_leaves(path: Path, names: NameMap) -> Iterator[Leaf]:
    flattener = Flattener(names)
    size = 0
    with opened(path) as log:
        form = form_of(log, names.all_names())
        if form and form.name == "JSON" and not _names_a_text(log.text_head, names):
            return
        for record in form.read(log, LogMetadata()) if form else ():
            for leaf in flattener.leaves(record):
                yield leaf
                size += sum(len(value) for value in leaf.values() if type(value) in (str, list))
                if size > _SAMPLE_CHARACTERS:
                    return


def _names_a_text(head: str, names: NameMap) -> bool:
    """Whether some JSON begins with a key that only a dump has. A long log is then not parsed twice."""
    for key in set(_KEY.findall(head)):
        if vocabulary.is_text(key) or vocabulary.group_rank(key):
            return True
        if key == "columns" or any(name.endswith(key) for name in names.all_names()):
            return True
    return False
