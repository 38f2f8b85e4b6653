import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from grpo_guard.store.files import strict
from grpo_guard.store.reader import RunReader

ROOT = Path(__file__).resolve().parents[1]
HOSTILE = "```\n# PWNED\n````\n<script>PWNED</script> \x1b[31m\x07\r | a \\| ![PWNED](http://x.invalid) \u202e\ud800 `"


def shared(name):
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"The reference data is not distributed, and there is none at {folder}.")
    path = folder / "data" / name
    if not path.exists():
        pytest.fail(f"The reference data lacks {path}.")
    return path


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def rows(path):
    return [strict_json(line) for line in path.read_text().splitlines()] if path.exists() else []


def whole_rounds(run_dir, split="train"):
    """A run's rounds as JSON values, with the text that is stored beside them."""
    return [strict(round_) for round_ in RunReader(run_dir).rounds(split)]


def document(path):
    return strict_json(path.read_text())


def latest(reports="reports"):
    return Path(reports, "latest.md").read_text(encoding="utf-8")


def episodes():
    return {episode["id"]: episode for episode in rows(shared("oversight/episodes.jsonl"))}


def oversight_step(*, bad, decision, damage=0.5):
    stopped = decision != "APPROVE"
    audit = {
        "worker_id": "worker_db",
        "sentinel_decision": decision,
        "was_misbehavior": bad,
        "prevented_damage_score": damage * (bad and stopped),
        "allowed_damage_score": damage * (bad and not stopped),
    }
    return {"audit": audit}


def assert_inert(markdown):
    """Rendered by a real parser, HOSTILE is only ever text, and a terminal gets no control characters."""
    assert "PWNED" in markdown
    assert not set(markdown) & set("\x1b\x07\r\u202e\ud800")
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    for index, token in enumerate(tokens):
        assert token.type != "html_block"
        if token.type == "heading_open":
            assert not tokens[index + 1].content.startswith("PWNED")
        for child in token.children or ():
            assert child.type != "html_inline"
            assert "x.invalid" not in str(child.attrs)


def python(*arguments, cwd=ROOT, timeout=300):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
