"""Certificate authorities for tests, made with the openssl command."""

import itertools
import subprocess
from pathlib import Path
from typing import NamedTuple

_NEW = ["req", "-x509", "-days", "2", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
_serials = itertools.count()


class Pair(NamedTuple):
    cert: Path
    key: Path


class Authority:
    def __init__(self, folder, name):
        self._folder = folder
        self.cert, self._key = self._make(name)

    def issue(self, name, alternative_names=""):
        extensions = ["basicConstraints=CA:FALSE", *([f"subjectAltName={alternative_names}"] * bool(alternative_names))]
        return self._make(name, "-CA", self.cert, "-CAkey", self._key, *(f"-addext={each}" for each in extensions))

    def server(self):
        return self.issue("server", "IP:127.0.0.1,DNS:nn.test")

    def _make(self, name, *flags):
        stem = self._folder / str(next(_serials))
        pair = Pair(stem.with_suffix(".crt"), stem.with_suffix(".key"))
        command = ["openssl", *_NEW, "-subj", f"/CN={name}", "-out", pair.cert, "-keyout", pair.key, *flags]
        subprocess.run(command, check=True, capture_output=True)
        return pair
