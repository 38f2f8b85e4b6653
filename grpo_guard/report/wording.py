"""The sentences and table cells that more than one renderer shows. They are plain text: a renderer escapes them."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from grpo_guard._core.faults import OTHER_RECORDS, ROLLOUTS, STEPS, TEXTS, UNRANKED
from grpo_guard._core.text import bar, count_of, cut, duration, number, one_line, percent, sparkline
from grpo_guard.audit.prompt_ledger import WASTEFUL
from grpo_guard.control.commands import STOPPED_ON_COMMAND
from grpo_guard.detect.verdict import BAD_VERDICTS
from grpo_guard.records import Action, ActionKind, CommandReply, Departure, Finding, Score
from grpo_guard.report.summary import CRASHED, FindingSummary, PromptSummary, RunSummary
from grpo_guard.report.trends import Trend
from grpo_guard.stats.descriptive import finite_mean
from grpo_guard.stats.forecast import describe_forecast
from grpo_guard.stats.metrics import METRICS, Metric
from grpo_guard.store.run_info import RunInfo

_MAX_HEADLINE_CLAUSE = 140
MAX_LISTED_COMMANDS = 30
_SCORE_SPARKLINE_WIDTH = 18
COLUMN_VALUE_HEADER = ("value", "groups", "reward at first", "reward lately", "tied lately")
SCORE_HEADER = ("score", "first (95% interval)", "latest", "trend")
SYMPTOM = "As a result:"
REWARD_NOTE = "About the reward:"

# By status: the ways in which a run ends early.
EARLY_ENDINGS = {
    "stopped": "Stopped by the guard at",
    "crashed": "Crashed after",
    "interrupted": "Interrupted after",
    "not responding": "Not responding after",
}
# By kind, and by whether it was applied.
_VERBS: dict[tuple[ActionKind, bool], str] = {
    ("stop", True): "stopped the run",
    ("stop", False): "would have stopped the run",
    ("rollback", True): "rolled back",
    ("rollback", False): "would have rolled back",
    ("veto", True): "refused a non-finite update",
    ("veto", False): "would have refused a non-finite update",
    ("set_beta", True): "moved beta",
    ("set_beta", False): "would have moved beta",
}
_PROMPT_STATUSES = {
    "too_easy": "Too easy (always tied, near the best reward)",
    "too_hard": "Too hard (always tied, at a lower reward)",
    "always_tied": "Always tied, at the one reward that this run has given",
}
# By kind of loss: the noun, and what became of them.
_LOSSES = {
    STEPS: ("step", "could not be stored"),
    ROLLOUTS: ("rollout", "could not be stored"),
    TEXTS: ("rollout", "could be stored only without text"),
    OTHER_RECORDS: ("other record", "could not be stored"),
    UNRANKED: ("rollout", "went unranked, as the analysis was behind: audits drew on them only at random"),
}
# Most runs have no use for these, and their absence is no blind spot.
_RARELY_NEEDED = ("decision_collapse", "format_only_gain", "sampler_mismatch", "importance_ratio_collapse")
# By kind of finding: the metrics that are shown only to illustrate it, as they would clutter any other report.
ILLUSTRATIONS = {
    "frozen_weights": ("changed_share",),
    "lost_updates": ("changed_share",),
    "importance_ratio_collapse": ("importance_ratio",),
    "sampler_mismatch": ("sampler_gap", "sampler_probability_gap", "sampler_kl"),
    "slowdown": ("step_seconds",),
    "memory_growth": ("memory_gb", "host_memory_gb"),
}
_CLAUSE_END = re.compile(r"[.:](?:\s|$)")


# Findings


def verdict_title(findings: FindingSummary) -> str:
    """The verdict, with the number of warnings if it is not a bad one."""
    if findings.problems and findings.verdict in ("healthy", "unclear"):
        return f"Verdict: {findings.verdict}, with {count_of(len(findings.problems), 'warning')}"
    return f"Verdict: {findings.verdict}"


def headline(findings: FindingSummary) -> str:
    """The verdict. "Unclear" alone would hide what leads, so there the first words of its evidence follow."""
    title = verdict_title(findings)
    if findings.verdict != "unclear" or findings.lead is None:
        return title
    first_clause = _CLAUSE_END.split(findings.lead.evidence, maxsplit=1)[0]
    return f"{title}. {one_line(first_clause, _MAX_HEADLINE_CLAUSE)}"


def verdict_answer(findings: FindingSummary) -> str:
    """The answer to "Is it all right?", going by the findings alone."""
    if findings.verdict == "healthy" and findings.learning:
        if findings.lead:
            return f"Mostly. {findings.lead.evidence} {findings.learning.evidence}"
        if findings.problems:
            return f"Mostly. {findings.learning.evidence}"
        return f"Yes, as far as checked. {findings.learning.evidence}"
    if findings.verdict in BAD_VERDICTS:
        return f"No. {findings.problems[0].evidence}"

    doubt = findings.doubt
    if not findings.problems and doubt is None:
        return "Not known. Nothing has broken, but there is no clear gain in reward yet."
    sentences = ["Not known."]
    if findings.lead:
        sentences = ["It needs a look.", findings.lead.evidence]
    elif findings.problems:
        sentences = ["Not known, and it needs a look."]
    if doubt and doubt.advice:
        sentences += [doubt.evidence, doubt.advice]
    elif doubt and findings.lead:
        sentences.append("Until that is resolved, a good reward does not show that the run is healthy.")
    elif doubt:
        sentences.append(doubt.evidence)
    return " ".join(sentences)


def format_finding(finding: Finding, already_said: str = "") -> str:
    """A finding as one paragraph: its severity, kind and onset, the evidence unless that was said, and the advice."""
    heading = f"{finding.severity.capitalize()}, {finding.kind}"
    if finding.onset_step:
        heading += f" {onset_word(finding)} step {finding.onset_step:,}"
    sentences = [finding.advice] if finding.explained_by is None else []
    is_repeated = bool(finding.evidence) and finding.evidence in already_said
    sentences.insert(0, "See above." if is_repeated else finding.evidence)
    body = " ".join(filter(None, sentences))
    return f"{heading}: {body}" if body else f"{heading}."


def has_figures_for(departure: Departure, summary: RunSummary) -> bool:
    """Whether a finding gives figures for this change. It measures over other steps, so its figures stand alone."""
    findings = (*summary.findings.problems, *summary.findings.cleared)
    return departure.after is not None and any(f"{departure.metric}_before" in found.numbers for found in findings)


def onset_word(finding: Finding) -> str:
    """The word before the step of a finding's onset. A crash is a moment, and the rest last."""
    return "at" if finding.kind == CRASHED else "since"


