"""Generate the package's protobuf code from protos/, or with --check fail if it is out of date."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
OLDEST_PROTOBUF = "6.33.5"  # as in pyproject.toml


def run_protoc(*arguments: object) -> None:
    if protoc.main(["protoc", f"-I{PROTOS}", *map(str, arguments)]):
        sys.exit("protoc failed")


def admit_oldest_protobuf(module: Path) -> None:
    """protoc makes a module refuse any protobuf older than itself, though nothing else in it needs a newer one.

    The result is what grpcio-tools 1.81 writes, which cannot be installed beside protobuf 7.
    """
    numbers = "".join(f"    {number},\n" for number in OLDEST_PROTOBUF.split("."))
    text = re.sub(r"(?<=Protobuf Python Version: ).*", OLDEST_PROTOBUF, module.read_text())
    module.write_text(re.sub(r"(?<=Domain\.PUBLIC,\n)(?: +\d+,\n){3}", numbers, text))


def generate(out: Path) -> None:
    run_protoc(f"--python_out={out}", f"--pyi_out={out}", *sorted(PROTOS.glob("nnservice/v1/*.proto")))
    for module in out.rglob("*_pb2.py"):
        admit_oldest_protobuf(module)
    # Others' packages stay out of protobuf's default pool, so they ship as descriptors and not as modules.
    for proto in sorted(PROTOS.glob("foreign/*.proto")):
        run_protoc(f"--descriptor_set_out={out}/nnservice/v1/{proto.stem}.binpb", proto)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        made = {ROOT / path.relative_to(scratch): path.read_bytes() for path in Path(scratch).rglob("*.*")}
    stale = [path for path, content in made.items() if not path.exists() or path.read_bytes() != content]
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date, run `make generate`: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_bytes(made[path])


if __name__ == "__main__":
    main()
