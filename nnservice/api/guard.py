"""TLS and authentication. One interceptor stands before every service, health and reflection included."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge

from nnservice.api.routing import Context
from nnservice.api.tokens import Tokens
from nnservice.daemon.settings import Settings
from nnservice.errors import Unavailable
from nnservice.keyfiles import Pem, Rotating

log = logging.getLogger(__name__)

caller = ContextVar("caller", default="")
"""Who the present call was shown to come from, if anyone. gRPC gives each call a context of its own."""

_REFUSALS = {
    "no_certificate": "this daemon needs a client certificate",
    "no_token": "this daemon needs a token, sent as 'authorization: Bearer TOKEN'",
    "wrong_token": "this daemon does not accept the token that was sent",
}
_NAMES = ("x509_subject", "x509_subject_alternative_name")


class Guard(grpc.ServerInterceptor):
    def __init__(self, settings: Settings) -> None:
        self._mutual = settings.tls_client_ca is not None
        self._tls: Rotating[Pem] | None = None
        self._tokens: Rotating[Tokens] | None = None
        if settings.tls_cert:
            paths = [settings.tls_cert, settings.tls_key, settings.tls_client_ca]
            self._tls = Rotating(paths, Pem.parse, partial(_report, "certificates"))
        if settings.tokens:
            self._tokens = Rotating([settings.tokens], Tokens, partial(_report, "tokens"))
        self.interceptors: list[grpc.ServerInterceptor] = [self] if self._mutual or self._tokens else []
        self._refusals = Counter("nnservice_refusals", "Calls that failed to authenticate.", ["reason"], registry=None)
        for reason in _REFUSALS:
            self._refusals.labels(reason)

    def publish(self, registry: CollectorRegistry) -> None:
        registry.register(self._refusals)
        text = "1 while the certificates or tokens on disk are unusable, and earlier ones are served."
        Gauge("nnservice_credentials_stale", text, registry=registry).set_function(self._stale)

    def credentials(self) -> grpc.ServerCredentials | None:
        """For the TCP listener. gRPC asks for newer certificates before each handshake."""
        if not (tls := self._tls):
            return None
        served = tls.current()

        def newer() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, tls.current()
            return None if served is before else _configuration(served)

        return grpc.dynamic_ssl_server_credentials(_configuration(served), newer, self._mutual)  # type: ignore[arg-type]

    def intercept_service(self, continuation: Callable[[Any], Any], details: grpc.HandlerCallDetails) -> Any:
        if (handler := continuation(details)) is None:
            return None
        serve = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream

        def guarded(requests: Iterator[Any], context: Context) -> Any:
            local = context.peer().startswith("unix:")  # there, the socket's mode has already decided
            admitted = requests if local else self._admit(requests, context)
            if handler.request_streaming:
                return serve(admitted, context)
            if (request := next(requests, None)) is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
            return serve(request, context)

        # Every request is taken as a stream, or gRPC would read up to 2 GB from a stranger before it asked us.
        make = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return make(guarded, handler.request_deserializer, handler.response_serializer)

    def _admit(self, requests: Iterator[Any], context: Context) -> Iterator[Any]:
        if self._mutual:
            peer: Mapping[str, Any] = context.auth_context()
            if "x509_pem_cert" not in peer:
                self._refuse(context, "no_certificate")
            # Not the key or the serial number, so that a renewed certificate is the same user's.
            names = [sorted(name.decode("latin-1") for name in peer.get(kind, ())) for kind in _NAMES]
            caller.set(f"certificate:{json.dumps(names)}")
        if not self._tokens:
            return requests
        scheme, _, token = str(dict(context.invocation_metadata()).get("authorization", "")).partition(" ")
        if scheme.lower() != "bearer":
            self._refuse(context, "no_token")
        token, known = token.strip(), self._tokens.current()
        if (user := known.user_of(token)) is None:
            self._refuse(context, "wrong_token")
        caller.set(f"token:{user}")  # even beside a certificate, which may be a proxy's
        return self._until_revoked(requests, token, known)

    def _until_revoked(self, requests: Iterator[Any], token: str, known: Tokens) -> Iterator[Any]:
        """A stream can last for days, and must not outlive its token. A client with a newer one opens another."""
        assert self._tokens
        for request in requests:
            if (tokens := self._tokens.current()) is not known:
                if tokens.user_of(token) != known.user_of(token):
                    raise Unavailable("the token that opened this stream has been withdrawn")
                known = tokens
            yield request

    def _refuse(self, context: Context, reason: str) -> NoReturn:
        self._refusals.labels(reason).inc()
        context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSALS[reason])

    def _stale(self) -> float:
        return any(files.current() and files.fault for files in (self._tls, self._tokens) if files)


def _configuration(pem: Pem) -> grpc.ServerCertificateConfiguration:
    assert pem.key and pem.chain
    return grpc.ssl_server_certificate_configuration([(pem.key, pem.chain)], pem.authorities)


def _report(what: str, fault: str) -> None:
    if fault:
        log.warning("keeping the earlier %s: %s", what, fault)
    else:
        log.info("reloaded the %s", what)
