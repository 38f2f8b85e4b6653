"""The table of a run folder's files. The reader, the writer, a resume and a pack all go by it.

To add one, give its record a frozen dataclass, and the table a line. `RunWriter.append` then stores it with its
secrets masked, `RunReader.read` gives it back, a resume cuts it at the checkpoint, and a pack copies it. A pack
without text leaves out every file and field that `proof/no_text.py` does not name.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from grpo_guard._core import findings_page
from grpo_guard.records import Action, CommandReply, Evaluation, Finding, Label, PostMortem, Round, Split, StepMetrics
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.run_info import RunInfo

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Row = dict[str, Any]  # a record with no fixed fields, or whose type belongs to a plug-in


class OnResume(Enum):
    """What a resume from a checkpoint does with a file."""

    CUT = auto()  # the lines that came after the checkpoint are set aside
    SET_ASIDE = auto()  # all of it is, as it describes the run as it last stood
    KEEP = auto()


@dataclass(frozen=True)
class Stream(Generic[T_co]):
    """One file of a run folder. A `.jsonl` file holds a record on each line, and a `.json` file holds one."""

    file: str  # relative to the run folder
    record: type[T_co]  # bytes, for a file that is rendered from the others
    on_resume: OnResume


ALL: list[Stream[object]] = []


def _stream(file: str, record: type[T], on_resume: OnResume = OnResume.CUT) -> Stream[T]:
    stream = Stream(file, record, on_resume)
    ALL.append(stream)
    return stream


RUN = _stream("run.json", RunInfo, OnResume.KEEP)
STEPS = _stream("steps.jsonl", StepMetrics)
TRAIN_ROUNDS = _stream("rounds.jsonl", Round)  # the numbers of each generation round. Its text is in rollouts/.
EVAL_ROUNDS = _stream("eval_rounds.jsonl", Round)
# With keep_text=False, the last two training rounds with their text. It is written when the run ends.
RECENT_ROUNDS = _stream("recent_rounds.jsonl", Round, OnResume.SET_ASIDE)
EVALS = _stream("evals.jsonl", Evaluation)
ACTIONS = _stream("actions.jsonl", Action)  # only the fourfold moves of beta are here. The steps have every beta.
COMMANDS = _stream("commands.jsonl", CommandReply)
FINDINGS = _stream("findings.jsonl", Finding)  # the last line with a given kind and subject holds
POSTMORTEMS = _stream("postmortems.jsonl", PostMortem)
BEHAVIOR_MARKS = _stream("behavior_marks.jsonl", RoundMarks)
EXPLANATION = _stream("explanation.json", Row, OnResume.SET_ASIDE)  # the report's behaviors, with excerpts only
LABELS = _stream("labels.jsonl", Label, OnResume.KEEP)  # the last line for a rollout holds
COMPARISONS = _stream("held_out.jsonl", Row, OnResume.KEEP)  # of the starting and the trained model
TRAINER_LOG = _stream("metrics_rank0000.jsonl", Row)  # every row that the trainer logged
TRAINER_CSV = _stream("metrics_rank0000.csv", bytes, OnResume.SET_ASIDE)
BATCH_METRICS = _stream("training_metrics.jsonl", Row)
STABILITY = _stream("training_stability.jsonl", Row)
SUMMARY = _stream("latest_summary.json", Row, OnResume.SET_ASIDE)
VERSIONS = _stream("training_stack_versions.json", Row, OnResume.KEEP)
TWIN_METRICS = _stream("twin_replay_metrics.jsonl", Row)
TWIN_SCENARIOS = _stream("twin_scenarios.jsonl", Row)
WORKER_TRUST = _stream("worker_trust.jsonl", Row)  # a round's `batch_index`, and the `trust` of its workers by name
HELD_OUT_SCENARIOS = _stream("held_out_scenarios.jsonl", Row, OnResume.SET_ASIDE)
REPUTATION = _stream("worker_reputation.json", Row, OnResume.SET_ASIDE)  # a bookmark holds a copy, which is put back
REPORT = _stream("report.md", bytes, OnResume.KEEP)
PLOT = _stream("trends.png", bytes, OnResume.KEEP)
FINDINGS_PAGE = _stream(findings_page.FILE, bytes, OnResume.KEEP)  # the manual's, which the report links to

ROUNDS: dict[Split, Stream[Round]] = {"train": TRAIN_ROUNDS, "eval": EVAL_ROUNDS}

COMMAND_SUFFIX = ".command"  # see inbox.py
ROLLOUT_FOLDER = "rollouts"  # see rollout_files.py
AUDIT_FOLDER = "audit"  # see audits.py
SET_ASIDE_FOLDER = "set_aside"  # holds attempt-1, attempt-2, ..., each laid out like a run folder
