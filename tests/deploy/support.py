import contextlib
import socket
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
DEPLOY = REPOSITORY / "deploy"


def program(path):
    """One that tools/testbeds/deploy.sh installs."""
    found = REPOSITORY / ".testbeds" / path
    assert found.exists(), f"{found} is missing; run tools/testbeds/deploy.sh"
    return found


def run(*command, **options):
    """Its output, if it succeeds."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
