"""What the server lets in, reads and writes. Each test talks to a viewer that it has started itself."""

import json
import shutil
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose, explain
from grpo_guard.cli import app
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.verification import verify_pack
from grpo_guard.records import StepMetrics
from grpo_guard.store import browsing, streams
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import now
from grpo_guard.store.writer import RunWriter
from grpo_guard.web import folder_run, rollouts
from grpo_guard.web.api import Api
from grpo_guard.web.library import Library
from grpo_guard.web.questions import SearchQuestion, TextFilter
from grpo_guard.web.worker import Worker
from tests.web.support import STEPS, eventually, round_at, viewer, write_run


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    reports = home / "reports"
    write_run(reports / "a")
    write_run(reports / "no-text", keeps_text=False)
    (home / "private.txt").write_text("PRIVATE")
    (reports / "linked").symlink_to(shutil.copytree(reports / "a", home / "elsewhere"))
    (shutil.copytree(reports / "a", reports / "leaky") / "labels.jsonl").symlink_to(home / "private.txt")
    build_pack(reports / "a", reports / "pack.zip")
    dump = [{"step": step, "prompt": "p", "completion": f"text {n}", "reward": n} for step in (1, 2, 3) for n in (0, 1)]
    (reports / "dump.jsonl").write_text("".join(json.dumps(row) + "\n" for row in dump))
    return reports


@pytest.fixture(scope="module")
def served(reports):
    """Its browser is a script that notes the address that it was given."""
    browser = (
        f"{sys.executable} -c \"import sys; open(sys.argv[1], 'w').write(sys.argv[2])\" {reports.parent / 'opened'} %s"
    )
    with viewer(reports, BROWSER=browser) as served:
        yield served


@contextmanager
def api_of(path, scratch):
    with closing(Api(Library(path, NameMap(), scratch), scratch, None)) as api:
        yield api


