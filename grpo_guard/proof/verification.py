"""Checks a pack: its files against the manifest, its claims against its records, and its signature."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from types import ModuleType

import msgspec

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.proof.artifacts import differences, hash_artifact
from grpo_guard.proof.format1 import assessment as format1
from grpo_guard.proof.format1.assessment import claim_row, json_file, settings_file
from grpo_guard.proof.format1.evidence import RUN, Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import CLAIMS, RECORDS, SETTINGS, SUMMARY, TERMS, Assessment, Terms
from grpo_guard.proof.format2 import assessment as format2
from grpo_guard.proof.manifest import SIGNATURE, Problem, check_files, format_of, listed_names
from grpo_guard.proof.signing import SIGNER, PublicKey, check_signature
from grpo_guard.store.pack_contents import MANIFEST, MAX_MEBIBYTES, MEBIBYTE, Contents, Unreadable, open_pack

# Far above what two SciPy builds differ by, and far below the three digits that a summary shows.
TOLERANCE = 1e-7
_EXCERPT = 50


@dataclass(frozen=True)
class Verification:
    """What a check of a pack found. The pack is sound if there is an assessment, and no problem."""

    problems: tuple[Problem, ...]  # at most one for each file
    files: int = 0  # how many the manifest covers
    manifest_sha256: str | None = None
    signer: str | None = None  # the fingerprint of the key, if the signature is valid
    assessment: Assessment | None = None  # as recomputed


def verify_pack(
    path: Path,
    *,
    key: PublicKey | None = None,
    checkpoint: Path | None = None,
    dataset: Path | None = None,
    max_bytes: int = MAX_MEBIBYTES * MEBIBYTE,
) -> Verification:
    """Check a pack. What is no pack at all, or is too large, raises InputError.

    Args:
        path: A folder or a zip.
        key: The public key that must have signed it.
        checkpoint: The reviewer's copy, to compare with the pack's hash.
        dataset: The same, of the dataset.
        max_bytes: A larger pack is refused.
    """
    with open_pack(path, max_bytes) as contents:
        if not any(name in contents.files for name in (MANIFEST, SUMMARY, RUN)):
            raise InputError(f"{path} is not a proof pack: it has no {MANIFEST}. `grpo-guard proof` builds one.")
        problems = check_files(contents)
        if problems is None:
            return Verification((Problem("changed" if MANIFEST in contents.files else "missing", MANIFEST),))
        signer = _signer(contents, key, problems)
        assessment = None
        # From damaged records, a sound summary would look wrong.
        if not any(problem.name == TERMS or problem.name.startswith(f"{RECORDS}/") for problem in problems):
            assessment = _recompute(contents, {"checkpoint": checkpoint, "dataset": dataset}, problems)
        first_by_file: dict[str, Problem] = {}
        for problem in problems:
            first_by_file.setdefault(problem.name, problem)
        files = len(listed_names(contents))
        return Verification(tuple(first_by_file.values()), files, contents.sha256(MANIFEST), signer, assessment)


def assessment_lines(assessment: Assessment) -> Iterator[str]:
    """A pack's verdict, bad news and claims, for a terminal."""
    yield f"Verdict: {assessment.verdict}. Bad news:{'' if assessment.bad_news else ' none.'}"
    for news in assessment.bad_news:
        yield f"  - {one_line(news.text, 200)}"
    yield "Claims:"
    for claim in assessment.claims:
        statement, status, estimate, interval, count = claim_row(claim)
        line = f"  {status:13}  {statement}"
        if estimate:
            line += f": {estimate} ({interval}, over {count})"
        yield line


def _signer(contents: Contents, key: PublicKey | None, problems: list[Problem]) -> str | None:
    """The fingerprint of a valid signature. What is amiss with it is added to `problems`."""
    signed = SIGNATURE in contents.files or SIGNER in contents.files
    if not (signed or key) or any(problem.name == SIGNER for problem in problems):
        return None
    result = check_signature(contents, key)
    if isinstance(result, Problem):
        problems.append(result)
        return None
    return result


