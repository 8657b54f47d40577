"""The manifests' containers, run for real."""

import os
import signal
import stat
import sys

import numpy as np
import pytest

from tests import graphs
from tests.deploy.pods import Pod, manifest
from tests.deploy.support import DEPLOY, run
from tests.security.certificates import Authority

pytestmark = pytest.mark.testbed

KNOCK = """
import os, nnservice
for shared_memory in (True, False):
    try:
        nnservice.Client(shared_memory=shared_memory, wait=3600)
    except nnservice.errors.PermissionDenied as error:
        print(error)
try:
    os.unlink("/run/nnservice/nn.sock")
except OSError as error:
    print(error.strerror)
print("done")
"""


def pod_of(base):
    return Pod(manifest(f"{base}/deployment.yaml")["spec"]["template"]["spec"])


def pools(process):
    """The inodes of the large memfds that a process has mapped."""
    with open(f"/proc/{process.pid}/maps") as maps:
        rows = [line.split() for line in maps if "/memfd:" in line]
    ranges = {row[4]: [int(end, 16) for end in row[0].split("-")] for row in rows}
    return {inode for inode, (start, end) in ranges.items() if end - start >= 100e6}


def test_an_application_and_its_sidecar_share_only_the_socket():
    with pod_of("sidecar") as pod:
        pod.fill("app", "app.py", (DEPLOY / "kubernetes/sidecar/app.py").read_bytes())
        daemon, app = pod.start_daemon("nnservice"), pod.start("app")
        app.wait_for("2 * 1 = 2; shared memory: True")

        ours, theirs = daemon.first_process, app.first_process
        assert (ours.uids().real, theirs.uids().real) == (10001, 10002)
        for kind in ("mnt", "pid", "ipc"):
            assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (ours.pid, theirs.pid, "self")}) == 3
        assert any(pools(worker) & pools(theirs) for worker in ours.children(recursive=True))
        assert not pools(ours)
        sockets = [path.stat() for path in pod.volumes["socket"].iterdir()]
        assert [(stat.S_IMODE(each.st_mode), each.st_gid) for each in sockets] == [(0o660, pod.group)] * 2

        outsider = pod.start("app", ["python3", "-c", KNOCK], in_group=False)
        outsider.wait_for("done")
        assert outsider.log.count("join its group") == 2 and "Read-only file system" in outsider.log

        for how, code in ((signal.SIGKILL, 137), (signal.SIGTERM, 0)):
            assert daemon.stop(how) == code
            n = len(app.log.splitlines()) + 2
            daemon = pod.start_daemon("nnservice")
            app.wait_for(f"2 * {n} = ")

        lines = app.log.splitlines()
        assert lines == [f"2 * {n} = {2 * n}; shared memory: True" for n in range(1, len(lines) + 1)]


def run_model(pod, tmp_path, model, *flags):
    np.save(tmp_path / "x.npy", graphs.f32(1, 2))
    command = [sys.executable, "-m", "nnservice", "run", model, f"x={tmp_path}/x.npy", "--output", tmp_path / "y.npz"]
    run(*pod.network, *command, "--target", f"{pod.ADDRESS}:8001", *flags)
    return np.load(tmp_path / "y.npz")["y"].tolist()


def test_a_replica_serves_with_its_secrets(tmp_path):
    authority, token = Authority(tmp_path, "ca"), "0123456789abcdef"
    cert, key = authority.server()
    (tmp_path / "token").write_text(token)
    (tmp_path / "add.onnx").write_bytes(graphs.add(1).SerializeToString())
    with pod_of("replicas") as pod:
        pod.fill("tls", "tls.crt", cert.read_bytes(), 0o440)
        pod.fill("tls", "tls.key", key.read_bytes(), 0o440)
        pod.fill("tokens", "tokens", f"app {token}".encode(), 0o440)
        pod.start_daemon("nnservice")

        secured = ["--ca", authority.cert, "--server-name", "nn.test", "--token-file", tmp_path / "token"]
        assert run_model(pod, tmp_path, tmp_path / "add.onnx", *secured) == [2, 3]


def test_the_kserve_runtime_serves_what_storage_put_in_its_folder(tmp_path):
    spec = manifest("kserve/serving-runtime.yaml")["spec"]
    spec["containers"][0]["volumeMounts"] += [{"name": "models", "mountPath": "/mnt/models", "readOnly": True}]
    with Pod(spec) as pod:
        pod.add_volume("models")
        pod.fill("models", "add.onnx", graphs.add(1).SerializeToString())
        pod.start_daemon("kserve-container")

        assert run_model(pod, tmp_path, "add") == [2, 3]
