"""The file of --tokens: a line `USER TOKEN` for each bearer token."""

import hashlib
import hmac
import secrets

from nnservice.errors import InvalidArgument
from nnservice.keyfiles import TOKEN, File

MIN_LENGTH = 16


class Tokens:
    """Tokens are found by their HMAC under a key that nobody else has. What a comparison's time could give away is
    then a property of digests that a caller can neither predict nor choose, however many tokens there are.
    """

    def __init__(self, file: File) -> None:
        self._key = secrets.token_bytes(32)
        self._users: dict[bytes, str] = {}
        for number, line in enumerate(file.content.decode("utf-8-sig", "replace").splitlines(), 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            at = f"line {number} of {file.name}"  # and nothing of the line itself, which may be a secret
            if len(words) != 2:
                raise InvalidArgument(f"{at} must be a user's name, a space and a token")
            user, token = words
            if len(token) < MIN_LENGTH or not TOKEN.fullmatch(token):
                raise InvalidArgument(f"the token on {at} must be at least {MIN_LENGTH} printable ASCII characters")
            if self._users.setdefault(self._digest(token), user) != user:
                raise InvalidArgument(f"the token on {at} is also another user's")

    def user_of(self, token: str) -> str | None:
        return self._users.get(self._digest(token))

    def _digest(self, token: str) -> bytes:
        return hmac.new(self._key, token.encode(errors="replace"), hashlib.sha256).digest()
