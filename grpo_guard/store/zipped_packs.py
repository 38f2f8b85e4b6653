"""Unpacks the records of a zipped proof pack, so that they can be read as any run folder is. It verifies nothing."""

import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.store import streams
from grpo_guard.store.pack_contents import MANIFEST, MAX_MEBIBYTES, MEBIBYTE, open_pack, unportable

PACK_RECORDS = "records"  # the run folder inside a proof pack

_ZIP_START = b"PK\x03\x04"


def is_zipped_pack(path: Path) -> bool:
    """Whether a file is the zip of a pack. One that is named as a zip and cannot be opened raises InputError."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(len(_ZIP_START)) != _ZIP_START:
            return False
    try:
        with open_pack(path, sys.maxsize) as contents:  # only its names are read
            return MANIFEST in contents.files and f"{PACK_RECORDS}/{streams.RUN.file}" in contents.files
    except InputError:
        if path.suffix.lower() == ".zip":
            raise
        return False


def unpack_records(path: Path, pack: Path) -> None:
    """Copy a zip's manifest and records into the folder `pack`.

    It keeps to the default limits of `verify`, and takes only plain files whose names stay inside the pack.
    """
    try:
        with open_pack(path, MAX_MEBIBYTES * MEBIBYTE) as contents:
            misnamed = unportable(contents.files)
            for name, opener in contents.files.items():
                is_wanted = name == MANIFEST or name.startswith(f"{PACK_RECORDS}/")
                if not is_wanted or opener is None or name in misnamed:
                    continue
                with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # a file under another's name
                    (pack / name).parent.mkdir(parents=True, exist_ok=True)
                    with (pack / name).open("xb") as file:
                        file.writelines(contents.lines(name))
    except InputError as error:  # only `verify` has the flag that its advice names
        problem = str(error).replace("raise --max-size", "unzip it and give its folder")
        raise InputError(f"Cannot unzip {path}: {problem}") from None


def unzipped(path: Path) -> Path:
    """A temporary copy of a zipped pack. It is made once, and is removed when the process ends."""
    stat = path.stat()
    return _unzipped(path.absolute(), (stat.st_size, stat.st_mtime_ns))[1]


@cache
def _unzipped(path: Path, version: tuple[int, int]) -> tuple["tempfile.TemporaryDirectory[str]", Path]:
    """The temporary folder lasts as long as the cache holds it. A file of another `version` is unpacked again."""
    scratch = tempfile.TemporaryDirectory(prefix="grpo-guard-")
    pack = Path(scratch.name, path.name)  # so that a message about one of its files names the zip
    try:
        unpack_records(path, pack)
    except BaseException:
        scratch.cleanup()
        raise
    return scratch, pack
