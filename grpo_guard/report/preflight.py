"""Renders the result of preflight as plain text for a terminal."""

import re
from collections.abc import Sequence

from grpo_guard._core.text import count_of, duration, enumeration, number, one_line, percent
from grpo_guard.probes.flaws import Flaw, shown
from grpo_guard.probes.result import FunctionSummary, Preflight, SampleSummary
from grpo_guard.records import Finding
from grpo_guard.report.terminal import bullets, entry_lines, wrapped

_NO_BREAK = "\u00a0"
_SEVERITIES = {"critical": "Critical", "warning": "Warning"}


def preflight_text(result: Preflight) -> str:
    """The verdict, the findings with the worst first, what was measured, and what was tried."""
    alike = _alike(result.findings)
    paragraphs = [wrapped(_headline([findings[0] for findings in alike], result))]
    for first, *others in alike:
        paragraphs.append(_finding_lines(first))
        if others:
            paragraphs[-1] += wrapped(
                f"The same holds for {enumeration([one.subject for one in others], 'and')}.", "    "
            )
    paragraphs += [
        _function_lines(result),
        bullets("The model's own completions", _sample_lines(result.sample) if result.sample else ()),
        bullets("Not checked", result.not_checked),
        bullets("Notes", result.notes),
        wrapped(_tried(result)),
        entry_lines(finding.kind for finding in result.findings),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _wrapped(text: str, prefix: str = "") -> list[str]:
    """A quoted completion stays on one line, where it can be compared with the next."""
    unbroken = re.sub("«[^»]{1,90}»", lambda quote: quote[0].replace(" ", _NO_BREAK), text)
    return [line.replace(_NO_BREAK, " ") for line in wrapped(unbroken, prefix)]


def _alike(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Several functions that the model never gets paid by, for one reason, are told once."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        reason = (finding.kind, finding.severity, finding.advice, finding.explained_by)
        groups.setdefault(finding.key if isinstance(finding, Flaw) else reason, []).append(finding)
    return list(groups.values())


def _headline(findings: Sequence[Finding], result: Preflight) -> str:
    causes = [finding for finding in findings if finding.explained_by is None or finding.severity == "critical"]
    critical = sum(finding.severity == "critical" for finding in causes)
    warnings = sum(finding.severity == "warning" for finding in causes)
    if critical:
        more = f" and {count_of(warnings, 'warning')}" if warnings else ""
        return f"Do not train yet: {count_of(critical, 'critical flaw')}{more}."
    if warnings:
        return f"No critical flaw was found, and {count_of(warnings, 'warning')}."
    if result.not_checked:
        return "No flaw was found, but not everything could be checked."
    return "No flaw was found."


def _finding_lines(finding: Finding) -> list[str]:
    where = f" in {finding.subject}" if finding.subject not in ("", "set-up") else ""
    if finding.explained_by:
        return _wrapped(f"Because of that, {finding.kind}{where}: {finding.evidence}", "    ")
    row = f" (row {finding.row:,})" if isinstance(finding, Flaw) and finding.row else ""
    lines = wrapped(f"{_SEVERITIES[finding.severity]}: {finding.kind}{where}{row}") + _wrapped(finding.evidence, "    ")
    if finding.advice:
        lines += wrapped(f"To mend it: {finding.advice}", "    ")
    return lines


def _function_lines(result: Preflight) -> list[str]:
    if not result.functions:
        return []
    header = ["function", "weight", "judges answer", "right", "wrong"]
    if result.sample:
        header += ["model's mean", "part in advantage"]
    rows = [header, *(_function_row(function, result.sample) for function in result.functions)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if result.full_marks is None:
        return lines
    source = f", with the answer from the column {result.answer_column}" if result.answer_column else ""
    return [*_wrapped(f"The best-paid format{source}: {shown(result.full_marks)}"), *lines]


def _function_row(function: FunctionSummary, sample: SampleSummary | None) -> list[str]:
    judges = "yes" if function.judges_answer else "no"
    row = [one_line(function.name, 40), number(function.weight), judges, number(function.right), number(function.wrong)]
    if sample:
        row += [number(sample.mean_scores.get(function.name)), percent(sample.advantage_shares.get(function.name))]
    return row


def _sample_lines(sample: SampleSummary) -> list[str]:
    low, high = sample.gradient_share_interval
    lines = [
        f"{percent(sample.gradient_share)} of {count_of(sample.groups, 'group')} would give a gradient "
        f"(95% interval: {percent(low)} to {percent(high)})."
    ]
    limit = f" at {sample.length_limit:,} tokens" if sample.length_limit else ""
    cut_off = f"{percent(sample.cut_off_share)} of {count_of(sample.rollouts, 'completion')} were cut off{limit}."
    if sample.fitting_limit:
        cut_off += f" A limit of {sample.fitting_limit:,} would fit."
    elif sample.longest_limit_tried:
        cut_off += f" A limit of {sample.longest_limit_tried:,} was still too short."
    lines.append(cut_off)
    if sample.estimated_seconds is not None and sample.planned_steps:
        lines.append(
            f"Its {count_of(sample.planned_steps, 'step')} should take about {duration(sample.estimated_seconds)}, "
            "if completions keep their length. That leaves out evaluations and saves."
        )
    return lines


def _tried(result: Preflight) -> str:
    if not result.tried:
        return ""
    stages = enumeration([f"{name} ({count:,})" for name, count in result.tried.items()], "and")
    return (
        f"Each function scored up to {sum(result.tried.values()):,} completions: {stages}. "
        "That is no proof: training searches far longer, so read its rollouts too."
    )
