"""Copies a run's records into a pack, without its secrets, and with no more text than its claims and audits need."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from grpo_guard._core import findings_page
from grpo_guard._core.errors import InputError
from grpo_guard._core.masking import Masker
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.proof.field_rules import Rule
from grpo_guard.proof.format2.schema import PAGE
from grpo_guard.proof.no_text import AllowList
from grpo_guard.proof.text_budget import keep_within_budget
from grpo_guard.records import Setup
from grpo_guard.report.learning import for_the_report
from grpo_guard.store import streams
from grpo_guard.store.audits import LATEST_AUDIT
from grpo_guard.store.files import strict, whole_lines
from grpo_guard.store.pack_contents import unportable
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import short_columns

# The run may still be writing. These go first and the rounds are then waited for, so that no false gap is shown.
_FIRST = (streams.RUN.file, streams.STEPS.file)
_JSON = (".json", ".jsonl")
# The pack makes its own of these, from the masked records.
_RENDERED = (streams.REPORT.file, streams.PLOT.file, PAGE, LATEST_AUDIT, findings_page.FILE)
_ROUNDS = tuple(stream.file for stream in streams.ROUNDS.values())
# How long the pack of a live run waits for the rounds of the steps that it has copied.
ROUNDS_PATIENCE_SECONDS = 10.0
# In format 1 a round may hold its text. In JSON these can only be keys.
_TEXT_FIELD = re.compile(rb'"(?:prompt|completion|history)":(?! ?null)')


@dataclass(frozen=True)
class Copied:
    """What a copy lacks, as the pack's terms state it."""

    secrets_masked: int
    files_left_out: int
    texts_left_out: int


def copy_records(run: Path, records: Path, *, text: bool) -> Copied:
    """Copy the run folder `run` to `records`. Only JSON is copied: a secret in any other file could not be found."""
    masker = Masker(any_field_value=True)
    left_out = 0
    records.mkdir(parents=True)
    misnamed = unportable(map(str, _names(run)))
    for name in _names(run):
        source = run / name
        if str(name) in misnamed or source.is_symlink() or not source.is_file() or name.suffix not in _JSON:
            left_out += 1
        else:
            _copy_masked(source, records / name, masker)
        if str(name) == streams.STEPS.file:
            _await_rounds(RunReader(run))
    if not (records / streams.EXPLANATION.file).exists():
        _study_behaviors(RunReader(run), records / streams.EXPLANATION.file, masker)
    if text:
        return Copied(masker.count, left_out, keep_within_budget(RunReader(records)))
    return Copied(masker.count, left_out + _strip_text(records), 0)


def _study_behaviors(run: RunReader, target: Path, masker: Masker) -> None:
    """For a run that has stored no explanation, as one of release 0.1. It needs text that the pack will lack."""
    running = RunningStudy(Setup.of_guarded_run(run.info().settings, {}).reward_weights)
    running.restore(run)
    study = running.study()
    if study is not None:
        shown = for_the_report(study.explanation, with_examples=True)
        stored = strict(shown) | {"marks": study.marks(behavior.name for behavior in shown.behaviors)}
        target.write_bytes(_encoded(masker.mask(stored), target))


def _names(folder: Path) -> Iterator[PurePosixPath]:
    """Lazy, so that the rest of the folder is listed after the first files have been copied."""
    for name in _FIRST:
        if (folder / name).exists():
            yield PurePosixPath(name)
    names = []
    for path in folder.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            names.append(path.relative_to(folder).as_posix())
    for name in sorted(names):
        parts = name.split("/")
        hidden = any(part.startswith(".") for part in parts)
        is_bulk_text = parts[-1] == streams.RECENT_ROUNDS.file or streams.ROLLOUT_FOLDER in parts[-2:-1]
        is_in_transit = name.endswith(streams.COMMAND_SUFFIX)
        if not hidden and not is_in_transit and not is_bulk_text and name not in _FIRST and parts[-1] not in _RENDERED:
            yield PurePosixPath(name)


def _copy_masked(source: Path, target: Path, masker: Masker) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("wb") as copy:
        for record in _records(original, source):
            if source.name in _ROUNDS and _TEXT_FIELD.search(record):
                record = _round_without_text(record, source)
            copy.write(_masked(record, masker, source))


def _await_rounds(run: RunReader) -> None:
    """A live run stores a step at once, and its round a little later."""
    info = run.info()
    if info.status != "running" or info.silent:
        return
    deadline = time.monotonic() + ROUNDS_PATIENCE_SECONDS
    with suppress(InputError):  # whoever reads the copy will report the damage
        wanted = max((row.step for row in run.read(streams.STEPS) if row.degenerate_share is not None), default=0)
        while run.last_round_step() < wanted and time.monotonic() < deadline:
            time.sleep(0.1)


def _round_without_text(record: bytes, path: Path) -> bytes:
    try:
        row = json.loads(record)
        for group in row["groups"]:
            group.update(prompt=None, columns=short_columns(group.get("columns", {})))
            for rollout in group["rollouts"]:
                rollout.update(completion=None, history=None)
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, so its text cannot be taken out.") from None
    return _encoded(row, path)


def _masked(record: bytes, masker: Masker, path: Path) -> bytes:
    """What holds no secret keeps its bytes."""
    if not masker.may_apply(record):
        return record
    try:
        original = json.loads(record)
        masked = masker.mask(original)
    except (ValueError, RecursionError):  # damage, which whoever reads this file will report
        text: str = masker.mask(record.decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")
    if masked == original:
        return record
    return _encoded(masked, path)


def _strip_text(records: Path) -> int:
    """In the copy, which holds still. Returns how many files it left out."""
    allowed = AllowList(RunReader(records))
    left_out = 0
    for name in list(_names(records)):
        path = records / name
        rule = allowed.rule_for(path)
        if rule is None:
            path.unlink()
            left_out += 1
            continue
        try:
            _rewrite(path, rule)
        except (ValueError, RecursionError, TypeError):
            raise InputError(f"{path} is damaged, so its text cannot be taken out.") from None
    for folder in sorted(filter(Path.is_dir, records.rglob("*")), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    return left_out


def _rewrite(path: Path, rule: Rule) -> None:
    draft = path.with_name(f".{path.name}")
    with path.open("rb") as original, draft.open("wb") as copy:
        for record in _records(original, path):
            if record.strip() or path.suffix == ".json":
                copy.write(_encoded(rule(json.loads(record)), path))
    draft.replace(path)


def _records(file: BinaryIO, path: Path) -> Iterable[bytes]:
    if path.suffix == ".jsonl":
        return whole_lines(file)
    return [file.read()]


def _encoded(value: object, path: Path) -> bytes:
    if path.suffix == ".jsonl":
        return json.dumps(value, separators=(",", ":")).encode() + b"\n"
    return json.dumps(value, indent=2).encode() + b"\n"
