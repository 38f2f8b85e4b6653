"""The `view` command. Heavy imports stay inside it, so that `--help` is quick."""

import os
import signal
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard.cli.options import REPORTS, Map, name_map

if TYPE_CHECKING:
    from grpo_guard.web.library import Library

# A file that cannot be read says so within this time. A long dump is then still being read while the page opens.
_FIRST_READING_SECONDS = 3.0
# A request lets go of the interpreter at each system call, and by default waits 5 ms to get it back from a reader.
_SWITCH_SECONDS = 0.0005


def view(
    path: Annotated[
        Path, typer.Argument(help="A reports folder or another folder of runs, a run, a pack, a log or a dump.")
    ] = REPORTS,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65_535, metavar="N", help="The port to listen on. By default 7861, or if that is taken, any."
        ),
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the URL.")] = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who labels; it is stored with each label.")] = None,
    names: Map = None,
) -> None:
    """Browse runs, curves, behaviors and rollouts in a local web app, also while they train.

    It listens only on this machine, so reach it from another through SSH, as its output says.

    Its URL holds a token that is new at each start: treat it as a password.
    """
    from grpo_guard.web.api import Api
    from grpo_guard.web.library import Library
    from grpo_guard.web.server import LOOPBACK, Keys, listen, serve, web_app

    for name in ("SIGTERM", "SIGHUP"):  # so that the temporary folder is removed
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    with suppress(KeyboardInterrupt), _private_folder() as scratch:
        library = Library(path.expanduser(), name_map(names), scratch)
        with listen(port) as listener, closing(Api(library, scratch, by)) as api:
            api.start()
            _require_readable(library)
            keys = Keys()
            bound = listener.getsockname()[1]
            tunnel = f"From another machine, first run: ssh -N -L {bound}:{LOOPBACK}:{bound} THIS_HOST"
            typer.echo(f"http://{LOOPBACK}:{bound}/?token={keys.token}\n{tunnel}\nPress Ctrl-C to stop.")
            if not no_browser and _has_a_screen():
                first_visit = f"http://{LOOPBACK}:{bound}/?ticket={keys.new_ticket()}"
                threading.Thread(target=webbrowser.open, args=(first_visit,), daemon=True).start()
            sys.setswitchinterval(_SWITCH_SECONDS)
            serve(web_app(library, api, keys), listener)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """A temporary one. It is renamed before it is removed, as a thread may still be writing a dump into it."""
    with tempfile.TemporaryDirectory(prefix="grpo-guard-view-", ignore_cleanup_errors=True) as outer:
        folder = Path(outer, "files")
        folder.mkdir()
        try:
            yield folder
        finally:
            with suppress(OSError):
                folder.rename(folder.with_name("removed"))


def _require_readable(library: "Library") -> None:
    """A path that stands for one run must be one. In a folder of many, the page lists those that cannot be read."""
    runs = library.runs()
    if library.is_one_run:
        with library.traffic.request():
            if runs[0].folder is None:
                runs[0].refresh(_FIRST_READING_SECONDS)
        runs = library.runs()
        if len(runs) == 1 and (error := runs[0].row().get("error")):
            raise InputError(error)


def _has_a_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
