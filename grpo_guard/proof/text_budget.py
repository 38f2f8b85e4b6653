"""Keeps the text in a pack within a budget, so that a long run of long completions passes the limits of `verify`."""

import json
import math
from pathlib import Path
from typing import Any

from grpo_guard.store import streams
from grpo_guard.store.files import whole_lines
from grpo_guard.store.pack_contents import MEBIBYTE
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import TEXT_LEFT_OUT

# For all the audits of one attempt. Their readable copies take up to as much again, and the numbers of a million
# rollouts about 500 MiB, which together stay under the 1,024 MiB that `verify` takes by default.
AUDIT_BYTES = 128 * MEBIBYTE
# For one audit or comparison. It is half of what `verify` reads of one record.
RECORD_BYTES = 64 * MEBIBYTE


def keep_within_budget(records: RunReader) -> int:
    """Take the text out of what is too much in a pack's copy of a run. Returns how many files lost some.

    Audits lose it evenly over the run. One with a labelled sample keeps it, so that a reviewer can check the label.
    """
    labelled = set(records.labels())
    changed = 0
    for attempt in (records, *records.attempts()):
        sizes = {path: path.stat().st_size for path in attempt.audit_files()}
        stride = max(1, math.ceil(sum(sizes.values()) / AUDIT_BYTES))
        for from_the_end, path in enumerate(reversed(sizes)):
            if sizes[path] > RECORD_BYTES:
                changed += _thin_audit(path, spared=set())
            elif from_the_end % stride:
                changed += _thin_audit(path, spared=labelled)
    if records.size(streams.COMPARISONS) > RECORD_BYTES:
        _thin_comparisons(records.path(streams.COMPARISONS))
        changed += 1
    return changed


def _thin_audit(path: Path, spared: set[str]) -> bool:
    try:
        audit = json.loads(path.read_bytes())
        if any(sample.get("id") in spared for sample in audit["samples"]):
            return False
        for sample in audit["samples"]:
            sample.update(prompt=TEXT_LEFT_OUT, completion=TEXT_LEFT_OUT, history=None)
            _thin_group(sample["group"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return False  # whoever reads the copy will report the damage
    path.write_text(json.dumps(audit) + "\n", encoding="utf-8")
    return True


def _thin_comparisons(path: Path) -> None:
    draft = path.with_name(f".{path.name}")
    with path.open("rb") as original, draft.open("wb") as copy:
        for line in whole_lines(original):
            try:
                comparison = json.loads(line)
                for group in (*comparison["start"], *comparison["trained"]):
                    _thin_group(group)
            except (ValueError, KeyError, TypeError, AttributeError):
                copy.write(line)
            else:
                copy.write(json.dumps(comparison).encode() + b"\n")
    draft.replace(path)


def _thin_group(group: dict[str, Any]) -> None:
    group.update(prompt=TEXT_LEFT_OUT, columns={})
    for rollout in group["rollouts"]:
        rollout.update(completion=TEXT_LEFT_OUT, history=None)