def note_text(finding: Finding) -> str:
    """A finding that is no problem, without a heading."""
    return f"{finding.evidence} {finding.advice}".strip()


def not_checked_lines(summary: RunSummary, *, leave_out: Collection[str] = ()) -> list[str]:
    """One line for each reason, with the kinds that were not checked for it. A muted kind is never left out."""
    kinds_by_reason: dict[str, list[str]] = {}
    for kind, reason in summary.not_checked.items():
        if kind not in leave_out or reason == "muted":
            kinds_by_reason.setdefault(reason, []).append(kind)
    lines = [f"{', '.join(kinds)}: {reason}." for reason, kinds in kinds_by_reason.items()]
    if summary.kl_is_placeholder:
        lines.append("KL is exactly 0 on every step: either it is not computed, or the policy has not moved.")
    return lines


# A guarded run


@dataclass(frozen=True)
class Overview:
    """The head of a guarded run's report."""

    status: str
    title: str
    health: str  # "Is it all right?"
    progress: str  # "How far along?"
    actions: str  # "What did the guard do?"
    not_checked: tuple[str, ...]
    source_notes: tuple[str, ...]  # how an imported run was read
    dropped: tuple[str, ...]  # a line for each sink that lost events


def overview(summary: RunSummary) -> Overview:
    """The head of the report. It raises for a foreign log, which has no such thing."""
    info = summary.info
    if info is None:
        raise ValueError("Only a guarded run has a report. A foreign log has a diagnosis.")
    status = run_status(info)
    title = headline(summary.findings)
    health = verdict_answer(summary.findings)
    if status == "stopped" and info.reason == STOPPED_ON_COMMAND:
        title = f"{verdict_title(summary.findings)}. Stopped on command at step {info.step:,}"
    elif status in EARLY_ENDINGS:
        title = f"Verdict: {summary.findings.verdict}. {EARLY_ENDINGS[status]} step {info.step:,}"
        health = _health_after_an_early_end(summary.findings, info)
    if any(info.lost.get(kind) for kind in (STEPS, ROLLOUTS, OTHER_RECORDS)):
        title += " (its records are incomplete)"
    dropped = []
    for kind, (noun, fate) in _LOSSES.items():
        if info.lost.get(kind):
            dropped.append(f"{count_of(info.lost[kind], noun)} {fate}.")
    for sink, (count, why) in info.dropped.items():
        dropped.append(f"{count_of(count, 'event')} did not reach {sink}: {why}.")
    return Overview(
        status=status,
        title=title,
        health=health,
        progress=_progress(summary, info),
        actions=_actions_taken(summary, info),
        not_checked=_blind_spots(summary, info),
        source_notes=info.notes if info.imported else (),
        dropped=tuple(dropped),
    )


