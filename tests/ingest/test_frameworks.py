from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import pytest

from grpo_guard import diagnose
from grpo_guard.ingest.log import read_log
from tests.ingest import framework_logs as logs
from tests.ingest.framework_logs import LOGGED, PLANNED, Truth, sound_run

FIELDS = {field.name for field in fields(Truth)}
GAPS = {"sampler_gap", "sampler_probability_gap", "sampler_kl"}


@dataclass(frozen=True)
class Case:
    """A kind of log, and what it holds. No other name of it may be taken for the fields in `lacks`."""

    write: Callable
    framework: str
    lacks: str
    gaps: str = ""
    first_step: int = 1
    states_its_plan: bool = True

    @property
    def holds(self):
        return (FIELDS - GAPS - set(self.lacks.split())) | set(self.gaps.split())

    def file(self, folder, run):
        content = self.write(run)
        if not isinstance(content, str):
            logs.write_events(folder, content)
            return folder
        (folder / "log").write_text(content, encoding="utf-8")
        return folder / "log"


VERLS_GAPS = "sampler_probability_gap sampler_kl"
BARE = "tied_share beta clip_ratio kl truncated_share"
CASES = [
    Case(logs.verl_console, "verl", "tied_share", VERLS_GAPS),
    Case(logs.verl_file, "verl", "tied_share", VERLS_GAPS, states_its_plan=False),
    Case(logs.verl_kl_in_reward, "verl", "tied_share", VERLS_GAPS),
    Case(logs.tiny_zero_console, "verl", "tied_share learning_rate"),
    Case(logs.verl_agent_console, "verl", "tied_share", VERLS_GAPS),
    Case(logs.rllm_console, "verl", "", VERLS_GAPS),
    Case(logs.easyr1_file, "easyr1", "tied_share", states_its_plan=False),
    Case(logs.easyr1_console, "easyr1", "tied_share", states_its_plan=False),
    Case(logs.openrlhf_console, "openrlhf", "tied_share beta", "sampler_kl", states_its_plan=False),
    Case(logs.openrlhf_events, "openrlhf", "tied_share beta", "sampler_kl", states_its_plan=False),
    Case(logs.ms_swift_file, "ms-swift", "beta step_seconds", "sampler_kl"),
    Case(logs.trl_cispo_state, "trl", "beta step_seconds"),
    Case(logs.trl_async_state, "trl", "beta kl held_out", "sampler_gap"),
    Case(logs.trl_early_async_state, "trl", "beta kl held_out tied_share step_seconds", "sampler_kl"),
    Case(logs.trl_sdpo_state, "trl", "beta kl held_out entropy clip_ratio step_seconds"),
    Case(logs.tinker_file, "tinker", "beta truncated_share clip_ratio grad_norm loss", "sampler_kl", 0),
    Case(logs.tinker_console, "tinker", "beta truncated_share clip_ratio grad_norm loss", "sampler_kl", 0),
    Case(logs.prime_rl_export, "prime-rl", "beta kl clip_ratio step_seconds", "sampler_kl", 0, False),
    Case(logs.prime_rl_file, "prime-rl", "beta kl clip_ratio step_seconds", "sampler_kl", 0, False),
    Case(logs.prime_rl_console, "prime-rl", f"{BARE} length step_seconds", "sampler_kl", 0, False),
    Case(logs.slime_console, "slime", "tied_share beta step_seconds", "sampler_gap", 0, False),
    Case(logs.slime_console_with_two_updates, "slime", "tied_share beta step_seconds", "sampler_gap", 0, False),
    Case(logs.nemo_rl_events, "nemo-rl", "tied_share beta clip_ratio", "sampler_kl", states_its_plan=False),
    Case(logs.nemo_rl_console, "nemo-rl", f"{BARE} entropy grad_norm learning_rate", "sampler_kl"),
    Case(logs.nemo_rl_console_of_two_epochs, "nemo-rl", f"{BARE} entropy grad_norm learning_rate", "sampler_kl"),
    Case(logs.skyrl_console, "skyrl", "tied_share beta truncated_share learning_rate step_seconds", "", 1, False),
]
BY_WRITER = {case.write: case for case in CASES}


def cases(holding=()):
    chosen = [case for case in CASES if set(holding) <= case.holds]
    return pytest.mark.parametrize("case", chosen, ids=[case.write.__name__ for case in chosen])


def problems(diagnosis):
    return {finding.kind: finding for finding in diagnosis.findings if finding.severity != "info"}


@cases()
def test_each_metric_is_read_from_its_own_name_and_from_no_other(case, tmp_path):
    run = sound_run()
    log = read_log(case.file(tmp_path, run))
    rows = list(log.steps())

    assert log.setup.framework == case.framework
    assert [row.step for row in rows] == list(range(case.first_step, case.first_step + LOGGED))
    assert log.planned_steps == (PLANNED if case.states_its_plan else None)
    for name in sorted(case.holds):
        expected = [getattr(truth, name) for truth in run]
        assert [getattr(row, name) for row in rows] == pytest.approx(expected), name
    # ms-swift's time a step is worked out from its clock.
    for name in sorted(FIELDS - case.holds - {"step_seconds"}):
        assert {getattr(row, name) for row in rows} == {None}, name


