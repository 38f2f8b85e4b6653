import importlib
import inspect
import re
import shlex

import pytest
from typer.testing import CliRunner

import grpo_guard
from grpo_guard import GRPOStabilityCallback, diagnose, guard
from grpo_guard.cli import app
from grpo_guard.detect.registry import DETECTORS
from grpo_guard.ingest import formats
from tests.support import ROOT, rows

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "reports/sample/report.md"]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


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


def test_every_keyword_is_documented():
    for function, name in ((guard, "settings.md"), (GRPOStabilityCallback, "classes.md")):
        for keyword in list(inspect.signature(function).parameters)[1:]:
            assert f"`{keyword}`" in page(name)


def test_the_examples_of_searching_run(make_trainer):
    def strict_grader(completions, **_):
        return [0.0] * len(completions)

    trainer = make_trainer(max_steps=2)
    guard(trainer, checks=[strict_grader])
    trainer.train()
    commands = re.search(r"```bash\n(.*?)```", page("rollouts.md"), re.S)[1].splitlines()
    assert [CliRunner().invoke(app, shlex.split(line, comments=True)[1:]).exit_code for line in commands] == [0] * 4
    names = {}
    exec(re.search(r"```python\n(.*?)```", page("rollouts.md"), re.S)[1], names)
    assert 0 < len(names["frame"]) <= 64


def test_the_example_of_the_three_classes_runs(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=2)
    exec(re.search(r"```python\n(.*?)```", page("classes.md"), re.S)[1], {"trainer": trainer})
    trainer.train()
    assert len(rows(tmp_path / "outputs/monitoring/training_stability.jsonl")) == 2
    assert (tmp_path / "outputs/audit/batch_0001.json").exists()


def test_every_path_and_name_on_the_architecture_page_exists():
    text = page("architecture.md")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    assert len(paths) > 60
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
