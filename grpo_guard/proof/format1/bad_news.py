"""All that went wrong in a run, or is missing from its records. A pack tells it before any claim."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from grpo_guard.proof.format1.damage import replay_failures
from grpo_guard.proof.format1.evidence import Evidence, Finding, holes, merged, total
from grpo_guard.proof.format1.schema import RECORDS, BadNews, Terms
from grpo_guard.proof.format1.wording import counted, figure, line, steps

# Of one kind. The worst come first, and the rest are counted.
MAX_ITEMS = 30
_SET_ASIDE_FINDINGS = re.compile(rf"{RECORDS}/set_aside/attempt-[0-9]+/findings\.jsonl")
_LOWER_IS_BETTER = re.compile("loss|perplexity|ppl|error", re.IGNORECASE)
_ENDINGS = {
    "stopped": "The guard stopped the run",
    "crashed": "The run crashed",
    "interrupted": "The run was interrupted",
}


class Score(Struct, gc=False):
    value: float | None
    low: float | None = None
    high: float | None = None


class Evaluation(Struct):
    step: int
    scores: dict[str, Score]


def bad_news(evidence: Evidence, terms: Terms) -> tuple[BadNews, ...]:
    return (
        *(BadNews("ending", text) for text in _ending(evidence, terms)),
        *(BadNews("finding", text) for text in _some(_findings(evidence.findings), "findings.jsonl")),
        *(BadNews("finding", text) for text in _some(_fallen_scores(evidence), "evals.jsonl")),
        *(BadNews("intervention", text) for text in _some(_interventions(evidence), "actions.jsonl")),
        *(BadNews("resume", text) for text in _some(_resumes(evidence), "run.json and set_aside/")),
        *(BadNews("gap", text) for text in (*_gaps(evidence), *replay_failures(evidence), *_muted(evidence))),
        *(BadNews("fault", text) for text in _some(_faults(evidence), "run.json")),
        *(BadNews("checkpoint", text) for text in _checkpoint(evidence, terms)),
    )


def _some(texts: Iterable[str], source: str) -> list[str]:
    listed = [line(text.strip()) for text in texts]
    rest = len(listed) - MAX_ITEMS
    return listed[:MAX_ITEMS] + ([f"{rest:,} more like these are in {RECORDS}/{source}."] if rest > 0 else [])


def _ending(evidence: Evidence, terms: Terms) -> Iterator[str]:
    run = evidence.run
    where, reason = f"step {evidence.last_step} of {run.max_steps}", line(run.reason or "")
    if run.status == "running":
        state = "was not responding, so it was probably killed" if terms.silent else "was still training"
        yield f"The run had not ended. At {where} it {state}. Every claim holds only up to there."
    elif run.status != "finished":
        yield f"{_ENDINGS[run.status]} at {where}. {reason}".strip()
    elif evidence.last_step < run.max_steps:
        yield f"The run ended early, at {where}. {reason}".strip()


def _findings(findings: Iterable[Finding]) -> Iterator[str]:
    """The last line of a key holds. One that has since cleared or softened is still told."""
    last, told = {}, {}
    critical: dict[tuple[str, str], int] = {}
    for finding in findings:
        key = (finding.kind, finding.subject)
        last[key] = finding
        if finding.severity != "info":
            told[key] = finding
        if finding.severity == "critical":
            critical.setdefault(key, finding.raised_step)

    def is_open(key: tuple[str, str]) -> bool:
        return last[key].cleared_step is None and last[key].severity != "info"

    def rank(key: tuple[str, str]) -> tuple[bool, bool, bool, int]:
        return not is_open(key), told[key].severity != "critical", key not in critical, told[key].onset_step

    for key in sorted(told, key=rank):
        finding = told[key]
        end = "" if finding.cleared_step is None else f" at step {finding.cleared_step}"
        when = f"from step {finding.onset_step}{'' if is_open(key) else f', cleared{end}'}"
        worse = f", critical at step {critical[key]}" if key in critical and finding.severity != "critical" else ""
        yield f"{finding.severity.capitalize()}, {finding.kind}, {when}{worse}: {finding.evidence}"


def _fallen_scores(evidence: Evidence) -> Iterator[str]:
    """The user's own evaluations. With intervals a fall must clear both, and without, it must be a tenth."""
    first: dict[str, tuple[int, Score]] = {}
    last: dict[str, tuple[int, Score]] = {}
    for evaluation in evidence.rows(f"{RECORDS}/evals.jsonl", Evaluation):
        for name, score in evaluation.scores.items():
            if score.value is not None and not _LOWER_IS_BETTER.search(name):
                last[name] = (evaluation.step, score)
                first.setdefault(name, last[name])
    for name, (began, start) in first.items():
        (ended, end), before = last[name], start.value or 0.0
        if start.low is None or end.high is None:
            fell = (end.value or 0.0) < before - abs(before) / 10
        else:
            fell = end.high < start.low
        if fell:
            was, now = f"{figure(before)} at step {began}", f"{figure(end.value or 0.0)} at step {ended}"
            yield f"The evaluation score {name} fell from {was} to {now}."


