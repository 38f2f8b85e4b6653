from dataclasses import replace

import numpy as np
import pytest

from grpo_guard import diagnose
from grpo_guard.detect.verdict import open_findings, verdict_of
from grpo_guard.records import Group, Rollout, Round, Setup, StepMetrics
from tests.detect.support import follow, named, run, switch
from tests.support import rows, shared

MEASURED = {"tensors": 20, "trainable_tensors": 20, "layer_dropout": 0.0, "beta": 0.04}
SET_UP_KINDS = {
    *("frozen_weights", "lost_updates", "wrong_reference", "identical_rollouts", "eos_mismatch", "zero_gradient"),
    *("importance_ratio_collapse", "sampler_mismatch"),
}


def live(**facts):
    return Setup("trl", "1.20.0", MEASURED | facts)


def flat(steps=30, **curves):
    return run(steps, **{"reward": 0.4, "kl": None, **curves})


def every(stride, steps):
    return [row for row in steps if row.step % stride == 0]


def raised(kind, records, setup=None, **settings):
    """Each state that a finding of this kind had."""
    return [finding for finding in follow(records, setup=setup, **settings)[1] if finding.kind == kind]


def rounds(rollout, steps=6, groups=4, size=8, first=1):
    """`rollout(step, group, position)` makes each one."""
    for step in range(first, first + steps):
        made = [Group(tuple(rollout(step, group, at) for at in range(size))) for group in range(groups)]
        yield Round(step, step, "train", tuple(made))
        yield StepMetrics(step)


def answer(words, reward, text="same"):
    return Rollout(reward, length=words, completion=" ".join([text] * words))


def test_frozen_weights_are_named_before_the_first_step_and_explain_the_flat_reward():
    findings, _ = follow(flat(200), 200, setup=live(trainable_tensors=0))
    first = open_findings(findings)[0]
    assert (first.kind, first.raised_step, first.numbers["frozen_tensors"]) == ("frozen_weights", 0, 20)
    assert (verdict_of(findings), named(findings, "no_learning").explained_by) == ("wasted", "frozen_weights")


@pytest.mark.parametrize(
    ("movable", "changed", "severities"),
    [
        (0.0005, 0.0004, ["critical"]),
        (0.02, 0.015, ["warning"]),  # bf16 at the usual rate, which learns slowly
        (0.95, 0.001, []),  # a warm-up
        (None, 0.01, []),  # 32 bits, or an optimizer that makes up for rounding
    ],
)
def test_lost_updates_need_both_the_full_rate_and_the_first_steps_to_move_few_weights(movable, changed, severities):
    found = raised("lost_updates", flat(5, changed_share=changed), live(movable_share=movable))
    assert [finding.severity for finding in found] == severities


@pytest.mark.parametrize(
    ("steps", "setup", "at"),
    [
        (flat(kl=0.3), live(), 1),
        (flat(kl=0.3), None, 4),
        (flat(1, kl=0.3), None, None),  # one pasted row
        (flat(kl=lambda step: step / 10 - 0.05), None, None),  # rows of many steps that were only counted
        (flat(kl=0.005), live(full_precision=True), 1),
        (every(5, flat(kl=0.3)), None, 20),
        (flat(kl=0.007), live(), None),  # 16-bit noise
        (flat(kl=switch(2, 0.0, 4.0)), None, None),  # a first update that is far too large
        (every(10, flat(100, kl=lambda step: step / 100)), None, None),
        (every(10, flat(100, kl=switch(11, 9.0, 0.1))), None, None),  # a spike in the first row
        (flat(kl=0.3)[5:], None, None),  # a log that begins midway
        (flat(kl=0.3)[1:], live(), None),  # a resume
        (flat(kl=0.3), Setup(settings={"begins_midway": True}), None),
    ],
)
def test_a_wrong_reference_is_a_kl_that_no_update_has_caused(steps, setup, at):
    found = raised("wrong_reference", steps, setup)
    assert min((finding.raised_step for finding in found), default=None) == at
    assert all(finding.severity == "warning" for finding in found)


def test_a_wrong_reference_is_critical_once_the_penalty_has_undone_the_model():
    assert verdict_of(follow(run(kl=2.0), setup=live())[0]) == "healthy"
    undone = run(40, kl=lambda step: 2 / step, reward=lambda step: 0.8 - step / 100)
    assert named(follow(undone, setup=live())[0], "wrong_reference").severity == "critical"


