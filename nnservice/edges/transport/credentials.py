"""The files of --tokens and --rights."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence

from nnservice.daemon.caller import Caller, Rights
from nnservice.errors import InvalidArgument
from nnservice.keyfiles import TOKEN, File

MIN_LENGTH = 16

_RIGHTS = {rights.name.lower(): rights for rights in Rights}


class Tokens:
    """Lines of `USER TOKEN [RIGHTS]`.

    Tokens are found by a keyed hash whose key nobody else has. The time that a comparison takes then depends only on
    digests that a caller can neither predict nor choose, however many tokens there are.
    """

    def __init__(self, file: File) -> None:
        self._key = secrets.token_bytes(32)
        self._callers: dict[bytes, Caller] = {}
        for at, line in _lines(file):
            words = line.split()
            if len(words) not in (2, 3):
                raise InvalidArgument(f"{at} must be a user's name, a token and, if you like, rights")
            user, token = words[:2]
            if len(token) < MIN_LENGTH or not TOKEN.fullmatch(token):
                raise InvalidArgument(f"the token on {at} must be at least {MIN_LENGTH} printable ASCII characters")
            caller = Caller(f"token:{user}", _rights(words[2], at) if words[2:] else Rights.ADMIN)
            if self._callers.setdefault(self._digest(token.encode()), caller) != caller:
                raise InvalidArgument(f"the token on {at} is also on an earlier line, for another user or other rights")

    def users(self) -> set[str]:
        return {caller.user for caller in self._callers.values()}

    def caller_of(self, token: bytes) -> Caller | None:
        return self._callers.get(self._digest(token))

    def _digest(self, token: bytes) -> bytes:
        return hashlib.blake2s(token, key=self._key).digest()


class RightsTable:
    """Lines of `WHO RIGHTS`, where WHO is `uid:N`, `certificate:NAME`, `anonymous` or `*`."""

    def __init__(self, file: File) -> None:
        self._rights: dict[str, Rights] = {}
        for at, line in _lines(file):
            *rest, word = line.rsplit(None, 1)  # a certificate's common name may have spaces
            who = "".join(rest)
            kind, _, name = who.partition(":")
            if kind == "uid" and name.isascii() and name.isdigit():
                who = f"uid:{int(name)}"
            elif who not in ("*", "anonymous") and not (kind == "certificate" and name):
                raise InvalidArgument(f"{at} must be uid:NUMBER, certificate:NAME, anonymous or *, and then rights")
            if who in self._rights:
                raise InvalidArgument(f"{at} names the same caller as an earlier line")
            self._rights[who] = _rights(word, at)

    def rights_of(self, names: Sequence[str]) -> Rights:
        """The most that any of the names is given. Whoever is not listed has the rights of `*`, or else the least."""
        listed = [self._rights[name] for name in names if name in self._rights]
        return max(listed, default=self._rights.get("*", Rights.RUN))


def _lines(file: File) -> Iterator[tuple[str, str]]:
    """Each line with its place. Messages show only the place, since the line may hold a secret."""
    for number, line in enumerate(file.content.decode("utf-8-sig", "replace").splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield f"line {number} of {file.name}", line


def _rights(word: str, at: str) -> Rights:
    if word not in _RIGHTS:
        raise InvalidArgument(f"the rights on {at} must be one of {', '.join(_RIGHTS)}")
    return _RIGHTS[word]
