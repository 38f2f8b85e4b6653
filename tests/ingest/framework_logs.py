"""One made-up run, written as each framework writes its logs: its names, its layout, and the names that mislead."""

import json
import pprint
import random
from dataclasses import dataclass, replace

import pytest

PLANNED = 80
LOGGED = 60
EVAL_EVERY = 20


@dataclass(frozen=True)
class Truth:
    """What happened in a step. The names are those of StepMetrics, and no two values are alike."""

    reward: float
    kl: float
    entropy: float
    length: float
    tied_share: float
    truncated_share: float
    clip_ratio: float
    grad_norm: float
    loss: float
    held_out: float | None
    learning_rate: float = 2e-06
    beta: float = 0.04
    step_seconds: float = 12.5
    sampler_gap: float = 0.015
    sampler_probability_gap: float = 0.004
    sampler_kl: float = 0.0007


def sound_run(**changes):
    """A run that learns. Its values have three decimals, so that no framework's rounding changes them."""
    noise = random.Random(0)
    run = []
    for index in range(LOGGED):
        is_evaluated = (index + 1) % EVAL_EVERY == 0
        truth = Truth(
            reward=round(0.2 + index / 150 + noise.gauss(0, 0.02), 3),
            kl=round(0.005 + index / 1000, 3),
            entropy=round(0.9 + noise.gauss(0, 0.02), 3),
            length=round(205 + noise.gauss(0, 5), 1),
            tied_share=noise.choice((0.125, 0.25, 0.375)),
            truncated_share=noise.choice((0.031, 0.062)),
            clip_ratio=noise.choice((0.002, 0.003)),
            grad_norm=round(0.7 + noise.gauss(0, 0.05), 3),
            loss=round(noise.gauss(0, 0.02), 3),
            held_out=round(0.15 + index / 200, 3) if is_evaluated else None,
        )
        run.append(replace(truth, **changes))
    return run


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def from_ray(actor, text):
    """Ray puts the actor's name before each line that it prints."""
    return "".join(f"\x1b[36m({actor} pid=4242)\x1b[0m {line}\n" for line in text.splitlines())


def nested(row):
    tree = {}
    for name, value in row.items():
        *parents, leaf = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def write_events(folder, rows):
    """TensorBoard's own writer, given pairs of a step and its scalars."""
    writers = pytest.importorskip("tensorboard.summary.writer.event_file_writer")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    writer = writers.EventFileWriter(str(folder))
    for step, row in rows:
        for tag, value in row.items():
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            writer.add_event(Event(wall_time=1.7e9 + step, step=step, summary=summary))
    writer.close()


# verl and its forks


def _verl_shared(now):
    return {
        "global_seqlen/mean": 81234.5,
        "actor/pg_loss": now.loss,
        "actor/ppo_kl": 0.001,
        "actor/grad_norm": now.grad_norm,
        "actor/lr": now.learning_rate,
        "critic/score/mean": now.reward,
        "critic/score/max": 1.0,
        "critic/score/min": 0.0,
        "critic/rewards/mean": now.reward - 0.01,
        "critic/advantages/mean": -0.02,
        "critic/advantages/max": 1.5,
        "critic/returns/mean": -0.02,
        "response_length/mean": now.length,
        "response_length/max": 512.0,
        "response_length/clip_ratio": now.truncated_share,
        "prompt_length/mean": 96.5,
        "prompt_length/clip_ratio": 0.0,
        "timing_s/reward": 0.8,
        "timing_s/step": now.step_seconds,
    }


def _verl_validation(score):
    return {
        "val-aux/openai/gsm8k/reward/mean@4": score - 0.1,
        "val-core/openai/gsm8k/acc/best@4/mean": score + 0.2,
        "val-core/openai/gsm8k/acc/mean@4": score,
    }


def verl_row(step, now):
    row = _verl_shared(now) | {
        "actor/entropy": now.entropy,
        "actor/kl_loss": now.kl,
        "actor/kl_coef": now.beta,
        "actor/pg_clipfrac": now.clip_ratio,
        "actor/pg_clipfrac_lower": 0.0,
        "training/rollout_probs_diff_max": 0.4,
        "training/rollout_probs_diff_mean": now.sampler_probability_gap,
        "rollout_corr/kl": now.sampler_kl * 1.2,
        "rollout_corr/k3_kl": now.sampler_kl,
        "rollout_corr/training_ppl": 2.4,
        "training/global_step": step,
        "training/epoch": 0,
    }
    if now.held_out is not None:
        row |= _verl_validation(now.held_out)
    return row


