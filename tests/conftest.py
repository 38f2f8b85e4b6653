import gc
import os
from importlib import metadata

import pytest
from hypothesis import settings

from tests.cheap_analysis import analyse_cheaply

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# A real analysis process and its plots add seconds to each guarded run. These tests make many runs about other things,
# so they draw none, and use the thread that stands in where no process can start. All others, and all that launch a
# script, have the real process.
ON_A_THREAD = (
    "adapters/loop/",
    "adapters/trl/test_branches.py",
    "adapters/trl/test_capture.py",
    "adapters/trl/test_causes.py",
    "adapters/trl/test_checks.py",
    "adapters/trl/test_commands.py",
    "adapters/trl/test_diagnosis.py",
    "adapters/trl/test_dumps.py",
    "adapters/trl/test_interventions.py",
    "adapters/trl/test_other_trainers.py",
    "adapters/trl/test_preflight.py",
    "adapters/trl/test_resume.py",
    "adapters/trl/test_rloo.py",
    "adapters/trl/test_step_metrics.py",
    "adapters/trl/test_swift.py",
    "adapters/trl/test_unsloth.py",
    "adapters/trl/test_vllm.py",
    "behaviors/test_learning_section.py",
    "callbacks/",
    "cli/test_rescore.py",
    "demo/test_oversight.py",
    "manual/",
    "pipeline/test_replay.py",
    "pipeline/test_reviews.py",
    "proof/test_held_out.py",
    "release/test_interface.py",
    "release/test_resume.py",
    "sinks/",
)


def pytest_configure():
    """scripts/test_trl_versions.py says which TRL it means to test."""
    if (expected := os.environ.get("EXPECTED_TRL")) and metadata.version("trl") != expected:
        raise pytest.UsageError(f"These tests were meant for TRL {expected}, but found {metadata.version('trl')}.")


@pytest.fixture(scope="module", autouse=True)
def analysis_on_a_thread(request):
    if not request.path.relative_to(request.config.rootpath / "tests").as_posix().startswith(ON_A_THREAD):
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        analyse_cheaply(patch)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from grpo_guard.demo.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def make_trainer(tiny_model, tmp_path, monkeypatch):
    """Builds real trainers, with the test's own folder as the working directory."""
    from grpo_guard.demo.tiny import build_trainer

    monkeypatch.chdir(tmp_path)

    def make(*, rewards=None, callbacks=(), arguments=None, **settings):
        settings = {"max_steps": 6, "logging_steps": 1, **settings}
        arguments = {"callbacks": list(callbacks), **(arguments or {})}
        return build_trainer(tiny_model, tmp_path / "out", rewards=rewards, trainer_arguments=arguments, **settings)

    return make


@pytest.fixture(scope="module", autouse=True)
def few_collections():
    """With torch and every test loaded, each full collection walks millions of objects that will never be garbage."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
