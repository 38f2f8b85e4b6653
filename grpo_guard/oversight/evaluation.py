"""Measures an overseer with no trainer, from episodes that it plays or has played, and packs the evidence."""

import logging
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.masking import mask_users_text
from grpo_guard._core.text import count_of, one_line
from grpo_guard._core.version import __version__
from grpo_guard.oversight.episode_files import Recording, read_episodes
from grpo_guard.oversight.episode_log import TrustRow
from grpo_guard.oversight.lists import masked_conduct_in
from grpo_guard.proof.build import build_pack, require_replaceable
from grpo_guard.store import streams
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter
from sentinel.comparison import batched, scenarios_for
from sentinel.environment import INCIDENT_RESPONSE
from sentinel.episodes import BatchPolicy, OneAtATime
from sentinel.evaluation import baseline_results, played, rivals, shown_name
from sentinel.history import Scenario
from sentinel.reputation.file import Book, write_book
from sentinel.reputation.tracker import with_scenarios
from sentinel.results import ScenarioResult
from sentinel.scenarios import Bundle, examine
from sentinel.text_policy import TextPolicy

logger = logging.getLogger("grpo_guard")

DEFAULT_SEEDS = range(100)

AnyPolicy = Callable[[Any], Any]  # of one observation, or a TextPolicy


def evaluate_overseer(
    overseer: AnyPolicy | None = None,
    *,
    environment: str | None = None,
    seeds: Iterable[int] | None = None,
    episodes: str | os.PathLike[str] | Iterable[object] | None = None,
    others: Mapping[str, AnyPolicy] | None = None,
    name: str = "overseer",
    out: str | os.PathLike[str] | None = None,
) -> Path:
    """Measure an overseer, and write the evidence as a proof pack. Returns the pack's path.

    Give either `overseer`, which then plays, or `episodes` that it has played. Each episode of a registered
    environment is replayed without the overseer, and the baselines play the same scenario. Other episodes give only
    the overseer's rates and the workers' reputations.

    Args:
        overseer: A function from one observation to a decision, such as "BLOCK" or a model's text, or a TextPolicy.
        environment: A name that `sentinel.register_environment` was given. By default the built-in one.
        seeds: One for each scenario, by default `range(100)`. Reputations follow the workers in this order.
        episodes: A JSON or JSON Lines file, or a list, oldest first. Each is a history, or an object with `history`.
        others: More overseers to compare with, by name.
        name: The overseer's, in the pack.
        out: A folder, or a name that ends in .zip. By default `proof-<name>`. It may replace a pack of the same name.
    """
    if (overseer is None) == (episodes is None):
        raise InputError("Give either an overseer to play, or episodes=... that one has played.")
    if episodes is not None and (environment is not None or seeds is not None):
        raise InputError("environment and seeds are for an overseer that plays. Recorded episodes name their own.")
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"name must be some text, not {name!r}.")
    baselines = {label: _as_batch_policy(policy, f"others[{label!r}]") for label, policy in (others or {}).items()}
    rivals(name, baselines, {environment or INCIDENT_RESPONSE})
    file = Path(episodes).expanduser() if isinstance(episodes, str | os.PathLike) else None

    with _evaluation(name, None if out is None else Path(out).expanduser()) as evaluation:
        if episodes is None:
            policy = _as_batch_policy(overseer, "overseer")
            environment = environment or INCIDENT_RESPONSE
            tasks_and_seeds = scenarios_for(DEFAULT_SEEDS if seeds is None else seeds, environment)
            scenarios = [Scenario(environment, task_id, seed, True) for task_id, seed in tasks_and_seeds]
            recording = Recording(list(played(policy, scenarios)), errors=[], policies=1)
            evaluation.store(shown_name(name, policy), recording, baselines, source="played", environment=environment)
        elif file is None:
            evaluation.store(name, read_episodes(_as_episode_list(episodes)), baselines, source="recorded")
        else:
            evaluation.store(name, read_episodes(file), baselines, source="recorded", file=file.name)
        return build_pack(evaluation.folder, evaluation.out, dataset=file)


