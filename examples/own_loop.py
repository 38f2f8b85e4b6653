"""GRPO in plain PyTorch, under the guard: a table of logits learns to count upwards.

python examples/own_loop.py [--accident STEP] [--resume CHECKPOINT]
"""

import argparse
from pathlib import Path

import torch

from grpo_guard import guard_loop

DIGITS, LENGTH, GROUP_SIZE, STEPS = 10, 6, 8, 200


class Counter:
    """Follows the trainer protocol: step, learning_rate, beta, save, load and stop."""

    def __init__(self) -> None:
        self.logits = torch.zeros(DIGITS, DIGITS, requires_grad=True)  # of the next digit, given the last
        self.optimizer = torch.optim.Adam([self.logits])
        self.step, self.learning_rate, self.beta = 0, 0.05, 0.05
        self.stopped = False

    def save(self, folder: Path) -> None:
        progress = (self.step, self.learning_rate, self.beta)
        torch.save((self.logits.data, self.optimizer.state_dict(), progress), folder / "state.pt")

    def load(self, folder: Path) -> None:
        self.logits.data, optimizer, (self.step, self.learning_rate, self.beta) = torch.load(folder / "state.pt")
        self.optimizer.load_state_dict(optimizer)

    def stop(self) -> None:
        self.stopped = True

    def generate(self) -> torch.Tensor:
        """[group, rollout, position], with the prompt's digit first."""
        digits = [torch.arange(DIGITS)[:, None].expand(DIGITS, GROUP_SIZE)]
        for _ in range(LENGTH):
            digits.append(torch.distributions.Categorical(logits=self.logits.data[digits[-1]]).sample())
        return torch.stack(digits, dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accident", type=int, help="scramble the weights at this step")
    parser.add_argument("--resume", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    loop = Counter()
    with guard_loop(
        loop, max_steps=STEPS, save_every=20, resume_from=options.resume, target_kl=0.8, rollback=True
    ) as run:
        while loop.step < STEPS and not loop.stopped:
            if loop.step == options.accident:
                loop.logits.data.normal_(0, 10)
            digits = loop.generate()
            rewards = (digits[..., 1:] == (digits[..., :-1] + 1) % DIGITS).float().mean(-1)
            texts = [[" ".join(map(str, rollout[1:])) for rollout in group] for group in digits.tolist()]
            run.rollouts([f"count from {digit}" for digit in range(DIGITS)], texts, rewards)

            policy = torch.distributions.Categorical(logits=loop.logits[digits[..., :-1]])
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            entropy = policy.entropy().mean()
            kl = torch.tensor(float(DIGITS)).log() - entropy  # the reference is uniform
            loss = loop.beta * kl - (advantages[..., None] * policy.log_prob(digits[..., 1:])).mean()
            loop.optimizer.zero_grad()
            loss.backward()

            if run.may_update(torch.nn.utils.clip_grad_norm_([loop.logits], 1.0)):
                loop.optimizer.param_groups[0]["lr"] = loop.learning_rate
                loop.optimizer.step()
            loop.step += 1
            run.end_step(kl=kl, entropy=entropy, loss=loss)
    print(f"{run.status}, {run.verdict}. The report is in {run.run_dir}.")


if __name__ == "__main__":
    main()
