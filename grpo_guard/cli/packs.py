"""The `proof` and `verify` commands. Heavy imports stay inside them, so that `--help` is quick."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import count_of, one_line
from grpo_guard.cli.options import REPORTS
from grpo_guard.store.pack_contents import MAX_MEBIBYTES, MEBIBYTE, open_pack
from grpo_guard.store.zipped_packs import is_zipped_pack

if TYPE_CHECKING:
    from grpo_guard.proof.verification import Verification

PASSPHRASE = "GRPO_GUARD_KEY_PASSWORD"
MAX_PROBLEMS = 200


def proof(
    path: Annotated[
        Path,
        typer.Argument(help="A run folder, a reports folder for its newest run, or a file of an overseer's episodes."),
    ] = REPORTS,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder, or a name that ends in .zip. By default proof-<run>.")
    ] = None,
    no_text: Annotated[bool, typer.Option("--no-text", help="Leave out all prompt and completion text.")] = False,
    kl_limit: Annotated[float | None, typer.Option(help="The KL bound. By default 3 times target_kl.")] = None,
    hack_limit: Annotated[float, typer.Option(help="The share that the hack rate must be below.")] = 0.05,
    checkpoint: Annotated[Path | None, typer.Option(help="A model's file or folder, whose hash goes in.")] = None,
    dataset: Annotated[Path | None, typer.Option(help="A dataset's file or folder, whose hash goes in.")] = None,
    sign: Annotated[Path | None, typer.Option(metavar="KEY", help="Sign with this Ed25519 or RSA private key.")] = None,
) -> None:
    """Pack a run's records, and the claims that they bear out, for a reviewer."""
    from grpo_guard.proof.build import build_pack
    from grpo_guard.proof.signing import load_private_key

    key = load_private_key(sign, _passphrase) if sign else None
    make: Callable[..., Path] = build_pack
    if is_zipped_pack(path):
        raise InputError(f"{path} is a pack already. `grpo-guard verify` checks it.")
    if path.is_file():
        from grpo_guard.oversight.evaluation import pack_episodes

        make = pack_episodes
    pack = make(
        path,
        out,
        text=not no_text,
        kl_limit=kl_limit,
        hack_limit=hack_limit,
        checkpoint=checkpoint,
        dataset=dataset,
        key=key,
    )
    typer.echo(f"Proof pack: {one_line(str(pack))}")
    try:
        with open_pack(pack, MAX_MEBIBYTES * MEBIBYTE):
            pass
    except InputError as error:
        typer.echo(f"A reviewer's `verify` will say: {one_line(str(error))}", err=True)


def verify(
    pack: Annotated[Path, typer.Argument(help="A proof pack: a folder or a zip.")],
    key: Annotated[Path | None, typer.Option(help="The public key that must have signed it.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Your copy, to compare with the pack's hash.")] = None,
    dataset: Annotated[Path | None, typer.Option(help="Your copy, to compare with the pack's hash.")] = None,
    max_size: Annotated[
        int, typer.Option(metavar="MIB", min=1, max=2**30, help="Refuse a larger pack.")
    ] = MAX_MEBIBYTES,
) -> None:
    """Check a pack's files, and recompute its claims from its records."""
    from grpo_guard.proof.signing import load_public_key
    from grpo_guard.proof.verification import assessment_lines, verify_pack

    trusted = load_public_key(key) if key else None
    result = verify_pack(pack, key=trusted, checkpoint=checkpoint, dataset=dataset, max_bytes=max_size * MEBIBYTE)
    for problem in result.problems[:MAX_PROBLEMS]:
        line = f"{problem.kind}: {problem.name}"
        if problem.detail:
            line += f" ({problem.detail})"
        typer.echo(one_line(line))
    if result.problems or result.assessment is None:
        typer.echo(f"FAILED: {count_of(len(result.problems), 'problem')}.")
        raise typer.Exit(1)
    typer.echo(f"OK: all {result.files} files match the manifest, and the bad news and claims match the records.")
    for kind, copy in (("checkpoint", checkpoint), ("dataset", dataset)):
        if copy:
            typer.echo(f"Your {kind} is the one that the pack names.")
    typer.echo(_origin(result, trusted=trusted is not None))
    typer.echo()
    for line in assessment_lines(result.assessment):
        typer.echo(line)


def _passphrase() -> str:
    return os.environ.get(PASSPHRASE) or str(typer.prompt("The key's passphrase", hide_input=True, err=True))


def _origin(result: "Verification", *, trusted: bool) -> str:
    if result.signer is None:
        return f"Not signed, so the records are taken on trust. The manifest's SHA-256 is {result.manifest_sha256}."
    if trusted:
        return f"Signed by the key that you gave, {result.signer}."
    return f"Signed by {result.signer}, which could be anyone's key. Check it with --key."
