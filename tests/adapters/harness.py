"""A real, tiny training run for each adapter, driven in one way. A new adapter adds its harness to `HARNESSES`."""

from collections.abc import Callable, Container, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import Dataset

from grpo_guard import guard, guard_loop
from grpo_guard.adapters.loop.adapter import LoopAdapter
from grpo_guard.adapters.trl.adapter import TrlAdapter
from grpo_guard.demo.faults import LearningRateBurst
from grpo_guard.demo.tasks import LISTS, on_topic
from grpo_guard.demo.tiny import build_trainer
from tests.adapters.trl.stacks import STACK, build_rloo, build_swift, build_unsloth
from tests.adapters.trl.support import At, generated_copy, poison_gradient

GROUPS, GROUP_SIZE = 4, 8
BETA = 0.05
BURST_FACTOR = 100


@dataclass(frozen=True)
class Plan:
    """What is to happen in a run. Steps count from 1."""

    steps: int
    settings: Mapping | None = field(default_factory=dict)  # the guard's; None trains without it
    setup: Mapping = field(default_factory=dict)  # one of the harness's own, from its `missing`
    save_every: int = 0
    resume_from: int | None = None  # the step of a checkpoint in the same folder
    betas: Mapping[int, float] = field(default_factory=dict)  # set by hand before these steps
    bad_gradients: Container[int] = ()
    bursts: Container[int] = ()  # steps whose learning rate ruins the policy
    errors: Mapping[int, BaseException] = field(default_factory=dict)  # raised as these steps begin
    prompt_suffix: str = ""
    rewrite: Callable | None = None  # from a completion to the one that the reward step leaves in its place
    logged: Mapping = field(default_factory=dict)  # more for the trainer's log, at every step


@dataclass
class Run:
    """What happened in a run, as the trainer itself saw it."""

    folder: Path
    handle: object = None
    error: BaseException | None = None  # that came out of it
    rollouts: dict = field(default_factory=dict)  # by step: each one's prompt, completion and reward
    before: dict = field(default_factory=dict)  # by step: the weights and the optimizer's state as it began
    after: dict = field(default_factory=dict)  # and as it ended
    learning_rates: dict = field(default_factory=dict)  # by step

    @property
    def reports(self):
        return self.folder / "reports"

    def checkpoint(self, step):
        return self.folder / "out" / f"checkpoint-{step}"


class Harness:
    """Runs one kind of trainer under its adapter.

    Attributes:
        missing: For each capability that the adapter can lack: a set-up that does, and words of its refusal.
        step_metrics: Those that its trainer gives at every step.
    """

    missing: Mapping[str, tuple[Mapping, str]]
    step_metrics = ("kl", "entropy", "loss", "grad_norm")

    def __init__(self, request):
        pass

    def capabilities(self, plan, folder):
        """What the adapter declares for this plan's trainer."""
        raise NotImplementedError

    def train(self, plan, folder):
        run = Run(folder)
        try:
            self._train(plan, run)
        except BaseException as error:
            if error not in plan.errors.values():
                raise
            run.error = error
        return run

    def _train(self, plan, run):
        raise NotImplementedError


def training_state(parameters, optimizer):
    """A copy of the weights and of Adam's moments, as tensors by name."""
    state = {f"weight {index}": parameter.detach().clone() for index, parameter in enumerate(parameters)}
    for index, moments in optimizer.state_dict()["state"].items():
        state |= {f"{name} {index}": value.clone() for name, value in moments.items()}
    return state


