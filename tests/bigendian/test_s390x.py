"""Runs tests/numerics on Python for s390x, under QEMU, with the daemon on this machine: `make test-big-endian`."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = [pytest.mark.testbed, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def big_endian_python():
    python, installer = ROOT / ".testbeds" / "s390x" / "bepy", ROOT.parent / "shared" / "tools" / "s390x-python"
    if not python.exists():
        if not installer.exists():
            pytest.skip("no big-endian Python: there is neither .testbeds/s390x/bepy nor ../shared/tools/s390x-python")
        subprocess.run([installer, python.parent], check=True)
    return python


def test_the_numerics_tests_pass_on_s390x(big_endian_python, daemon):
    environment = {"GUEST_TARGET": daemon.target, "GUEST_TCP_TARGET": daemon.tcp_target}
    options = ["--noconftest", "-p", "tests.bigendian.guest", "-p", "no:cacheprovider", "-q"]
    options += ["-W", "ignore::pytest.PytestConfigWarning"]
    # Of the 2^24-element blocks, which take seconds each when emulated, keep the one with the NaNs.
    options += ["-k", "not test_narrowing_matches_the_digests or [ff]"]

    done = subprocess.run(
        [big_endian_python, "-m", "pytest", *options, "tests/numerics"], cwd=ROOT, env=os.environ | environment
    )

    assert done.returncode == 0
