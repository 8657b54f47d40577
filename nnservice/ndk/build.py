"""Compiling libneuralnetworks.so for the Python that is running."""

import contextlib
import io
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import cffi

from nnservice.errors import Error, InvalidArgument, Unsupported
from nnservice.ndk.exports import Export
from nnservice.ndk.header import TYPES, header, prototype
from nnservice.ndk.library import exported, fingerprint

LIBRARY = "libneuralnetworks.so"
HEADER = "NeuralNetworks.h"
_MODULE = "_neuralnetworks"


def build(folder: Path) -> None:
    """Write the library and its header into the folder."""
    compiler, libpython, includes = _compiler(), _libpython(), _python_headers()
    try:
        (folder / "android").mkdir(parents=True, exist_ok=True)
        (folder / HEADER).write_text(header())
        (folder / "android" / HEADER).write_text(f'#include "../{HEADER}"\n')
        with tempfile.TemporaryDirectory(dir=folder.absolute()) as scratch:
            source, built = Path(scratch, "library.c"), Path(scratch, LIBRARY)
            _write_source(source, libpython)
            # With nodelete, dlclose leaves in place the code that Python's threads may still be running.
            linking = ["-Xlinker", "-rpath", "-Xlinker", libpython.parent, f"-Wl,-soname,{LIBRARY},-z,nodelete"]
            options = ["-shared", "-fPIC", "-O1", "-pthread", "-I", includes, "-o", built]
            command = [*compiler, *options, source, libpython, "-ldl", *linking]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise Error(f"{compiler[0]} could not compile the library: {done.stderr.strip()}")
            built.replace(folder / LIBRARY)  # a program that has the old one mapped keeps it
    except OSError as error:
        raise InvalidArgument(f"cannot build in {folder}: {error.strerror}") from None


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        raise Unsupported(f"there is no C compiler {command[0]!r}: install one (`apt install gcc`), or name it in CC")
    return command


def _libpython() -> Path:
    path = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{sysconfig.get_config_var('LDVERSION')}.so")
    if not path.exists():
        raise Unsupported(
            f"there is no {path}: install it (`apt install libpython3-dev`), or use a Python built with --enable-shared"
        )
    return path.resolve()


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        raise Unsupported(f"there is no Python.h in {folder}: install it (`apt install libpython3-dev`)")
    return folder


def _write_source(path: Path, libpython: Path) -> None:
    paths = {"PYTHON_EXECUTABLE": sys.executable, "PYTHON_LIBRARY": str(libpython)}
    defines = [f'#define {name} "{_escaped(value)}"' for name, value in paths.items()]
    startup = Path(__file__).with_name("startup.c").read_text()
    builder = cffi.FFI()
    builder.embedding_api("")
    builder.cdef(TYPES + "\n".join(map(_python_declaration, exported())))
    parts = [header(), *defines, startup, *map(_definition, exported())]
    builder.set_source(_MODULE, "\n".join(parts))
    builder.embedding_init_code(
        f"from {_MODULE} import ffi\nfrom nnservice.ndk.library import attach\nattach(ffi, {fingerprint()!r})"
    )
    with contextlib.redirect_stdout(io.StringIO()):  # cffi announces the file
        builder.emit_c_code(str(path))


def _escaped(path: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(path))


def _python_prototype(export: Export) -> str:
    types = ", ".join(parameter.python_type for parameter in export.parameters)
    return f"{export.returns} python_{export.name}({types or 'void'});"


def _python_declaration(export: Export) -> str:
    return f'extern "Python" {_python_prototype(export)}'


def _definition(export: Export) -> str:
    """The C function that programs call."""
    arguments = ", ".join(f"({parameter.python_type}){parameter.name}" for parameter in export.parameters)
    call = f"python_{export.name}({arguments})"
    failure = "ANEURALNETWORKS_OP_FAILED" if export.returns == "int" else "0"
    body = f"return python_is_ready() ? {call} : {failure};"
    if export.returns == "void":
        body = f"if (python_is_ready()) {call};"
    return f"static {_python_prototype(export)}\n{prototype(export)} {{ {body} }}"
