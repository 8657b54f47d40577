"""The folder given to --models: keep the right versions of each model in it loaded, and served under its name."""

import contextlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from time import monotonic, thread_time
from typing import Any

from nnservice.channel.wire import pack_error, unpack_error
from nnservice.daemon.repository.config.parsing import parse_config, read_config
from nnservice.daemon.repository.config.steps import check_steps, nested_steps, step_names
from nnservice.daemon.repository.entry import Entry, Row
from nnservice.daemon.repository.files import Stamp, stamp
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.layout import Listing, Scan, Version
from nnservice.daemon.repository.loading import Attempt, Incomplete
from nnservice.daemon.repository.served import Served
from nnservice.daemon.repository.writers import Writers
from nnservice.errors import Error, InvalidModel, Unavailable, UnknownModel

log = logging.getLogger(__name__)

_REST_PER_SCAN = 2000  # times a scan's CPU time, so that a large folder is polled less often, not at more cost
_ALERT_SECONDS = 10.0  # but not for this long after a change


class Repository:
    """`find`, `served`, `ensembles` and `index` never block. `load` and `unload` do."""

    def __init__(self, host: Host) -> None:
        self._host, self._root = host, host.settings.models
        self._lock = threading.Lock()
        self._loaders = ThreadPoolExecutor(max(2, min(host.settings.cores, 8)), "repository")
        self._writers = Writers()
        self._entries: dict[str, Entry] = {}
        self._loading: set[str] = set()  # names that were there at the start, and are still being tried
        self._awaited: set[str] = set()  # those of them that have never loaded
        self._passed_over: dict[str, str] = {}
        self._changed_at = monotonic()
        self.served: dict[str, dict[int, Served]] = {}
        """By name and version, highest first. Other threads change it, so copy it to iterate; its values are fixed."""
        if self._root:
            self._start()

    def find(self, name: str, version: str = "") -> Served:
        loading, versions = name in self._loading, self.served.get(name)
        if not versions:
            if loading:
                raise Unavailable(f"model {name!r} is still loading")
            rows = entry.rows() if (entry := self._entries.get(name)) else []
            reason = next((row.reason for row in rows if row.reason), "")
            raise UnknownModel(f"model {name!r} is not being served: {reason}") if reason else self._unknown(name)
        for number, served in versions.items():
            if not version or version.lstrip("0") == str(number).lstrip("0"):
                return served
        raise UnknownModel(f"model {name!r} is served in version {', '.join(map(str, versions))}, not {version[:80]!r}")

    def has(self, name: str) -> bool:
        """Whether the folder has a model of this name, served or not."""
        return name in self._entries

    def ensembles(self) -> list[Served]:
        return [served for versions in self.served.copy().values() for served in versions.values() if not served.model]

    def index(self) -> list[Row]:
        return [row for _, entry in sorted(self._entries.copy().items()) for row in entry.rows()]

    def load(self, name: str, config: str | None = None) -> None:
        """Serve what the folder holds now, and raise if that fails. `config` is a ModelConfig as JSON."""
        if not self._root or name not in (found := self._scan()):
            raise self._unknown(name)
        requested = None if config is None else parse_config(config)
        self._load_steps(name, requested, found)
        while True:
            entry = self._entry(name, found[name])
            with entry.lock:
                if self._entries.get(name) is entry:
                    before, entry.requested_config = entry.requested_config, requested
                    entry.listing, entry.unloaded = found[name], False
                    if error := self._choose(entry, explicit=True):
                        entry.requested_config, entry.handled = before, None
                    break
        self._update_ensembles(name)
        if error:
            raise type(error)(f"model {name!r} did not load: {error}")

    def unload(self, name: str, with_steps: bool = False) -> None:
        """It stays unloaded, whatever its files do, until it is loaded by name or removed."""
        if (entry := self._entries.get(name)) and not entry.unloaded:
            with entry.lock:
                entry.unloaded = True
                self._serve(entry, {})
            self._update_ensembles(name)
            for step in step_names(entry.config) if with_steps else ():
                if not any(other.winners for other in self._ensembles_with(step)):
                    self.unload(step, with_steps)

    def _unknown(self, name: str) -> UnknownModel:
        return UnknownModel(f"no model {name[:300]!r} is here" + ("" if self._root else "; the daemon has no --models"))

    def _scan(self) -> dict[str, Listing]:
        try:
            scan = Scan(str(self._root))
        except OSError as error:
            raise Unavailable(f"cannot list --models {str(self._root)!r}: {error.strerror}") from None
        with self._lock:
            for path in sorted(scan.passed_over.keys() - self._passed_over.keys()):
                log.warning("passing over %r: %s", path, scan.passed_over[path])
            self._passed_over = scan.passed_over
        return scan.models

    def _entry(self, name: str, listing: Listing) -> Entry:
        return self._entries.get(name) or self._entries.setdefault(name, Entry(name, listing))

    def _start(self) -> None:
        found = self._scan()
        self._awaited, self._loading = set(found), set(found)
        self._host.set_ready(not found)
        entries = [self._entry(name, listing) for name, listing in sorted(found.items())]
        for entry in entries:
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
                self._consider(self._entry(name, Listing()), found.get(name, Listing()))
            rest = _REST_PER_SCAN * (thread_time() - began) * (monotonic() > self._changed_at + _ALERT_SECONDS)

    def _consider(self, entry: Entry, listing: Listing) -> None:
        """Act on a change only once it has held still from one poll to the next, which a copy in progress does not."""
        if (entry.job and not entry.job.done()) or not entry.lock.acquire(blocking=False):
            return
        try:
            entry.listing = listing
            before, entry.seen = entry.seen, entry.look()
            if entry.seen != before:
                self._changed_at = monotonic()
            elif entry.seen != entry.handled or monotonic() > entry.retry_at:
                entry.handled = entry.seen
                entry.job = self._loaders.submit(self._update, entry)
        finally:
            entry.lock.release()

    def _update(self, entry: Entry) -> None:
        if entry.name in self._loading:
            self._load_steps(entry.name, None, None)
        with entry.lock:
            before = entry.winners
            if self._entries.get(entry.name) is not entry:
                return
            if not entry.listing.versions:
                self._serve(entry, {})
                del self._entries[entry.name]
            elif not entry.unloaded and not self._host.closing.is_set():
                self._choose(entry)
            changed = entry.winners != before
        if changed:
            self._update_ensembles(entry.name)

    # Ensembles. No thread holds two entries' locks, so these are called with none.

    def _load_steps(self, name: str, config: Any, found: dict[str, Listing] | None) -> None:
        """Before an ensemble, load its steps: at the start, or for a load request, which gives what it `found`."""
        with contextlib.suppress(Error):  # the ensemble's own load reports it
            for step in self._all_steps(name, config, found or {}):
                if found and step in found and step not in self.served:
                    self.load(step)
                elif step in self._loading and (entry := self._entries.get(step)):
                    self._update(entry)

    def _all_steps(self, name: str, config: Any, found: dict[str, Listing]) -> list[str]:
        """A config that the caller does not give is read from its file, since its entry may not have been tried yet."""

        def config_of(model: str) -> Any:
            entry = self._entries.get(model)
            if given := config if model == name else entry and entry.requested_config:
                return given
            with contextlib.suppress(Error):
                return (
                    read_config(listing.config) if (listing := found.get(model) or (entry and entry.listing)) else None
                )
            return None

        return nested_steps(name, config_of)

    def _ensembles_with(self, step: str) -> list[Entry]:
        return [entry for entry in self._entries.copy().values() if step in step_names(entry.config)]

    def _update_ensembles(self, step: str) -> None:
        for entry in self._ensembles_with(step):
            self._update(entry)

    def _check_ensemble(self, served: Served) -> None:
        if served.model is None:
            self._all_steps(served.name, served.config, {})
            check_steps(served.config, served.interface, lambda name, version: self.find(name, version).interface)

    # One entry, under its lock.

    def _choose(self, entry: Entry, explicit: bool = False) -> Error | None:
        """Serve the versions that the policy wants, or else the next that load. Return the first error."""
        again, config_stamp = explicit or monotonic() > entry.retry_at, stamp(entry.listing.config)
        errors = [error] if (error := self._read_config(entry)) else []
        versions, room = ([], 0) if errors else entry.wanted()
        entry.attempts = {version: tried for version, tried in entry.attempts.items() if version in versions or errors}
        serving, chosen = dict(entry.winners), dict[int, Attempt]()
        for number, current in entry.winners.items():
            try:
                self._check_ensemble(_served(current))
            except Error as error:
                log.error("ensemble %r no longer fits its steps: %r", entry.name, str(error))
                current.error = _bounded(error)
                del serving[number]
        for version in versions:
            if len(chosen) == room:
                break
            attempt, winner = entry.attempts.get(version), serving.get(version.number)
            repeat = (again or step_names(entry.config)) if attempt and attempt.error else attempt is not winner
            if not attempt or repeat or attempt.config != entry.config or attempt.outdated:
                rival = None if explicit else winner or next(iter(serving.values()), None)
                attempt = self._try(entry, version, config_stamp, rival)
            if attempt.error:
                errors.append(attempt.error)
            if best := winner if attempt.error else attempt:
                chosen[version.number] = best
        self._serve(entry, chosen or serving, settled=bool(chosen))
        entry.plan_retry(errors)
        return errors[0] if errors else None

    def _read_config(self, entry: Entry) -> Error | None:
        listing, before = entry.listing, entry.error
        try:
            if listing.fault:
                raise InvalidModel(listing.fault)
            if entry.requested_config is not None:
                entry.config = entry.requested_config
            else:
                entry.config = read_config(listing.config) if os.path.lexists(listing.config) else None
            if not all(entry.wanted()):
                there = ", ".join(str(version.number) for version in listing.versions)
                raise InvalidModel(f"its version_policy allows none of its versions, which are {there}")
            entry.error = None
        except Error as error:
            entry.error = _bounded(error)
            if str(before) != str(entry.error):
                log.error("model %r did not load: %r", entry.name, str(entry.error))
        return entry.error

    def _try(self, entry: Entry, version: Version, config_stamp: Stamp, rival: Attempt | None) -> Attempt:
        last = entry.attempts.get(version)
        attempt = Attempt(entry.listing, version, entry.config, config_stamp, self._writers)
        if not step_names(entry.config):  # an ensemble is tried often and takes no time, so it is not shown as loading
            entry.attempts[version] = attempt
        try:
            attempt.load(self._host, entry.name, rival)
            self._check_ensemble(_served(attempt))
        except Exception as error:
            attempt.error = _bounded(error)
            repeated = last and step_names(entry.config) and str(last.error) == str(attempt.error)
            if isinstance(error, Incomplete):
                log.warning("model %r version %d is being changed: %r", entry.name, version.number, str(error))
            elif not repeated and not self._host.closing.is_set():
                log.error("model %r version %d did not load: %r", entry.name, version.number, str(attempt.error))
        entry.attempts[version] = attempt
        return attempt

    def _serve(self, entry: Entry, winners: dict[int, Attempt], settled: bool = True) -> None:
        """The name moves before the old models are released, so whoever finds one gone finds its successor."""
        name, losers, old = entry.name, entry.winners, self.served.get(entry.name, {})
        new = {number: _served(attempt) for number, attempt in winners.items()}
        if old and new and (top := max(old)) != max(new) and new.get(top) is old[top]:
            new[top] = winners[top].served = replace(old[top])  # it no longer answers requests without a version
        if new:
            self.served[name] = new
        else:
            self.served.pop(name, None)
        entry.winners = winners
        self._loading.discard(name)
        for number, served in old.items():
            served.retired = new.get(number) is not served
        for number, attempt in winners.items():
            if attempt is not losers.get(number):
                what = model.id[:12] if (model := new[number].model) else "an ensemble"
                log.info("serving model %r version %d as %s", name, number, what)
        for number, attempt in losers.items():
            if attempt is not winners.get(number) and (model := old[number].model):
                self._host.release(model)
        if old and not new:
            log.info("no longer serving model %r", name)
        with self._lock:
            if settled and name in self._awaited:
                self._awaited.remove(name)
                self._host.set_ready(not self._awaited)


def _served(attempt: Attempt) -> Served:
    assert attempt.served
    return attempt.served


def _bounded(error: Exception) -> Error:
    """With bounded text, and no traceback that holds tensors."""
    return unpack_error(pack_error(error))
