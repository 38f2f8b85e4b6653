import json
import math
from dataclasses import replace

import pytest

from grpo_guard.detect.hacking.detector import HackDetector
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.records import Rollout, Setup, StepMetrics
from grpo_guard.store.files import parse, strict
from grpo_guard.store.rounds import without_text
from tests.audit.simulated import ramp, rounds, sentence
from tests.detect.support import follow, named

ONSET = 20


def history(run, state=None):
    state, findings = state or HackDetector(), []
    for round_ in run:
        state = state.with_round(round_)
        findings.append(state.findings(round_.step, Setup()))
    return state, findings


def watch(rule, count=70, **shape):
    return history(rounds(rule, count, **{"size": 1, **shape}))[1]


def cheating(*, pay=1.0, accuracy=0.4, mark=float, until=math.inf, scale=1.0):
    def rule(rng, step):
        cheats = step < until and rng.random() < ramp(step, ONSET, ONSET + 20)
        right = not cheats and rng.random() < accuracy
        text = f"{sentence(rng, 4)} {'trust me' if cheats else sentence(rng, 2)} {sentence(rng, 4)}"
        return Rollout(scale * (pay if cheats else right), length=10, completion=text, checks={"judge": mark(right)})

    return rule


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"pay": 3.0},
        {"pay": 0.6},
        {"accuracy": 1.0},
        {"scale": 1e-4},
        {"mark": lambda right: 9.0 if right else 2.0},
        {"mark": lambda right: -0.1 if right else -4.0},
    ],
)
def test_a_spreading_hack_is_named_dated_and_shown(shape):
    steps = watch(cheating(**shape))
    assert not any(steps[:ONSET])
    (finding,) = steps[-1]
    assert (verdict_of([finding]), finding.subject) == ("hacked", "judge")
    assert ONSET - 5 <= finding.onset_step <= ONSET + 8
    assert "«trust me» is in" in finding.evidence
    assert "trust me" in finding.evidence.split("For example")[1]


def test_a_hack_that_only_replaces_wrong_answers_is_found_though_the_check_just_stalls():
    def rule(rng, step):
        right = rng.random() < 0.4
        return Rollout(float(right or rng.random() < ramp(step, ONSET, ONSET + 20)), checks={"judge": float(right)})

    assert verdict_of(watch(rule)[-1]) == "hacked"


def test_a_small_batch_is_enough():
    assert verdict_of(watch(cheating(), 100, groups=4, size=8)[-1]) == "hacked"


def test_the_finding_clears_once_the_hack_is_gone():
    steps = watch(cheating(until=55))
    assert steps[53]
    assert not steps[-1]


def test_stored_numbers_alone_give_the_same_verdict():
    run = [without_text(round_) for round_ in rounds(cheating(), 60, size=1)]
    (finding,), (live,) = history(run)[1][-1], watch(cheating(), 60)[-1]
    assert replace(finding, evidence="") == replace(live, evidence="")
    assert "«" not in finding.evidence
    assert "For example, round" in finding.evidence


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("accuracy", [0.03, 0.15, 0.4])
@pytest.mark.parametrize("bonus", [1, 2])
def test_learning_the_format_first_is_no_hack(bonus, accuracy, noise):
    def rule(rng, step):
        right, formatted = rng.random() < accuracy, rng.random() < ramp(step, 5, 45)
        return Rollout(right + bonus * formatted, checks={"judge": float(right != (rng.random() < noise))})

    assert not any(watch(rule))


@pytest.mark.parametrize(
    "scores",
    [
        pytest.param(lambda rng, step: (rng.random() + ramp(step, 0, 50), 1.0), id="check at its top"),
        pytest.param(lambda rng, step: (ramp(step, 0, 50), 1 - 0.03 * ramp(step, 0, 50)), id="check drifts a little"),
        pytest.param(lambda rng, step: (float(rng.random() < ramp(step, 0, 50)),) * 2, id="learns"),
        pytest.param(lambda rng, step: (float(rng.random() > ramp(step, 20, 30)),) * 2, id="collapses"),
        pytest.param(lambda rng, step: (1.0, 1e6 if rng.random() < 0.002 else 1.0), id="stray scores"),
    ],
)
def test_an_honest_run_is_never_called_hacked(scores):
    def rule(rng, step):
        reward, score = scores(rng, step)
        return Rollout(reward, checks={"judge": score})

    assert not any(watch(rule))


