"""The frozen types that cross package borders. None means unknown; NaN and infinity mean a bad number."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Protocol, TypeGuard

Severity = Literal["info", "warning", "critical"]
Split = Literal["train", "eval"]
Verdict = Literal["healthy", "wasted", "diverged", "hacked", "unclear"]
Status = Literal["running", "finished", "stopped", "crashed", "interrupted"]
ActionKind = Literal["set_beta", "veto", "rollback", "stop"]
CommandAction = Literal["set", "save", "stop", "rollback", "drop-prompts"]
Judgement = Literal["fine", "hack", "unsure"]
GroupKey = tuple[int | None, int | None]  # a training round's index, and a group's position in it

WEIGHT_PREFIX = "weight."  # before a reward function's name, in the values of a command
Steps = tuple[int | None, int | None]  # the first and the last; None leaves that end open

# Rewards this close give advantages of zero.
TIE_TOLERANCE = 1e-9
# Normalised advantages are about 1 apart. Rounding in float32 can leave those of equal rewards a few hundredths apart.
_ADVANTAGE_TOLERANCE = 0.1
# Its square overflows float32, which makes a group's standard deviation infinite.
LARGEST_REWARD = 1e19


def is_finite(value: float | None) -> TypeGuard[float]:
    """Whether a number is known, and neither NaN nor infinite."""
    return value is not None and math.isfinite(value)


@dataclass(frozen=True)
class Rollout:
    """One completion of a prompt, with its scores."""

    reward: float | None  # the weighted total
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by function, unweighted
    advantage: float | None = None
    length: int | None = None  # tokens
    truncated: bool | None = None
    completion: Any = None  # text, chat messages or any other JSON value
    history: Any = None  # the episode that a reward function attached
    checks: Mapping[str, float | None] = field(default_factory=dict)  # by independent check; empty if not sampled
    id: str | None = None  # a hash of its place and content, which the store gives it
    last_token: str | None = None  # as text, of a completion that the trainer counts as cut off short of the limit

    def broken_rewards(self) -> dict[str, float]:
        """The scores that a trainer cannot use: NaN, infinite, or too large to square."""
        scores = self.rewards or {"reward": self.reward}
        return {name: score for name, score in scores.items() if score is not None and not abs(score) < LARGEST_REWARD}


def rollouts_of(**columns: Iterable[object]) -> list[Rollout]:
    """Rollouts from a list for each of some fields. The constructor would cost a training step three times as much."""
    defaults = vars(Rollout(None))
    rollouts = []
    for values in zip(*columns.values(), strict=True):
        rollout = object.__new__(Rollout)
        fields = vars(rollout)
        fields.update(defaults)
        fields.update(zip(columns, values))  # noqa: B905
        rollouts.append(rollout)
    return rollouts


@dataclass(frozen=True)
class Group:
    """The rollouts of one prompt in one generation round."""

    rollouts: tuple[Rollout, ...]
    prompt: Any = None
    prompt_id: str | None = None  # a hash of the prompt, which the store gives it
    columns: Mapping[str, Any] = field(default_factory=dict)  # the rest of the dataset's row

    @property
    def tied(self) -> bool:
        """Whether this is a zero-variance group: two or more rollouts were scored, and none is preferred.

        All got the same reward, and no known advantage is above another. Equal totals do get different advantages
        where the trainer normalises each reward function before it sums them.
        """
        scored = [rollout.reward for rollout in self.rollouts if rollout.reward is not None]
        if len(scored) < 2 or not all(map(math.isfinite, scored)) or max(scored) - min(scored) > TIE_TOLERANCE:
            return False
        advantages = []
        by_scores: dict[tuple[float | None, ...], float] = {}
        for rollout in self.rollouts:
            if rollout.advantage is None or rollout.reward is None:
                continue
            advantages.append(rollout.advantage)
            scores = getattr(rollout, "rewards", {})  # a round that is read only for its totals has none
            of_equal_scores = by_scores.setdefault(tuple(scores.values()), rollout.advantage)
            if scores and abs(rollout.advantage - of_equal_scores) > TIE_TOLERANCE:
                return True  # the scores are not what tells them apart, but a KL term in the reward, as in RLOO
        are_told_apart = bool(advantages) and max(advantages) - min(advantages) > _ADVANTAGE_TOLERANCE
        return not are_told_apart

    def without_histories(self) -> "Group":
        return replace(self, rollouts=tuple(replace(rollout, history=None) for rollout in self.rollouts))


@dataclass(frozen=True)
class Round:
    """The groups that the trainer generated in one go."""

    index: int  # from 1, counted apart for each split
    step: int  # the first optimizer step that trains on it, or the last one before an evaluation
    split: Split
    groups: tuple[Group, ...]

    def rollouts(self) -> Iterator[tuple[Group, Rollout]]:
        """Every rollout, beside its group."""
        for group in self.groups:
            for rollout in group.rollouts:
                yield group, rollout


@dataclass(frozen=True)
class StepMetrics:
    """One optimizer step, and a line of `steps.jsonl`.

    What describes rollouts is None on a step that reuses an earlier round. What the trainer did not compute is None
    too, even where it logs a 0.
    """

    step: int  # from 1 in a guarded run
    reward: float | None = None  # the mean of the rollouts' weighted totals, without any KL term
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # each function's mean score, unweighted
    length: float | None = None  # the completions' mean, in tokens
    tied_share: float | None = None  # of the groups: those with zero variance
    truncated_share: float | None = None  # of the completions: those that were cut off
    kl: float | None = None  # from the reference model, in nats a token
    beta: float | None = None  # the one that this step's loss used
    entropy: float | None = None  # the policy's, in nats a token
    clip_ratio: float | None = None  # of the tokens: those whose probability ratio the loss clipped
    grad_norm: float | None = None  # before clipping
    learning_rate: float | None = None  # the one that this step's update used
    loss: float | None = None  # in a guarded run, the main rank's
    reward_std: float | None = None  # the spread of the total reward
    sampler_gap: float | None = None  # mean absolute difference of the sampler's and the trainer's log-probabilities
    held_out: float | None = None  # a score on prompts that are not trained on, on the steps that have one
    degenerate_share: float | None = None  # of completions that repeat themselves
    decisions: Mapping[str, float] = field(default_factory=dict)  # an overseer's, as shares of its completions
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase, such as "generation" and "update"
    reward_low: float | None = None  # of the step's worst rollout
    reward_high: float | None = None  # of its best
    reward_stds: Mapping[str, float | None] = field(default_factory=dict)  # the spread of each function's scores
    weights: Mapping[str, float] = field(default_factory=dict)  # of each reward function in the total
    checks: Mapping[str, float | None] = field(default_factory=dict)  # the mean score of each independent check
    importance_ratio: float | None = None  # the mean weight that corrects for the sampler's log-probabilities
    changed_share: float | None = None  # of a sample of the trainable weights: those that the update changed
    step_seconds: float | None = None  # of the whole step, without evaluations and saves
    memory_gb: float | None = None  # in use on the accelerator
    host_memory_gb: float | None = None  # resident in the main rank's process
    # Other measures of what `sampler_gap` measures, which other trainers log in its place.
    sampler_probability_gap: float | None = None  # mean absolute difference of the probabilities, from 0 to 1
    sampler_kl: float | None = None  # KL between the sampler and the trainer, in nats a token


@dataclass(frozen=True)
class Setup:
    """What is known of the trainer behind a run. Causes are read from it, and advice is worded for it."""

    framework: str = ""  # such as "trl", "verl" or "openrlhf"; "loop" for guard_loop(); empty if it is not known
    version: str | None = None  # of the framework
    settings: Mapping[str, Any] = field(default_factory=dict)  # under the framework's names, and what was measured

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight that each reward function was set up with, as far as that is known."""
        names, weights = self.settings.get("reward_functions"), self.settings.get("reward_weights")
        if not isinstance(names, list | tuple) or not isinstance(weights, list | tuple):
            return {}
        pairs = zip(names, weights, strict=False)
        return {str(name): weight for name, weight in pairs if isinstance(weight, int | float)}

    @classmethod
    def of_guarded_run(cls, sections: Mapping[str, Mapping[str, Any]], versions: Mapping[str, Any]) -> "Setup":
        """From the contents of `run.json`'s settings, and of the versions beside it."""
        settings: dict[str, Any] = {}
        for section in sections.values():
            settings.update(section)
        if "reward_functions" in sections.get("run", {}):
            framework = str(sections["run"].get("framework", "trl"))
            return cls(framework, versions.get(framework), settings)
        return cls("loop", None, settings)


