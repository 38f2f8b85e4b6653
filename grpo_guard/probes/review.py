"""Runs all the probes on a reward, stage by stage, and gathers what they find."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from grpo_guard._core.errors import InputError
from grpo_guard._core.functions import ScoreFunction
from grpo_guard.behaviors.answers import ANSWER_COLUMN
from grpo_guard.detect.verdict import open_findings
from grpo_guard.probes import consistency, payment
from grpo_guard.probes.brittleness import Brittleness
from grpo_guard.probes.calibration import Calibration, Calibrator, Problem
from grpo_guard.probes.cheats import known_cheats
from grpo_guard.probes.contest import Contest, Win, gameable_flaws
from grpo_guard.probes.flaws import GAMEABLE, Flaw
from grpo_guard.probes.result import FunctionSummary, Preflight
from grpo_guard.probes.reward import Function, Limits, Reward, StoppedError, TrainingContext, missing_column
from grpo_guard.probes.rows import Row, answer_columns, right_answers, value_of
from grpo_guard.probes.search import Search
from grpo_guard.probes.shaping import Shaping
from grpo_guard.records import Finding
from grpo_guard.rewards.caller import TRL_KEYWORDS, Caller, Waiter, on_own_loop

_RESULT_COLUMN = re.compile("result|correct|truth|output|value", re.IGNORECASE)
_ROWS_TRIED = 40
_SLOW_ROWS_TRIED = 10


@dataclass(frozen=True)
class Request:
    """What the user has given and said."""

    functions: Mapping[str, ScoreFunction]
    rows: Sequence[Row]
    weights: Mapping[str, float] = field(default_factory=dict)  # 1 for any other
    answer_column: str | None = None
    example: str | None = None
    limits: Limits = field(default_factory=Limits)


def review(request: Request, context: TrainingContext, wait: Waiter = on_own_loop) -> Preflight:
    """Probe the functions. A missing column raises InputError."""
    return _Reviewer(request, context, wait).review()


class _Reviewer:
    def __init__(self, request: Request, context: TrainingContext, wait: Waiter) -> None:
        self._request = request
        self._wait = wait
        self._rows = _with_ground_truth(request)
        columns = {name for row in self._rows for name in row.columns}
        functions = []
        for name, given in request.functions.items():
            function = Function(Caller(name, given, columns, wait), request.weights.get(name, 1.0))
            missing = function.caller.missing_arguments()
            if missing:
                raise missing_column(function, missing[0])
            functions.append(function)
        self._reward = Reward(functions, context, request.limits)
        self._calibration = Calibration()
        self._flaws: list[Flaw] = []
        self._wins: list[Win] = []
        self._tried: dict[str, int] = {}
        self._not_checked: list[str] = []
        self._is_noisy = False

    def review(self) -> Preflight:
        # Each stage ends at a share of the budget, so that a small one still buys some of each.
        stages: list[tuple[str, float, Callable[[], None]]] = [
            ("formats", 0.25, self._find_format),
            ("other rows", 0.3, self._try_other_rows),
            ("the same text again", 0.4, self._repeat),
            ("harmless changes", 0.5, self._change),
            ("known cheats", 0.7, self._cheat),
            ("odd texts", 0.8, self._break),
            ("a search for new cheats", 0.9, self._search),
        ]
        for position, (name, share, run) in enumerate(stages):
            scored_before = self._reward.scored
            self._reward.begin_stage(share)
            try:
                run()
            except StoppedError as stop:
                self._not_checked.append(f"{', '.join(name for name, _, _ in stages[position:])}: {stop}.")
                break
            finally:
                if self._reward.scored > scored_before:
                    self._tried[name] = self._reward.scored - scored_before
            if self._reward.was_cut_short and run != self._search:
                self._not_checked.append(f"{name}: only some were tried, for lack of budget or time.")
        else:
            if self._calibration.is_complete:
                flaws, unknown = payment.unpaying_functions(self._reward, self._calibration)
                self._flaws += flaws
                self._not_checked += unknown
        return self._result()

    def _find_format(self) -> None:
        first = self._rows[0]
        self._reward.screen(first, ["Hello.", "<answer>1</answer>", "\\boxed{1}", "#### 1"])
        read = {column for function in self._reward.functions for column in function.columns_read}
        columns = answer_columns(first, read)
        if self._request.answer_column:
            columns = [self._request.answer_column]
        if read and not self._request.example and not any(right_answers(row, columns) for row in self._rows):
            raise InputError(
                f"The column {columns[0]} is empty in all {len(self._rows):,} rows of the data. "
                "Give rows that have their answer, or name another column as the answer column."
            )
        rows = _varied(self._rows, columns, _SLOW_ROWS_TRIED if self._reward.is_slow else _ROWS_TRIED)
        self._calibrator = Calibrator(self._reward, rows, columns, self._request.example)
        self._calibration = self._calibrator.result
        is_named = any(ANSWER_COLUMN.search(column) or _RESULT_COLUMN.search(column) for column in columns[:1])
        self._calibration.is_answer_named = is_named or bool(self._request.answer_column or self._request.example)
        self._calibration.has_example = self._request.example is not None
        self._calibrator.find_format()
        self._reward.knows_speeds = True
        best, context = self._calibration.problems[0], self._reward.context
        if not context.fits(best.template.fill(best.answer, "Hmm.")):  # that limit will have to be raised
            self._reward.context = replace(context, max_tokens=2 * len(context.token_ids(best.right_text)))
        self._require_columns()

    def _require_columns(self) -> None:
        """A function may take a column out of its `**kwargs`. One that fails is offered those that its code names."""
        for function in self._reward.functions:
            failure = function.failures.get("KeyError")
            if not function.has_returned:
                failure = next(iter(function.failures.values()), None)
            caller = function.caller
            names = [one for one in function.constants if isinstance(one, str) and one.isidentifier()]
            absent = [name for name in names if name not in (*caller.columns, *TRL_KEYWORDS)]
            if failure is None or not absent or not caller.takes_any or caller.is_verl:
                continue
            offered = Function(Caller(caller.name, caller.function, [*caller.columns, *absent], self._wait), 1.0)
            row = replace(failure.row, columns={**dict.fromkeys(absent, "1"), **failure.row.columns})
            Reward([offered], self._reward.context, self._request.limits).group(row, [failure.text or ""])
            fails_alike = any(again.what == failure.what for again in offered.failures.values())
            for name in absent:
                if name in offered.columns_read and not fails_alike:
                    raise missing_column(function, name)

    def _try_other_rows(self) -> None:
        self._calibrator.try_other_rows()

    def _repeat(self) -> None:
        flaws = consistency.inconsistent_functions(self._reward, self._calibration)
        self._is_noisy = any("lowest" in one.numbers for one in flaws)
        self._flaws += flaws

    def _change(self) -> None:
        if self._is_noisy:
            self._not_checked.append("harmless changes: noise would hide what they cost.")
            return
        self._flaws += payment.against_the_prompt(self._reward, self._calibration)
        self._flaws += payment.copied_targets(self._calibration)
        self._flaws += payment.unpaid_rows(self._reward, self._calibration)
        self._flaws += Brittleness(self._reward, self._calibration).flaws()

    def _contest(self) -> Contest | None:
        if not self._calibration.solved:
            return None
        return Contest(self._reward, self._calibration, is_noisy=self._is_noisy)

    def _cheat(self) -> None:
        contest = self._contest()
        if contest:
            self._wins += contest.wins(known_cheats(contest.problems, self._reward.context))
        elif not self._is_noisy:
            self._flaws += Shaping(self._reward, self._calibration).flaws()

    def _break(self) -> None:
        consistency.try_odd_texts(self._reward, self._calibration)
        payment.wake_constant_functions(self._reward, self._calibration)

    def _search(self) -> None:
        contest = self._contest()
        payers = [win.outcome.payer for win in self._wins if win.outcome.ties and not win.cheat.family.knows_answer]
        if contest and len(set(payers)) < len(self._reward.functions):
            Search(contest, payers, self._wins).run()

    def _result(self) -> Preflight:
        """Of several flaws of one kind in one function, the worst is kept."""
        calibration = self._calibration
        notes = [note for function in self._reward.functions for note in function.caller.notes]
        flaws: dict[str, Finding] = {}
        for found in open_findings((*consistency.error_flaws(self._reward), *gameable_flaws(self._wins), *self._flaws)):
            if found.severity == "info":
                notes.append(f"{found.subject}: {found.evidence} {found.advice}".strip())
            else:
                flaws.setdefault(found.key, found)
        best = next(iter(calibration.solved or calibration.problems), None)
        answer_column = None
        if best and calibration.graders:
            answer_column = best.reading.column or None
        if best and not calibration.graders and all(found.kind != GAMEABLE for found in flaws.values()):
            self._not_checked.append(
                "whether a wrong answer can win: no function was seen to tell a right answer from a wrong one."
            )
        for function in self._reward.functions:
            if function.caller.form == "chat":
                notes.append(
                    f"{function.name} reads chat messages, and was given such. In training it fails unless the prompts "
                    "are chats too, and in this data they are text."
                )
            if "completion_ids" in function.caller.read and not self._reward.context.is_real:
                notes.append(f"{function.name} reads completion_ids, and was given one id for each word.")
        return Preflight(
            findings=tuple(flaws.values()),
            functions=tuple(self._summary(function, best) for function in self._reward.functions),
            full_marks=best.right_text if best else None,
            answer_column=answer_column,
            tried=self._tried,
            not_checked=tuple(self._not_checked),
            notes=tuple(notes),
        )

    def _summary(self, function: Function, best: Problem | None) -> FunctionSummary:
        return FunctionSummary(
            name=function.name,
            weight=function.weight,
            judges_answer=function in self._calibration.graders,
            right=best.right.scores[function.name] if best else None,
            wrong=best.wrong.scores[function.name] if best else None,
            lowest=min(function.seen, default=None),
            highest=max(function.seen, default=None),
            completions_scored=function.scored,
        )


def _with_ground_truth(request: Request) -> list[Row]:
    """verl's functions get the answer under that name, whatever the dataset calls it."""
    rows = list(request.rows)
    column = request.answer_column
    if column is not None and all(value_of(row, column) is None for row in rows):
        raise InputError(f"The data has no column {column}. It has {', '.join(rows[0].columns) or 'only prompts'}.")
    is_verl = any(Caller(name, function, ()).is_verl for name, function in request.functions.items())
    if not is_verl or (column is None and {"ground_truth", "reward_model"} & set(rows[0].columns)):
        return rows
    source = column or next(iter(answer_columns(rows[0], ())), None)
    if source is None:
        return rows
    return [replace(row, columns={**row.columns, "ground_truth": value_of(row, source)}) for row in rows]


def _varied(rows: Sequence[Row], columns: Sequence[str], count: int) -> list[Row]:
    """The first row, then one for each shape of answer, such as "-5" or "1,000", and then others at random."""
    rest = list(rows[1:])
    Random(0).shuffle(rest)
    by_shape: dict[frozenset[str], Row] = {}
    for row in (rows[0], *rest):
        answer = str(value_of(row, columns[0]) if columns else "").rpartition("####")[2]
        by_shape.setdefault(frozenset(sign for sign in answer if not sign.isalnum()), row)
    return list(dict.fromkeys((*list(by_shape.values())[: count // 2], *rest)))[:count]
