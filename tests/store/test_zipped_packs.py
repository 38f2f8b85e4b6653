"""A pack's zip is read as its folder is, by everything that reads a run."""

import shutil
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from grpo_guard import diagnose, load_rollouts, prompt_filter
from grpo_guard.cli import app
from grpo_guard.store import zipped_packs
from tests.support import ROOT

PACK = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return shutil.make_archive(tmp_path_factory.mktemp("zipped") / "sent", "zip", PACK.parent, PACK.name)


def cli(command, path, *options):
    return CliRunner().invoke(app, [command, str(path), *options])


@pytest.mark.parametrize(
    "arguments",
    [
        ("diagnose", "--json"),
        ("explain",),
        ("rollouts", "--json", "--steps", "1"),
        ("prompts",),
        ("review", "--summary"),
        ("watch",),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_says_the_same_of_a_zip_as_of_its_folder(archive, arguments):
    command, *options = arguments
    of_folder, of_zip = cli(command, PACK, *options), cli(command, archive, *options)
    assert of_zip.output == of_folder.output.replace(str(PACK / "records"), archive)
    assert of_zip.exit_code == of_folder.exit_code


def test_compare_and_rescore_take_a_zip(archive, tmp_path):
    assert cli("compare", archive, str(PACK)).output.count("diverged") >= 2
    (tmp_path / "mended.py").write_text("def short(completions, **kwargs): return [len(c) < 9 for c in completions]")
    assert "Scored 34 of 144 rollouts" in cli("rescore", archive, f"{tmp_path / 'mended.py'}:short").output


def test_python_takes_a_zip(archive):
    assert diagnose(archive) == diagnose(PACK)
    assert load_rollouts(archive).num_rows == 144
    assert prompt_filter(archive, drop="teaches") == prompt_filter(PACK, drop="teaches")


@pytest.mark.parametrize("command", ["review", "import", "proof"])
def test_nothing_is_written_into_the_temporary_copy_of_a_zip(archive, command):
    result = cli(command, archive)
    assert result.exit_code == 2
    assert archive in result.output


def test_a_zip_that_cannot_be_read_is_refused_with_the_cause(archive, tmp_path, monkeypatch):
    cut = tmp_path / "cut.zip"
    cut.write_bytes(Path(archive).read_bytes()[:1000])
    assert "cannot be opened as a zip" in cli("diagnose", cut).output

    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as other:
        other.writestr("train.log", "step 1 reward 0.5")
    assert "Unpack it" in cli("diagnose", tmp_path / "logs.zip").output

    monkeypatch.setattr(zipped_packs, "MAX_MEBIBYTES", 0.01)
    assert "unzip it and give its folder" in cli("diagnose", shutil.copy(archive, tmp_path / "large.zip")).output
