import importlib
import inspect
import re

import pytest
from typer.main import get_command

import grpo_guard
from grpo_guard import GRPOStabilityCallback, diagnose, guard
from grpo_guard.cli import app
from grpo_guard.detect.registry import DETECTORS
from grpo_guard.ingest import formats
from tests.manual.support import blocks, page
from tests.manual.support import grpo_guard as run_command
from tests.support import ROOT

MANUAL = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
PAGES = [*MANUAL, ROOT / "reports/sample/report.md"]


def test_every_link_in_the_docs_leads_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", (path.parent / target if target else path).read_text(encoding="utf-8"), re.M
                )
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    f"{path.name}: {anchor}"
                )


def test_the_readme_leads_to_every_page():
    readme = page("../README.md")
    assert [path.name for path in MANUAL[1:] if f"({path.relative_to(ROOT).as_posix()})" not in readme] == []


def test_every_page_that_the_code_names_exists():
    named = set()
    for folder in ("grpo_guard", "sentinel", "scripts", "benchmarks", "examples"):
        for path in (ROOT / folder).rglob("*.py"):
            named.update(re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(encoding="utf-8")))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_page_with_an_example_is_read_by_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for path in MANUAL[1:]:
        name = path.relative_to(ROOT / "docs").as_posix()
        if blocks(name, "bash") or blocks(name, "python"):
            assert f'{name}"' in tests, name


@pytest.mark.parametrize(("function", "name"), [(guard, "python.md"), (GRPOStabilityCallback, "callbacks.md")])
def test_the_reference_has_a_row_for_every_keyword(function, name):
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", page(f"reference/{name}"), re.M))
    keywords = list(inspect.signature(function).parameters)[1:]
    assert [keyword for keyword in keywords if f"`{keyword}`" not in first_cells] == []


def test_the_reference_lists_the_options_that_each_command_has():
    reference = page("reference/commands.md")
    shared = {"--map", "--run", "--reward-range", "--mute", "--set"}  # they stand below the table
    for name, command in get_command(app).commands.items():
        row = re.search(rf"^\| \[?`{name}`.*", reference, re.M)[0]
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert set(re.findall(r"`(--[\w-]+)`", row)) - shared == options - shared, name


def test_the_command_prints_its_version():
    assert run_command(["grpo-guard", "--version"]).output == f"grpo-guard {grpo_guard.__version__}\n"


def test_every_path_and_name_on_the_architecture_page_exists():
    text = page("architecture.md")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / "grpo_guard" / path).exists() and not (ROOT / path).exists()] == []
    homes = re.findall(r"`(\w+)`\s+in\s+`([\w/]+)\.py`", text)
    assert len(homes) > 20
    for name, path in homes:
        assert hasattr(importlib.import_module("grpo_guard." + path.replace("/", ".")), name), (name, path)


def test_the_architecture_page_lists_the_layers_that_are_enforced():
    enforced = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    table = page("architecture.md").split("| layer | job |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert ["__main__", *listed] == re.findall(r"\w+", enforced)


def test_the_detector_and_the_reader_on_the_architecture_page_work_with_one_line_each(tmp_path, monkeypatch):
    detector, reader, _ = re.findall(r"```python\n(.*?)```", page("architecture.md"), re.S)
    mine = {"__name__": "builtins"}
    exec(detector + reader.replace('"reward_mean": reward', '"reward_mean": reward, "learning_rate": 1e-12'), mine)
    monkeypatch.setitem(DETECTORS, "tiny_learning_rate", mine["TinyLearningRate"])
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, formats.Format(mine["recognises"], mine["read"])])
    (tmp_path / "log").write_text("MINE\n" + "".join(f"{step}>0.5\n" for step in range(1, 11)))
    diagnosis = diagnose(tmp_path / "log")
    assert (diagnosis.format, diagnosis.rows) == ("mine", 10)
    assert [finding.numbers for finding in diagnosis.findings] == [{"learning_rate_peak": 1e-12}]


@pytest.mark.parametrize("name", grpo_guard.__all__)
def test_a_public_function_or_class_documents_each_of_its_arguments(name):
    public = getattr(grpo_guard, name)
    documented = set(re.findall(r"^ +\*{0,2}(\w+):", inspect.getdoc(public), re.M))
    assert set(inspect.signature(public).parameters) - documented == set()