def run_status(info: RunInfo) -> str:
    """The stored status, unless the process has died without a word."""
    if info.imported and info.status != "crashed":
        return "watched" if info.status == "running" and not info.silent else "imported"
    if info.silent:
        return "not responding"
    return info.status


def action_verb(action: Action) -> str:
    """What the guard did, or would have done, in a few words."""
    return _VERBS[action.kind, action.applied]


def command_line(reply: CommandReply) -> str:
    """A command, and what came of it."""
    return f"Step {reply.step:,}, {reply.label}{'' if reply.applied else ' was refused'}: {reply.message}"


def folder_to_control(summary: RunSummary) -> Path | None:
    """The folder that a diagnosis has read, if its run still takes commands."""
    if summary.source and summary.info and run_status(summary.info) == "running":
        return summary.source.path
    return None


def forecast_sentence(summary: RunSummary) -> str:
    """Where the reward is heading. Empty if there is no forecast."""
    if summary.forecast is None:
        return ""
    return describe_forecast(summary.forecast)


def _health_after_an_early_end(findings: FindingSummary, info: RunInfo) -> str:
    """Why the run ended, and what leads its findings if that is something else."""
    ending = info.reason or "The process has given no sign of life, so it was probably killed."
    lead = findings.lead
    if lead and lead.kind == CRASHED:
        return f"It did not finish. {lead.evidence}"
    if info.status != "stopped":
        ending = f"It did not finish. {ending}"
    answer = ending
    # A finding's figures move on after a stop has quoted it, so only a cause or another kind of end adds it.
    is_news = lead and lead.evidence not in ending and (info.status != "stopped" or findings.nested[0].symptoms)
    if lead and is_news:
        answer = f"{lead.evidence} {ending}"
    if info.status == "stopped" or findings.verdict in BAD_VERDICTS:
        return f"No. {answer}"
    return answer


def _progress(summary: RunSummary, info: RunInfo) -> str:
    status = run_status(info)
    text = f"Step {info.step:,}"
    if info.max_steps > 0:
        text = f"{bar(info.step / info.max_steps)} step {info.step:,} of {info.max_steps:,}"
    if info.imported:
        rollouts = f", {count_of(summary.rollouts, 'rollout')}" if summary.rollouts else ""
        ending = info.reason or "Finished." if info.status == "finished" else ""
        if info.status == "running" and info.imported.changed_at:
            ending = f"Its files last had something new at {info.imported.changed_at:%Y-%m-%d %H:%M:%S} UTC."
        return f"{text}{rollouts}. {ending}".strip()
    if summary.steps:
        text += f", {count_of(summary.rollouts, 'rollout')} in {duration(summary.timing.total)}"
    pace = summary.timing.recent_step
    if status == "running" and pace and info.max_steps > info.step:
        text += f", about {duration(pace * (info.max_steps - info.step))} to go"
    if status == "finished":
        return f"{text}. Finished. {info.reason or ''}".strip()
    return f"{text}."


def _actions_taken(summary: RunSummary, info: RunInfo) -> str:
    if info.imported:
        source = f"{info.imported.source} ({info.imported.format})".strip()
        return f"It had no part in training. The run was imported from {source}."
    settings = info.guard
    clauses = []
    for (kind, applied), verb in _VERBS.items():
        count = summary.actions.counts.get((kind, applied), 0)
        if kind == "set_beta" or not count:
            continue
        clauses.append(verb if count == 1 else f"{verb} {count:,} times")
    target_kl = _target_in_force(summary, settings.target_kl)
    if target_kl and summary.steps:
        clauses.append(_steering(summary, target_kl, settings.dry_run))
    elif settings.target_kl and summary.steps and not settings.dry_run:
        clauses.append(f"steered beta for a KL of {settings.target_kl:g} until a command set beta")
    for applied, verb in ((True, "carried out"), (False, "refused")):
        count = len({reply.id for reply in summary.commands if reply.applied == applied})
        if count:
            clauses.append(f"{verb} {count_of(count, 'command')}")
    text = "It watched, and changed nothing."
    if clauses:
        text = f"It {'; '.join(clauses)}."
    if settings.dry_run:
        return f"Dry run. {text}"
    return text


