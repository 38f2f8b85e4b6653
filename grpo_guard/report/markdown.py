"""Renders a run's summary, and an audit, as Markdown. Every value from a user passes through a filter of `text`."""

from collections.abc import Sequence
from functools import cache, partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from grpo_guard._core import text
from grpo_guard._core.json_values import as_text
from grpo_guard.detect.cures import with_folder
from grpo_guard.detect.registry import has_entry
from grpo_guard.records import AuditPack, Finding, Group
from grpo_guard.report import wording
from grpo_guard.report.extension import Section, Table
from grpo_guard.report.learning import learning_section
from grpo_guard.report.summary import RunSummary
from grpo_guard.store.writer import ReportLinks

_MAX_COLUMN_VALUE_ROWS = 12
_MAX_GROUP_ROWS = 16
_MAX_PARAGRAPH = 2000
_SPARKLINE_WIDTH = 36

_TRENDS = ("reward", "kl", "beta", "entropy", "sampler_gap", "length", "tied_share", "truncated_share")
_PHASES = {
    "whole": "the whole step",
    "generation": "generation",
    "rewards": "rewards",
    "update": "update",  # with the reference model's forward pass
    "other": "evals, saves, data",
}


def render_report(summary: RunSummary, links: ReportLinks) -> str:
    """The report of a guarded run. `links` lead from where it will lie."""
    overview = wording.overview(summary)
    return _render(
        "report.md.j2",
        summary=summary,
        links=links,
        with_folder=partial(with_folder, folder=links.run_folder if overview.status == "running" else None),
        overview=overview,
        more=partial(_link_to_entry, page=links.findings_page),
        look_at=_look_at(summary),
        learning=learning_section(summary),
        trends=_trends(summary),
        column_values=wording.column_value_rows(summary)[:_MAX_COLUMN_VALUE_ROWS],
        eval_reward=_eval_reward(summary),
        timing=_timing(summary),
    )


def render_audit(pack: AuditPack) -> str:
    """All the samples of one audit."""
    return _render("audit.md.j2", pack=pack)


def render_section(section: Section) -> str:
    """A plug-in's section on its own."""
    return _render("section.md.j2", section=section)


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values).rstrip() + "\n"


@cache
def _environment() -> Environment:
    loader = PackageLoader("grpo_guard.report")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        prose=text.prose, paragraph=_paragraph, code=text.code, block=text.block, number=text.number, as_text=as_text
    )
    environment.globals.update(
        wording=wording, named_table=_named_table, section_table=_section_table, group_table=_group_table
    )
    return environment


def _paragraph(sentences: str) -> str:
    """As `text.prose`, with room for a finding's evidence and its advice, which comes last and must not be cut."""
    return " ".join(map(text.prose, text.cut(sentences, _MAX_PARAGRAPH).split(" ")))


def _link_to_entry(finding: Finding | None, words: str = "More", *, page: str) -> str:
    """A space and the link to a finding's entry in the manual. Empty for one of a user's own detector."""
    if finding is None or not has_entry(finding.kind, finding.subject):
        return ""
    return f" [{words}]({page}#{finding.kind})"


def _look_at(summary: RunSummary) -> list[str]:
    """What follows the findings in the answer to "What should I look at?"."""
    info = summary.info
    items = []
    if summary.postmortem:
        items.append(f"The post-mortem of step {summary.postmortem.step:,}, below.")
    if info and info.faults:
        items.append("The guard itself had faults, listed at the end. Its records may have gaps.")
    if summary.audit and summary.audit.samples:
        items.append("The audit samples below: is the reward deserved?")
    if not summary.findings.problems and not items:
        items.append("Nothing yet.")
    return items


def _trends(summary: RunSummary) -> str:
    names = wording.with_illustrations(summary, _TRENDS)
    if not summary.metrics["sampler_gap"].points:  # only a run that samples through vLLM has one
        names.remove("sampler_gap")
    lines = "\n".join(wording.trend_lines(summary, names, width=_SPARKLINE_WIDTH, name_limit=22))
    return text.block(lines, limit=len(lines))


def _eval_reward(summary: RunSummary) -> str:
    reward = summary.eval_reward
    if reward is None:
        return ""
    rollouts = text.count_of(reward.rollouts, "rollout")
    sentences = f"Mean reward {text.number(reward.latest)} over {rollouts} at step {reward.latest_step:,}."
    if len(reward.trend.points) > 1:
        first_step, first = reward.trend.points[0]
        sentences += f" It was {text.number(first)} at step {first_step:,.0f}."
    return sentences


def _timing(summary: RunSummary) -> list[str]:
    timing = summary.timing
    lines = []
    for phase, label in _PHASES.items():
        if not timing.total or phase not in timing.by_phase:
            continue
        share = timing.by_phase[phase] / timing.total
        each_step = text.duration(timing.by_phase[phase] / summary.steps)
        lines.append(f"{label:18}  {text.bar(share)} {text.percent(share):>4}  {each_step} a step")
    return lines


def _named_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table whose first column is the user's text."""
    return text.table(header, [(text.cell(name), *rest) for name, *rest in rows])


def _section_table(table: Table) -> str:
    """A table in which any cell may quote the user."""
    rows = []
    for row in table.rows:
        rows.append([text.prose(cell.replace("|", "¦")) for cell in row])
    return text.table(table.header, rows)


def _group_table(group: Group, chosen: int | None = None) -> str:
    """A group's rollouts side by side, with only the columns that are known. `chosen` is marked, and always shown."""
    first = group.rollouts[0]
    functions = list(first.rewards) if len(first.rewards) > 1 else []
    has_lengths = first.length is not None

    header = ["#", "reward"]
    for name in functions:
        header.append(text.cell(name, 24))
    if has_lengths:
        header += ["advantage", "tokens"]
    header.append("completion")

    rows = []
    for position, rollout in enumerate(group.rollouts):
        if position >= _MAX_GROUP_ROWS and position != chosen:
            continue
        row = [str(position + 1), text.number(rollout.reward)]
        if position == chosen:
            row[0] += " ◀"
        for name in functions:
            row.append(text.number(rollout.rewards[name]))
        if has_lengths:
            tokens = f"{rollout.length} cut" if rollout.truncated else str(rollout.length)
            row += [text.number(rollout.advantage), tokens]
        row.append(text.cell(as_text(rollout.completion)))
        rows.append(row)

    table = text.table(header, rows)
    left_out = len(group.rollouts) - len(rows)
    if left_out:
        table += f"\n\n{left_out} more are in the JSON file."
    return table
