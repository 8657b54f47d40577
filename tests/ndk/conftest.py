import subprocess

import pytest

from tests.daemons import NNSERVICE


@pytest.fixture(scope="session")
def ndk(tmp_path_factory):
    """The folder that `nnservice ndk` has filled."""
    folder = tmp_path_factory.mktemp("ndk") / "a folder, nested"
    subprocess.run([*NNSERVICE, "ndk", folder], check=True)
    return folder
