"""The parts of a pack that are for reading: the reports, the plot and the audits. No claim rests on them."""

from dataclasses import replace
from pathlib import Path

from grpo_guard._core import findings_page
from grpo_guard.detect.kinds import DOUBTFUL_GAIN
from grpo_guard.proof.format1.schema import RECORDS
from grpo_guard.proof.format2.documents import Documents
from grpo_guard.proof.format2.schema import PAGE, REPORT, Assessment
from grpo_guard.report.builder import summarize_run
from grpo_guard.report.html import render_page, render_sections_page
from grpo_guard.report.markdown import render_audit, render_report, render_section
from grpo_guard.report.page_charts import page_curves
from grpo_guard.report.plot import trends_png
from grpo_guard.report.summary import RunSummary
from grpo_guard.store import streams
from grpo_guard.store.audits import audit_path
from grpo_guard.store.reader import RunReader
from grpo_guard.store.writer import ReportLinks

PLOT = f"plots/{streams.PLOT.file}"
_ONLY_HASHED = "What follows is covered by its hash only, and [summary.md](summary.md) says what a pack can prove."


def write_pages(pack: Path, assessment: Assessment, documents: Documents) -> None:
    """Render them from the masked records that the pack already holds. Both reports open with the assessment."""
    reader = RunReader(pack / RECORDS)
    summary = summarize_run(reader, page_curves())
    opening = documents.page_opening().decode()
    if assessment.learned is None:  # nothing was trained
        report = "\n".join(render_section(section.in_words()) for section in summary.sections)
        page = render_sections_page(summary, reader, documents.title, opening)
    else:
        summary = _without_unearned_healthy(summary, assessment)
        report = render_report(summary, ReportLinks(PLOT, streams.AUDIT_FOLDER))
        page = render_page(summary, reader, opening)
        _write(pack / PLOT, trends_png(summary))
        _write(pack / findings_page.FILE, findings_page.page_text().encode())
    _write(pack / REPORT, documents.markdown_opening() + f"\n{_ONLY_HASHED}\n\n{report}".encode())
    _write(pack / PAGE, page.encode())
    for index, audit in zip(reader.audit_indices(), reader.audits(), strict=True):
        _write(audit_path(pack / streams.AUDIT_FOLDER, index).with_suffix(".md"), render_audit(audit).encode())


def _without_unearned_healthy(summary: RunSummary, assessment: Assessment) -> RunSummary:
    """Where the pack withholds `healthy`, so does the run's report under it."""
    findings = summary.findings
    if findings.verdict == assessment.verdict or findings.learning is None:
        return summary
    doubt = replace(findings.learning, kind=DOUBTFUL_GAIN, advice="The pack's bad news speaks against the run.")
    return replace(summary, findings=replace(findings, verdict="unclear", learning=None, doubt=doubt))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
