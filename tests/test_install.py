import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from tests.support import ROOT, latest, python, rows


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, source):
    """Install a copy of the checkout from a "wheel" or a "git" URL, and remove the copy. Returns site-packages."""
    copy, python = folder / "copy", folder / "venv/bin/python"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".venv", ".git", ".*cache", "outputs", "reports"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
        (target,) = copy.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            run("git", *command.split(), cwd=copy)
        target = f"git+{copy.as_uri()}"
    # The new environment borrows this one's libraries. A path in a .pth file brings no editable install with it.
    venv.create(folder / "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-build-isolation", "--no-deps", "--ignore-installed", "--no-compile")
    run(python, "-m", "pip", "install", *options, target, cwd=folder)
    shutil.rmtree(copy)
    assert run(python, "-c", "import grpo_guard; print(grpo_guard.__file__)", cwd=folder).startswith(str(packages))
    return packages


def installed_files(packages):
    paths = [path for name in ("grpo_guard", "sentinel") for path in (packages / name).rglob("*")]
    files = [path for path in paths if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(packages): path.read_bytes() for path in files}


def test_a_wheel_and_a_git_url_install_the_same_and_its_demo_learns_and_packs(tmp_path):
    packages = install(tmp_path / "wheel", "wheel")
    assert installed_files(install(tmp_path / "git", "git")) == installed_files(packages)
    assert metadata.version("grpo-guard") in run(tmp_path / "git/venv/bin/grpo-guard", "--version", cwd=tmp_path)

    home, bin_ = tmp_path / "home", tmp_path / "wheel/venv/bin"
    home.mkdir()
    *_, report, pack = run("env", "HF_HUB_OFFLINE=1", bin_ / "grpo-guard", "demo", cwd=home).splitlines()
    assert report.split() == ["Report:", "reports/latest.md"]
    assert latest(home / "reports").startswith("# Verdict: healthy\n")
    start, end = map(float, re.search(r"\nreward +\S+ +([\d.]+) +([\d.]+)\n", latest(home / "reports")).groups())
    assert end > 2 * start
    assert run(bin_ / "grpo-guard", "verify", pack.split()[-1], cwd=home).startswith("OK")

    (home / "tied.jsonl").write_text('{"reward": 0.3, "frac_reward_zero_std": 1}\n' * 30)
    diagnosis = run(bin_ / "grpo-guard", "diagnose", "tied.jsonl", cwd=home)
    entries = Path(re.search(r"file://(\S+)#no_signal", diagnosis)[1])
    assert entries.is_relative_to(packages)
    assert "### no_signal" in entries.read_text(encoding="utf-8")


def test_importing_loads_no_training_library():
    script = """
import sys, sentinel
assert "grpo_guard" not in sys.modules
from grpo_guard import RolloutAuditSampler, TrainingMonitor, attach_histories, cli
print({"torch", "transformers", "trl", "matplotlib"} & set(sys.modules))
sys.modules["trl"] = None
from grpo_guard import guard
"""
    result = python("-c", script)
    assert result.stdout == "set()\n"
    assert 'guard needs trl. In a grpo-guard checkout: pip install ".[train]"' in result.stderr


def test_another_sentinel_package_is_named(tmp_path):
    (tmp_path / "sentinel.py").touch()
    assert "another one shadows it" in python("-c", "import grpo_guard", cwd=tmp_path).stderr


def test_without_a_gpu_the_bootstrap_asks_for_nothing_but_a_cpu_torch(tmp_path, monkeypatch):
    script, commands = runpy.run_path(str(ROOT / "scripts" / "bootstrap.py")), []

    def pip_without_torch(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, returncode=0 if "--version" in command else 1)

    monkeypatch.setattr(subprocess, "run", pip_without_torch)
    monkeypatch.setattr(venv, "create", lambda *args, **kwargs: None)
    monkeypatch.setattr(sys, "platform", "linux")
    script["install"]("train")
    installs = [command[-1] for command in commands if "install" in command]
    assert [target.endswith("+cpu") for target in installs] == [True, True, False]
    assert installs[-1].endswith("[train]")


def test_the_example_trains_a_pretrained_model(tmp_path):
    result = python(ROOT / "examples" / "arithmetic_lora.py", "--steps", "2", cwd=tmp_path, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    run_dir = Path(result.stdout.split()[-1])
    assert [set(row["rewards"]) for row in rows(run_dir / "steps.jsonl")] == [{"correct", "number_only"}] * 2
    assert "Answer with the number only" in latest(tmp_path / "reports")
    assert "Faults" not in latest(tmp_path / "reports")
