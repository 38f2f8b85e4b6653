"""Tells a person, through Apprise: Slack, Discord, e-mail, a webhook and many more.

A warning or critical finding is told once at each severity, also across a resume. So is a run that stopped, failed or
was interrupted. A symptom of a known cause gets no alert of its own, unless it makes the verdict a bad one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_guard._core.text import one_line
from grpo_guard.detect.registry import has_entry
from grpo_guard.records import Event
from grpo_guard.sinks.sink import SinkError, hushed

# A finding may quote a completion, which must neither call a whole channel nor become markup or a link.
_DEFUSED = str.maketrans({"@": "@\u200b", "<": "\u2039", ">": "\u203a", "[": "(", "]": ")", "`": "'", "*": "\u2217"})
# With its title, a message then fits Discord's limit of 2,000.
MAX_CHARACTERS = 1500
_BAD_ENDS = ("stopped", "failed", "interrupted")


@dataclass(frozen=True)
class Alert:
    """A message for a person. Its text is safe in any chat."""

    title: str
    body: str
    level: str  # "warning" or "failure"


class AlertSink:
    """Sends new warnings and bad ends to one Apprise URL. Each has its own, so one that hangs holds up no other.

    Args:
        url: It may hold a token, so no message repeats it.
        number: Its place among the URLs, from 1, by which messages name it.
    """

    def __init__(self, url: str, number: int) -> None:
        try:
            import apprise
        except ModuleNotFoundError:
            raise ImportError('alerts need Apprise. In a grpo-guard checkout: pip install ".[alerts]"') from None
        self.name = f"alert URL {number}"
        self._service = apprise.Apprise()
        with hushed:
            if not isinstance(url, str) or not self._service.add(url):
                raise ValueError(f"Apprise cannot use {self.name}. A plain webhook is written jsons://host/path.")

    def wants(self, event: Event) -> bool:
        return alert_for(event) is not None

    def send(self, event: Event) -> None:
        alert = alert_for(event)
        if alert is None:
            return
        title = f"{defused(event['run_id'])}: {alert.title}"
        if not self._service.notify(alert.body, title, alert.level, body_format="text"):
            raise SinkError("the service did not take an alert")


def alert_for(event: Event) -> Alert | None:
    """What to tell a person of a new warning or a bad end. None for any other event."""
    if event["kind"] == "status" and event["status"] in _BAD_ENDS:
        title = f"{event['status']} at step {event['step']}"
        return Alert(title, defused(event["reason"] or title), "failure")
    if event["kind"] != "finding" or not event["new"] or event["severity"] == "info":
        return None
    if event["finding"] == "crashed" and event.get("subject"):  # the status that follows tells of it
        return None
    body = defused(f"{event['evidence']} {event['advice']}".strip())
    if has_entry(event["finding"], event.get("subject", "")):  # an alert leaves the machine, so it gets no path
        body += f" More: findings.md#{event['finding']}, in the run's folder."
    level = "failure" if event["severity"] == "critical" else "warning"
    return Alert(defused(finding_title(event)), body, level)


def finding_title(event: Event) -> str:
    """Such as "warning, truncation since step 12"."""
    title = f"{event['severity']}, {event['finding']}"
    if event["onset_step"]:
        title += f" since step {event['onset_step']}"
    if event.get("explained_by"):
        title += f", as a result of {event['explained_by']}"
    return title


def alert_sinks(urls: Sequence[str] | str) -> list[AlertSink]:
    """A sink for each URL. One that cannot be used raises ValueError."""
    if isinstance(urls, str):
        urls = [urls]
    if not isinstance(urls, list | tuple):
        raise ValueError(f"alerts must be an Apprise URL or a list of them, not {type(urls).__name__}.")
    return [AlertSink(url, number) for number, url in enumerate(urls, 1)]


def defused(text: str) -> str:
    """One line that can call no one in a chat, and holds no markup or link."""
    return one_line(text, MAX_CHARACTERS).translate(_DEFUSED).replace("://", ":\u200b//")
