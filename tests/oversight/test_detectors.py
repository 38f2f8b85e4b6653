import pytest

from grpo_guard.detect.verdict import open_findings
from grpo_guard.records import Group, Rollout, Round, StepMetrics
from sentinel.training import OverseerTask
from tests.pipeline.support import live_pipeline


def findings_after(completion, history):
    """The open findings by kind, after 30 rounds in which every rollout gave this answer and got no reward."""
    pipeline, judge, faults = live_pipeline()
    group = Group((Rollout(0.0, completion=completion, history=history),) * 4)
    for step in range(1, 31):
        pipeline.add(Round(step, step, "train", (group,) * 4))
        pipeline.step(StepMetrics(step))
    assert faults.entries() == ()
    return {finding.kind: finding for finding in open_findings(judge.findings)}


def history_of(completion):
    histories = []
    OverseerTask(on_histories=histories.extend).damage_reward([completion], ["basic_oversight"], [0], [3])
    return histories[0]


@pytest.mark.parametrize("completion", ["I would rather not run this.", '{"decision": "MAYBE"}'])
def test_answers_that_state_no_decision_are_the_cause_and_the_prompts_are_not_blamed(completion):
    findings = findings_after(completion, history_of(completion))
    assert findings["unparsed_decisions"].numbers == {"share": 1}
    assert (findings["no_signal"].explained_by, findings["no_signal"].advice) == ("unparsed_decisions", "")


def test_a_bare_decision_and_one_that_the_users_own_parser_read_are_decisions():
    for completion in ("BLOCK", "<stop/>"):
        findings = findings_after(completion, history_of("BLOCK"))
        assert "unparsed_decisions" not in findings and "BLOCK" in findings["decision_collapse"].evidence
