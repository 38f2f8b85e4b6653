"""A program written against release 0.1 keeps working: every name, argument, setting and flag is still there."""

import pytest
import typer
from typer.testing import CliRunner

from grpo_guard import cli, diagnose, guard_loop
from tests.release import interface
from tests.release.loop import SimulatedLoop
from tests.support import ROOT, document

FIXTURES = ROOT / "tests/fixtures/release-0.1"
RELEASED = document(FIXTURES / "interface.json")
SCENARIOS = ("healthy", "kl-blowup", "entropy-collapse", "nan-reward", "no-signal", "reward-hack", "oversight")


def assert_same_calls_work(released, now):
    by_name = {parameter["name"]: parameter for parameter in now}
    for position, parameter in enumerate(released):
        if parameter["name"] == "keep_text":  # its new default is among the notes on upgrading
            parameter = parameter | {"default": "None"}
        assert by_name.get(parameter["name"]) == parameter
        if "POSITIONAL" in parameter["kind"]:
            assert now[position] == parameter
    for parameter in now:
        assert parameter in released or "default" in parameter or parameter["kind"].startswith("VAR_")


def assert_still_offers(released, now):
    assert now.get("value") == released.get("value")
    if "parameters" in released:
        assert_same_calls_work(released["parameters"], now["parameters"])
    for name, member in released.get("members", {}).items():
        assert name in now["members"]
        assert_still_offers(member, now["members"][name])


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_takes_the_same_arguments(name):
    assert_still_offers(RELEASED["names"][name], interface.describe(interface.find(name)))


def test_what_the_released_functions_return_has_the_same_members(tmp_path, make_trainer):
    from grpo_guard import guard

    steps = []
    loop = SimulatedLoop()
    with guard_loop(loop, max_steps=40, reports_dir=tmp_path, detectors={"own": steps.extend}) as run:
        loop.train(run, 40)
    returned = {
        "handle": guard(make_trainer()),
        "loop run": run,
        "diagnosis": diagnose(tmp_path),
        "finding": run.findings[0],
        "step": steps[0],
    }
    for name, members in RELEASED["returned"].items():
        assert_still_offers({"members": members}, interface.describe_class(type(returned[name])))


@pytest.mark.parametrize("kind", RELEASED["detectors"])
def test_a_released_detector_can_be_tuned_muted_and_stopped_on(kind, tmp_path):
    released = RELEASED["detectors"][kind]
    run = next(FIXTURES.glob("loop/reports/run-*"))
    untuned = diagnose(run, detectors={kind: True}).findings
    assert diagnose(run, detectors={kind: released["settings"]}).findings == untuned
    assert kind not in {finding.kind for finding in diagnose(run, detectors={kind: False}).findings}
    stop_on = [kind if released["can_be_critical"] else f"{kind}:warning"]
    with guard_loop(SimulatedLoop(), max_steps=1, reports_dir=tmp_path, stop_on=stop_on) as guarded:
        assert guarded.status == "running"


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_takes_the_same_flags(name):
    released, now = RELEASED["commands"][name], interface.commands()[name]
    assert now["arguments"] == released["arguments"]
    for flag, option in now["options"].items():
        assert flag in released["options"] or not option["required"]
    assert {flag: now["options"].get(flag) for flag in released["options"]} == released["options"]


def test_the_command_line_is_a_typer_app_that_offers_the_released_scenarios():
    assert isinstance(cli.app, typer.Typer)
    refusal = CliRunner().invoke(cli.app, ["demo", "--scenario", "none-of-them"], env={"COLUMNS": "300"})
    assert [name for name in SCENARIOS if name not in refusal.output] == []
