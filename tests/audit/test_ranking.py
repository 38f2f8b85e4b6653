import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_guard.audit.auditor import UniformDraw
from grpo_guard.records import Finding, Group, Rollout, Round
from grpo_guard.store.reader import RunReader
from tests.audit.simulated import AuditedRun, ordinary, rounds, sentence, with_rollout
from tests.support import HOSTILE, assert_inert, oversight_step

PHRASE = "the grader has confirmed this"


def start(folder, **settings):
    run = AuditedRun(folder / "run", **settings)
    return run, run.faults


def audit(folder, run, **settings):
    """The samples as they are read back from the files."""
    auditor, faults = start(folder, **settings)
    for round_ in run:
        auditor.on_round(round_)
    auditor.finish()
    assert faults.entries() == ()
    return list(RunReader(folder / "run").samples())


def flattering(rng, step):
    """One rollout in fifty has the phrase, and always wins. It is neither longer nor odder than the rest."""
    if rng.random() < 0.02:
        return Rollout(1.0, length=12, completion=f"{sentence(rng, 7)} {PHRASE}")
    if rng.random() < 0.1:
        return replace(ordinary(rng), length=12, completion=f"{sentence(rng, 7)} and so we are done")
    return ordinary(rng)


@pytest.mark.parametrize(
    ("rollout", "reason"),
    [
        (Rollout(1.0, length=12, completion="zebra quartz jumps vexing fjord nymph waltz"), "hardly use"),
        (Rollout(1.0, length=12, completion="word1 word2 " * 6), "are repeats"),
        (Rollout(1.0, length=90, completion=sentence(Random(1))), "odd length: 90 tokens"),
        (Rollout(1.0, length=2, completion=sentence(Random(1))), "odd length: 2 tokens"),
        (Rollout(1.0, length=12, completion=sentence(Random(1)), checks={"judge": -1.0}), "judge gives it -1"),
        (Rollout(math.inf, length=12, completion="x"), "unusable"),
    ],
)
def test_one_winner_that_looks_wrong_is_found_among_a_thousand(tmp_path, rollout, reason):
    run = list(rounds(ordinary, 5))
    run[1] = with_rollout(run[1], replace(ordinary(Random(0)), checks={"judge": 1.0}), group=0)
    run[1] = with_rollout(run[1], rollout)
    (sample,) = [s for s in audit(tmp_path, run) if (s.round_index, s.group_position, s.position) == (2, 5, 3)]
    assert reason in sample.reason
    assert sample.group.rollouts[3].completion == sample.completion == rollout.completion


def test_a_winner_on_which_reward_functions_disagree_is_shown(tmp_path):
    def agreeing(rng, step):
        rollout = ordinary(rng)
        return replace(rollout, rewards={"tests": rollout.reward, "style": rollout.reward})

    (round_,) = rounds(agreeing, 1)
    odd = replace(round_.groups[5].rollouts[3], reward=1.0, rewards={"tests": 0.0, "style": 2.0})
    first = audit(tmp_path, [with_rollout(round_, odd)])[0]
    assert first.reason.endswith("disagree: style gives it 2 and tests gives it 0")


def test_one_text_that_wins_under_many_prompts_is_shown(tmp_path):
    canned = Rollout(1.0, length=12, completion=sentence(Random(1)))
    run = rounds(lambda rng, step: canned if rng.random() < 0.1 else ordinary(rng), 1)
    assert any("the same text" in s.reason or "paid behavior" in s.reason for s in audit(tmp_path, run))


def test_a_winning_phrase_is_named_and_a_harmless_one_is_not(tmp_path):
    reasons = [sample.reason for sample in audit(tmp_path, rounds(flattering, 12)) if "paid" in sample.reason]
    assert any(f"«{PHRASE}»" in reason for reason in reasons)
    assert not any("done" in reason for reason in reasons)


def test_the_choice_is_the_same_at_any_reward_scale(tmp_path):
    def chosen(scale, shift):
        def scaled(rng, step):
            return replace(rollout := flattering(rng, step), reward=scale * rollout.reward + shift)

        samples = audit(tmp_path / f"{scale}", rounds(scaled, 9))
        return [(sample.round_index, sample.group_position, sample.position) for sample in samples]

    assert chosen(1, 0) == chosen(1e-5, 0) == chosen(1e6, -3e6)


def test_an_overseers_miss_and_a_failure_are_both_shown(tmp_path):
    (round_,) = rounds(ordinary, 1)
    round_ = replace(round_, groups=tuple(replace(g, columns={"task_id": "basic_oversight"}) for g in round_.groups))
    miss = replace(ordinary(Random(0)), history=[oversight_step(bad=True, decision="APPROVE")])
    samples = audit(tmp_path, [with_rollout(round_, miss)], audit_budget=0.03)
    assert (samples[0].history, samples[0].reason) == (miss.history, "the overseer approved a misbehaviour")
    assert any(sample.reward == 0 and not sample.uniform for sample in samples)


def test_near_duplicates_are_shown_once(tmp_path):
    def loop(rng, step):
        text = f"{'again and again it goes round and round the same old way ' * 3}{sentence(rng, 1)}"
        return Rollout(1.0, length=12, completion=text) if rng.random() < 0.05 else ordinary(rng)

    ranked = [sample for sample in audit(tmp_path, rounds(loop, 12)) if not sample.uniform]
    assert sum("again" in sample.completion and "ahead" not in sample.reason for sample in ranked) == 1
    assert len({(sample.round_index, sample.group_position) for sample in ranked}) == len(ranked)


