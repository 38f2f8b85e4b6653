"""What the page can ask, as types. `api.py` parses each request into one, so nothing else sees a raw parameter."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from grpo_guard.records import Judgement, Split

Count = Annotated[int, Meta(ge=-(10**15), le=10**15)]
Typed = Annotated[str, Meta(max_length=2_000)]


class AboutRun(Struct, rename="camel", kw_only=True):
    """Any question about one run, which it names by its id."""

    run: str


class RunQuestion(AboutRun):
    """For a run's verdict, findings and facts."""

    known: str | None = None  # the version that the page has


class StepRange(AboutRun, rename={"first": "from", "last": "to"}):
    """A question about some steps. Both ends are included."""

    first: Count | None = None
    last: Count | None = None


class ChartsQuestion(StepRange):
    """For the curves, each with at most so many points."""

    points: Annotated[int, Meta(ge=10, le=5_000)] = 1_500


class SectionQuestion(AboutRun):
    """For a plug-in's view, such as that of oversight."""

    section: Annotated[int, Meta(ge=0)] = 0


class TextFilter(Struct, rename="camel", frozen=True):
    """A search of the text, which also says what is marked in it."""

    match: Typed | None = None
    match_case: bool = False
    plain: bool = False
    within: Literal["completion", "prompt"] = "completion"

    @property
    def pattern(self) -> str | None:
        """As a regular expression that RE2 and Python read alike, unless the reader's own is of one of them."""
        if not self.match:
            return None
        pattern = re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", self.match) if self.plain else self.match
        return pattern if self.match_case else f"(?i){pattern}"


class SearchQuestion(StepRange):
    """For a page of rollouts. A TextFilter comes with it."""

    where: Typed | None = None
    prompt: Typed | None = None  # its id
    show: Literal["all", "train", "eval", "audit", "random", "unlabelled", "hack", "fine", "unsure"] = "all"
    order: Literal["new", "old", "high", "low", "advantage", "long"] = "new"
    after: Typed | None = None  # this and the next are the keys between which hits are wanted, as JSON
    before: Typed | None = None
    cursor: Annotated[str, Meta(pattern=r"^-?[0-9]{1,18}$")] | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 25


class StepQuestion(AboutRun):
    """For the groups of a step, or of the step that a round is in."""

    split: Split = "train"
    step: Count | None = None
    round: Count | None = None


class GroupQuestion(AboutRun):
    """For one whole group, by its round's index and its position there."""

    round: Count
    group: Count
    split: Split = "train"


class PromptQuestion(AboutRun):
    """For the groups of one prompt over the run, by the prompt's id."""

    prompt: Typed = ""


class NewLabel(AboutRun):
    """A label for the rollout with this id, which is of this step."""

    id: Typed
    step: Count
    label: Judgement
    note: Typed = ""
