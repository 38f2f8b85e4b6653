"""The one writer of run folders. Whatever passes through it is masked, in its keys as in its values."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from grpo_guard._core.findings_page import page_text
from grpo_guard._core.masking import Masker
from grpo_guard.records import AuditPack, Label
from grpo_guard.store import streams
from grpo_guard.store.audits import LATEST_AUDIT, audit_path
from grpo_guard.store.catalog import RunCatalog
from grpo_guard.store.files import append_bytes, json_document, json_line, locked, write_atomic
from grpo_guard.store.streams import Stream

T = TypeVar("T")


@dataclass(frozen=True)
class ReportLinks:
    """The links that a report needs, from where it will lie."""

    plot: str | None  # None until there is one
    audit_folder: str
    run_folder: Path | None = None  # for the commands in advice
    findings_page: str = streams.FINDINGS_PAGE.file  # a copy of the manual's


class RunWriter:
    """Writes into one run folder, or the bare folder of a TrainingMonitor. A failed write raises OSError.

    Args:
        folder: The folder, which must exist.
        audit_folder: Where audits go, if not in the folder's `audit/`.
    """

    def __init__(self, folder: Path, audit_folder: Path | None = None) -> None:
        self.folder = folder
        self._audit_folder = audit_folder or folder / streams.AUDIT_FOLDER
        self._masker = Masker()

    def append(self, stream: Stream[object], record: object) -> None:
        """Add a record to a JSON Lines stream: all of it or nothing."""
        append_bytes(self.folder / stream.file, self._masked(json_line, record))

    def append_all(self, stream: Stream[object], records: Iterable[object]) -> None:
        """The same for many records, in one write."""
        append_bytes(self.folder / stream.file, b"".join(self._masked(json_line, record) for record in records))

    def replace_lines(self, stream: Stream[object], records: Iterable[object], *, durable: bool = False) -> None:
        """Replace all the records of a JSON Lines stream. `durable` also waits for the disk."""
        lines = [self._masked(json_line, record) for record in records]
        write_atomic(self.folder / stream.file, b"".join(lines), durable=durable)

    def write(self, stream: Stream[T], record: T, *, durable: bool = False) -> None:
        """Replace the one record of a JSON stream. `durable` also waits for the disk."""
        write_atomic(self.folder / stream.file, self._masked(json_document, record), durable=durable)

    def write_rendered(self, stream: Stream[bytes], content: str | bytes) -> None:
        """Replace a file that is made from the records. Bytes are a picture, and go in as they are."""
        write_atomic(self.folder / stream.file, self._masker.mask(content))

    def append_rendered(self, stream: Stream[bytes], lines: str) -> None:
        """Add whole lines of text to such a file."""
        append_bytes(self.folder / stream.file, self._masker.mask(lines).encode())

    def write_audit(self, pack: AuditPack, markdown: str) -> Path:
        """Store an audit, and its rendering as the latest. Returns the path of its JSON."""
        self._audit_folder.mkdir(exist_ok=True)
        path = audit_path(self._audit_folder, pack.batch_index)
        write_atomic(path, self._masked(json_document, pack))
        write_atomic(self._audit_folder / LATEST_AUDIT, self._masker.mask(markdown))
        return path

    def add_label(self, label: Label) -> None:
        """Store a reviewer's label. Several reviewers may do so at once."""
        with locked(self.folder / ".labels.lock"):
            self.append(streams.LABELS, label)

    def write_report(self, render: Callable[[ReportLinks], str], catalog: RunCatalog | None) -> None:
        """Store the run's report, and the catalogue's `latest.md` too unless a later run has taken that over."""
        paths = [self.folder / streams.REPORT.file]
        if catalog and catalog.latest_belongs_to(self.folder):
            paths.append(catalog.latest_report)
        plot = self.folder / streams.PLOT.file
        page = self.folder / streams.FINDINGS_PAGE.file
        if not page.exists():
            write_atomic(page, page_text())
        for path in paths:
            plot_link = _link(plot, path) if plot.exists() else None
            links = ReportLinks(plot_link, _link(self._audit_folder, path), self.folder.absolute(), _link(page, path))
            write_atomic(path, self._masker.mask(render(links)))

    def _masked(self, encode: Callable[[object], bytes], record: object) -> bytes:
        encoded = encode(record)
        if not self._masker.may_apply(encoded):
            return encoded
        return encode(self._masker.mask(json.loads(encoded)))


def _link(target: Path, page: Path) -> str:
    return quote(Path(os.path.relpath(target, page.parent)).as_posix())