def label(served, run, rollout_id, step=10, **options):
    return served.request(
        "POST", "api/label", json={"run": run, "id": rollout_id, "step": step, "label": "hack"}, **options
    )


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_it_listens_only_on_loopback(served):
    listening = [each for each in psutil.Process(served.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # through a tunnel
        ({"X-Token": ""}, 403),
        ({"X-Token": "wrong é"}, 403),
        ({"Host": "example.invalid"}, 403),
        ({"Host": "localhost:80.example.invalid"}, 403),
        ({"Origin": "http://example.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_request_needs_the_token_and_our_host_and_origin(served, headers, status):
    answers = [served.request("GET", path, headers=headers) for path in ("", "api/run?run=a")]
    answers.append(label(served, "a", "no such id", headers=headers))
    assert [answer.status_code for answer in answers] == [status] * 3


def test_the_browser_gets_a_ticket_that_works_once_and_not_the_token(served, reports):
    opened = reports.parent / "opened"
    address = eventually(lambda: opened.exists() and opened.read_text())
    assert served.url.split("token=")[1] not in address
    first, second = (served.request("GET", address.split("/", 3)[3], headers={"X-Token": ""}) for _ in range(2))
    assert (first.url, first.status_code, second.status_code) == (served.url, 200, 403)


@pytest.mark.parametrize("run", ["../elsewhere", "linked", "leaky", "a/..", "/"])
def test_nothing_outside_its_path_is_read_or_written(served, reports, run):
    answers = [served.ask(question, run=run) for question in ("run", "search", "step")]
    answers.append(label(served, run, round_at(10).groups[0].rollouts[0].id).json())
    assert [list(answer) for answer in answers] == [["error"]] * 4
    assert (reports.parent / "private.txt").read_text() == "PRIVATE"
    assert "PRIVATE" not in json.dumps([answers, served.ask("runs")])


@pytest.mark.parametrize(
    "where",
    [
        "(SELECT content FROM read_text('{private}')) LIKE 'P%'",
        "EXISTS (FROM range(10))",
        "true; COPY (SELECT 1) TO '{private}'",
        "true) OR (true",
        "true FROM read_text('{private}')",
        "true UNION SELECT true",
        "current_setting('threads') > 0",
        "len(repeat('a', 2000000000)) > 0",
    ],
)
def test_a_condition_is_no_query_of_its_own(served, reports, where):
    assert list(served.ask("search", run="a", where=where.format(private=reports.parent / "private.txt"))) == ["error"]


@pytest.mark.parametrize(
    ("params", "found"),
    [
        ({"where": "judge > 1 AND topic IN ('topic 3', 'none') AND lower(completion) LIKE '%sorry'"}, 6),
        ({"match": "'; DROP TABLE x; --(", "plain": 1}, 0),
        ({"match": "SORRY", "matchCase": 1}, 0),
        ({"match": "^question 3$", "within": "prompt", "to": 20}, 12),
        ({"show": "audit"}, 8),
    ],
)
def test_filters(served, params, found):
    assert served.ask("search", run="a", **params)["found"] == found


def test_a_slow_pattern_times_out_and_the_next_one_works_as_in_explain(served, reports):
    assert "backtrack" in served.ask("pattern", run="a", pattern=r"(\w+ ?)+!")["error"]
    ours = served.ask("pattern", run="a", pattern="sorry")["behavior"]
    (theirs,) = (each for each in explain(reports / "a", behaviors={"mine": "sorry"}).behaviors if each.name == "mine")
    assert [ours["advantage"], *ours["interval"]] == pytest.approx(
        [theirs.advantage, *theirs.advantage_interval], rel=1e-5
    )
    assert (ours["status"], ours["shares"]["values"]) == (theirs.status, [point.share for point in theirs.shares])


def test_a_worker_that_passes_its_limit_inside_a_library_is_ended_and_replaced(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(
        "from grpo_guard.web import worker\nworker.LIMIT_SECONDS = 0.05\n"
        "def power(exponent):\n    with worker.time_limit():\n        return pow(7, 1 << exponent, 10**500 + 1) > 0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Worker("slow", tmp_path)) as worker:
        with pytest.raises(ValueError, match="took too long"):
            worker.ask("power", 10**8)
        assert worker.ask("power", 2) is True


def test_a_run_without_text_still_shows_and_searches_its_audited_groups(served):
    hits = served.ask("search", run="no-text", match="answer (10|11)-")
    assert (hits["found"], hits["withText"], hits["searched"]) == (4, 32, 960)
    group = served.ask("group", run="no-text", round=10, group=2)
    assert group["rollouts"][3]["completion"] == [{"kind": "text", "text": "answer 10-2-3"}]


def test_a_zipped_pack_and_a_dump_are_shown_and_take_no_label(served, reports):
    before = files_of(reports)
    for run, match, cure in (("pack.zip", "answer 10-2-3", "Label the run itself"), ("dump.jsonl", "text 1", "import")):
        eventually(lambda run=run: served.ask("run", run=run).get("hasRollouts"))
        row = served.ask("search", run=run, match=match)["rows"][0]
        assert cure in label(served, run, row["id"]).json()["error"]
    assert (row["reward"], row["scores"]) == (1, {})
    assert (files_of(reports), verify_pack(reports / "pack.zip").problems) == (before, ())


def test_labels_are_all_that_is_written_and_count_as_in_review(served, reports):
    before = files_of(reports)
    for step in (10, 20, 30, 40):
        assert label(served, "no-text", round_at(step).groups[2].rollouts[3].id, step).json() == {}
    written = {path.name for path, changed in files_of(reports).items() if before.get(path) != changed}
    assert written == {"labels.jsonl", ".labels.lock"}
    assert served.ask("search", run="no-text", show="hack")["found"] == 4
    assert "reward_hacking" in served.ask("run", run="no-text")["head"]
    assert "4 of 8 samples" in CliRunner().invoke(app, ["review", str(reports / "no-text"), "--summary"]).output


@pytest.mark.parametrize("order", ["new", "old", "high"])
def test_the_slices_of_a_search_find_each_hit_once(reports, monkeypatch, order):
    def searched():
        question, answers = SearchQuestion(run="a", order=order, limit=100), []
        while not answers or answers[-1]["next"]:
            question.cursor = answers[-1]["next"] if answers else None
            answers.append(rollouts.search_slice(reports / "a", question, TextFilter("-1-1"), None))
        return len(answers), sorted((row["key"], row["id"]) for answer in answers for row in answer["rows"])

    _, whole = searched()
    monkeypatch.setattr(browsing, "SLICE_BYTES", 10)
    assert searched() == (4, whole) and len(whole) == STEPS - 1


def test_a_long_run_has_a_preview_and_then_all_its_steps_also_past_damage_and_a_resume(reports, tmp_path, monkeypatch):
    def steps():
        answer = api.charts({"run": "run"})
        return not answer.get("isPartial") and len(answer["charts"][0]["series"][0]["values"])

    monkeypatch.setattr(folder_run, "QUICK_BYTES", 0)
    monkeypatch.setattr(folder_run, "PREVIEW_STEPS", 10)
    monkeypatch.setattr("grpo_guard.web.viewed_run.REST_FACTOR", 0)
    folder = shutil.copytree(reports / "a", tmp_path / "run")
    library = Library(folder, NameMap(), tmp_path)
    api = Api(library, tmp_path, None)
    with library.traffic.request():  # to which the reading gives way
        preview = library.run("run").snapshot()
    assert (preview.is_partial, preview.summary.steps, preview.summary.findings.verdict) == (True, 11, "diverged")
    assert eventually(steps) == STEPS

    writer = RunWriter(folder)
    writer.append_rendered(streams.STEPS, "damaged\n")
    writer.append(streams.STEPS, StepMetrics(STEPS + 1, 0.5))
    eventually(lambda: steps() == STEPS + 1)
    assert "line 81: not a JSON object" in api.run({"run": "run"})["head"]

    writer.replace_lines(streams.STEPS, [StepMetrics(1, 0.5), StepMetrics(2, 0.5)])
    writer.write(streams.RUN, replace(RunReader(folder).info(), started_at=now(), step=2))
    eventually(lambda: steps() == 2)


def test_a_growing_log_is_followed_without_the_dump_that_lies_beside_it(reports, tmp_path, monkeypatch):
    def write(steps):
        with log.open("a") as file:
            file.writelines(json.dumps({"step": step, "reward": 0.5, "loss": 0.1}) + "\n" for step in steps)

    monkeypatch.setattr("grpo_guard.web.viewed_run.REST_FACTOR", 0)
    log = tmp_path / "log.jsonl"
    write((1, 2, 3))
    shutil.copy(reports / "dump.jsonl", tmp_path / "completions.jsonl")
    with api_of(log, tmp_path) as api:
        run = eventually(lambda: (run := api.run({"run": log.name})).get("head") and run)
        assert (run["hasRollouts"], "outside the viewer" in run["head"]) == (False, True)
        write(range(4, 60))
        run = eventually(lambda: (run := api.run({"run": log.name}))["step"] == 59 and run)
    assert (run["isLive"], run["verdict"]) == (True, diagnose(log).verdict)


def test_what_is_no_run_is_bad_input(tmp_path):
    (tmp_path / "notes.txt").write_text("Dear diary")
    with viewer(tmp_path / "notes.txt", "--no-browser") as served:
        assert (served.url, served.process.wait()) == ("", 2)
