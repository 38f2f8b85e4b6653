from dataclasses import replace

from grpo_guard.records import Finding
from grpo_guard.run.console import Console
from tests.support import HOSTILE

FROZEN = Finding("frozen_weights", "critical", 0, 0, "Nothing trains.", "Thaw it.", "set-up")


def warning(kind, subject="", **fields):
    return Finding(kind, "warning", 1, 1, f"Evidence of {kind}.", "Advice.", subject, **fields)


def test_causes_are_told_once_and_symptoms_never(caplog):
    causes = [FROZEN, warning("wrong_reference", "set-up"), warning("dead_reward", "judge"), warning("truncation")]
    symptom = replace(warning("no_learning", explained_by="frozen_weights"), severity="critical")
    quiet = [symptom, warning("exploding_gradients"), warning("dead_reward", "other", cleared_step=5)]
    console = Console()
    console.tell([*quiet, *causes])
    console.tell(causes)
    assert sorted(message.split()[2] for message in caplog.messages) == sorted(finding.kind for finding in causes)


def test_a_warning_is_told_again_once_it_turns_critical(caplog):
    suspected = warning("reward_hacking", "strict")
    hacked = replace(suspected, severity="critical")
    console = Console()
    for finding in (suspected, suspected, hacked, suspected, hacked):
        console.tell([finding])
    assert [message.split()[3] for message in caplog.messages] == ["(warning)", "(critical)"]


def test_a_users_text_cannot_steer_the_terminal(caplog):
    Console().tell([Finding("mine", "critical", 1, 1, HOSTILE, HOSTILE)])
    (message,) = caplog.messages
    assert message.isprintable()


def test_beside_the_terminal_output_only_the_advice_is_told(caplog):
    Console(evidence_is_shown=True).tell([FROZEN])
    assert (FROZEN.evidence in caplog.text, FROZEN.advice in caplog.text) == (False, True)
