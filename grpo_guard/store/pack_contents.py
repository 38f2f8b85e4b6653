"""The files of a stranger's pack, in a folder or a zip. Nothing is unpacked, and no link followed."""

import hashlib
import io
import os
import re
import stat
import struct
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from grpo_guard._core.errors import InputError

MANIFEST = "manifest.json"
MEBIBYTE = 1 << 20
MAX_MEBIBYTES = 1024
MAX_FILES = 100_000
# A record is held in memory whole, so it may take only this part of the limit.
RECORD_SHARE = 8
# zipfile reads an archive's whole index at once, before its entries can be counted.
_MAX_INDEX_BYTES = 32 * MEBIBYTE
# zipfile inflates the other methods without a bound.
_SAFE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)
_SECOND_NAME = 0x7075  # a zip entry's field that some tools unpack it under, and others ignore
_PORTABLE_PART = re.compile(r"\w(?:[\w.+-]*\w)?", re.ASCII)

Opener = Callable[[], IO[bytes]]


class Unreadable(InputError):
    """A file of the pack does not hold what its name says."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"{name}: {why}")
        self.name = name
        self.why = why


@dataclass(frozen=True)
class Contents:
    """The files of a pack by name, and ways to read them within a limit of size."""

    files: Mapping[str, Opener | None]  # None for a link, pipe or device, and for a name that a zip holds twice
    max_bytes: int = MAX_MEBIBYTES * MEBIBYTE

    def sha256(self, name: str) -> str | None:
        """None for what is not a plain, whole file."""
        try:
            with self._open(name) as file:
                return sha256_of(file)
        except Unreadable:
            return None

    def read(self, name: str) -> bytes:
        """A whole file. One that is absent or damaged raises Unreadable."""
        with self._open(name) as file:
            content = bytearray()
            while chunk := file.read(MEBIBYTE):
                content += chunk
                self._require_small(content, name)
        return bytes(content)

    def lines(self, name: str) -> Iterator[bytes]:
        """The lines of a file. An absent one has none."""
        if name in self.files:
            with self._open(name) as file:
                while line := file.readline(self.max_bytes // RECORD_SHARE + 1):
                    self._require_small(line, name)
                    yield line

    def _require_small(self, record: bytes | bytearray, name: str) -> None:
        if len(record) > self.max_bytes // RECORD_SHARE:
            raise _too_large(f"A record in {name}", self.max_bytes // RECORD_SHARE)

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        opener = self.files.get(name)
        if opener is None:
            raise Unreadable(name, "it is absent, or not a plain file")
        try:
            with opener() as file:
                yield file
        except _ZIP_DAMAGE as error:
            raise Unreadable(name, str(error)) from None


def sha256_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(MEBIBYTE):
        digest.update(chunk)
    return digest.hexdigest()


def unportable(names: Iterable[str]) -> set[str]:
    """The names that some system would unpack outside the pack, or over another of its files."""
    listed = list(names)
    alike = Counter(name.lower() for name in listed)
    found = set()
    for name in listed:
        if alike[name.lower()] > 1 or not all(map(_PORTABLE_PART.fullmatch, name.split("/"))):
            found.add(name)
    return found


@contextmanager
def open_pack(path: Path, max_bytes: int) -> Iterator[Contents]:
    """Refuses a pack that is too large before it reads any of its files."""
    if path.is_dir():
        yield _within_limits(_folder_entries(path), path, max_bytes)
    elif path.is_file():
        with _Archive(io.FileIO(path)) as file, _open_zip(file, path) as archive:
            yield _within_limits(_zip_entries(archive), path, max_bytes)
    else:
        raise InputError(f"{path} is not a folder or a zip file.")


def own_folder(path: Path) -> Contents:
    """Of a pack that is being made, which may have any size."""
    return Contents({name: opener for name, _, opener in _folder_entries(path) if name}, sys.maxsize)


_Entry = tuple[str | None, int, Opener | None]  # a folder has no name


def _within_limits(entries: Iterator[_Entry], path: Path, max_bytes: int) -> Contents:
    files: dict[str, Opener | None] = {}
    total = 0
    for count, (name, size, opener) in enumerate(entries, 1):
        total += size
        if total > max_bytes:
            raise _too_large(f"The content of {path}", max_bytes)
        if count > MAX_FILES:
            raise InputError(f"{path} holds more than {MAX_FILES:,} files and folders, which no pack may.")
        if name is not None:
            files[name] = None if name in files else opener
    return Contents(files, max_bytes)


def _too_large(what: str, limit: int) -> InputError:
    return InputError(f"{what} is over {limit / MEBIBYTE:,g} MiB. If you trust its sender, raise --max-size.")


def _folder_entries(root: Path) -> Iterator[_Entry]:
    waiting = [root]
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                path = Path(entry.path)
                name = path.relative_to(root).as_posix()
                if entry.is_dir(follow_symlinks=False) and not _is_junction(entry):
                    waiting.append(path)
                    yield None, 0, None
                elif entry.is_file(follow_symlinks=False):
                    yield name, entry.stat().st_size, partial(_open_file, path)
                else:
                    yield name, 0, None


def _open_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def _is_junction(entry: os.DirEntry[str]) -> bool:
    """Windows has links to folders that do not count as links. Their tag is IO_REPARSE_TAG_MOUNT_POINT."""
    return getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0) == 0xA0000003


class _Archive(io.BufferedReader):
    """A zip file that refuses the one large read by which zipfile takes its index."""

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > _MAX_INDEX_BYTES:
            raise zipfile.BadZipFile("its index is too large")
        return super().read(size)


def _open_zip(file: _Archive, path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (*_ZIP_DAMAGE, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a proof pack: it cannot be opened as a zip ({error}).") from None


def _zip_entries(archive: zipfile.ZipFile) -> Iterator[_Entry]:
    """The pack may lie in one folder of the archive. What lies beside that folder is named from there, with `../`."""
    root = _zip_root(archive.namelist())
    for entry in archive.infolist():
        name = f"../{entry.filename}"
        if entry.filename.startswith(root):
            name = entry.filename.removeprefix(root)
        if entry.flag_bits & 1 or entry.compress_type not in _SAFE_METHODS:
            raise InputError(
                f"{name} is encrypted, or compressed by a method other than deflate. Zip the pack plainly."
            )
        size = max(entry.file_size, entry.compress_size)
        if entry.filename.endswith("/") and not entry.file_size:
            yield None, size, None
        elif _is_plain_file(entry):
            yield name, size, partial(_open_entry, archive, entry)
        else:
            yield name, size, None


def _zip_root(names: list[str]) -> str:
    """The folder of the outermost manifest, or else the one folder that holds everything."""
    roots = [name.removesuffix(MANIFEST) for name in names if name.split("/")[-1] == MANIFEST]
    if roots:
        return min(roots, key=len)
    tops = {name.split("/")[0] + "/" for name in names}
    return tops.pop() if len(tops) == 1 else ""


def _is_plain_file(entry: zipfile.ZipInfo) -> bool:
    is_regular = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG)
    can_be_sought = 0 <= entry.header_offset < 1 << 62
    return is_regular and can_be_sought and _SECOND_NAME not in _fields(entry.extra)


def _fields(extra: bytes) -> Iterator[int]:
    """The kinds of a zip entry's extra fields."""
    place = 0
    while place + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, place)
        place += 4 + size
        yield kind


def _open_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile's own readline is slow.
    return io.BufferedReader(archive.open(entry))  # type: ignore[type-var]
