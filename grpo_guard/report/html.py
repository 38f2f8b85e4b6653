"""The page as one HTML file: with a run in it for offline use, or empty for the viewer. It runs only our script."""

import base64
import hashlib
import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path

from grpo_guard.pipeline.diagnosis import Replay
from grpo_guard.report.builder import SummaryBuilder, summarize_replay, summarize_run
from grpo_guard.report.page_charts import Json, chart_data, marks, page_curves
from grpo_guard.report.page_head import Circumstances
from grpo_guard.report.page_rollouts import page_groups
from grpo_guard.report.page_run import PageLinks, render_template, run_data, section_data
from grpo_guard.report.summary import RunSummary
from grpo_guard.store.reader import RunReader

SIGNATURE = '<meta name="generator" content="grpo-guard">'

# They share one scope, and the last starts the page.
_SCRIPTS = (
    *("dom", "format", "route", "answers", "source_page", "source_server", "scales", "marks", "chart", "widgets"),
    *("view_runs", "view_run", "view_learning", "view_rollouts", "view_group", "view_prompt", "theme", "keys", "app"),
)
_STYLES = ("uplot/uPlot.min.css", "page/theme.css", "page/layout.css", "page/views.css", "page/pack.css")


def page(replay: Replay, imported: Path | None = None) -> str:
    """The page of a diagnosed run or log. That of a dump shows its rollouts from the folder it was `imported` to."""
    folder = replay.log.path if replay.log.info else imported
    if folder is None:
        return render_page(summarize_replay(replay, page_curves()))
    reader = RunReader(folder)
    builder = SummaryBuilder(reader.info().guard.group_by, page_curves())
    builder.read(reader)
    return render_page(builder.replay_summary(replay), reader)


def run_page(folder: Path) -> str:
    """The page of a run folder, with the findings that the run recorded."""
    reader = RunReader(folder)
    return render_page(summarize_run(reader, page_curves()), reader)


def render_page(summary: RunSummary, reader: RunReader | None = None, opening: str = "") -> str:
    """The offline page of a summary. Its words can be read without JavaScript.

    Args:
        summary: One that was built with `page_curves()`.
        reader: Of the run folder, from which the page takes rollouts to browse. A summary holds none.
        opening: HTML that comes before the verdict, as a pack's bad news and claims do. It must be escaped already.
    """
    groups: list[Json] = []
    note = ""
    if reader is not None:
        groups, note = page_groups(reader, {mark["step"] for mark in marks(summary)}, summary.last_step)
    links = PageLinks(None, has_rollouts=bool(groups))
    name = summary.info.run_id if summary.info else summary.source.path.name if summary.source else ""
    run = run_data(summary, name, links, Circumstances())
    run["pageNote"] = note
    run["whyNoLabels"] = "This page cannot store labels. grpo-guard view can."
    sections = [section_data(section, reader, links) for section in summary.sections]
    fragments = {"head": opening + run.pop("head"), "details": run.pop("details"), **_section_fragments(sections)}
    data = {"run": run, "charts": chart_data(summary), "sections": sections, "groups": groups}
    return _shell(run["title"], data, fragments, content_policy())


def render_sections_page(summary: RunSummary, reader: RunReader, title: str, opening: str) -> str:
    """The offline page of a folder in which nothing was trained: `opening`, and then the plug-in's section."""
    links = PageLinks(None, has_rollouts=False)
    run = run_data(summary, title, links, Circumstances())
    del run["head"], run["details"]
    run.update(title="", hasNoTraining=True)
    sections = [section_data(section, reader, links) for section in summary.sections]
    fragments = {"head": opening, **_section_fragments(sections)}
    data = {"run": run, "charts": chart_data(summary), "sections": sections, "groups": []}
    return _shell(title, data, fragments, content_policy())


def viewer_page(only_run: str | None) -> str:
    """The page that asks a server for its data. It begins at the run `only_run`, or else at the list of runs."""
    return _shell("grpo-guard", {"onlyRun": only_run}, {}, content_policy(may_connect=True))


def content_policy(*, may_connect: bool = False) -> str:
    """It lets the page load nothing, and at most ask the server that it came from."""
    digest = base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()
    rules = ["default-src 'none'", "style-src 'unsafe-inline'", f"script-src 'sha256-{digest}'", "img-src data:"]
    rules += ["base-uri 'none'", "form-action 'none'"]
    if may_connect:
        rules.append("connect-src 'self'")
    return "; ".join(rules)


def _section_fragments(sections: list[Json]) -> dict[str, str]:
    """Takes each section's HTML out of its data, as it stands in the page itself."""
    return {f"section-{position}": section.pop("html") for position, section in enumerate(sections)}


def _shell(title: str, data: Json, fragments: Mapping[str, str], policy: str) -> str:
    return render_template(
        "shell",
        title=title,
        fragments=fragments,
        # Escaped, "<" can neither end the data's element nor open a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=_script(),
        style="".join(map(_asset, _STYLES)),
        signature=SIGNATURE,
        policy=policy,
    )


@cache
def _script() -> str:
    ours = "\n".join(_asset(f"page/{name}.js") for name in _SCRIPTS)
    return f"/*\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}\n{{\n{ours}}}\n"


def _asset(name: str) -> str:
    return files("grpo_guard.report").joinpath(f"templates/{name}").read_text(encoding="utf-8")
