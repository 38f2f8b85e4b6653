import shutil

import pytest

from tests.proof.support import STORED, rewrite_manifest


@pytest.fixture
def records(tmp_path):
    return tmp_path / "records"


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored pack, which is signed."""
    return shutil.copytree(STORED, tmp_path / "pack")


@pytest.fixture
def unsigned(stored):
    for name in ("signer.pub", "manifest.dsse.json"):
        (stored / name).unlink()
    rewrite_manifest(stored)
    return stored
