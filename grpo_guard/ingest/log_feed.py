"""Reads the files of a foreign log into a row store, also again and again while they grow."""

from collections.abc import Sequence
from pathlib import Path

from grpo_guard.ingest.assembly import log_of
from grpo_guard.ingest.following import FollowedFile, Rewritten
from grpo_guard.ingest.formats import Format, format_of, opened, read_rows
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogMetadata
from grpo_guard.ingest.row_store import RowStore
from grpo_guard.ingest.run_log import Log

# A format is told from a file's start, so a file may turn out to be of another until it is this long.
_SETTLED_BYTES = 2**18


class LogFeed:
    """One log, which may lie in several files that follow each other.

    Args:
        path: What the user gave.
        names: The user's.
        wanted: One of several runs in it.
    """

    def __init__(self, path: Path, names: NameMap, wanted: str | None) -> None:
        self._path = path
        self._names = names
        self._wanted = wanted
        self._begin()

    def _begin(self) -> None:
        self.metadata = LogMetadata(self._names)
        self.store = RowStore(self.metadata)
        self._files: dict[Path, FollowedFile] = {}
        self._formats: dict[Path, tuple[Format, int]] = {}  # and the size at which it was told

    def log(self) -> Log:
        """The run as it has been read so far. Raises LogError if there is none yet."""
        return log_of(self._path, self.store, self.metadata, self._wanted)

    def read_whole(self, files: Sequence[Path]) -> None:
        for file in files:
            for row in read_rows(file, self.metadata):
                self.store.add(row)

    def read_new(self, files: Sequence[Path], *, to_the_end: bool) -> bool:
        """Take what has been added, and return whether there was anything. A file that is written anew is read anew."""
        try:
            return self._read_new(files, to_the_end)
        except Rewritten:
            self._begin()
            return self._read_new(files, to_the_end)

    def _read_new(self, files: Sequence[Path], to_the_end: bool) -> bool:
        if list(files[: len(self._files)]) != list(self._files):
            raise Rewritten
        has_news = False
        for path in files:
            file = self._files.setdefault(path, FollowedFile(path))
            keeps_its_place = path in self._formats and self._formats[path][0].grows == "itself"
            has_changed = not file.was_read or (file.has_more() if to_the_end else file.has_changed())
            if not (has_changed or keeps_its_place):  # a database may change beside its file
                continue
            if not keeps_its_place and file.was_rewritten():
                raise Rewritten
            format_ = self._format_of(path)
            rows_before = len(self.store)
            with file.unread(format_.grows, self.metadata.heading_lines, to_the_end=to_the_end) as piece:
                for row in format_.read(piece, self.metadata) if piece.head else ():
                    self.store.add(row)
            has_news |= has_changed or len(self.store) > rows_before
        return has_news

    def _format_of(self, path: Path) -> Format:
        known, size = self._formats.get(path, (None, 0))
        if known is not None and size >= _SETTLED_BYTES:
            return known
        with opened(path) as whole:
            format_ = format_of(whole)
        if known not in (None, format_):
            raise Rewritten
        self._formats[path] = (format_, path.stat().st_size)
        return format_