def _verl_console(rows, show, actor="TaskRunner"):
    lines = [f"Total training steps: {PLANNED}"]
    for step, row in enumerate(rows, 1):
        lines.append(" - ".join([f"step:{step}", *(f"{name}:{show(value)}" for name, value in row.items())]))
    return from_ray(actor, "\n".join(lines))


def verl_console(run):
    return _verl_console([verl_row(step, now) for step, now in enumerate(run, 1)], repr)


def verl_file(run):
    return json_lines({"step": step, "data": verl_row(step, now)} for step, now in enumerate(run, 1))


def verl_kl_in_reward(run):
    """Release 0.7 logs a KL loss of 0 where it has none."""
    rows = []
    for step, now in enumerate(run, 1):
        row = verl_row(step, now) | {"actor/kl_loss": 0.0}
        del row["actor/kl_coef"]
        rows.append(row | {"actor/reward_kl_penalty": now.kl, "actor/reward_kl_penalty_coeff": now.beta})
    return _verl_console(rows, repr)


def tiny_zero_console(run):
    """Release 0.1, on which TinyZero and Search-R1 are built, prints three decimals."""
    rows = []
    for now in run:
        row = _verl_shared(now) | {"critic/kl": now.kl, "critic/kl_coeff": now.beta}
        row |= {"actor/entropy_loss": now.entropy, "actor/pg_clipfrac": now.clip_ratio}
        row |= {"critic/vf_loss": 0.3, "critic/vf_clipfrac": 0.4, "critic/grad_norm": 55.0}
        if now.held_out is not None:
            row["val/test_score/countdown"] = now.held_out
        rows.append(row)
    return _verl_console(rows, "{:.3f}".format, "main_task")


def verl_agent_console(run):
    rows = []
    for step, now in enumerate(run, 1):
        episodes = {"episode/reward/mean": 4.2, "episode/length/mean": 14.0, "episode/success_rate": 0.42}
        rows.append(verl_row(step, now) | episodes)
    return _verl_console(rows, repr)


def rllm_console(run):
    rows = []
    for step, now in enumerate(run, 1):
        tied = round(64 * now.tied_share)
        counts = {"batch/solve_none": tied - 2, "batch/solve_all": 2, "batch/solve_partial": 64 - tied}
        rows.append(verl_row(step, now) | counts)
    return _verl_console(rows, repr)


def _easyr1_row(now):
    row = _verl_shared(now) | {
        "actor/entropy_loss": now.entropy,
        "actor/kl_loss": now.kl,
        "actor/kl_coef": now.beta,
        "actor/pg_clipfrac_higher": now.clip_ratio,
        "actor/pg_clipfrac_lower": 0.0,
        "reward/overall": now.reward,
        "reward/accuracy": round(now.reward - 0.05, 3),
        "reward/format": round(now.reward + 0.3, 3),
    }
    if now.held_out is not None:
        row |= {"val/reward_score": now.held_out, "val/overall_reward": now.held_out, "val/format_reward": 0.9}
        row["val_response_length/mean"] = 150.0
    return nested(row)


def easyr1_file(run):
    return json_lines({"step": step, **_easyr1_row(now)} for step, now in enumerate(run, 1))


def easyr1_console(run):
    yaml = pytest.importorskip("yaml")
    config = {"algorithm": {"kl_coef": 0.04}, "worker": {"actor": {"optim": {"lr": 2e-06}}, "reward": {"num_cpus": 1}}}
    blocks = [f"Config\n{yaml.dump(config, indent=2)}"]
    for step, now in enumerate(run, 1):
        blocks.append(f"Step {step}\n{yaml.dump(_easyr1_row(now), indent=2)}")
    return from_ray("Runner", "\n".join(blocks))


# OpenRLHF


