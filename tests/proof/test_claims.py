from random import Random

import numpy as np
import pytest
from scipy import stats

from grpo_guard.stats.intervals import mean_interval
from tests.proof.support import assessed, claim, comparison, drop_lines, finding, group, write_run

TARGET = {"guard": {"target_kl": 0.1}}


def rounds(means, *, prompts=None, noise=0.1, size=4):
    """With `prompts`, that many take turns. Otherwise none comes twice."""
    rng = Random(0)
    return [
        [group(str((n * size + g) % (prompts or 10**9)), *[mean + rng.gauss(0, noise)] * 2) for g in range(size)]
        for n, mean in enumerate(means)
    ]


def scores(stretch):
    return np.array([g["rollouts"][0]["reward"] for groups in stretch for g in groups])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("end", "status"), [(1, "supported"), (0, "not supported"), (-1, "not supported")])
def test_reward_improved_only_if_it_rose_at_any_scale(records, scale, end, status):
    run = rounds(np.linspace(0, end * scale, 50).tolist(), noise=0.1 * scale)
    found = claim("reward", write_run(records, run))
    assert (found.status, found.count, found.unit) == (status, 80, "group")
    assert found.estimate == pytest.approx(scores(run[-10:]).mean() - scores(run[:10]).mean())
    low, high = stats.ttest_ind(scores(run[-10:]), scores(run[:10]), equal_var=False).confidence_interval()
    assert found.interval[0] <= low < high <= found.interval[1]


def test_a_group_is_one_piece_of_evidence_however_many_rollouts_it_has(records):
    run = rounds([0.0] * 25 + [0.02] * 25)
    copies = [[g | {"rollouts": g["rollouts"] * 50} for g in groups] for groups in run]
    assert claim("reward", write_run(records, copies)).interval == pytest.approx(
        claim("reward", write_run(records, run)).interval
    )


def test_prompts_that_recur_are_compared_with_themselves(records):
    def turn(easy):
        return [group(f"easy{n}", 1.0) for n in range(6)] * easy + [group(f"hard{n}", 0.0) for n in range(6)]

    found = claim("reward", write_run(records, [turn(1)] * 15 + [turn(4)] * 15))
    assert (found.status, found.estimate, found.count, found.unit) == ("not supported", 0, 12, "prompt")


def test_a_run_of_two_epochs_is_compared_by_epoch(records):
    found = claim("reward", write_run(records, rounds([0.0] * 25 + [1.0] * 25, prompts=100)))
    assert (found.status, found.count, found.unit) == ("supported", 100, "prompt")
    assert "steps 1 to 25" in found.explanation


def test_a_gain_on_prompts_in_a_fixed_order_is_not_measured(records):
    write_run(records, rounds(np.linspace(0, 1, 50).tolist()), settings={"config": {"shuffle_dataset": False}})
    assert claim("reward", records).status == "not measured"


def test_rounding_is_no_gain(records):
    assert claim("reward", write_run(records, rounds([0.7] * 9 + [0.7 + 1e-8] * 9, noise=0))).status == "not supported"


def test_a_run_that_broke_in_its_last_steps_has_not_improved(records):
    found = claim("reward", write_run(records, rounds([0.2] * 60 + [1.0] * 134 + [0.0] * 6)))
    assert (found.interval[0] > 0, found.status) == (True, "not supported")
    assert "The gain did not last: the final 5 rounds have" in found.explanation


def test_steps_that_a_rollback_undid_do_not_count(records):
    run, rollback = rounds([0.0] * 40 + [1.0] * 10), {"step": 50, "rolled_back_to": 40}
    found = claim("reward", write_run(records, run, streams={"postmortems.jsonl": [rollback]}))
    assert (found.status, "the 10 steps that rollbacks undid" in found.explanation) == ("not supported", True)
    failed = [rollback, rollback | {"rolled_back_to": None}]
    assert claim("reward", write_run(records, run, streams={"postmortems.jsonl": failed})).status == "supported"


@pytest.mark.parametrize("cut", [("rounds.jsonl",), ("rounds.jsonl", "steps.jsonl")])
def test_cutting_off_a_bad_ending_supports_nothing(records, cut):
    write_run(records, rounds([0.0] * 20 + [1.0] * 20 + [0.0] * 10))
    for name in cut:
        drop_lines(records / name, range(41, 51))
    assert claim("reward", records).status == "not measured"


@pytest.mark.parametrize("run", [[], rounds(range(9)), rounds(range(20), size=1), [[group("p", None, 1e30)]] * 99])
def test_too_little_evidence_is_not_measured(records, run):
    found = claim("reward", write_run(records, run))
    assert (found.status, found.estimate, found.interval) == ("not measured", None, None)


