import json
from pathlib import Path

from typer.testing import CliRunner

from grpo_guard.cli import app
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.proof.format1.evidence import Evidence
from grpo_guard.proof.format2.assessment import assess
from grpo_guard.proof.format2.schema import Terms
from grpo_guard.proof.manifest import format_of, listed_names, manifest_of
from grpo_guard.store import streams as files_of_a_run
from grpo_guard.store.pack_contents import own_folder
from grpo_guard.store.reader import RunReader
from tests.support import ROOT

STORED = ROOT / "tests" / "fixtures" / "format-1"
STARTED = "2026-01-01 00:00:00+00:00"


def cli(*arguments, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    return result.exit_code, result.output


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite_manifest(pack, version=None):
    """As a forger would."""
    contents = own_folder(pack)
    hashes = {name: contents.sha256(name) for name in listed_names(contents)}
    (pack / "manifest.json").write_bytes(manifest_of(hashes, version or format_of(contents)))


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def group(prompt, *rewards):
    return {"prompt_id": prompt, "rollouts": [{"reward": reward} for reward in rewards]}


def comparison(before, after, check=None, **fields):
    """A line of held_out.jsonl from each prompt's reward. `check` has its scores by the check "exact" likewise."""
    line = {"step": 20, "started_at": STARTED, "reward_functions": ["strict"], "checks": ["exact"] if check else []}
    for position, (side, rewards) in enumerate((("start", before), ("trained", after))):
        line[side] = [group(f"h{n}", reward, reward) for n, reward in enumerate(rewards)]
        for each, score in zip(line[side], check[position] if check else (), strict=False):
            for rollout in each["rollouts"]:
                rollout["checks"] = {"exact": score}
    return line | fields


def finding(kind, severity, step=5, **fields):
    words = {"evidence": f"{kind} was seen.", "advice": "Look."}
    return {"kind": kind, "severity": severity, "onset_step": step, "raised_step": step, **words, **fields}


def write_run(folder, rounds=None, kl=None, streams=(), **info):
    """`rounds` holds each step's groups, and `streams` the lines of further files."""
    rounds = [[group("p", 0.0)]] * len(kl or range(20)) if rounds is None else rounds
    steps = len(rounds)
    run = {"format_version": 1, "run_id": "run", "started_at": STARTED, "heartbeat": STARTED, "status": "finished"}
    write_lines(folder / "run.json", [run | {"step": steps, "max_steps": steps} | info])
    lines = {
        "steps.jsonl": [{"step": n + 1, "reward": 0.0, "kl": kl[n] if kl else None} for n in range(steps)],
        "rounds.jsonl": [{"index": n, "step": n, "split": "train", "groups": g} for n, g in enumerate(rounds, 1)],
    }
    for name, records in (lines | dict(streams)).items():
        write_lines(folder / name, records)
    return folder


def drop_lines(path, numbers):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for number, line in enumerate(lines, 1) if number not in numbers))


def assessed(records: Path, **terms):
    findings = {found.key: found for found in RunReader(records).read(files_of_a_run.FINDINGS)}
    return assess(Evidence(own_folder(records.parent)), Terms(verdict=verdict_of(findings.values()), **terms))


def claim(name, records, **terms):
    return next(claim for claim in assessed(records, **terms).claims if claim.name == name)
