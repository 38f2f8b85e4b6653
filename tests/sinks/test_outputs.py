import csv
from dataclasses import replace

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.masking import MASK
from grpo_guard.records import Finding
from grpo_guard.sinks.alerts import AlertSink
from grpo_guard.sinks.metric_files import MetricFiles
from grpo_guard.sinks.outputs import Outputs
from grpo_guard.sinks.stream import StreamSink
from grpo_guard.sinks.terminal import TerminalSink
from grpo_guard.store.writer import RunWriter
from tests._core.support import TAIL
from tests.sinks.support import endpoint


class Kept(list):
    send = list.append


def test_hooks_sinks_and_metric_files_get_no_secret(tmp_path):
    hooked, sunk = [], Kept()
    outputs = Outputs("run", [hooked.append], [sunk, MetricFiles(RunWriter(tmp_path), with_csv=True)], FaultLog())
    for step in (1, 2):
        outputs.log(step, {"api_key": TAIL, f"rewards/hf_{TAIL}": 0.5})
    outputs.finding(2, Finding("mine", "warning", 1, 2, f"It printed ghp_{TAIL}.", ""))
    outputs.status(2, "crashed", f"Bearer {TAIL}")
    assert (len(sunk), sunk == hooked, TAIL in repr(sunk)) == (4, True, False)
    with (tmp_path / "metrics_rank0000.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["step", "api_key", f"rewards/{MASK}"],
            ["1", MASK, "0.5"],
            ["2", MASK, "0.5"],
        ]


def test_a_findings_numbers_go_to_the_stream_and_its_sentence_to_people(capsys, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with endpoint() as (stream, events), endpoint() as (service, alerts):
        sinks = [StreamSink(f"http://{stream}"), AlertSink(f"json://{service}", 1), TerminalSink()]
        outputs = Outputs("run", [], sinks, FaultLog())
        outputs.finding(9, Finding("kl_blowup", "warning", 7, 9, "KL rose.", "Raise beta.", numbers={"kl": 2.5}))
        outputs.status(9, "finished")
    assert events[0][1]["numbers"] == {"kl": 2.5}
    message = "KL rose. Raise beta. More: findings.md#kl_blowup, in the run's folder."
    assert [alert["message"] for _, alert in alerts] == [message]
    assert 'kind=finding step=9 finding=kl_blowup severity=warning evidence="KL rose."\n' in capsys.readouterr().out


def test_a_masked_url_takes_no_other_cell_of_the_csv_with_it(tmp_path):
    files = MetricFiles(RunWriter(tmp_path), with_csv=True)
    for step in (1, 2):
        files.send({"step": step, "metrics": {"url": f"slack://{TAIL}", "reward": 0.5}})
    with (tmp_path / "metrics_rank0000.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["1", f"slack://{MASK}", "0.5"], ["2", f"slack://{MASK}", "0.5"]]


def alerts_for(*findings):
    events = []
    outputs = Outputs("run", [events.append], [], FaultLog())
    for finding in findings:
        outputs.finding(9, finding)
    sink = AlertSink("json://127.0.0.1", 1)  # only asked, so nothing is sent
    return events, [(event["finding"], event["severity"]) for event in events if sink.wants(event)]


CAUSE = Finding("frozen_weights", "critical", 0, 0, "Frozen.", "Thaw.", "set-up")
SYMPTOM = Finding("no_learning", "critical", 1, 9, "Flat.", "", explained_by="frozen_weights")


def test_a_symptom_is_an_event_that_names_its_cause_and_no_alert():
    events, alerts = alerts_for(CAUSE, replace(SYMPTOM, severity="warning"), SYMPTOM)
    assert [event["explained_by"] for event in events] == [None, "frozen_weights", "frozen_weights"]
    assert alerts == [("frozen_weights", "critical")]


def test_a_symptom_that_outlives_its_cause_gets_its_alert():
    _, alerts = alerts_for(CAUSE, SYMPTOM, replace(CAUSE, cleared_step=9), replace(SYMPTOM, explained_by=None))
    assert alerts == [("frozen_weights", "critical"), ("no_learning", "critical")]


def test_symptoms_that_turn_a_warning_into_a_bad_verdict_get_one_alert():
    _, alerts = alerts_for(replace(CAUSE, severity="warning"), SYMPTOM, replace(SYMPTOM, kind="no_signal"))
    assert alerts == [("frozen_weights", "warning"), ("no_learning", "critical")]