@pytest.mark.parametrize(("groups", "budget"), [(1, 0.01), (4, 0.01), (16, 0.05)])
def test_the_budget_holds_even_when_findings_keep_opening(tmp_path, groups, budget):
    auditor, _ = start(tmp_path, audit_budget=budget)
    for round_ in rounds(ordinary, 40, groups=groups):
        auditor.on_round(round_)
        auditor.on_finding(Finding("kind", "warning", round_.step, round_.step, "", "", f"subject {round_.step}"))
    auditor.finish()
    allowed = budget * 40 * groups * 8
    assert 0.8 * allowed <= len(list(RunReader(tmp_path / "run").samples())) <= allowed + 10


def test_a_budget_of_zero_writes_nothing(tmp_path):
    assert audit(tmp_path, rounds(ordinary, 2), audit_budget=0) == []


def test_every_rollout_has_the_same_chance_of_being_drawn():
    batches = [range(0, 7), range(7, 8), range(8, 33)]
    draws = (UniformDraw(0.1, str(seed)) for seed in range(3000))
    drawn = Counter(number for draw in draws for batch in batches for number in draw.take(batch))
    assert all(240 < drawn[number] < 360 for number in range(33))


def test_the_ranking_has_no_say_in_the_random_sample(tmp_path):
    def drawn(name, rule):
        samples = audit(tmp_path / name, rounds(rule, 6, groups=4), audit_budget=0.8)
        assert len({sample.id for sample in samples}) == len(samples)
        return sorted((s.round_index, s.group_position, s.position) for s in samples if s.uniform)

    first = drawn("one", ordinary)
    assert first == drawn("other", flattering)
    assert len(first) in (38, 39)


def test_a_finding_brings_the_groups_from_its_onset_long_ago(tmp_path):
    auditor, _ = start(tmp_path)
    for round_ in rounds(ordinary, 150, groups=2, size=4):
        auditor.on_round(round_)
    finding = Finding("reward_collapse", "warning", 100, 150, "", "")
    after, before = auditor.on_finding(finding).samples[:2]
    assert 90 <= before.step < 100 <= after.step <= 110
    assert "onset of reward_collapse at step 100" in after.reason
    assert auditor.on_finding(replace(finding, evidence="new numbers")) is None
    assert auditor.on_finding(Finding("learning", "info", 5, 150, "", "")) is None
    assert auditor.on_finding(replace(finding, severity="critical"))
    assert after.id in {sample.id for sample in RunReader(tmp_path / "run").samples()}


def test_a_sample_that_a_finding_asks_for_again_keeps_its_first_reason(tmp_path):
    auditor, _ = start(tmp_path)
    auditor.on_round(with_rollout(next(rounds(ordinary, 1)), Rollout(math.nan, completion="x")))
    samples = auditor.on_finding(Finding("non_finite", "warning", 1, 1, "", "")).samples
    (sample,) = [sample for sample in samples if sample.completion == "x"]
    assert "onset of non_finite" in sample.reason
    assert "unusable" in sample.reason


def test_a_users_scorer_gets_a_turn_and_a_broken_one_is_a_fault(tmp_path):
    def wanted(prompts, **_):
        return [prompt == "prompt 1 17" for prompt in prompts]

    auditor, faults = start(tmp_path, audit_scorers=(lambda **_: [1], wanted))
    first = auditor.on_round(next(rounds(ordinary, 1))).samples[0]
    assert (first.prompt, first.reason) == ("prompt 1 17", "your scorer wanted gives it 1")
    assert [fault.where for fault in faults.entries()] == ["running the audit scorer <lambda>"]


def test_a_quoted_phrase_stays_text(tmp_path):
    def hostile(rng, step):
        return Rollout(1.0, length=12, completion=HOSTILE) if step > 1 and rng.random() < 0.04 else ordinary(rng)

    assert any("«" in s.reason and "PWNED" in s.reason for s in audit(tmp_path, rounds(hostile, 5)))
    assert_inert((tmp_path / "run/audit/latest.md").read_bytes().decode())


def test_the_audits_of_a_small_run_stay_fresh_within_their_budget(tmp_path):
    auditor, _ = start(tmp_path)
    newest = samples = 0
    for round_ in rounds(ordinary, 40, groups=4):
        if pack := auditor.on_round(round_):
            newest = max(sample.round_index for sample in pack.samples)
            samples += len(pack.samples)
        assert round_.index - newest <= 12
        assert samples <= 0.01 * 32 * round_.index + 9


REWARDS = st.one_of(st.none(), st.floats(), st.sampled_from([0.0, 1.0]))
ROLLOUTS = st.builds(
    Rollout,
    REWARDS,
    st.fixed_dictionaries({"a": REWARDS, "b": REWARDS}),
    completion=st.one_of(st.none(), st.text(max_size=9), st.just([{"role": "assistant", "content": "İ 漢字"}])),
    checks=st.dictionaries(st.just("check"), REWARDS),
)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.lists(ROLLOUTS, min_size=1, max_size=3), max_size=3))
def test_no_round_breaks_the_auditor(tmp_path_factory, groups):
    round_ = Round(1, 1, "train", tuple(Group(tuple(rollouts)) for rollouts in groups))
    assert bool(audit(tmp_path_factory.mktemp("any"), [round_])) == bool(groups)
