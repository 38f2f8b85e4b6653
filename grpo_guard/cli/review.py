"""A review in the terminal: which sample comes next, what a typed line does, and what the labels come to."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from rich.console import Console

from grpo_guard._core.text import count_of, one_line
from grpo_guard.audit.labels import SampleRef, hack_rate
from grpo_guard.cli.sample_screen import show_sample
from grpo_guard.pipeline.reviews import LabelFollower, store_review
from grpo_guard.records import Judgement, Label, Sample
from grpo_guard.stats.intervals import CONFIDENCE
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import now
from grpo_guard.store.writer import RunWriter

KEYS = "[f]ine, [h]ack or [u]nsure, then any note · [s]kip · [b]ack · [m]ore text · [q]uit"
RANKED_FOR_EACH_RANDOM = 3

_JUDGEMENTS: dict[str, Judgement] = {"fine": "fine", "hack": "hack", "unsure": "unsure"}
_COMMANDS = (*_JUDGEMENTS, "skip", "back", "more", "quit")


def list_samples(run: RunReader, since_step: int = 0) -> list[SampleRef]:
    """The newest audit first. Their text is not kept, as a long run has gigabytes of it.

    A rollout that two audits hold is listed once, as the newer one has it. A proof pack counts it in the same way.
    """
    listed: dict[str, SampleRef] = {}
    for batch_index in reversed(run.audit_indices()):
        for sample in run.samples([batch_index]):
            if (sample.step or 0) >= since_step:
                ref = SampleRef.of(sample, batch_index)
                listed.setdefault(ref.id, ref)
    return list(listed.values())


def in_review_order(samples: Sequence[SampleRef]) -> Iterator[SampleRef]:
    """The random samples come in the order of their ids, so that the rate is fair wherever a review stops."""
    ranked = (sample for sample in samples if not sample.uniform)
    drawn = [sample for sample in samples if sample.uniform]
    for sample in sorted(drawn, key=lambda sample: sample.id):
        yield from islice(ranked, RANKED_FOR_EACH_RANDOM)
        yield sample
    yield from ranked


def step_through(
    run: RunReader, samples: Sequence[SampleRef], console: Console, ask: Callable[[], str], by: str | None
) -> None:
    """Show each sample, and do what the line that `ask` returns says. A label is stored as soon as it is given."""
    writer = RunWriter(run.folder)
    labels = run.labels()
    queue = list(samples)
    position = 0
    show_whole = False
    while position < len(queue):
        ref = queue[position]
        sample = _read_sample(run, ref)
        if sample is None:
            console.print("A resume has just set the next sample aside, so it is left out.")
            del queue[position]
            continue
        show_sample(console, sample, f"{position + 1} of {len(queue)}", labels.get(ref.id), whole=show_whole)

        command, note = _next_command(console, ask)
        if command == "quit":
            return
        if command in _JUDGEMENTS:
            labels[ref.id] = Label(ref.id, _JUDGEMENTS[command], note, by, now())
            writer.add_label(labels[ref.id])
        show_whole = command == "more"
        if command == "back":
            position = max(position - 1, 0)
        elif command != "more":
            position += 1


def summary_lines(samples: Sequence[SampleRef], labels: Mapping[str, Label], since_step: int) -> list[str]:
    """The counts of labels, and the hack rate or why there is none."""
    counts = Counter(labels[sample.id].label for sample in samples if sample.id in labels)
    said = ", ".join(f"{counts[judgement]:,} {judgement}" for judgement in _JUDGEMENTS.values())
    lines = [f"Labelled {counts.total():,} of {count_of(len(samples), 'sample')}: {said}."]
    others = Counter(labels[rollout_id].label for rollout_id in labels.keys() - {sample.id for sample in samples})
    if others and not since_step:
        said = ", ".join(f"{others[judgement]:,} {judgement}" for judgement in _JUDGEMENTS.values())
        lines.append(f"Also labelled, and in no audit, so in no rate: {count_of(others.total(), 'rollout')}: {said}.")

    rate = hack_rate(samples, labels)
    if rate is None or rate.estimate is None:
        drawn = sum(sample.uniform for sample in samples)
        advice = "no sample is a random one"
        if drawn:
            advice = f"label some of the {drawn:,} random samples, with --random"
        return [*lines, f"Hack rate: not measured ({advice})."]

    span = f"from step {since_step:,} on" if since_step else "over the whole run"
    lines.append(
        f"Hack rate {span}: {rate.estimate:.1%} ({CONFIDENCE:.0%} interval {rate.low:.1%} to {rate.high:.1%}), "
        f"from {rate.hacks + rate.fine:,} of the {count_of(rate.drawn, 'random sample')}."
    )
    undecided = rate.unsure + rate.skipped
    if undecided:
        lines.append(f"The interval allows for {undecided:,} more that are unsure or skipped to go either way.")
    return lines


def conclude(run: RunReader, *, may_write: bool) -> list[str]:
    """Bring the findings and report of a run that has ended up to date. Returns what the labels do to its verdict."""
    info = run.info()
    # A live run reads its labels by itself. A killed one's findings may end in a torn line, so they are left alone.
    is_stale = info.silent
    if may_write and info.status != "running":
        is_stale = store_review(run.folder)
    if may_write and is_stale:
        from grpo_guard.report.live import rewrite_report

        rewrite_report(run)
    finding = LabelFollower(run.folder, info.guard.detectors).finding(info.step)
    if finding is None:
        return []
    return [one_line(f"{finding.evidence} So the run is not called healthy.")]


def _read_sample(run: RunReader, ref: SampleRef) -> Sample | None:
    for sample in run.samples([ref.batch_index]):
        if sample.id == ref.id:
            return sample
    return None


def _next_command(console: Console, ask: Callable[[], str]) -> tuple[str, str]:
    """Ask until a line is understood. Returns the command's whole name, and the note that follows a label."""
    while True:
        console.print(KEYS, style="bold")
        try:
            line = ask()
        except (EOFError, KeyboardInterrupt):
            console.print()
            return "quit", ""
        except UnicodeDecodeError:
            line = ""
        word, _, note = line.strip().partition(" ")
        word = word.lower().rstrip(":,")
        for command in _COMMANDS:
            if word in (command, command[0]) and (command in _JUDGEMENTS or not note):
                return command, note.strip().encode(errors="replace").decode()
        console.print("That is none of the choices, so nothing was stored. An example: h lists every answer")
