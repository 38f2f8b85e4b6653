import importlib
import inspect
import re
from dataclasses import fields

import pytest

from grpo_guard.detect import setting_names
from grpo_guard.detect.advice import either, setting_name
from grpo_guard.records import Setup
from tests.detect.support import FAULTS, follow, run

NAMED = sorted(setting_names.TRL)
FOREIGN = ("verl", "easyr1", "openrlhf", "prime-rl", "slime", "nemo-rl", "skyrl")
VERL = Setup("verl")


def trl(version=None, **settings):
    return Setup("trl", version, settings)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """Makes the set-up of a guarded run from a real GRPOConfig."""
    library = pytest.importorskip("trl")

    def setup(**arguments):
        config = library.GRPOConfig(str(tmp_path_factory.getbasetemp()), use_cpu=True, bf16=False, **arguments)
        return Setup("trl", library.__version__, config.to_dict())

    return setup


def test_every_name_given_for_the_installed_trl_is_one_of_its_arguments(configured):
    import trl as library

    known = {field.name for field in fields(library.GRPOConfig)} | set(
        inspect.signature(library.GRPOTrainer).parameters
    )
    by_version = trl(library.__version__, num_iterations=2)
    for setup in (by_version, configured(use_vllm=True, num_iterations=2)):
        offered = {setting_name(setup, name) for name in NAMED} - {None}
        assert len(offered) >= len(NAMED) - 3
        assert offered <= known
    assert setting_name(configured(), "no_such_setting") is None


@pytest.mark.parametrize(
    ("arguments", "has_effect"),
    [
        ({}, False),
        ({"gradient_accumulation_steps": 4}, False),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2, "num_iterations": 2}, False),
        ({"num_iterations": 2}, True),
        ({"steps_per_generation": 4}, True),
    ],
)
def test_the_clipping_bound_is_offered_only_where_a_round_serves_several_updates(configured, arguments, has_effect):
    assert (setting_name(configured(**arguments), "epsilon_high") is not None) == has_effect


def test_the_length_of_a_run_is_named_as_the_run_sets_it(configured):
    options = ("raise {max_steps}", "raise {num_train_epochs}")
    assert either(configured(max_steps=10), *options) == "Raise max_steps."
    assert either(configured(), *options) == "Raise num_train_epochs."


@pytest.mark.parametrize(
    ("setup", "option"),
    [
        (trl(), "raise {epsilon_high}"),
        (trl(num_iterations=2, loss_type="sapo"), "raise {epsilon_high}"),
        (Setup("verl", None, {"clips_updates": False}), "raise {epsilon_high}"),
        (trl(beta=0.0), "lower {beta}"),
        (trl(num_iterations=1), "lower {num_iterations}"),
        (trl(steps_per_generation=4, gradient_accumulation_steps=4), "lower {steps_per_generation}"),
        (trl(per_device_train_batch_size=1), "lower {per_device_train_batch_size}"),
        (trl(loss_type="dr_grpo"), 'set {loss_type}="dr_grpo"'),
        (trl(temperature=1.0), "set {temperature} to 1"),
        (trl(disable_dropout=True), "set {disable_dropout}=True"),
        (trl(bf16=True), "use {bf16} over fp16"),
        (trl(mask_truncated_completions=False), "turn off {mask_truncated_completions}"),
        (trl(mask_truncated_completions=False), "turn {mask_truncated_completions} off"),
        (trl(disable_dropout=True), "turn dropout off: set {disable_dropout}=True"),
        (trl(use_vllm=False), "set {vllm_importance_sampling_correction}=True"),
        (trl(use_vllm=True, vllm_mode="server"), "lower {vllm_gpu_memory_utilization}"),
        (trl("0.24.0", use_vllm=True), 'set {vllm_importance_sampling_mode}="token_truncate"'),
        (trl(reward_functions=["only"]), "change {reward_weights}"),
        (VERL, "set {mask_truncated_completions}=True"),
        (Setup("verl", "0.3.0.post1"), "raise {epsilon_high}"),
        (Setup("verl", None, {"predates_dapo": True}), 'set {loss_type}="dr_grpo"'),
        (Setup("verl", "0.6.0"), "set {vllm_importance_sampling_correction}=True"),
        (trl(trainer="AsyncGRPOTrainer"), "raise {beta}"),
        (trl(trainer="SDPOTrainer"), "set {vllm_importance_sampling_correction}=True"),
        (trl(), "lower {max_staleness}"),
        (Setup("prime-rl"), "raise {beta}"),
        (Setup("tinker"), "lower {max_grad_norm}"),
        (Setup("openrlhf", None, {"beta": 0.0}), "lower {beta}"),
        (Setup("loop"), 'set {loss_type}="dr_grpo"'),
        (Setup(), "raise {no_such_setting}"),
    ],
)
def test_an_option_that_would_change_nothing_is_left_out(setup, option):
    assert either(setup, option) == ""
    assert either(setup, option, "read the rollouts") == "Read the rollouts."


