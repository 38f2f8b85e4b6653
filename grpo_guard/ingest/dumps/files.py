"""Finds the files of a dump, and reads from their names which step each is of."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.flatten import Flattener, Leaf
from grpo_guard.ingest.dumps.layout import Layout, NoDump, choose_layout
from grpo_guard.ingest.dumps.records import form_of
from grpo_guard.ingest.formats import opened
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.records import Split

_SAMPLE_ROLLOUTS = 256
_SAMPLE_CHARACTERS = 2**24
# A family's first file may be empty, or half written.
_FILES_TRIED = 3
_STEP = re.compile(
    r"(?:step|iter|iteration|checkpoint|ckpt|update|round|batch|epoch)s?[-_= ]?(\d{1,12})", re.IGNORECASE
)
_TABLE_SUFFIX = re.compile(r"_(\d+)_[0-9a-f]{8,}\.table\.json$")  # W&B's count of calls, and a hash
_KEY = re.compile(r'"([^"\\]{1,60})" ?:')
_DATE = r"(?<!\d)20\d\d-?\d\d-?\d\d[-_T\d]*"
_HASH = r"(?<![a-z\d])(?=[a-f]*\d)[a-f\d]{6,}(?![a-z\d])"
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
    for members in found.values():
        members.sort(key=lambda file: (file.step or 0, [int(n[:18]) for n in re.findall(r"\d+", str(file.path))]))
    return dict(sorted(found.items()))


def describe(path: Path, root: Path) -> DumpFile:
    """`root` is the folder that the user gave, or the file itself."""
    name = path.name if path == root else path.relative_to(root).as_posix()
    split: Split = "eval" if vocabulary.names_an_evaluation(name) else "train"
    if _TABLE_SUFFIX.search(name):
        return DumpFile(path, None, split, _TABLE_SUFFIX.sub("_#.table.json", name))
    folder, slash, file_name = name.rpartition("/")
    if _STEP.search(file_name):  # then a time in it is that of the step
        file_name = re.sub(_DATE, "#", file_name)
    family = re.sub(
        rf"({_OF_A_RUN.pattern})|{_HASH}|\d+",
        lambda number: number[1] or "#",
        folder + slash + file_name,
        flags=re.IGNORECASE,
    )
    return DumpFile(path, _step_in(name, is_alone=path == root), split, family)


def _step_in(name: str, *, is_alone: bool) -> int | None:
    labelled = _STEP.findall(name)
    if labelled:
        of_a_step = re.search(r"step[-_= ]?(\d{1,12})", name, re.IGNORECASE)
        return int(of_a_step[1] if of_a_step else labelled[0])
    stem = name.partition(".")[0]
    if is_alone:
        plain = _PLAIN_STEP.fullmatch(stem)
        return int(plain[1]) if plain and not _OF_A_RUN.search(stem) else None
    numbers = re.findall(r"(?<![\d.])\d{1,9}(?![\d.])", _OF_A_PART.sub("", _OF_A_RUN.sub("", stem)))
    return int(numbers[0]) if numbers else None


def layout_of(files: list[DumpFile], names: NameMap) -> Layout:
    """From the first rollouts of a family. Raises NoDump if it holds none that can be told."""
    problem = NoDump("it holds no rollouts.")
    for file in files[:_FILES_TRIED]:
        try:
            leaves = list(islice(_first_leaves(file.path, names), _SAMPLE_ROLLOUTS))
        except LogError as error:
            problem = NoDump(str(error))
            continue
        if leaves:
            return choose_layout(leaves, names, one_step=file.step is not None and len(files) > 1)
    raise problem


def _first_leaves(path: Path, names: NameMap) -> Iterator[Leaf]:
    flattener = Flattener(names)
    size = 0
    with opened(path) as log:
        form = form_of(log, names.all_names())
        if form and form.name.startswith("JSON") and not _names_a_text(log.text_head, names):
            return
        for record in form.read(log, LogMetadata()) if form else ():
            for leaf in flattener.leaves(record):
                yield leaf
                size += sum(len(value) for value in leaf.values() if type(value) in (str, list))
                if size > _SAMPLE_CHARACTERS:
                    return


def _names_a_text(head: str, names: NameMap) -> bool:
    """Whether the start of some JSON has a key that only a dump would have. A long log is then not parsed twice."""
    for key in set(_KEY.findall(head)):
        if vocabulary.completion_rank(key) or vocabulary.prompt_rank(key) or vocabulary.group_rank(key):
            return True
        if key == "columns" or any(name.endswith(key) for name in names.all_names()):
            return True
    return False
