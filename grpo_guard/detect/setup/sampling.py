"""Rollouts that cannot teach: all the same, or ended on a token that the trainer does not know."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from grpo_guard._core.quotes import quoted
from grpo_guard.detect.advice import either
from grpo_guard.detect.detector import RolloutDetector
from grpo_guard.detect.run_stats import NEARLY_ALL
from grpo_guard.records import TIE_TOLERANCE, Finding, Group, Round, Setup, Severity, finite_numbers, is_finite

_GROUPS_READ = 8  # of a round
_ROLLOUTS_READ = 16  # of a group
# Not all, since kernels that depend on the batch let even greedy decoding part ways now and then.
_REPEATED = 0.85
# Fewer repeats than one group of eight has, or fewer repeated tokens than a paragraph has, come by chance.
_FEWEST_REPEATS = 7
_FEWEST_TOKENS = 64
# A label or a number with its end token. A model that is sure of it repeats it under any sampler.
_SHORT_ANSWER = 3
# No sampler repeats free text of this length, so it need not be shown that the task is unsolved.
_LONG_ANSWER = 64
# After so many groups without variety the run cannot learn, whatever the cause.
_GROUPS_TO_CONDEMN = 16
# At this temperature, a token that was half as likely as the best is drawn once in a thousand times.
_GREEDY_TEMPERATURE = 0.1


@dataclass(frozen=True)
class IdenticalRollouts(RolloutDetector):
    """The rollouts of each group have been the same text since the first round. Once they vary, it reads no more.

    Numbers: `share`, `groups`.
    """

    kind = "identical_rollouts"
    subject = "set-up"
    can_be_critical = True
    verdict = "wasted"
    symptoms = ("no_signal", "no_learning", "entropy_collapse")

    has_varied: bool = False
    first_step: int = 0
    groups: int = 0
    compared: int = 0  # rollouts, without the first of each group
    repeats: int = 0  # those of them whose text was already in their group
    repeated_tokens: int = 0
    reward_low: float | None = None
    reward_high: float | None = None

    @classmethod
    def rules_out_healthy(cls, finding: Finding) -> bool:
        return True

    def with_round(self, round_: Round) -> "IdenticalRollouts":
        if self.has_varied:
            return self
        state = self
        for group in round_.groups[:: len(round_.groups) // _GROUPS_READ or 1][:_GROUPS_READ]:
            state = state._with_group(group)
        if state.groups == self.groups:
            return self
        # By itself, so that a cure counts at once when the run is resumed with it.
        this_round_varies = state.repeats - self.repeats < (state.compared - self.compared) / 2
        has_varied = this_round_varies or state.repeats < _REPEATED * state.compared
        return replace(state, has_varied=has_varied, first_step=self.first_step or round_.step)

    def _with_group(self, group: Group) -> "IdenticalRollouts":
        rollouts = [rollout for rollout in group.rollouts[:_ROLLOUTS_READ] if rollout.completion is not None]
        if len(rollouts) < 2:
            return self
        texts = [json.dumps(rollout.completion, default=str) for rollout in rollouts]
        repeats = len(texts) - len(set(texts))
        length = rollouts[0].length or len(texts[0].split())
        known = (self.reward_low, self.reward_high, *(rollout.reward for rollout in rollouts))
        rewards = list(filter(is_finite, known))
        return replace(
            self,
            groups=self.groups + 1,
            compared=self.compared + len(texts) - 1,
            repeats=self.repeats + repeats,
            repeated_tokens=self.repeated_tokens + repeats * length,
            reward_low=min(rewards, default=None),
            reward_high=max(rewards, default=None),
        )

    def findings(self, step: int, setup: Setup) -> Iterator[Finding]:
        if self.has_varied or not self.repeats:
            return
        sampling = setup.settings.get("sampling") or {}
        culprits = _greedy_settings(sampling)
        if not culprits and not self._is_beyond_chance(setup):
            return
        share = self.repeats / self.compared
        evidence = (
            f"The rollouts of each group are identical text ({share:.0%} repeats in {self.groups:,} groups), "
            "so none is better than another and nothing is learned."
        )
        if culprits:
            evidence += f" Sampling is greedy or shares a seed: the generation config that is used has {culprits}."
            advice = (
                f"Take {culprits} out of the generation config: look in generation_kwargs and in the trainer's config."
            )
        else:
            evidence += " Most likely sampling is greedy or shares a seed."
            advice = "Check the generation config that is really used, and that no seed is set for each request."
            if sampling:
                evidence += f" The trainer asks for {_listed(sampling)}."
            checkpoints_own = _greedy_settings({**setup.settings.get("checkpoint_sampling", {}), "do_sample": True})
            if checkpoints_own:
                advice += f" The model's own generation_config has {checkpoints_own}, which may replace the trainer's."
        is_certain = culprits or self.groups >= _GROUPS_TO_CONDEMN
        severity: Severity = "critical" if is_certain and self.repeats >= _FEWEST_REPEATS else "warning"
        numbers = finite_numbers(share=share, groups=self.groups)
        yield Finding(self.kind, severity, self.first_step, step, evidence, advice, self.subject, numbers=numbers)

    def _is_beyond_chance(self, setup: Setup) -> bool:
        """Whether a sound sampler would have varied. A model that has been trained, or has solved its task, may not."""
        if self.first_step > 1 or self.repeats < _FEWEST_REPEATS or self.repeated_tokens < _FEWEST_TOKENS:
            return False
        length = self.repeated_tokens / self.repeats
        if length <= _SHORT_ANSWER or self.reward_low is None or self.reward_high is None:
            return False
        reward_range = setup.settings.get("reward_range")
        if reward_range:
            return bool(self.reward_low < reward_range[1] - TIE_TOLERANCE)
        return self.reward_low < self.reward_high - TIE_TOLERANCE or length >= _LONG_ANSWER


def _greedy_settings(sampling: Mapping[str, Any]) -> str:
    """Those of a sampler's settings that leave it no choice, in words. Empty if there are none."""
    is_greedy = {
        "do_sample": not sampling.get("do_sample", True),
        "temperature": sampling.get("temperature", 1) <= _GREEDY_TEMPERATURE,
        "top_k": sampling.get("top_k") == 1,
        "top_p": sampling.get("top_p", 1) <= 0.1,
        "min_p": sampling.get("min_p", 0) >= 0.9,
        "seed": "seed" in sampling,
    }
    return _listed({name: value for name, value in sampling.items() if is_greedy.get(name)})


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


