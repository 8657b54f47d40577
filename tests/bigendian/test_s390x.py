"""Runs tests on Python for s390x, under QEMU: `make test-big-endian`."""

import os
import shutil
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
    shutil.copy(Path(__file__).with_name("sitecustomize.py"), python.with_name("site"))
    return python


def run_tests(python, *arguments, **variables):
    options = ["--noconftest", "-p", "tests.bigendian.guest", "-p", "no:cacheprovider", "-q"]
    options += ["-W", "ignore::pytest.PytestConfigWarning"]
    return subprocess.run(
        [python, "-m", "pytest", *options, *arguments], cwd=ROOT, env=os.environ | variables
    ).returncode


def test_a_client_on_s390x_passes_the_numerics_tests_with_a_daemon_on_this_machine(big_endian_python, daemon):
    # Of the 2^24-element blocks, which take seconds each when emulated, keep the one with the NaNs.
    chosen = ["-k", "not test_narrowing_matches_the_digests or [ff]", "tests/numerics"]

    assert run_tests(big_endian_python, *chosen, GUEST_TARGET=daemon.target, GUEST_TCP_TARGET=daemon.tcp_target) == 0


def test_the_service_and_its_workers_run_on_s390x(big_endian_python):
    # Each test starts a fork server, which is slow when emulated, so these are the ones that move tensors.
    assert run_tests(big_endian_python, "-k", "endian or byte_order or kills", "tests/daemon/test_service.py") == 0