def _target_in_force(summary: RunSummary, configured: float | None) -> float | None:
    """None where beta is not steered now."""
    target_kl = configured
    for reply in summary.commands:
        if reply.applied and ("target_kl" in reply.values or "beta" in reply.values):
            target_kl = reply.values.get("target_kl")
        elif reply.is_withdrawal and ("target_kl" in reply.values or "beta" in reply.values):
            target_kl = configured
    return target_kl


def _steering(summary: RunSummary, target_kl: float, dry_run: bool) -> str:
    if dry_run:
        return f"would have steered beta towards a KL of {target_kl:g}"
    beta, kl = summary.metrics["beta"], summary.metrics["kl"]
    betas = {round(value, 9) for _, value in beta.points if value}
    verb = "steered" if len(betas) > 1 else "has not yet had to move"
    return f"{verb} beta for a KL of {target_kl:g} (lately: KL {number(kl.lately)}, beta {number(beta.lately)})"


def _blind_spots(summary: RunSummary, info: RunInfo) -> tuple[str, ...]:
    lines = []
    if summary.steps:
        lines += not_checked_lines(summary, leave_out=_RARELY_NEEDED)
    if summary.steps < info.step and not info.imported:
        lines.append(f"{count_of(info.step - summary.steps, 'step')} that the records do not hold.")
    if summary.unscored_rollouts:
        unscored = count_of(summary.unscored_rollouts, "rollout")
        lines.append(f"{unscored} that no function scored; the means leave them out.")
    if info.text_weight > 1:
        lines.append(
            f"Some of the text, which has passed its disk budget. Down to 1 group in {info.text_weight:,} keeps its "
            "own, drawn at random, beside the audited groups and those around a finding."
        )
    return tuple(lines) if info.imported else (*lines, *info.notes)


# A diagnosed log


def source_line(summary: RunSummary, *, whole_path: bool = True) -> str:
    """What a diagnosis read: the file, its format, and how many rows and steps. Empty if nothing was diagnosed."""
    source = summary.source
    if source is None:
        return ""
    name = source.path if whole_path else source.path.name
    noun = "completion" if source.rows_are_completions else "row"
    line = f"{name} ({source.format}): {count_of(source.rows, noun)}"
    if source.first_step is not None:
        line += f", steps {source.first_step:,} to {source.last_step:,}"
        if summary.planned_steps:
            line += f" of {summary.planned_steps:,}"
    if summary.info:
        line += f", {run_status(summary.info)}"
    return f"{line}."


# Trends


def metric_label(name: str) -> str:
    """The label of a metric. A stored post-mortem may name one that this release does not know."""
    if name in METRICS:
        return METRICS[name].label
    return name


def with_illustrations(summary: RunSummary, names: Sequence[str]) -> list[str]:
    """These metrics, and after them the measured ones that illustrate a finding of the run."""
    shown = list(names)
    for finding in (*summary.findings.problems, *summary.findings.cleared):
        for name in ILLUSTRATIONS.get(finding.kind, ()):
            if name not in shown and summary.metrics[name].count:
                shown.append(name)
    return shown


def function_label(summary: RunSummary, name: str, limit: int) -> str:
    """The name of a reward function, cut at `limit`. One with a weight of 0 is marked, as it trains nothing."""
    if name in summary.observers:
        return f"{one_line(name, limit)} (observer)"
    return one_line(name, limit)


def trend_ends(trend: Trend, metric: Metric) -> tuple[str, str]:
    """The values "at first" and "lately"."""
    show = percent if metric.is_share else number
    return show(trend.at_first), show(trend.lately)


