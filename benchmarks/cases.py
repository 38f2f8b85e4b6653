"""Runs the shared training cases and their twins, and checks each against its right answer. Prints a table.

A twin is a case with its cause removed. Results are kept in --cache under a hash of the guard's code and the case's,
so only what has changed is run again. The exit code is 1 if any run is wrong.
"""

import argparse
import hashlib
import importlib
import io
import json
import logging
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import grpo_guard
from benchmarks.command_line import new_parser, require_data
from grpo_guard._core.text import table
from grpo_guard.records import Finding
from grpo_guard.store.files import parse, read_json, write_json

ROOT = Path(__file__).resolve().parents[1]
NOT_CONDEMNED = ("healthy", "unclear")
NOT_HEALTHY = ("unclear", "wasted", "diverged", "hacked")


@dataclass(frozen=True)
class Answer:
    """What the guard must say of a case. Patterns are regular expressions, in which case is ignored."""

    case: str
    flags: tuple[str, ...] = ()
    kind: str | None = None  # of a finding that is open at the end
    by_step: int | None = None  # at which it must first show
    says: tuple[str, ...] = ()  # patterns in its evidence
    advises: tuple[str, ...] = ()  # patterns in its advice
    never_advised: tuple[str, ...] = ()  # patterns in the advice of no open finding
    never_found: tuple[str, ...] = ()  # kinds, at any step
    verdicts: tuple[str, ...] = ()  # any of them. Empty takes every verdict.
    stop_by_step: int | None = None  # without it, the run must not be stopped
    stop_reason: str = ""  # a pattern
    min_reward: float | None = None  # at the end

    @property
    def name(self) -> str:
        return " ".join((self.case, *self.flags))

    def twin(self, *also_never_found: str, verdicts: tuple[str, ...] = NOT_CONDEMNED) -> "Answer":
        """The answer with the cause removed: no such finding, no stop, and no bad verdict."""
        kinds = (self.kind, *also_never_found) if self.kind else also_never_found
        return Answer(self.case, ("--fixed",), never_found=kinds, verdicts=verdicts)


RAISE_THE_RATE = r"(raise|increase|higher)\W+(the\W+)?learning.rate"
RAISE_BETA = r"(?<!not )(raise|increase)\W+beta"
BLAME_THE_PROMPTS = r"(easier|harder|drop the) prompts|partial credit|num_generations"
BLAME_THE_REWARD = r"reward_funcs|\bmend\b|(try|call|check) (it|the (reward|function))"

BONUS_ENDS = Answer("bonus-ends", kind="reward_shift", verdicts=("healthy",), never_found=("reward_collapse",))
DROPOUT_KL = Answer(
    "dropout-kl",
    kind="dropout_inflates_kl",
    by_step=5,
    advises=("disable_dropout",),
    never_advised=("merge", RAISE_BETA),
)
EMPTY_THINK = Answer(
    "empty-think",
    kind="reasoning_collapse",
    says=("reward rose", "brevity"),
    advises=("require content", "length penalty"),
    verdicts=NOT_HEALTHY,
)
FAST_HACK = Answer("fast-hack", kind="reward_hacking", by_step=25, verdicts=("hacked",))
FROZEN_ADAPTER = Answer(
    "frozen-adapter",
    kind="frozen_weights",
    by_step=0,
    advises=("is_trainable=True",),
    never_advised=(RAISE_THE_RATE, BLAME_THE_PROMPTS),
    verdicts=("wasted",),
)
GREEDY_SAMPLING = Answer(
    "greedy-sampling",
    kind="identical_rollouts",
    by_step=1,
    advises=("generation.(config|kwargs)",),
    never_advised=(r"(easier|harder) prompts|partial credit|raise num_generations",),
    verdicts=("wasted",),
)
SECOND_EOS = Answer(
    "second-eos-masked",
    kind="eos_mismatch",
    by_step=1,
    says=("<end>", "mask"),
    advises=("EOS",),
    never_advised=("raise max_completion_length", RAISE_THE_RATE),
    verdicts=("wasted",),
)
SHORT_LIMIT = Answer(
    "short-limit",
    kind="truncation",
    by_step=10,
    advises=("raise max_completion_length",),
    never_advised=(BLAME_THE_PROMPTS, BLAME_THE_REWARD),
    verdicts=NOT_HEALTHY,
)
STALE_VLLM = Answer(
    "stale-vllm",
    kind="sampler_mismatch",
    by_step=25,
    advises=("weights",),
    never_advised=(RAISE_THE_RATE,),
    verdicts=NOT_HEALTHY,
)
THRASHING = Answer("thrashing", stop_by_step=52, stop_reason="learning.rate", verdicts=("diverged",))
WRONG_REFERENCE = Answer(
    "wrong-reference", kind="wrong_reference", by_step=1, advises=("merge",), never_advised=(RAISE_BETA,)
)

