"""One self-contained HTML page for a run or a foreign log. Its policy lets it load nothing, and run only our script."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from grpo_guard._core import text
from grpo_guard.pipeline.diagnosis import Replay
from grpo_guard.report import wording
from grpo_guard.report.builder import SummaryBuilder, summarize_replay, summarize_run
from grpo_guard.report.learning import learning_section
from grpo_guard.report.page_charts import Json, chart_data, marks, page_curves
from grpo_guard.report.page_rollouts import round_data, sample_data
from grpo_guard.report.summary import RunSummary
from grpo_guard.store.reader import RunReader

SIGNATURE = '<meta name="generator" content="grpo-guard">'

_SCRIPTS = ("uplot/uPlot.iife.min.js", "page_charts.js", "page_rollouts.js")


def page(replay: Replay, imported: Path | None = None) -> str:
    """The page of a diagnosed run or log. That of a dump shows its rollouts from the folder it was `imported` to."""
    info = replay.log.info
    if info is None:
        return render_page(summarize_replay(replay, page_curves()), RunReader(imported) if imported else None)
    reader = RunReader(replay.log.path)
    builder = SummaryBuilder(info.guard.group_by, page_curves())
    builder.read(reader)
    return render_page(builder.replay_summary(replay), reader)


def run_page(folder: Path) -> str:
    """The page of a run folder, with the findings that the run recorded."""
    reader = RunReader(folder)
    return render_page(summarize_run(reader, page_curves()), reader)


def render_page(summary: RunSummary, reader: RunReader | None = None) -> str:
    """The page of a summary.

    Args:
        summary: One that was built with `page_curves()`.
        reader: Of the run folder, from which the page takes rollouts to browse. A summary holds none.
    """
    data: Json = {**chart_data(summary), "rounds": [], "samples": []}
    if reader is not None:
        marked_steps = {mark["step"] for mark in marks(summary)}
        data.update(round_data(reader, marked_steps, summary.last_step))
        data.update(sample_data(reader))
    script = f"/*\n{_asset('uplot/LICENSE')}*/\n" + "\n".join(map(_asset, _SCRIPTS))
    template = _environment().get_template("page.html.j2")
    return template.render(
        summary=summary,
        learning=learning_section(summary),
        # Escaped, "<" can neither end the data's element nor open a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_asset("uplot/uPlot.min.css") + _asset("page.css"),
        signature=SIGNATURE,
        has_rollouts=bool(data["rounds"] or data["samples"]),
        **_heading(summary),
    )


def _heading(summary: RunSummary) -> dict[str, object]:
    """The page's title, the name under it, its questions with their answers, and what was not checked."""
    info = summary.info
    if info is None:
        assert summary.source is not None
        return {
            "title": wording.headline(summary.findings),
            "name": summary.source.path.name,
            "answers": {
                "Is it all right?": wording.verdict_answer(summary.findings),
                "What was read?": wording.source_line(summary, whole_path=False),
            },
            "not_checked": (*wording.not_checked_lines(summary), *summary.source.notes),
        }
    overview = wording.overview(summary)
    answers = {
        "Is it all right?": overview.health,
        "How far along?": overview.progress,
        "What did the guard do?": overview.actions,
    }
    if summary.forecast:
        answers["Where is it heading?"] = wording.forecast_sentence(summary)
    return {
        "title": overview.title,
        "name": f"{info.run_id} · {overview.status} · as of {info.heartbeat:%Y-%m-%d %H:%M:%S} UTC",
        "answers": answers,
        "not_checked": (*overview.not_checked, *overview.source_notes, *overview.dropped),
    }


def _asset(name: str) -> str:
    return files("grpo_guard.report").joinpath(f"templates/{name}").read_text(encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("grpo_guard.report"),
        autoescape=True,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters["number"] = text.number
    environment.globals["wording"] = wording
    return environment


def _without_control_characters(value: object) -> object:
    # A subclass of str is markup of our own.
    if type(value) is str:
        return text.printable(value)
    return value
