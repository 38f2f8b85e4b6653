"""What every adapter promises. Each test runs on each harness of harness.py, and several share one training run."""

import json
import math
import re
import signal
from dataclasses import fields
from types import SimpleNamespace

import pytest

from grpo_guard import load_rollouts
from grpo_guard._core.masking import MASK
from grpo_guard.proof.build import build_pack
from grpo_guard.run.adapter import Capabilities, Missing
from grpo_guard.run.termination import MAX_ERROR_CHARACTERS
from tests.adapters.harness import BETA, GROUP_SIZE, GROUPS, HARNESSES, Plan
from tests.adapters.trl.support import actions, faults, headline, problems, same
from tests.cheap_analysis import analyse_cheaply
from tests.support import document, latest, rows, whole_rounds

STEPS = 6

# For each capability, a setting that cannot do without it. No setting needs the veto or the state in checkpoints.
NEEDED_BY = {
    "veto": None,
    "checkpoints": None,
    "commands": None,
    "rollouts": {"keep_text": True},
    "step_metrics": {"target_kl": 0.1},
    "steering": {"target_kl": 0.1},
    "learning_rate": {"target_kl": 0.1},
    "checkpoint_rollback": {"rollback": True},
    "regular_saves": {"rollback": True},
    "snapshot_rollback": {"rollback": "memory"},
    "dataset": {"checks": [lambda **_: []]},
}

# All are made up. Each holds CANARY, so that a search finds any of them, in either case, even if it was cut short.
CANARY = "zq7canary"
TOKEN = f"hf_{CANARY}{'a1' * 13}"
FROM_THE_ENVIRONMENT = f"{CANARY}-Of-The-Judge"
SECRETS = (
    TOKEN,
    TOKEN.upper(),
    FROM_THE_ENVIRONMENT,
    FROM_THE_ENVIRONMENT.upper(),
    f"api_org_{CANARY}{'b2' * 13}",
    f"sk-{CANARY}{'C3' * 10}",
    f"ghp_{CANARY}{'d4' * 14}",
    f"glpat-{CANARY}{'e5' * 6}",
    f"wandb_v1_{CANARY}{'f6' * 10}",
    f"Authorization: Bearer {CANARY}{'g7' * 6}",
    f"postgres://trainer:{CANARY}@db.invalid/runs",
)
LEAK = " ".join(SECRETS)


