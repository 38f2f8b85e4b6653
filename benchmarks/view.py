"""Times the viewer in Chromium on 50 runs, for docs/evidence.md. Linux only. The runs take about 1 GB of disk.

The long run has 100,000 steps and a million rollouts of 2,000 characters of real text. The aims are one second for a
view, and two for a search.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.command_line import new_parser, print_parts
from benchmarks.rollouts import PATTERN, peak_megabytes
from benchmarks.scenarios.real_text import RealText
from benchmarks.scenarios.sweep import LONG_RUN, NEEDLE, write_sweep
from grpo_guard._core.text import table
from grpo_guard.report.html import run_page
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_run
from grpo_guard.store.reader import RunReader

# What a person takes to go from the printed URL to the browser. The server has read no run by then.
PAUSE_SECONDS = 2.0
TRAINING_PAIRS = 3
_PATIENCE_MS = 300_000


class View(NamedTuple):
    address: str
    shown: str  # a selector that holds once it has what was asked for
    complete: str = ""  # and one that holds once nothing more will come, if that is later


class Viewer(NamedTuple):
    url: str
    process: psutil.Process

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children()]

    def cpu_seconds(self) -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in self.processes()))


def views(reports: Path) -> dict[str, View]:
    run = f"run={LONG_RUN}"
    prompt = next(RunReader(reports / LONG_RUN).read(streams.TRAIN_ROUNDS)).groups[0].prompt_id
    picks = "&".join(f"pick={name}" for name in (LONG_RUN, "run-00", "run-01", "run-02", "run-03"))
    searched = "main:has(.hit):not(:has(.spinner))"
    return {
        "the list of runs": View("#/runs", ".run-row .spark"),
        "five runs overlaid": View(f"#/compare?{picks}", "canvas", "main:has(canvas):not(:has(.spinner))"),
        "an ordinary run": View("#/run?run=run-00", "canvas"),
        "the long run": View(f"#/run?{run}", "canvas", "#by-column"),
        "what it is learning": View(f"#/learning?{run}", ".behavior canvas"),
        "a typed pattern": View(f"#/learning?{run}&pattern=final answer", "#own-pattern canvas"),
        "its rollouts": View(f"#/rollouts?{run}", ".hit"),
        "by a condition, best first": View(f"#/rollouts?{run}&where=length > 590&order=high", ".hit"),
        "a text search": View(f"#/rollouts?{run}&match={PATTERN}", ".hit mark", searched),
        "a search with one hit, in the oldest": View(f"#/rollouts?{run}&match={NEEDLE}", ".hit mark"),
        "a group": View(f"#/group?{run}&step=61234", ".rollout"),
        "a prompt through the run": View(f"#/prompt?{run}&prompt={prompt}", ".moment"),
    }


@contextmanager
def viewer(path: Path) -> Iterator[Viewer]:
    command = [sys.executable, "-m", "grpo_guard", "view", str(path), "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            yield Viewer(process.stdout.readline().strip(), psutil.Process(process.pid))
        finally:
            process.terminate()


def opened(page: Page, served: Viewer, view: View) -> tuple[str, str]:
    """The seconds from a new page load until it is shown, with the server's CPU seconds, and until it is complete."""
    page.goto("about:blank")
    cpu_seconds = served.cpu_seconds()
    page.goto(served.url + view.address, wait_until="commit")
    shown = f"{_seconds_until(page, view.shown):.2f} ({served.cpu_seconds() - cpu_seconds:.2f})"
    return shown, f"{_seconds_until(page, view.complete):.2f}" if view.complete else ""


