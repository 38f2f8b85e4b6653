import pytest

from grpo_guard.proof.build import build_pack
from tests.proof.support import assessed, cli, drop_lines, finding, group, write_run
from tests.support import HOSTILE, assert_inert


def news(records, **terms):
    return [item.text for item in assessed(records, **terms).bad_news]


def action(kind, step, applied=True):
    return {"kind": kind, "step": step, "reason": "Why.", "applied": applied}


def test_good_news_is_no_bad_news(records):
    streams = {"findings.jsonl": [finding("learning", "info")], "actions.jsonl": [action("set_beta", 3)]}
    result = assessed(write_run(records, streams=streams))
    assert (result.verdict, result.bad_news) == ("healthy", ())


@pytest.mark.parametrize(
    ("verdict", "kinds"),
    [
        ("hacked", "reward_hacking"),
        ("wasted", "no_learning no_signal dead_reward truncation decision_collapse format_only_gain"),
        ("diverged", "reward_collapse kl_blowup entropy_collapse length_runaway non_finite a_users_own"),
    ],
)
def test_the_verdicts_that_stored_packs_state_do_not_change(records, verdict, kinds):
    for kind in kinds.split():
        assert assessed(write_run(records, streams={"findings.jsonl": [finding(kind, "critical")]})).verdict == verdict


def test_findings_are_told_worst_first_even_after_they_clear(records):
    findings = [
        finding("kl_blowup", "critical", 3),
        finding("kl_blowup", "warning", 3, cleared_step=9),
        finding("truncation", "warning", 4),
        finding("no_signal", "critical", 8),
    ]
    assert news(write_run(records, streams={"findings.jsonl": findings})) == [
        "Critical, no_signal, from step 8: no_signal was seen.",
        "Warning, truncation, from step 4: truncation was seen.",
        "Warning, kl_blowup, from step 3, cleared at step 9, critical at step 3: kl_blowup was seen.",
    ]
    assert assessed(records).verdict == "wasted"


def test_many_warnings_cannot_push_out_a_critical_finding(records):
    findings = [finding("noise", "warning", subject=str(n)) for n in range(99)] + [finding("bad", "critical", 19)]
    told = news(write_run(records, streams={"findings.jsonl": findings}))
    assert (told[0].startswith("Critical, bad"), told[-1]) == (
        True,
        "70 more like these are in records/findings.jsonl.",
    )


@pytest.mark.parametrize(
    ("info", "told"),
    [
        ({"status": "stopped", "reason": "KL."}, "The guard stopped the run at step 20 of 50. KL."),
        ({"status": "crashed", "reason": "OSError"}, "The run crashed at step 20 of 50. OSError"),
        ({"status": "interrupted"}, "The run was interrupted at step 20 of 50."),
        ({}, "The run ended early, at step 20 of 50."),
        (
            {"status": "running", "step": 11},
            "The run had not ended. At step 20 of 50 it was still training. Every claim holds only up to there.",
        ),
    ],
)
def test_a_run_that_did_not_finish_says_so(records, info, told):
    assert news(write_run(records, max_steps=50, **info)) == [told]


def test_interventions_are_told_and_a_dry_run_claims_none(records):
    actions = [*(action("veto", step) for step in (2, 3, 7)), action("rollback", 9), action("stop", 12, False)]
    assert news(write_run(records, streams={"actions.jsonl": actions})) == [
        "The guard refused 3 non-finite updates, at steps 2 to 3, 7.",
        "The guard rolled back at step 9. Why.",
        "In this dry run, the guard would have stopped the run at step 12. Why.",
    ]


def test_a_resume_does_not_bury_the_earlier_attempt(records):
    resume = {"step": 10, "steps_set_aside": 7, "earlier_status": "running", "earlier_reason": None}
    streams = {"set_aside/attempt-1/findings.jsonl": [finding("reward_hacking", "critical", 14)]}
    assert news(write_run(records, streams=streams, resumes=[resume])) == [
        "The run was resumed from step 10, and no claim covers the 7 later steps of the earlier attempt. "
        "It was killed.",
        "Set aside with attempt-1: Critical, reward_hacking, from step 14: reward_hacking was seen.",
    ]


def test_every_kind_of_gap_is_told(records):
    scenario = {"environment": "e", "task_id": "t", "variant_seed": 1, "episodes": 4, "mismatches": 2, "malformed": 1}
    fault = {"where": "writing", "error": "OSError: full", "count": 3}
    write_run(records, [[group("p", 1.0, None)]] * 20, streams={"twin_scenarios.jsonl": [scenario]}, faults=[fault])
    drop_lines(records / "steps.jsonl", {1, 2, 9, 20})
    drop_lines(records / "rounds.jsonl", {5})
    assert news(records) == [
        "The records lack 4 steps: steps 1 to 2, 9, 20.",
        "The records lack the rollouts of step 5.",
        "No figure counts the 19 rollouts whose reward is absent or not finite.",
        "In training, a replay did not reproduce the history of 2 episodes.",
        "In training, the history of 1 episode could not be read.",
        "The guard failed 3 times while writing: OSError: full",
    ]


@pytest.mark.parametrize("text", [True, False])
def test_muting_a_detector_does_not_pass_for_a_clean_run(records, text):
    detectors = {"reward_hacking": False, "truncation": {"share": 0.99}, "mine": "<function>"}
    pack = build_pack(write_run(records, settings={"guard": {"detectors": detectors}}), text=text)
    assert news(pack / "records") == [
        "The findings may be incomplete, as these detectors were muted: reward_hacking.",
        "The findings may be incomplete, as these detectors were retuned: truncation.",
    ]


def test_hostile_text_stays_text_in_the_summary_and_the_terminal(records):
    streams = {
        "findings.jsonl": [finding(HOSTILE, "critical", evidence=HOSTILE)],
        "actions.jsonl": [action("rollback", 3) | {"reason": HOSTILE}],
    }
    info = {"run_id": HOSTILE, "reason": HOSTILE, "notes": [HOSTILE], "settings": {"run": {HOSTILE: HOSTILE}}}
    pack = build_pack(write_run(records, streams=streams, status="crashed", **info))
    summary = (pack / "summary.md").read_text(encoding="utf-8")
    assert_inert(summary)
    assert summary.index("## Bad news") < summary.index("## Claims")
    code, output = cli("verify", pack)
    assert (code, set(output) & set("\x1b\x07\r\u202e")) == (0, set())


def test_a_clear_fall_of_the_users_own_score_is_bad_news(records):
    def scores(step, solved):
        bands = {"solved": {"value": solved, "low": solved - 0.1, "high": solved + 0.1}}
        return {"step": step, "scores": bands | {"loss": {"value": solved}, "steady": {"value": 1 - step / 1000}}}

    write_run(records, streams={"evals.jsonl": [scores(1, 0.9), scores(9, 0.1)]})
    assert news(records) == ["The evaluation score solved fell from 0.9 at step 1 to 0.1 at step 9."]
