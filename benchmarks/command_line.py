"""What the benchmarks' command lines share. A benchmark is made of parts, and each part yields its tables."""

import argparse
import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

Part = Callable[..., Iterable[str]]


def new_parser(method: str | None, parts: Sequence[Part] = ()) -> argparse.ArgumentParser:
    """A parser whose --help gives the benchmark's method, and each part's. The chosen parts are in `options.only`."""
    parser = argparse.ArgumentParser(description=method, formatter_class=argparse.RawDescriptionHelpFormatter)
    if not parts:
        return parser
    by_name = {part.__name__: part for part in parts}

    def named_part(name: str) -> Part:
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"There is no part {name!r}. Choose from {', '.join(by_name)}.")
        return by_name[name]

    parser.add_argument("--only", type=named_part, nargs="+", default=parts, metavar="PART", help="see below")
    entries = [f"  {name}\n{textwrap.indent(inspect.getdoc(part) or '', '    ')}" for name, part in by_name.items()]
    parser.epilog = "\n".join(["parts:", *entries])
    return parser


def print_parts(parts: Iterable[Part], *arguments: object) -> None:
    """Print each table as soon as it is ready, since a part can take minutes."""
    for part in parts:
        for text in part(*arguments):
            print(text, end="\n\n", flush=True)


def require_data(folder: Path, pattern: str) -> list[Path]:
    """The files that match, in order. Without any, the benchmark ends and says why."""
    files = sorted(folder.glob(pattern))
    if not files:
        raise SystemExit(f"This needs {folder / pattern}. The benchmarks' reference data is not distributed.")
    return files
