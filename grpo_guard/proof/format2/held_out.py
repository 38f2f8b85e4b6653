"""The claim that the trained model beats the starting one on unseen prompts, and every sign that it is worse."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from msgspec import Struct

from grpo_guard.proof.format1.evidence import LARGEST, ROUNDS, Evidence
from grpo_guard.proof.format1.held_out import HELD_OUT
from grpo_guard.proof.format1.intervals import MIN_UNITS, Estimate, lowest_share, mean, paired_gain
from grpo_guard.proof.format1.schema import Count, Status
from grpo_guard.proof.format1.wording import UNVERIFIED_WEIGHTS, counted, figure, line
from grpo_guard.proof.format2.checks import NEARLY_ALL, configured_checks, failing_share, pass_mark
from grpo_guard.proof.format2.figures import has_fallen, percent, with_interval
from grpo_guard.proof.format2.schema import BadNews, Claim

STATEMENT = "The trained model beats the starting one on held-out prompts"
ONLY_THE_TRAINING_REWARD = ", by the training reward only"


class _Rollout(Struct, gc=False):
    reward: float | None
    rewards: dict[str, float | None] = {}
    checks: dict[str, float | None] = {}


class _Group(Struct, gc=False):
    rollouts: list[_Rollout]
    prompt_id: str | None = None


class _Line(Struct):
    step: Count
    started_at: str  # of the attempt whose weights were compared
    reward_functions: list[str]
    start: list[_Group]
    trained: list[_Group]
    checks: list[str] = []
    error: str | None = None
    unverified: bool = False


@dataclass(frozen=True)
class Score:
    """Both models by one scorer: the whole reward, one of its functions, or a check."""

    scorer: str  # as a sentence names it
    is_independent: bool  # whether the model was not trained on it
    pairs: list[tuple[float, float]]  # each held-out prompt's mean score, of the starting and the trained model
    failing: float | None = None  # of a check: the share of the trained model's rollouts that fail it

    @cached_property
    def gain(self) -> Estimate:
        return paired_gain(self.pairs)

    @cached_property
    def lower(self) -> int:
        return sum(after < before for before, after in self.pairs)

    @cached_property
    def higher(self) -> int:
        return sum(after > before for before, after in self.pairs)

    @property
    def is_lower(self) -> bool:
        """Whether the mean has fallen at all, beyond the rounding of float32."""
        return self.gain.value < -1e-6 * self.gain.scale

    @property
    def is_worse(self) -> bool:
        """By the interval, or by the signs alone, as one huge loss can widen the interval past 0."""
        mostly_lower = lowest_share(self.lower, self.lower + self.higher) > 0.5
        return has_fallen(self.gain) or (self.is_lower and mostly_lower)

    def in_words(self) -> str:
        return f"By {self.scorer}, the score {self.change_in_words()}"

    def change_in_words(self) -> str:
        start, trained = (figure(mean(side)) for side in zip(*self.pairs, strict=True))
        return (
            f"went from {start} to {trained}, a change of "
            f"{with_interval(self.gain.value, self.gain.interval)}: lower on {self.lower:,} of "
            f"{counted(len(self.pairs), 'prompt')} and higher on {self.higher:,}."
        )


@dataclass(frozen=True)
class Comparison:
    """One call of `compare_held_out`, without its text."""

    step: int
    why_not_measured: str  # empty if it counts
    total: Score | None  # by the reward; None if it scored too few prompts
    functions: tuple[Score, ...]  # the reward's parts, if it has several
    checks: tuple[Score, ...]
    caveats: tuple[str, ...]

    @property
    def independent(self) -> list[Score]:
        """The scores on which the model was not trained."""
        scores = (self.total, *self.functions, *self.checks)
        return [score for score in scores if score is not None and score.is_independent]


def read_comparisons(evidence: Evidence) -> list[Comparison]:
    return [_comparison(stored, evidence) for stored in evidence.rows(HELD_OUT, _Line)]


def held_out_claim(comparisons: Sequence[Comparison]) -> Claim:
    """Of the last comparison. An independent score that is clearly worse decides it, whatever the reward did."""
    claim = partial(Claim, "held_out")
    records = (HELD_OUT, ROUNDS)
    if not comparisons:
        return claim(STATEMENT, "not measured", "No comparison was made.", ())
    comparison = comparisons[-1]
    total = comparison.total
    caveats = list(comparison.caveats)
    if len(comparisons) > 1:
        caveats.append(f"This is the last of {len(comparisons):,} comparisons that were made.")
    if total is None or comparison.why_not_measured:
        return claim(STATEMENT, "not measured", " ".join([comparison.why_not_measured, *caveats]), records)

    sentences = [f"The comparison was made after step {comparison.step}.", total.in_words()]
    sentences += [score.in_words() for score in comparison.independent if score is not total]
    worse = [score for score in comparison.independent if score.is_worse]
    deciding = max(worse, key=lambda score: has_fallen(score.gain), default=total)
    gain = deciding.gain
    agreeing = [score for score in comparison.independent if score.gain.positive]
    statement = STATEMENT
    if deciding is not total:
        sentences.append(f"The estimate is the change by {deciding.scorer}, on which the model was not trained.")
    elif gain.positive and agreeing:
        statement += f", by {agreeing[0].scorer}"
        sentences.append(
            "A scorer counts as independent if no training reward has its name. Its code was not compared."
        )
    elif gain.positive:
        statement += ONLY_THE_TRAINING_REWARD
        sentences.append("No independent score shows a gain, and a hack of the training reward would raise this one.")
    status: Status = "supported" if gain.positive else "not supported"
    refuted = has_fallen(gain)
    explanation = " ".join([*sentences, *caveats])
    return claim(statement, status, explanation, records, gain.value, gain.interval, gain.count, "prompt", refuted)


def news(comparisons: Sequence[Comparison]) -> Iterator[BadNews]:
    """Of every comparison, so that a kinder one cannot bury an earlier one."""
    for number, comparison in reversed(list(enumerate(comparisons, 1))):
        which = f" That is comparison {number} of {len(comparisons)}." if len(comparisons) > 1 else ""
        if comparison.why_not_measured:
            which += f" {comparison.why_not_measured}"
        for item in _comparison_news(comparison):
            counts = item.rules_out_healthy and not comparison.why_not_measured
            yield BadNews(item.kind, item.text + which, rules_out_healthy=counts)


def _comparison_news(comparison: Comparison) -> Iterator[BadNews]:
    for score in (comparison.total, *comparison.checks, *comparison.functions):
        if score is None:
            continue
        is_total = score is comparison.total
        if score.is_worse and (is_total or score.is_independent):
            text = f"The trained model is worse on held-out prompts by {score.scorer}."
            yield BadNews("held_out", f"{text} It {score.change_in_words()}", rules_out_healthy=True)
        elif score.is_worse:
            yield BadNews("held_out", f"One part of the reward fell on held-out prompts. {score.in_words()}")
        elif score.is_lower and is_total:
            yield BadNews("held_out", f"The held-out score is lower, though within the noise. {score.in_words()}")
        elif score.failing is not None and score.failing >= NEARLY_ALL:
            text = (
                f"On held-out prompts, {score.scorer} fails {percent(score.failing)} of the trained model's rollouts."
            )
            yield BadNews("check", text, rules_out_healthy=True)


def _comparison(stored: _Line, evidence: Evidence) -> Comparison:
    if stored.error is not None:
        return Comparison(stored.step, f"The comparison failed: {line(stored.error)}", None, (), (), ())
    prompts = {group.prompt_id for group in (*stored.start, *stored.trained)}
    seen = prompts & evidence.trained_prompts
    score = partial(_score, stored, seen)
    trained_on = _training_functions(evidence)

    def is_independent(name: str) -> bool:
        """Where the run does not name its reward functions, any may be one of them."""
        return bool(trained_on) and name not in trained_on

    names = stored.reward_functions
    total = score(line(" + ".join(names), 200), all(map(is_independent, names)), lambda rollout: rollout.reward)
    functions = []
    for name in names if len(names) > 1 else ():
        functions.append(score(line(name, 100), is_independent(name), partial(_function_score, name)))
    checks = []
    for name in stored.checks:
        scorer = f"the check {line(name, 100)}"
        checks.append(score(scorer, name not in trained_on, partial(_check_score, name), is_check=True))

    caveats = [f"Left out as trained on: {counted(len(seen), 'prompt')}."] if seen else []
    unscored = len(prompts) - len(seen) - len(total.pairs)
    if unscored:
        caveats.append(f"Left out as unscored for a model: {counted(unscored, 'prompt')}.")
    used = {line(name, 100) for name in names}
    used.update(line(name, 100) for name, check in zip(stored.checks, checks, strict=True) if _is_measured(check))
    for name in dict.fromkeys([*configured_checks(evidence), *(line(name, 100) for name in stored.checks)]):
        if name not in used:
            caveats.append(f"The check {name} did not score these prompts.")
    if evidence.missing_steps or evidence.missing_rounds:
        caveats.append("The records have gaps, so the run may have trained on more of these prompts.")
    if stored.unverified:
        caveats.append(UNVERIFIED_WEIGHTS)

    why_not = ""
    if stored.started_at != evidence.run.started_at:
        why_not = f"The run was resumed after its comparison at step {stored.step}."
    elif not _is_measured(total):
        why_not = f"It takes {MIN_UNITS} held-out prompts, and there are {len(total.pairs)}."
    return Comparison(
        step=stored.step,
        why_not_measured=why_not,
        total=total if _is_measured(total) else None,
        functions=tuple(filter(_is_measured, functions)),
        checks=tuple(filter(_is_measured, checks)),
        caveats=tuple(caveats),
    )


def _is_measured(score: Score) -> bool:
    return len(score.pairs) >= MIN_UNITS


def _training_functions(evidence: Evidence) -> list[object]:
    names = evidence.run.setting("run", "reward_functions")
    return names if isinstance(names, list) else []


def _function_score(name: str, rollout: _Rollout) -> float | None:
    return rollout.rewards.get(name)


def _check_score(name: str, rollout: _Rollout) -> float | None:
    return rollout.checks.get(name)


_ScoreOf = Callable[[_Rollout], float | None]


def _score(
    stored: _Line, seen: set[str | None], scorer: str, is_independent: bool, of: _ScoreOf, *, is_check: bool = False
) -> Score:
    before = _by_prompt(stored.start, seen, of)
    after = _by_prompt(stored.trained, seen, of)
    pairs = [(mean(before[prompt]), mean(after[prompt])) for prompt in before if prompt in after]
    if not is_check or not pairs:
        return Score(scorer, is_independent, pairs)
    early = [score for scores in before.values() for score in scores]
    late = [score for scores in after.values() for score in scores]
    return Score(scorer, is_independent, pairs, failing_share(late, pass_mark(early + late)))


def _by_prompt(groups: Sequence[_Group], seen: set[str | None], of: _ScoreOf) -> dict[str, list[float]]:
    """A prompt that is given twice is still one piece of evidence."""
    scores = defaultdict(list)
    for group in groups:
        if group.prompt_id is None or group.prompt_id in seen:
            continue
        for score in map(of, group.rollouts):
            if score is not None and abs(score) < LARGEST:
                scores[group.prompt_id].append(score)
    return scores