def test_dropout_leads_and_nobody_is_told_to_merge_an_adapter():
    findings, _ = follow(flat(5, kl=0.3), setup=live(layer_dropout=0.1))
    cause, symptom = open_findings(findings)
    assert (cause.kind, symptom.kind, symptom.explained_by) == ("dropout_inflates_kl", "wrong_reference", cause.kind)
    assert "merge" not in cause.advice + symptom.advice
    assert follow(flat(5), setup=live(layer_dropout=0.1, beta=0.0))[1] == []


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.001, 5), (100, -300)])
def test_identical_rollouts_are_named_at_step_1_whatever_the_units(scale, shift):
    found = raised("identical_rollouts", rounds(lambda step, group, at: answer(5, shift + scale * (group % 2))))
    assert [(finding.raised_step, finding.severity) for finding in found[:2]] == [(1, "warning"), (4, "critical")]


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"do_sample": False}, {"temperature": 0.0}, {"seed": 3}])
def test_a_greedy_setting_is_named_even_where_answers_are_short(setting):
    sampling = {"temperature": 1.0, "top_p": 1.0} | setting
    (first, *_) = raised("identical_rollouts", rounds(lambda *_: answer(2, 0.0)), live(sampling=sampling))
    ((name, value),) = setting.items()
    assert (first.raised_step, first.severity, f"{name}={value}" in first.advice) == (1, "critical", True)


@pytest.mark.parametrize(
    "records",
    [
        rounds(lambda step, group, at: answer(2, group % 2)),
        rounds(lambda step, group, at: answer(10, 1.0)),
        rounds(lambda step, group, at: answer(10, group % 2, text=str(at * (step < 3)))),
        rounds(lambda step, group, at: answer(10, group % 2), first=500),
        rounds(lambda step, group, at: answer(30, step % 2, text=str(at * (step > 2))), groups=1, size=2),
        rounds(lambda step, group, at: Rollout(group % 2, length=50)),
    ],
    ids=["one-word answers", "solved", "converged", "begins midway", "two chance pairs", "no text"],
)
def test_rollouts_that_agree_for_an_honest_reason_are_no_fault(records):
    assert raised("identical_rollouts", records) == []


def test_identical_rollouts_clear_when_the_sampler_is_mended():
    records = rounds(lambda step, group, at: answer(9, group % 2, text=str(at * (step > 30))), steps=32)
    assert named(follow(records)[0], "identical_rollouts").cleared_step == 31


@pytest.mark.parametrize(("masks", "severity"), [(True, "critical"), (False, "warning")])
def test_an_unknown_end_token_is_named_and_explains_the_truncation(masks, severity):
    records = rounds(lambda step, group, at: Rollout(at % 2, length=9, truncated=True, last_token="<|end|>"), steps=20)
    findings, _ = follow(records, setup=live(mask_truncated_completions=masks))
    found = named(findings, "eos_mismatch")
    assert (found.raised_step, found.severity, "«<|end|>»" in found.evidence) == (1, severity, True)
    assert named(findings, "truncation").explained_by == "eos_mismatch"


def test_completions_that_a_full_context_cuts_on_any_token_have_no_eos_mismatch():
    tokens = iter(np.random.default_rng(0).choice(40, 2000, p=[0.1] + [0.9 / 39] * 39))
    records = rounds(lambda *_: Rollout(0.0, truncated=True, last_token=str(next(tokens))), steps=50)
    assert raised("eos_mismatch", records) == []


def test_a_zero_gradient_is_named_by_step_3_live_and_from_ten_rows_of_a_log():
    steps = flat(10, grad_norm=0.0, tied_share=0.3, loss=0.0)
    assert raised("zero_gradient", steps, live())[0].raised_step == 3
    findings, _ = follow(steps)
    assert (named(findings, "zero_gradient").severity, verdict_of(findings)) == ("critical", "wasted")


def test_a_zero_gradient_names_masking_only_where_it_was_measured():
    setup = live(mask_truncated_completions=True)
    masked = raised("zero_gradient", flat(5, grad_norm=0.0, tied_share=0.3, truncated_share=1.0), setup)[0]
    unknown = raised("zero_gradient", flat(5, grad_norm=0.0, tied_share=0.3, truncated_share=0.0), setup)[0]
    assert ("max_completion_length" in masked.advice, "guess" in masked.advice) == (True, False)
    assert ("mask" in unknown.advice, "guess" in unknown.advice) == (False, True)


