"""One try at loading one version of a model in --models: read its files and settings, prepare it, and warm it."""

import copy
import logging
import os
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.repository import warmup
from nnservice.daemon.repository.config.fields import Treatment, fields_set
from nnservice.daemon.repository.config.parsing import ENSEMBLE, engine_of
from nnservice.daemon.repository.config.sequences import MAX_INITIAL_BYTES, read_sequences
from nnservice.daemon.repository.config.tensors import Interface, declare
from nnservice.daemon.repository.files import Stamp, opened, read_file, stamp
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.layout import Listing, Version, model_file
from nnservice.daemon.repository.options import Options, combine, read_settings
from nnservice.daemon.repository.served import Served
from nnservice.daemon.repository.writers import Writers
from nnservice.errors import Error, InvalidArgument, InvalidModel, MissingFiles, Unsupported, WorkerLost
from nnservice.memory.sealed import MAIN, SAMPLES, WEIGHTS
from nnservice.model.paths import companion

log = logging.getLogger(__name__)

_MAX_LABELS_SIZE = 64 << 20
_WARM_UP_SECONDS = 30.0
_MAX_WARM_UP_COUNT = 1000
_DEFAULT_FILES = {"onnxruntime": "model.onnx", "openvino": "model.xml", "litert": "model.tflite"}
_OTHER_BACKENDS = ("model.py", "model.plan", "model.pt", "model.savedmodel", "model.graphdef")
_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", ENSEMBLE: ENSEMBLE}

Look = tuple[tuple[Stamp, ...], tuple[str, ...]]


class Incomplete(InvalidModel):
    """The files of a model are being replaced one by one."""