@pytest.fixture(scope="module", params=HARNESSES)
def harness(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param not in ("trl", "loop"):  # the analysis process is the same for all, and a thread is cheaper
            analyse_cheaply(patch)
        yield HARNESSES[request.param](request)


@pytest.fixture(scope="module")
def train(harness, tmp_path_factory):
    """Carries out a plan in a new folder."""
    return lambda plan: harness.train(plan, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def declared(harness, tmp_path_factory):
    return harness.capabilities(Plan(STEPS, save_every=2), tmp_path_factory.mktemp("unused"))


def skip_without(declared, capability):
    if isinstance(getattr(declared, capability), Missing):
        pytest.skip(f"This adapter declares {capability} missing.")


def stored(run, name):
    return whole_rounds(run.handle.run_dir) if name == "rounds" else rows(run.handle.run_dir / f"{name}.jsonl")


def with_groups(round_):
    return [(group, rollout) for group in round_["groups"] for rollout in group["rollouts"]]


@pytest.fixture(scope="module")
def unguarded(train):
    return train(Plan(STEPS, settings=None))


@pytest.fixture(scope="module")
def healthy(train):
    return train(Plan(STEPS, {"keep_text": True, "audit_budget": 0.1}, save_every=2))


def test_a_healthy_guarded_run_has_the_weights_of_an_unguarded_one_bit_for_bit(healthy, unguarded):
    assert not same(unguarded.after[1], unguarded.after[STEPS])
    assert same(healthy.after[STEPS], unguarded.after[STEPS])


def test_a_healthy_run_finishes_with_nothing_to_tell(healthy):
    handle = healthy.handle
    assert (handle.status, handle.stop_reason, handle.end_reason) == ("finished", None, None)
    assert (problems(handle), faults(handle.run_dir), stored(healthy, "actions")) == ([], [], [])
    assert f"step {STEPS} of {STEPS}" in latest(healthy.reports)


def test_every_step_is_recorded_in_order_with_the_trainers_numbers(harness, healthy):
    steps = stored(healthy, "steps")
    assert [row["step"] for row in steps] == list(range(1, STEPS + 1))
    for row in steps:
        rewards = [reward for _, _, reward in healthy.rollouts[row["step"]]]
        assert row["reward"] == pytest.approx(sum(rewards) / len(rewards))
        assert (row["beta"], row["learning_rate"]) == (BETA, healthy.learning_rates[row["step"]])
        assert all(math.isfinite(row[name]) for name in harness.step_metrics)
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-5)
    assert steps[-1]["kl"] > 1e-4


def test_every_rollout_is_recorded_in_its_group_and_round(healthy):
    rounds = stored(healthy, "rounds")
    assert [(round_["index"], round_["step"]) for round_ in rounds] == [(n, n) for n in range(1, STEPS + 1)]
    for round_ in rounds:
        assert [len(group["rollouts"]) for group in round_["groups"]] == [GROUP_SIZE] * GROUPS
        recorded = [(group["prompt"], one["completion"], one["reward"]) for group, one in with_groups(round_)]
        assert recorded == healthy.rollouts[round_["step"]]


def test_each_rollout_has_an_id_of_its_own_by_which_audits_name_it(healthy):
    by_id = {one["id"]: one for round_ in stored(healthy, "rounds") for _, one in with_groups(round_)}
    assert len(by_id) == STEPS * GROUPS * GROUP_SIZE
    samples = [sample for path in healthy.handle.run_dir.glob("audit/*.json") for sample in document(path)["samples"]]
    assert samples
    assert [by_id[sample["id"]]["completion"] for sample in samples] == [sample["completion"] for sample in samples]


def test_the_run_says_what_it_was_trained_and_guarded_with(healthy):
    settings = document(healthy.handle.run_dir / "run.json")["settings"]
    assert (settings["guard"]["keep_text"], settings["config"]["max_steps"]) == (True, STEPS)
    assert "torch" in document(healthy.handle.run_dir / "training_stack_versions.json")


@pytest.fixture(scope="module")
def troubled(train):
    """Its KL is soon far above the target. The gradients of step 8 are NaN, and all from step 10 on."""
    return train(Plan(30, {"target_kl": 1e-4}, bad_gradients={8, *range(10, 31)}))


def test_the_steered_beta_is_the_one_in_the_loss(train, troubled, unguarded):
    betas = {row["step"]: row["beta"] for row in stored(troubled, "steps")}
    assert betas[STEPS] > BETA
    by_hand = train(Plan(STEPS, settings=None, betas=betas))
    assert same(troubled.after[STEPS], by_hand.after[STEPS])
    assert not same(troubled.after[STEPS], unguarded.after[STEPS])


def test_a_non_finite_update_reaches_neither_weights_nor_optimizer(troubled):
    assert same(troubled.before[8], troubled.after[8])
    assert not same(troubled.before[9], troubled.after[9])
    assert [veto["step"] for veto in actions(troubled.handle.run_dir, "veto")][:2] == [8, 10]


def test_a_stop_ends_training_at_that_step(troubled):
    handle = troubled.handle
    (stop,) = actions(handle.run_dir, "stop")
    assert max(troubled.before) == stop["step"] == stored(troubled, "steps")[-1]["step"] < 15
    assert (handle.status, handle.stop_reason, handle.end_reason) == ("stopped", stop["reason"], stop["reason"])
    assert "Stopped by the guard" in latest(troubled.reports)


@pytest.mark.parametrize(("capability", "back_to"), [("checkpoint_rollback", 30), ("snapshot_rollback", 19)])
def test_a_rollback_restores_the_good_state_at_half_the_learning_rate(train, declared, capability, back_to):
    skip_without(declared, capability)
    settings = {"target_kl": 0.2, **NEEDED_BY[capability]}
    run = train(Plan(48, settings, save_every=5 * (capability == "checkpoint_rollback"), bursts={33, 34}))
    (action,) = actions(run.handle.run_dir, "rollback")
    next_step = action["step"] + 1
    assert same(run.before[next_step], run.after[back_to])
    assert not same(run.before[next_step], run.after[next_step])
    assert {run.learning_rates[step] for step in range(next_step, 49)} == {run.learning_rates[1] / 2}
    steps = {row["step"]: row for row in stored(run, "steps")}
    assert steps[next_step]["beta"] == steps[back_to + 1]["beta"]
    assert steps[next_step]["reward"] is not None
    assert (run.handle.status, faults(run.handle.run_dir)) == ("finished", [])
    assert {finding.severity for finding in problems(run.handle)} == {"warning"}
    assert f"went back to the state of step {back_to}" in latest(run.reports)


@pytest.mark.parametrize(
    ("error", "status", "reason"),
    [
        (RuntimeError("out of memory"), "crashed", "RuntimeError: out of memory"),
        (KeyboardInterrupt(), "interrupted", "KeyboardInterrupt"),
    ],
    ids=["an error", "ctrl-c"],
)
def test_what_ends_training_is_reported_and_raised_again(train, error, status, reason):
    run = train(Plan(STEPS, errors={3: error}))
    info = document(run.handle.run_dir / "run.json")
    assert run.error is error
    assert (run.handle.status, run.handle.end_reason) == (info["status"], info["reason"]) == (status, reason)
    assert f"{status.capitalize()} after step 2" in headline(run.reports)
    assert reason in latest(run.reports)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_resume_goes_on_in_the_same_folder_from_the_checkpoints_state(harness, tmp_path):
    settings = {"target_kl": 1e-4}
    first = harness.train(Plan(8, settings, save_every=4, errors={7: RuntimeError()}), tmp_path)
    first_steps = stored(first, "steps")
    second = harness.train(Plan(8, settings, save_every=4, resume_from=4), tmp_path)
    assert (second.handle.run_dir, second.handle.status) == (first.handle.run_dir, "finished")
    assert same(second.before[5], first.after[4])
    steps = stored(second, "steps")
    assert [row["step"] for row in steps] == [round_["index"] for round_ in stored(second, "rounds")] == [*range(1, 9)]
    assert steps[:4] == first_steps[:4]
    assert steps[4]["beta"] == first_steps[4]["beta"] != BETA
    assert stored(second, "set_aside/attempt-1/steps") == first_steps[4:]


def test_checks_and_group_by_get_the_datasets_rows(train, declared):
    skip_without(declared, "dataset")

    def prompt_length(prompts, **_):
        return list(map(len, prompts))

    run = train(Plan(1, {"checks": [prompt_length], "group_by": "note", "keep_text": True}, prompt_suffix=" now"))
    (round_,) = stored(run, "rounds")
    for group, rollout in with_groups(round_):
        assert (group["columns"]["note"], rollout["checks"]) == (" now", {"prompt_length": len(group["prompt"])})
    assert "## Reward by `note`" in latest(run.reports)


def test_this_suite_knows_every_capability_and_every_lack_of_one(harness, declared):
    assert set(NEEDED_BY) == {field.name for field in fields(Capabilities)}
    lacking = {name for name in NEEDED_BY if isinstance(getattr(declared, name), Missing)}
    assert lacking <= set(harness.missing)


def test_a_setting_that_needs_a_missing_capability_is_refused_before_anything_happens(harness, tmp_path):
    for capability, (setup, words) in harness.missing.items():
        plan = Plan(STEPS, NEEDED_BY[capability], setup)
        missing = getattr(harness.capabilities(plan, tmp_path), capability)
        with pytest.raises(ValueError, match=re.escape(words)) as refusal:
            harness.train(plan, tmp_path)
        (setting,) = plan.settings
        assert refusal.value.args == missing.error(setting).args
        assert not (tmp_path / "reports").exists()


@pytest.mark.parametrize(
    "part",
    [
        "grpo_guard.run.main_rank.Parcel.of",
        "grpo_guard.control.policy.InterventionPolicy.decide",
        "grpo_guard.control.policy.InterventionPolicy.note_checkpoint",
        "grpo_guard.sinks.outputs.Outputs.log",
    ],
    ids=lambda part: part.rpartition(".")[2],
)
def test_a_fault_in_the_guard_is_told_once_and_changes_nothing(train, unguarded, monkeypatch, caplog, part):
    monkeypatch.setattr(part, lambda *args, **kwargs: 1 / 0)
    run = train(Plan(3, save_every=2))
    assert (run.handle.status, len(stored(run, "steps"))) == ("finished", 3)
    assert same(run.after[3], unguarded.after[3])
    assert len([record for record in caplog.records if record.name == "grpo_guard"]) == 1
    assert "ZeroDivisionError" in faults(run.handle.run_dir)[0]["error"]
    assert "ZeroDivisionError" in latest(run.reports)


def leaky_completion(text):
    """One of three forms, each with secrets: prose, an agent's action, and chat messages with a secret as a key."""
    forms = (
        f"{text} {LEAK}",
        json.dumps({"action": TOKEN}),
        [{"role": "tool", "content": LEAK, TOKEN: 1, "password": CANARY}],
    )
    return forms[sum(text.encode()) % 3]


def cut_through_a_token(limit):
    """A message that a cut after `limit` characters would end in the middle of a token."""
    return FROM_THE_ENVIRONMENT.ljust(limit - len(TOKEN) // 2) + TOKEN


@pytest.fixture(scope="module")
def leaky(train):
    """A run with secrets wherever text can come in, which ends in a crash. It has what users' own code was given."""
    given = SimpleNamespace(hook=[], sink=[], scorer=[])

    def scorer(prompts, completions, **others):
        given.scorer.append((prompts, completions, others))
        raise ConnectionError(cut_through_a_token(500 - len("ConnectionError: ")))

    settings = {
        "keep_text": True,
        "csv": True,
        "audit_budget": 0.2,
        "audit_scorers": [scorer],
        "hooks": [given.hook.append],
        "sinks": [SimpleNamespace(send=given.sink.append)],
    }
    plan = Plan(
        STEPS,
        settings,
        save_every=2,
        errors={5: RuntimeError(cut_through_a_token(MAX_ERROR_CHARACTERS))},
        prompt_suffix=f" {LEAK}",
        rewrite=leaky_completion,
        logged={"note": LEAK, TOKEN: 1.0},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGE_API_KEY", FROM_THE_ENVIRONMENT)
        run = train(plan)
    run.given = given
    return run


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 10
    return [path.name for path in files if CANARY.encode() in path.read_bytes().lower()]


def test_no_secret_reaches_the_reports_folder(leaky):
    assert leaks(leaky.reports) == []
    assert CANARY not in str(load_rollouts(leaky.reports).to_pylist()).lower()  # which is stored compressed
    for group, rollout in with_groups(stored(leaky, "rounds")[0]):
        assert str(group["prompt"]).count(MASK) == len(SECRETS)
        assert MASK in str(rollout["completion"])
    assert MASK in latest(leaky.reports)


def test_no_secret_reaches_the_guards_state_in_a_checkpoint(leaky):
    assert CANARY not in (leaky.checkpoint(4) / "grpo_guard_state.json").read_text().lower()


def test_no_secret_reaches_a_pack(leaky, tmp_path):
    assert leaks(build_pack(leaky.handle.run_dir, tmp_path / "pack")) == []


@pytest.mark.parametrize("code", ["hook", "sink", "scorer"])
def test_no_secret_reaches_the_users_own_code(leaky, code):
    given = repr(getattr(leaky.given, code))
    assert MASK in given
    assert CANARY not in given.lower()


def test_an_error_is_masked_before_it_is_cut(leaky):
    assert leaky.handle.end_reason.count(MASK) == 2
    (fault,) = faults(leaky.handle.run_dir)
    assert fault["error"].count(MASK) == 2
    assert TOKEN in str(leaky.error)
