"""The prompts that a person drops from a live run: reading their file, and knowing those rows of the dataset again.

Only hashes travel, so a command holds none of the dataset's text.
"""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from grpo_guard._core.decoding import open_text
from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import is_chat, to_plain
from grpo_guard._core.masking import mask_users_text
from grpo_guard.audit.prompt_ledger import WASTEFUL, row_key
from grpo_guard.records import PromptKeys
from grpo_guard.store.rounds import prompt_id

_PROMPT = "prompt"
_ID = re.compile(r"[0-9a-f]{16}")
_HEADER = re.compile(r'^(?:.*[,;\t])? *"?prompt(?:_id)?"? *(?:[,;\t]|$)', re.IGNORECASE | re.MULTILINE)
_HOW = "Give a file from `grpo-guard prompts --out`, or one with a prompt or its id on each line."

_Key = tuple[tuple[str, ...], str]  # some fields, and the hash of their values


def read_prompt_file(path: Path) -> tuple[PromptKeys, ...]:
    """The prompts that a file names. Of a ledger from `grpo-guard prompts --out`, those that always tie."""
    try:
        with path.expanduser().open("rb") as file:
            text = open_text(file).read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_HOW}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text. {_HOW}")
    entries = list(_entries(text, path))
    hashes: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for entry in entries:
        for fields, value in _keys_of_entry(entry, path):
            hashes[fields].add(value)
    if not hashes:
        why = "None of its prompts always ties" if entries else "It holds no prompts"
        raise InputError(f"{path}: {why}, so there is nothing to drop. {_HOW}")
    return tuple(PromptKeys(fields, tuple(sorted(values))) for fields, values in hashes.items())


class DroppedRows:
    """Tells the dataset rows that commands have dropped."""

    def __init__(self, prompts: Iterable[PromptKeys] = ()) -> None:
        self._hashes: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for keys in prompts:
            self._hashes[keys.fields].update(keys.hashes)

    def holds(self, prompt: object, columns: Mapping[str, object]) -> bool:
        """Whether the row with this prompt, and these other columns, is dropped."""
        named = {name: columns[name] for fields in self._hashes for name in fields if name in columns}
        plain = to_plain([prompt, named])
        masked = mask_users_text(plain)  # a run knows a row that holds a secret only by its masked text
        return self._holds(*plain) or (masked != plain and self._holds(*masked))

    def _holds(self, prompt: object, columns: Mapping[str, object]) -> bool:
        ids = [prompt_id(prompt), *map(_id_of_text, _typed_forms(prompt))]
        for fields, hashes in self._hashes.items():
            if not all(name in columns or name == _PROMPT for name in fields):
                continue
            values = {name: columns[name] for name in fields if name != _PROMPT}
            for id_ in ids if _PROMPT in fields else [None]:
                if _key(id_, values)[1] in hashes:
                    return True
        return False


def _entries(text: str, path: Path) -> Iterator[object]:
    """A text or a JSON value for each prompt, from a JSON array, a table with a header, or a line for each."""
    lines = [line.strip() for line in text.split("\n")]
    whole = _json_or_text(text.strip())
    if isinstance(whole, list) and not is_chat(whole):
        yield from whole
        return
    if isinstance(whole, dict):
        yield whole
        return
    if path.suffix.lower() in (".csv", ".tsv"):
        yield from _table_rows(text, path)
        return
    is_json_lines = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith('{"prompt')
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        entry = _json_or_text(line.removesuffix(","))
        if isinstance(entry, dict) or is_chat(entry):
            yield entry
        elif is_json_lines and line.startswith(("{", "[")):
            raise InputError(f"{path}, line {number}: this is not whole JSON. No prompt was dropped.")
        else:
            yield line
            if isinstance(entry, str) and entry != line:  # it stood in quotes, or before a comma
                yield entry


def _table_rows(text: str, path: Path) -> Iterator[object]:
    """The rows under the header, which a title may precede. A table with one column needs none."""
    header = _HEADER.search(text)
    body = text[header.start() :] if header else text
    delimiter = max(",;\t", key=body.partition("\n")[0].count)
    try:
        rows = list(csv.reader(io.StringIO(body), delimiter=delimiter))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from None
    if header is None:
        if any(len(row) > 1 for row in rows):
            raise InputError(f"{path} has no column named prompt or prompt_id. {_HOW}")
        yield from (row[0] for row in rows if row and row[0].strip())
        return
    names = [name.strip().lower() for name in rows[0]]
    for row in rows[1:]:
        cells = {name: cell.strip() for name, cell in zip(names, row, strict=False) if cell.strip()}
        if _PROMPT in cells or "prompt_id" in cells:
            yield {name: cells[name] for name in (_PROMPT, "prompt_id", "status") if name in cells}


def _keys_of_entry(entry: object, path: Path) -> list[_Key]:
    if isinstance(entry, str):
        ids = [_id_of_text(entry)]
        if _ID.fullmatch(entry.strip().lower()):
            ids.append(entry.strip().lower())
        return [_key(id_, {}) for id_ in ids]
    if is_chat(entry):
        return [_key(prompt_id(entry), {})]
    if not isinstance(entry, dict) or not entry:
        raise InputError(f"{path} holds {json.dumps(entry)[:80]}, which is no prompt. {_HOW}")
    if "prompt_id" in entry and _ID.fullmatch(str(entry["prompt_id"])):
        if entry.get("status", WASTEFUL[0]) not in WASTEFUL:
            return []
        columns = entry.get("columns")
        return [_key(entry["prompt_id"], columns if isinstance(columns, dict) else {})]
    if _PROMPT in entry:
        return _keys_of_entry(entry[_PROMPT], path)
    return [_key(None, entry)]


def _key(id_of_prompt: str | None, columns: Mapping[str, object]) -> _Key:
    fields = sorted(columns) if id_of_prompt is None else [_PROMPT, *sorted(columns)]
    return tuple(fields), row_key(id_of_prompt, columns)


def _id_of_text(text: str) -> str:
    """Nobody types a prompt's line ends, spaces and accents just as they are stored."""
    return prompt_id(" ".join(unicodedata.normalize("NFC", text).split()))


def _typed_forms(prompt: object) -> list[str]:
    """What a person would type for a prompt: its text, or of a chat the user's last message."""
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        return []
    said = [message.get("content") for message in prompt if isinstance(message, dict) and message.get("role") == "user"]
    if said and isinstance(said[-1], list):
        return [" ".join(str(part.get("text") or "") for part in said[-1] if isinstance(part, dict))]
    return [content for content in said[-1:] if isinstance(content, str)]


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
