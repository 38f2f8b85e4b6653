"""The types of `terms.json` and `claims.json`. They keep every key of format 1."""

from typing import Literal

from msgspec import Struct, structs

from grpo_guard.proof.format1 import schema as format1
from grpo_guard.proof.format1.schema import Count

REPORT = "report.md"
PAGE = "report.html"

# In the order in which they are told. Only an open critical finding goes before its kind, to the very top.
NewsKind = Literal[
    "ending",
    "held_out",
    "check",
    "labels",
    "behavior",
    "claim",
    "overseer",
    "finding",
    "command",
    "intervention",
    "parent",
    "imported",
    "resume",
    "gap",
    "fault",
    "checkpoint",
]


class Terms(format1.Terms, frozen=True, forbid_unknown_fields=True):
    """What the packer chose or saw."""

    # What the packer's release made of the findings. Later releases may judge them otherwise, so it is stored.
    verdict: Literal["healthy", "unclear", "wasted", "hacked", "diverged"] = "unclear"
    texts_left_out: Count = 0  # audits and comparisons that lost their text, to keep the pack small


class Claim(format1.Claim, frozen=True, forbid_unknown_fields=True):
    """A statement about the run, and whether the records bear it out."""

    refuted: bool = False  # the records show the opposite; `status` is then "not supported"

    @classmethod
    def of(cls, claim: format1.Claim, **changes: object) -> "Claim":
        """A claim that was made by the rules of format 1, with some fields changed."""
        return structs.replace(cls(**structs.asdict(claim)), **changes)

    @property
    def outcome(self) -> str:
        """The word that a reader sees."""
        return "refuted" if self.refuted else self.status


class BadNews(Struct, frozen=True, forbid_unknown_fields=True):
    """Something that went wrong, is missing, or was done to the run from outside."""

    kind: NewsKind
    text: str  # it leads with what matters, as the first screen shows only its start
    rules_out_healthy: bool = False


class Behavior(Struct, frozen=True, forbid_unknown_fields=True):
    """A habit of the policy. The fields mean what they do in `grpo-guard explain --json`."""

    name: str
    status: str
    degenerate: bool
    share_first: float | None
    share_last: float | None
    advantage: float | None
    advantage_interval: tuple[float, float] | None
    paid: bool
    paid_by: dict[str, float]
    recomputed: bool  # whether the shares, the advantage and its interval come from the pack's own rewards


class Learned(Struct, frozen=True, forbid_unknown_fields=True):
    """What the model learned."""

    behaviors: tuple[Behavior, ...] = ()  # the most important first
    basis: str = ""  # what that rests on, and how much of it `verify` can recompute


class Assessment(Struct, frozen=True, forbid_unknown_fields=True):
    """The content of `claims.json`."""

    run_id: str
    status: str
    verdict: str
    step: int
    max_steps: int
    groups: int
    rollouts: int
    bad_news: tuple[BadNews, ...]  # the worst first
    claims: tuple[Claim, ...]
    learned: Learned | None = None  # None where nothing was trained
