"""Which models and versions the folder given to --models holds. This runs at every poll, so it only lists and stats."""

import os
import re
from collections import defaultdict
from typing import NamedTuple

SUFFIXES = (".onnx", ".ort", ".tflite", ".xml", ".nnapi")
SETTINGS = "nnservice.toml"
CONFIG = "config.pbtxt"

_NUMBER = re.compile(r"0*([0-9]{1,18})")
_LIKE_A_VERSION = re.compile(r"(v|ver|version)?[-_. ]*[0-9][-_.0-9a-z ()]*", re.IGNORECASE)
_OTHER_FORMATS = (".plan", ".engine", ".pt", ".pt2", ".pth", ".pb", ".savedmodel", ".graphdef", ".h5", ".keras")
_LIKE_A_MODEL = re.compile(
    rf".*(({'|'.join(map(re.escape, SUFFIXES))})\W.*|{'|'.join(map(re.escape, _OTHER_FORMATS))}|\.safetensors|\.gguf)",
    re.IGNORECASE | re.DOTALL,
)
_EXTERNAL_DATA = (".data", "_data")


class Version(NamedTuple):
    number: int
    path: str
    """Its model's file, unless a config names another. Empty if it has no one such file."""
    folder: str = ""
    """The version's folder; empty for a model that is one file at the top."""
    fault: str = ""
    """Why `path` is empty."""


class Listing(NamedTuple):
    """What there is under one name. The paths say where each file would be, if there were one."""

    versions: tuple[Version, ...] = ()
    """Highest first."""
    settings: str = ""
    config: str = ""
    fault: str = ""
    """Why none of it can be loaded."""


class Scan:
    def __init__(self, root: str) -> None:
        self.passed_over: dict[str, str] = {}
        """Each path that looks like a model or a version and is not served, and the reason."""
        found = defaultdict[str, dict[str, Listing]](dict)
        for entry in _visible(root):
            name = entry.name
            if os.path.isdir(entry.path):
                listing = self._listing(entry.path)
            elif _is_model(name):
                name = name.rpartition(".")[0]
                listing = Listing((Version(1, entry.path),), os.path.join(root, f"{name}.toml"))
            else:
                self._pass_over_file(entry)
                continue
            if listing.versions:
                found[os.fsencode(name).decode(errors="backslashreplace")][entry.name] = listing
        self.models = {name: _unambiguous(claims) for name, claims in found.items()}

    def _listing(self, folder: str) -> Listing:
        """It has no versions if the folder does not look like a model's."""
        listing = Listing((), os.path.join(folder, SETTINGS), os.path.join(folder, CONFIG))
        try:
            entries = _visible(folder)
        except OSError as error:
            if folder.endswith("/lost+found"):
                return listing
            return listing._replace(versions=(Version(1, "", folder),), fault=_unreadable(folder, error))
        numbered: dict[int, str] = {}
        for entry in sorted(entries, key=lambda entry: len(entry.name)):  # so that `2` comes before `02`
            if _is_model(entry.name) or not os.path.isdir(entry.path):
                continue
            if not (match := _NUMBER.fullmatch(entry.name)):
                if _LIKE_A_VERSION.fullmatch(entry.name) or _holds_a_model(entry.path):
                    self.passed_over[entry.path] = "a version's folder is named by a whole number, such as 1"
            elif (first := numbered.setdefault(int(match[1]), entry.path)) != entry.path:
                self.passed_over[entry.path] = f"{first!r} is the same version"
        if numbered:
            for entry in entries:
                if _is_model(entry.name):
                    self.passed_over[entry.path] = "it lies beside the versions' folders, not in one"
            versions = tuple(_version(*pair) for pair in sorted(numbered.items(), reverse=True))
            return listing._replace(versions=versions)
        if any(_is_model(entry.name) or entry.name in (SETTINGS, CONFIG) for entry in entries):
            return listing._replace(versions=(_version(1, folder),))
        for entry in entries:
            self._pass_over_file(entry)
        return listing

    def _pass_over_file(self, entry: os.DirEntry[str]) -> None:
        if _LIKE_A_MODEL.fullmatch(entry.name) and not entry.name.endswith(_EXTERNAL_DATA):
            self.passed_over[entry.path] = f"a model's file ends in one of {', '.join(SUFFIXES)}"


def model_file(path: str) -> str:
    """Triton keeps an ONNX model with external data in a folder that is named like the file."""
    return os.path.join(path, "model.onnx") if os.path.isdir(path) else path


def _version(number: int, folder: str) -> Version:
    try:
        entries = _visible(folder)
    except OSError as error:
        return Version(number, "", folder, _unreadable(folder, error))
    files = [entry for entry in entries if _is_model(entry.name)]
    files = [entry for entry in files if entry.name.rpartition(".")[0].lower() == "model"] or files
    if len(files) != 1:
        found = " and ".join(sorted(repr(entry.name) for entry in files)) or "no model file"
        return Version(number, "", folder, f"{folder!r} has {found}, but needs one of {', '.join(SUFFIXES)}")
    return Version(number, model_file(files[0].path), folder)


def _is_model(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _holds_a_model(folder: str) -> bool:
    try:
        return any(_is_model(entry.name) for entry in _visible(folder))
    except OSError:
        return False


def _visible(folder: str) -> list[os.DirEntry[str]]:
    """Hidden names are rsync's partial files, and the real folders of a Kubernetes volume."""
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


def _unreadable(folder: str, error: OSError) -> str:
    return f"cannot list {folder!r}: {error.strerror}"


def _unambiguous(claims: dict[str, Listing]) -> Listing:
    listing = claims[min(claims)]
    if len(claims) == 1:
        return listing
    return listing._replace(fault=f"{' and '.join(map(repr, sorted(claims)))} have the same name; keep one")
