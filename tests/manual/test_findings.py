"""docs/findings.md has an entry for each kind of finding, and every link to one opens."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import pytest

from benchmarks.scenarios.simulated import write_trl_log
from grpo_guard import guard_loop
from grpo_guard._core.findings_page import entries
from grpo_guard.cli.follow import changed_lines
from grpo_guard.detect.kinds import DOUBTFUL_GAIN
from grpo_guard.detect.registry import KINDS, has_entry
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.diagnosis import replay
from grpo_guard.probes import flaws
from grpo_guard.proof.build import build_pack
from grpo_guard.records import Finding
from grpo_guard.report.html import run_page
from grpo_guard.report.summary import FindingSummary
from tests.detect.support import run
from tests.manual.support import grpo_guard, page
from tests.release.loop import SimulatedLoop
from tests.support import ROOT

PAGE = page("findings.md")
# One has a name of its own, and one that of a built-in kind.
USERS_DETECTORS = {"mine": lambda steps: "Look at this.", "slowdown": lambda steps: "And at this."}


def test_the_entries_are_those_of_the_kinds_that_can_be_found():
    of_preflight = {value for name, value in vars(flaws).items() if name.isupper() and isinstance(value, str)}
    assert sorted(re.findall(r"^### (.*)", PAGE, re.M)) == sorted({*KINDS, DOUBTFUL_GAIN, *of_preflight})


def test_each_entry_has_a_symptom_causes_and_a_cure():
    assert {tuple(entry) for entry in entries().values()} == {("Symptom", "Causes", "Cure")}


def test_the_page_links_nowhere_since_its_copies_stand_alone():
    assert "](" not in PAGE


def test_the_code_that_the_page_names_exists():
    package = ROOT / "grpo_guard"
    paths = [path.as_posix() + "/" * path.is_dir() for path in package.rglob("*")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert [name for name in named if name != "grpo_guard/" and not any(p.endswith(f"/{name}") for p in paths)] == []


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder of a run that blew up, and has findings of a user's detectors too."""
    loop = SimulatedLoop(accident=50)
    reports = tmp_path_factory.mktemp("my reports")
    with guard_loop(loop, max_steps=80, reports_dir=reports, target_kl=0.05, detectors=USERS_DETECTORS) as guarded:
        loop.train(guarded, 80)
    assert {"kl_blowup", *USERS_DETECTORS} <= {finding.kind for finding in guarded.findings}
    return guarded.run_dir


@pytest.fixture(scope="module")
def pack(stopped, tmp_path_factory):
    return build_pack(stopped, tmp_path_factory.mktemp("packs") / "pack")


def opened_kinds(markdown, folder):
    """The kinds whose entries the links of a text lead to. Each link is followed."""
    kinds = set()
    for target, kind in re.findall(r"\]\(([^)]*findings\.md)#(\w+)\)", markdown):
        assert f"\n### {kind}\n" in (folder / unquote(target)).read_text(encoding="utf-8")
        kinds.add(kind)
    return kinds


def test_the_links_of_each_markdown_report_open_and_a_users_detector_has_none(stopped, pack):
    for report in (stopped / "report.md", stopped.parent / "latest.md", pack / "report.md"):
        text = report.read_text(encoding="utf-8")
        kinds = opened_kinds(text, report.parent)
        assert {"kl_blowup", "non_finite"} <= kinds
        assert kinds.isdisjoint(USERS_DETECTORS)
        post_mortem = text.split("## Post-mortem")[1].split("\n## ")[0]
        assert "kl_blowup" in opened_kinds(post_mortem, report.parent)


def test_the_html_page_holds_each_entry_that_it_links_to(stopped, pack):
    for html in (run_page(stopped), (pack / "report.html").read_text(encoding="utf-8")):
        linked = set(re.findall(r'href="#/run\?at=entry-(\w+)"', html))
        assert "kl_blowup" in linked <= set(re.findall(r'id="entry-(\w+)"', html))
        assert linked.isdisjoint(USERS_DETECTORS)
        assert entries()["kl_blowup"]["Symptom"] in html


def test_no_report_or_pack_says_where_the_manual_is_installed(stopped, pack):
    for path in (*stopped.parent.rglob("*.*"), *pack.rglob("*.*")):
        assert not path.is_file() or f"{ROOT.as_posix()}/docs".encode() not in path.read_bytes(), path


def printed_kinds(output):
    """The same as `opened_kinds`, for the addresses in a terminal."""
    kinds = set()
    for address in map(urlsplit, re.findall(r"file:\S+", output)):
        assert f"\n### {address.fragment}\n" in Path(url2pathname(address.path)).read_text(encoding="utf-8")
        kinds.add(address.fragment)
    return kinds


def test_the_commands_print_links_that_open(stopped, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    log = write_trl_log(tmp_path / "log", run(60, reward=0.0, noise=0.0, tied_share=1.0))
    assert "no_signal" in printed_kinds(grpo_guard(["grpo-guard", "diagnose", str(log)]).output)
    assert "no_signal" in printed_kinds("\n".join(changed_lines(None, replay(read_log(log), {}))))
    compared = printed_kinds(grpo_guard(["grpo-guard", "compare", str(log), str(stopped)]).output)
    assert {"no_signal", "kl_blowup"} <= compared
    assert compared.isdisjoint(USERS_DETECTORS)


def test_preflight_prints_links_that_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("raising.py").write_text("def reward(completions, **_):\n    raise KeyError('x')\n")
    Path("data.jsonl").write_text(json.dumps({"prompt": "2 + 2?", "answer": "4"}))
    result = grpo_guard(["grpo-guard", "preflight", "raising.py:reward", "--data", "data.jsonl"])
    assert "reward_error" in printed_kinds(result.output)


@pytest.mark.parametrize(("severity", "is_linked"), [("warning", True), ("critical", False)])
def test_a_doubtful_gain_is_linked_only_where_no_bad_verdict_hides_it(severity, is_linked):
    hack = Finding("reward_hacking", severity, 1, 9, "Cheats.", "", "strict")
    doubt = Finding("doubtful_gain", "info", 1, 9, "Reward rose.", "", "reward")
    assert ("doubtful_gain" in FindingSummary.of([hack, doubt]).kinds_with_entries) == is_linked


def test_a_kind_of_a_later_release_has_no_entry():
    assert not has_entry("not_invented_yet", "run")