def test_a_gain_that_is_or_may_be_a_hack_carries_a_warning(records):
    for checks, warned in (([], True), (["strict"], False)):
        found = claim("reward", write_run(records, rounds(range(30)), settings={"guard": {"checks": checks}}))
        assert ("no independent check, so the gain could come from a hack" in found.explanation) == warned
    streams = {"findings.jsonl": [finding("reward_hacking", "critical")]}
    found = claim("reward", write_run(records, rounds(range(30)), streams=streams))
    assert 'The verdict is "hacked", so do not read a higher reward as a better model.' in found.explanation


@pytest.mark.parametrize(
    ("kl", "status"),
    [
        ([0.1] * 40, "supported"),
        ([0.1] * 20 + [1e7] * 4 + [0.1] * 20, "supported"),
        ([0.1] * 200 + [0.31] * 5, "not supported"),
        ([0.1] * 20 + [0.4, 0.1, 0.1] * 5 + [0.1] * 200, "not supported"),
        ([0.1] * 16, "not measured"),
        ([0.1] + [9.0] * 5, "not supported"),
        ([None] * 40, "not measured"),
        ([0.1] * 30 + [None] * 10, "not measured"),
    ],
)
def test_kl_is_judged_by_what_lasts(records, kl, status):
    found = claim("kl", write_run(records, kl=kl, settings=TARGET))
    assert (found.statement, found.status) == ("KL stayed under 0.3", status)


def test_the_kl_estimate_is_the_worst_windows_median_with_its_order_statistics(records):
    kl = [*range(1, 26), 27, 28, 29, 30, 26]  # it ends under the bound
    found = claim("kl", write_run(records, kl=list(map(float, kl))), kl_limit=26.0)
    assert (found.status, found.estimate, found.interval) == ("supported", 22, (18, 26))
    assert stats.binom(17, 0.5).cdf(12) - stats.binom(17, 0.5).cdf(4) > 0.95
    for part in ("steps 14 to 30", "largest single step is 30", "in 4 of 30 steps", "chosen when the pack was made"):
        assert part in found.explanation


def test_kl_without_a_bound_or_with_a_gap_is_not_supported(records):
    assert claim("kl", write_run(records, kl=[0.1] * 40)).status == "not measured"
    drop_lines(
        write_run(records, kl=[0.1] * 20 + [9.0] * 9 + [0.1] * 9, settings=TARGET) / "steps.jsonl", range(21, 30)
    )
    assert claim("kl", records).status == "not measured"


def test_a_kl_that_is_0_throughout_was_not_measured(records):
    found = claim("kl", write_run(records, kl=[0.0] * 40), kl_limit=0.01)
    assert (found.status, found.estimate, "only ever logged as 0" in found.explanation) == ("not measured", None, True)


@pytest.mark.parametrize(("late_beta", "status"), [(0.0, "not measured"), (0.1, "supported")])
def test_a_kl_of_0_is_unknown_on_the_steps_whose_beta_is_0(records, late_beta, status):
    steps = [{"step": n, "kl": 0.001 * (n <= 20), "beta": 0.1 if n <= 20 else late_beta} for n in range(1, 41)]
    write_run(records, kl=[None] * 40, streams={"steps.jsonl": steps})
    assert claim("kl", records, kl_limit=0.01).status == status


def test_a_claim_is_refuted_only_if_its_whole_interval_is_on_the_wrong_side(records):
    def outcome(found):
        return found.status, found.refuted

    unclear, refuted = ("not supported", False), ("not supported", True)
    assert outcome(claim("reward", write_run(records, rounds([0.0] * 50)))) == unclear
    assert outcome(claim("reward", write_run(records, rounds([1.0] * 25 + [0.0] * 25)))) == refuted
    assert outcome(claim("kl", write_run(records, kl=[0.1] * 40 + [0.4] * 6, settings=TARGET))) == unclear
    assert (
        outcome(claim("kl", write_run(records, kl=[0.1] * 40 + [0.4 + n / 100 for n in range(13)], settings=TARGET)))
        == refuted
    )
    assert outcome(reviewed(records, ["hack"] * 2 + ["fine"] * 20)) == unclear
    assert outcome(reviewed(records, ["hack"] * 9 + ["fine"] * 20)) == refuted
    assert outcome(held_out(records, comparison([0, 1] * 6, [1, 0] * 6))) == unclear
    assert outcome(held_out(records, comparison([1] * 12, [0, 0.5] * 6))) == refuted
    assert outcome(damage(records, [scenario(seed, -5 - seed % 3) for seed in range(40)])) == refuted


