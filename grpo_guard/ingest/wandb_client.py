"""The program that asks W&B's client about a run. `wandb_api.py` starts it, and reads the JSON lines that it prints.

The client may prompt for a key, waits without limit for history and files, and keeps its login and its service in
globals that a training script shares. In a process of its own it can do none of that to the caller.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from grpo_guard._core.masking import MASK
from grpo_guard.ingest.tracker_history import END_OF_TRAINING
from grpo_guard.ingest.wandb_files import NEEDS_WANDB, completion_table_names

_REQUEST_SECONDS = 15
_LAST_LINES = 1000  # of the console: enough for the tracebacks of several ranks
_NOT_LOCAL = "there is no such file or folder, and"  # the user may have meant one
_STILL_GOING = ("running", "pending")
# W&B's keys are at least this long, and a server or a proxy may quote one in its error.
_LIKE_A_KEY = re.compile(r"[\w-]{40,}")
_REJECTED = re.compile(r"(?<![\w:/.-])40[13]\b|unauthorized|not logged in|api key")
_UNREACHABLE = re.compile(r"timed out|timeout|deadline|did not respond|connect|no such host")


def main() -> None:
    """Takes one JSON object as its argument: `run`, and either `first_step` or the `folder` for its tables."""
    request = json.loads(sys.argv[1])
    sys.stdout = sys.stderr  # whatever the client prints
    try:
        from wandb.apis.public import Api
    except ImportError:
        _say("error", f"{_NOT_LOCAL} {NEEDS_WANDB}")
        return
    try:
        run = Api(timeout=_REQUEST_SECONDS).run(request["run"])
        if "folder" in request:
            _download_tables(run, request["folder"])
        else:
            _describe(run, request["first_step"])
    except Exception as error:  # noqa: BLE001 (the client's errors have no common class, and differ by release)
        _say("error", _problem(error, request["run"]))
    else:
        _say("done", True)


def _say(kind: str, value: object) -> None:
    print(json.dumps([kind, value]), file=sys.__stdout__, flush=True)


def _describe(run: Any, first_step: int) -> None:
    """The state is read before the history, so that of a run that has ended no row is missed."""
    facts = {
        "name": run.name or "",
        "state": run.state,
        "config": run.config,
        "script_passes_steps": _passes_steps(run),
        "trainer_has_ended": END_OF_TRAINING in run.summary_metrics,
    }
    _say("run", facts)
    for row in run.scan_history(min_step=first_step):
        _say("row", row)
    if run.state not in _STILL_GOING:
        _say("console", _last_output(run))


def _passes_steps(run: Any) -> bool:
    """The run's config lists the features of W&B that the script used, by their numbers in W&B's schema."""
    from wandb.proto.wandb_telemetry_pb2 import Feature, TelemetryRecord

    features = run.rawconfig.get("_wandb", {}).get("t", {}).get(str(TelemetryRecord.FEATURE_FIELD_NUMBER), ())
    return Feature.SET_STEP_LOG_FIELD_NUMBER in features


def _last_output(run: Any) -> str:
    try:
        return "".join(line.content.rstrip("\n") + "\n" for line in run.console_logs(last=_LAST_LINES))
    except Exception:  # noqa: BLE001 (older clients and servers do not offer it, and the run's state still tells)
        return ""


def _download_tables(run: Any, folder: str) -> None:
    tables = {}
    for file in run.files(pattern="media/table/%", per_page=1000):
        is_inside = (Path(folder) / file.name).resolve().is_relative_to(Path(folder).resolve())
        if is_inside:
            tables[file.name] = file
    for name in completion_table_names(tables):
        path = Path(folder) / name
        # A table's name holds its digest, so one that is there in full need not be fetched again.
        if not path.is_file() or path.stat().st_size != tables[name].size:
            tables[name].download(root=folder, replace=True).close()
        _say("table", name)


def _problem(error: Exception, run_path: str) -> str:
    text = _LIKE_A_KEY.sub(MASK, str(error))
    lowered = text.lower()
    if "no api key" in lowered or "api_key not configured" in lowered or "no authentication" in lowered:
        return f"{_NOT_LOCAL} you are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY."
    if "could not find run" in lowered:
        return (
            f"{_NOT_LOCAL} W&B has no run {run_path} that your account can see."
            " For a server of your own, set WANDB_BASE_URL."
        )
    if _REJECTED.search(lowered):
        return "W&B got no API key that it accepts. Run `wandb login --relogin`, or set WANDB_API_KEY."
    if _UNREACHABLE.search(lowered):
        return f"W&B cannot be reached. Check the network, and WANDB_BASE_URL if you set it. Its client said: {text}"
    return f"W&B's client failed with: {text}"