def _recompute(contents: Contents, copies: dict[str, Path | None], problems: list[Problem]) -> Assessment | None:
    """The assessment that the records give. Where the pack says otherwise is added to `problems`."""
    try:
        terms = document(contents, TERMS, Terms)
        evidence = Evidence(contents)
        rules: ModuleType = format2
        if format_of(contents) == 1:
            rules = format1
            if document(contents, RUN, format2.RunHistory).format_version != 1:  # its rules would hide bad news
                problems.append(Problem("wrong", MANIFEST, "a pack of format 1 cannot hold a run of a later format"))
        assessment: Assessment = rules.assess(evidence, terms)
        # The stored figures, if they agree, are rounded for the summary: no last digit can then tip another way.
        stated = _stated(contents, assessment) or assessment
        expected = {
            CLAIMS: json_file(stated),
            SUMMARY: rules.summary_file(stated, evidence, terms),
            SETTINGS: settings_file(evidence),
        }
        for name, content in expected.items():
            problem = _compare(contents, name, content)
            if problem:
                problems.append(problem)
    except Unreadable as error:
        problems.append(Problem("unreadable", error.name, error.why))
        return None
    except RecursionError:
        problems.append(Problem("unreadable", RUN, "its settings are nested too deeply"))
        return None
    problems += _check_copies(terms, copies)
    return assessment


def _stated(contents: Contents, assessment: Assessment) -> Assessment | None:
    """The pack's own assessment, if it agrees with the recomputed one."""
    try:
        stated = document(contents, CLAIMS, Assessment)
    except Unreadable:
        return None
    return stated if _close(msgspec.to_builtins(stated), msgspec.to_builtins(assessment)) else None


def _close(stated: object, computed: object, scale: float = 0.0) -> bool:
    """One end of an interval can lie near 0, so its tolerance is taken from the other."""
    if isinstance(stated, dict) and isinstance(computed, dict):
        return all(_close(stated[name], value) for name, value in computed.items())
    if isinstance(stated, tuple) and isinstance(computed, tuple) and len(stated) == len(computed):
        scale = max((abs(value) for value in computed if isinstance(value, float)), default=0.0)
        return all(_close(one, other, scale) for one, other in zip(stated, computed, strict=True))
    if isinstance(stated, float) and isinstance(computed, float):
        return math.isclose(stated, computed, rel_tol=TOLERANCE, abs_tol=TOLERANCE * scale)
    return bool(stated == computed)


def _compare(contents: Contents, name: str, expected: bytes) -> Problem | None:
    if name not in contents.files:
        return Problem("missing", name)
    lines = zip_longest(contents.lines(name), expected.splitlines(keepends=True), fillvalue=b"")
    for number, (stored, computed) in enumerate(lines, 1):
        if stored != computed:
            said, given = _excerpts(stored.decode(errors="replace"), computed.decode())
            return Problem("wrong", name, f'line {number} says "{said}", and the records give "{given}"')
    return None


def _excerpts(stored: str, computed: str) -> tuple[str, str]:
    """The two lines, around the first character in which they differ."""
    same = len(computed)
    for place, (one, other) in enumerate(zip(stored, computed, strict=False)):
        if one != other:
            same = place
            break
    start = max(0, same - _EXCERPT // 2)
    return stored[start : start + _EXCERPT].strip(), computed[start : start + _EXCERPT].strip()


def _check_copies(terms: Terms, copies: dict[str, Path | None]) -> Iterator[Problem]:
    for kind, path in copies.items():
        if path is None:
            continue
        packed = getattr(terms, kind)
        if packed is None:
            yield Problem("missing", f"the {kind}'s hash", "the pack was made without it")
            continue
        copy = hash_artifact(path)
        if copy.sha256 != packed.sha256:
            yield Problem("wrong", str(path), f"it is not the pack's {kind}{differences(packed, copy)}")