def _openrlhf_row(now):
    return {
        "policy_loss": now.loss,
        "actor_lr": now.learning_rate,
        "actor_grad_norm": now.grad_norm,
        "entropy_loss": now.entropy,
        "score": 0.77,
        "reward": now.reward,
        "return": now.reward - 0.1,
        "response_length": now.length,
        "total_length": now.length + 96,
        "response_clip_ratio": now.truncated_share,
        "group_reward_std": 0.35,
        "kl": now.kl,
        "logprobs_diff": 0.3,
        "ppo_clip_ratio": now.clip_ratio,
        "ppo_kl": 0.001,
        "vllm_kl": now.sampler_kl,
        "timing/ppo_train": 3.0,
        "timing/step_total": now.step_seconds,
    }


def _openrlhf_evaluation(score):
    return {"eval_math_pass4": score + 0.2, "eval_math_pass1": score, "eval_math_truncated_rate": 0.01}


def openrlhf_console(run):
    header = "INFO 05-01 12:00:00 ppo_trainer.py:551]"
    micro_batch = "act_loss=0.1, reward=0.875, return=0.8, gen_len=99, tot_len=195, kl=0.5, act_lr=2e-6"
    lines = []
    for step, now in enumerate(run, 1):
        lines.append(f"Train epoch [1/1]: 100%|██████████| 8/8 [00:03<00:00,  2.61it/s, {micro_batch}]")
        lines.append(f"{header} ✨ Global step {step}: {_openrlhf_row(now)}")
        if now.held_out is not None:
            scores = _openrlhf_evaluation(now.held_out)
            lines.append(f"{header} ✨ Evaluation completed in 0:01:02, global_step {step}, eval_metrics: {scores}")
    return from_ray("PPOTrainer", "\n".join(lines))


def openrlhf_events(run):
    rows = []
    for step, now in enumerate(run, 1):
        rows.append((step, {f"train/{name}": value for name, value in _openrlhf_row(now).items()}))
        if now.held_out is not None:
            rows.append((step, {f"eval/{name}": value for name, value in _openrlhf_evaluation(now.held_out).items()}))
    return rows


# ms-swift and TRL


def _trainer_row(step, now):
    """What transformers' Trainer logs, and the lengths that all of TRL's trainers add."""
    return {
        "loss": now.loss,
        "grad_norm": now.grad_norm,
        "learning_rate": now.learning_rate,
        "completions/mean_length": now.length,
        "completions/max_length": 512.0,
        "completions/clipped_ratio": now.truncated_share,
        "epoch": step / PLANNED,
    }


def _trainer_state(rows):
    return json.dumps({"global_step": LOGGED, "max_steps": PLANNED, "log_history": rows}, indent=2)


def ms_swift_file(run):
    rows = []
    for step, now in enumerate(run, 1):
        progress = {"global_step/max_steps": f"{step}/{PLANNED}", "elapsed_time": f"{step}m 0s"}
        row = {"reward": now.reward, "reward_std": 0.35, "frac_reward_zero_std": now.tied_share, "kl": now.kl}
        row |= {"entropy/max": 3.0, "entropy/mean": now.entropy, "clip_ratio/region_mean": now.clip_ratio}
        row |= {"rollout_correction/kl": now.sampler_kl * 1.2, "rollout_correction/k3_kl": now.sampler_kl}
        rows.append(_trainer_row(step, now) | row | {"rewards/MathAccuracy/mean": now.reward} | progress)
        if now.held_out is not None:
            rows.append({"eval_loss": 0.0, "eval_runtime": 9.0, "eval_reward": now.held_out} | progress)
    return json_lines(rows)


def trl_cispo_state(run):
    rows = []
    for step, now in enumerate(run, 1):
        row = {"reward": now.reward, "frac_reward_zero_std": now.tied_share, "kl": now.kl, "entropy": now.entropy}
        rows.append(_trainer_row(step, now) | row | {"cispo_clip_ratio": now.clip_ratio, "step": step})
        if now.held_out is not None:
            scores = {"eval_math_loss": 0.0, "eval_math_runtime": 9.0, "eval_math_reward_std": 0.3}
            rows.append(scores | {"eval_math_reward": now.held_out, "step": step})
    return _trainer_state(rows)


