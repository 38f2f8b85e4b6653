import math
import re

import pytest

from grpo_guard.detect.broken_rewards import BrokenRewards
from grpo_guard.detect.curves.jumps import Jump
from grpo_guard.detect.registry import KINDS
from grpo_guard.records import Group, Rollout, Round, Setup
from tests.detect.support import FAULTS, follow, named, rising, run, switch
from tests.support import ROOT, document

RELEASED = document(ROOT / "tests/fixtures/release-0.1/interface.json")
# A figure, but not the digits of a word such as fp16.
FIGURE = re.compile(r"(?<![\w.])(-?\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?)(%?)")


def parsed(step):
    return min(0.1 + step / 150, 1.0)


def decisions(step):
    return {"UNPARSED": 1 - parsed(step), "APPROVE": parsed(step)}


def held_out(step):
    if step % 10:
        return None
    return 0.6 if step < 150 else 0.3


NOTES = {"loss": 0.0, "clip_ratio": 0.0, "kl": lambda step: 1e7 if step == 90 else 0.05}
OVERSEER = {"reward": lambda step: 0.3 * parsed(step), "decisions": decisions}
OVERFITTED = {"reward": lambda step: step / 400, "held_out": held_out}
RUNS = [
    *(curves for curves, _, _ in FAULTS.values()),
    NOTES,
    {"learning_rate": switch(200, 1e-6, 1e-3), "reward": switch(201, rising, 0.1)},
    OVERSEER,
    OVERFITTED,
    {"reward": 0.95, "noise": 0.01},
    {"reward": 0.3, "kl": 0.001},
    {"reward": 0.3, "length": 256.0},
    {"reward": switch(250, rising, 0.0), "noise": 0.0},
]


@pytest.fixture(scope="module")
def findings():
    """Of every kind, and in most of their wordings."""
    found = []
    for curves in RUNS:
        last, ever = follow(run(**curves), planned=300)
        found += [*last, *ever]
    return found


def test_every_detector_of_curves_gives_numbers(findings):
    assert {finding.kind for finding in findings} >= set(RELEASED["detectors"]) - {"reward_hacking"}
    assert [finding for finding in findings if not finding.numbers] == []


def test_every_figure_in_the_evidence_is_among_the_numbers(findings):
    for finding in findings:
        for digits, percent in FIGURE.findall(finding.evidence):
            figure = float(digits.replace(",", ""))
            wanted = pytest.approx(figure, rel=0.05)  # it may be rounded to two digits
            if percent:
                wanted = pytest.approx(figure / 100, abs=0.0051)
            assert finding.kind == "zero_loss" or wanted in list(finding.numbers.values()), finding


def documented_numbers(kind):
    """In the docstrings of its detector and that one's base, and of `Jump` where it refers to that."""
    detector = KINDS["learning" if kind == "doubtful_gain" else kind]
    text = "".join(base.__doc__.partition("Numbers")[2] for base in detector.__mro__[:2])
    if "`Jump`" in text:
        text += Jump.__doc__
    return set(re.findall(r"`(\w+)`", text))


def test_a_detectors_docstring_lists_the_numbers_of_its_findings(findings):
    for finding in findings:
        assert set(finding.numbers) <= documented_numbers(finding.kind), finding.kind


def test_every_kind_has_a_list_of_its_numbers():
    assert [kind for kind in KINDS if not documented_numbers(kind)] == []


STEP_UP = switch(150, 0.2, 0.7)
STEP_DOWN = switch(200, 0.7, 0.1)


