"""Checks a pack: its files against the manifest, its claims against its records, and its signature."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import TypeVar

import msgspec

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.proof.artifacts import differences, hash_artifact
from grpo_guard.proof.format1 import assessment as format1
from grpo_guard.proof.format1 import schema as schema1
from grpo_guard.proof.format1.assessment import json_file, settings_file
from grpo_guard.proof.format1.evidence import RUN, Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import CLAIMS, RECORDS, SETTINGS, SUMMARY, TERMS
from grpo_guard.proof.format2.assessment import assess
from grpo_guard.proof.format2.documents import Documents, claim_row
from grpo_guard.proof.format2.history import read_history
from grpo_guard.proof.format2.learned import in_words
from grpo_guard.proof.format2.schema import PAGE, REPORT, Assessment, Claim, Terms
from grpo_guard.proof.manifest import SIGNATURE, Problem, check_files, format_of, listed_names
from grpo_guard.proof.signing import SIGNER, PublicKey, check_signature
from grpo_guard.store.pack_contents import MANIFEST, MAX_MEBIBYTES, MEBIBYTE, Contents, Unreadable, open_pack

# Far above what two SciPy builds differ by, and far below the three digits that a summary shows.
TOLERANCE = 1e-7
_EXCERPT = 50
# Another heading would be read first, and the rest would keep the opening from being shown.
_NOT_BEFORE_THE_OPENING = re.compile(rb"<(?:h[1-6]|section|script|template|!--)", re.IGNORECASE)

AnyAssessment = schema1.Assessment | Assessment
_Assessed = TypeVar("_Assessed", schema1.Assessment, Assessment)


@dataclass(frozen=True)
class Verification:
    """What a check of a pack found. The pack is sound if there is an assessment, and no problem."""

    problems: tuple[Problem, ...]  # at most one for each file
    files: int = 0  # how many the manifest covers
    manifest_sha256: str | None = None
    signer: str | None = None  # the fingerprint of the key, if the signature is valid
    assessment: AnyAssessment | None = None  # as recomputed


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


def assessment_lines(assessment: AnyAssessment) -> Iterator[str]:
    """A pack's verdict, bad news, claims and learned behaviors, for a terminal."""
    yield f"Verdict: {assessment.verdict}. Bad news:{'' if assessment.bad_news else ' none.'}"
    for news in assessment.bad_news:
        yield f"  - {one_line(news.text, 200)}"
    yield "Claims:"
    for claim in assessment.claims:
        statement, status, estimate, interval, count = claim_row(Claim.of(claim))
        line = f"  {status:13}  {statement}"
        if estimate:
            line += f": {estimate} ({interval}, over {count})"
        yield line
    if isinstance(assessment, Assessment) and assessment.learned is not None:
        yield "What the model learned:"
        for behavior in assessment.learned.behaviors:
            yield f"  - {behavior.name}: {in_words(behavior)}"
        yield f"  {assessment.learned.basis}"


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


def _recompute(contents: Contents, copies: dict[str, Path | None], problems: list[Problem]) -> AnyAssessment | None:
    """The assessment that the records give. Where the pack says otherwise is added to `problems`."""
    assessment: AnyAssessment
    try:
        evidence = Evidence(contents)
        if format_of(contents) == 1:
            if read_history(evidence).format_version != 1:  # the rules of format 1 would hide its bad news
                problems.append(Problem("wrong", MANIFEST, "a pack of format 1 cannot hold a run of a later format"))
                return None
            terms = document(contents, TERMS, schema1.Terms)
            assessment = format1.assess(evidence, terms)
            problems += _check_format1(assessment, evidence, terms)
        else:
            terms = document(contents, TERMS, Terms)
            assessment = assess(evidence, terms)
            problems += _check_format2(assessment, evidence, terms)
        problems += _compare(contents, SETTINGS, settings_file(evidence))
    except Unreadable as error:
        problems.append(Problem("unreadable", error.name, error.why))
        return None
    except RecursionError:
        problems.append(Problem("unreadable", RUN, "its settings are nested too deeply"))
        return None
    problems += _check_copies(terms, copies)
    return assessment


def _check_format1(assessment: schema1.Assessment, evidence: Evidence, terms: schema1.Terms) -> Iterator[Problem]:
    stated = _as_stated(evidence.contents, assessment)
    yield from _compare(evidence.contents, CLAIMS, json_file(stated))
    yield from _compare(evidence.contents, SUMMARY, format1.summary_file(stated, evidence, terms))


def _check_format2(assessment: Assessment, evidence: Evidence, terms: Terms) -> Iterator[Problem]:
    contents = evidence.contents
    stated = _as_stated(contents, assessment)
    documents = Documents(stated, evidence, terms)
    yield from _compare(contents, CLAIMS, json_file(stated))
    yield from _compare(contents, SUMMARY, documents.summary())
    yield from _compare(contents, REPORT, documents.markdown_opening(), only_its_start=True)
    if PAGE not in contents.files:
        yield Problem("missing", PAGE)
        return
    before, opening, _ = contents.read(PAGE).partition(documents.page_opening())
    if not opening or _NOT_BEFORE_THE_OPENING.search(before):
        yield Problem("wrong", PAGE, "it does not open with the verdict, bad news and claims that the records give")


def _as_stated(contents: Contents, assessment: _Assessed) -> _Assessed:
    """The pack's own assessment if it agrees with the recomputed one, so that no last digit is rounded another way."""
    try:
        stated = document(contents, CLAIMS, type(assessment))
    except Unreadable:
        return assessment
    return stated if _close(msgspec.to_builtins(stated), msgspec.to_builtins(assessment)) else assessment


def _close(stated: object, computed: object, scale: float = 0.0) -> bool:
    """One end of an interval can lie near 0, so its tolerance is taken from the other."""
    if isinstance(stated, dict) and isinstance(computed, dict):
        return list(stated) == list(computed) and all(_close(stated[name], value) for name, value in computed.items())
    if isinstance(stated, tuple) and isinstance(computed, tuple) and len(stated) == len(computed):
        scale = max((abs(value) for value in computed if isinstance(value, float)), default=0.0)
        return all(_close(one, other, scale) for one, other in zip(stated, computed, strict=True))
    if isinstance(stated, float) and isinstance(computed, float):
        return math.isclose(stated, computed, rel_tol=TOLERANCE, abs_tol=TOLERANCE * scale)
    return bool(stated == computed)


def _compare(contents: Contents, name: str, expected: bytes, *, only_its_start: bool = False) -> list[Problem]:
    """The first line in which a file differs, if any does."""
    if name not in contents.files:
        return [Problem("missing", name)]
    expected_lines = expected.splitlines(keepends=True)
    stored_lines = islice(contents.lines(name), len(expected_lines) if only_its_start else None)
    for number, (stored, computed) in enumerate(zip_longest(stored_lines, expected_lines, fillvalue=b""), 1):
        if stored != computed:
            said, given = _excerpts(stored.decode(errors="replace"), computed.decode())
            return [Problem("wrong", name, f'line {number} says "{said}", and the records give "{given}"')]
    return []


def _excerpts(stored: str, computed: str) -> tuple[str, str]:
    """The two lines, around the first character in which they differ."""
    same = len(computed)
    for place, (one, other) in enumerate(zip(stored, computed, strict=False)):
        if one != other:
            same = place
            break
    start = max(0, same - _EXCERPT // 2)
    return stored[start : start + _EXCERPT].strip(), computed[start : start + _EXCERPT].strip()


def _check_copies(terms: schema1.Terms, copies: dict[str, Path | None]) -> Iterator[Problem]:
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
