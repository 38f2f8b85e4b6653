"""The records in two kinds of plain text that many projects have inherited from a template."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from grpo_guard.ingest.dumps import vocabulary
from grpo_guard.ingest.dumps.spellings import Record
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import LogMetadata

# What the reward functions of R1-V and its forks print in their debug mode. The time is that of the call.
DEBUG_HEAD = re.compile(
    r"-{5,40} (?P<time>[\d -]{0,40})(?P<function>\w[\w ]{0,40}) reward: (?P<score>\S{1,40}) -{5,40}\s*"
)
_DEBUG_FIELD = re.compile(r"(Content|Solution|[Pp]roblem|[Qq]uestion|[Pp]rompt|image_path): ?")
# Such as `#### ORIGINAL PROMPT ####` and `#### GENERATION 2 SCORES ####`.
SECTION_HEAD = re.compile(r"#{3,20} (?:[A-Z]{1,20} (?P<number>\d{1,4}) )?(?P<title>[A-Z][A-Z ]{0,40}) #{3,20}\s*")


def debug_entries(log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
    """Each function prints every completion, so only the first function's entries are taken."""
    function = None
    entry: dict[str, str] = {}
    name = ""
    for line in chain(log.lines(), [None]):
        head = DEBUG_HEAD.fullmatch(line) if line else None
        if head or line is None:
            if "content" in entry:
                yield {key: text.removesuffix("\n") for key, text in entry.items()}
            entry, name = {}, ""
            if head:
                function = function or head["function"]
                if head["function"] == function:
                    entry = {"reward": head["score"], "group": head["time"].strip()}
            continue
        field = _DEBUG_FIELD.match(line)
        is_in_the_text = name == "content" and field and field[1] != "Solution"
        if entry and field and not is_in_the_text:
            if field[1] == "Solution" and "solution" in entry:  # the completion had such a line of its own
                entry["content"] = f"{entry.get('content', '')}Solution: {entry['solution']}"
            name = field[1].lower()
            entry[name] = line[field.end() :]
        elif name:
            entry[name] += line


def sections(log: LogFile, metadata: LogMetadata) -> Iterator[Record]:
    """A record for each prompt. The sections with a number are those of its rollouts."""
    found: dict[tuple[str | None, str], list[str]] = {}
    lines: list[str] = []
    for line in log.lines():
        head = SECTION_HEAD.fullmatch(line)
        if head is None:
            lines.append(line)
            continue
        key = head["number"], head["title"].lower().replace(" ", "_")
        if key == next(iter(found), None):
            yield _group_of(found)
            found = {}
        lines = found[key] = []
    yield _group_of(found)


def _group_of(found: dict[tuple[str | None, str], list[str]]) -> Record:
    by_number: defaultdict[str | None, Record] = defaultdict(dict)
    for (number, title), lines in found.items():
        if not vocabulary.is_score(title):
            by_number[number][title] = "".join(lines).strip("\n")
            continue
        for line in lines:
            name, colon, score = line.rpartition(":")
            if score.strip():
                by_number[number][f"{title}/{name}" if colon else title] = score.strip()
    return by_number.pop(None, {}) | {"rollouts": list(by_number.values())}