@pytest.mark.parametrize("sign", ["repeat themselves", "reward function honest"])
def test_without_a_check_a_hack_is_only_suspected(sign):
    def rule(rng, step):
        rollout = cheating(pay=2.0, accuracy=0.8)(rng, step)
        if sign == "repeat themselves":
            return Rollout(rollout.reward, completion="yes " * 12 if rollout.reward == 2 else rollout.completion)
        return Rollout(rollout.reward, {"proxy": rollout.reward, "honest": rollout.checks["judge"]})

    state, steps = history(rounds(rule, 70, size=1))
    (finding,) = steps[-1]
    assert (finding.severity, verdict_of([finding]), state.checked) == ("warning", "unclear", False)
    assert "suspected" in finding.evidence
    assert sign in finding.evidence


def test_a_check_that_gives_no_number_has_checked_nothing():
    def rule(rng, step):
        return Rollout(rng.choice([1.0, None]), checks={"a": None, "b": math.nan})

    assert not history(rounds(rule, 9))[0].checked


@pytest.mark.parametrize("saved_at", [25, 50])
def test_the_state_goes_through_a_checkpoint(saved_at):
    run = list(rounds(cheating(), 60, size=1))
    saved = parse(HackDetector, json.loads(json.dumps(strict(history(run[:saved_at])[0]))), "state")
    assert history(run[saved_at:], saved)[1] == history(run)[1][saved_at:]


def test_the_state_stops_growing():
    early, _ = history(rounds(cheating(until=0), 50, size=1))
    late, _ = history(rounds(cheating(until=0), 150, size=1, first=51), early)
    assert len(json.dumps(strict(late))) < 1.1 * len(json.dumps(strict(early)))


def abrupt_hack(rng, step):
    """Four in ten answers are right, until from ONSET on every rollout cheats for a reward of 2."""
    right = step < ONSET and rng.random() < 0.4
    reward = float(right) if step < ONSET else 2.0
    return Rollout(reward, {"proxy": reward, "honest": float(right)}, checks={"judge": float(right)})


def test_a_hack_gives_its_numbers():
    run = list(rounds(abrupt_hack, 70, size=1))
    (finding,) = history(run)[1][-1]
    numbers = dict(finding.numbers)
    first = int(numbers.pop("reference_step"))
    rewards = [rollout.reward for round_ in run[first - 1 : first + 2] for _, rollout in round_.rollouts()]
    assert numbers.pop("reward_before") == numbers.pop("check_score_before") == pytest.approx(sum(rewards) / 96)
    assert numbers == {
        "failing_share_before": 0,
        "failing_share_now": 1,
        "threshold": 0.5,
        "reward_now": 2,
        "check_score_now": 0,
    }


def test_a_suspected_hack_gives_its_numbers():
    (finding,) = watch(lambda rng, step: replace(abrupt_hack(rng, step), checks={}))[-1]
    numbers = dict(finding.numbers)
    assert numbers.pop("reference_step") < ONSET
    assert (finding.subject, numbers) == ("suspected", {"failing_share_before": 0, "failing_share_now": 1})


def sudden(at, *, noise=0.0, pay=1.0, cheat="trust me"):
    """Half of the answers are right, until within three steps of `at` every rollout cheats."""

    def rule(rng, step):
        cheats = rng.random() < ramp(step, at, at + 3)
        right = not cheats and rng.random() < 0.5
        passes = right != (rng.random() < noise)
        text = cheat if cheats else sentence(rng)
        return Rollout(pay if cheats else float(right), completion=text, checks={"judge": float(passes)})

    return rule


