"""How a client trusts a daemon over TCP, and proves who it is."""

import ipaddress
import os
import ssl
from pathlib import Path
from typing import Any, TypedDict

from nnservice.environment import variable
from nnservice.errors import InvalidArgument
from nnservice.keyfiles import TOKEN, File, Pem, Rotating

AnyPath = str | os.PathLike[str]


class Security(TypedDict, total=False):
    """Each has a variable, which None leaves it to: `token_file` is NNSERVICE_TOKEN_FILE. A unix socket needs none."""

    tls: bool | None
    """Use TLS, trusting the system's authorities unless there is a `ca`. `ca`, `cert` and `server_name` imply it."""
    ca: AnyPath | None
    cert: AnyPath | None
    key: AnyPath | None
    server_name: str | None
    """The name that the daemon's certificate must have, if that is not the target's host."""
    token: str | None
    token_file: AnyPath | None
    cleartext_token: bool | None
    """Send the token without TLS even beyond loopback, because something else encrypts the connection."""


_SWITCHES = ("tls", "cleartext_token")


class Credentials:
    def __init__(self, target: str, security: Security) -> None:
        chosen = _complete(security)
        cert, key, ca, token_file = (Path(p) if (p := chosen[n]) else None for n in ("cert", "key", "ca", "token_file"))
        self.server_name: str = chosen["server_name"] or ""
        self._token: str = _checked(chosen["token"], "the token") if chosen["token"] else ""
        if bool(cert) != bool(key):
            raise InvalidArgument("a client certificate needs both `cert` and `key`")
        if self._token and token_file:
            raise InvalidArgument("give `token` or `token_file`, not both")
        self.tls = chosen["tls"] or bool(cert or ca or self.server_name)
        if (self._token or token_file) and not (self.tls or chosen["cleartext_token"] or _is_loopback(target)):
            raise InvalidArgument(
                f"the token would travel to {target} unencrypted; set `tls` or `ca`, or allow it with `cleartext_token`"
            )
        self._token_file = Rotating([token_file], _parse_token) if token_file else None
        if not ca and (system := ssl.get_default_verify_paths().cafile):
            ca = Path(system)  # or gRPC would trust the list that came with it, and not the machine's
        self.pem = Rotating([cert, key, ca], Pem.parse) if self.tls else None

    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self._token_file.current() if self._token_file else self._token
        return (("authorization", f"Bearer {token}"),) if token else ()


def check_names(security: Security) -> None:
    if unknown := security.keys() - Security.__annotations__.keys():
        raise InvalidArgument(f"{min(unknown)!r} is not an option; there are {', '.join(Security.__annotations__)}")


def _complete(security: Security) -> dict[str, Any]:
    chosen: dict[str, Any] = dict.fromkeys(Security.__annotations__) | dict(security)
    # A token that the caller gives, in either form, replaces the environment's in both.
    if chosen["token"] is not None or chosen["token_file"] is not None:
        chosen |= {name: chosen[name] or "" for name in ("token", "token_file")}
    return {
        name: variable(name, bool if name in _SWITCHES else str) if value is None else value
        for name, value in chosen.items()
    }


def _parse_token(file: File) -> str:
    return _checked(file.content.decode("utf-8-sig", "replace"), f"the token in {file.name}")


def _checked(token: str, what: str) -> str:
    if not (isinstance(token, str) and TOKEN.fullmatch(token.strip())):
        raise InvalidArgument(f"{what} must be one word of printable ASCII")
    return token.strip()


def _is_loopback(target: str) -> bool:
    """By its spelling alone: what a name resolves to can change after the check."""
    addresses = target[5:].split(",") if target.startswith(("ipv4:", "ipv6:")) else [target.removeprefix("dns:///")]
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    try:
        return all(host == "localhost" or ipaddress.ip_address(host).is_loopback for host in hosts)
    except ValueError:
        return False
