"""preflight(): a review of a trainer before it trains."""

import asyncio
import copy
import io
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import torch
import trl
from accelerate.utils import gather_object

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import FaultLog
from grpo_guard._core.json_values import to_plain
from grpo_guard._core.masking import mask_users_text
from grpo_guard.adapters.trl import capture, setup
from grpo_guard.adapters.trl.capabilities import require_grpo_trainer
from grpo_guard.adapters.trl.dialects import is_swift
from grpo_guard.adapters.trl.eval_context import preserve_rng_and_mode
from grpo_guard.adapters.trl.optimizers import optimizer_name
from grpo_guard.adapters.trl.preflight_sampling import RoundSampler, planned_steps, untouched
from grpo_guard.adapters.trl.protocols import GRPOTrainer, is_sharded, tokenizer_of
from grpo_guard.adapters.trl.reward_models import reward_functions
from grpo_guard.behaviors.turns import policy_turns
from grpo_guard.probes.dataset import as_rows
from grpo_guard.probes.first_rounds import FirstRounds, with_first_rounds
from grpo_guard.probes.flaws import ERROR, flaw
from grpo_guard.probes.result import Preflight
from grpo_guard.probes.review import Request, review
from grpo_guard.probes.reward import CALL_SECONDS, MAX_TOKENS, Limits, TrainingContext
from grpo_guard.probes.rows import Row
from grpo_guard.records import Finding, Setup, StepMetrics
from grpo_guard.report.preflight import preflight_text
from grpo_guard.rewards.caller import Caller, on_own_loop
from grpo_guard.rewards.calling import describe_error
from grpo_guard.rewards.inspection import constants_of
from grpo_guard.rewards.time_limit import TimeLimitError

_ROWS = 256
# The columns that TRL keeps under `remove_unused_columns`.
_ALWAYS_KEPT = ("prompt", "image", "images")
# A function with a continuous score gives a new one to every completion, so only so many count as new.
_NEW_SCORES_A_FUNCTION = 12
# transformers' optimizers whose names begin so add each update to the weight as it is.
_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_bnb", "adamw_8bit", "paged_adamw", "adafactor", "sgd")


def preflight(
    trainer: object,
    *,
    groups: int = 16,
    answer_column: str | None = None,
    example: str | None = None,
    budget: int | None = None,
    timeout: float = CALL_SECONDS,
    quiet: bool = False,
) -> Preflight:
    """Review a trainer's reward functions and set-up before it trains, and print the result.

    It samples a few groups as training would, and tries the reward functions on made-up and mutated answers. Training
    afterwards gives the same weights as without it. Call it on every rank.

    Args:
        trainer: A `trl.GRPOTrainer` or `RLOOTrainer`, a subclass or a copy of one, guarded or not.
        groups: How many groups to sample, at least. It samples whole rounds. With 0 it samples none.
        answer_column: The dataset's column with the right answers. By default it is the one that the functions read.
        example: A completion that deserves full marks, if no format that preflight tries gets them.
        budget: The most made-up completions that each function scores. By default 5,000, or 500 if one is slow.
        timeout: The seconds after which a call of a function counts as a hang. Quick ones get less.
        quiet: Print nothing.

    Returns:
        Its `findings` are the worst first, and `passed` is False if one is critical. `sample` has the measurements.
    """
    trainer = require_grpo_trainer(trainer, "preflight()")
    if is_swift(trainer):
        raise TypeError("preflight() cannot sample through ms-swift. Try its rewards with `grpo-guard preflight`.")
    if not isinstance(groups, int) or groups < 0:
        raise ValueError(f"groups must be a whole number from 0 up, not {groups!r}.")
    limits = Limits(budget, timeout)
    records = _records(trainer)
    rows = as_rows(records.values(), "The trainer's dataset")
    rows = [replace(row, number=index + 1) for row, index in zip(rows, records, strict=True)]
    request = Request({}, rows, capture.reward_weights(trainer), answer_column, example, limits)

    with untouched(trainer):
        run_setup = _setup(trainer)
        first, errors, not_checked = _sample(trainer, list(records.values()), groups, timeout)
    result = _probe_on_main_rank(trainer, request, first)

    known = {finding.key for finding in result.findings}
    new_errors = [error for error in errors if error.key not in known]
    result = replace(result, findings=(*result.findings, *new_errors), not_checked=(*not_checked, *result.not_checked))
    result = with_first_rounds(result, first, run_setup, planned_steps(trainer))
    if trainer.accelerator.is_main_process and not quiet:
        print(preflight_text(result))
    return result


def _records(trainer: GRPOTrainer) -> dict[int, Mapping[str, Any]]:
    """Some rows by their index, as the trainer gets them. The dataset's first comes first."""
    dataset = trainer.train_dataset
    if dataset is None:
        raise ValueError("preflight() needs a trainer with a train_dataset.")
    with preserve_rng_and_mode(trainer):  # a transform may draw random numbers
        if hasattr(dataset, "__len__"):
            records = {index: dataset[index] for index in _chosen_indices(len(dataset))}
        else:
            records = dict(enumerate(islice(copy.copy(dataset), _ROWS)))
    if not records:
        raise ValueError("The trainer's dataset has no rows.")
    if trainer.args.remove_unused_columns:
        for index, row in records.items():
            records[index] = {name: row[name] for name in _ALWAYS_KEPT if name in row}
    return records


def _chosen_indices(size: int) -> list[int]:
    """0, and then a random sample of the other indices of a dataset that is the same each time."""
    if not size:
        return []
    return [0, *Random(0).sample(range(1, size), min(_ROWS, size) - 1)]


