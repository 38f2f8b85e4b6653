import hashlib
import json
import os
import shutil
import stat
import struct
import sys
import zipfile
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grpo_guard._core.errors import InputError
from grpo_guard.proof.build import build_pack
from grpo_guard.proof.format1 import intervals
from grpo_guard.proof.manifest import manifest_of
from grpo_guard.proof.verification import verify_pack
from tests.proof.support import STORED, cli, edit, files, rewrite_manifest
from tests.support import document, python

REUSED_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def problems(pack, **options):
    return [(problem.kind, problem.name) for problem in verify_pack(pack, **options).problems]


def zipped(path, contents, folder="", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in contents.items():
            archive.writestr(folder + name, content)
    return path


def test_a_pack_of_the_first_format_still_verifies_with_every_claim_measured(tmp_path):
    result = verify_pack(STORED)
    assert (result.problems, bool(result.signer), bool(result.assessment.bad_news)) == ((), True, True)
    assert [claim.interval is not None for claim in result.assessment.claims] == [True] * 5
    assert problems(build_pack(STORED / "records", tmp_path / "again")) == []


def alterations(content):
    middle = len(content) // 2
    digit = next((place for place in range(middle, len(content)) if content[place] in b"012345678"), middle)
    return {"changed": content[:digit] + bytes([content[digit] ^ 1]) + content[digit + 1 :], "longer": content + b" "}


@pytest.mark.parametrize("form", ["stored", "unsigned"])
def test_verify_fails_on_each_file_that_is_altered_or_removed_and_names_it(request, form):
    pack = request.getfixturevalue(form)
    assert len(files(pack)) > 20
    for name, content in files(pack).items():
        for altered in alterations(content).values():
            (pack / name).write_bytes(altered)
            assert ("changed", name) in (found := problems(pack))
            assert len(found) == 1 or name == "manifest.json"  # whose altered hash also accuses a file
        (pack / name).unlink()
        code, output = cli("verify", pack)
        assert (code, output.split()[:2], output.splitlines()[-1]) == (1, ["missing:", name], "FAILED: 1 problem.")
        (pack / name).write_bytes(content)
    assert problems(pack) == []


def test_verify_names_each_altered_file_of_a_zip(tmp_path):
    contents = files(STORED)
    for name, content in contents.items():
        pack = zipped(tmp_path / "pack.zip", contents | {name: alterations(content)["changed"]}, "any/")
        assert ("changed", name) in problems(pack)


def test_no_line_of_the_summary_can_be_edited_even_with_the_manifest_rewritten(unsigned):
    lines = (unsigned / "summary.md").read_bytes().splitlines(keepends=True)
    figures = [number for number, line in enumerate(lines) if set(line) & set(b"012345678")]
    for number in figures[:24]:
        digit = next(place for place, byte in enumerate(lines[number]) if byte in b"012345678")
        forged = lines[number][:digit] + b"9" + lines[number][digit + 1 :]
        (unsigned / "summary.md").write_bytes(b"".join([*lines[:number], forged, *lines[number + 1 :]]))
        rewrite_manifest(unsigned)
        code, output = cli("verify", unsigned)
        assert (code, output.startswith(f"wrong: summary.md (line {number + 1} says")) == (1, True)


def test_a_claim_forged_in_both_files_is_caught(unsigned):
    edit(unsigned / "claims.json", '"not supported"', '"supported"')
    edit(unsigned / "summary.md", "| not supported |", "| supported     |")
    edit(unsigned / "settings.json", '"learning_rate": 0.', '"learning_rate": 1.')
    rewrite_manifest(unsigned)
    assert problems(unsigned) == [("wrong", "claims.json"), ("wrong", "summary.md"), ("wrong", "settings.json")]


@pytest.mark.parametrize(
    "name", ["summary.md", "claims.json", "terms.json", "records/run.json", "records/rounds.jsonl"]
)
def test_a_file_cannot_be_dropped_together_with_its_line_in_the_manifest(unsigned, name):
    (unsigned / name).unlink()
    rewrite_manifest(unsigned)
    assert cli("verify", unsigned)[0] == 1


@pytest.mark.parametrize(("error", "found"), [(1e-10, 0), (1e-5, 1)])
def test_another_machines_last_digits_pass_and_no_more(monkeypatch, error, found):
    quantile = intervals._quantile
    monkeypatch.setattr(intervals, "_quantile", lambda freedom: quantile(freedom) * (1 + error))
    assert problems(STORED).count(("wrong", "claims.json")) == found


def test_verify_needs_neither_the_report_nor_the_training_libraries(tmp_path):
    absent = ["torch", "transformers", "trl", "matplotlib", "grpo_guard.report.html", "grpo_guard.report.markdown"]
    script = f"import sys, pathlib; sys.modules.update(dict.fromkeys({absent}));"
    script += "from grpo_guard.proof.verification import *; print(verify_pack(pathlib.Path(sys.argv[1])).problems)"
    assert python("-c", script, STORED, cwd=tmp_path).stdout == "()\n"


OPENED = []
WATCHING = []


def note_opened(event, arguments):
    if WATCHING and event == "open" and not isinstance(arguments[0], int):
        OPENED.append((os.path.realpath(arguments[0]), arguments[2]))


sys.addaudithook(note_opened)


def test_verify_opens_nothing_outside_the_pack_and_writes_nothing(unsigned, tmp_path):
    outside = tmp_path / "outside.md"
    shutil.move(unsigned / "summary.md", outside)
    (unsigned / "summary.md").symlink_to(outside)
    (unsigned / "link").symlink_to(tmp_path)
    (unsigned / "plots" / ".\x1b[2J").touch()
    os.mkfifo(unsigned / "pipe")
    manifest = document(unsigned / "manifest.json")
    manifest["files"] |= {"../outside.md": "0", str(outside): "0", "link/outside.md": "0"}
    (unsigned / "manifest.json").write_text(json.dumps(manifest))
    archive = zipped(tmp_path / "pack.zip", files(STORED) | {"../escaped": b"", str(tmp_path / "absolute"): b""})
    problems(archive), cli("verify", STORED)  # which import all that they need
    WATCHING.append(True)
    try:
        (code, output), in_zip = cli("verify", unsigned), problems(archive)
    finally:
        WATCHING.clear()
    assert OPENED
    for path, flags in OPENED:
        assert path.startswith((f"{unsigned}/", str(archive))) and not flags & (os.O_WRONLY | os.O_RDWR)
    told = {"added: link", "added: pipe", "added: plots/.\\x1b[2J", "changed: summary.md", "missing: ../outside.md"}
    assert (code, told - set(output.splitlines())) == (1, set())
    assert in_zip == [("added", "../escaped"), ("added", str(tmp_path / "absolute"))]


@pytest.mark.parametrize("folder", ["", "proof/"])
def test_a_zip_made_by_any_tool_verifies(tmp_path, folder):
    assert problems(zipped(tmp_path / "pack.zip", {"plots/": b""} | files(STORED), folder, zipfile.ZIP_DEFLATED)) == []


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_cannot_show_a_reader_another_summary_than_the_one_checked(tmp_path):
    link = zipfile.ZipInfo("p/claims.json")
    link.external_attr = stat.S_IFLNK << 16
    with zipfile.ZipFile(tmp_path / "pack.zip", "w") as archive:
        archive.writestr("p/summary.md", "All is well.")
        archive.writestr("summary.md", "All is well.")
        for name, content in files(STORED).items():
            archive.writestr(link if name == "claims.json" else f"p/{name}", content)
    expected = [("added", "../summary.md"), ("changed", "claims.json"), ("changed", "summary.md")]
    assert problems(tmp_path / "pack.zip") == expected


@pytest.mark.parametrize("name", ["SUMMARY.md", "plots/../summary.md", "./summary.md", "summary.md.", "../x", "a\\b"])
def test_listing_a_name_that_would_unpack_elsewhere_does_not_make_it_sound(unsigned, tmp_path, name):
    hashes = document(unsigned / "manifest.json")["files"] | {name: hashlib.sha256(b"").hexdigest()}
    contents = files(unsigned) | {name: b"", "manifest.json": manifest_of(hashes)}
    assert ("wrong", name) in problems(zipped(tmp_path / "pack.zip", contents))


def test_a_zip_entry_cannot_carry_a_second_name(tmp_path):
    entry, contents = zipfile.ZipInfo("report.md"), files(STORED)
    entry.extra = struct.pack("<HHBI", 0x7075, 15, 1, zlib.crc32(b"report.md")) + b"summary.md"
    report = contents.pop("report.md")
    with zipfile.ZipFile(zipped(tmp_path / "pack.zip", contents), "a") as archive:
        archive.writestr(entry, report)
    assert "report.md" in [name for _, name in problems(tmp_path / "pack.zip")]


def test_a_pack_past_the_size_limit_is_refused(stored, tmp_path):
    bomb = zipped(tmp_path / "bomb.zip", files(STORED) | {"zeros": bytes(3 << 20)}, method=zipfile.ZIP_DEFLATED)
    assert (bomb.stat().st_size < 1 << 20, cli("verify", bomb)[0]) == (True, 1)
    code, output = cli("verify", bomb, "--max-size", 2)
    assert (code, "is over 2 MiB" in output) == (2, True)
    with (stored / "sparse").open("wb") as file:
        file.truncate(1 << 31)
    code, output = cli("verify", stored)
    assert (code, "is over 1,024 MiB" in output) == (2, True)


def test_a_huge_record_a_crowd_of_files_and_unbounded_compression_are_refused(unsigned, tmp_path, monkeypatch):
    (unsigned / "records/steps.jsonl").write_bytes(bytes(1 << 20))
    rewrite_manifest(unsigned)
    assert "A record in records/steps.jsonl is over 0.5 MiB" in cli("verify", unsigned, "--max-size", 4)[1]
    assert "other than deflate" in cli("verify", zipped(tmp_path / "a.zip", {"a": b""}, method=zipfile.ZIP_BZIP2))[1]
    monkeypatch.setattr("grpo_guard.store.pack_contents.MAX_FILES", 10)
    assert "more than 10 files" in cli("verify", unsigned)[1]


def test_a_pack_from_a_later_release_is_not_called_forged(unsigned):
    edit(unsigned / "manifest.json", '"format_version": 1', '"format_version": 3')
    code, output = cli("verify", unsigned)
    assert (code, "Upgrade it" in output) == (2, True)


ODD_VALUES = st.sampled_from([None, True, -1, 0, 2**53, 10**400, 1e308, -1e308, float("nan"), "", "\ud800", [], {}])


@REUSED_FOLDER
@given(data=st.data())
def test_any_value_in_any_record_gets_an_answer(unsigned, data):
    names = sorted(name for name in files(STORED) if ".json" in name and not name.startswith("manifest"))
    path = unsigned / data.draw(st.sampled_from(names))
    content = path.read_text()
    first, *rest = content.splitlines() if path.suffix == ".jsonl" else [content]
    record = value = json.loads(first)
    parent = key = None
    while isinstance(value, dict | list) and value:
        parent, key = value, data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = parent[key]
    parent[key] = data.draw(ODD_VALUES)
    path.write_text("\n".join([json.dumps(record), *rest]) + "\n")
    rewrite_manifest(unsigned)
    try:
        code, output = cli("verify", unsigned)
    finally:
        path.write_text(content)
    assert (code, output.startswith("OK")) in ((0, True), (1, False))


@REUSED_FOLDER
@given(place=st.integers(1, 1500), byte=st.sampled_from([0, 1, 0x80, 0xFF]))
def test_damage_to_a_zips_index_gets_an_answer(tmp_path, place, byte):
    pack = tmp_path / "pack.zip"
    content = bytearray((pack if pack.exists() else zipped(pack, files(STORED))).read_bytes())
    content[-place] = byte
    (tmp_path / "damaged.zip").write_bytes(content)
    try:
        result = verify_pack(tmp_path / "damaged.zip")
    except InputError:
        return
    assert result.problems or result.assessment == verify_pack(STORED).assessment
