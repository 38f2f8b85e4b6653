import json
import unicodedata

import pytest

from grpo_guard._core.errors import InputError
from grpo_guard.audit.dropped_prompts import DroppedRows, read_prompt_file
from grpo_guard.audit.prompt_ledger import PromptLedger
from grpo_guard.records import Group, Rollout, Round
from grpo_guard.store.files import json_line
from grpo_guard.store.rounds import prompt_id

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est\nle café?"}]
ROWS = [("2 + 2, please", {"task": "sum"}), (CHAT, {"task": "way"}), ("42", {"task": "sum"}), ("{x}", {"task": "set"})]
TYPED = "2 + 2, please\nOù est le café?\n"


def dropped(file):
    rows = DroppedRows(read_prompt_file(file))
    return [number for number, (prompt, columns) in enumerate(ROWS) if rows.holds(prompt, columns)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", TYPED.encode(), [0, 1]),
        ("a.txt", TYPED.replace("\n", "  \r\n\r\n").encode("utf-8-sig"), [0, 1]),
        ("a.txt", TYPED.encode("utf-16"), [0, 1]),
        ("a.txt", TYPED.encode("cp1252"), [0, 1]),
        ("a.txt", b'42\n{x}\n"2 + 2, please",', [0, 2, 3]),
        ("a.txt", unicodedata.normalize("NFD", TYPED).encode(), [0, 1]),
        ("a.txt", b"42", [2]),
        ("a.txt", prompt_id(CHAT).encode(), [1]),
        ("a.json", json.dumps(["42", CHAT], indent=2).encode(), [1, 2]),
        ("a.jsonl", b'{"prompt": "42", "answer": 1}\n{"task": "set"}\n', [2, 3]),
        ("a.csv", b'Too easy\r\n\r\nPrompt;note\r\n"2 + 2, please";easy\r\n', [0]),
        ("a.csv", b'"2 + 2, please"\r\n42\r\n', [0, 2]),
    ],
)
def test_a_file_names_its_prompts_however_it_was_typed(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert dropped(tmp_path / name) == expected


def test_of_a_ledger_only_the_rows_that_always_tie_are_dropped(tmp_path):
    ledger = PromptLedger()
    groups = []
    for number, (prompt, columns) in enumerate([*ROWS, ("42", {"task": "other"})]):
        rewards = (1.0, 1.0) if number in (1, 4) else (0.0, 1.0)
        groups.append(Group(tuple(map(Rollout, rewards)), prompt, columns=columns))
    for step in (1, 2):
        ledger.add(Round(step, step, "train", tuple(groups)))
    (tmp_path / "ledger").write_bytes(b"".join(map(json_line, ledger.rows())))
    assert dropped(tmp_path / "ledger") == [1]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b" \n", "no prompts"),
        (b'{"prompt": "42"}\n{"prompt": "4', "line 2"),
        (b'{"prompt_id": "0123456789abcdef", "status": "teaches"}', "None of its prompts always ties"),
        (b"[1, 2]", "no prompt"),
        (b"PAR1\x00\x00\x00\x15\x04\x00\x00\x00\x80\x01", "not text"),
    ],
)
def test_a_file_that_names_no_prompt_is_refused_with_the_cause(tmp_path, content, reason):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_prompt_file(tmp_path / "file")
