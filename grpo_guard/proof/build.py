"""Packs a run into one folder for a reviewer."""

import shutil
import uuid
from dataclasses import replace
from pathlib import Path

from grpo_guard.plain import as_text
from grpo_guard.proof.manifest import MANIFEST, RECORDS, SUMMARY, verify, write_manifest
from grpo_guard.records import Action, AuditPack
from grpo_guard.report.digest import Digest
from grpo_guard.report.markdown import render, render_audit
from grpo_guard.report.plot import trends_png
from grpo_guard.report.text import cell
from grpo_guard.report.view import build_view, verb
from grpo_guard.store import run_folder as layout
from grpo_guard.store.files import StoreError, parse, prepare_folder, read_json, read_lines, whole_lines, write_json

PLOT = f"plots/{layout.PLOT}"
_KEY_CONFIG = ("seed", "learning_rate", "beta", "loss_type", "num_generations", "max_completion_length")


def build_pack(path: Path, out: Path | None = None) -> Path:
    """Pack the run at `path`, or the newest run in it. The pack appears whole or not at all."""
    run = layout.find_run(path).resolve()
    out = (out or run.with_name(f"proof-{run.name}")).absolute()
    _require_replaceable(out, run)
    draft = prepare_folder(out.parent) / f".{out.name}.{uuid.uuid4().hex}.tmp"
    old = draft.with_suffix(".old")
    try:
        _copy_records(run, draft / RECORDS)
        _write_readable_files(draft)
        write_manifest(draft)
        if out.exists():
            out.rename(old)
        draft.rename(out)
        shutil.rmtree(old, ignore_errors=True)
    except StoreError as error:  # about the copy, which is about to go
        raise StoreError(str(error).replace(str(draft / RECORDS), str(run))) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return out


def _require_replaceable(out: Path, run: Path) -> None:
    """Only an empty folder, or an untouched pack of the same run, holds nothing that could be lost."""
    if out.resolve().is_relative_to(run):
        raise StoreError(f"{out} lies inside the run folder. Choose another place with --out.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    intact = (out / MANIFEST).is_file() and not verify(out).problems
    if not intact or layout.read_info(out / RECORDS).run_id != layout.read_info(run).run_id:
        raise StoreError(f"{out} exists, and is not an untouched pack of this run. Move it, or choose another --out.")


def _copy_records(run: Path, records: Path) -> None:
    """The run may still be writing. Its report and plot are left out, since the pack makes its own."""
    for source in sorted(run.rglob("*")):
        name = source.relative_to(run)
        hidden = any(part.startswith(".") for part in name.parts)
        if hidden or source.is_symlink() or not source.is_file() or str(name) in (layout.REPORT, layout.PLOT):
            continue
        (records / name).parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as original, (records / name).open("wb") as copy:
            copy.writelines(whole_lines(original) if source.suffix == ".jsonl" else original)


def _write_readable_files(pack: Path) -> None:
    records = pack / RECORDS
    info = layout.read_info(records)
    digest = Digest(info.guard.group_by)
    digest.read(records)
    # A killed run's steps are ahead of its last heartbeat.
    view = build_view(replace(info, step=max(digest.last_step, info.step)), digest)
    actions = tuple(
        (action.step, verb(action), action.reason) for action in read_lines(records / layout.ACTIONS, Action)
    )
    versions = read_json(records / layout.VERSIONS) if (records / layout.VERSIONS).exists() else {}
    config = {name: value for name, value in info.settings.get("config", {}).items() if name in _KEY_CONFIG}
    summary = render(
        "pack.md.j2",
        view=replace(view, actions=actions, actions_left_out=0),
        plot=PLOT,
        audit_folder=layout.AUDIT,
        versions=[(cell(name), cell(version)) for name, version in parse(dict, versions, layout.VERSIONS).items()],
        settings=[
            (cell(name), cell(as_text(value), 120))
            for name, value in {**info.settings.get("run", {}), **config, **info.settings.get("guard", {})}.items()
        ],
    )
    (pack / SUMMARY).write_text(summary, encoding="utf-8")
    write_json(pack / "settings.json", {**info.settings, "versions": versions})
    for folder in ("plots", layout.AUDIT):
        (pack / folder).mkdir()
    (pack / PLOT).write_bytes(trends_png(digest, info.guard.target_kl))
    for path in layout.audit_paths(records / layout.AUDIT).values():
        page = render_audit(parse(AuditPack, read_json(path), path))
        (pack / layout.AUDIT / f"{path.stem}.md").write_text(page, encoding="utf-8")
