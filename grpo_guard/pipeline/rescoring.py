"""Scores a run's stored rollouts with other functions, and works out what that would have changed.

It can speak only of the rollouts that the run made: a policy that is trained on the new reward may find a loophole that
none of them tried. Functions get the text as it was stored, with secrets masked. Totals are compared as weighted sums,
also for a trainer that normalises each function first.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from random import Random

import numpy as np

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction, name_of
from grpo_guard.behaviors.analysis import READ_CHARACTERS, Study
from grpo_guard.behaviors.custom import Marked
from grpo_guard.behaviors.reading import ReadGroup, read_group
from grpo_guard.ingest.log import Log
from grpo_guard.pipeline.behavior_changes import Change, Scored, behavior_changes
from grpo_guard.pipeline.checked_replay import GroupScores, diagnose_with_checks, with_checks
from grpo_guard.pipeline.diagnosis import Diagnosis, replay
from grpo_guard.pipeline.explanation import Drawn, NoTextError, draw
from grpo_guard.records import Group, GroupKey, Verdict
from grpo_guard.rewards.caller import Scores
from grpo_guard.rewards.mending import Choices, Term, plan_mend
from grpo_guard.rewards.scorer import Scorer
from grpo_guard.rewards.winners import Winners, compare_winners
from grpo_guard.stats.descriptive import finite, finite_mean
from grpo_guard.store import streams
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader

Progress = Callable[[int, int], None]  # is told how many rollouts have been scored, and of how many


@dataclass(frozen=True)
class RewardChange:
    """The two totals, and how they differ in the rollout of each group that they like best."""

    before: tuple[Term, ...]  # the terms of the run's total
    after: tuple[Term, ...]  # and of the new one
    winners: Winners


@dataclass(frozen=True)
class Checked:
    """What the judge says of the run as it was trained, once it has the new checks."""

    checks: tuple[str, ...]  # their names
    score_first: Mapping[str, float | None]  # each one's mean in the first fifth of the scored groups
    score_last: Mapping[str, float | None]  # and in the last fifth
    verdict_before: Verdict  # without them
    diagnosis: Diagnosis  # what `diagnose` would give with them


@dataclass(frozen=True)
class Rescoring:
    """What `grpo-guard rescore --json` prints."""

    rollouts: int  # that were scored
    groups: int  # that hold those
    total_rollouts: int  # of the run's training
    reward: RewardChange | None  # None if all the functions are checks
    checked: Checked | None  # None if none is
    guessed: tuple[str, ...]  # the functions that were tried both ways, as nothing says what they are
    behaviors: tuple[Change, ...]  # those of `explain`, and then any that only the new reward pays for
    warnings: tuple[str, ...]  # reasons not to trust the result
    notes: tuple[str, ...]  # what had to be assumed


def rescore(
    log: Log,
    functions: Mapping[str, ScoreFunction],
    choices: Choices,
    *,
    as_checks: bool,
    max_rollouts: int | None,
    progress: Progress,
) -> Rescoring:
    """Try functions on the rollouts that `explain` reads of a run. Nothing is written, and bad input raises InputError.

    Args:
        log: The run.
        functions: By name, each with the signature of a reward function.
        choices: Their place in the total, where their names do not tell.
        as_checks: Whether all are independent checks. One with the name of a check of the run is so anyway, unless
            `choices` change the reward and no other function could.
        max_rollouts: To score no more than so many, in whole groups.
        progress: For a display.
    """
    drawn, warnings = _draw(log)
    sample = _at_most(drawn.read, max_rollouts) if max_rollouts else drawn.read
    placed = [read.placed for read in sample]
    groups = [each.group for each in placed]

    stored_rewards, stored_checks = _stored_names(groups)
    functions = _under_the_runs_names(functions, stored_rewards | stored_checks)
    rewards, checks = _roles(list(functions), stored_checks - stored_rewards, choices, as_checks=as_checks)
    mend = None
    if rewards:
        mend = plan_mend(groups, drawn.weights, rewards, choices)
        checks += mend.guessed

    columns = {column for group in groups for column in group.columns}
    stored = stored_rewards | stored_checks
    scorers = [Scorer(name, function, columns, log.planned_steps, stored) for name, function in functions.items()]
    scores = _score(scorers, placed, progress)
    for name in functions:
        warnings += _warnings(name, groups, scores, as_reward=name in rewards)
    with_new_checks = []
    rescored = []
    check_scores: dict[GroupKey, GroupScores] = {}
    for each, of_group in zip(placed, scores, strict=True):
        of_checks = check_scores[each.round_index, each.position] = {name: of_group[name] for name in checks}
        group = with_checks(each.group, checks, of_checks)
        with_new_checks.append(replace(each, group=group))
        rescored.append(replace(each, group=mend.applied(group, of_group) if mend else group))

    study = Study(sample, drawn.marks, drawn.weights, drawn.total_rollouts)
    before, after = Scored(placed, drawn.weights), Scored(rescored, drawn.weights)
    reward = new_study = None
    if mend:
        after = Scored(rescored, {term.name: term.weight for term in mend.after})
        reread = [replace(read, placed=each) for read, each in zip(sample, rescored, strict=True)]
        new_study = Study(reread, {}, after.weights)
        winners = compare_winners(zip(map(_totals, placed), map(_totals, rescored), strict=True))
        reward = RewardChange(mend.before, mend.after, winners)

    remeasured = study.under(after.groups, after.weights)
    checked = None
    if checks:
        as_trained = study.under(with_new_checks, drawn.weights) if mend else remeasured
        diagnosis = diagnose_with_checks(log, checks, check_scores, as_trained)
        fifth = math.ceil(len(scores) / 5)
        first, last = _mean_scores(checks, scores[:fifth]), _mean_scores(checks, scores[-fifth:])
        checked = Checked(tuple(checks), first, last, replay(log, {}).diagnosis.verdict, diagnosis)
    notes = [note for scorer in scorers for note in scorer.notes]
    return Rescoring(
        rollouts=sum(len(group.rollouts) for group in groups),
        groups=len(groups),
        total_rollouts=drawn.total_rollouts,
        reward=reward,
        checked=checked,
        guessed=mend.guessed if mend else (),
        behaviors=behavior_changes(before, after, study, remeasured, new_study),
        warnings=tuple(warnings),
        notes=(*notes, *(mend.notes if mend else ()), *study.explanation.notes, *log.notes),
    )


def _roles(
    names: list[str], checks_of_the_run: Collection[str], choices: Choices, *, as_checks: bool
) -> tuple[list[str], list[str]]:
    """Which of the user's functions are tried as rewards, and which as checks."""
    changes_the_reward = choices != Choices()
    if as_checks and changes_the_reward:
        raise InputError(f"--replace, --add and --weight change the reward, and {names[0]} is taken as a check.")
    if as_checks:
        return [], names
    rewards = [name for name in names if name not in checks_of_the_run]
    if changes_the_reward and not rewards:
        return names, []
    return rewards, [name for name in names if name in checks_of_the_run]


