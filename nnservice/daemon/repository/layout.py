"""Which models and versions the folder given to --models holds. This runs at every poll, so it only lists and stats."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

SUFFIXES = (".onnx", ".tflite", ".xml", ".nnapi")
SETTINGS = "nnservice.toml"

_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")

Stamp = tuple[tuple[int, ...], ...]


class Version(NamedTuple):
    number: int
    path: str
    settings: str
    """Where its settings file would be."""
    fault: str = ""
    """Why it has no one file to load."""


def scan(root: str) -> dict[str, tuple[Version, ...]]:
    """The versions of each model, highest first."""
    found = defaultdict[str, dict[str, list[Version]]](dict)
    for entry in _visible(root):
        if os.path.isdir(entry.path):
            name, versions = entry.name, _versions(entry.path)
        elif entry.name.endswith(SUFFIXES):
            name = entry.name.rpartition(".")[0]
            versions = [Version(1, entry.path, os.path.join(root, f"{name}.toml"))]
        else:
            continue
        if versions:
            found[os.fsencode(name).decode(errors="backslashreplace")][entry.name] = versions
    return {name: _unambiguous(claims) for name, claims in found.items()}


def stamp(paths: Iterable[str]) -> Stamp:
    """Changes when any of the files does, or a link to one is turned, or one appears or goes."""
    return tuple(map(_stamp, paths))


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _visible(folder: str) -> list[os.DirEntry[str]]:
    """Hidden names are rsync's partial files, and the real folders of a Kubernetes volume."""
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]


def _versions(folder: str) -> list[Version]:
    """None for a folder that does not look like a model's."""
    settings = os.path.join(folder, SETTINGS)
    try:
        entries = _visible(folder)
    except OSError as error:
        return [] if folder.endswith("/lost+found") else [Version(1, folder, settings, _unreadable(folder, error))]
    numbered = [entry for entry in entries if _NUMBER.fullmatch(entry.name) and os.path.isdir(entry.path)]
    if numbered:
        return sorted((_version(int(entry.name), entry.path, settings) for entry in numbered), reverse=True)
    if any(entry.name.endswith(SUFFIXES) or entry.name in (SETTINGS, "config.pbtxt") for entry in entries):
        return [_version(1, folder, settings)]
    return []


def _version(number: int, folder: str, settings: str) -> Version:
    try:
        files = [entry for entry in _visible(folder) if entry.name.endswith(SUFFIXES)]
    except OSError as error:
        return Version(number, folder, settings, _unreadable(folder, error))
    files = [entry for entry in files if entry.name.rpartition(".")[0] == "model"] or files
    if len(files) != 1:
        found = " and ".join(sorted(repr(entry.name) for entry in files)) or "no model file"
        return Version(number, folder, settings, f"{folder!r} has {found}, but needs one of {', '.join(SUFFIXES)}")
    if files[0].is_dir(follow_symlinks=False):  # Triton's place for an ONNX model with external data
        return Version(number, os.path.join(files[0].path, "model.onnx"), settings)
    return Version(number, files[0].path, settings)


def _unreadable(folder: str, error: OSError) -> str:
    return f"cannot list {folder!r}: {error.strerror}"


def _unambiguous(claims: dict[str, list[Version]]) -> tuple[Version, ...]:
    versions = claims[min(claims)]
    if len(claims) == 1:
        return tuple(versions)
    return (versions[0]._replace(fault=f"{' and '.join(map(repr, sorted(claims)))} have the same name; keep one"),)