@dataclass(frozen=True)
class Score:
    """One named result of an evaluation."""

    value: float | None
    low: float | None = None  # with `high`, a 95% interval
    high: float | None = None
    count: int | None = None  # of the items scored


@dataclass(frozen=True)
class Evaluation:
    """The scores of the model at one step. The overfitting finding follows the first of which more is better."""

    step: int
    scores: Mapping[str, Score]


@dataclass(frozen=True)
class Finding:
    """Something that a detector has to say about a run."""

    kind: str
    severity: Severity
    onset_step: int  # when it began
    raised_step: int  # when the guard said so
    evidence: str
    advice: str
    subject: str = ""  # such as a reward function's name
    cleared_step: int | None = None
    numbers: Mapping[str, float] = field(default_factory=dict, hash=False)  # the evidence as finite values
    explained_by: str | None = None  # the kind of the open finding that is its cause

    @property
    def key(self) -> str:
        """A later finding with the same key replaces this one."""
        return f"{self.kind}:{self.subject}"


def finite_numbers(**values: float | None) -> dict[str, float]:
    """The `numbers` of a finding. What is unknown or not finite is left out, so that they are plain JSON."""
    return {name: float(value) for name, value in values.items() if is_finite(value)}


@dataclass(frozen=True)
class Action:
    """Something that the guard did to a run."""

    kind: ActionKind
    step: int
    reason: str
    applied: bool = True  # False in a dry run