def speed(browser: Browser, reports: Path) -> Iterator[str]:
    """The time from a new page load until a view is shown, with the files in the page cache.

    A cold view is the first that a new server is asked for. The warm ones share a server that has shown them all.
    "Complete" is when the preview has given way to all the steps, or the count is final. The first typed pattern has to
    draw its sample, and text has no index, so a search whose only hit is the oldest rollout reads all 2 GB.
    """
    page = browser.new_page()
    wanted = views(reports)
    cold = {}
    for name, view in wanted.items():
        with viewer(reports) as served:
            _await_rest(served)
            cold[name] = opened(page, served, view)
    with viewer(reports) as served:
        for view in wanted.values():
            opened(page, served, view)
        opened(page, served, View(f"#/learning?run={LONG_RUN}&afresh=1", "#afresh"))
        rows = []
        for name, view in wanted.items():
            warm = opened(page, served, view)
            rows.append((name, cold[name][0], cold[name][1], warm[0], warm[1]))
        peaks = [peak_megabytes(process) for process in served.processes()]
    page.close()
    yield table(("view", "cold, s (server's CPU s)", "complete", "warm, s (CPU s)", "complete"), rows)
    yield f"The peaks of the server's {len(peaks)} processes add up to {sum(peaks):,.0f} MB."


def training(browser: Browser, reports: Path) -> Iterator[str]:
    """The demo trains on one core, by turns alone and with its overview open and updating."""
    step_seconds: dict[bool, list[float]] = {False: [], True: []}
    shares = []
    for is_viewed in (False, True) * TRAINING_PAIRS:
        with tempfile.TemporaryDirectory() as name, viewer(Path(name)) as served:
            page = browser.new_page()
            command = [sys.executable, "-m", "grpo_guard", "demo", "--reports", name]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as demo:
                if is_viewed:
                    page.goto(served.url)
                    page.click(".run-name a[href*='run=run-']", timeout=_PATIENCE_MS)
                began, cpu_seconds = time.perf_counter(), served.cpu_seconds()
                demo.wait()
            if is_viewed:
                shares.append((served.cpu_seconds() - cpu_seconds) / (time.perf_counter() - began))
            page.close()
            steps = RunReader(find_run(Path(name))).read(streams.STEPS)
            step_seconds[is_viewed].append(1e3 * median(sum(row.seconds.values()) for row in steps))
    alone, viewed = (", ".join(f"{each:.1f}" for each in step_seconds[key]) for key in (False, True))
    yield f"The median step in ms: {alone} alone, and {viewed} while viewed."
    yield f"Following the run took the server {median(shares):.1%} of one core."


def offline(browser: Browser, reports: Path) -> Iterator[str]:
    """Writing and using the long run's report.html."""
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "report.html")
        began = time.process_time()
        path.write_text(run_page(reports / LONG_RUN), encoding="utf-8")
        rows = [(f"write it ({path.stat().st_size / 1e6:.0f} MB), CPU time", f"{time.process_time() - began:.1f}")]
        page = browser.new_page()
        page.goto(path.as_uri(), wait_until="commit")
        rows.append(("open it", f"{_seconds_until(page, 'canvas'):.2f}"))
        for action, view in {
            "zoom to half the run": View("#/run?to=50000", "#to[value='50000']"),
            "go to a step's groups": View("#/group?step=61234", ".rollout"),
            "search the text": View("#/rollouts?match=final answer", ".hit mark"),
        }.items():
            began = page.evaluate(
                "address => { location.hash = address; return performance.now() / 1000 }", view.address
            )
            rows.append((action, f"{_seconds_until(page, view.shown) - began:.2f}"))
        page.close()
    yield table(("the offline page of the long run", "seconds"), rows)


def _seconds_until(page: Page, selector: str) -> float:
    """By the page's own clock, which starts with its loading."""
    found = "selector => document.querySelector(selector) && performance.now() / 1000"
    return float(page.wait_for_function(found, arg=selector, timeout=_PATIENCE_MS).json_value())


def _await_rest(served: Viewer) -> None:
    """Until it has started up, which on a busy machine takes longer than the pause."""
    time.sleep(PAUSE_SECONDS)
    while any(process.status() == psutil.STATUS_RUNNING for process in served.processes()):
        time.sleep(0.1)


def main() -> None:
    parser = new_parser(__doc__, (speed, training, offline))
    parser.add_argument("dumps", type=Path, help="a folder of real rollouts, as *.jsonl.gz with a `completion`")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the runs for another time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        reports = options.cache or Path(scratch)
        if not RunReader(reports / LONG_RUN).size(streams.FINDINGS):
            write_sweep(reports, RealText(options.dumps))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        print_parts(options.only, browser, reports)


if __name__ == "__main__":
    main()
