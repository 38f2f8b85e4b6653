"""The extension point "page": what a plug-in's section shows in a browser, beyond what it says in Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from grpo_guard._core.plugins import extensions
from grpo_guard.report.extension import SectionSummary, Table
from grpo_guard.store.reader import RunReader

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Figure:
    """A number that the section leads with."""

    title: str
    value: str
    note: str


@dataclass(frozen=True)
class Plot:
    """A chart with a line for each name."""

    title: str
    unit: str  # what its x axis counts. A click on a "round" opens that round's groups.
    lines: Mapping[str, Points]
    is_noisy: bool = False  # whether moving means help


@dataclass(frozen=True)
class Panel:
    """Some plots under one heading."""

    title: str
    plots: tuple[Plot, ...]
    note: str


@dataclass(frozen=True)
class GroupLink:
    """The group of a training round whose dataset row has most of these values."""

    round_index: int
    columns: Mapping[str, str]


@dataclass(frozen=True)
class LinkedTable:
    """A table whose rows each lead to a group."""

    table: Table
    places: tuple[GroupLink, ...]


@dataclass(frozen=True)
class PageSection:
    """Its text may be the user's, which the renderer escapes."""

    figures: tuple[Figure, ...] = ()
    panels: tuple[Panel, ...] = ()
    tables: tuple[LinkedTable, ...] = ()


class PageExtension(Protocol):
    """What a plug-in provides for this point."""

    def __call__(self, summary: SectionSummary, reader: RunReader) -> PageSection | None:
        """None for the section of another plug-in."""


def page_section(summary: SectionSummary, reader: RunReader | None) -> PageSection:
    """What the plug-in of a section adds to it, from the run's folder."""
    page_extensions: tuple[PageExtension, ...] = extensions("page")
    for extension in page_extensions:
        added = extension(summary, reader) if reader else None
        if added:
            return added
    return PageSection()
