"""What a training loop of one's own prints."""

import io

import pytest

from grpo_guard.ingest import console
from grpo_guard.ingest.assembly import log_of
from grpo_guard.ingest.log import read_log
from grpo_guard.ingest.metadata import LogError, LogMetadata
from grpo_guard.ingest.row_store import RowStore
from tests.ingest.test_names import COUNT, KL, REWARD, STEPS, column

OPENING = "Loading model...\nlearning_rate: 1e-06\nbeta: 0.04\nmax_steps: 400\nBaseline reward: 0.9\n"
CLOSING = "Training complete!\nFinal reward: 0.99\nBest reward: 1.0 at step 7\nwandb: train/reward 0.98\n"
COMPLETION = "Step 1: Add 3 and 4 to get 7.\nStep 2: The length is 12, so the total score is 19.\n"
# Each is what one step prints: its number, its reward and its KL.
LOOPS = [
    "[ep 1/1] ({s}/400) Loss: 0.02, Avg Reward: {r}, KL: {k}, LR: 1.0e-06",
    "Iter {s} | R={r} | KL={k}",
    "step {s} reward {r} kl {k}",
    "2025-03-01 12:00:07,123 - __main__ - INFO - Step {s}: loss=0.1, mean_reward={r}, kl={k}",
    "INFO:root:[GRPO] update {s}/400 - reward: {r} - kl_div: {k} - time: 1.2s",
    "[03/01/2025 12:00:07] [rank0] step={s:05d} reward={r}±0.3 kl={k} tok/s=1,234",
    "[{s}/400] reward (mean): {r}\tKL (ref): {k}\tacc: 12.5%",
    "[Step {s:>4}/400]  Reward:  {r:>8}  KL: {k:>8}  Avg reward (last 10): 0.3",
    "Epoch 1, Batch {s}: avg reward = {r}, kl = {k}, reward time = 3s",
    "step {s} | reward: mean={r} std=0.2 max=1.0 | kl={k}",
    "Finished iteration {s} with rewards=[{r}, {r}] and kl=tensor({k}, device='cuda:0')",
    "step {s} rewards: ['{r}', '{r}'] kl: {k}",
    "Mean reward at step {s}: {r}\nKL at step {s}: {k}",
    "[INFO] test_grpo: valid samples: 8, step {s} | rewards: total={r} std=0.1 | kl {k}",
    "Step {s}: {{'loss': 0.1, 'mean_reward': {r}, 'kl': {k}}}",
    "===== Step {s}/400 =====\n  Mean reward: {r}\n  Loss: 0.1\n  KL: {k}\n",
    "Step {s}\nRewards:\n  mean: {r}\n  format: 0.1\nKL divergence: {k}",
    "Average Reward: {r}\nIteration 1/1, Step {s}/400, GRPO iter 1/1, loss: 0.1, kl: {k}",
    "[step {s}] rollout done, reward={r}\n[step {s}] loss=0.1 kl={k}",
    "Step {s}\n  Sample 0: reward=1.0\n  Sample 1: reward=0.0\n  reward={r} kl={k}",
    "reward: 1.0\nreward: 0.0\nstep {s} | reward {r} | kl {k}",
    "step {s} | reward {r} | kl {k}\n" + COMPLETION,
    "step {s} | reward {r} | kl {k}\n[eval] step {s} | reward 0.9 | kl 7",
    "-----------\n| rollout/ep_rew_mean | {r} |\n| time/iterations | {s} |\n| train/kl | {k} |\n-----------",
    "\rTraining:   1%|#  | {s}/400 [00:07<10:00,  1.5s/it, reward={r}, kl={k}]" * 2,
    "\r  1%|#  | {s}/400 [00:07<10:00,  1.5s/it]Step {s}: reward={r}, kl={k}",
    "step {s} | reward (mean/std): {r}/0.2 | kl -> {k}",
    "- **Step {s}**: reward = **{r}**, KL = `{k}`",
    "步骤 {s}/400, 平均奖励\uff1a{r}, KL散度: {k}",
    "step {s} | kl={k} | rewards={{'format': 0.1, 'total': {r}}}",
    "Step {s}\n  Gen 1: reward=1.0\n  Gen 2: reward=0.0\n  Mean reward: {r}\n  KL: {k}",
    "Train step {s}/400 done.\n│ rollout/reward │ {r} │ actor/kl │ {k} │",
    "GRPO step {s}/400\n rollout mean reward {r}\n kl {k}",
]