def trl_async_state(run):
    rows = []
    for step, now in enumerate(run, 1):
        row = {"reward_trained": 0.5, "reward_zero_std_groups": 0.1, "reward": now.reward, "reward_group_std": 0.4}
        row |= {"rewards/acc/mean": now.reward, "rewards/acc/group_std": 0.5 - step / 150}
        row |= {"frac_zero_std_groups": now.tied_share, "entropy": now.entropy, "sample/staleness_mean": 1.2}
        row |= {"sampling/sampling_logp_difference/mean": now.sampler_gap, "clip_ratio/region_mean": now.clip_ratio}
        rows.append(_trainer_row(step, now) | row | {"perf/step_s": now.step_seconds, "step": step})
    return _trainer_state(rows)


def trl_early_async_state(run):
    """Until release 1.10 at least, its `kl` is measured against the sampler."""
    rows = []
    for step, now in enumerate(run, 1):
        row = {"reward": now.reward, "reward_std": 0.4, "rewards/acc": now.reward, "ratio": 1.0, "kl": now.sampler_kl}
        row |= {"entropy": now.entropy, "clip_ratio": now.clip_ratio, "train_seq_len": 700.0}
        rows.append(_trainer_row(step, now) | row | {"weight_sync_time_s": 0.4, "step": step})
    return _trainer_state(rows)


def trl_sdpo_state(run):
    rows = []
    for step, now in enumerate(run, 1):
        own = {"reward_mean": now.reward, "reward_std": 0.4, "reward_min": 0.0, "reward_max": 1.0}
        own |= {"group_reward_std_mean": 0.3, "flat_group_fraction": now.tied_share, "rewards/acc": now.reward}
        own |= {"success_sample_fraction": 0.6, "distillation_loss": 0.8, "server_logprob_abs_diff": 0.5}
        row = {f"self_distillation/{name}": value for name, value in own.items()}
        rows.append(_trainer_row(step, now) | row | {"step": step})
    return _trainer_state(rows)


# tinker-cookbook


def _tinker_episodes(prefix, reward, now):
    return {
        f"{prefix}/ac_tokens_per_turn": now.length,
        f"{prefix}/ob_tokens_per_turn": 96.5,
        f"{prefix}/turns_per_episode": 1.0,
        f"{prefix}/total_episodes": 512,
        f"{prefix}/reward/total": reward,
        f"{prefix}/format": 0.95,
        f"{prefix}/correct": reward + 0.005,
        f"{prefix}/by_group/frac_mixed": 1 - now.tied_share,
        f"{prefix}/by_group/frac_all_good": 0.025,
        f"{prefix}/by_group/frac_all_bad": now.tied_share - 0.025,
    }


def _tinker_row(step, now):
    row = {"progress/batch": step, "optim/lr": now.learning_rate, "progress/done_frac": (step + 1) / PLANNED}
    if now.held_out is not None:
        row |= _tinker_episodes("test/env/all", now.held_out, replace(now, length=150.0, tied_share=1.0))
    row |= _tinker_episodes("env/gsm8k", now.reward + 0.1, replace(now, length=120.0))
    row |= _tinker_episodes("env/all", now.reward, now)
    row |= {"optim/kl_sample_train_v1": now.sampler_kl * 1.2, "optim/kl_sample_train_v2": now.sampler_kl}
    return row | {"optim/entropy": now.entropy, "kl_policy_base": now.kl, "time/total": now.step_seconds}


def tinker_file(run):
    return json_lines({"step": step, **_tinker_row(step, now)} for step, now in enumerate(run))


def tinker_console(run):
    lines = []
    for step, now in enumerate(run):
        cells = {}
        for name, value in sorted(_tinker_row(step, now).items()):
            cells[name] = f"{value:.6f}" if isinstance(value, float) else str(value)
        left, right = max(map(len, cells)), max(map(len, cells.values()))
        lines += ["tinker_cookbook.utils.ml_log:279 [INFO] ", f"Step {step}".center(left + right + 7)]
        lines += [f"┏━{'━' * left}━┳━{'━' * right}━┓", f"┃ {'Metric':{left}} ┃ {'Value':{right}} ┃"]
        lines.append(f"┡━{'━' * left}━╇━{'━' * right}━┩")
        lines += [f"│ {name:{left}} │ {value:{right}} │" for name, value in cells.items()]
        lines.append(f"└─{'─' * left}─┴─{'─' * right}─┘")
    return "\n".join(lines) + "\n"


# prime-rl