@pytest.mark.parametrize(
    ("setup", "option", "advice"),
    [
        (trl(beta=0.04), "raise {beta}", "Raise beta."),
        (trl(beta=0.0), "raise {beta}", "Set beta above 0."),
        (trl(beta=0.0), "if it lasts, raise {beta}", "If it lasts, set beta above 0."),
        (
            trl(mask_truncated_completions=True),
            "turn {mask_truncated_completions} off",
            "Turn mask_truncated_completions off.",
        ),
        (trl(max_grad_norm=0.0), "lower {max_grad_norm}", "Set max_grad_norm to 1.0."),
        (trl(loss_type="grpo"), 'set {loss_type}="dr_grpo"', 'Set loss_type="dr_grpo".'),
        (trl(clips_updates=True), "raise {epsilon_high}", "Raise epsilon_high."),
        (VERL, "raise {max_completion_length}", "Raise data.max_response_length."),
        (VERL, 'set {loss_type}="dr_grpo"', "Set actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm."),
        (Setup("verl", None, {"algorithm.use_kl_in_reward": True}), "raise {beta}", "Raise algorithm.kl_ctrl.kl_coef."),
        (
            Setup("verl", None, {"actor_rollout_ref.actor.use_kl_loss": False}),
            "raise {beta}",
            "Set actor_rollout_ref.actor.use_kl_loss=True.",
        ),
        (Setup("ms-swift"), "turn on {mask_truncated_completions}", "Turn on overlong_filter."),
        (Setup("verl", "0.7.1"), "lower {max_grad_norm}", "Lower actor_rollout_ref.actor.grad_clip."),
        (Setup("verl", "0.9.1"), "lower {max_grad_norm}", "Lower actor_rollout_ref.actor.optim.clip_grad."),
        (Setup("openrlhf", "0.8.10"), "raise {max_completion_length}", "Raise --generate_max_len."),
        (Setup("openrlhf", "0.10.1"), "raise {max_completion_length}", "Raise --max_new_tokens."),
        (Setup("openrlhf", "0.11.2"), "raise {max_completion_length}", "Raise --rollout.max_new_tokens."),
        (Setup("openrlhf"), "lower {learning_rate}", "Lower --actor.adam.lr (formerly --actor_learning_rate)."),
        (Setup("tinker", None, {"beta": 0.0}), "raise {beta}", "Set kl_penalty_coef above 0."),
        (Setup("slime"), "set {vllm_importance_sampling_correction}=True", "Set --use-tis."),
        (trl(trainer="AsyncGRPOTrainer"), "lower {max_staleness}", "Lower max_staleness."),
        (Setup("loop"), "lower {learning_rate}", "Lower learning_rate."),
        (Setup(), "set {temperature}=1.0", "Set the sampling temperature to 1.0."),
        (trl(), "look for a stray { in \\boxed{}", "Look for a stray { in \\boxed{}."),
    ],
)
def test_an_option_is_worded_for_the_trainer_and_its_settings(setup, option, advice):
    assert either(setup, option) == advice


@pytest.mark.parametrize(("module", "trainer"), [("trl", "AsyncGRPOTrainer"), ("trl.experimental.sdpo", "SDPOTrainer")])
@pytest.mark.filterwarnings("ignore")
def test_every_name_given_for_trls_other_trainers_is_one_of_their_arguments(module, trainer):
    pytest.importorskip("trl", minversion="1.20")
    library = importlib.import_module(module)
    config = getattr(library, trainer.replace("Trainer", "Config"))
    known = {field.name for field in fields(config)} | set(inspect.signature(getattr(library, trainer)).parameters)
    assert set(setting_names.vocabulary_of(trl(trainer=trainer)).names.values()) <= known


@pytest.mark.parametrize("framework", FOREIGN)
def test_no_advice_for_another_framework_names_what_only_trl_has(framework):
    setup = Setup(framework)
    only_trls = {name for name in NAMED if "_" in name} | {"is_trainable", "processed_logprobs", "GRPOConfig"}
    own_words = set(re.findall(r"\w+", " ".join(setting_names.vocabulary_of(setup).names.values())))
    broken = {"reward": 0.3, "grad_norm": 0.0, "tied_share": 0.3, "sampler_gap": 0.4, "truncated_share": 0.6}
    advice = []
    for steps in (run(60, **broken), run(230, **FAULTS["kl_blowup"][0])[170:]):
        _, changes = follow(steps, setup=setup, error="torch.OutOfMemoryError: CUDA out of memory.")
        advice += [finding.advice for finding in changes]
    words = set(re.findall(r"\w+", " ".join(advice)))
    assert setting_name(setup, "learning_rate") in " ".join(advice)
    assert words & (only_trls - own_words) == set()


def test_several_options_make_one_sentence():
    options = ("lower {learning_rate}", "raise {beta}", "raise {epsilon_high}", "raise {temperature}")
    assert either(trl(), *options) == "Lower learning_rate, raise beta, or raise temperature."


def test_a_setting_of_an_odd_type_in_a_foreign_log_is_taken_as_unknown():
    setup = trl("unknown", num_iterations="two", steps_per_generation=[1], reward_functions=3)
    assert either(setup, "lower {num_iterations}", "change {reward_weights}").count("_") == 2
