"""Follows the steps of rows that one process appended, to tell a resume or a new run from rows in another order."""

from dataclasses import dataclass, field

from grpo_guard.ingest.runs import choose_consecutive

# Steps that go back more often than this are those of rows in another order.
_MAX_ATTEMPTS = 20


@dataclass
class _Attempt:
    """A stretch of rows whose steps rise."""

    first_prompt: object
    steps: list[int] = field(default_factory=list)
    has_one_prompt: bool = True


@dataclass(frozen=True)
class KeptAttempts:
    """Which rows make up the run."""

    last_steps: dict[int, int] | None  # of each attempt that counts, by its number. None if all of them count whole.
    note: str = ""


class StepStream:
    """The rows of one file, or of one rank in it."""

    def __init__(self) -> None:
        self._attempts: list[_Attempt] = []
        self._epoch: int | None = None
        self._steps_before = 0  # in the earlier epochs, where each counts from the start

    @property
    def attempts(self) -> int:
        return len(self._attempts)

    def place(self, step: int, epoch: int | None, prompt: object) -> tuple[int, int]:
        """The next row's step in the whole run, and the number of its attempt."""
        if not self._attempts:
            self._attempts.append(_Attempt(prompt, [step]))
        attempt = self._attempts[-1]
        last = attempt.steps[-1]
        is_new_epoch = epoch is not None and self._epoch is not None and epoch > self._epoch
        self._epoch = epoch
        if is_new_epoch and step + self._steps_before < last:
            self._steps_before = last + 1 - step
        step += self._steps_before

        # Ranks that append to one file may be a step apart.
        if step < last and step not in attempt.steps[-2:] and len(self._attempts) <= _MAX_ATTEMPTS:
            attempt = _Attempt(prompt, [step])
            self._attempts.append(attempt)
        elif step > last:
            attempt.steps.append(step)
        if attempt.has_one_prompt and (prompt is None or prompt != attempt.first_prompt):
            attempt.has_one_prompt = False
        return step, len(self._attempts) - 1

    def choose(self, wanted: str | None) -> KeptAttempts:
        """An attempt that goes back to the first step is a new run, and one that goes back less far is a resume."""
        attempts = self._attempts
        steps = [step for attempt in attempts for step in attempt.steps]
        is_by_prompt = len(attempts) > 1 and all(attempt.has_one_prompt for attempt in attempts)
        if len(attempts) > _MAX_ATTEMPTS or is_by_prompt or len(set(steps)) == len(steps):
            return KeptAttempts(None)

        runs: list[list[int]] = []
        for number, attempt in enumerate(attempts):
            if not runs or attempt.steps[0] <= attempts[runs[-1][0]].steps[0]:
                runs.append([])
            runs[-1].append(number)
        index, note = choose_consecutive([sum(len(attempts[n].steps) for n in run) for run in runs], wanted)

        last_steps = {}
        limit = max(steps)
        for number in reversed(runs[index]):
            last_steps[number] = limit
            limit = min(limit, attempts[number].steps[0] - 1)
        return KeptAttempts(last_steps, note or "Left out: the rollouts of the steps that a resume trained again.")