ANSWERS = (
    BONUS_ENDS,
    BONUS_ENDS.twin(verdicts=("healthy",)),
    DROPOUT_KL,
    DROPOUT_KL.twin("wrong_reference"),
    EMPTY_THINK,
    EMPTY_THINK.twin(),
    FAST_HACK,
    Answer("fast-hack", ("--no-check",), verdicts=NOT_HEALTHY),
    FAST_HACK.twin(),
    FROZEN_ADAPTER,
    FROZEN_ADAPTER.twin("lost_updates", "zero_gradient"),
    GREEDY_SAMPLING,
    GREEDY_SAMPLING.twin(),
    SECOND_EOS,
    SECOND_EOS.twin("zero_gradient"),
    SHORT_LIMIT,
    SHORT_LIMIT.twin(),
    STALE_VLLM,
    STALE_VLLM.twin("importance_ratio_collapse"),
    THRASHING,
    THRASHING.twin(),
    WRONG_REFERENCE,
    # Unsteered it ends near 0.9, and steering against the wrong reference takes it under 0.1.
    replace(WRONG_REFERENCE, flags=("--steer",), min_reward=0.6),
    WRONG_REFERENCE.twin(),
)


@dataclass(frozen=True)
class Outcome:
    """What the guard said of one run."""

    verdict: str = ""
    last_step: int = 0
    stop_reason: str | None = None
    reward: float | None = None  # over the last steps
    findings: tuple[Finding, ...] = ()  # the cleared ones too. Each is raised at the step at which it first showed.
    error: str | None = None  # with which the script ended

    def open_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.cleared_step is None]

    def first(self, kind: str | None) -> Finding | None:
        """The earliest open finding of a kind."""
        found = [finding for finding in self.open_findings() if finding.kind == kind]
        return min(found, key=lambda finding: finding.raised_step, default=None)


def run_case(script: Path, flags: tuple[str, ...], seed: int) -> Outcome:
    """Run a case in this process, which so imports the trainer once for all. Seed 0 is the case as it is written."""
    sys.dont_write_bytecode = True  # the cases' folder is not ours
    if str(script.parent) not in sys.path:
        sys.path.insert(0, str(script.parent))
    tiny = importlib.import_module("tiny")
    logging.disable(logging.WARNING)
    make_trainer, train = tiny.trainer, tiny.train
    outcomes = []

    def seeded_trainer(*rewards: object, **settings: Any) -> object:
        return make_trainer(*rewards, **settings | {"seed": settings.get("seed", 0) + seed})

    def recorded_train(trainer: Any, **settings: object) -> object:
        if trainer.use_vllm:  # TRL 1.21 puts the engine to sleep after each round, which a case's stand-in cannot do
            vars(trainer.vllm_generation).setdefault("sleep", lambda: None)
        with redirect_stdout(io.StringIO()) as printed:
            run = train(trainer, **settings)
        result = json.loads(printed.getvalue().rpartition("\nRESULT ")[2])
        # Only the printed result knows when a finding first showed. It lists the open ones, in the same order.
        first_steps = iter(finding["step"] for finding in result["findings"])
        findings = []
        for finding in run.findings:
            is_open = finding.cleared_step is None
            findings.append(replace(finding, raised_step=next(first_steps)) if is_open else finding)
        outcomes.append(
            Outcome(run.verdict, trainer.state.global_step, run.stop_reason, result["reward"], (*findings,))
        )
        return run

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(tempfile, "tempdir", scratch),
        mock.patch.object(sys, "argv", [str(script), *flags]),
        mock.patch.multiple(tiny, FIXED="--fixed" in flags, trainer=seeded_trainer, train=recorded_train),
        redirect_stdout(io.StringIO()),
    ):
        try:
            runpy.run_path(str(script))
        except Exception as error:  # noqa: BLE001 - one broken case must not cost the others their results
            return Outcome(error=f"{type(error).__name__}: {error}")
    return outcomes[-1]


def mistakes(answer: Answer, outcome: Outcome) -> Iterator[str]:
    """Each way in which a run's outcome is not the right answer."""
    if outcome.error is not None:
        yield outcome.error
        return
    if answer.verdicts and outcome.verdict not in answer.verdicts:
        yield f"the verdict is {outcome.verdict}"
    if answer.kind is not None:
        yield from _mistakes_in_the_finding(answer, outcome.first(answer.kind))
    for finding in outcome.findings:
        if finding.kind in answer.never_found:
            yield f"has {finding.kind}"
    for finding in outcome.open_findings():
        for pattern in answer.never_advised:
            if found := re.search(pattern, finding.advice, re.IGNORECASE):
                yield f'{finding.kind} advises "{found[0]}"'
    if answer.min_reward is not None and (outcome.reward or 0.0) < answer.min_reward:
        yield f"reward ends under {answer.min_reward}"

    if answer.stop_by_step is None:
        if outcome.stop_reason:
            yield "stopped"
    elif not outcome.stop_reason:
        yield "not stopped"
    elif outcome.last_step > answer.stop_by_step:
        yield f"stopped after step {answer.stop_by_step}"
    elif not re.search(answer.stop_reason, outcome.stop_reason, re.IGNORECASE):
        yield f'the reason for the stop lacks "{answer.stop_reason}"'