def _setup(trainer: GRPOTrainer) -> Setup:
    """The trainer's set-up. It has no optimizer yet, so what rounding does to updates is measured on a plain one."""
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    name = optimizer_name(trainer)
    is_plain = name.startswith(_PLAIN_OPTIMIZERS) and getattr(trainer, "optimizer_cls_and_kwargs", None) is None
    if trainer.optimizer is None and trainable and is_plain and not trainer.is_fsdp_enabled:
        trainer.optimizer = torch.optim.SGD(trainable, lr=trainer.args.learning_rate)
    start = setup.describe(trainer, float(trainer.beta), None, FaultLog())
    return Setup.of_guarded_run(to_plain(start.settings), {"trl": trl.__version__})


def _sample(
    trainer: GRPOTrainer, records: Sequence[Mapping[str, Any]], groups: int, timeout: float
) -> tuple[FirstRounds, list[Finding], list[str]]:
    """The rounds, the errors on the way, and what could not be checked."""
    nothing = FirstRounds((), StepMetrics(1))
    unseen = "what the model writes, and KL"
    if not groups:
        return nothing, [], [f"{unseen}: no group was sampled."]
    if is_sharded(trainer):
        return nothing, [], [f"{unseen}: under DeepSpeed or FSDP the model can sample only once training has begun."]
    sampler = RoundSampler(trainer, records, timeout)
    try:
        with redirect_stdout(io.StringIO()):  # reward functions print
            first = sampler.first_rounds(groups)
    except Exception as error:  # noqa: BLE001
        evidence = (
            f"The trainer failed as it sampled and scored its first round: {mask_users_text(describe_error(error))}"
        )
        advice = "Train for one step, to see the whole traceback."
        return nothing, [Finding("crashed", "warning", 0, 0, evidence, advice)], [f"{unseen}: sampling failed."]
    errors: list[Finding] = []
    for name, failure in sampler.errors.items():
        is_hang = isinstance(failure, TimeLimitError | asyncio.TimeoutError)
        what = "hangs" if is_hang else f"raises {mask_users_text(describe_error(failure))}"
        evidence = f"On the model's own completions, it {what}."
        errors.append(flaw(ERROR, "critical", name, evidence, "Training would end or stall in its first step."))
    return first, errors, []


def _probe_on_main_rank(trainer: GRPOTrainer, request: Request, first: FirstRounds) -> Preflight:
    """The review of the reward functions. Every rank gets its result, or raises its error."""
    own: Preflight | InputError | None = None
    if trainer.accelerator.is_main_process:
        with untouched(trainer):
            try:
                own = _probe(trainer, request, first)
            except InputError as error:
                own = error
    outcome: Preflight | InputError = gather_object([own])[0]
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _probe(trainer: GRPOTrainer, request: Request, first: FirstRounds) -> Preflight:
    functions = reward_functions(trainer)
    not_checked = []
    for (name, function), own in zip(list(functions.items()), trainer.reward_funcs, strict=True):
        if isinstance(own, torch.nn.Module) and is_sharded(trainer):
            not_checked.append(f"{name}: a sharded reward model cannot be called by one rank.")
        elif "environments" in (*Caller(name, function, ()).parameters, *constants_of(function)):
            not_checked.append(f"{name}: it scores an environment, which a made-up text does not change.")
        else:
            continue
        del functions[name]
    if not functions:
        return Preflight(not_checked=tuple(not_checked))

    tokenizer = tokenizer_of(trainer)
    token_ids = partial(tokenizer.encode, add_special_tokens=False)
    context = TrainingContext(
        trainer.state,
        trainer.num_generations,
        trainer.args.max_completion_length or MAX_TOKENS,
        token_ids,
        can_write=lambda text: tokenizer.decode(token_ids(text), skip_special_tokens=False) == text,
        is_real=True,
        samples=_samples(request.rows, first),
    )
    result = review(replace(request, functions=functions), context, partial(_on_trainers_loop, trainer))
    notes = []
    if trainer.args.use_vllm and first.groups:
        notes.append(
            "vLLM keeps a random state of its own, so training will draw other samples than without preflight."
        )
    return replace(result, not_checked=(*not_checked, *result.not_checked), notes=(*result.notes, *notes))


def _on_trainers_loop(trainer: GRPOTrainer, calls: Coroutine[Any, Any, list[object]]) -> list[object]:
    """Await calls on the trainer's event loop if it has one, since an async client belongs to its first loop."""
    loop = getattr(trainer, "async_loop", None)
    if loop is None:
        return on_own_loop(calls)
    return asyncio.run_coroutine_threadsafe(calls, loop).result()


def _samples(rows: Sequence[Row], first: FirstRounds) -> list[tuple[Row, str]]:
    """The model's completions, with those first that some function gave a score that no earlier one has."""
    novel: list[tuple[Row, str]] = []
    others: list[tuple[Row, str]] = []
    seen: set[tuple[str, float | None]] = set()
    for position, group in enumerate(first.groups):
        for rollout in sorted(group.rollouts, key=lambda one: -(one.reward or 0.0)):
            text = "\n".join(turn.content for turn in policy_turns(rollout.completion))
            is_novel = len(seen) < _NEW_SCORES_A_FUNCTION * len(rollout.rewards) and not seen.issuperset(
                rollout.rewards.items()
            )
            seen.update(rollout.rewards.items())
            sample = (rows[position % len(rows)], text)
            if is_novel:
                novel.append(sample)
            else:
                others.append(sample)
    Random(0).shuffle(others)
    return [*novel, *others]
