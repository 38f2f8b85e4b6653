"""Answers the page's questions. `templates/page/source_server.js` asks them, each by the name of a method here."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import as_text
from grpo_guard._core.text import one_line, printable
from grpo_guard.records import Label
from grpo_guard.report.comparison import shown_settings
from grpo_guard.report.page_charts import Json, chart_data
from grpo_guard.report.page_groups import annotate
from grpo_guard.report.page_head import Circumstances
from grpo_guard.report.page_run import PageLinks, run_data, section_data
from grpo_guard.report.summary import LogSource
from grpo_guard.store import streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import now
from grpo_guard.store.writer import RunWriter
from grpo_guard.web import questions
from grpo_guard.web.folder_run import PACK, FolderRun
from grpo_guard.web.foreign_run import ForeignView
from grpo_guard.web.library import Library
from grpo_guard.web.viewed_run import Snapshot, ViewedRun
from grpo_guard.web.worker import Worker

T = TypeVar("T")
Params = Mapping[str, Any]

_SMALL_RUN_BYTES = 2**20
_PREVIEW = "These are a few steps from all over the run. The rest are being read."


class Api:
    """Each method takes a request's parameters, and raises InputError for what the page should show as an error.

    Args:
        library: The runs.
        scratch: A private folder.
        by: Who labels. It is stored with each label.
    """

    def __init__(self, library: Library, scratch: Path, by: str | None) -> None:
        self._library = library
        self._by = by
        self._rollouts = Worker("grpo_guard.web.rollouts", scratch)
        self._studies = Worker("grpo_guard.web.study", scratch)  # apart, so that a long study holds up no search
        self.questions: Mapping[str, Callable[[Params], Json]] = {
            method.__name__: method
            for method in (
                *(self.runs, self.settings, self.run, self.charts, self.section, self.study, self.pattern),
                *(self.search, self.step, self.group, self.prompt),
            )
        }

    def start(self) -> None:
        """Get ready for the first search and the first list, while the reader goes to the browser."""
        self._rollouts.start()
        self._library.runs()
        threading.Thread(target=self._library.names, daemon=True).start()

    def close(self) -> None:
        self._rollouts.close()
        self._studies.close()

    def runs(self, params: Params) -> Json:
        """The list, newest first, and then the logs in the order of their names."""
        is_reading = self._library.read_logs()
        rows, left_out = [], []
        for run in self._library.runs():
            row = run.row()
            if isinstance(run, ForeignView) and row.get("error"):
                left_out.append(row["error"])
            else:
                rows.append({"id": run.id, **row})
        names = self._library.names()
        for row in rows:
            row["name"] = one_line(names.get(row["id"]) or row["id"], 200)
        rows.sort(key=lambda row: (-row.get("started", 0), row.get("kind") == PACK))
        path = printable(str(self._library.path))
        return {"path": path, "runs": rows, "leftOut": left_out, "isReading": is_reading, "now": time.time()}

    def settings(self, params: Params) -> Json:
        """The settings in which the chosen runs differ. Those with the most values come first."""
        runs = [self._library.run(run_id) for run_id in params["pick"]]
        summaries = []
        for run in runs:
            run.row()
            snapshot = run.snapshot()
            if snapshot is None or run.log is None:
                return {"settings": [], "without": [], "isPartial": True}
            source = LogSource(run.place, "", 0, False, None, None, run.log.settings, ())
            summaries.append(replace(snapshot.summary, source=source))
        settings = []
        for name, values in shown_settings(summaries).items():
            cells = ["n/a" if value is None else one_line(as_text(value), 80) for value in values]
            settings.append({"name": one_line(name, 60), "values": cells})
        settings.sort(key=lambda setting: -len(set(setting["values"])))
        return {"settings": settings, "without": [run.id for run in runs if run.log and not run.log.settings]}

    def run(self, params: Params) -> Json:
        question = _parsed(params, questions.RunQuestion)
        run = self._library.run(question.run)
        snapshot = run.snapshot()
        if snapshot is None:
            return {"name": run.id}
        version = snapshot.version
        if version == question.known:
            return {"isSame": True}
        row = run.row()
        name = self._library.names().get(run.id, run.id)
        live_folder = run.folder if row.get("status") == "running" else None
        circumstances = Circumstances(snapshot.is_partial, snapshot.problems, live_folder)
        data = run_data(snapshot.summary, name, _links(run), circumstances)
        data |= {"version": version, "isReading": snapshot.is_partial, "whyNoLabels": run.why_no_labels}
        data["stored"] = snapshot.summary.rollouts if not snapshot.is_partial else None
        return data | {"status": row.get("status", ""), "isLive": row.get("isLive", False)}

    def charts(self, params: Params) -> Json:
        question = _parsed(params, questions.ChartsQuestion)
        snapshot = self._library.run(question.run).snapshot()
        if snapshot is None:
            return {"charts": [], "isPartial": True}
        data = chart_data(snapshot.summary, (question.first, question.last), question.points)
        if snapshot.is_partial:  # its counts are of those few steps
            charts = [chart | {"note": ""} for chart in data["charts"]]
            return {"charts": charts, "note": _PREVIEW, "isPartial": True}
        return data

    def section(self, params: Params) -> Json:
        question = _parsed(params, questions.SectionQuestion)
        run = self._library.run(question.run)
        sections = _whole(run.snapshot()).summary.sections
        if question.section >= len(sections):
            raise InputError("This run has no such section.")
        return section_data(sections[question.section], RunReader(self._folder(run)), _links(run))

    def study(self, params: Params) -> Json:
        with self._library.traffic.waiting():  # it takes too long to hold up the reading of runs
            return self._ask_of_a_sample("study", params)

    def pattern(self, params: Params) -> Json:
        text = _parsed({**params, "match": params.get("pattern")}, questions.TextFilter)
        return self._ask_of_a_sample("measure_pattern", params, text)

    def search(self, params: Params) -> Json:
        question = _parsed(params, questions.SearchQuestion)
        run = self._library.run(question.run)
        folder, text = self._folder(run), _parsed(params, questions.TextFilter)
        answer: Json = self._rollouts.ask("search_slice", folder, question, text, _ids_shown(run, question.show))
        _annotate(run, answer["rows"])
        return answer

    def step(self, params: Params) -> Json:
        question = _parsed(params, questions.StepQuestion)
        run = self._library.run(question.run)
        answer: Json = self._rollouts.ask("step_outlines", self._folder(run), question)
        audited, labels = run.audited(), _labels(run)
        for outline in answer["groups"]:
            outline["audited"] = any(rollout_id in audited for rollout_id in outline["ids"])
            outline["hasText"] |= outline["audited"]
            outline["labels"] = [labels[rollout_id].label for rollout_id in outline["ids"] if rollout_id in labels]
        return answer

    def group(self, params: Params) -> Json:
        question = _parsed(params, questions.GroupQuestion)
        run = self._library.run(question.run)
        text = _parsed(params, questions.TextFilter)
        answer: Json = self._rollouts.ask("whole_group", self._folder(run), question, text)
        _annotate(run, answer["rollouts"])
        return answer

    def prompt(self, params: Params) -> Json:
        question = _parsed(params, questions.PromptQuestion)
        answer: Json = self._rollouts.ask(
            "prompt_history", self._folder(self._library.run(question.run)), question.prompt
        )
        return answer

    def label(self, params: Params) -> Json:
        """Store a label, which is all that the viewer ever writes under its path."""
        new = _parsed(params, questions.NewLabel)
        run = self._library.run(new.run)
        if run.why_no_labels:
            raise InputError(run.why_no_labels)
        folder = self._folder(run)
        if new.id not in run.audited() and not self._rollouts.ask("has_rollout", folder, new.id, new.step):
            raise InputError(f"Step {new.step:,} has no such rollout. A resume may have set it aside.")
        RunWriter(folder).add_label(Label(new.id, new.label, new.note.strip(), self._by, now()))
        return {}

    def _ask_of_a_sample(self, function: str, params: Params, *arguments: object) -> Json:
        run = self._library.run(_parsed(params, questions.AboutRun).run)
        folder = self._folder(run)
        answer: Json = self._studies.ask(function, folder, _age(RunReader(folder)), *arguments)
        return answer

    def _folder(self, run: ViewedRun) -> Path:
        if isinstance(run, FolderRun):
            run.require_no_way_out()
        if run.folder is None:
            raise InputError("This is a log, and has no rollouts.")
        return run.folder


def _parsed(params: Params, kind: type[T]) -> T:
    try:
        return msgspec.convert(params, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"The address is wrong: {error}.") from None


def _whole(snapshot: Snapshot | None) -> Snapshot:
    if snapshot is None:
        raise InputError("This run is still being read.")
    return snapshot


def _links(run: ViewedRun) -> PageLinks:
    reader = RunReader(run.folder) if run.folder else None
    return PageLinks(run.id, has_rollouts=bool(reader and any(map(reader.size, streams.ROUNDS.values()))))


def _age(reader: RunReader) -> object:
    """A value that changes when a run's sample should be drawn again: for a long one, after a few percent more."""
    size = reader.size(streams.TRAIN_ROUNDS)
    return size if size < _SMALL_RUN_BYTES else (round(math.log(size, 1.03)), reader.info().status)


def _labels(run: ViewedRun) -> Mapping[str, Label]:
    """A damaged file gives no labels, so that the rollouts can still be read."""
    with suppress(InputError):
        return RunReader(run.folder).labels() if run.folder else {}
    return {}


def _annotate(run: ViewedRun, rollouts: Sequence[Json]) -> None:
    audited, labels = run.audited(), _labels(run)
    for rollout in rollouts:
        annotate(rollout, audited, labels)


def _ids_shown(run: ViewedRun, show: str) -> Collection[str] | None:
    """The only rollouts that a choice of the list shows, or None if it goes by no ids."""
    if show in ("all", "train", "eval"):
        return None
    labels = _labels(run)
    if show in ("hack", "fine", "unsure"):
        return [rollout_id for rollout_id, label in labels.items() if label.label == show]
    audited = run.audited(is_whole=True)
    if show == "random":
        return [rollout_id for rollout_id, sample in audited.items() if sample.is_random]
    return [rollout_id for rollout_id in audited if show == "audit" or rollout_id not in labels]