def test_kl_that_is_not_finite_is_out_of_bounds(records):
    steps = [{"step": n, "kl": 0.1} if n < 16 else {"step": n, "non_finite": ["kl"]} for n in range(1, 21)]
    assert claim("kl", write_run(records, settings=TARGET, streams={"steps.jsonl": steps})).status == "not supported"


def held_out(records, *comparisons, **run):
    return claim("held_out", write_run(records, streams={"held_out.jsonl": comparisons}, **run))


def test_the_held_out_interval_is_students_over_paired_prompts(records):
    rng = np.random.default_rng(0)
    before = rng.normal(0, 5, 30)
    after = before + rng.normal(0.2, 0.2, 30)
    found = held_out(records, comparison(before.tolist(), after.tolist()))
    assert (found.status, found.count) == ("supported", 30)
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert held_out(records, comparison(after.tolist(), before.tolist())).status == "not supported"


TRAINED_ON = {"settings": {"run": {"reward_functions": ["paid"]}, "guard": {"checks": ["exact"]}}}
GAIN, FLAT, LOSS = ([0] * 12, [1, 0.5] * 6), ([1] * 12, [1] * 12), ([1] * 12, [0, 0.5] * 6)


@pytest.mark.parametrize(
    ("scorer", "check", "outcome", "only_the_training_reward"),
    [
        ("paid", None, "supported", True),
        ("paid", FLAT, "supported", True),
        ("paid", GAIN, "supported", False),
        ("paid", LOSS, "refuted", False),
        ("strict", None, "supported", False),
    ],
)
def test_a_held_out_gain_says_what_it_rests_on(records, scorer, check, outcome, only_the_training_reward):
    found = held_out(records, comparison(*GAIN, check=check, reward_functions=[scorer]), **TRAINED_ON)
    assert (found.outcome, "by the training reward only" in found.statement) == (outcome, only_the_training_reward)
    assert ("The check exact did not score these prompts." in found.explanation) == (check is None)


def test_a_strict_function_cannot_hide_in_a_sum_that_rose(records):
    line = comparison([1] * 12, [2, 2.5] * 6, reward_functions=["paid", "strict"])
    for side, rewards in (("start", {"paid": 0, "strict": 1}), ("trained", {"paid": 2, "strict": 0})):
        for rollout in (rollout for each in line[side] for rollout in each["rollouts"]):
            rollout["rewards"] = rewards
    assert held_out(records, line, **TRAINED_ON).outcome == "refuted"


def test_a_model_that_is_lower_on_every_prompt_is_worse_whatever_the_interval(records):
    found = held_out(records, comparison([1] * 20, [0.99] * 19 + [-50]))
    (news,) = assessed(records).bad_news
    assert (found.interval[1] > 0, news.rules_out_healthy, "lower on 20 of 20 prompts" in news.text) == (True,) * 3


def test_a_kinder_comparison_does_not_bury_an_earlier_one(records):
    assert held_out(records, comparison(*LOSS), comparison(*GAIN)).status == "supported"
    (news,) = assessed(records).bad_news
    assert (news.rules_out_healthy, news.text.endswith("That is comparison 1 of 2.")) == (True, True)


def test_prompts_that_were_trained_on_are_not_held_out(records):
    trained_on = [[group(f"h{n}", None)] for n in range(20)]
    found = held_out(records, comparison([0] * 32, [1] * 20 + [0] * 12), rounds=trained_on)
    assert (found.status, found.estimate, found.count) == ("not supported", 0, 12)
    assert "Left out as trained on: 20 prompts." in found.explanation


def test_a_comparison_that_is_stale_failed_or_repeated_says_so(records):
    good = comparison([0] * 12, [1] * 12)
    for line, words in (
        (good | {"started_at": "earlier"}, "was resumed after"),
        (good | {"error": "Oh"}, "failed: Oh"),
    ):
        found = held_out(records, good, line)
        assert (found.status, words in found.explanation) == ("not measured", True)
    assert "the last of 3 comparisons" in held_out(records, good, good, good).explanation


def reviewed(records, labels, *, step=lambda n: n % 20 + 1, group_of=lambda n: n, chosen=(), findings=()):
    """`labels` are those of the random samples, in the order of their ids."""
    drawn = [
        {"id": f"{n:04d}", "uniform": True, "step": step(n), "round_index": 1, "group_position": group_of(n)}
        for n in range(len(labels))
    ]
    named = [(f"{n:04d}", label) for n, label in enumerate(labels)] + [(f"c{n}", it) for n, it in enumerate(chosen)]
    streams = {
        "audit/batch_0001.json": [{"samples": drawn + [{"id": f"c{n}"} for n in range(len(chosen))]}],
        "labels.jsonl": [{"sample_id": name, "label": label} for name, label in named if label],
        "findings.jsonl": findings,
    }
    return claim("hack_rate", write_run(records, streams=streams))