def printed(loop):
    return "".join(loop.format(s=s, r=r, k=k) + "\n" for s, r, k in zip(STEPS, REWARD, KL, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "log").write_text(text, encoding="utf-8")
        return read_log(tmp_path / "log")

    return read


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("is_bare", [True, False])
def test_a_loops_lines_give_its_steps_whatever_stands_around_them(read, loop, is_bare):
    log = read(printed(loop).rstrip("\n") if is_bare else OPENING + printed(loop) + CLOSING)
    assert [column(log, field) for field in ("step", "reward", "kl", "length")] == [STEPS, REWARD, KL, [None] * COUNT]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_log_that_comes_line_by_line_ends_as_one_that_is_read_whole(read, loop, tmp_path):
    metadata = LogMetadata()
    store = RowStore(metadata)
    for number, line in enumerate(io.StringIO(printed(loop), newline=None), 1):
        for row in console.rows_of([line], metadata):
            store.add(row)
        if number % 10 == 0:
            log_of(tmp_path, store, metadata, None)
    grown, whole = log_of(tmp_path, store, metadata, None), read(printed(loop))
    assert (list(grown.steps()), grown.notes) == (list(whole.steps()), whole.notes)


def test_lines_without_a_step_are_counted(read):
    log = read(printed("loss: 0.1, reward: {r}"))
    assert (log.numbered, column(log, "reward")) == (False, REWARD)


def test_a_step_that_starts_again_with_each_epoch_is_counted_on(read):
    lines = [f"Epoch {index // 8 + 1}/5 Step {index % 8 + 1}/8 reward={r}\n" for index, r in enumerate(REWARD)]
    lines.insert(8, "Epoch 1 done, loss: 0.1, avg reward: 0.9\n")
    log = read("".join(lines))
    assert (column(log, "step"), column(log, "reward"), log.planned_steps) == (STEPS, REWARD, 40)


def test_a_bar_that_is_drawn_before_and_after_its_count_moves_gives_each_step_once(read):
    rewards = [0.0, 0.0, 0.5, 0.5]
    draws = [(count + moved, reward) for count, reward in enumerate(rewards) for moved in (0, 1)] + [(4, 0.5)]
    log = read("".join(f"\r 10%|#| {count}/4 [00:01<00:09, 1it/s, reward={reward}]" for count, reward in draws))
    assert column(log, "reward") == rewards


@pytest.mark.parametrize(
    "evaluation", ["Eval accuracy: 45.0%", "Validation results:\n  accuracy: 9/20", "[test] step 2 | reward 0.45"]
)
def test_an_evaluations_lines_give_the_held_out_score(read, evaluation):
    log = read(f"step 1 | reward 0.1\nstep 2 | reward 0.2\n{evaluation}\nstep 3 | reward 0.3\n")
    assert (column(log, "reward"), column(log, "held_out")) == ([0.1, 0.2, 0.3], [None, 0.45, None])


def test_a_console_without_a_reward_is_refused_with_the_names_of_its_numbers(read):
    with pytest.raises(LogError, match=r"It has: step, payoff, loss\. .*--map reward=NAME"):
        read(printed("step {s} | payoff: {r} | loss: {k}"))


def test_what_is_printed_after_a_crash_does_not_undo_it(read):
    crash = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nValueError: bad\nloss: 0.1\n'
    assert read(printed(LOOPS[1]) + crash).error == "ValueError: bad"


@pytest.mark.parametrize(
    "fragment",
    [
        "ss': 0.0, 'grad_norm': 0.5, 'reward': 0.25, 'kl': 0.5, 'epoch': 0.1}",
        "'loss': 0.0, 'grad_norm': 0.5, 'reward': 0.25, 'kl': 0.5",
        "step 7: reward=0.25, kl=0.5",
    ],
)
def test_a_pasted_fragment_is_read(read, fragment):
    (row,) = read(fragment).steps()
    assert (row.reward, row.kl) == (0.25, 0.5)


def test_a_line_is_read_the_same_after_other_lines_of_its_print_statement(read):
    written = {"0.5": 0.5, "-0.25": -0.25, "1e-06": 1e-6, "12,345.5": 12345.5, "45%": 0.45, ".5": 0.5, "7": 7.0}
    lines = [f"step {step}/400 | reward: {text} | kl: 0.1\n" for step, text in enumerate([*written] * 2, 1)]
    assert column(read("".join(lines)), "reward") == [*written.values()] * 2