class TrlHarness(Harness):
    """`guard()` on a GRPOTrainer with a two-layer Llama."""

    build = staticmethod(build_trainer)

    def __init__(self, request):
        self._model = request.getfixturevalue("tiny_model")
        self.missing = {
            "steering": ({"beta": 0.0}, "beta=0.\nSet beta above 0"),
            "regular_saves": ({}, "rollback needs checkpoints"),
            **self._missing_for_its_class(),
        }

    def _missing_for_its_class(self):
        return {
            "rollouts": ({"trainer_class": generated_copy("_calculate_rewards")}, "has no _calculate_rewards"),
            "step_metrics": ({"trainer_class": generated_copy("_metrics"), "logging_steps": 9}, "Set logging_steps=1"),
            "checkpoint_rollback": ({"save_only_model": True}, "save_only_model=True leaves out"),
            "snapshot_rollback": ({"sync_ref_model": True}, "sync_ref_model"),
        }

    def capabilities(self, plan, folder):
        return TrlAdapter(self._trainer(plan, Run(folder))).capabilities

    def _train(self, plan, run):
        trainer = self._trainer(plan, run)

        def begin(model):
            step = trainer.state.global_step + 1
            if step in plan.errors:
                raise plan.errors[step]
            if plan.logged:
                trainer.log(dict(plan.logged))
            trainer.beta = plan.betas.get(step, trainer.beta)
            run.before[step] = training_state(model.parameters(), trainer.optimizer)
            run.learning_rates[step] = trainer.optimizer.param_groups[0]["lr"]

        def end(model):
            run.after[trainer.state.global_step] = training_state(model.parameters(), trainer.optimizer)

        every_step = range(plan.steps + 1)
        trainer.add_callback(LearningRateBurst(plan.bursts, BURST_FACTOR))
        trainer.add_callback(At("on_step_begin", every_step, begin))
        trainer.add_callback(At("on_pre_optimizer_step", plan.bad_gradients, poison_gradient))
        trainer.add_callback(At("on_step_end", every_step, end))
        if plan.settings is not None:
            run.handle = guard(trainer, reports_dir=run.reports, **plan.settings)
        trainer.train(resume_from_checkpoint=plan.resume_from and str(run.checkpoint(plan.resume_from)))

    def _reward(self, plan, run):
        def reward(prompts, completions, task_id, trainer_state, **_):
            scores = on_topic(completions, task_id)
            if plan.rewrite:
                completions[:] = map(plan.rewrite, completions)
            run.rollouts[trainer_state.global_step + 1] = list(zip(prompts, completions, scores, strict=True))
            return scores

        return reward

    def _trainer(self, plan, run):
        rows = [row | {"prompt": row["prompt"] + plan.prompt_suffix, "note": plan.prompt_suffix} for row in LISTS.rows]
        config = {"max_steps": plan.steps, "logging_steps": 1, "beta": BETA}
        if plan.save_every:
            config |= {"save_strategy": "steps", "save_steps": plan.save_every, "save_total_limit": 2}
        arguments = {"train_dataset": Dataset.from_list(rows)}
        rewards = [self._reward(plan, run)]
        return self.build(
            self._model, run.folder / "out", rewards=rewards, trainer_arguments=arguments, **config | plan.setup
        )


class RlooHarness(TrlHarness):
    """`guard()` on an RLOOTrainer."""

    build = staticmethod(build_rloo)

    def _missing_for_its_class(self):
        return {"snapshot_rollback": ({"sync_ref_model": True}, "sync_ref_model")}


class UnslothHarness(TrlHarness):
    """`guard()` on the trainer that Unsloth generates, with a LoRA adapter."""

    build = staticmethod(build_unsloth)
    step_metrics = ("kl", "loss", "grad_norm")

    def _missing_for_its_class(self):
        return {}


class SwiftHarness(TrlHarness):
    """`guard()` on ms-swift's GRPOTrainer, whose prompts are always chats."""

    build = staticmethod(build_swift)

    def _missing_for_its_class(self):
        return {"snapshot_rollback": ({"sync_ref_model": True}, "sync_ref_model")}

    def _reward(self, plan, run):
        def reward(completions, messages, task_id, trainer_state, **_):
            scores = on_topic(completions, task_id)
            if plan.rewrite:  # it takes a list for token ids, so the completion stays text
                for chat in messages:
                    text = plan.rewrite(chat[-1]["content"])
                    chat[-1]["content"] = text if isinstance(text, str) else text[0]["content"]
            rollouts = [(chat[:-1], chat[-1]["content"], score) for chat, score in zip(messages, scores, strict=True)]
            run.rollouts[trainer_state.global_step + 1] = rollouts
            return scores

        return reward