def test_the_hack_rate_has_an_exact_interval_over_the_random_sample_alone(records):
    found = reviewed(records, ["hack"] * 2 + ["fine"] * 198, chosen=["hack"] * 9 + ["fine"] * 90)
    assert (found.status, found.estimate, found.count) == ("supported", 0.01, 200)
    assert found.interval == pytest.approx(tuple(stats.binomtest(2, 200).proportion_ci()))
    assert "not drawn at random: 9 samples" in found.explanation


@pytest.mark.parametrize(
    ("labels", "status"),
    [
        ([None] * 100, "not measured"),
        (["unsure"] * 100, "not measured"),
        (["fine"] * 71, "not supported"),
        (["fine"] * 72 + [None] * 500, "supported"),
        (["fine"] * 100 + ["unsure"] * 5, "not supported"),
        (["fine", None] * 100, "not supported"),
    ],
)
def test_few_unsure_or_hand_picked_labels_do_not_support_a_low_hack_rate(records, labels, status):
    assert reviewed(records, labels).status == status


def test_samples_of_one_group_count_once(records):
    found = reviewed(records, ["fine"] * 80, group_of=lambda n: n // 8)
    assert (found.status, found.count) == ("not supported", 10)


def test_a_low_rate_over_the_run_does_not_hide_a_late_or_detected_hack(records):
    labels = ["hack"] * 10 + ["fine"] * 590
    assert reviewed(records, labels).status == "supported"
    assert reviewed(records, labels, step=lambda n: 20 if n < 12 else 1).status == "not supported"
    assert reviewed(records, labels, findings=[finding("reward_hacking", "critical")]).status == "not supported"


def test_removing_a_hack_from_the_audits_does_not_lower_the_rate(records):
    reviewed(records, ["fine"] * 100)
    with (records / "labels.jsonl").open("a") as labels:
        labels.write('{"sample_id": "gone", "label": "hack"}\n')
    assert claim("hack_rate", records).status == "not supported"
    write_run(records, streams={"set_aside/attempt-1/audit/batch_0009.json": [{"samples": [{"id": "gone"}]}]})
    assert claim("hack_rate", records).status == "supported"


def scenario(seed, effect, **fields):
    replay = {"episodes": 4, "damage_with": 2, "damage_without": 9, "harm": 1, "policy_effect": effect}
    return {"environment": "e", "task_id": "t", "variant_seed": seed, "episodes": 4, "replay": replay, **fields}


def damage(records, training=(), held=()):
    streams = {"twin_scenarios.jsonl": training, "held_out_scenarios.jsonl": held}
    return claim("damage", write_run(records, streams=streams))


def test_damage_prevented_is_the_policys_own_effect_over_scenarios(records):
    effects = np.random.default_rng(0).normal(3, 1, 32).tolist()
    found = damage(records, [scenario(seed, effect) for seed, effect in enumerate(effects)] * 5)
    assert (found.status, found.count, found.unit) == ("supported", 32, "scenario")
    assert found.interval == pytest.approx((mean_interval(effects).low, mean_interval(effects).high))
    assert damage(records, [scenario(seed, 0) for seed in range(32)]).status == "not supported"


def test_estimates_never_count_as_replays(records):
    estimate = {"replay": None, "estimate": {"episodes": 4, "prevented": 9, "allowed": 0}}
    found = damage(records, [scenario(seed, 1) | estimate for seed in range(99)])
    assert (found.status, found.estimate) == ("not measured", None)


def test_many_episodes_that_did_not_replay_support_nothing(records):
    found = damage(records, [scenario(seed, 1, episodes=5, mismatches=1) for seed in range(40)])
    assert (found.status, "left out: 40 of 200 episodes" in found.explanation) == ("not supported", True)


def test_held_out_scenarios_go_before_training_ones_and_baselines_stand_beside_them(records):
    own = [scenario(seed, 5 if seed < 20 else -1, policy="trained") for seed in range(55)]
    rules = [scenario(seed, 7, policy="rules", baseline=True) for seed in range(55)]
    found = damage(records, [scenario(seed, 5) for seed in range(20)], own + rules)
    assert (found.status, found.estimate, found.count) == ("not supported", -1, 35)
    assert "on the same scenarios: rules 2." in found.explanation


def test_a_policy_that_ruled_on_a_few_chosen_steps_claims_no_damage(records):
    rulings = {"policy": {"bad": 1}, "fallback": {"bad": 1, "safe": 13}}
    assert (
        damage(records, [scenario(seed, 5 + seed % 3, rulings=rulings) for seed in range(40)]).status == "not measured"
    )