def _interventions(evidence: Evidence) -> Iterator[str]:
    for applied, subject in ((True, "The guard"), (False, "In this dry run, the guard would have")):
        vetoes = merged((a.step, a.step) for a in evidence.actions if a.kind == "veto" and a.applied == applied)
        if vetoes:
            yield f"{subject} refused {counted(total(vetoes), 'non-finite update')}, at {steps(vetoes)}."
    for action in evidence.actions:
        is_ending = action.kind == "stop" and action.applied and action.reason == evidence.run.reason
        if action.kind in ("stop", "rollback") and not is_ending:
            subject = "The guard" if action.applied else "In this dry run, the guard would have"
            verb = "stopped the run" if action.kind == "stop" else "rolled back"
            yield f"{subject} {verb} at step {action.step}. {action.reason}"


def _resumes(evidence: Evidence) -> Iterator[str]:
    for resume in evidence.run.resumes:
        ending = "was killed" if resume.earlier_status == "running" else f'ended as "{resume.earlier_status}"'
        yield (
            f"The run was resumed from step {resume.step}, and no claim covers the "
            f"{counted(resume.steps_set_aside, 'later step')} of the earlier attempt. It {ending}. "
            f"{resume.earlier_reason or ''}"
        )
    for name in sorted(filter(_SET_ASIDE_FINDINGS.fullmatch, evidence.contents.files)):
        for text in _findings(evidence.rows(name, Finding)):
            yield f"Set aside with {name.split('/')[2]}: {text}"


def _gaps(evidence: Evidence) -> Iterator[str]:
    if missing := evidence.missing_steps:
        yield f"The records lack {counted(total(missing), 'step')}: {steps(missing)}."
    if missing := evidence.missing_rounds:
        yield f"The records lack the rollouts of {steps(missing)}."
    elif evidence.rounds and (lost := total(holes((r.index for r in evidence.rounds), evidence.rounds[-1].index))):
        yield f"The records lack {counted(lost, 'generation round')}."
    if unscored := sum(round_.unscored for round_ in evidence.rounds):
        yield f"No figure counts the {counted(unscored, 'rollout')} whose reward is absent or not finite."


def _muted(evidence: Evidence) -> Iterator[str]:
    choices = evidence.run.setting("guard", "detectors")
    choices = choices if isinstance(choices, dict) else {}
    muted = [kind for kind, choice in choices.items() if choice is False]
    retuned = [kind for kind, choice in choices.items() if isinstance(choice, dict)]
    for how, kinds in (("muted", muted), ("retuned", retuned)):
        if kinds:
            yield f"The findings may be incomplete, as these detectors were {how}: {line(', '.join(kinds))}."


def _faults(evidence: Evidence) -> Iterator[str]:
    for fault in evidence.run.faults:
        yield f"The guard failed {counted(fault.count, 'time')} while {fault.where}: {fault.error}"


def _checkpoint(evidence: Evidence, terms: Terms) -> Iterator[str]:
    if not (checkpoint := terms.checkpoint):
        return
    if checkpoint.run_id not in (None, evidence.run.run_id):
        yield f"The hashed checkpoint was saved by another run, {line(str(checkpoint.run_id), 100)}."
    elif checkpoint.step not in (None, evidence.last_step):
        yield f"The hashed checkpoint is of step {checkpoint.step}, and the claims are about step {evidence.last_step}."
