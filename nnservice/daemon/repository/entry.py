"""One name in --models: which of its versions should be served, and how the tries to load them have ended."""

import threading
from concurrent.futures import Future
from time import monotonic
from typing import Any, Literal, NamedTuple

from nnservice.daemon.repository.files import stamp
from nnservice.daemon.repository.layout import Listing, Version
from nnservice.daemon.repository.loading import Attempt
from nnservice.errors import Error, InvalidArgument, Unsupported

_FIRST_RETRY = 1.0
_LONGEST_RETRY = 300.0


class Row(NamedTuple):
    name: str
    version: int
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = ""


class Entry:
    """Its lock is held for the whole of a load."""

    def __init__(self, name: str, listing: Listing) -> None:
        self.name, self.listing = name, listing
        self.lock = threading.Lock()
        self.config: Any = None
        """The last one that could be read."""
        self.requested_config: Any = None
        """One that a load request brought. It stands in for the file until the next such request."""
        self.error: Error | None = None
        """Why no version can be tried."""
        self.attempts: dict[Version, Attempt] = {}
        self.winners: dict[int, Attempt] = {}
        """By version, the attempts whose models are being served."""
        self.unloaded = False
        self.seen: object = None
        self.handled: object = None
        self.job: Future[None] | None = None
        self.retry_at = float("inf")
        self._patience = _FIRST_RETRY

    def look(self) -> object:
        """Changes when any file does that matters to this name."""
        listing, attempts = self.listing, self.attempts
        files = [attempts[v].look() if v in attempts else stamp(v.path) for v in listing.versions]
        return listing, stamp(listing.config), files

    def wanted(self) -> tuple[list[Version], int]:
        """The versions that its version_policy allows, highest first, and how many of them to serve."""
        versions = list(self.listing.versions)
        policy = self.config.version_policy if self.config is not None else None
        match policy and policy.WhichOneof("policy_choice"):
            case "specific" if policy:
                return [version for version in versions if version.number in policy.specific.versions], len(versions)
            case "latest" if policy:
                return versions, policy.latest.num_versions
            case "all":
                return versions, len(versions)
        return versions, 1

    def rows(self) -> list[Row]:
        """The versions that serve, after any that should have taken their place."""
        (versions, room), winners, rows = self.wanted(), self.winners, []
        if self.error and not self.unloaded:
            rows += [Row(self.name, v.number, "UNAVAILABLE", str(self.error)) for v in self.listing.versions[:1]]
            room = 0
        for version in versions:
            if not room:
                break
            attempt, winner = self.attempts.get(version), winners.get(version.number)
            if self.unloaded:
                rows.append(Row(self.name, version.number, "UNAVAILABLE", "unloaded"))
            elif attempt and attempt.error:
                rows.append(Row(self.name, version.number, "UNAVAILABLE", str(attempt.error)))
                if not winner:
                    continue
            elif not winner or attempt is not winner:
                rows.append(Row(self.name, version.number, "LOADING"))
            room -= 1
        return rows + [Row(self.name, number, "READY") for number in winners]

    def plan_retry(self, errors: list[Error]) -> None:
        """A wrong file stays wrong until it changes. A full daemon or a failing disk may recover unseen."""
        if all(isinstance(error, InvalidArgument | Unsupported) for error in errors):
            self.retry_at, self._patience = float("inf"), _FIRST_RETRY
        else:
            self.retry_at, self._patience = monotonic() + self._patience, min(2 * self._patience, _LONGEST_RETRY)
