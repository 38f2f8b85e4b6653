import base64
import hashlib
import json
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.proof.support import STORED, cli, edit, rewrite_manifest, write_run
from tests.support import document


def save(path, key=None, form=forms.PrivateFormat.PKCS8, passphrase=None):
    key = key or ed25519.Ed25519PrivateKey.generate()
    encryption = forms.BestAvailableEncryption(passphrase) if passphrase else forms.NoEncryption()
    path.write_bytes(key.private_bytes(forms.Encoding.PEM, form, encryption))
    public = key.public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)
    path.with_suffix(".pub").write_bytes(public)
    return path


def test_the_signature_is_a_dsse_envelope_that_other_tools_can_check():
    envelope, key = document(STORED / "manifest.dsse.json"), (STORED / "signer.pub").read_bytes()
    payload, signature = (base64.b64decode(text) for text in (envelope["payload"], envelope["signatures"][0]["sig"]))
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload)
    forms.load_ssh_public_key(key).verify(signature, message)
    digest = hashlib.sha256((STORED / "manifest.json").read_bytes()).hexdigest()
    assert json.loads(payload)["subject"] == [{"name": "manifest.json", "digest": {"sha256": digest}}]


def test_an_rsa_key_signs_the_same_bytes_each_time(records, tmp_path):
    key = save(tmp_path / "key", rsa.generate_private_key(65537, 2048), passphrase=b"open")
    write_run(records)
    assert cli("proof", records, "--out", tmp_path / "a.zip", "--sign", key, input="open\n")[0] == 0
    environment = {"GRPO_GUARD_KEY_PASSWORD": "open"}
    assert cli("proof", records, "--out", tmp_path / "b.zip", "--sign", key, env=environment)[0] == 0
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    assert "Signed by the key that you gave" in cli("verify", tmp_path / "a.zip", "--key", tmp_path / "key.pub")[1]


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")
def test_an_ssh_key_signs_and_is_named_as_ssh_names_it(records, tmp_path):
    key = tmp_path / "id"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", "sesame", "-f", key], check=True)
    listed = subprocess.run(["ssh-keygen", "-l", "-f", f"{key}.pub"], check=True, capture_output=True, text=True)
    assert cli("proof", write_run(records), "--out", tmp_path / "p", "--sign", key, input="sesame\n")[0] == 0
    assert f"you gave, {listed.stdout.split()[1]}." in cli("verify", tmp_path / "p", "--key", f"{key}.pub")[1]


def test_a_signature_covers_what_only_hashes_cover(stored):
    edit(stored / "report.md", "#", "# Splendid")
    rewrite_manifest(stored)
    expected = "changed: manifest.json (it is not the manifest that was signed)\nFAILED: 1 problem.\n"
    assert cli("verify", stored) == (1, expected)


def test_only_the_reviewers_own_copy_of_the_key_shows_who_signed(unsigned, tmp_path):
    assert "which could be anyone's key" in cli("verify", STORED)[1]
    save(tmp_path / "other")
    code, output = cli("verify", STORED, "--key", tmp_path / "other.pub")
    assert (code, output.startswith("wrong: signer.pub")) == (1, True)
    assert "Not signed" in cli("verify", unsigned)[1]
    code, output = cli("verify", unsigned, "--key", STORED / "signer.pub")
    assert (code, output.startswith("missing: manifest.dsse.json")) == (1, True)


def test_putting_the_trusted_key_into_a_pack_does_not_sign_it(stored, tmp_path):
    key = ed25519.Ed25519PrivateKey.generate().public_key()
    (stored / "signer.pub").write_bytes(key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH))
    rewrite_manifest(stored)
    code, output = cli("verify", stored, "--key", stored / "signer.pub")
    assert (code, "the signature is not valid" in output) == (1, True)


def test_a_key_that_cannot_sign_is_bad_input(records, tmp_path):
    write_run(records)
    for key, message in (
        (save(tmp_path / "locked", passphrase=b"right"), "passphrase is wrong"),
        (tmp_path / "locked.pub", "not a private key"),
        (save(tmp_path / "curve", ec.generate_private_key(ec.SECP256R1())), "is not an Ed25519 key"),
        (save(tmp_path / "weak", rsa.generate_private_key(65537, 1024)), "2048 bits or more"),
        (tmp_path / "absent", "No such file"),
    ):
        code, output = cli("proof", records, "--sign", key, input="wrong\n")
        assert (code, message in output) == (2, True), output
    assert cli("verify", STORED, "--key", tmp_path / "locked")[0] == 2