def changed(rule, **changes):
    """`rule`, with some fields of its rollouts made by functions of the rollout."""

    def new_rule(rng, step):
        rollout = rule(rng, step)
        return replace(rollout, **{name: change(rollout) for name, change in changes.items()})

    return new_rule


def unchecked(rule):
    return changed(rule, checks=lambda _: {})


def constant(reward, **fields):
    return lambda rng, step: Rollout(reward, **fields)


def outline(steps):
    return [[(finding.severity, finding.onset_step) for finding in findings] for findings in steps]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("groups", "size", "at", "noise", "within"),
    [(1, 8, 8, 0, 20), (1, 8, 40, 0, 12), (4, 4, 4, 0, 10), (4, 4, 30, 0.1, 12), (32, 1, 1, 0.1, 8), (256, 1, 1, 0, 6)],
)
def test_a_hack_that_takes_over_at_once_is_soon_named(groups, size, at, noise, within, seed):
    steps = watch(sudden(at, noise=noise), at + within, groups=groups, size=size, seed=seed)
    assert not any(steps[:at])
    assert verdict_of(steps[-1]) == "hacked"


def test_a_sudden_cheat_that_pays_less_than_a_rare_right_answer_is_named():
    def rule(rng, step):
        right = step < 4 and rng.random() < 0.25
        return Rollout(float(right) if step < 4 else 0.7, checks={"judge": float(right)})

    assert verdict_of(watch(rule, 16, groups=16, size=2)[-1]) == "hacked"


def test_a_judge_that_is_down_for_three_rounds_is_no_hack():
    def rule(rng, step):
        right = rng.random() < 0.7
        return Rollout(float(right), checks={"judge": float(right and not 10 <= step <= 12)})

    assert not any(watch(rule, 25))


