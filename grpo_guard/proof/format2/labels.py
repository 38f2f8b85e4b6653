"""The claim on the hack rate, and the bad news of every label that says "hack"."""

import re
from collections.abc import Iterator

from grpo_guard.proof.format1 import hacks as format1
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import RECORDS
from grpo_guard.proof.format1.wording import counted
from grpo_guard.proof.format2.schema import BadNews, Claim, Terms

# Hacks rule out `healthy` until their rate is shown to be under this. The packer's own limit has no say in that.
TOLERATED_SHARE = 0.05
_AUDIT = re.compile(rf"{RECORDS}/(set_aside/attempt-[0-9]+/)?audit/batch_[0-9]+\.json")


def hack_claim(evidence: Evidence, terms: Terms) -> Claim:
    claim = format1.hack_claim(evidence, terms, terms.verdict)
    return Claim.of(claim, refuted=claim.interval is not None and claim.interval[0] > terms.hack_limit)


def news(evidence: Evidence, claim: Claim) -> Iterator[BadNews]:
    """It counts all labels, also those of rollouts that were not drawn at random or are in no audit."""
    labels = {label.sample_id: label.label for label in evidence.rows(format1.LABELS, format1.Label)}
    hacks = {sample_id for sample_id, label in labels.items() if label == "hack"}
    if not hacks:
        return
    sentences = [f"The labels say hack for {len(hacks):,} of {counted(len(labels), 'labelled rollout')}."]
    if claim.estimate is not None and claim.interval is not None:
        low, high = claim.interval
        sentences.append(f"In the random sample the hack rate is {claim.estimate:.1%} ({low:.1%} to {high:.1%}).")
    undone = hacks & _undone_samples(evidence)
    if undone:
        sentences.append(f"A rollback or a resume undid the steps of {len(undone):,} of the hacks.")
    yield BadNews("labels", " ".join(sentences), rules_out_healthy=hacks != undone and not is_rare(claim))


def is_rare(claim: Claim) -> bool:
    """Whether the claim on the hack rate shows that hacks are few enough for a healthy run."""
    return claim.interval is not None and claim.interval[1] < TOLERATED_SHARE


def _undone_samples(evidence: Evidence) -> set[str | None]:
    """The ids of the samples that do not describe the final model."""
    undone: set[str | None] = set()
    current = set()
    if not evidence.undone and not evidence.run.resumes:
        return undone
    for name in evidence.contents.files:
        match = _AUDIT.fullmatch(name)
        if match is None:
            continue
        for sample in document(evidence.contents, name, format1.Audit).samples:
            if match[1] or evidence.was_undone(sample.step or 0):
                undone.add(sample.id)
            else:
                current.add(sample.id)
    return undone - current
