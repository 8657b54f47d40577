"""PyTorch's NNAPI backend, which opens libneuralnetworks.so by name. tools/testbeds/torch.sh installs it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nnservice.testing import assert_close

HERE = Path(__file__).parent


@pytest.mark.testbed
def test_float_and_quantized_networks_give_pytorchs_own_results(ndk, daemon, tmp_path):
    (packages,) = HERE.parent.parent.glob(".testbeds/torch/lib/python*/site-packages")
    # The library runs in the program's own Python, so that needs both nnservice and PyTorch.
    boot = f"import runpy, sys; sys.path.append({str(packages)!r}); runpy.run_path({str(HERE / 'torch_program.py')!r})"
    environment = os.environ | {"LD_LIBRARY_PATH": str(ndk), "NNSERVICE_TARGET": daemon.target}
    subprocess.run([sys.executable, "-W", "ignore", "-c", boot, tmp_path / "out.npz"], env=environment, check=True)
    results = np.load(tmp_path / "out.npz")

    assert_close(results["float nnapi"], results["float torch"], android=True)
    assert_close(results["quantized nnapi"], results["quantized torch"], atol=1)
    assert len(np.unique(results["quantized torch"])) > 20
