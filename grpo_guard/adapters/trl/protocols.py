"""What the guard uses of a `transformers.Trainer`, and of the GRPO trainer that TRL builds on it.

Only what every supported version has is listed. What some versions lack is read with `getattr`, and the private
names that a subclass or a copy may lack are used only once `capabilities.py` has found them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from grpo_guard._core.functions import ScoreFunction
from grpo_guard.generation.tokens import Tokenizer

if TYPE_CHECKING:
    import torch
    from datasets import Dataset, IterableDataset
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

    from grpo_guard.run.handle import GuardHandle


class Accelerator(Protocol):
    """An `accelerate.Accelerator`: this process's place among the ranks, and its precision."""

    device: torch.device
    is_main_process: bool
    mixed_precision: str
    num_processes: int
    process_index: int
    scaler: torch.amp.GradScaler | None

    def autocast(self) -> AbstractContextManager[None]: ...

    def wait_for_everyone(self) -> None: ...


class TrainingArguments(Protocol):
    """A `transformers.TrainingArguments`. The strategies are enums that equal their names."""

    output_dir: str
    run_name: str | None
    process_index: int
    max_steps: int
    num_train_epochs: float
    gradient_accumulation_steps: int
    learning_rate: float
    optim: str
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    logging_strategy: str
    logging_steps: float
    eval_strategy: str
    save_strategy: str
    save_steps: float
    save_total_limit: int | None
    save_only_model: bool
    load_best_model_at_end: bool
    remove_unused_columns: bool

    def to_dict(self) -> dict[str, object]: ...


class GRPOConfig(TrainingArguments, Protocol):
    """A `trl.GRPOConfig`."""

    generation_batch_size: int
    steps_per_generation: int
    temperature: float
    max_completion_length: int
    generation_kwargs: Mapping[str, object] | None
    sync_ref_model: bool
    use_vllm: bool


class TrainerState(Protocol):
    """A `transformers.TrainerState`: where training stands. Checkpoints hold it."""

    global_step: int
    max_steps: int
    logging_steps: int
    is_world_process_zero: bool
    is_hyper_param_search: bool
    best_global_step: int | None
    best_model_checkpoint: str | None
    log_history: list[dict[str, Any]]
    stateful_callbacks: dict[str, Any]


class TrainerControl(Protocol):
    """A `transformers.TrainerControl`: the flags by which a callback says what the trainer does next."""

    should_log: bool
    should_save: bool
    should_evaluate: bool
    should_training_stop: bool


class CallbackHandler(Protocol):
    """Holds a trainer's callbacks, in the order in which they run."""

    callbacks: list[TrainerCallback]


class Trainer(Protocol):
    """Any `transformers.Trainer`."""

    accelerator: Accelerator
    state: TrainerState
    control: TrainerControl
    callback_handler: CallbackHandler
    model: PreTrainedModel
    processing_class: PreTrainedTokenizerBase | ProcessorMixin
    train_dataset: Dataset | IterableDataset
    optimizer: torch.optim.Optimizer  # None until training begins
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool
    _save_checkpoint: Callable[..., None]

    @property
    def args(self) -> TrainingArguments: ...

    def add_callback(self, callback: TrainerCallback) -> None: ...

    def pop_callback(self, callback: TrainerCallback) -> TrainerCallback | None: ...

    def is_world_process_zero(self) -> bool: ...

    def get_num_trainable_parameters(self) -> int: ...

    def log(self, logs: dict[str, float]) -> None: ...

    def _get_output_dir(self, trial: object) -> str: ...

    def _load_from_checkpoint(self, resume_from_checkpoint: str) -> None: ...


class GRPOTrainer(Trainer, Protocol):
    """A `trl.GRPOTrainer`, a subclass of it, or a generated copy such as Unsloth's."""

    beta: float
    num_generations: int
    num_iterations: int
    current_gradient_accumulation_steps: int
    reward_funcs: list[ScoreFunction]  # a reward model is among them as a torch module
    reward_func_names: Sequence[str]
    reward_weights: torch.Tensor
    _metrics: Mapping[str, Mapping[str, list[float]]]  # by split, then by name: the values since the last log
    _step: int  # counts batches, and so says when the next round is generated
    _buffered_inputs: Sequence[Mapping[str, object]] | None  # the batches of rollouts that the coming steps train on
    _last_loaded_step: int  # of the weights that vLLM holds
    _grpo_guard: GuardHandle  # only once `guard()` has put it there
    _grpo_guard_checks: Sequence[ScoreFunction]  # likewise, for `compare_held_out`, which begins before the run

    @property
    def args(self) -> GRPOConfig: ...

    def compute_loss(self, model: PreTrainedModel, inputs: Mapping[str, object]) -> torch.Tensor: ...

    def _prepare_inputs(self, rows: Sequence[Mapping[str, object]]) -> object: ...


def is_sharded(trainer: Trainer) -> bool:
    """Whether DeepSpeed or FSDP holds the trainer's weights."""
    return trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled


def tokenizer_of(trainer: Trainer) -> Tokenizer:
    """The trainer's tokenizer, which for a vision model lies inside its processor."""
    tokenizer: Tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return tokenizer
