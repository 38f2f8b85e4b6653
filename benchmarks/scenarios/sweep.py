"""A reports folder for the viewer's benchmark: one very long run among ordinary ones, written without training."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

import msgspec
import pyarrow as pa

from benchmarks.scenarios.real_text import PROMPT_CHARACTERS, PROMPTS, RealText
from grpo_guard import diagnose
from grpo_guard.behaviors.running import RunningStudy
from grpo_guard.records import AuditPack, Group, Rollout, Round, Sample, StepMetrics
from grpo_guard.report.learning import for_the_report
from grpo_guard.store import streams
from grpo_guard.store.files import prepare_folder, strict
from grpo_guard.store.rollout_files import RolloutFile
from grpo_guard.store.rollout_store import MAX_FILE_BYTES
from grpo_guard.store.rollout_table import ROW_GROUP_BYTES, FileInfo, Layout, round_rows, write_file
from grpo_guard.store.run_info import RunInfo, now
from grpo_guard.store.writer import RunWriter

LONG_RUN = "run-long"
LONG_STEPS, GROUP_SIZE, LONG_CHARACTERS = 100_000, 10, 2_000
OTHER_RUNS, OTHER_STEPS = 49, 500
AUDIT_EVERY = 25
STUDIED_ROUNDS = 150
# Only one rollout of a run holds it, at the first step, which a search reaches last.
NEEDLE = "a needle in the hay"

_LAYOUT = Layout(("right", "format"), (), {"topic": "VARCHAR"})


def write_sweep(reports: Path, text: RealText) -> None:
    """Each step has one group. The files are laid out as a live run leaves them."""
    for number in range(OTHER_RUNS):
        _write_run(reports / f"run-{number:02d}", text, OTHER_STEPS, 500, Random(number))
    _write_run(reports / LONG_RUN, text, LONG_STEPS, LONG_CHARACTERS, Random(OTHER_RUNS))


def _write_run(folder: Path, text: RealText, steps: int, characters: int, rng: Random) -> None:
    writer = RunWriter(prepare_folder(folder))
    config = {
        "learning_rate": rng.choice((1e-6, 3e-6, 1e-5)),
        "beta": rng.choice((0.01, 0.04)),
        "seed": rng.randrange(9),
    }
    settings: dict[str, Mapping[str, object]] = {"config": config, "guard": {"group_by": "topic"}}
    info = RunInfo(folder.name, now(), now(), status="finished", step=steps, max_steps=steps, settings=settings)
    writer.write(streams.RUN, replace(info, keeps_infinities=True))
    study = RunningStudy({})
    gain = rng.uniform(0.0, 0.7)
    in_a_row_group = ROW_GROUP_BYTES // (GROUP_SIZE * (characters + PROMPT_CHARACTERS)) + 1
    in_a_file = in_a_row_group * (MAX_FILE_BYTES // ROW_GROUP_BYTES)

    def tables(first: int, last: int) -> Iterator[pa.Table]:
        for start in range(first, last + 1, in_a_row_group):
            numbers = range(start, min(start + in_a_row_group, last + 1))
            rounds = [_round(step, 0.2 + gain * (step / steps) ** 0.5, text, characters, rng) for step in numbers]
            _append(folder / streams.STEPS.file, [_step(round_, config, rng) for round_ in rounds])
            _append(folder / streams.TRAIN_ROUNDS.file, list(map(_numbers, rounds)))
            for round_ in rounds:
                if round_.step % AUDIT_EVERY == 0:
                    writer.write_audit(_audit(round_), markdown="")
                if round_.step % (steps // STUDIED_ROUNDS) == 0 and steps == LONG_STEPS:
                    study.add(round_)
            yield _table(rounds)

    for first in range(1, steps + 1, in_a_file):
        last = min(first + in_a_file - 1, steps)
        write_file(RolloutFile(folder, "train", first, last), tables(first, last), FileInfo(_LAYOUT))
    if studied := study.study():
        writer.write(streams.EXPLANATION, strict(for_the_report(studied.explanation, with_examples=True)))
    writer.append_all(streams.FINDINGS, diagnose(folder).findings)


def _round(step: int, skill: float, text: RealText, characters: int, rng: Random) -> Round:
    scores = [{"right": float(rng.random() < skill), "format": float(rng.random() < 0.97)} for _ in range(GROUP_SIZE)]
    totals = [sum(score.values()) for score in scores]
    mean = fmean(totals)
    spread = fmean((total - mean) ** 2 for total in totals) ** 0.5 + 1e-4
    rollouts = []
    for position, (total, score) in enumerate(zip(totals, scores, strict=True)):
        completion = text.piece(characters) + NEEDLE * (step == 1 and position == 0)
        length = characters // 4 + rng.randrange(100)
        identity = f"{rng.getrandbits(64):016x}"
        rollouts.append(Rollout(total, score, (total - mean) / spread, length, False, completion, id=identity))
    number = rng.randrange(PROMPTS // 10)
    prompt = f"{number} {text.whole[number * 100 : number * 100 + PROMPT_CHARACTERS]}"
    prompt_id = hashlib.sha256(prompt.encode()).hexdigest()[:16]
    return Round(step, step, "train", (Group(tuple(rollouts), prompt, prompt_id, {"topic": f"topic {number % 30}"}),))


def _numbers(round_: Round) -> Round:
    (group,) = round_.groups
    rollouts = [Rollout(r.reward, r.rewards, r.advantage, r.length, r.truncated, id=r.id) for r in group.rollouts]
    return replace(round_, groups=(Group(tuple(rollouts), None, group.prompt_id, group.columns),))


def _step(round_: Round, config: dict[str, float], rng: Random) -> StepMetrics:
    (group,) = round_.groups
    rewards = {name: fmean(rollout.rewards[name] or 0 for rollout in group.rollouts) for name in _LAYOUT.rewards}
    return StepMetrics(
        round_.step,
        sum(rewards.values()),
        rewards,
        length=fmean(rollout.length or 0 for rollout in group.rollouts),
        tied_share=float(group.tied),
        truncated_share=0.0,
        degenerate_share=0.0,
        kl=0.05 * rng.lognormvariate(0, 0.5),
        beta=config["beta"],
        entropy=rng.gauss(1, 0.05),
        grad_norm=0.0 if group.tied else rng.lognormvariate(0, 0.5),
        learning_rate=config["learning_rate"],
        loss=rng.gauss(0, 0.01),
        reward_std=rng.uniform(0.3, 0.5),
        seconds={"generate": rng.uniform(1, 2), "update": rng.uniform(0.4, 0.5)},
    )


def _audit(round_: Round) -> AuditPack:
    (group,) = round_.groups
    first = group.rollouts[0]
    sample = Sample(None, None, first.reward, 0, group.prompt, first.completion, {}, None, "Drawn at random", group, 0)
    placed = replace(sample, id=first.id, round_index=round_.index, step=round_.step, group_position=0, uniform=True)
    return AuditPack(round_.index, {}, {}, (placed,))


def _table(rounds: list[Round]) -> pa.Table:
    """Made as one round of many groups, which is far quicker, and then given each group's own place."""
    together = Round(0, 0, "train", tuple(round_.groups[0] for round_ in rounds))
    table = pa.concat_tables(round_rows(together, _LAYOUT))
    steps = [round_.step for round_ in rounds for _ in range(GROUP_SIZE)]
    places = {"step": steps, "round_index": steps, "group_position": [0] * len(steps)}
    for name, values in (places | {"group_id": [f"train-{step}-0" for step in steps]}).items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
    return table


def _append(path: Path, records: list[Round] | list[StepMetrics]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(records))
