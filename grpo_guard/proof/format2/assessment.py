"""From a pack's records and terms to its claims and its summary."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from grpo_guard.proof.format1 import assessment as format1
from grpo_guard.proof.format1.evidence import RUN, Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import Assessment, BadNews, Count, Terms
from grpo_guard.proof.format1.wording import counted, line
from grpo_guard.proof.format2 import commands

_TEXT_HELD = (
    "- **Text:** only that of the audited groups, the post-mortems and the held-out comparisons. Of the other\n"
    "  rollouts the pack holds the numbers, and their dataset columns cut to 200 characters.\n"
)
# By the key of `lost` in run.json: the noun, and what became of them.
_LOSSES = {
    "steps": ("step", "never stored"),
    "rollouts": ("rollout", "never stored"),
    "texts": ("rollout", "stored without text, and left out of the audits"),
    "other_records": ("other record", "never stored, which may be findings or actions"),
    "unranked_rollouts": ("rollout", "sampled only at random, and not searched for audits"),
}


class Parent(Struct):
    run_id: str
    step: Count


class Imported(Struct):
    source: str = ""
    format: str = ""


class RunHistory(Struct):
    """What `run.json` has gained in its format 2."""

    format_version: int = 1
    parent: Parent | None = None
    lost: dict[str, Count] = {}
    imported: Imported | None = None


def assess(evidence: Evidence, terms: Terms) -> Assessment:
    replies = commands.read_replies(evidence)
    evidence = commands.in_their_light(evidence, replies)
    if all(row.kl in (None, 0) and "kl" not in row.non_finite for row in evidence.steps):
        # Some trainers log 0 for a KL that they did not compute.
        evidence.steps = [msgspec.structs.replace(row, kl=None) for row in evidence.steps]
    assessment = format1.assess(evidence, terms)
    more_news = (*commands.news(replies), *_history_news(document(evidence.contents, RUN, RunHistory)))
    claims = tuple(commands.qualified(claim, replies) for claim in assessment.claims)
    return msgspec.structs.replace(assessment, bad_news=(*assessment.bad_news, *more_news), claims=claims)


def summary_file(assessment: Assessment, evidence: Evidence, terms: Terms) -> bytes:
    summary = format1.summary_file(assessment, evidence, terms)
    summary = summary.replace(b" of 0, as of ", b", as of ", 1)  # an imported run may have no planned length
    return summary + _TEXT_HELD.encode() if terms.text else summary


def _history_news(history: RunHistory) -> Iterator[BadNews]:
    if history.imported is not None:
        source = line(f"{history.imported.source} ({history.imported.format})".strip(), 200)
        yield BadNews(
            "gap",
            f"The run was imported from {source}. The guard did not watch it train, so its records are only as true "
            "and as whole as those files.",
        )
    if history.parent is not None:
        parent = f"step {history.parent.step} of {line(history.parent.run_id, 100)}"
        yield BadNews("resume", f"The run branched off from {parent}, and no claim covers that run.")
    for kind, (noun, fate) in _LOSSES.items():
        if history.lost.get(kind):
            yield BadNews(
                "gap", f"The guard could not keep up or could not write: {counted(history.lost[kind], noun)} {fate}."
            )