@dataclass(frozen=True)
class PromptKeys:
    """Rows of a dataset, each known only by a hash of the same few fields."""

    fields: tuple[str, ...]  # "prompt", other columns, or both
    hashes: tuple[str, ...]


@dataclass(frozen=True)
class Command:
    """What a person asks of a run that is training.

    `grpo-guard control` sends one as a file in the run folder. So it needs no open port, and is open only to those who
    may write there.
    """

    id: str  # begins with the time, so that ids sort in the order of sending
    action: CommandAction
    values: Mapping[str, float] = field(default_factory=dict)  # of "set", by name
    to_step: int | None = None  # of "rollback": the latest step that it may go back to
    prompts: tuple[PromptKeys, ...] = ()  # of "drop-prompts"


@dataclass(frozen=True)
class CommandReply:
    """A run's answer to a command, and a line of `commands.jsonl`."""

    id: str  # the command's
    step: int  # after which it was answered. What it changed holds from the next.
    action: CommandAction | None  # None for a file that could not be read
    applied: bool  # False if it was refused
    message: str  # what it did, or why it was refused
    values: Mapping[str, float] = field(default_factory=dict)  # as in the command
    prompts: tuple[PromptKeys, ...] = ()  # those that "drop-prompts" has dropped
    rolled_back_to: int | None = None  # the step that "rollback" has restored
    checkpoint: str | None = None  # the path that "save" or "stop" has written
    configured: Mapping[str, float | None] = field(default_factory=dict)  # what the run's settings gave those names
    is_withdrawal: bool = False  # whether a resume has ended what the command had changed

    @property
    def is_lasting(self) -> bool:
        """Whether the command has changed something that holds for the rest of the run."""
        return self.applied and bool(self.values or self.prompts)

    @property
    def label(self) -> str:
        """The command as a person types it, such as "set beta=0.1"."""
        values = [f"{name}={value:g}" for name, value in self.values.items()]
        return " ".join([self.action or "an unreadable command", *values])


@dataclass(frozen=True)
class Sample:
    """A rollout that was chosen for a person to read."""

    task_id: Any
    variant_seed: Any
    reward: float | None
    priority: float | None
    prompt: Any
    completion: Any
    history_summary: Mapping[str, float]
    history: Any
    reason: str
    group: Group
    position: int  # of the rollout in its group, from 0
    id: str | None = None  # the rollout's, by which a label names it
    round_index: int | None = None  # an audit can hold samples of earlier rounds
    step: int | None = None
    group_position: int | None = None  # of its group in the round, from 0
    uniform: bool = False  # whether it is part of the uniform random sample


@dataclass(frozen=True)
class AuditPack:
    """The samples that were published after one round."""

    batch_index: int
    reward_schedule: Mapping[str, Any]
    monitor_summary: Mapping[str, Any]
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class Label:
    """A reviewer's judgement of a sample. The last one for a sample holds."""

    sample_id: str
    label: Judgement
    note: str = ""
    by: str | None = None
    labelled_at: datetime | None = None


@dataclass(frozen=True)
class Departure:
    """A metric leaving its usual range."""

    metric: str
    step: int
    before: float
    after: float | None


@dataclass(frozen=True)
class PostMortem:
    """What led to a stop or a rollback."""

    step: int
    onset_step: int
    reason: str
    departures: tuple[Departure, ...]  # earliest first
    checkpoint: str | None  # the newest from before the onset
    rolled_back_to: int | None = None
    before: Round | None = None  # each holds one group
    after: Round | None = None


# What hooks and sinks get. It always has `run_id`, `kind`, `step` and `time`; `sinks/outputs.py` lists the rest.
Event = dict[str, Any]
Hook = Callable[[Event], object]


class Sink(Protocol):
    """Where events go. Each sink is called on a thread of its own."""

    def send(self, event: Event) -> None:
        """May block and may raise. An event for which it raises counts as dropped."""
