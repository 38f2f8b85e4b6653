"""A run as the page takes it, from the viewer or from the offline page's own data. Its prose is rendered here."""

import re
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlencode

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from grpo_guard._core import text
from grpo_guard._core.findings_page import entries
from grpo_guard._core.json_values import as_text
from grpo_guard.detect.registry import has_entry
from grpo_guard.records import Group
from grpo_guard.report import wording
from grpo_guard.report.extension import SectionSummary
from grpo_guard.report.learning import learning_section
from grpo_guard.report.page_charts import Json, Line, extent, line_data, marks
from grpo_guard.report.page_extension import Plot, page_section
from grpo_guard.report.page_head import Circumstances, head_of
from grpo_guard.report.page_learning import learning_data
from grpo_guard.report.page_text import excerpt
from grpo_guard.report.summary import RunSummary
from grpo_guard.store.reader import RunReader

_PLOT_POINTS = 1_000

# As the findings write it. They count groups from 1.
_NAMED_GROUP = re.compile(r"round ([0-9]{1,9}), group ([0-9]{1,9})|group ([0-9]{1,9}) in round ([0-9]{1,9})")


@dataclass(frozen=True)
class PageLinks:
    """The addresses of a run's views, as `templates/page/route.js` reads them."""

    run_id: str | None  # None on the offline page, which has only one
    has_rollouts: bool

    def to(self, view: str, **params: object) -> str:
        given = {name: value for name, value in {"run": self.run_id, **params}.items() if value is not None}
        return f"#/{view}?{urlencode(given, errors='replace')}"

    def to_step(self, step: int) -> str:
        """Its groups, or for a run without rollouts, the curves around it."""
        if self.has_rollouts:
            return self.to("group", step=step)
        return self.to("run", **{"from": max(step - 20, 0), "to": step + 20, "at": "curves"})

    def to_entry(self, kind: str) -> str:
        """What the manual says of a kind of finding, at the foot of the overview."""
        return self.to("run", at=f"entry-{kind}")

    def within(self, sentence: str) -> Markup:
        """A sentence as HTML, in which each group that it names is a link."""
        pieces: list[str] = []
        position = 0
        for named in _NAMED_GROUP.finditer(sentence) if self.has_rollouts else ():
            href = self.to("group", round=named[1] or named[4], group=int(named[2] or named[3]) - 1)
            pieces.append(text.printable(sentence[position : named.start()]))
            pieces.append(Markup('<a href="{}">{}</a>').format(href, named[0]))
            position = named.end()
        return Markup().join([*pieces, text.printable(sentence[position:])])

    def to_group(self, step: int, group: Group) -> str:
        rollout_id = next((rollout.id for rollout in group.rollouts), None)
        return self.to("group", step=step, holding=rollout_id, promptId=group.prompt_id)


def run_data(summary: RunSummary, name: str, links: PageLinks, circumstances: Circumstances) -> Json:
    """All that a run's views need but its charts, sections and rollouts. The summary needs `page_curves()`."""
    head = head_of(summary, circumstances)
    details = render_template(
        "details",
        summary=summary,
        head=head,
        links=links,
        learning=None if circumstances.is_partial and not summary.explanation else learning_section(summary),
        score_rows=[row[:3] for row in wording.score_rows(summary)],
        column_value_rows=wording.column_value_rows(summary),
        wasted_prompts=wording.wasted_prompt_lines(summary.prompts),
        entries={kind: entries()[kind] for kind in summary.findings.kinds_with_entries},
    )
    first_step, last_step = extent(summary)
    titles = [section.in_words().title for section in summary.sections]
    return {
        "id": links.run_id,
        "name": text.one_line(name, 200),
        "title": text.one_line(head.title),
        "verdict": summary.findings.verdict,
        "status": wording.run_status(summary.info) if summary.info else "",
        "step": summary.info.step if summary.info else summary.last_step,
        "plannedSteps": summary.planned_steps,
        "firstStep": first_step,
        "lastStep": last_step,
        "hasRollouts": links.has_rollouts,
        "head": render_template("head", head=head, links=links),
        "details": details,
        "marks": marks(summary),
        "learning": summary.explanation and learning_data(summary.explanation),
        "sections": [{"view": title.lower(), "title": title} for title in titles],
    }


def section_data(summary: SectionSummary, reader: RunReader | None, links: PageLinks) -> Json:
    """A plug-in's section: its words and tables as `html`, and its `panels` of plots."""
    added = page_section(summary, reader)
    panels = []
    for panel in added.panels:
        plots = [_plot_data(plot, f"{panel.title} {number}") for number, plot in enumerate(panel.plots)]
        panels.append({"title": panel.title, "note": panel.note, "plots": plots})
    html = render_template(
        "section", section=summary.in_words(), figures=added.figures, linked_tables=added.tables, links=links
    )
    return {"html": html, "panels": panels}


def render_template(name: str, **values: object) -> str:
    """One of `templates/page/`. It escapes all that it is given."""
    return _environment().get_template(f"page/{name}.html.j2").render(values)


def _plot_data(plot: Plot, key: str) -> Json:
    series = []
    ends: list[float] = []
    for name, points in plot.lines.items():
        if points:
            steps, values = np.array(points, dtype=float).T
            line = Line("", "", text.one_line(name, 40), steps, np.where(np.isfinite(values), values, np.inf))
            series.append(line_data(line, (None, None), _PLOT_POINTS)[0])
            ends += [steps[0], steps[-1]]
    span = [int(min(ends, default=0)), int(max(ends, default=0))]
    title = text.one_line(plot.title, 80)
    return {"key": key, "title": title, "unit": plot.unit, "smooth": plot.is_noisy, "series": series, "range": span}


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("grpo_guard.report"),
        autoescape=True,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
        auto_reload=False,
    )
    environment.filters["number"] = text.number
    environment.filters["excerpt"] = _short_text
    environment.filters["with_code"] = _with_code
    environment.globals.update(wording=wording, has_entry=has_entry)
    return environment


def _with_code(paragraph: str) -> Markup:
    """A paragraph of the manual as HTML, with what stands between backticks as code."""
    html = Markup()
    for position, piece in enumerate(paragraph.split("`")):
        html += Markup("<code>{}</code>").format(piece) if position % 2 else piece
    return html


def _short_text(value: object) -> object:
    if value is None:
        return "(its text was not kept)"
    return excerpt(as_text(value)) or "(empty)"


def _without_control_characters(value: object) -> object:
    # A subclass of str is markup of our own.
    if type(value) is str:
        return text.printable(value)
    return value
