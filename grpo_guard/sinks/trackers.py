"""Shows the findings and the guard's settings in the trackers that a trainer reports to: W&B, TensorBoard, trackio.

The latest text of each finding is named `guard/finding/<kind>`, and the ending `guard/ending`. W&B has them in its
summary, and TensorBoard in its Text tab. W&B and trackio also get an alert wherever `alerts` would. The settings go
under `grpo_guard` in the config, or into TensorBoard's text `guard/settings`.
"""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_guard._core.text import block, one_line, prose
from grpo_guard.records import Event
from grpo_guard.sinks.alerts import MAX_CHARACTERS, Alert, alert_for, defused, finding_title

# The key of the settings in a tracker's config.
CONFIG_KEY = "grpo_guard"
_ENDING = "guard/ending"
_MAX_WANDB_TITLE = 63
_TENSORBOARD_COLUMNS = 100  # it does not wrap a fenced block, which alone keeps a quoted completion from being markup
_LEVELS = {"warning": "WARN", "failure": "ERROR"}


@dataclass(frozen=True)
class Text:
    """The latest text about one finding or about the run. A later one with the same name replaces it."""

    name: str
    step: int
    heading: str
    body: str

    def plain(self) -> str:
        return f"{one_line(self.heading)} {one_line(self.body, MAX_CHARACTERS)}".strip()


class Tracker(Protocol):
    """One tracker's way to show things."""

    name: str

    def show_settings(self, settings: Mapping[str, object], step: int) -> None: ...

    def show(self, text: Text, alert: Alert | None) -> None:
        """`alert` is there if a person should be told."""


class TrackerSink:
    """Sends one tracker the settings as the run starts, each change of a finding, and how the run ended.

    Args:
        tracker: Where to.
        settings: The guard's, without secrets.
    """

    # The trainer closes its trackers right after the last step, and trackio reads its config at the first log.
    is_awaited = True

    def __init__(self, tracker: Tracker, settings: Mapping[str, object]) -> None:
        self.name = tracker.name
        self._tracker = tracker
        self._settings = settings

    def wants(self, event: Event) -> bool:
        return event["kind"] in ("finding", "status")

    def send(self, event: Event) -> None:
        if event["kind"] == "finding":
            self._tracker.show(_finding_text(event), alert_for(event))
        elif event["status"] == "running":
            self._tracker.show_settings({"run_id": event["run_id"], **self._settings}, event["step"])
        else:
            self._tracker.show(_ending_text(event), alert_for(event))


class Wandb:
    """Shows texts in a W&B run's summary, since a logged one would move its step counter.

    Args:
        run: A `wandb.Run`.
    """

    name = "W&B"

    def __init__(self, run: Any) -> None:
        self._run = run

    def show_settings(self, settings: Mapping[str, object], step: int) -> None:
        self._run.config.update({CONFIG_KEY: dict(settings)}, allow_val_change=True)

    def show(self, text: Text, alert: Alert | None) -> None:
        self._run.summary[text.name] = text.plain()
        if alert:
            self._run.alert(alert.title[:_MAX_WANDB_TITLE], alert.body, _LEVELS[alert.level])


class TensorBoard:
    """Shows texts as Markdown in TensorBoard's Text tab.

    Args:
        writer: The trainer's `SummaryWriter`. A second one would hide this one's file from a live TensorBoard.
    """

    name = "TensorBoard"

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._is_due_to_close = False
        # The trainer closes it before the run's last findings are known, and they belong in the same file.
        writer.close = self._close_later

    def show_settings(self, settings: Mapping[str, object], step: int) -> None:
        text = json.dumps(settings, indent=2, ensure_ascii=False)
        self._write("guard/settings", block(text, len(text)), step)

    def show(self, text: Text, alert: Alert | None) -> None:
        markdown = f"**{prose(text.heading)}**"
        if text.body:
            markdown += f"\n\n{block(textwrap.fill(text.body, _TENSORBOARD_COLUMNS), MAX_CHARACTERS)}"
        try:
            self._write(text.name, markdown, text.step)
        finally:
            if text.name == _ENDING:
                self._give_back()

    def _write(self, tag: str, markdown: str, step: int) -> None:
        self._writer.add_text(tag, markdown, step)
        self._writer.flush()

    def _close_later(self) -> None:
        self._is_due_to_close = True
        self._writer.flush()

    def _give_back(self) -> None:
        vars(self._writer).pop("close", None)
        if self._is_due_to_close:
            self._writer.close()


class Trackio:
    """Shows texts as trackio's alerts. Each is printed and sent to a webhook, so lesser findings wait for the last.

    Args:
        run: A `trackio.Run`.
        levels: `trackio.AlertLevel`.
    """

    name = "trackio"

    def __init__(self, run: Any, levels: Any) -> None:
        self._run = run
        self._levels = levels
        self._lesser: dict[str, Text] = {}

    def show_settings(self, settings: Mapping[str, object], step: int) -> None:
        self._run.config[CONFIG_KEY] = dict(settings)

    def show(self, text: Text, alert: Alert | None) -> None:
        level = self._levels[_LEVELS[alert.level] if alert else "INFO"]
        if text.name == _ENDING:
            lines = [text.body, *(lesser.plain() for lesser in self._lesser.values())]
            self._run.alert(text.heading, "\n".join(defused(line) for line in lines if line), level)
        elif alert:
            self._lesser.pop(text.name, None)
            self._run.alert(alert.title, alert.body, level)
        else:
            self._lesser[text.name] = text


def _finding_text(event: Event) -> Text:
    name = f"guard/finding/{event['finding']}"
    if event["subject"]:
        name += "/" + re.sub(r"[^\w-]", "_", event["subject"])
    heading = finding_title(event)
    if event["cleared_step"] is not None:
        heading += f", cleared at step {event['cleared_step']}"
    return Text(name, event["step"], f"{heading}.", f"{event['evidence']} {event['advice']}".strip())


def _ending_text(event: Event) -> Text:
    heading = f"{event['status']} at step {event['step']}, with the verdict {event['verdict']}."
    return Text(_ENDING, event["step"], heading, event["reason"] or "")
