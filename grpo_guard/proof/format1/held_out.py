"""The claim that the trained model beats the starting one on prompts that it was not trained on."""

from collections import defaultdict
from functools import partial

from msgspec import Struct

from grpo_guard.proof.format1.evidence import ROUNDS, Evidence, Group
from grpo_guard.proof.format1.intervals import MIN_UNITS, mean, paired_gain
from grpo_guard.proof.format1.schema import RECORDS, Claim, Count, Status
from grpo_guard.proof.format1.wording import UNVERIFIED_WEIGHTS, counted, figure, line

COMPARISONS = "held_out.jsonl"
HELD_OUT = f"{RECORDS}/{COMPARISONS}"


class Comparison(Struct):
    step: Count
    started_at: str  # of the attempt whose weights were compared
    reward_functions: list[str]
    start: list[Group]
    trained: list[Group]
    error: str | None = None
    unverified: bool = False


def held_out_claim(evidence: Evidence) -> Claim:
    claim = partial(Claim, "held_out", "The trained model beats the starting one on held-out prompts")
    records = (HELD_OUT, ROUNDS)
    comparisons = list(evidence.rows(HELD_OUT, Comparison))
    if not comparisons:
        return claim("not measured", "No comparison was made.", ())
    comparison = comparisons[-1]
    if comparison.error is not None:
        return claim("not measured", f"The comparison failed: {line(comparison.error)}", records)
    if comparison.started_at != evidence.run.started_at:
        return claim("not measured", f"The run was resumed after its comparison at step {comparison.step}.", records)
    before, after = _by_prompt(comparison.start), _by_prompt(comparison.trained)
    prompts = {group.prompt_id for group in (*comparison.start, *comparison.trained)}
    seen = prompts & evidence.trained_prompts
    pairs = [(mean(before[prompt]), mean(after[prompt])) for prompt in before if prompt in after and prompt not in seen]
    caveats = [f"Left out as trained on: {counted(len(seen), 'prompt')}."] if seen else []
    if unscored := len(prompts) - len(seen) - len(pairs):
        caveats.append(f"Left out as unscored for a model: {counted(unscored, 'prompt')}.")
    if evidence.missing_steps or evidence.missing_rounds:
        caveats.append("The records have gaps, so the run may have trained on more of these prompts.")
    if comparison.unverified:
        caveats.append(UNVERIFIED_WEIGHTS)
    if len(comparisons) > 1:
        caveats.append(f"This is the last of {len(comparisons):,} comparisons that were made.")
    if len(pairs) < MIN_UNITS:
        needs = f"It takes {MIN_UNITS} held-out prompts, and there are {len(pairs)}."
        return claim("not measured", " ".join([needs, *caveats]), records)
    gain = paired_gain(pairs)
    start, trained = (figure(mean(side)) for side in zip(*pairs, strict=True))
    better, worse = sum(new > old for old, new in pairs), sum(new < old for old, new in pairs)
    sentences = [
        f"Mean reward was {start} at the start and {trained} after step {comparison.step}: "
        f"higher on {counted(better, 'prompt')} and lower on {worse:,}.",
        f"It was scored by {line(', '.join(comparison.reward_functions), 300)}.",
    ]
    trained_on = evidence.run.setting("run", "reward_functions")
    if isinstance(trained_on, list) and any(name in trained_on for name in comparison.reward_functions):
        sentences.append("A hack of the training reward would raise this score too.")
    status: Status = "supported" if gain.positive else "not supported"
    return claim(status, " ".join([*sentences, *caveats]), records, gain.value, gain.interval, gain.count, "prompt")


def _by_prompt(groups: list[Group]) -> dict[str, list[float]]:
    """A prompt that is given twice is still one piece of evidence."""
    rewards: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        if group.prompt_id is not None and (scores := group.rewards()):
            rewards[group.prompt_id] += scores
    return rewards
