"""The parts of a pack that are for reading only: the report, its plot and the audits. No claim rests on them."""

from dataclasses import replace
from pathlib import Path

from grpo_guard.proof.format1.schema import RECORDS
from grpo_guard.records import AuditPack
from grpo_guard.report.digest import Digest
from grpo_guard.report.html import run_page
from grpo_guard.report.markdown import render_audit, render_report
from grpo_guard.report.plot import trends_png
from grpo_guard.report.view import build_view
from grpo_guard.store import run_folder as layout
from grpo_guard.store.files import parse, read_json

PLOT = f"plots/{layout.PLOT}"


def write_pages(pack: Path) -> None:
    records = pack / RECORDS
    info = layout.read_info(records)
    digest = Digest(info.guard.group_by)
    digest.read(records)
    # A killed run's steps are ahead of its last heartbeat.
    view = build_view(replace(info, step=max(digest.last_step, info.step)), digest)
    (pack / layout.REPORT).write_bytes(render_report(view, plot=PLOT, audit_folder=layout.AUDIT).encode())
    (pack / "report.html").write_bytes(run_page(records, digest).encode())
    (pack / PLOT).parent.mkdir()
    (pack / PLOT).write_bytes(trends_png(digest, info.guard.target_kl))
    for path in layout.audit_paths(records / layout.AUDIT).values():
        (pack / layout.AUDIT).mkdir(exist_ok=True)
        page = render_audit(parse(AuditPack, read_json(path), path))
        (pack / layout.AUDIT / f"{path.stem}.md").write_bytes(page.encode())