def trend_sparkline(trend: Trend, width: int, metric: Metric = METRICS["reward"]) -> str:
    """At most `width` characters, each for an equal share of the run."""
    values = [value for _, value in trend.points]
    if metric.heavy_tailed:
        values = [None if value is None else math.log(value) for value in values]
    cells = min(width, len(values))
    means = []
    for cell in range(cells):
        mean = finite_mean(values[cell * len(values) // cells : (cell + 1) * len(values) // cells])
        if mean is not None and metric.heavy_tailed:
            mean = round(mean, 9)  # a constant near 1 would otherwise show its rounding as a trend
        means.append(mean)
    return sparkline(means, (0.0, 1.0) if metric.is_share else None)


def trend_lines(
    summary: RunSummary, names: Sequence[str], *, width: int, name_limit: int, max_functions: int | None = None
) -> list[str]:
    """Aligned lines of label, sparkline, "at first" and "lately", under a line of headings.

    Args:
        summary: The run.
        names: The metrics to show. Several reward functions, and any checks, are listed under the reward.
        width: Of a sparkline.
        name_limit: Where the name of a reward function is cut.
        max_functions: How many of those are listed at most.
    """
    trends = []
    for name in names:
        metric = METRICS[name]
        label = f"{metric.label} (log scale)" if metric.heavy_tailed else metric.label
        trends.append((label, summary.metrics[name], metric))
        if name == "reward" and len(summary.functions) > 1:
            for function, trend in list(summary.functions.items())[:max_functions]:
                trends.append((f"  {function_label(summary, function, name_limit)}", trend, metric))
        if name == "reward":
            for check, trend in list(summary.checks.items())[:max_functions]:
                trends.append((f"check {one_line(check, name_limit)}", trend, metric))
    rows = [("", "", "at first", "lately")]
    run_begins = min((trend.points[0][0] for _, trend, _ in trends if trend.points), default=0)
    run_width = min(width, max((len(trend.points) for _, trend, _ in trends), default=0))
    for label, trend, metric in trends:
        late_by = trend.points[0][0] - run_begins if trend.points else 0  # as a check is, that a resume has added
        blanks = int(run_width * late_by / max(summary.last_step - run_begins + 1, 1))
        line = " " * blanks + trend_sparkline(trend, run_width - blanks if blanks else width, metric)
        rows.append((label, line, *trend_ends(trend, metric)))
    label_width = max(len(row[0]) for row in rows)
    return [f"{label:{label_width}}  {line:{width}} {first:>9} {lately:>9}" for label, line, first, lately in rows]


# Tables and lists


def column_value_rows(summary: RunSummary) -> list[tuple[str, ...]]:
    """The rows under COLUMN_VALUE_HEADER, the lowest reward first. The first cell is the user's text."""
    rows: list[tuple[str, ...]] = []
    for row in summary.column_values:
        value = "(all other values)" if row.value is None else cut(row.value, 80)
        rewards = (number(row.reward_at_first), number(row.reward_lately))
        rows.append((value, f"{row.groups:,}", *rewards, percent(row.tied_lately)))
    return rows


def score_rows(summary: RunSummary) -> list[tuple[str, ...]]:
    """The rows under SCORE_HEADER. The first cell is the user's text."""
    rows: list[tuple[str, ...]] = []
    for name, score in summary.scores.items():
        first = _score_at(score.first_step, score.first)
        latest = _score_at(score.latest_step, score.latest)
        rows.append((name, first, latest, trend_sparkline(score.trend, _SCORE_SPARKLINE_WIDTH)))
    return rows


def _score_at(step: int, score: Score) -> str:
    text = number(score.value)
    if score.low is not None:
        text += f" ({number(score.low)} to {number(score.high)})"
    text += f" at step {step:,}"
    if score.count:
        text += f", over {count_of(score.count, 'item')}"
    return text


def wasted_prompt_lines(prompts: PromptSummary, *, with_unproven: bool = False) -> tuple[str, ...]:
    """Empty if no prompt always ties. `with_unproven` adds those that have tied, but too few times to tell."""
    all_prompts = all_tokens = 0
    for count, tokens in prompts.totals.values():
        all_prompts += count
        all_tokens += tokens
    followed = count_of(all_prompts, "prompt") if prompts.complete else f"the first {all_prompts:,} prompts"
    lines = []
    for status, (count, tokens) in sorted(prompts.totals.items()):
        if status in WASTEFUL:
            description = _PROMPT_STATUSES[status]
        elif status == "too_few_groups" and with_unproven:
            description = f"Tied so far, but in fewer than {count_of(prompts.min_groups, 'group')}"
        else:
            continue
        line = f"{description}: {count:,} of {followed}"
        if all_tokens:
            line += f", which took {tokens / all_tokens:.1%} of the completion tokens"
        lines.append(f"{line}.")
    return tuple(lines)