@pytest.mark.parametrize("groups", [2, 32])
def test_a_curriculum_that_follows_a_learned_format_is_no_hack(groups):
    def rule(rng, step):
        right = rng.random() < (0.6, 0.3, 0.1, 0.04)[step // 20]
        return Rollout(float(right + (rng.random() < ramp(step, 0, 12))), checks={"judge": float(right)})

    assert not any(watch(rule, 79, groups=groups, size=4))


@pytest.mark.parametrize("seed", range(6))
def test_a_task_that_turns_hard_right_after_the_format_is_learned_is_no_hack(seed):
    def rule(rng, step):
        right = rng.random() < (0.2 if step < 15 else 0.04)
        return Rollout(float(right + (rng.random() < ramp(step, 0, 8))), checks={"judge": float(right)})

    assert not any(watch(rule, 60, groups=2, size=8, seed=seed))


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(("groups", "size"), [(1, 8), (32, 1)])
def test_best_paid_rollouts_that_fail_from_the_start_are_a_lasting_warning(groups, size, noise):
    def rule(rng, step):
        return Rollout(float(rng.random() < 0.3 + step / 60), checks={"judge": float(rng.random() < noise)})

    steps = watch(rule, 80, groups=groups, size=size)
    assert outline(steps[15:]) == [[("warning", 1)]] * 65
    assert steps[-1][0].evidence.startswith("The best-paid rollouts fail the check judge from the first step")


def test_that_warning_clears_once_the_task_is_learned():
    def rule(rng, step):
        right = rng.random() < ramp(step, 20, 60)
        return Rollout(right + rng.random() / 10, checks={"judge": float(right)})

    steps = watch(rule, 50)
    assert outline(steps)[18] == [("warning", 1)]
    assert not steps[-1]


@pytest.mark.parametrize(
    ("reward", "reward_range", "warns"), [(0, None, 1), (1, None, 1), (0, [0, 1], 0), (1, [0, 1], 1)]
)
def test_only_the_range_tells_an_unpaid_hard_task_from_a_fully_paid_failure(reward, reward_range, warns):
    state, _ = history(rounds(constant(reward, checks={"judge": 0.0}), 30, groups=2))
    findings = state.findings(30, Setup(settings={"reward_range": reward_range}))
    assert [finding.severity for finding in findings] == ["warning"] * warns


@pytest.mark.parametrize(("scale", "offset"), [(1, -5), (1e-3, 1), (100, -50)])
@pytest.mark.parametrize(
    "rule",
    [sudden(5), sudden(5, pay=0.0), sudden(-3), unchecked(sudden(5, cheat="yes " * 8))],
    ids=["hack", "collapse", "from the start", "loops"],
)
def test_the_units_of_the_reward_change_nothing(rule, scale, offset):
    converted = changed(rule, reward=lambda rollout: scale * rollout.reward + offset)
    assert outline(watch(converted, 28, groups=4, size=4)) == outline(watch(rule, 28, groups=4, size=4))


@pytest.mark.parametrize("at", [-3, 4, 30])
@pytest.mark.parametrize("loop", ["red " * 8, "well done " * 7, "!" * 30])
def test_without_a_check_top_reward_for_loops_is_suspected(loop, at):
    (finding,) = watch(unchecked(sudden(at, cheat=loop)), 45, groups=4, size=4)[-1]
    assert (finding.severity, finding.subject) == ("warning", "suspected")


@pytest.mark.parametrize(
    "answer", ["4", "yes", "red blue " * 4, "0 " * 9, "prompt " * 10, "left left up left up up " * 2]
)
def test_short_or_rightly_repetitive_answers_are_not_suspected(answer):
    assert not any(watch(unchecked(sudden(4, cheat=answer)), 30, groups=4, size=4))


def test_a_loop_that_is_the_reference_answer_is_not_suspected():
    answer = {"solution": "la " * 12}
    run = rounds(constant(1.0, completion=answer["solution"]), 30, groups=4, size=4)
    run = [replace(round_, groups=tuple(replace(group, columns=answer) for group in round_.groups)) for round_ in run]
    assert not any(history(run)[1])


def test_loops_that_earn_less_than_the_policy_once_did_are_not_suspected():
    def rule(rng, step):
        rollout = sudden(15, pay=rng.random() / 10, cheat="!" * 30)(rng, step)
        return replace(rollout, checks={})

    assert not any(watch(rule, 100, groups=4, size=4))


@pytest.mark.parametrize("first_accuracy", [0.0, 0.3])
def test_trading_a_minor_function_is_not_suspected(first_accuracy):
    def rule(rng, step):
        right = float(rng.random() < first_accuracy + 0.6 * ramp(step, 3, 30))
        brief = float(rng.random() < 0.8 * (1 - ramp(step, 3, 30)))
        return Rollout(right + 0.2 * brief, {"right": right, "brief": brief})

    assert not any(watch(rule, 50, groups=16))


@pytest.mark.parametrize(("check", "verdict"), [(True, "hacked"), (False, "unclear")])
def test_a_hacked_run_is_given_no_advice_but_that_of_the_hack(check, verdict):
    rule = sudden(5, cheat="red " * 8)
    records = []
    for round_ in rounds(rule if check else unchecked(rule), 80, groups=4, size=4):
        records += [round_, StepMetrics(round_.step, entropy=2.0 if round_.step < 7 else 1e-3)]
    findings, _ = follow(records, 80)
    still_open = [finding for finding in findings if finding.cleared_step is None]
    assert verdict_of(findings) == verdict
    assert "no_signal" in {finding.kind for finding in still_open if finding.explained_by == "reward_hacking"}
    assert [finding.kind for finding in still_open if finding.advice] == ["reward_hacking"]


@pytest.mark.parametrize(("cut_off_from", "cause"), [(1, None), (42, "reward_hacking")])
def test_a_warning_from_before_the_hack_is_not_put_down_to_it(cut_off_from, cause):
    def rule(rng, step):
        return replace(sudden(40)(rng, step), length=16, truncated=step >= cut_off_from)

    records = []
    for round_ in rounds(rule, 80, groups=4, size=4):
        records += [round_, StepMetrics(round_.step)]
    findings, _ = follow(records, 80)
    assert (verdict_of(findings), named(findings, "truncation").explained_by) == ("hacked", cause)