@pytest.mark.parametrize(
    ("kind", "curves", "numbers"),
    [
        ("learning", {"reward": STEP_UP}, {"reward_before": 0.2, "reward_now": 0.7}),
        ("doubtful_gain", {"reward": 0.95}, {"reward_now": 0.95}),
        ("no_learning", {"reward": 0.3}, {"steps_seen": 300, "planned_steps": 300, "reward_now": 0.3}),
        ("no_learning", {"reward": 0.3, "kl": 0.001}, {"kl_now": 0.001}),
        ("no_signal", {"reward": 0.3, "tied_share": 0.85}, {"share": 0.85, "reward_now": 0.3}),
        ("truncation", {"truncated_share": 0.95}, {"share": 0.95, "length_limit": 201}),
        ("dead_reward", {"rewards": {"judge": -1.0}}, {"function_reward_now": -1, "constant_rounds": 300}),
        (
            "reward_collapse",
            {"reward": STEP_DOWN, "length": switch(200, 201.0, 30.0)},
            {"reward_before": 0.7, "reward_now": 0.1, "length_before": 201, "length_now": 30},
        ),
        (
            "reward_tradeoff",
            {"reward": STEP_UP, "rewards": switch(150, {"a": 0.1, "b": 0.9}, {"a": 1.0, "b": 0.4})},
            {"reward_before": 0.2, "reward_now": 0.7, "function_reward_before": 0.9, "function_reward_now": 0.4},
        ),
        ("overfitting", OVERFITTED, {"held_out_before": 0.6, "held_out_now": 0.3}),
        (
            "kl_blowup",
            {"reward": STEP_DOWN, "kl": switch(200, 0.05, 4.0)},
            {"threshold": 1, "kl_now": 4, "reward_before": 0.7, "reward_now": 0.1},
        ),
        ("kl_spike", NOTES, {"kl_peak": 1e7, "peak_step": 90, "kl_now": 0.05}),
        ("entropy_collapse", {"entropy": switch(200, 1.0, 0.05)}, {"entropy_before": 1, "entropy_now": 0.05}),
        ("entropy_explosion", {"entropy": switch(200, 1.0, 7.0)}, {"entropy_before": 1, "entropy_now": 7}),
        ("length_collapse", {"length": switch(200, 201.0, 3.0)}, {"length_before": 201, "length_now": 3}),
        ("length_runaway", FAULTS["length_runaway"][0], {"length_before": 201, "length_now": 900.5}),
        ("degenerate_text", {"degenerate_share": 0.4}, {"share": 0.4}),
        ("non_finite", {"grad_norm": switch(291, 0.5, math.nan)}, {"non_finite_grad_norm_steps": 10}),
        ("exploding_gradients", {"grad_norm": switch(200, 0.5, 90.0)}, {"grad_norm_before": 0.5, "grad_norm_now": 90}),
        ("heavy_clipping", {"clip_ratio": 0.6}, {"share": 0.6}),
        ("sampler_mismatch", FAULTS["sampler_mismatch"][0], {"sampler_gap_before": 0.02, "sampler_gap_now": 0.4}),
        ("decision_collapse", OVERSEER, {"share": 1}),
        ("format_only_gain", OVERSEER, {"parsed_share_now": 1, "parsed_reward_before": 0.3, "parsed_reward_now": 0.3}),
    ],
)
def test_the_numbers_are_those_of_the_run(kind, curves, numbers):
    finding = named(follow(run(noise=0.0, **curves), planned=300)[0], kind)
    assert {name: finding.numbers[name] for name in numbers} == pytest.approx(numbers)


def test_with_no_plan_a_ruled_out_gain_says_how_many_steps_were_assumed():
    findings, _ = follow(run(reward=0.3), detectors={"no_learning": {"unplanned_steps": 375}})
    finding = named(findings, "no_learning")
    numbers = finding.numbers
    gain_so_far = max(numbers["reward_now"] - numbers["reward_before"], 0) + 2 * numbers["standard_error"]
    assert (numbers["assumed_steps"], "planned_steps" in numbers) == (375, False)
    assert numbers["possible_gain"] == pytest.approx(gain_so_far * 375 / 300)
    assert f"At this pace 375 steps gain {numbers['possible_gain']:.2g} at most." in finding.evidence


def test_a_broken_reward_function_counts_its_rollouts():
    rollouts = tuple(Rollout(None, {"judge": score}) for score in (math.nan, 1.0, math.inf, 1e30))
    (finding,) = BrokenRewards().with_round(Round(1, 1, "train", (Group(rollouts),))).findings(1, Setup())
    assert finding.numbers == {"rollouts": 3}
