"""The folder given to --models: keep the best version of each model in it loaded, and served under its name."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic, thread_time
from typing import Literal, NamedTuple

from nnservice.channel.wire import pack_error, unpack_error
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.layout import Stamp, Version, scan
from nnservice.daemon.repository.loading import Attempt
from nnservice.daemon.repository.served import Served
from nnservice.errors import Error, InvalidArgument, NotFound, Unavailable, UnknownModel, Unsupported

log = logging.getLogger(__name__)

_REST_PER_SCAN = 2000  # times a scan's CPU time, so that a large folder is polled less often, not at more cost
_ALERT_SECONDS = 10.0  # but not for this long after a change
_FIRST_RETRY = 1.0
_LONGEST_RETRY = 300.0

State = Literal["READY", "LOADING", "UNAVAILABLE"]
Sight = tuple[tuple[Version, Stamp], ...]


class Row(NamedTuple):
    name: str
    version: int
    state: State
    reason: str = ""


class _Entry:
    """One name. Its lock is held for the whole of a load."""

    def __init__(self, name: str, versions: tuple[Version, ...]) -> None:
        self.name, self.versions = name, versions
        self.lock = threading.Lock()
        self.attempts: dict[Version, Attempt] = {}
        self.winner: Attempt | None = None  # the one whose model is being served
        self.unloaded = False
        self.seen: Sight | None = None
        self.handled: Sight | None = None
        self.job: Future[None] | None = None
        self.patience = _FIRST_RETRY
        self.retry_at = float("inf")

    def look(self) -> Sight:
        return tuple((version, (self.attempts.get(version) or Attempt(version)).look()) for version in self.versions)


class Repository:
    def __init__(self, host: Host) -> None:
        self._host, self._root = host, host.settings.models
        self._loading: set[str] = set()
        self._lock = threading.Lock()
        self._loaders = ThreadPoolExecutor(max(2, min(host.settings.cores, 8)), "repository")
        self._entries: dict[str, _Entry] = {}
        self._awaited: set[str] = set()
        self._changed_at = monotonic()
        self.served: dict[str, dict[int, Served]] = {}
        if self._root:
            self._start()

    def find(self, name: str, version: str = "") -> Served:
        loading, served = name in self._loading, self._current(name)
        if served is None:
            if loading:
                raise Unavailable(f"model {name!r} is still loading")
            reason = next((row.reason for row in self.index() if row.name == name and row.reason), "")
            raise UnknownModel(f"model {name!r} is not being served: {reason}") if reason else self._unknown(name)
        if version and version != str(served.version):
            raise UnknownModel(f"model {name!r} is served in version {served.version}, not {version[:80]!r}")
        return served

    def index(self) -> list[Row]:
        """For each model, the version that serves, and any that should have taken its place."""
        rows = []
        for name, entry in sorted(self._entries.copy().items()):
            served, attempts = self._current(name), entry.attempts.copy()
            for version in entry.versions:
                attempt = attempts.get(version)
                if attempt and attempt is entry.winner:
                    break
                if entry.unloaded:
                    rows.append(Row(name, version.number, "UNAVAILABLE", "unloaded"))
                elif attempt and attempt.error:
                    rows.append(Row(name, version.number, "UNAVAILABLE", str(attempt.error)))
                    if not served or version.number > served.version:
                        continue
                else:
                    rows.append(Row(name, version.number, "LOADING"))
                break
            if served:
                rows.append(Row(name, served.version, "READY"))
        return rows

    def load(self, name: str) -> None:
        """Serve what the folder holds now, and raise if that is not its highest version."""
        if not self._root or not (versions := self._scan().get(name)):
            raise self._unknown(name)
        while True:
            entry = self._entry(name, versions)
            with entry.lock:
                if self._entries.get(name) is entry:
                    entry.versions, entry.unloaded = versions, False
                    if error := self._choose(entry, versions, again=True):
                        raise type(error)(f"model {name!r} did not load: {error}")
                    return

    def unload(self, name: str) -> None:
        """It stays unloaded, whatever its files do, until it is loaded by name or removed."""
        if entry := self._entries.get(name):
            with entry.lock:
                entry.unloaded = True
                self._serve(entry, None, None)

    def _current(self, name: str) -> Served | None:
        return next(iter(self.served.get(name, {}).values()), None)

    def _settle(self, name: str) -> None:
        self._loading.discard(name)
        self._host.publish(name, served.model if (served := self._current(name)) else None, False)

    def _unknown(self, name: str) -> NotFound:
        return UnknownModel(f"no model {name[:300]!r} is here" + ("" if self._root else "; the daemon has no --models"))

    def _scan(self) -> dict[str, tuple[Version, ...]]:
        try:
            return scan(str(self._root))
        except OSError as error:
            raise Unavailable(f"cannot list --models {str(self._root)!r}: {error.strerror}") from None

    def _entry(self, name: str, versions: tuple[Version, ...]) -> _Entry:
        return self._entries.get(name) or self._entries.setdefault(name, _Entry(name, versions))

    def _start(self) -> None:
        found = self._scan()
        self._awaited = set(found)
        self._loading.update(found)
        for name in found:
            self._host.publish(name, None, True)
        self._host.set_ready(not found)
        for name, versions in sorted(found.items()):
            entry = self._entry(name, versions)
            entry.job = self._loaders.submit(self._update, entry)
        if self._host.settings.models_poll:
            threading.Thread(target=self._watch, name="repository", daemon=True).start()

    def _watch(self) -> None:
        """By polling, since inotify hears nothing from NFS and FUSE, and a link's target may lie anywhere."""
        rest, complaint = 0.0, ""
        while not self._host.closing.wait(max(self._host.settings.models_poll, rest)):
            began = thread_time()
            try:
                found, complaint = self._scan(), ""
            except Unavailable as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s; its models stay as they are", complaint)
                continue
            for name in found.keys() | self._entries.copy().keys():
                self._consider(self._entry(name, ()), found.get(name, ()))
            rest = _REST_PER_SCAN * (thread_time() - began) * (monotonic() > self._changed_at + _ALERT_SECONDS)

    def _consider(self, entry: _Entry, versions: tuple[Version, ...]) -> None:
        """Act on a change only once it has held still from one poll to the next, which a copy in progress does not."""
        if (entry.job and not entry.job.done()) or not entry.lock.acquire(blocking=False):
            return
        try:
            entry.versions = versions
            before, entry.seen = entry.seen, entry.look()
            if entry.seen != before:
                self._changed_at = monotonic()
            elif entry.seen != entry.handled or monotonic() > entry.retry_at:
                entry.handled = entry.seen
                entry.job = self._loaders.submit(self._update, entry)
        finally:
            entry.lock.release()

    def _update(self, entry: _Entry) -> None:
        with entry.lock:
            if not entry.versions:
                self._serve(entry, None, None)
                del self._entries[entry.name]
            elif not entry.unloaded and not self._host.closing.is_set():
                self._choose(entry, entry.versions, again=monotonic() > entry.retry_at)

    def _choose(self, entry: _Entry, versions: tuple[Version, ...], again: bool) -> Error | None:
        """Serve the highest version that loads, and return why the highest did not. `again` repeats failed attempts."""
        entry.attempts = {version: entry.attempts[version] for version in versions if version in entry.attempts}
        errors = []
        for version in versions:
            attempt = entry.attempts.get(version)
            if not attempt or attempt.outdated or (again if attempt.error else attempt is not entry.winner):
                attempt = self._try(entry, version)
            if not attempt.error:
                break
            errors.append(attempt.error)
            if entry.winner and version.number <= entry.winner.version.number:
                break  # what is serving is better than anything older
        self._settle(entry.name)
        # A wrong file stays wrong until it changes. A full daemon or a failing disk may recover unseen.
        if all(isinstance(error, InvalidArgument | Unsupported) for error in errors):
            entry.retry_at, entry.patience = float("inf"), _FIRST_RETRY
        else:
            entry.retry_at, entry.patience = monotonic() + entry.patience, min(2 * entry.patience, _LONGEST_RETRY)
        return errors[0] if errors else None

    def _try(self, entry: _Entry, version: Version) -> Attempt:
        entry.attempts[version] = attempt = Attempt(version)
        try:
            self._serve(entry, attempt, attempt.load(self._host, entry.name))
        except Exception as error:
            attempt.error = unpack_error(pack_error(error))  # bounded text, and no traceback that holds tensors
            if not self._host.closing.is_set():
                log.error("model %r version %d did not load: %r", entry.name, version.number, str(attempt.error))
        return attempt

    def _serve(self, entry: _Entry, attempt: Attempt | None, model: Prepared | None) -> None:
        """The name moves before the old model is released, so whoever finds that one gone finds its successor."""
        name, old = entry.name, self._current(entry.name)
        entry.winner = attempt
        if attempt and model:
            self.served[name] = {attempt.version.number: Served(name, attempt.version.number, model)}
            log.info("serving model %r version %d as %s", name, attempt.version.number, model.id[:12])
        elif old:
            del self.served[name]
            log.info("no longer serving model %r", name)
        self._settle(name)
        if old and old.model:
            old.retired = True
            self._host.release(old.model)
        with self._lock:
            if name in self._awaited:
                self._awaited.remove(name)
                self._host.set_ready(not self._awaited)
