"""Chooses, over all the names of a log, the one that each metric is read from. So no curve mixes two columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from grpo_guard._core.text import first_few, one_line
from grpo_guard.ingest import kl_in_reward
from grpo_guard.ingest.aliases import HINTS, SCORES, meaning, plain_name
from grpo_guard.ingest.counters import FEWEST_STEPS, Numbering, number_steps
from grpo_guard.ingest.frameworks import MS_SWIFT, TRL, Framework, framework_of
from grpo_guard.ingest.mapping import flags_for
from grpo_guard.ingest.meanings import LAST_RESORT, LIKELY, MAPPED, PLAIN, Meaning, is_of_preferences, names_a_reward
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.row_store import Rows
from grpo_guard.ingest.total_reward import choose_total, is_same
from grpo_guard.ingest.words import words_of
from grpo_guard.stats.arrays import Flags
from grpo_guard.stats.metrics import METRICS

# A value of these that cannot be read refuses the log. A run can be judged without the others.
_ESSENTIAL = frozenset(
    (
        *("step", "reward", "rewards", "reward_std", "held_out", "kl", "beta", "entropy", "length", "tied_share"),
        *("truncated_share", "degenerate_share", "clip_ratio", "grad_norm", "learning_rate", "loss"),
    )
)
_CHOSEN_APART = frozenset(("step", "held_out", "unused", *SCORES))
_MAX_NAMES_SHOWN = 30


@dataclass
class Choice:
    """What is read of a log.

    Attributes:
        sources: The meaning of each name that is read.
        notes: What was guessed or left out.
        has_kl_in_reward: Whether the trainer is seen to take its KL term off the reward.
    """

    framework: Framework
    sources: dict[str, Meaning] = field(default_factory=dict)
    numbering: Numbering = field(default_factory=Numbering)
    notes: list[str] = field(default_factory=list)
    has_kl_in_reward: bool = False

    def name_of(self, key: str) -> str | None:
        """The name that a field or hint is read from."""
        return next((name for name, sense in self.sources.items() if sense.key == key), None)


@np.errstate(all="ignore")  # a number that overflows is for the detectors to report
def choose(rows: Rows, metadata: LogMetadata) -> Choice:
    """For the rows of a log, or of one of the runs that it names. Raises LogError if the reward is not clear."""
    all_names = list(metadata.number_names)
    choice = Choice(framework_of(set(map(plain_name, rows.counts))))
    senses = _senses(rows, metadata, choice.framework)
    _refuse_bad_values(metadata, senses, chosen=())
    choice.sources, choice.notes = choose_total(rows, senses, all_names, is_known=bool(choice.framework.name))
    if not choice.sources:
        _refuse_bad_values(metadata, senses, chosen=filter(names_a_reward, metadata.bad_values))
        raise LogError(no_reward("no row has a reward, so it is not the log of an RL run", all_names))

    total = choice.name_of("reward")
    scores = [name for name, sense in choice.sources.items() if sense.field == ("reward" if total else "rewards")]
    rewarded = rows.has(*scores)
    if not metadata.names.is_off("step"):
        reward = rows.values(scores[0])[rewarded]
        choice.numbering = number_steps(rows, senses, rewarded, reward, is_known=bool(choice.framework.name))
    for name in choice.numbering.names:
        choice.sources[name] = Meaning("step", rank=senses[name].rank if senses[name].field == "step" else LIKELY)

    left = {name: sense for name, sense in senses.items() if name not in choice.sources}
    _choose_lesser(rows, left, choice)
    if not metadata.names.is_off("held_out"):
        _choose_held_out(rows, left, choice, rewarded)
    _add_other_spellings(senses, choice)
    if choice.framework in (TRL, MS_SWIFT):
        _allow_for_kl_in_reward(rows, metadata, choice)
    _refuse_bad_values(metadata, senses, chosen=choice.sources)
    if choice.numbering.note:
        choice.notes.append(choice.numbering.note)
    choice.notes += _names_taken(choice.sources)
    return choice


def no_reward(problem: str, names: Sequence[str]) -> str:
    """The message for a log in which no name is a reward."""
    if not names:
        return f"{problem}. No line of it holds training metrics."
    shown = first_few([one_line(name, 80) for name in names], _MAX_NAMES_SHOWN)
    return f"{problem}. It has: {shown}. If one of these is the reward, name it with --map reward=NAME."


def _senses(rows: Rows, metadata: LogMetadata, framework: Framework) -> dict[str, Meaning]:
    """What each name may stand for in this log, the best names first."""
    senses = {}
    is_preference_log = any(map(is_of_preferences, metadata.number_names))
    most_rows = max(rows.counts.values(), default=0)
    for name, count in rows.counts.items():
        sense = meaning(name, metadata.names)
        assert sense is not None, "only such names are stored"
        if sense.rank != MAPPED:
            sense = framework.own_meaning(plain_name(name)) or sense
            if metadata.names.is_off(sense.field):
                continue
        if sense.field == "rewards" and sense.rank >= LIKELY and not framework.lists_functions:
            continue
        if is_preference_log and sense.field in SCORES and sense.rank >= LIKELY:
            continue
        # Settings and closing summaries have names like those of the curves.
        is_said_once = count == 1 and most_rows >= FEWEST_STEPS and sense.field not in (*HINTS, "held_out", "step")
        if is_said_once and sense.rank != MAPPED and (sense.rank >= PLAIN or name in rows.printed):
            continue
        senses[name] = sense
    if any(sense.field == "end_mark" for sense in senses.values()) and "train_loss" not in metadata.names.found:
        senses.pop("train_loss", None)
    return dict(sorted(senses.items(), key=lambda item: item[1].rank))


def _refuse_bad_values(metadata: LogMetadata, senses: Mapping[str, Meaning], chosen: Iterable[str]) -> None:
    """Of a name that is read, or that would have been if its values could be."""
    chosen = set(chosen)
    for name, problem in metadata.bad_values.items():
        sense = meaning(name, metadata.names)
        if sense is None or sense.field not in _ESSENTIAL:
            continue
        has_better = any(other.key == sense.key and other.rank < sense.rank for other in senses.values())
        if name in chosen or (sense.rank < LIKELY and not has_better):
            raise LogError(problem)


def _choose_lesser(rows: Rows, senses: Mapping[str, Meaning], choice: Choice) -> None:
    """All but the reward, the step and the held-out score."""
    functions = {sense.part for sense in choice.sources.values() if sense.field == "rewards"}
    by_key: dict[str, dict[str, Meaning]] = {}
    for name, sense in senses.items():
        if sense.field in _CHOSEN_APART or (sense.field == "reward_stds" and sense.part not in functions):
            continue
        # A trainer that has no KL to the reference model may log several others.
        if sense.field == "kl" and sense.rank >= LIKELY + 20 and choice.framework.name:
            continue
        checked = _borne_out(rows, name, sense)
        # A line that is printed with a few decimals shows a learning rate as 0.
        may_be_unknown = sense.field in choice.framework.unknown_if_zero or (
            sense.field == "learning_rate" and name in rows.printed
        )
        if checked and not (may_be_unknown and _is_zero(rows, name)):
            by_key.setdefault(sense.key, {})[name] = checked

    for key, candidates in by_key.items():
        if key == "kl" and len(candidates) > 1 and MAPPED not in (sense.rank for sense in candidates.values()):
            # A trainer logs 0 for the kind of KL that it does not use.
            candidates = {name: sense for name, sense in candidates.items() if not _is_zero(rows, name)} or candidates
        best, sense = next(iter(candidates.items()))
        rivals = [name for name, other in candidates.items() if other.rank == sense.rank >= PLAIN]
        if key in METRICS and not all(is_same(rows, best, rival) for rival in rivals):
            label = METRICS[key].label
            choice.notes.append(f"Left out: {label}, as several names may be it. Choose: {flags_for(key, rivals)}.")
        else:
            choice.sources[best] = sense


def _allow_for_kl_in_reward(rows: Rows, metadata: LogMetadata, choice: Choice) -> None:
    choice.has_kl_in_reward = kl_in_reward.has_kl_in_reward(rows, choice.sources, metadata.settings)
    if choice.has_kl_in_reward:
        for name in kl_in_reward.misleading_names(choice.sources, choice.framework.name):
            choice.notes.append(kl_in_reward.NOTES[choice.sources.pop(name).field])


def _is_zero(rows: Rows, name: str) -> bool:
    return not rows.values(name)[rows.has(name)].any()


def _borne_out(rows: Rows, name: str, sense: Meaning) -> Meaning | None:
    """The meaning of a name, if its values fit. A share may turn out to be in percent."""
    if sense.rank < LIKELY or sense.field not in METRICS:
        return sense
    values = rows.values(name)
    values = values[np.isfinite(values)]
    if not len(values):
        return sense
    if METRICS[sense.field].is_share:
        is_percent = "%" in name or not {"pct", "percent", "percentage"}.isdisjoint(words_of(name))
        if values.min() < 0 or values.max() > (100 if is_percent else 1):
            return None
        return replace(sense, scale=sense.scale / 100) if values.max() > 1 else sense
    if sense.field == "entropy" and np.median(values) < 0:  # a term of the loss
        return None
    is_running_total = len(values) > 2 and (np.diff(values) > 0).all() and values[-1] > values[0] * len(values) / 3
    if sense.field == "length" and sense.rank >= LAST_RESORT and is_running_total:
        return None
    return sense


def _choose_held_out(rows: Rows, senses: Mapping[str, Meaning], choice: Choice, rewarded: Flags) -> None:
    """A score of prompts that are not trained on, or else one that training does not aim at."""
    trained_on = [name for name, sense in choice.sources.items() if sense.field in ("reward", "rewards")]
    candidates = {name: sense for name, sense in senses.items() if sense.field == "held_out"}
    for name, sense in senses.items():
        # An accuracy on the training batch comes with every reward, and an evaluation's only now and then.
        is_occasional = 2 * rows.counts[name] <= rewarded.sum() and "train" not in name.lower()
        if sense.field == "gold" or (sense.field == "accuracy" and is_occasional):
            candidates[name] = replace(sense, rank=LAST_RESORT + (sense.field == "accuracy"))

    names = []
    for name in sorted(candidates, key=lambda name: candidates[name].rank):
        is_a_copy = rows.counts[name] > 2 and any(is_same(rows, name, other) for other in trained_on)
        if candidates[name].rank < LIKELY or not is_a_copy:
            names.append(name)
    if not names:
        return
    rank = candidates[names[0]].rank
    choice.sources[names[0]] = replace(candidates[names[0]], field="held_out")
    others = [name for name in names[1:] if candidates[name].rank == rank and not is_same(rows, names[0], name)]
    if others:
        choice.notes.append(
            f"Of several held-out scores, {one_line(names[0])} is read. For another: {flags_for('held_out', others)}."
        )


def _add_other_spellings(senses: Mapping[str, Meaning], choice: Choice) -> None:
    """A row that lacks `Avg Reward` may have `avg_reward`."""
    by_words = {(words_of(name), senses[name]): sense for name, sense in choice.sources.items()}
    for name, sense in senses.items():
        if (words_of(name), sense) in by_words and sense.field != "step":
            choice.sources.setdefault(name, by_words[words_of(name), sense])


def _names_taken(sources: Mapping[str, Meaning]) -> list[str]:
    """A note of the names that were read by their words, if there are any."""
    taken: dict[str, str] = {}
    seen = set()
    for name, sense in sorted(sources.items(), key=lambda item: item[1].field != "step"):
        is_obvious = sense.rank < PLAIN or plain_name(name) == sense.field or name == "_step"
        if sense.key not in seen and not is_obvious and sense.field not in (*HINTS, "reward_stds"):
            taken[name] = sense.field
        seen.add(sense.key)
    if not taken:
        return []
    pairs = [f"{field_name}={one_line(name, 80)}" for name, field_name in taken.items()]
    return [f"Names taken by their words: {', '.join(pairs[:_MAX_NAMES_SHOWN])}. Change one with --map FIELD=NAME."]