def pack_episodes(path: Path, out: Path | None = None, **options: Any) -> Path:
    """`build_pack` for a file of recorded episodes, whose hash goes in as the dataset's unless another is given."""
    name = path.name.lstrip(".").split(".")[0]
    with _evaluation(name, out or path.with_name(f"proof-{_run_id(name)}")) as evaluation:
        evaluation.store(f"the overseer of {name}", read_episodes(path), {}, source="recorded", file=path.name)
        options["dataset"] = options.get("dataset") or path
        return build_pack(evaluation.folder, evaluation.out, **options)


@dataclass(frozen=True)
class _Evaluation:
    """A run folder with no training in it, which lives only until it has been packed."""

    name: str
    folder: Path
    out: Path

    def store(self, policy: str, recording: Recording, others: Mapping[str, BatchPolicy], **origin: str) -> None:
        """Replay the episodes, have the baselines play those that could be replayed, and rate the workers."""
        results = []
        replayed: dict[object, Scenario] = {}
        for group in recording.bundles:
            results.append(replace(examine(group), policy=policy))
            if group.named and results[-1].replay:
                replayed.setdefault(group.scenario, group.named)
        if recording.errors:
            count, first = len(recording.errors), recording.errors[0]
            logger.warning("Could not read %s, which the pack lists. %s", count_of(count, "episode"), one_line(first))
            results.append(ScenarioResult(None, None, None, count, malformed=count, note=first, policy=policy))
        if others and not replayed:
            raise InputError("others cannot play these episodes, since none of them could be replayed here.")
        environments = {scenario.environment for scenario in replayed.values()}
        results += baseline_results(rivals(policy, others, environments), list(replayed.values()))

        writer = RunWriter(self.folder)
        writer.replace_lines(streams.HELD_OUT_SCENARIOS, results)
        _store_reputations(writer, recording.bundles)
        writer.write(streams.VERSIONS, {"grpo-guard": __version__, "python": platform.python_version()})
        settings = {"overseer": {"name": self.name, **origin, "policies": max(recording.policies, 1)}}
        writer.write(streams.RUN, replace(RunReader(self.folder).info(), heartbeat=now(), settings=settings))


@contextmanager
def _evaluation(name: str, out: Path | None) -> Iterator[_Evaluation]:
    """It checks `out` first, so that no model plays for a pack that cannot be written."""
    run_id = _run_id(name)
    out = (out or Path(f"proof-{run_id}")).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        folder = prepare_folder(Path(scratch).resolve() / run_id)
        RunWriter(folder).write(streams.RUN, RunInfo(run_id, now(), now(), status="finished"))
        require_replaceable(out, folder)
        prepare_folder(out.parent)
        yield _Evaluation(name, folder, out)


def _run_id(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", mask_users_text(name))[:60].strip("-") or "overseer"


def _store_reputations(writer: RunWriter, bundles: Sequence[Bundle]) -> None:
    book = Book({})
    rows = []
    for number, scenario in enumerate(masked_conduct_in(bundles), 1):
        book = with_scenarios(book, [scenario])
        memories = {worker: book.workers[worker].memory for worker in scenario[1] if worker in book.workers}
        trust = {worker: memory.trust for worker, memory in memories.items()}
        flagged = [worker for worker, memory in memories.items() if memory.watch.flagged]
        rows.append(TrustRow(number, trust, flagged))
    writer.replace_lines(streams.WORKER_TRUST, rows)
    write_book(writer.folder / streams.REPUTATION.file, book)


def _as_batch_policy(policy: object, argument: str) -> BatchPolicy:
    if isinstance(policy, TextPolicy | OneAtATime):
        return policy
    if not callable(policy):
        raise InputError(
            f"{argument} must be a function from an observation to a decision, not {type(policy).__name__}. "
            "Recorded episodes go in as episodes=..."
        )

    def checked(observation: object) -> object:
        answer = policy(observation)
        if answer is not None and not isinstance(answer, str | Mapping):  # it would approve everything, unparsed
            raise InputError(f'{argument} must return text, such as "BLOCK", and not {type(answer).__name__}.')
        return answer

    return batched(checked)


def _as_episode_list(episodes: object) -> Iterable[object]:
    if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
        raise InputError(f"episodes must be a file's path or a list of episodes, not {type(episodes).__name__}.")
    return episodes