def _draw(log: Log) -> tuple[Drawn, list[str]]:
    """The groups to score, and a warning if they are only the audited ones: all that a pack has the text of."""
    try:
        return draw(log), []
    except NoTextError:
        reader = RunReader(log.path)
        audited = _audited_groups(reader) if log.info and not reader.has_text() else []
        if not audited:
            raise
    total = sum(len(group.rollouts) for round_ in reader.read(streams.TRAIN_ROUNDS) for group in round_.groups)
    warning = (
        "Only the audited groups have their text, as in a pack or with keep_text=False. They are few, and mostly "
        "chosen for standing out, so the figures may not hold for the whole run."
    )
    return Drawn(tuple(audited), log.setup.reward_weights, total, Marked()), [warning]


def _audited_groups(reader: RunReader) -> list[ReadGroup]:
    groups = {}
    for sample in reader.samples():
        index, position, step = sample.round_index, sample.group_position, sample.step
        if index is not None and position is not None and step is not None:
            groups[index, position] = read_group(PlacedGroup(index, position, step, sample.group), READ_CHARACTERS)
    return [group for _, group in sorted(groups.items()) if group is not None]


def _at_most(sample: Sequence[ReadGroup], rollouts: int) -> list[ReadGroup]:
    """Random groups, at least one, in the order of the run."""
    numbers = list(range(len(sample)))
    Random(0).shuffle(numbers)
    kept: list[int] = []
    for number in numbers:
        rollouts -= len(sample[number].readings)
        if kept and rollouts < 0:
            break
        kept.append(number)
    return [sample[number] for number in sorted(kept)]


