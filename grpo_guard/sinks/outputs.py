"""Turns what happens in a run into events, and hands each to the user's hooks and then to the sinks.

An event is a dict with `run_id`, `kind`, `step` and `time` (in Unix seconds). By its kind it also holds:
    step: `metrics`, the whole row that the trainer logged, and under the guard `verdict`.
    eval: The same, for a row that has a name which starts with `eval_`.
    finding: `finding` (its kind), the other fields of a `Finding`, and `new`. One is sent when a finding opens, changes
        its severity or its cause, or clears.
    status: `reason`, and `status`: "running", "succeeded", "stopped", "failed" or "interrupted". Only a run that
        reached its last step has succeeded, whatever its verdict. A killed one sends no end.
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import Masker
from grpo_guard.config import GuardSettings
from grpo_guard.records import Event, Finding, Hook, Sink, Status
from grpo_guard.sinks.alerts import alert_sinks
from grpo_guard.sinks.sink import SinkThread
from grpo_guard.sinks.stream import StreamSink
from grpo_guard.sinks.terminal import TerminalSink

_STATUSES = {"finished": "succeeded", "crashed": "failed"}


def build_sinks(settings: GuardSettings) -> list[Sink]:
    """The sinks that the settings ask for. A URL that cannot be used raises ValueError."""
    sinks: list[Sink] = [*alert_sinks(settings.alerts), *settings.sinks]
    if settings.stream_url is not None:
        sinks.append(StreamSink(settings.stream_url))
    if settings.terminal:
        sinks.append(TerminalSink())
    return sinks


class Outputs:
    """The events of one run. Each is masked once, before any hook or sink sees it.

    Args:
        run_id: What every event names the run.
        hooks: Called in this order, on the caller's thread.
        sinks: Each gets a thread of its own, and its own copy of an event.
        faults: Where the error of a hook goes.
        known: The findings from before a resume, which have been told already.
    """

    def __init__(
        self, run_id: str, hooks: Sequence[Hook], sinks: Iterable[Sink], faults: FaultLog, known: Iterable[Finding] = ()
    ) -> None:
        self._run_id = run_id
        self._hooks = hooks
        self._faults = faults
        self._masker = Masker()
        self._threads = list(map(SinkThread, sinks))
        self._latest = {finding.key: finding for finding in known}  # as last told
        self._told: set[tuple[str, str]] = set()  # each key with every severity at which it has been news
        for finding in self._latest.values():
            if not self._is_only_a_symptom(finding):
                self._told.add((finding.key, finding.severity))

    def dropped(self) -> dict[str, tuple[int, str]]:
        """By sink, how many events it has missed, and why it missed the first."""
        dropped: dict[str, tuple[int, str]] = {}
        for thread in self._threads:
            count = thread.dropped
            if count:
                earlier, why = dropped.get(thread.name, (0, thread.first_error or ""))  # two may share a name
                dropped[thread.name] = (earlier + count, why)
        return dropped

    def log(self, step: int, row: Mapping[str, object], **more: object) -> Event:
        """Tell of a row that the trainer logged. Returns the event, with what the hooks added to it."""
        is_eval = any(name.startswith("eval_") for name in row)
        kind = "eval" if is_eval else "step"
        return self._publish(kind, step, {"metrics": row, **more})

    def finding(self, step: int, finding: Finding) -> None:
        """Tell of a finding that has opened, changed its severity or its cause, or cleared.

        Call it for a cause before its symptoms. The event is `new` the first time that the finding has this severity,
        unless its cause has said as much already.
        """
        known = self._latest.get(finding.key)
        if known is not None and _state(known) == _state(finding):
            return
        self._latest[finding.key] = finding
        is_news = not self._is_only_a_symptom(finding)
        new = is_news and finding.cleared_step is None and (finding.key, finding.severity) not in self._told
        if is_news:
            self._told.add((finding.key, finding.severity))
        fields = dict(vars(finding))
        kind = fields.pop("kind")  # the event has a kind of its own
        self._publish("finding", step, {"finding": kind, **fields, "new": new})

    def status(self, step: int, status: Status, reason: str | None = None, **more: object) -> None:
        """Tell that the run has started or ended. At its end, this waits a little for the sinks."""
        word = _STATUSES.get(status, status)
        if status == "finished" and reason:  # it was ended early, so it did not succeed
            word = "stopped"
        has_ended = status != "running"
        self._publish("status", step, {"status": word, "reason": reason, **more}, last=has_ended)
        if has_ended:
            for thread in self._threads:
                thread.finish()

    def _is_only_a_symptom(self, finding: Finding) -> bool:
        """Whether a finding adds nothing to what its cause has said.

        A critical symptom of a mere warning does add: it has made the verdict a bad one, which nothing else tells.
        """
        if finding.explained_by is None:
            return False
        if finding.severity != "critical":
            return True
        for other in self._latest.values():
            is_kin = finding.explained_by in (other.kind, other.explained_by)
            if is_kin and other.cleared_step is None and (other.key, "critical") in self._told:
                return True
        return False

    def _publish(self, kind: str, step: int, fields: Mapping[str, object], *, last: bool = False) -> Event:
        event: Event = {"run_id": self._run_id, "kind": kind, "step": step, "time": time.time(), **self._masked(fields)}
        for hook in self._hooks:
            with self._faults.shield(f"running your hook {getattr(hook, '__name__', type(hook).__name__)}"):
                hook(event)
        for thread in self._threads:
            with self._faults.shield(f"offering an event to {thread.name}"):
                thread.offer(to_plain(event), last=last)
        if self._hooks:  # one may have kept the event
            event = to_plain(event)
        return event

    def _masked(self, fields: Mapping[str, object]) -> Event:
        plain: Event = to_plain(fields)
        is_heard = self._hooks or self._threads  # if not, only the writer gets it, and that masks off this thread
        if is_heard and self._masker.may_apply(json.dumps(plain).encode()):
            plain = self._masker.mask(plain)
        return plain


def _state(finding: Finding) -> tuple[str, str | None, bool]:
    """Its severity, its cause, and whether it is open."""
    return finding.severity, finding.explained_by, finding.cleared_step is None