# Older rounds are halved from here on, so that the shares follow the run.
_ROLLOUTS_REMEMBERED = 256
_FEWEST_ENDINGS = 4
# Of all rollouts. It must also be most of the short ones, since a full context cuts those off on any token.
_COMMON_ENDING = 0.25


@dataclass(frozen=True)
class EosMismatch(RolloutDetector):
    """Many completions end on one token that the trainer does not take for an end, and so count as cut off.

    Numbers: `share`, `cut_off_share`.
    """

    kind = "eos_mismatch"
    subject = "set-up"
    can_be_critical = True
    verdict = "wasted"

    token: str | None = None
    first_step: int = 0
    rollouts: float = 0.0
    endings: float = 0.0  # on that token
    short: float = 0.0  # that end short of the limit, on whatever token
    cut_off: float = 0.0

    @classmethod
    def explains(cls, cause: Finding, other: Finding) -> bool:
        if other.kind == "truncation":
            return cause.numbers.get("share", 0.0) > cause.numbers.get("cut_off_share", 1.0) / 2
        return cause.severity == "critical" and other.kind in ("zero_gradient", "no_learning", "entropy_collapse")

    def with_round(self, round_: Round) -> "EosMismatch":
        rollouts = [rollout for _, rollout in round_.rollouts()]
        endings = Counter(rollout.last_token for rollout in rollouts if rollout.last_token is not None)
        state = self
        if endings and not self._is_common():
            ((token, _),) = endings.most_common(1)
            if token != self.token:  # the earlier rollouts stay in the count: they did not end on it
                state = replace(self, token=token, first_step=round_.step, endings=0.0)
        kept = 0.5 if self.rollouts > _ROLLOUTS_REMEMBERED else 1.0
        return replace(
            state,
            rollouts=kept * state.rollouts + len(rollouts),
            endings=kept * state.endings + endings.get(state.token or "", 0),
            short=kept * state.short + endings.total(),
            cut_off=kept * state.cut_off + sum(bool(rollout.truncated) for rollout in rollouts),
        )

    def _is_common(self) -> bool:
        return self.endings >= max(_FEWEST_ENDINGS, _COMMON_ENDING * self.rollouts, self.short / 2)

    def findings(self, step: int, setup: Setup) -> Iterator[Finding]:
        if self.token is None or not self._is_common():
            return
        share = self.endings / self.rollouts
        cut_off_share = self.cut_off / self.rollouts
        token = quoted(self.token) if self.token.strip() else quoted(ascii(self.token))
        evidence = (
            f"{share:.0%} of completions end short of the length limit on {token}, "
            "which is not the trainer's EOS token, so they count as cut off."
        )
        advice = "Make that token the tokenizer's eos_token before the trainer is built."
        severity: Severity = "warning"
        if setup.settings.get("mask_truncated_completions"):
            advice += f" {either(setup, 'if it ends a stop string, turn off {mask_truncated_completions} instead')}"
            if cut_off_share >= NEARLY_ALL and share > cut_off_share / 2:
                severity = "critical"
                evidence += " Nearly all are masked from the loss, so nothing trains."
            else:
                evidence += " They are masked from the loss, and teach nothing."
        numbers = finite_numbers(share=share, cut_off_share=cut_off_share)
        yield Finding(
            self.kind, severity, self.first_step, step, evidence, advice.strip(), self.subject, numbers=numbers
        )