def _stored_names(groups: Iterable[Group]) -> tuple[set[str], set[str]]:
    """Those of the run's reward functions, and of its checks."""
    rewards: set[str] = set()
    checks: set[str] = set()
    for group in groups:
        for rollout in group.rollouts:
            rewards.update(rollout.rewards)
            checks.update(rollout.checks)
    return rewards, checks


def _under_the_runs_names(functions: Mapping[str, ScoreFunction], stored: Collection[str]) -> dict[str, ScoreFunction]:
    """A trainer stores a function's own name, which for one made by a factory is not that of its variable."""
    renamed: dict[str, ScoreFunction] = {}
    for name, function in functions.items():
        own = name_of(function)
        is_known_so = name not in stored and own in stored and own not in functions and own not in renamed
        renamed[own if is_known_so else name] = function
    return renamed


def _score(scorers: Sequence[Scorer], placed: Sequence[PlacedGroup], progress: Progress) -> list[dict[str, Scores]]:
    """Each group's scores by function. As in training, a function gets the groups of a round in one call."""
    total = sum(len(each.group.rollouts) for each in placed)
    done = 0
    scores: list[dict[str, Scores]] = []
    for (_, step), members in groupby(placed, key=lambda each: (each.round_index, each.step)):
        groups = [each.group for each in members]
        by_function = {scorer.name: scorer.score(groups, step) for scorer in scorers}
        for number, group in enumerate(groups):
            scores.append({name: of_round[number] for name, of_round in by_function.items()})
            done += len(group.rollouts)
        progress(done, total)
    return scores


def _mean_scores(names: Iterable[str], scores: Sequence[GroupScores]) -> dict[str, float | None]:
    return {name: finite_mean(score for of_group in scores for score in of_group[name]) for name in names}


def _warnings(name: str, groups: Sequence[Group], scores: Sequence[GroupScores], *, as_reward: bool) -> list[str]:
    """A function that pays for nothing pays for no hack either, and must not pass for mended."""
    given = [score for of_group in scores for score in of_group[name]]
    numbers = finite(given)
    if not numbers:
        raise InputError(f"{name} gave no score to any of {len(given):,} rollouts: only None or NaN.")
    warnings = []
    if len(numbers) < len(given):
        warnings.append(f"{name} gave None or NaN for {len(given) - len(numbers):,} of {len(given):,} rollouts.")
    stored = []
    for group in groups:
        for rollout in group.rollouts:
            in_the_run = rollout.rewards if as_reward else {**rollout.checks, **rollout.rewards}
            stored.append(in_the_run.get(name))
    if min(numbers) == max(numbers):
        warnings.append(
            f"{name} gave every rollout {numbers[0]:g}, so it tells no good one from a bad one. "
            "Try it on one that grpo-guard rollouts --json prints."
        )
    elif np.allclose(np.array(given, dtype=float), np.array(stored, dtype=float), atol=1e-5, equal_nan=True):
        warnings.append(f"{name} gave every rollout the score that it got in the run.")
    return warnings


def _totals(placed: PlacedGroup) -> list[float | None]:
    return [rollout.reward for rollout in placed.group.rollouts]