@pytest.mark.parametrize(
    ("setup", "stride", "logged"),
    [
        (Setup("trl"), 1, {"tied_share": 0.0}),
        (Setup("trl"), 1, {"tied_share": lambda step: float(step % 5 == 0)}),
        (Setup("trl"), 3, {"tied_share": 0.3333}),
        (Setup("trl", None, {"scale_rewards": "batch"}), 1, {"tied_share": 0.0}),
        (
            Setup("trl", None, {"scale_rewards": "group", "multi_objective_aggregation": "normalize_then_sum"}),
            1,
            {"tied_share": 0.0},
        ),
        (Setup("prime-rl"), 1, {"reward_std": 0.5}),
    ],
)
def test_a_share_of_ties_that_may_be_of_whole_batches_does_not_show_that_groups_differ(setup, stride, logged):
    steps = [replace(row, step=row.step * stride) for row in flat(40, grad_norm=0.0, **logged)]
    finding = raised("zero_gradient", steps, setup)[-1]
    assert ("although rewards differ" in finding.evidence, "rows_with_signal" in finding.numbers) == (False, False)
    assert "guesses. See whether every group ties" in finding.advice


@pytest.mark.parametrize(
    ("setup", "logged"),
    [
        (Setup("trl"), {"tied_share": 0.25}),
        (Setup("trl"), {"reward_std": 0.5}),
        (Setup("trl", None, {"scale_rewards": "group"}), {"tied_share": 0.0}),
        (Setup("ms-swift"), {"tied_share": 0.0}),
        (live(scale_rewards="batch"), {"tied_share": 0.0}),
    ],
)
def test_a_share_of_ties_that_is_of_groups_shows_that_groups_differ(setup, logged):
    finding = raised("zero_gradient", flat(40, grad_norm=0.0, **logged), setup)[-1]
    assert (finding.numbers["rows_with_signal"] > 0, "every group ties" in finding.advice) == (True, False)


@pytest.mark.parametrize(
    ("scores", "is_tied"),
    [
        ([(1.0, 0.94), (1.0, -0.94)], False),
        ([(1.0, 0.0), (1.0, 0.0)], True),
        ([(0.3, 0.0003), (0.3, -0.0003)], True),
        ([(1.0, -0.2), (1.0, -0.2), (None, 0.0)], True),
        ([(1.0, None), (1.0, None)], True),
        ([(0.01, 0.005), (0.0, -0.005)], False),
    ],
    ids=["normalised by function", "plain", "rounding", "one unscored", "unknown", "small and unscaled"],
)
def test_a_group_with_equal_totals_is_tied_unless_its_advantages_differ(scores, is_tied):
    assert Group(tuple(Rollout(reward, advantage=advantage) for reward, advantage in scores)).tied == is_tied


def test_a_gradient_that_stops_midway_is_named():
    (first, *_) = raised("zero_gradient", flat(100, grad_norm=switch(60, 0.5, 0.0), tied_share=0.3))
    assert first.onset_step == 60


def test_a_trainer_that_logs_a_norm_of_0_and_trains_is_healthy():
    logged = {"grad_norm": 0.0, "tied_share": 0.3, "loss": 0.02}
    assert raised("zero_gradient", run(kl=lambda step: (step - 1) / 1000, **logged)) == []
    findings, changes = follow(run(kl=None, **logged))
    assert (verdict_of(findings), {finding.severity for finding in changes}) == ("healthy", {"warning"})


@pytest.mark.parametrize("stride", [1, 10])
@pytest.mark.parametrize("logs_ties", [True, False])
def test_steps_that_mostly_tie_give_no_zero_gradient(stride, logs_ties):
    for seed in range(5):
        ties = np.random.default_rng(seed).random((100, stride)) < 0.8
        steps = []
        for row, tied in enumerate(ties, 1):
            spread = {"tied_share": tied.mean()} if logs_ties else {"reward_std": 0.5 * (1 - tied.mean())}
            steps.append(StepMetrics(row * stride, reward=0.1, grad_norm=0.0 if tied[-1] else 0.5, **spread))
        assert raised("zero_gradient", steps) == []


@pytest.mark.parametrize(
    ("ratio", "severities"),
    [(1e-4, {"warning", "critical"}), (0.05, {"warning"}), (0.4, set()), (lambda step: float(step % 4 == 0), set())],
)
def test_an_importance_ratio_near_0_is_named_by_step_10(ratio, severities):
    found = raised("importance_ratio_collapse", flat(10, importance_ratio=ratio))
    assert {finding.severity for finding in found} == severities