class Attempt:
    """It remembers each file that it looked at, so that it can tell when another try might end differently."""

    def __init__(self, listing: Listing, version: Version, config: Any, config_stamp: Stamp, writers: Writers) -> None:
        """`config_stamp` was taken before the config was read."""
        self.version, self.config = version, config
        self.error: Error | None = None
        self.served: Served | None = None
        self._listing, self._writers = listing, writers
        self._stamps = {listing.config: config_stamp}
        self._files: dict[str, str] = {}  # the model's own, by their names in its source
        self._contents: dict[str, tuple[int, ...]] = {}  # by path: what tells one content of those files from the next
        self._awaited_writers: tuple[str, ...] = ()
        self._passed_warm_up = False

    def look(self) -> Look:
        """Its files' stamps, and those of the writers it waits for that have finished."""
        finished = tuple(path for path in self._awaited_writers if not self._writers.is_writing(path))
        return tuple(map(stamp, self._stamps)), finished

    @property
    def outdated(self) -> bool:
        return self.look() != (tuple(self._stamps.values()), ())

    def load(self, host: Host, name: str, rival: "Attempt | None") -> None:
        """Set `served` to the model, warm and held. It must prove itself against a `rival` that it would replace."""
        config = copy.deepcopy(self.config)
        model = None if config is not None and engine_of(config) == ENSEMBLE else self._prepare(host, name, rival)
        try:
            if model and config is None:
                served = Served(name, self.version.number, model, Interface.of(model.signature))
            else:
                interface = self._complete(config, name, model)
                served = Served(name, self.version.number, model, interface, config, self._read_labels(config))
                if model and config.HasField("sequence_batching"):
                    served.sequences = read_sequences(config, model.info, self._read_initial_state)
            if model and config is not None and config.model_warmup:
                self._warm_as_configured(host, model, served)
            elif model:
                self._warm(host, model, served, rival)
        except BaseException:
            if model:
                host.release(model)
            raise
        self.served = served

    def _watch(self, path: str) -> str:
        self._stamps.setdefault(path, stamp(path))
        return path

    def _beside_settings(self, name: str) -> str:
        """A file that the settings or the config name."""
        return self._watch(str(companion(Path(self._listing.settings), name)))

    def _add_file(self, name: str, path: str) -> None:
        self._files[name] = self._watch(path)
        # A new owner is no new content. The same file in another folder is, as after a swap of `..data`.
        self._contents[path] = (*self._stamps[path][:3], stamp(os.path.dirname(os.path.realpath(path))).inode)

    def _find_main_file(self) -> str:
        config, folder = self.config, self.version.folder
        if config is not None and folder:
            if name := config.default_model_filename:
                return model_file(str(companion(Path(folder, "model"), name)))
            if name := _DEFAULT_FILES.get(engine_of(config)):
                if os.path.lexists(path := self._watch(os.path.join(folder, name))):
                    return model_file(path)
            elif not Path(self.version.path).name.startswith("model."):
                for name in _OTHER_BACKENDS:
                    if os.path.lexists(self._watch(os.path.join(folder, name))):
                        raise Unsupported(f"{folder!r} has {name!r}, which is for a backend that nnservice lacks")
        if self.version.fault:
            raise InvalidModel(self.version.fault)
        return self.version.path

    def _prepare(self, host: Host, name: str, rival: "Attempt | None") -> Prepared:
        settings = self._watch(self._listing.settings)
        options = combine(read_settings(settings) if os.path.lexists(settings) else {}, self.config)
        self._add_file(MAIN, main := self._find_main_file())
        if main.lower().endswith(".xml"):
            spellings = [self._watch(main[:-4] + suffix) for suffix in (".bin", ".BIN")]
            if weights := next(filter(os.path.lexists, spellings), None):  # an IR without constants needs none
                self._add_file(WEIGHTS, weights)
        while True:
            if rival and rival.version.number == self.version.number:
                self._check_all_changed(rival)
            try:
                model = host.prepare(self._read(host, options), options.model, name)
                break
            except MissingFiles as missing:
                if not (more := [file for file in missing.names if file not in self._files]):
                    raise
                for file in more:
                    self._add_file(file, str(companion(Path(main), file)))
            except Unsupported as error:
                if options.device_origin and "device" in str(error):
                    raise Unsupported(f"the config asks for a device by {options.device_origin}: {error}") from None
                raise
        if len(self._files) > 1:
            for path in self._files.values():
                self._writers.is_writing(path)  # starts watching for the next update
        return model

    def _check_all_changed(self, serving: "Attempt") -> None:
        """A new graph loads well enough with old weights, and gives wrong answers."""
        old = [path for path, content in self._contents.items() if serving._contents.get(path) == content]
        if len(self._contents) == 1 or len(old) == len(self._contents):
            return
        self._awaited_writers = tuple(filter(self._writers.is_writing, self._contents))
        awaited = [f"{path!r} to change too" for path in old] + [f"{p!r} to be closed" for p in self._awaited_writers]
        if awaited:
            raise Incomplete(f"waiting for {', and '.join(awaited)}; a load request takes the files as they are")

    def _read(self, host: Host, options: Options) -> Source:
        files = self._files | ({SAMPLES: self._beside_settings(options.samples)} if options.samples else {})
        source = host.new_source()
        try:
            for name, path in files.items():
                with opened(path) as (fd, size):
                    source.expect(size)
                    host.make_room(size)
                    source.add_range(name, fd, 0, size)
            # Or a volume that was swapped just now would give us one version's graph and another's weights.
            if self.outdated:
                raise InvalidModel("its files changed while they were read")
        except BaseException:
            source.close()
            raise
        return source

    def _complete(self, config: Any, name: str, model: Prepared | None) -> Interface:
        """Check the config against the model, and fill in what Triton would."""
        if ignored := fields_set(config, Treatment.IGNORED):
            log.info("model %r: these fields of its config change no result, and are ignored: %r", name, ignored)
        if config.name not in ("", name):
            log.warning("model %r is served under its folder's name, though its config says %r", name, config.name)
        if model and config.max_batch_size:
            config.max_batch_size = max(config.max_batch_size, model.options.max_batch)
        try:
            interface = declare(config, model.signature if model else None)
        except InvalidModel as error:
            raise InvalidModel(f"its config does not fit the model: {error}") from None
        engine = model.info.engine if model else ENSEMBLE
        config.name, config.platform, config.backend = name, _PLATFORMS.get(engine, engine), engine if model else ""
        if not config.HasField("version_policy"):
            config.version_policy.latest.num_versions = 1
        if config.HasField("dynamic_batching") and config.max_batch_size:
            sizes = config.dynamic_batching.preferred_batch_size
            sizes[:] = sizes or [config.max_batch_size]
        if not model:
            config.model_transaction_policy.SetInParent()
        if model and self.version.folder and not config.default_model_filename:
            config.default_model_filename = Path(self._files[MAIN]).relative_to(self.version.folder).parts[0]
        return interface

    def _read_beside_config(self, name: str, max_size: int) -> bytes:
        if not self.version.folder:  # the folder is then all of --models, and the config is a client's
            raise InvalidModel(f"the config names {name!r}, but the model has no folder of its own")
        return read_file(self._beside_settings(name), max_size)

    def _read_initial_state(self, name: str) -> bytes:
        return self._read_beside_config(f"initial_state/{name}", MAX_INITIAL_BYTES)

    def _read_labels(self, config: Any) -> dict[str, list[bytes]]:
        labels = {}
        for output in config.output:
            if output.label_filename:
                text = self._read_beside_config(output.label_filename, _MAX_LABELS_SIZE)
                if b"\0" in text:
                    raise InvalidModel(f"label_filename {output.label_filename!r} is not UTF-8 text; save it as that")
                labels[output.name] = [line.rstrip() for line in text.removeprefix(BOM_UTF8).splitlines()]
        return labels

    def _warm_as_configured(self, host: Host, model: Prepared, served: Served) -> None:
        def read(name: str) -> bytes:
            return self._read_beside_config(f"warmup/{name}", warmup.MAX_BYTES)

        batched = served.config.max_batch_size > 0
        for sample in served.config.model_warmup:
            try:
                inputs = warmup.configured(sample, batched, model.signature, served.interface, read)
                for _ in range(min(max(1, sample.count), _MAX_WARM_UP_COUNT)):
                    host.run(model, inputs, _WARM_UP_SECONDS)
            except Error as error:
                raise _with_context(f"model_warmup {sample.name!r} failed", error) from None

    def _warm(self, host: Host, model: Prepared, served: Served, rival: "Attempt | None") -> None:
        """Run once on made-up inputs. A sound model may refuse those, but may not crash on them."""
        if (inputs := warmup.made_up(model.signature, served.interface)) is None:
            return
        try:
            host.run(model, inputs, _WARM_UP_SECONDS)
            self._passed_warm_up = True
        except WorkerLost:
            raise
        except Error as error:
            if rival and rival.served and rival._passed_warm_up and _takes(rival.served) == _takes(served):
                context = "it fails on inputs that the serving version runs, so only a load request can make it serve"
                raise _with_context(context, error) from None
            refused = isinstance(error, InvalidArgument)
            text = "model %r is served cold, since it %s made-up inputs: %r"
            level, verb = (logging.INFO, "refused") if refused else (logging.WARNING, "failed on")
            log.log(level, text, served.name, verb, str(error))


def _takes(served: Served) -> set[tuple[object, ...]]:
    """The inputs that it needs, whatever their order and the names of their free extents."""
    return {(tensor.name, tensor.type, tensor.dims) for tensor in served.interface.inputs if not tensor.optional}


def _with_context(context: str, error: Error) -> Error:
    """An engine that fails on given inputs will fail again, so that is the model's fault and is not retried."""
    return (InvalidModel if type(error) is Error else type(error))(f"{context}: {error}")
