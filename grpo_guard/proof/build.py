"""Packs a run into one folder or zip for a reviewer."""

import shutil
import stat
import sys
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import msgspec

from grpo_guard._core.errors import InputError
from grpo_guard.detect.verdict import verdict_of
from grpo_guard.pipeline.reviews import store_review
from grpo_guard.proof.artifacts import hash_artifact, hash_checkpoint
from grpo_guard.proof.copying import copy_records
from grpo_guard.proof.format1.assessment import json_file, settings_file
from grpo_guard.proof.format1.evidence import RUN, Evidence, Run
from grpo_guard.proof.format1.reading import document
from grpo_guard.proof.format1.schema import CLAIMS, RECORDS, SETTINGS, SUMMARY, TERMS
from grpo_guard.proof.format2.assessment import assess
from grpo_guard.proof.format2.documents import Documents
from grpo_guard.proof.format2.schema import Terms
from grpo_guard.proof.manifest import SIGNATURE, check_files, listed_names, manifest_of
from grpo_guard.proof.pages import write_pages
from grpo_guard.proof.signing import SIGNER, PrivateKey, public_bytes, sign
from grpo_guard.store import streams
from grpo_guard.store.catalog import find_run, is_in_a_pack
from grpo_guard.store.files import prepare_folder
from grpo_guard.store.pack_contents import MANIFEST, Unreadable, open_pack, own_folder
from grpo_guard.store.reader import RunReader

_UNIX = 3  # a zip entry's system, which otherwise is the packer's


def build_pack(
    path: Path,
    out: Path | None = None,
    *,
    text: bool = True,
    kl_limit: float | None = None,
    hack_limit: float = Terms().hack_limit,
    checkpoint: Path | None = None,
    dataset: Path | None = None,
    key: PrivateKey | None = None,
) -> Path:
    """Make a proof pack, which appears whole or not at all. Returns its path.

    Args:
        path: A run folder, or a reports folder for its newest run.
        out: A folder, or a name that ends in .zip. By default `proof-<run>`, beside the run folder.
        text: Whether the prompts and completions of its audits, post-mortems and comparisons stay in.
        kl_limit: The bound of the claim on KL. By default 3 times the run's `target_kl`.
        hack_limit: The share that the hack rate must be below.
        checkpoint: A model's file or folder, whose hash goes in.
        dataset: A dataset's file or folder, whose hash goes in.
        key: Signs the pack.
    """
    run = find_run(path).resolve()
    if out is None and is_in_a_pack(run):
        raise InputError(f"{run.parent} is a pack already. To pack its records again, name the new pack with --out.")
    out = (out or run.with_name(f"proof-{run.name}")).absolute()
    require_replaceable(out, run)
    terms = _terms(text, kl_limit, hack_limit, checkpoint, dataset)
    workspace = prepare_folder(out.parent) / f".{out.name}.{uuid.uuid4().hex}.tmp"
    draft = workspace / "pack"
    try:
        _fill(draft, run, terms, key)
        made = draft
        if out.suffix.lower() == ".zip":
            made = _zipped(draft, workspace / "pack.zip")
        require_replaceable(out, run)  # again, since a large run takes minutes
        if out.is_dir():
            out.rename(workspace / "old")
        made.replace(out)
    except Unreadable as error:
        raise InputError(f"{run / error.name.removeprefix(f'{RECORDS}/')}, {error.why}.") from None
    except InputError as error:  # about the copy, which is about to go
        raise InputError(str(error).replace(str(draft / RECORDS), str(run))) from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
    return out


def _terms(
    text: bool, kl_limit: float | None, hack_limit: float, checkpoint: Path | None, dataset: Path | None
) -> Terms:
    if kl_limit is not None and not 0 < kl_limit < 1e19:
        raise InputError(f"--kl-limit must be a finite number above 0, not {kl_limit}.")
    if not 0 < hack_limit < 1:
        raise InputError(f"--hack-limit is a share between 0 and 1, such as 0.05, not {hack_limit}.")
    return Terms(
        kl_limit=None if kl_limit is None else float(kl_limit),
        hack_limit=hack_limit,
        text=text,
        checkpoint=hash_checkpoint(checkpoint) if checkpoint else None,
        dataset=hash_artifact(dataset) if dataset else None,
    )


def _fill(pack: Path, run: Path, terms: Terms, key: PrivateKey | None) -> None:
    silent = RunReader(run).info().silent
    copied = copy_records(run, pack / RECORDS, text=terms.text)
    store_review(pack / RECORDS)  # labels and comparisons that the run has not taken in bear on its verdict too
    findings = {finding.key: finding for finding in RunReader(pack / RECORDS).read(streams.FINDINGS)}
    terms = msgspec.structs.replace(terms, silent=silent, verdict=verdict_of(findings.values()), **vars(copied))
    evidence = Evidence(own_folder(pack))
    assessment = assess(evidence, terms)
    documents = Documents(assessment, evidence, terms)
    (pack / TERMS).write_bytes(json_file(terms))
    (pack / CLAIMS).write_bytes(json_file(assessment))
    (pack / SUMMARY).write_bytes(documents.summary())
    (pack / SETTINGS).write_bytes(settings_file(evidence))
    write_pages(pack, assessment, documents)
    if key:
        (pack / SIGNER).write_bytes(public_bytes(key.public_key()))
    contents = own_folder(pack)
    manifest = manifest_of({name: contents.sha256(name) for name in listed_names(contents)})
    (pack / MANIFEST).write_bytes(manifest)
    if key:
        (pack / SIGNATURE).write_bytes(sign(manifest, key))


def _zipped(pack: Path, path: Path) -> Path:
    """With no times or owners. The folder's name is fixed, so that the bytes do not depend on the zip's."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(own_folder(pack).files):
            entry = zipfile.ZipInfo(f"proof/{name}")
            entry.compress_type = zipfile.ZIP_DEFLATED
            entry.create_system = _UNIX
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            entry.file_size = (pack / name).stat().st_size
            with (pack / name).open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
    return path


def require_replaceable(out: Path, run: Path) -> None:
    """Raise unless `out` is free, an empty folder, or an untouched pack of the same run, so that nothing is lost."""
    if out.resolve().is_relative_to(run.parent if is_in_a_pack(run) else run):
        raise InputError(f"{out} lies inside the run folder. Choose another place with --out.")
    if run.is_relative_to(out.resolve()):
        raise InputError(f"{out} holds the run folder. Choose another place with --out.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    run_id = RunReader(run).info().run_id
    with suppress(InputError), open_pack(out, sys.maxsize) as contents:
        if check_files(contents) == [] and document(contents, RUN, Run).run_id == run_id:
            return
    raise InputError(f"{out} exists, and is not an untouched pack of this run. Move it, or choose another --out.")
