#!/usr/bin/env python3
"""Runs the adapter's tests on other versions of TRL, and on DeepSpeed, Unsloth and ms-swift.

Use a Python that has grpo-guard[train,dev]. Each stack gets an environment that holds only what differs, and finds
the rest, torch included, in this one. Arguments that are not listed here go to pytest.
"""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Each TRL with libraries of its own time, oldest first. "installed" is this environment as it is.
STACKS = {
    "0.22.2": ("trl==0.22.2", "transformers==4.56.2", "accelerate==1.10.1", "peft==0.17.1", "datasets==4.3.0"),
    "0.24.0": ("trl==0.24.0", "transformers==4.57.6", "accelerate==1.11.0", "peft==0.18.0", "datasets==4.3.0"),
    "0.29.1": (
        "trl==0.29.1",
        "transformers==5.3.0",
        "accelerate==1.13.0",
        "peft==0.18.1",
        "datasets==4.7.0",
        "kernels<0.13",
        "jmespath",
    ),
    "installed": (),
    "deepspeed": ("deepspeed==0.20.3",),
    "deepspeed-0.19": ("deepspeed==0.19.6",),
    "unsloth": (
        *("trl==1.15.0", "transformers==5.17.0", "datasets<5", "huggingface_hub<2", "triton", "bitsandbytes"),
        *("sentencepiece", "tyro", "wheel", "einops", "json5", "structlog", "nest-asyncio", "hf_transfer"),
    ),
    "ms-swift": ("ms-swift==4.6.0", "trl==0.29.1"),
}
OLDEST = next(iter(STACKS))
# Installed without what they ask for, which would bring a CUDA build of torch. The stack has what they import.
WITHOUT_DEPENDENCIES = {"unsloth": ("unsloth==2026.10.9", "unsloth_zoo==2026.10.9")}
OWN_TESTS = {
    "deepspeed": ("tests/adapters/trl/test_sharded.py", "-k", "deepspeed"),
    "deepspeed-0.19": ("tests/adapters/trl/test_sharded.py", "-k", "deepspeed"),
    "unsloth": (
        "-p",
        "tests.adapters.trl.stacks",
        "tests/adapters/test_contract.py",
        "tests/adapters/trl/test_unsloth.py",
    ),
    "ms-swift": ("tests/adapters/test_contract.py", "tests/adapters/trl/test_swift.py"),
}
FULL = (
    "test_contract.py",
    "trl/test_capture.py",
    "trl/test_interventions.py",
    "trl/test_lifecycle.py",
    "trl/test_other_trainers.py",
    "trl/test_preflight.py",
    "trl/test_ranks.py",
    "trl/test_resume.py",
    "trl/test_rloo.py",
    "trl/test_rollout_kinds.py",
    "trl/test_stored_text.py",
)
# One test for each private name and each way of acting, and none that starts a process.
QUICK = (
    "test_contract.py::test_the_steered_beta_is_the_one_in_the_loss[trl]",
    "test_contract.py::test_a_non_finite_update_reaches_neither_weights_nor_optimizer[trl]",
    "test_contract.py::test_no_secret_reaches_the_reports_folder[trl]",
    "trl/test_capture.py::test_the_guard_changes_nothing_and_agrees_with_trl[lora]",
    "trl/test_capture.py::test_the_guard_changes_nothing_and_agrees_with_trl[iterations]",
    "trl/test_capture.py::test_the_guard_changes_nothing_and_agrees_with_trl[none rewards]",
    "trl/test_capture.py::test_every_rollout_is_captured_in_its_group",
    "trl/test_capture.py::test_evaluation_rounds_are_kept_apart",
    "trl/test_interventions.py::test_the_veto_holds_with_accumulation_weight_decay_and_no_clipping",
    "trl/test_interventions.py::test_a_blow_up_is_stopped_and_its_post_mortem_leads_back_to_a_good_run",
    "trl/test_interventions.py::test_a_rollback_restores_the_good_state_at_half_the_learning_rate[buffered rollouts]",
    "trl/test_other_trainers.py::test_a_generated_copy_of_the_trainer_is_guarded_like_the_original",
    "trl/test_other_trainers.py::test_between_logs_what_only_the_log_gives_is_unknown",
    "trl/test_preflight.py::test_training_after_it_is_bit_identical[a reward with memory]",
    "trl/test_preflight.py::test_a_short_limit_is_the_cause_and_the_limit_that_it_gives_fits",
    "trl/test_rloo.py::test_the_rewards_leave_out_the_kl_term_and_the_advantages_are_the_trainers",
    "trl/test_rollout_kinds.py",
    "trl/test_stored_text.py::test_stored_text_is_masked_and_is_what_the_reward_step_saw",
)


def layered_python(folder: Path, requirements: tuple[str, ...], bare: tuple[str, ...] = ()) -> Path:
    """Make an environment on top of this one, and return its Python. `bare` is installed without its dependencies.

    pip leaves packages outside an environment alone, and counts those that fit as installed.
    """
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(vars={"base": folder, "platbase": folder})
    layers = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    Path(paths["purelib"], "base.pth").write_text(layers, encoding="utf-8")
    python = Path(paths["scripts"], "python.exe" if os.name == "nt" else "python")
    # Compiling only what gets imported saves most of the install's time.
    options = ("--quiet", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check")
    subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
    if bare:
        subprocess.run([python, "-m", "pip", "install", *options, "--no-deps", *bare], check=True)
    return python


def tests_for(stack: str, *, quick: bool) -> list[str]:
    """The arguments that make pytest run a stack's tests."""
    if stack in OWN_TESTS:
        return list(OWN_TESTS[stack])
    names = QUICK if quick else FULL
    return [f"tests/adapters/{name}" for name in names]


def passes(stack: str, environments: Path, pytest_arguments: list[str]) -> bool:
    """Install a stack, and return whether pytest passes on it."""
    requirements = STACKS[stack]
    python = Path(sys.executable)
    if requirements:
        folder = environments.absolute() / f"trl-{stack}"
        python = layered_python(folder, requirements, WITHOUT_DEPENDENCIES.get(stack, ()))
    variables = os.environ | {
        "EXPECTED_TRL": stack if f"trl=={stack}" in requirements else "",
        "TESTED_STACK": stack,
        "PATH": os.pathsep.join((str(python.parent), os.environ.get("PATH", ""))),
        # A plugin that a newer library declares may not exist in the older one that now hides it.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return subprocess.call([python, "-m", "pytest", "-p", "xdist", *pytest_arguments], cwd=ROOT, env=variables) == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stack", action="append", choices=["oldest", *STACKS], help="default: all; can be repeated")
    parser.add_argument("--quick", action="store_true", help="only the tests that lean most on TRL's private names")
    parser.add_argument("--environments", type=Path, default=Path(sys.prefix, "trl-versions"), help="their folder")
    chosen, others = parser.parse_known_args()
    results = {}
    for name in chosen.stack or STACKS:
        stack = OLDEST if name == "oldest" else name
        print(f"Stack {stack}", flush=True)
        began = time.monotonic()
        arguments = [*tests_for(stack, quick=chosen.quick), *others]
        try:
            outcome = "passed" if passes(stack, chosen.environments, arguments) else "FAILED"
        except subprocess.CalledProcessError:
            outcome = "NOT INSTALLED"
        results[stack] = (outcome, time.monotonic() - began)
    for stack, (outcome, seconds) in results.items():
        print(f"{stack}: {outcome} in {seconds:.0f} s")
    return int(any(outcome != "passed" for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