@cases()
def test_a_run_that_learns_is_healthy(case, tmp_path):
    diagnosis = diagnose(case.file(tmp_path, sound_run()))
    assert (diagnosis.verdict, problems(diagnosis)) == ("healthy", {})


@pytest.mark.parametrize(
    ("write", "functions"),
    [
        (logs.easyr1_file, {"accuracy", "format"}),
        (logs.ms_swift_file, {"MathAccuracy"}),
        (logs.trl_async_state, {"acc"}),
        (logs.trl_sdpo_state, {"acc"}),
        (logs.verl_console, set()),
        (logs.prime_rl_export, set()),
        (logs.slime_console, set()),
        (logs.skyrl_console, set()),
    ],
)
def test_only_reward_functions_are_taken_for_reward_functions(write, functions, tmp_path):
    log = read_log(BY_WRITER[write].file(tmp_path, sound_run()))
    assert {name for row in log.steps() for name in row.rewards} == functions


@cases(holding=["entropy"])
def test_an_entropy_collapse_is_seen(case, tmp_path):
    run = sound_run(reward=0.3, held_out=None)
    run[30:] = [replace(truth, entropy=0.002) for truth in run[30:]]
    assert "entropy_collapse" in problems(diagnose(case.file(tmp_path, run)))


@cases(holding=["tied_share"])
def test_groups_that_nearly_all_tie_are_seen(case, tmp_path):
    finding = problems(diagnose(case.file(tmp_path, sound_run(tied_share=62 / 64))))["no_signal"]
    assert finding.numbers["share"] == pytest.approx(62 / 64)


@pytest.mark.parametrize("write", [logs.verl_console, logs.openrlhf_console, logs.nemo_rl_events])
def test_a_kl_of_zero_throughout_was_not_computed(write, tmp_path):
    assert "kl_blowup" in diagnose(BY_WRITER[write].file(tmp_path, sound_run(kl=0.0))).not_checked


@pytest.mark.parametrize(("gap", "is_found"), [(0.008, False), (0.02, True)])
def test_a_lasting_gap_above_a_hundredth_in_verls_probabilities_is_a_mismatch(gap, is_found, tmp_path):
    found = problems(diagnose(BY_WRITER[logs.verl_file].file(tmp_path, sound_run(sampler_probability_gap=gap))))
    assert ("sampler_mismatch" in found) == is_found


@cases(holding=["sampler_kl"])
def test_a_large_kl_to_the_sampler_is_a_mismatch_and_no_drift_from_the_reference(case, tmp_path):
    found = problems(diagnose(case.file(tmp_path, sound_run(sampler_kl=0.3))))
    assert set(found) == {"sampler_mismatch"}
    assert found["sampler_mismatch"].numbers["sampler_kl_now"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("write", "setting"),
    [
        (logs.verl_file, "data.max_response_length"),
        (logs.easyr1_file, "data.max_response_length"),
        (logs.openrlhf_console, "--generate_max_len"),
        (logs.ms_swift_file, "max_completion_length"),
        (logs.trl_async_state, "max_completion_length"),
        (logs.prime_rl_export, "sampling.max_tokens"),
        (logs.slime_console, "--rollout-max-response-len"),
        (logs.nemo_rl_events, "policy.generation.max_new_tokens"),
    ],
)
def test_advice_on_cut_off_completions_names_the_frameworks_limit(write, setting, tmp_path):
    diagnosis = diagnose(BY_WRITER[write].file(tmp_path, sound_run(truncated_share=0.75)))
    assert setting in problems(diagnosis)["truncation"].advice


@pytest.mark.parametrize(
    ("write", "setting"),
    [
        (logs.rllm_console, "actor_rollout_ref.rollout.n"),
        (logs.tinker_file, "group_size"),
        (logs.prime_rl_file, "orchestrator.rollouts_per_example"),
        (logs.trl_sdpo_state, "num_generations"),
    ],
)
def test_advice_on_tied_groups_names_the_frameworks_group_size(write, setting, tmp_path):
    diagnosis = diagnose(BY_WRITER[write].file(tmp_path, sound_run(tied_share=62 / 64)))
    assert setting in problems(diagnosis)["no_signal"].advice


@pytest.mark.parametrize(
    ("write", "trainer"),
    [
        (logs.trl_async_state, "AsyncGRPOTrainer"),
        (logs.trl_early_async_state, "AsyncGRPOTrainer"),
        (logs.trl_sdpo_state, "SDPOTrainer"),
    ],
)
def test_trls_other_trainers_are_told_apart_since_they_lack_some_settings(write, trainer, tmp_path):
    assert read_log(BY_WRITER[write].file(tmp_path, sound_run())).setup.settings["trainer"] == trainer
