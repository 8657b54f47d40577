"""Telling a daemon that will not have this client from one that is not there yet. gRPC calls both unavailable."""

import re
import socket
import ssl

_UNTRUSTED = re.compile(
    r"CERTIFICATE_VERIFY_FAILED[: ]*[^:]*|Hostname Verification Check failed|Peer name .* certificate"
)
_HUNG_UP = re.compile(r"ipv[46]:\[?([\w.:]+)\]?:(\d+): .*(Socket closed|Unwrap failed|reset by peer|Broken pipe)")
_PATIENCE = 2


def refusal(details: str, tls: bool, certificate: bool) -> str:
    """Why waiting will not help, or nothing. `details` is gRPC's account of a failure to connect."""
    if untrusted := _UNTRUSTED.search(details):
        return f"its certificate is not trusted ({untrusted[0]}); check `ca` and `server_name`"
    if "WRONG_VERSION_NUMBER" in details:
        return "it does not use TLS, but this client does"
    if re.search(r"unix:.*Permission denied", details):
        return "this user may not open the socket; join its group"
    # A daemon that dislikes a handshake hangs up, but so does a proxy with nothing behind it yet.
    if (hung_up := _HUNG_UP.search(details)) and _speaks_tls(hung_up[1], int(hung_up[2])):
        if not tls:
            return "it uses TLS; set `tls` or `ca`"
        return (
            "it rejects this client's certificate"
            if certificate
            else "it needs a client certificate; set `cert` and `key`"
        )
    return ""


def _speaks_tls(host: str, port: int) -> bool:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # nothing is sent, and nothing believed
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((host, port), _PATIENCE) as plain, context.wrap_socket(plain):
            return True
    except OSError:
        return False
