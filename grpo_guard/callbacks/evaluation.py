"""EvalDuringTraining: scores the model every so many steps, with the user's function or a built-in suite."""

import inspect
import os
from collections.abc import Callable, Mapping

from accelerate.utils import gather_object

from grpo_guard._core.validation import require_count
from grpo_guard.adapters.text_generator import TextGenerator
from grpo_guard.adapters.trl.eval_context import evaluating
from grpo_guard.adapters.trl.own_model import OwnModel
from grpo_guard.adapters.trl.protocols import TrainerControl, TrainerState, TrainingArguments
from grpo_guard.callbacks.base import TRAINING_METRICS, BoundCallback, MetricCallback, from_main_rank
from grpo_guard.evals import suites
from grpo_guard.evals.answers import answer, as_prompt
from grpo_guard.evals.scores import as_scores, log_row, mean_score
from grpo_guard.generation.source import Source, is_unverified, require_source, watch_unverified_use
from grpo_guard.records import Evaluation, Score

EvalFunction = Callable[[int], Mapping[str, object]]

# Before the name of a score from weights that the guard did not put there. A name goes wherever the score goes.
UNVERIFIED = "unverified_"


class EvalDuringTraining(BoundCallback):
    """Evaluates the model during training, and logs each score as `eval_<name>`. Training is not changed by it.

    An eval runs in eval mode without gradients, and each module's mode and the random generators are put back
    afterwards. Scores are logged in a row of their own, with intervals as `eval_<name>_low` and `_high`, so they reach
    whatever `report_to` names. Under the guard they also reach the report, the `overfitting` finding and the proof
    pack.

    A suite's answers are greedy and zero-shot, and its questions are shared out among the ranks. `eval_<suite>_cut_off`
    is the share of answers that hit `max_new_tokens`; if it is high, raise that. The prompts are this project's own, so
    compare scores within a run, and not with leaderboards. Under DeepSpeed or FSDP a suite needs vLLM or a `generator`.

    Args:
        every_n_steps: How often. It also evaluates at the last planned step.
        suite: A built-in suite: "gsm8k", "mmlu" or "bfcl".
        eval_fn: Takes the step, and returns scores by name. A score is a number, None for unknown, or a list with
            a number for each item. A list gets a 95% interval: the exact one for right-or-wrong marks, and otherwise
            one that needs 30 items. Every rank calls it, and the main rank's result counts.
        data_file: A local file of the suite (JSON Lines, JSON, Parquet or CSV), in place of the hub's.
        limit: How many of the suite's questions to ask, drawn at random and the same each time. None asks all.
        max_new_tokens: Where an answer to one of the suite's questions is cut off.
        at_start: Whether to score the untrained model too, as step 0.
        generator: Answers the suite in place of the trainer. The score of a server or an engine of your own is
            named `unverified_<suite>`. All the scores of an `eval_fn` that calls such a generator get that prefix too.
    """

    def __init__(
        self,
        every_n_steps: int = 200,
        suite: str | None = None,
        eval_fn: EvalFunction | None = None,
        *,
        data_file: str | os.PathLike[str] | None = None,
        limit: int | None = 200,
        max_new_tokens: int = 512,
        at_start: bool = False,
        generator: TextGenerator | None = None,
    ) -> None:
        require_count("every_n_steps", every_n_steps, at_least=1)
        require_count("max_new_tokens", max_new_tokens, at_least=1)
        if limit is not None:
            require_count("limit", limit, at_least=1)
        if suite is None and (eval_fn is None or data_file is not None):
            raise ValueError(f"Pass eval_fn, or a suite ({', '.join(suites.SUITES)}). data_file goes with a suite.")
        self._source: Source | None = None  # in place of the trainer
        if generator is not None:
            if suite is None:
                raise ValueError("generator answers a suite's questions. An eval_fn calls its own.")
            self._source = require_source(generator)
        if eval_fn is not None:
            _require_takes_step(eval_fn)
        super().__init__()
        self.every_n_steps = every_n_steps
        self.suite = suite
        self.eval_fn = eval_fn
        self._items = [] if suite is None else suites.load(suite, data_file, limit)
        self._max_new_tokens = max_new_tokens
        self._at_start = at_start

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step % self.every_n_steps == 0 or state.global_step >= state.max_steps:
            self._evaluate(state.global_step)

    def _prepare(self, state: TrainerState) -> None:
        own_model = OwnModel(self._trainer)  # any eval needs the trainer, so its lack raises here
        if self.suite and self._source is None:
            own_model.require_possible("A suite")
            own_model.encode(as_prompt(own_model, self._items[0].messages))  # a broken chat template raises

    def _start(self, state: TrainerState) -> None:
        if self._at_start and state.global_step == 0:
            self._evaluate(0)

    def _evaluate(self, step: int) -> None:
        trainer = self._trainer
        # Any log or evaluation clears these, and would swallow the step's own.
        should_log = trainer.control.should_log
        should_evaluate = trainer.control.should_evaluate
        scores: dict[str, Score] = {}
        cut_off: dict[str, float] = {}
        # Logging is inside too: in train mode, TRL would empty its training metrics into our row.
        with evaluating(trainer):
            if self.suite:
                scores, cut_off = self._run_suite(self.suite)
            if self.eval_fn:
                scores |= self._run_function(self.eval_fn, step)
            row = log_row(scores)
            if row:
                trainer.model.eval()  # eval_fn may have switched it back
                trainer.log(row | cut_off)
        trainer.control.should_log = should_log
        trainer.control.should_evaluate = should_evaluate

        if row and self._link:
            self._link.record_evaluation(Evaluation(step, scores))
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, MetricCallback):
                callback.on_evaluate(trainer.args, trainer.state, trainer.control)

    def _run_function(self, function: EvalFunction, step: int) -> dict[str, Score]:
        """The main rank's scores from `eval_fn`. Every rank calls it, since it may hold collective calls."""
        scores: dict[str, Score] = {}
        with self._shield("running eval_fn"):
            with watch_unverified_use() as unverified_use:
                returned = function(step)
            if self._trainer.is_world_process_zero():
                scores = as_scores(returned)
            if unverified_use.seen:
                scores = {UNVERIFIED + name: score for name, score in scores.items()}
            for name in TRAINING_METRICS:
                if name in scores and self._trainer.args.eval_strategy != "no":
                    raise ValueError(
                        f"The trainer's own evaluation also logs eval_{name}. Give your score another name."
                    )
        return from_main_rank(scores)

    def _run_suite(self, suite: str) -> tuple[dict[str, Score], dict[str, float]]:
        """The suite's score, and the log entry for the share of answers that were cut off."""
        source: Source = self._source or OwnModel(self._trainer)
        name = UNVERIFIED + suite if is_unverified(source) else suite
        accelerator = self._trainer.accelerator
        items = self._items[accelerator.process_index :: accelerator.num_processes]
        marks = []
        with self._shield(f"running {name}"):
            completions = answer(source, [item.messages for item in items], self._max_new_tokens)
            for item, completion in zip(items, completions, strict=True):
                marks.append((item.is_right(completion), completion.cut_off))
        marks = gather_object(marks)
        if len(marks) < len(self._items):  # a score on the rest could not be compared with the others
            return {name: Score(None)}, {}
        right, cut_off = zip(*marks, strict=True)
        return {name: mean_score(right)}, {f"eval_{name}_cut_off": sum(cut_off) / len(marks)}


def _require_takes_step(function: EvalFunction) -> None:
    try:
        inspect.signature(function).bind(0)
    except TypeError:
        raise TypeError("eval_fn must be a function that takes one argument, the step.") from None
    except ValueError:  # a built-in without a signature
        pass
