import contextlib
import os

import pytest

from tests.daemons import Daemon
from tests.security.certificates import Authority
from tests.security.support import TOKENS, tls_flags


@pytest.fixture(autouse=True)
def no_credentials_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NNSERVICE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"), "ours")


@pytest.fixture(scope="session")
def other_authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("other"), "other")


@pytest.fixture(scope="session")
def with_tokens(authority, tmp_path_factory):
    """A daemon that wants one of `TOKENS`, over TLS."""
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "tokens").write_text("# users\n\n" + "".join(f"{user} {token}\n" for user, token in TOKENS))
    flags = ["--tokens", folder / "tokens", "--cache", folder / "cache", "--log-format", "json"]
    with contextlib.closing(Daemon(*tls_flags(authority.server()), *flags)) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def mutual(authority, tmp_path_factory):
    """A daemon that wants a certificate from `authority`."""
    flags = ["--tls-client-ca", authority.cert, "--cache", tmp_path_factory.mktemp("cache")]
    with contextlib.closing(Daemon(*tls_flags(authority.server()), *flags)) as daemon:
        yield daemon
