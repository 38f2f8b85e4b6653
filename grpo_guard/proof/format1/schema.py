"""The two JSON files that a pack adds to its records: what was asked, and what the records answer."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

RECORDS = "records"
TERMS = "terms.json"
CLAIMS = "claims.json"
SUMMARY = "summary.md"
SETTINGS = "settings.json"

Count = Annotated[int, Meta(ge=0, le=2**53)]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Status = Literal["supported", "not supported", "not measured"]


class Artifact(Struct, frozen=True, forbid_unknown_fields=True):
    """A checkpoint or dataset that stays outside the pack."""

    name: str
    sha256: Sha256
    size: Count
    files: dict[str, Sha256]  # empty if it is one file
    step: Count | None = None  # as a checkpoint states them
    run_id: str | None = None


class Terms(Struct, frozen=True, forbid_unknown_fields=True):
    """What the packer chose or saw. Nothing in the records can confirm it."""

    kl_limit: Annotated[float, Meta(gt=0, lt=1e19)] | None = None
    hack_limit: Annotated[float, Meta(gt=0, lt=1)] = 0.05
    text: bool = True
    silent: bool = False  # the run had not ended, and had stopped answering
    checkpoint: Artifact | None = None
    dataset: Artifact | None = None
    secrets_masked: Count = 0
    files_left_out: Count = 0


class Claim(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    statement: str
    status: Status
    explanation: str
    records: tuple[str, ...]
    estimate: float | None = None
    interval: tuple[float, float] | None = None  # 95%
    count: int = 0  # of the independent units behind the interval
    unit: str = ""


class BadNews(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Literal["ending", "finding", "intervention", "resume", "gap", "fault", "checkpoint"]
    text: str


class Assessment(Struct, frozen=True, forbid_unknown_fields=True):
    run_id: str
    status: str
    verdict: str
    step: int
    max_steps: int
    groups: int
    rollouts: int
    bad_news: tuple[BadNews, ...]
    claims: tuple[Claim, ...]