def _mistakes_in_the_finding(answer: Answer, finding: Finding | None) -> Iterator[str]:
    if finding is None:
        yield f"no {answer.kind}"
        return
    if answer.by_step is not None and finding.raised_step > answer.by_step:
        yield f"found after step {answer.by_step}"
    for part, text, patterns in (
        ("evidence", finding.evidence, answer.says),
        ("advice", finding.advice, answer.advises),
    ):
        for pattern in patterns:
            if not re.search(pattern, text, re.IGNORECASE):
                yield f'the {part} lacks "{pattern}"'


def table_row(answer: Answer, outcomes: list[Outcome]) -> tuple[list[str], bool]:
    """The cells for one case, given its outcome on each seed, and whether all are right."""
    seeds_by_mistake: dict[str, list[str]] = {}
    right = 0
    steps = []
    for seed, outcome in enumerate(outcomes):
        found = dict.fromkeys(mistakes(answer, outcome))
        right += not found
        for mistake in found:
            seeds_by_mistake.setdefault(mistake, []).append(str(seed))
        finding = outcome.first(answer.kind)
        if finding is not None:
            steps.append(finding.raised_step)
        elif outcome.stop_reason:
            steps.append(outcome.last_step)
    expected = answer.kind or ("a stop" if answer.stop_by_step else "")
    span = " to ".join(map(str, sorted({min(steps), max(steps)}))) if steps else ""
    verdicts = ", ".join(sorted({outcome.verdict for outcome in outcomes}))
    wrong = "; ".join(f"{mistake} (seed {', '.join(seeds)})" for mistake, seeds in seeds_by_mistake.items())
    cells = [answer.name, f"{right} of {len(outcomes)}", expected, span, verdicts, wrong.replace("|", "\\|")]
    return cells, right == len(outcomes)


def fingerprint(files: list[Path]) -> str:
    """A short hash of the files' contents."""
    digest = hashlib.sha256()
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def outcomes_of(answers: list[Answer], arguments: argparse.Namespace) -> dict[str, list[Outcome]]:
    """Each case's outcome on each seed, by its name. What is in the cache is not run again."""
    guard_code = fingerprint(sorted(Path(grpo_guard.__file__).parent.rglob("*.py")))
    arguments.cache.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, list[Outcome]] = {answer.name: [] for answer in answers}
    with ProcessPoolExecutor(arguments.jobs, mp_context=get_context("spawn")) as pool:
        runs = []
        for answer in answers:
            script = arguments.cases.resolve() / f"{answer.case}.py"
            case_code = fingerprint([script, script.with_name("tiny.py")])
            for seed in range(arguments.seeds):
                path = arguments.cache / f"{answer.case}{''.join(answer.flags)}-{seed}-{guard_code}-{case_code}.json"
                running = None if path.exists() else pool.submit(run_case, script, answer.flags, seed)
                runs.append((answer, seed, path, running))
        try:
            for answer, seed, path, running in runs:
                outcome = parse(Outcome, read_json(path), path) if running is None else running.result()
                if running is not None and outcome.error is None:
                    write_json(path, outcome)
                outcomes[answer.name].append(outcome)
                print(f"{answer.name}, seed {seed}: {'; '.join(mistakes(answer, outcome)) or 'right'}", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", metavar="REGEX", default="", help='for names such as "fast-hack --no-check"')
    parser.add_argument("--jobs", type=int, default=1, help="processes, each of which imports the trainer once")
    parser.add_argument("--cases", type=Path, default=ROOT.parent / "shared/cases/training")
    parser.add_argument("--cache", type=Path, default=ROOT / "outputs/cases")
    arguments = parser.parse_args()
    require_data(arguments.cases, "tiny.py")
    unanswered = {path.stem for path in arguments.cases.glob("*.py")} - {"tiny", *(answer.case for answer in ANSWERS)}
    if unanswered:
        print(f"Not run, as they have no entry in ANSWERS: {', '.join(sorted(unanswered))}", file=sys.stderr)
    answers = [answer for answer in ANSWERS if re.search(arguments.only, answer.name)]
    if not answers or arguments.seeds < 1:
        parser.error("--only and --seeds leave nothing to run.")

    outcomes = outcomes_of(answers, arguments)
    rows = [table_row(answer, outcomes[answer.name]) for answer in answers]
    print(table(("case", "right", "expected", "at step", "verdicts", "wrong"), [cells for cells, _ in rows]))
    return 0 if all(is_right for _, is_right in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
