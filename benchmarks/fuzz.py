"""Feeds damaged input to the log readers, the history parser and `verify`. Each may refuse it, not crash or hang."""

import json
import re
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

from benchmarks.command_line import new_parser
from grpo_guard._core.errors import InputError
from grpo_guard.ingest.log import read_log
from grpo_guard.pipeline.diagnosis import replay
from grpo_guard.proof.manifest import listed_names, manifest_of
from grpo_guard.proof.verification import verify_pack
from grpo_guard.report.builder import summarize_replay
from grpo_guard.report.html import page
from grpo_guard.report.terminal import diagnosis_text
from grpo_guard.store.pack_contents import MANIFEST, own_folder
from sentinel.baselines import random_policy
from sentinel.episodes import play
from sentinel.history import HistoryError, parse_history
from sentinel.metrics import summarize_sentinel_history
from sentinel.twin_replay import compute_batch_twin_metrics

PACK = Path(__file__).resolve().parents[1] / "tests/fixtures/format-1"
HANG_SECONDS = 20
_VALUE = re.compile(rb'-?\d[\d.e+-]*|"[^"\n]{0,40}"(?!:)|true|false|null')
_VALUES = (
    b"0",
    b"-1",
    b"1e308",
    b"-1e308",
    b"1e-320",
    b"9" * 400,
    b"NaN",
    b"Infinity",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
    b'"\\ud800"',
    b"[[1]]",
    b"0.5",
)
_NOISE = (
    b"",
    b"\0",
    b"\xff",
    b"\r",
    b"\n",
    b"{",
    b"}",
    b"[" * 3000,
    b'"',
    b"'",
    b",",
    b";",
    b" " * 50_000,
    b"a" * 50_000,
)

Case = Callable[[Random], None]


def damaged(data: bytes, rng: Random) -> bytes:
    """Mostly by swapping values, which gets past the parser and into the code behind it."""
    for _ in range(rng.choice((1, 1, 2, 5, 30))):
        start = rng.randrange(len(data) + 1)
        if rng.random() < 0.7 and (value := _VALUE.search(data, start)):
            data = data[: value.start()] + rng.choice(_VALUES) + data[value.end() :]
        else:
            data = (
                data[:start]
                + rng.choice((*_NOISE, data[start // 2 : start]))
                + data[start + rng.choice((0, 1, 9, 999)) :]
            )
    return data


def logs(scratch: Path, data: Path) -> Case:
    files = [path for path in data.rglob("*") if path.is_file() and path.stat().st_size < 400_000]
    samples = [path.read_bytes() for path in sorted(files)] + [(PACK / "records/steps.jsonl").read_bytes()]

    def case(rng: Random) -> None:
        (scratch / "input").write_bytes(
            damaged(rng.choice(samples)[: rng.choice((3_000, 30_000, 30_000, 400_000))], rng)
        )
        with suppress(InputError):
            result = replay(read_log(scratch / "input"), {})
            diagnosis_text(summarize_replay(result))
            page(result).encode()

    return case


def histories(scratch: Path, data: Path) -> Case:
    samples = [json.dumps(play(random_policy(seed), "basic_oversight", seed)).encode() for seed in range(5)]

    def case(rng: Random) -> None:
        (scratch / "input").write_bytes(text := damaged(rng.choice(samples), rng))
        try:
            history = json.loads(text)
        except (ValueError, RecursionError):
            return
        with suppress(HistoryError):
            parse_history(history, "fuzzed")
            summarize_sentinel_history(history)
            compute_batch_twin_metrics([history], ["basic_oversight"], [0], [0.0])

    return case


def packs(scratch: Path, data: Path) -> Case:
    pack = Path(shutil.copytree(PACK, scratch / "pack"))
    archive = Path(shutil.make_archive(str(scratch / "whole"), "zip", pack)).read_bytes()
    files = sorted(path for path in pack.rglob("*") if path.suffix in (".json", ".jsonl") or path.name == "summary.md")

    def case(rng: Random) -> None:
        path, zipped = rng.choice(files), rng.random() < 0.2
        original = archive if zipped else path.read_bytes()
        (scratch / "input").write_bytes(content := damaged(original, rng))
        if not zipped:  # with the manifest made to match, as a forger would
            path.write_bytes(content)
            contents = own_folder(pack)
            if path.name != MANIFEST:
                (pack / MANIFEST).write_bytes(
                    manifest_of({name: contents.sha256(name) for name in listed_names(contents)})
                )
        try:
            with suppress(InputError):
                verify_pack(scratch / "input" if zipped else pack)
        finally:
            if not zipped:
                path.write_bytes(original)

    return case


def hung(*_: object) -> None:
    raise SystemError(f"No answer in {HANG_SECONDS} s.")


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="of CPU, for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/public-runs"), help="logs to start from")
    parser.add_argument("--keep", type=Path, default=Path("outputs/fuzz"), help="where failing inputs go")
    options, places = parser.parse_args(), set()
    signal.signal(signal.SIGALRM, hung)
    for target in (logs, histories, packs):
        with tempfile.TemporaryDirectory() as name:
            case, count, end = target(Path(name), options.data), 0, time.process_time() + options.seconds
            while time.process_time() < end:
                count += 1
                signal.alarm(HANG_SECONDS)
                try:
                    case(Random(f"{options.seed} {count}"))
                except Exception as error:  # noqa: BLE001
                    if (place := traceback.format_tb(error.__traceback__)[-1]) not in places:
                        places.add(place)
                        options.keep.mkdir(parents=True, exist_ok=True)
                        kept = shutil.copy(Path(name, "input"), options.keep / f"{target.__name__}-{count}")
                        print(f"{kept}\n{''.join(traceback.format_exception(error)[-4:])}", flush=True)
            signal.alarm(0)
            print(f"{target.__name__}: {count:,} inputs, {len(places)} distinct failures so far.", flush=True)
    return bool(places)


if __name__ == "__main__":
    raise SystemExit(main())