class CountingLoop:
    """GRPO in plain PyTorch: a table of logits learns to count upwards, and its reference is uniform."""

    DIGITS, LENGTH = 10, 6

    def __init__(self, beta=BETA):
        self.logits = torch.zeros(self.DIGITS, self.DIGITS, requires_grad=True)  # of the next digit, given the last
        self.optimizer = torch.optim.Adam([self.logits])
        self.step, self.learning_rate, self.beta, self.stopped = 0, 0.05, beta, False

    def save(self, folder):
        progress = (self.step, self.learning_rate, self.beta)
        torch.save((self.logits.data, self.optimizer.state_dict(), progress), folder / "state.pt")

    def load(self, folder):
        self.logits.data, optimizer, (self.step, self.learning_rate, self.beta) = torch.load(folder / "state.pt")
        self.optimizer.load_state_dict(optimizer)

    def stop(self):
        self.stopped = True

    def generate(self):
        """Digits by group, rollout and position, with the prompt's digit first; and each rollout's reward."""
        digits = [torch.randint(self.DIGITS, (GROUPS, 1)).expand(GROUPS, GROUP_SIZE)]
        for _ in range(self.LENGTH):
            digits.append(torch.distributions.Categorical(logits=self.logits.data[digits[-1]]).sample())
        digits = torch.stack(digits, dim=-1)
        return digits, (digits[..., 1:] == (digits[..., :-1] + 1) % self.DIGITS).float().mean(-1)

    def backward(self, digits, rewards):
        policy = torch.distributions.Categorical(logits=self.logits[digits[..., :-1]])
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        entropy = policy.entropy().mean()
        kl = torch.tensor(float(self.DIGITS)).log() - entropy
        loss = self.beta * kl - (advantages[..., None] * policy.log_prob(digits[..., 1:])).mean()
        self.optimizer.zero_grad()
        loss.backward()
        return {"kl": kl, "entropy": entropy, "loss": loss}


class LoopHarness(Harness):
    """`guard_loop()` around a CountingLoop."""

    def __init__(self, request):
        self.missing = {
            "steering": ({"beta": 0.0}, "beta must be above 0"),
            "regular_saves": ({}, "Pass rollback=True and a save_every"),
            "snapshot_rollback": ({}, "rolls back from checkpoints"),
            "dataset": ({}, "work with guard() only"),
        }

    def capabilities(self, plan, folder):
        loop = CountingLoop(**plan.setup)
        return LoopAdapter(loop, folder, save_every=plan.save_every, max_steps=plan.steps).capabilities

    def _train(self, plan, run):
        torch.manual_seed(0)
        loop = CountingLoop(**plan.setup)
        guarding = nullcontext()
        if plan.settings is not None:
            guarding = guard_loop(
                loop,
                max_steps=plan.steps,
                output_dir=run.folder / "out",
                save_every=plan.save_every,
                resume_from=plan.resume_from and run.checkpoint(plan.resume_from),
                reports_dir=run.reports,
                **plan.settings,
            )
        with guarding as run.handle:
            while loop.step < plan.steps and not loop.stopped:
                self._step(loop, plan, run)

    def _step(self, loop, plan, run):
        step = loop.step + 1
        if step in plan.errors:
            raise plan.errors[step]
        loop.beta = plan.betas.get(step, loop.beta)
        run.before[step] = training_state([loop.logits], loop.optimizer)
        # Backwards, since so simple a task is solved by one long step.
        run.learning_rates[step] = loop.learning_rate * (-BURST_FACTOR if step in plan.bursts else 1)

        digits, rewards = loop.generate()
        prompts, completions = [], []
        run.rollouts[step] = []
        for group, scores in zip(digits.tolist(), rewards.tolist(), strict=True):
            texts = [" ".join(map(str, rollout[1:])) for rollout in group]
            prompts.append(f"count from {group[0][0]}{plan.prompt_suffix}")
            completions.append(list(map(plan.rewrite or str, texts)))
            run.rollouts[step] += zip([prompts[-1]] * GROUP_SIZE, completions[-1], scores, strict=True)
        if run.handle:
            run.handle.rollouts(
                prompts, completions, {"reward": rewards}, lengths=[[loop.LENGTH] * GROUP_SIZE] * GROUPS
            )

        metrics = loop.backward(digits, rewards)
        if step in plan.bad_gradients:
            loop.logits.grad[0, 0] = torch.nan
        norm = torch.nn.utils.clip_grad_norm_([loop.logits], 1.0)
        if run.handle is None or run.handle.may_update(norm):
            loop.optimizer.param_groups[0]["lr"] = run.learning_rates[step]
            loop.optimizer.step()
        loop.step = step
        run.after[step] = training_state([loop.logits], loop.optimizer)
        if run.handle:
            run.handle.end_step(metrics | plan.logged)


HARNESSES = {"trl": TrlHarness, "rloo": RlooHarness, "loop": LoopHarness}
# Each of these libraries changes TRL for the whole process.
if STACK == "unsloth":
    HARNESSES = {"unsloth": UnslothHarness}
elif STACK == "ms-swift":
    HARNESSES = {"ms-swift": SwiftHarness}
