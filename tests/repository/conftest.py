import pytest

from tests.repository.support import Folder


@pytest.fixture
def folder(tmp_path, start_daemon):
    (tmp_path / "models").mkdir()
    return Folder(tmp_path / "models", start_daemon)