def _prime_rl_rows(run, orchestrator, scope):
    """The orchestrator and the trainer each log rows of their own for a step."""
    for step, now in enumerate(run):
        yield {"step": step, **orchestrator(now), "progress/ckpt_step": max(step - 1, 0)}
        yield {"step": step, "optim/lr": now.learning_rate, "optim/grad_norm": now.grad_norm}
        tokens = {f"entropy{scope}/mean": now.entropy, f"mismatch_kl{scope}/mean": now.sampler_kl}
        yield {"step": step, "loss/mean": now.loss, f"mismatch_kl{scope}/max": 2.0, **tokens}


def prime_rl_export(run):
    def orchestrator(now):
        row = {"reward/mean": now.reward, "reward/gsm8k": now.reward + 0.1, "reward/math": now.reward - 0.1}
        row |= {"seq_len/mean": now.length + 96, "decode_len/mean": now.length}
        row |= {"is_truncated/mean": now.truncated_share, "batch/effective_batch_size": 1 - now.tied_share}
        row |= {"batch/solve_none": now.tied_share - 0.025, "batch/solve_all": 0.025}
        return row if now.held_out is None else row | {"val_reward/mean": now.held_out}

    return json_lines(_prime_rl_rows(run, orchestrator, ""))


def prime_rl_file(run):
    def orchestrator(now):
        row = {}
        for scope, reward in (("agg/effective", 0.5), ("gsm8k/all", 0.9), ("agg/all", now.reward)):
            own = {"reward/mean": reward, "num_total_tokens/mean": 301.0, "num_output_tokens/mean": now.length}
            own |= {"is_truncated/mean": now.truncated_share, "solved_some": 1 - now.tied_share}
            own |= {"solved_none": now.tied_share - 0.025, "solved_all": 0.025}
            row |= {f"train/{scope}/{name}": value for name, value in own.items()}
        if now.held_out is not None:
            row |= {"eval/aime/effective/pass@4": 0.8, "eval/aime/all/avg@4": now.held_out}
        return row

    return json_lines({"time": 1.7e9, **row} for row in _prime_rl_rows(run, orchestrator, "/all"))


def prime_rl_console(run):
    lines = []
    for step, now in enumerate(run):
        start = f"12:00:00 SUCCESS Step {step} | Time: {now.step_seconds:.2f}s"
        validation = "" if now.held_out is None else f" Val. Reward: {now.held_out:.4f} |"
        lines.append(
            f"{start} | Reward: {now.reward:.4f} |{validation} Throughput: 9000.0 tokens/s | "
            f"Seq. Length: {now.length + 96:.1f} tokens/sample | Async Level: 1 | Max. Off-Policy Level: 0"
        )
        lines.append(
            f"{start} | Loss: {now.loss:.4f} | Entropy: {now.entropy:.4f} | Mismatch KL: {now.sampler_kl:.4f} | "
            f"Grad. Norm: {now.grad_norm:.4f} | LR: {now.learning_rate:.2e} | Throughput: 7000 tokens/s | "
            "MFU: 31.0% | Peak Mem.: 40.5 GiB"
        )
    return "\n".join(lines) + "\n"


# slime


def slime_console(run, updates=1):
    """Its lines `step N` count the optimizer's updates, of which a rollout may get several."""
    lines = []
    for index, now in enumerate(run):
        rollout = {"response_lengths": now.length, "rewards": 1e-9, "truncated": now.truncated_share}
        rollout |= {"raw_reward": now.reward, "total_lengths": now.length + 96, "log_probs": -0.3, "kl": 0.0}
        train = {"loss": now.loss, "pg_loss": now.loss, "entropy_loss": now.entropy, "pg_clipfrac": now.clip_ratio}
        train |= {"ppo_kl": 0.001, "train_rollout_logprob_abs_diff": now.sampler_gap, "kl_loss": now.kl}
        train |= {"grad_norm": now.grad_norm, "lr-pg_0": now.learning_rate, "lr-pg_1": now.learning_rate}
        lines.append(f"perf {index}: { {'rollout/zero_std/count_0.0': 7, 'perf/rollout_time': 9.0} }")
        lines.append(f"rollout {index}: { {f'rollout/{name}': value for name, value in rollout.items()} }")
        for update in range(index * updates, (index + 1) * updates):
            row = {f"train/{name}": value for name, value in train.items()} | {"train/step": update}
            lines.append(f"step {update}: {row}")
        if now.held_out is not None:
            lines.append(f"eval {index}: { {'eval/aime': now.held_out, 'eval/aime-truncated_ratio': 0.6} }")
    return from_ray("MegatronTrainRayActor", "\n".join(f"[2026-01-05 12:00:00] data.py:133 - {x}" for x in lines))


