"""The claim that training reward improved."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from grpo_guard.proof.format1.evidence import POSTMORTEMS, ROUNDS, Evidence, ScoredRound, total
from grpo_guard.proof.format1.intervals import MIN_UNITS, Estimate, mean, paired_gain, unpaired_gain
from grpo_guard.proof.format1.schema import Claim, Status
from grpo_guard.proof.format1.wording import counted, figure

STRETCHES = 5  # the first and the last of them are compared
# The shortest stretch. It is also how many closing rounds must still be above the start: a run that the guard
# stops has been broken for about this long, which a long last stretch would hide.
MIN_ROUNDS = 5
# Pairing drops the groups whose prompt is in one stretch only, so most must be left.
MIN_PAIRED_SHARE = 0.5

Stretch = Sequence[ScoredRound]


def reward_claim(evidence: Evidence, verdict: str) -> Claim:
    claim = partial(Claim, "reward", "Training reward improved")
    records = (ROUNDS, POSTMORTEMS) if evidence.undone else (ROUNDS,)
    rounds = [round_ for round_ in evidence.rounds if round_.scores and not evidence.was_undone(round_.step)]
    size = max(MIN_ROUNDS, len(rounds) // STRETCHES)
    early, late = rounds[:size], rounds[-size:]
    if len(rounds) < 2 * size or min(len(_scores(early)), len(_scores(late))) < MIN_UNITS:
        needs = f"It takes {MIN_ROUNDS} scored rounds and {MIN_UNITS} groups at each end of the run"
        return claim("not measured", f"{needs}, and the records hold {counted(len(rounds), 'such round')}.", records)
    if any(last > late[-1].step for _, last in (*evidence.missing_steps, *evidence.missing_rounds)):
        return claim("not measured", "The records lack the rollouts of the run's end.", records)
    pairs = _by_prompt(early, late)
    halves = rounds[: len(rounds) // 2], rounds[-(len(rounds) // 2) :]
    if pairs is None and (pairs := _by_prompt(*halves)):  # as in a short run, or one of two epochs
        early, late = halves
    if pairs is None and evidence.run.setting("config", "shuffle_dataset") is False:
        why = "The prompts came in a fixed order and do not recur, so a gain cannot be told from easier prompts."
        return claim("not measured", why, records)
    gain = _gain(early, late, pairs)
    start, end, closing = (mean(_scores(stretch)) for stretch in (early, late, late[-MIN_ROUNDS:]))
    sentences = [f"Mean reward was {figure(start)} in {_span(early)}, and {figure(end)} in {_span(late)}."]
    if pairs:
        sentences.append("The estimate is the mean gain of a prompt that came up in both stretches.")
    else:
        sentences.append("The estimate is the difference. It assumes that the prompts did not get easier.")
    if gain.positive and closing <= start:
        sentences.append(f"The gain did not last: the final {MIN_ROUNDS} rounds have {figure(closing)}.")
    if evidence.undone:
        sentences.append(f"It leaves out the {counted(total(evidence.undone), 'step')} that rollbacks undid.")
    if gain.positive and verdict in ("hacked", "diverged", "wasted"):
        sentences.append(f'The verdict is "{verdict}", so do not read a higher reward as a better model.')
    elif gain.positive and not evidence.run.setting("guard", "checks"):
        sentences.append("The run had no independent check, so the gain could come from a hack.")
    status: Status = "supported" if gain.positive and closing > start else "not supported"
    unit = "prompt" if pairs else "group"
    return claim(status, " ".join(sentences), records, gain.value, gain.interval, gain.count, unit)


def _gain(early: Stretch, late: Stretch, pairs: list[tuple[float, float]] | None) -> Estimate:
    """The groups of a round can share their luck, as with a judge that has a bad minute. Then rounds set the margin."""
    gain = paired_gain(pairs) if pairs else unpaired_gain(_scores(early), _scores(late))
    by_round = unpaired_gain(*([mean(_scores([round_])) for round_ in stretch] for stretch in (early, late)))
    return replace(gain, margin=max(gain.margin, by_round.margin))


def _by_prompt(early: Stretch, late: Stretch) -> list[tuple[float, float]] | None:
    """Comparing each prompt with itself keeps a change in the mix of prompts from passing for learning."""
    before, after = _prompt_scores(early), _prompt_scores(late)
    shared = [prompt for prompt in before if prompt is not None and prompt in after]
    groups = sum(len(before[prompt]) + len(after[prompt]) for prompt in shared)
    if len(shared) < MIN_UNITS or groups < MIN_PAIRED_SHARE * len(_scores([*early, *late])):
        return None
    return [(mean(before[prompt]), mean(after[prompt])) for prompt in shared]


def _prompt_scores(stretch: Stretch) -> dict[str | None, list[float]]:
    scores = defaultdict(list)
    for round_ in stretch:
        for prompt, score in round_.scores:
            scores[prompt].append(score)
    return scores


def _scores(stretch: Stretch) -> list[float]:
    return [score for round_ in stretch for _, score in round_.scores]


def _span(stretch: Stretch) -> str:
    return f"the {counted(len(_scores(stretch)), 'group')} of steps {stretch[0].step} to {stretch[-1].step}"
