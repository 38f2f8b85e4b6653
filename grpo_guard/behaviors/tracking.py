"""Marks the user's behaviors in a live run's rounds, in the analysis process.

A search holds the interpreter lock to its end, so regular expressions stay out of the training process. Functions and
judges cannot leave it, and run there as errands.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard._core.functions import ScoreFunction
from grpo_guard.behaviors.judge import Judge, JudgedQuestion
from grpo_guard.behaviors.matching import SlowPatternError, Subject, UserFunction, search, subjects_of
from grpo_guard.behaviors.types import Marks, lot
from grpo_guard.config import UserBehavior
from grpo_guard.records import Round
from grpo_guard.rewards import errands
from grpo_guard.rewards.errands import Dispatch, Errand
from grpo_guard.store import streams
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.placed import PlacedGroup
from grpo_guard.store.reader import RunReader
from grpo_guard.store.rounds import Place

# Of each round. So many rollouts give a share to within about 3 points, as one standard error.
MAX_ROLLOUTS = 256
# A pattern gets this much CPU time for a round, since the round's storing and audits wait behind it.
ROUND_SECONDS = 0.5
# A run of unknown length has spent half of a question's calls by this step, and never spends all.
_HALFWAY_STEP = 500

_RoundKey = tuple[int, int]  # a round's index and step


class BehaviorTracker:
    """Takes a live run's training rounds, and gives the marks that have come since the last.

    Args:
        behaviors: As the settings store them.
        planned_steps: The run's length, over which each question's calls are spread.
        calls_made: By name, before a resume or a restart.
    """

    def __init__(
        self,
        behaviors: Sequence[UserBehavior],
        planned_steps: int | None,
        calls_made: Mapping[str, int],
        dispatch: Dispatch,
        faults: FaultLog,
    ) -> None:
        self._behaviors = list(behaviors)
        self._planned_steps = planned_steps
        self._calls = Counter(calls_made)
        self._faults = faults
        self._errands: dict[str, Errand[_RoundKey]] = {}
        for behavior in behaviors:
            if behavior.pattern is None:
                self._errands[behavior.name] = Errand(_what(behavior), dispatch, faults)

    def on_round(self, round_: Round) -> list[RoundMarks]:
        """The marks of this round, and of earlier ones that a function or a judge has finished since."""
        if not self._behaviors:
            return []
        groups = _sampled_groups(round_)
        subjects = [subject for group in groups for subject in group]
        key = (round_.index, round_.step)
        lines: list[RoundMarks] = []
        for behavior in list(self._behaviors) if subjects else ():
            with self._faults.shield(f"running {_what(behavior)}"):
                if behavior.pattern is not None:
                    lines += _lines(behavior, [(key, self._search(behavior, behavior.pattern, subjects))])
                elif behavior.max_calls is not None:
                    lines += self._ask(behavior, behavior.max_calls, key, groups)
                else:
                    job = partial(_call, behavior.name, subjects)
                    lines += _lines(behavior, self._errands[behavior.name].run(key, round_.index, job))
        return lines

    def finish(self) -> list[RoundMarks]:
        """The marks that are still to come after the run's last step. All share one short wait."""
        deadline = time.monotonic() + errands.LAST_SECONDS
        lines: list[RoundMarks] = []
        for behavior in self._behaviors:
            if behavior.name in self._errands:
                lines += _lines(behavior, self._errands[behavior.name].finish(deadline))
        return lines

    def _search(self, behavior: UserBehavior, pattern: str, subjects: Sequence[Subject]) -> Marks:
        """A pattern that cannot be searched for safely is tracked no more."""
        if threading.current_thread() is not threading.main_thread():
            self._behaviors.remove(behavior)
            raise RuntimeError(
                "No analysis process could start, and in the trainer's a search could halt the training. "
                "Pass the pattern to explain afterwards."
            )
        try:
            return search(behavior.name, re.compile(pattern, behavior.flags), subjects, ROUND_SECONDS)
        except SlowPatternError:
            self._behaviors.remove(behavior)
            raise

    def _ask(
        self, behavior: UserBehavior, max_calls: int, key: _RoundKey, groups: Sequence[Sequence[Subject]]
    ) -> Iterator[RoundMarks]:
        """A judge is slow by nature. It is not waited for, and the calls of a round that it misses are saved up."""
        name = behavior.name
        errand = self._errands[name]
        yield from _lines(behavior, errand.poll())
        if errand.is_busy:
            return
        round_index, step = key
        progress = step / self._planned_steps if self._planned_steps else step / (step + _HALFWAY_STEP)
        asked: list[Subject] = []
        for group in groups:
            whole = group[:max_calls]
            spent = self._calls[name] + len(asked)
            if spent >= max_calls * progress or spent + len(whole) > max_calls:
                break
            asked += whole
        if asked:
            self._calls[name] += len(asked)
            errand.start(key, round_index, partial(_call, name, asked))
            yield RoundMarks(name, behavior.description, round_index, step, calls=len(asked))


def calls_made(reader: RunReader) -> Counter[str]:
    """How many rollouts each question has been asked about, also in the steps that a resume has set aside."""
    calls: Counter[str] = Counter()
    for attempt in (reader, *reader.attempts()):
        for line in attempt.read(streams.BEHAVIOR_MARKS):
            calls[line.name] += line.calls
    return calls


def errand_functions(behaviors: Iterable[UserBehavior]) -> dict[str, ScoreFunction]:
    """For the training process: what the tracker's errands call there."""
    functions: dict[str, ScoreFunction] = {}
    for behavior in behaviors:
        if isinstance(behavior.rule, UserFunction):
            functions[_errand_key(behavior.name)] = behavior.rule
        elif isinstance(behavior.rule, JudgedQuestion):
            functions[_errand_key(behavior.name)] = partial(_judged, behavior.rule)
    return functions


def _what(behavior: UserBehavior) -> str:
    """For a fault. A name may quote a completion, and a pack without text drops what stands in these marks."""
    return f"the behavior “{behavior.name}”"


def _errand_key(name: str) -> str:
    """Apart from the names of the audit scorers."""
    return f"behavior {name}"


def _call(name: str, subjects: Sequence[Subject], functions: Mapping[str, ScoreFunction]) -> object:
    return functions[_errand_key(name)](subjects)


def _judged(question: JudgedQuestion, subjects: Sequence[Subject]) -> dict[Place, bool]:
    judge = Judge(question)
    requests = {subject.place: judge.request(subject.prompt, subject.completion) for subject in subjects}
    answers = judge.answers(list(requests.values()))
    return {place: answers[request] for place, request in requests.items() if request in answers}


def _sampled_groups(round_: Round) -> list[list[Subject]]:
    """Whole groups, by their lots."""
    groups: list[list[Subject]] = []
    room = MAX_ROLLOUTS
    for position in sorted(range(len(round_.groups)), key=partial(lot, round_.index)):
        subjects = subjects_of(PlacedGroup(round_.index, position, round_.step, round_.groups[position]))
        if groups and len(subjects) > room:
            break
        if subjects:
            groups.append(subjects[:room])
            room -= len(groups[-1])
    return groups


def _lines(behavior: UserBehavior, results: Iterable[tuple[_RoundKey, Any]]) -> Iterator[RoundMarks]:
    for (round_index, step), marks in results:
        if marks:
            yield RoundMarks.of(behavior.name, behavior.description, round_index, step, marks)