def slime_console_with_two_updates(run):
    return slime_console(run, updates=2)


# NeMo-RL


def nemo_rl_events(run):
    rows = []
    for step, now in enumerate(run, 1):
        if now.held_out is not None:
            rows.append((step, {"validation/accuracy": now.held_out, "validation/avg_length": 150.0}))
        train = {"loss": now.loss, "grad_norm": now.grad_norm, "reward": now.reward, "lr": now.learning_rate}
        train |= {"mean_prompt_length": 96.5, "mean_total_tokens_per_sample": 301.0, "probs_ratio": 1.0}
        train |= {"mean_gen_tokens_per_sample": now.length, "truncation_rate": now.truncated_share}
        train |= {"kl_penalty": now.kl, "gen_kl_error": now.sampler_kl, "policy_kl_error": 0.9}
        train |= {"token_mult_prob_error": 1.02, "sampling_importance_ratio": 1.0, "approx_entropy": now.entropy}
        rows.append((step, {f"train/{name}": value for name, value in train.items()}))
        rows.append((step, {"timing/train/reward_calculation": 0.1, "timing/train/total_step_time": now.step_seconds}))
    return rows


def nemo_rl_console(run, steps_an_epoch=PLANNED):
    """Its heading counts the steps of an epoch."""
    rule = "=" * 25
    lines = []
    for index, now in enumerate(run):
        epoch, position = divmod(index, steps_an_epoch)
        if position == 0:
            lines += ["", f"{rule} Epoch {epoch + 1}/{PLANNED // steps_an_epoch} {rule}"]
        lines += ["", f"{rule} Step {position + 1}/{steps_an_epoch} {rule}", "▶ Preparing batch..."]
        if now.held_out is not None:
            lines += [f"▶ Starting validation at step {index + 1}...", "", "📊 Validation Results:"]
            lines += [f"    • Accuracy: {now.held_out:.4f}", "    • Average response length: 150.0 tokens"]
        lines += [f"Logged data to logs/exp_001/train_data_step{index + 1}.jsonl", "", "📊 Training Results:"]
        lines += [f"  • Loss: {now.loss:.4f}", f"  • Generation KL Error: {now.sampler_kl:.4f}"]
        lines += [f"  • Avg Reward: {now.reward:.4f}", f"  • Mean Generation Length: {now.length:.4f}"]
        lines += ["", "⏱️  Timing:", f"  • Total step time: {now.step_seconds:.2f}s"]
        lines += ["  • generation: 8.00s (64.0%)", "  • reward_calculation: 0.10s (0.8%)"]
    return "\n".join(lines) + "\n"


def nemo_rl_console_of_two_epochs(run):
    return nemo_rl_console(run, steps_an_epoch=PLANNED // 2)


# SkyRL


def skyrl_console(run):
    blocks = []
    for step, now in enumerate(run, 1):
        row = {"reward/avg_raw_reward": now.reward, "reward/avg_pass_at_8": 0.9, "reward/mean_positive_reward": 0.8}
        row |= {"loss/avg_final_rewards": now.reward - 0.01, "generate/avg_num_tokens": now.length}
        row |= {"policy/policy_kl": now.kl, "policy/policy_entropy": now.entropy, "policy/policy_loss": now.loss}
        row |= {"policy/ppo_clip_ratio": now.clip_ratio, "policy/raw_grad_norm": now.grad_norm}
        row |= {"policy/policy_lr": now.learning_rate, "policy/rollout_train_prob_diff_mean": 1.0007}
        if now.held_out is not None:
            row |= {"eval/all/avg_score": now.held_out, "eval/all/pass_at_4": 0.8}
        shown = {name: f"{value:.4f}" for name, value in row.items()} | {"trainer/global_step": step}
        header = "2026-01-05 12:00:00.000 | INFO     | skyrl_train.utils.tracking:log:183 -"
        blocks.append(f"{header} Step {step}: \n{pprint.pformat(shown)}")
    return from_ray("skyrl_entrypoint", "\n".join(blocks))
