"""The clients of KServe and MLServer, each installed beside ours. `make test-clients` installs them and runs this."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


@pytest.mark.testbed
@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_it_works_in_one_process_with_ours(server, name):
    if not (python := HERE.parents[1] / f".testbeds/with-{name}/bin/python").exists():
        pytest.skip(f"NOT TESTED WITH {name}: run `make test-clients`")
    done = subprocess.run([python, HERE / f"clients/use_{name}.py", server.tcp_target], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
