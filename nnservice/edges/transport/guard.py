"""TLS settings and authentication: who a request comes from, and with which rights."""

import json
import logging
import ssl
from functools import partial
from typing import Any

from nnservice.daemon.caller import ANONYMOUS, Caller
from nnservice.daemon.settings import Settings
from nnservice.edges.transport.credentials import RightsTable, Tokens
from nnservice.edges.transport.link import Peer
from nnservice.edges.transport.status import Unauthenticated
from nnservice.keyfiles import Rotating, server_context

log = logging.getLogger(__name__)

_REFUSALS = {
    "no_certificate": "this daemon needs a client certificate",
    "no_token": "this daemon needs a token, sent as 'authorization: Bearer TOKEN'",
    "wrong_token": "this daemon does not accept the token that was sent",
}


class Guard:
    def __init__(self, settings: Settings) -> None:
        self.refusals = dict.fromkeys(_REFUSALS, 0)
        self.version = 0
        """Changes whenever a file is reloaded, after which callers must be identified again."""
        self._mutual = settings.tls_client_ca is not None
        self._tls: Rotating[ssl.SSLContext] | None = None
        self._tokens: Rotating[Tokens] | None = None
        self._rights: Rotating[RightsTable] | None = None
        if settings.tls_cert:
            paths = [settings.tls_cert, settings.tls_key, settings.tls_client_ca]
            self._tls = Rotating(paths, server_context, partial(self._report, "certificates"))
        if settings.tokens:
            self._tokens = Rotating([settings.tokens], Tokens, partial(self._report, "tokens"))
        if settings.rights:
            self._rights = Rotating([settings.rights], RightsTable, partial(self._report, "rights"))
        self.tables: list[Rotating[Any]] = [table for table in (self._tokens, self._rights) if table]

    def tls_context(self) -> ssl.SSLContext | None:
        return self._tls.current() if self._tls else None

    def refresh(self) -> int:
        """Look at the tokens and rights if that is due, and return `version`."""
        for table in self.tables:
            table.current()
        return self.version

    def users(self) -> set[str]:
        """Those that --tokens names. Others become known when they call."""
        return self._tokens.current().users() if self._tokens else set()

    def is_stale(self) -> bool:
        return any(files.current() and files.fault for files in (self._tls, *self.tables) if files)

    def authenticates(self, peer: Peer) -> bool:
        """On the unix socket, the file's mode has already decided."""
        return peer.kind != "unix" and (self._mutual or self._tokens is not None)

    def needs_token(self, peer: Peer) -> bool:
        return self._tokens is not None and peer.kind != "unix"

    def identify(self, peer: Peer, authorization: bytes) -> Caller:
        if peer.kind == "unix":
            return self.local_caller(peer.uid)
        if self._mutual and not peer.certificate:
            raise self._refuse("no_certificate")
        if self._tokens:  # the token decides even beside a certificate, which may be a proxy's
            scheme, _, token = authorization.partition(b" ")
            if scheme.lower() != b"bearer":
                raise self._refuse("no_token")
            if (caller := self._tokens.current().caller_of(token.strip())) is None:
                raise self._refuse("wrong_token")
            return caller
        if peer.certificate:
            return self._certified_caller(peer.certificate)
        return self._with_rights(ANONYMOUS, [ANONYMOUS])

    def local_caller(self, uid: int | None) -> Caller:
        return self._with_rights(f"uid:{uid}", [f"uid:{uid}"])

    def _certified_caller(self, certificate: dict[str, Any]) -> Caller:
        """Named by its subject and alternative names, so that a renewed certificate is the same user's."""
        subject = [pair for part in certificate.get("subject", ()) for pair in part]
        alternatives = sorted(str(name) for _, name in certificate.get("subjectAltName", ()))
        user = json.dumps([[f"{key}={value}" for key, value in subject], alternatives])
        names = [*(value for key, value in subject if key == "commonName"), *alternatives]
        return self._with_rights(f"certificate:{user}", [f"certificate:{name}" for name in names])

    def _with_rights(self, user: str, names: list[str]) -> Caller:
        return Caller(user, self._rights.current().rights_of(names)) if self._rights else Caller(user)

    def _refuse(self, reason: str) -> Unauthenticated:
        self.refusals[reason] += 1
        return Unauthenticated(_REFUSALS[reason])

    def _report(self, what: str, fault: str) -> None:
        self.version += 1
        if fault:
            log.warning("keeping the earlier %s: %s", what, fault)
        else:
            log.info("reloaded the %s", what)
