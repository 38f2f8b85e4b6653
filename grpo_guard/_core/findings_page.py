"""The manual's page of findings, docs/findings.md, which has an entry for each kind and ships in the wheel.

The project has no web address, so each reader is led to a copy that they have: a terminal to the installed file, a
Markdown report to a copy beside it, and an HTML page to the entries that it holds. So the page links to no other.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

FILE = "findings.md"

_ENTRY = re.compile(r"^### (\w+)\n(.*?)(?=^#|\Z)", re.MULTILINE | re.DOTALL)
_PARAGRAPH = re.compile(r"^\*\*(\w+):\*\* (.*?)(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


def page_text() -> str:
    """The whole page, as Markdown."""
    return _path().read_text(encoding="utf-8")


def entry_url(kind: str) -> str:
    """Where a kind's entry is on this machine. It is for a terminal, and must not go into a file that is shared."""
    return f"{_path().as_uri()}#{kind}"


@cache
def entries() -> Mapping[str, Mapping[str, str]]:
    """By kind, the paragraphs of its entry by their labels, such as "Cure". Their only markup is `code`."""
    by_kind = {}
    for kind, entry in _ENTRY.findall(page_text()):
        by_kind[kind] = {label: " ".join(text.split()) for label, text in _PARAGRAPH.findall(entry)}
    return by_kind


def _path() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_a_wheel = package / FILE
    if in_a_wheel.exists():
        return in_a_wheel
    return package.parent / "docs" / FILE
