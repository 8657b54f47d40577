"""Other people's HTTP clients: curl, KServe's REST client and perf_analyzer."""

import json
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.testbed

KSERVE = Path(__file__).parents[2] / ".testbeds/kserve/bin/python"
KSERVE_PROGRAM = """
import asyncio, sys
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    assert await client.is_model_ready(url, "batched") and not await client.is_model_ready(url, "absent")
    for binary in (False, True):
        x = InferInput("x", [1, 2], "FP32")
        x.set_data_from_numpy(np.float32([[1, 2]]), binary_data=binary)
        request = InferRequest("batched", [x], parameters={"binary_data_output": binary})
        print((await client.infer(url, request, model_name="batched")).outputs[0].as_numpy().tolist())

asyncio.run(main(sys.argv[1]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("size", [2, 400_000])  # curl asks before it sends the larger
@pytest.mark.parametrize("version", ["--http1.0", "--http1.1", "--http2", "--http2-prior-knowledge", "--unix-socket"])
def test_curl(server, version, size):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [size], "data": [1] * size}]})
    flags = [version, server.target.removeprefix("unix:")] if version == "--unix-socket" else [version]
    url = f"http://{server.tcp_target}/v2/models/add/infer"

    answer = run("curl", "-sS", "--noproxy", "*", *flags, "-d", "@-", url, input=body)

    assert json.loads(answer)["outputs"][0]["data"] == [2] * size


def test_the_manuals_curl_commands(server, tmp_path):
    page = (Path(__file__).parents[2] / "docs/http.md").read_text().replace("127.0.0.1:8001", server.tcp_target)
    (tmp_path / "x.bin").write_bytes(struct.pack("<2f", 1, 2))
    (shown,) = re.findall(r"```json\n(.*?)\n```", page, re.DOTALL)
    commands = re.findall(r"```bash\n(.*?)```", page, re.DOTALL)

    assert [run("bash", "-c", each, cwd=tmp_path, env={"PATH": os.environ["PATH"]}) for each in commands] == [shown] * 2


def test_kserves_rest_client(server):
    printed = run(KSERVE, "-c", KSERVE_PROGRAM, f"http://{server.tcp_target}", env={})
    assert printed.splitlines() == ["[[3.0, 4.0]]"] * 2


@pytest.mark.parametrize(
    "flags",
    [
        "-i http",
        "-i http --input-tensor-format json --output-tensor-format json",
        "-i http --shared-memory system",
        "-i grpc",
        "-i grpc --streaming",
    ],
)
def test_perf_analyzer(server, flags):
    if not (program := os.environ.get("PERF_ANALYZER")):
        pytest.skip("PERF_ANALYZER names no perf_analyzer")
    brief = ["--measurement-interval", "100", "--stability-percentage", "999"]

    printed = run(program, "-m", "batched", "-u", server.tcp_target, *brief, *flags.split())

    assert int(re.search(r"Successful request count: (\d+)", printed)[1]) > 0
