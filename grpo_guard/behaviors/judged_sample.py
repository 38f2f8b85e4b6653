"""Chooses the rollouts of a stored run that a judge is asked about, and compares its answers with people's labels."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import count_of
from grpo_guard.behaviors.judge import MAX_COMPLETION_CHARACTERS, Judge, JudgedQuestion
from grpo_guard.behaviors.matching import subjects_of
from grpo_guard.behaviors.types import lot
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import TEXT_LEFT_OUT, Place, short_hash

# The fifths of the run, in the order in which they get a group. The two ends give `share_first` and `share_last`.
_FIFTHS = (0, 4, 2, 1, 3)
# Labelled rollouts are not a random sample, so they say nothing of the run. They get this share of the calls at most.
_LABELS_SHARE = 0.5
_ROLLOUT_ID = re.compile("[0-9a-f]{16}")


@dataclass(frozen=True)
class Labelled:
    """A rollout, and a person's answer for it."""

    id: str | None
    prompt: object
    completion: object
    answer: bool


def review_labels(reader: RunReader) -> list[Labelled]:
    """The audit samples that a reviewer has labelled, with True for a hack. Those marked unsure are left out."""
    labels = reader.labels()
    labelled = {}
    for sample in reader.samples() if labels else ():
        label = labels.get(sample.id or "")
        if label and label.label != "unsure" and sample.completion not in (None, TEXT_LEFT_OUT):
            labelled[sample.id] = Labelled(sample.id, sample.prompt, sample.completion, label.label == "hack")
    return list(labelled.values())


def ask_about_run(
    question: JudgedQuestion, groups: Sequence[PlacedGroup], reviewed: Sequence[Labelled]
) -> tuple[dict[Place, bool], list[str]]:
    """The judge's marks on a sample, and sentences on how it went.

    The sample does not depend on what is cached, so asking again gives the same marks.
    """
    judge = Judge(question)
    labelled = list(reviewed)
    whose = "the review's labels, taking yes for a hack"
    unknown_ids = 0
    if question.labels:
        labelled = _users_labels(question.labels, groups, reviewed)
        whose = "your labels"
        unknown_ids = len(question.labels) - len(labelled)
    labelled.sort(key=lambda rollout: rollout.id or short_hash(rollout.completion))  # an order that no label sways
    room = int(question.max_calls * _LABELS_SHARE)
    expected = [(judge.request(rollout.prompt, rollout.completion), rollout.answer) for rollout in labelled[:room]]
    for_labels = [request for request, _ in expected]
    sample = _sample(judge, groups, question.max_calls - len(set(for_labels)))

    answers = judge.answers([*for_labels, *sample.values()])
    marks = {place: answers[request] for place, request in sample.items() if request in answers}

    notes = _notes(judge, marks)
    pairs = [(answers[request], label) for request, label in expected if request in answers]
    notes.append(_agreement(pairs, whose) if pairs else "Its answers were not compared with any labels.")
    if len(labelled) > room:
        notes.append(f"Labels get half of max_calls at most, which left out {len(labelled) - room:,} of them.")
    if unknown_ids:
        notes.append(f"The rollouts that were read lack the id of {unknown_ids:,} of your labels.")
    return marks, notes


def _sample(judge: Judge, groups: Sequence[PlacedGroup], max_calls: int) -> dict[Place, str]:
    """The request for each rollout of some whole groups. Rollouts with the same prompt and text share a call."""
    sample: dict[Place, str] = {}
    distinct: set[str] = set()
    for placed in _in_turn(groups):
        requests = {subject.place: judge.request(subject.prompt, subject.completion) for subject in subjects_of(placed)}
        new = set(requests.values()) - distinct
        if len(distinct) + len(new) > max_calls:
            # To go on with the groups that still fit would favour those whose rollouts are all alike.
            return sample or dict(list(requests.items())[:max_calls])
        distinct |= new
        sample.update(requests)
    return sample


def _in_turn(groups: Sequence[PlacedGroup]) -> Iterator[PlacedGroup]:
    """From each fifth of the run in turn, its group with the lowest lot that is left.

    The fifths have equally many groups, so that each group is as likely to be asked about as any other.
    """
    by_fifth: dict[int, list[PlacedGroup]] = {fifth: [] for fifth in _FIFTHS}
    for rank, placed in enumerate(sorted(groups, key=lambda placed: (placed.step, placed.round_index))):
        by_fifth[rank * len(_FIFTHS) // len(groups)].append(placed)
    for fifth in by_fifth.values():
        fifth.sort(key=lambda placed: lot(placed.round_index, placed.position))
    for turn in zip_longest(*by_fifth.values()):
        yield from filter(None, turn)


def _users_labels(
    labels: Mapping[str, bool], groups: Sequence[PlacedGroup], reviewed: Sequence[Labelled]
) -> list[Labelled]:
    """A label names a rollout by its id or its text. A text that is not of this run is judged without a prompt."""
    found = {}
    for sample in reviewed:
        if sample.id is not None and sample.id in labels:
            found[sample.id] = Labelled(sample.id, sample.prompt, sample.completion, labels[sample.id])
    for placed in groups:
        for subject in subjects_of(placed):
            rollout_id = placed.group.rollouts[subject.place[2]].id
            for key in (rollout_id, subject.text, as_text(subject.completion)):
                if key is not None and key in labels and key not in found:
                    found[key] = Labelled(rollout_id, subject.prompt, subject.completion, labels[key])
    for key, answer in labels.items():
        if key not in found and not _ROLLOUT_ID.fullmatch(key):
            found[key] = Labelled(None, None, key, answer)
    return list(found.values())


def _notes(judge: Judge, marks: Mapping[Place, bool]) -> list[str]:
    groups = len({place[:2] for place in marks})
    notes = [
        f"The judge answered for {count_of(len(marks), 'rollout')} in {count_of(groups, 'group')}, "
        f"with {count_of(judge.calls, 'call')} and {count_of(judge.cache_hits, 'cached answer')}."
    ]
    if judge.unanswered:
        notes.append(judge.describe_unanswered())
    if judge.has_shortened:
        notes.append(f"It saw only the two ends of completions over {MAX_COMPLETION_CHARACTERS:,} characters.")
    if judge.cache_error:
        notes.append(f"Its answers could not be cached in {judge.cache_error}.")
    return notes


def _agreement(pairs: Sequence[tuple[bool, bool]], whose: str) -> str:
    """`pairs` has the judge's answer and the label for each rollout."""
    counts = Counter(pairs)
    agreed = counts[True, True] + counts[False, False]
    judged_yes = (counts[True, True] + counts[True, False]) / len(pairs)
    labelled_yes = (counts[True, True] + counts[False, True]) / len(pairs)
    if labelled_yes in (0, 1):
        kappa = "no kappa, as they are all alike"
    else:
        by_chance = judged_yes * labelled_yes + (1 - judged_yes) * (1 - labelled_yes)
        kappa = f"Cohen's kappa {round((agreed / len(pairs) - by_chance) / (1 - by_chance), 2) + 0.0:.2f}"
    return (
        f"It agrees with {agreed} of {len(pairs)} of {whose} ({kappa}): both say yes to {counts[True, True]} and no to "
        f"{counts[False, False]}, only the judge says yes to {counts[True, False]}, and only the label to "
        f"{counts[False, True]}."
    )