@pytest.mark.parametrize("rounding", [1e-7, 0.005])
def test_a_stale_sampler_is_named_early_and_silences_the_advice_on_the_learning_rate(rounding):
    findings, _ = follow(flat(200, sampler_gap=lambda step: rounding + 0.008 * (step - 1) ** 0.5), 200)
    stale = named(findings, "sampler_mismatch")
    assert (stale.raised_step <= 25, "new weights" in stale.advice) == (True, True)
    assert (named(findings, "no_learning").explained_by, named(findings, "no_learning").advice) == (stale.kind, "")


@pytest.mark.parametrize(
    "curves",
    [
        {"sampler_gap": lambda step: 0.01 + step / 10_000},
        {"sampler_gap": lambda step: 1e-7 * step},
        {"sampler_gap": lambda step: 0.002 + 0.02 * ((step - 1) % 4)},
        {"sampler_gap": lambda step: 0.003 + step / 10_000, "entropy": lambda step: 0.1 + step / 300},
    ],
    ids=["rounding that drifts", "float32", "weights sent every fourth step", "rounding that follows entropy"],
)
def test_a_sampler_that_follows_the_weights_is_not_called_stale(curves):
    assert raised("sampler_mismatch", run(kl=None, **curves)) == []


OTHER_UNITS = pytest.mark.parametrize("metric", ["sampler_probability_gap", "sampler_kl"])


def shaken(level, share, seed):
    """A curve around `level`, a function of the step, with noise of this share of it."""
    noise = np.random.default_rng(seed).normal(1, share, 1000)
    return lambda step: level(step) * noise[step]


@OTHER_UNITS
@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize(
    ("level", "by_step"),
    [(lambda step: 0.02, 10), (switch(50, 0.003, 0.02), 60), (lambda step: 0.003 + step / 10_000, 100)],
    ids=["from the start", "at once", "slowly"],
)
def test_a_lasting_gap_above_a_hundredth_in_another_unit_is_a_mismatch(metric, noise, level, by_step):
    (first, *_) = raised("sampler_mismatch", run(120, **{metric: shaken(level, noise, 0)}))
    assert first.raised_step <= by_step
    assert (first.numbers[f"{metric}_now"] > 0.01, "log-probabilities" in first.evidence) == (True, False)


@OTHER_UNITS
@pytest.mark.parametrize(
    "curve",
    [
        shaken(lambda step: 0.005, 0.3, 1),
        lambda step: 0.5 if step % 40 in (0, 1) else 0.003,
        lambda step: round(0.0002 + step / 70_000, 3),
    ],
    ids=["normal and noisy", "spikes", "printed as 0.000 at first"],
)
def test_a_normal_gap_in_another_unit_is_no_mismatch(metric, curve):
    assert raised("sampler_mismatch", run(kl=None, **{metric: curve})) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_signed_estimate_of_a_small_kl_to_the_sampler_is_no_mismatch(seed):
    assert raised("sampler_mismatch", run(kl=None, sampler_kl=shaken(lambda step: 0.001, 2.0, seed))) == []


@OTHER_UNITS
def test_a_gap_that_grows_from_nothing_in_another_unit_is_a_stale_sampler(metric):
    findings, _ = follow(flat(200, **{metric: lambda step: 0.0001 + (step - 1) / 2000}), 200, setup=Setup("slime"))
    stale = named(findings, "sampler_mismatch")
    assert (stale.raised_step <= 20, "SGLang is not getting the new weights" in stale.evidence) == (True, True)
    assert named(findings, "no_learning").explained_by == stale.kind


def test_each_unit_has_a_bar_of_its_own():
    steps = run(30, sampler_probability_gap=0.02, sampler_kl=0.02)
    findings, _ = follow(steps, detectors={"sampler_mismatch": {"probability": 0.05}})
    assert set(named(findings, "sampler_mismatch").numbers) == {"sampler_kl_before", "sampler_kl_now"}


@pytest.mark.parametrize("folder", ["public-runs", "more-runs"])
def test_no_healthy_public_run_has_a_fault_of_the_set_up(folder):
    labels = rows(shared(f"{folder}/labels.jsonl"))
    for name in (label["file"] for label in labels if label["verdict"] == "healthy"):
        assert SET_UP_KINDS.isdisjoint(finding.kind for finding in diagnose(shared(f"{folder}/{name}")).findings), name
