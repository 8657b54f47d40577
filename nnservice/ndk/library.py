"""The way in from C: arguments become objects, and exceptions become result codes."""

import hashlib
import importlib
import logging
from collections.abc import Callable
from typing import Any

from nnservice.errors import Error
from nnservice.ndk.codes import Result, UnexpectedNull, result_of
from nnservice.ndk.exports import EXPORTS, Export
from nnservice.ndk.handles import Object

for _module in ("devices", "model", "compilation", "memory", "execution", "events", "extensions"):
    importlib.import_module(f"nnservice.ndk.{_module}")

_log = logging.getLogger("nnservice.ndk")
_CLASSES = {kind.__name__: kind for base in Object.__subclasses__() for kind in (base, *base.__subclasses__())}


def exported() -> list[Export]:
    """Every function, grouped by the class in its name."""
    return sorted(EXPORTS, key=lambda each: each.name.partition("_")[0])


def fingerprint() -> str:
    """It changes whenever a library must be built again."""
    prototypes = sorted((each.name, each.returns, [p.c_type for p in each.parameters]) for each in EXPORTS)
    return hashlib.sha256(repr(prototypes).encode()).hexdigest()


def attach(compiled: Any, built_for: str) -> None:
    """Give each function of the compiled library its body. The library calls this as it starts."""
    if built_for != fingerprint():
        raise Error("libneuralnetworks.so was built by another version of nnservice; run `nnservice ndk` again")
    for each in EXPORTS:
        # `error` is the result if even reporting an exception raises one.
        on_error = {"error": Result.OP_FAILED} if each.returns == "int" else {}
        compiled.def_extern(name=f"python_{each.name}", **on_error)(_entry(each))


def _entry(export: Export) -> Callable[..., int | None]:
    name, returns, parameters, function = export
    positions = {parameter.name: position for position, parameter in enumerate(parameters)}
    creates = bool(parameters and parameters[-1].object_class and parameters[-1].type.endswith("**"))
    objects = [
        (position, _CLASSES[parameter.object_class].at, parameter.nullable)
        for position, parameter in enumerate(parameters)
        if parameter.object_class and parameter.type.count("*") == 1
    ]
    pointers = [
        (position, parameter.name, positions.get(parameter.length or ""))
        for position, parameter in enumerate(parameters)
        if "*" in parameter.python_type and not parameter.nullable
    ]

    def call(*given: Any) -> int | None:
        arguments = list(given)
        try:
            if creates and given[-1]:
                given[-1][0] = 0
            for position, pointer, length in pointers:
                if not given[position] and (length is None or given[length]):
                    raise UnexpectedNull(f"`{pointer}` is NULL")
            for position, find, nullable in objects:
                arguments[position] = None if nullable and not given[position] else find(given[position])
            if creates:
                given[-1][0] = function(*arguments[:-1]).publish()
            elif returns == "int":
                function(*arguments)
            else:
                return None if None in arguments else function(*arguments)
        except BaseException as error:
            result = result_of(error)
            if result is not Result.OUTPUT_INSUFFICIENT_SIZE:  # which is how programs learn an output's size
                expected = isinstance(error, Error | OSError | MemoryError)
                _log.error("%s: %s: %s", name, result.name, error, exc_info=not expected)
            return result if returns == "int" else None
        return 0

    return call
