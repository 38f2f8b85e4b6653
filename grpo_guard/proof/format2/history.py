"""Where a run's records come from, and which of the steps that they lack are truly missing."""

import copy
from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from grpo_guard.proof.format1.evidence import RUN, Evidence
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import Count
from grpo_guard.proof.format1.wording import counted, line
from grpo_guard.proof.format2.labels import is_rare
from grpo_guard.proof.format2.schema import BadNews, Claim

# By the key of `lost` in run.json: the noun, and what became of them.
_LOSSES = {
    "steps": ("step", "never stored"),
    "rollouts": ("rollout", "never stored"),
    "texts": ("rollout", "stored without text, and left out of the audits"),
    "other_records": ("other record", "never stored, which may be findings or actions"),
    "unranked_rollouts": ("rollout", "sampled only at random, and not searched for audits"),
}


class Parent(Struct):
    """The run whose checkpoint this one went on from."""

    run_id: str
    step: Count
    labelled: Count = 0
    labelled_hacks: Count = 0


class Imported(Struct):
    """The files of another tool that the run folder was made of."""

    source: str = ""
    format: str = ""


class History(Struct):
    """What `run.json` has gained in its format 2."""

    format_version: int = 1
    parent: Parent | None = None
    lost: dict[str, Count] = {}
    imported: Imported | None = None


def read_history(evidence: Evidence) -> History:
    return document(evidence.contents, RUN, History)


def with_true_gaps(evidence: Evidence, history: History) -> Evidence:
    """The evidence without the gaps that are none: a parent's steps, and those between a sparse dump's.

    Of an imported run only a missing end is left, where the rollouts stop earlier than their own spacing explains.
    """
    evidence = copy.copy(evidence)
    if history.imported is not None:
        held = [round_.step for round_ in evidence.rounds]
        spacing = max((later - earlier for earlier, later in pairwise(held)), default=1)
        evidence.missing_steps = []
        evidence.missing_rounds = []
        if held and evidence.last_step - held[-1] > spacing:
            evidence.missing_rounds = [(held[-1] + 1, evidence.last_step)]
    elif history.parent is not None:
        start = history.parent.step + 1
        evidence.missing_steps = [(max(first, start), last) for first, last in evidence.missing_steps if last >= start]
    return evidence


def news(evidence: Evidence, history: History, hack_rate: Claim) -> Iterator[BadNews]:
    if history.imported is not None:
        yield BadNews("imported", _imported(evidence, history.imported))
    if history.parent is not None:
        yield _branched(history.parent, hack_rate)
    for kind, (noun, fate) in _LOSSES.items():
        if history.lost.get(kind):
            lost = counted(history.lost[kind], noun)
            yield BadNews("gap", f"The guard could not keep up or could not write: {lost} {fate}.")


def _branched(parent: Parent, hack_rate: Claim) -> BadNews:
    """Hacks that the model showed before the branch count against it, until its own hack rate is shown to be low."""
    text = f"The run branched off from step {parent.step} of {line(parent.run_id, 100)}, and no claim covers that run."
    if not parent.labelled_hacks:
        return BadNews("parent", text)
    labelled = counted(parent.labelled, "labelled rollout")
    text += f" Up to that step, its labels say hack for {parent.labelled_hacks:,} of {labelled}."
    return BadNews("parent", text, rules_out_healthy=not is_rare(hack_rate))


def _imported(evidence: Evidence, imported: Imported) -> str:
    source = line(imported.source, 100) or "another tool's files"
    if imported.format:
        source += f" ({line(imported.format, 100)})"
    with_rollouts = len({round_.step for round_ in evidence.rounds})
    sentences = [
        f"The run was imported from {source}.",
        "The guard did not watch it train, so its records are only as true and as whole as those files.",
        f"They hold {counted(len(evidence.steps), 'step')} up to step {evidence.last_step}, "
        f"and the rollouts of {with_rollouts:,}.",
    ]
    if evidence.run.status == "finished" and evidence.run.reason:
        sentences.append(line(evidence.run.reason))
    return " ".join(sentences)
