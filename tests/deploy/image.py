"""Build deploy/Dockerfile and serve a model from it. It takes minutes, so only `make test-image` collects this file."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from nnservice import Client
from tests import graphs
from tests.deploy.support import DEPLOY, REPOSITORY, run, running

IMAGE = "localhost/nnservice-test"
LIMITS = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]  # podman's own are more than a nested one may set
CONFINED = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all", "--security-opt=no-new-privileges"]
RUN = ["podman", "--runtime=runc", "run", "--rm", "--pull=never", "--network=none", *LIMITS, *CONFINED]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", autouse=True)
def image():
    run(REPOSITORY / "tools/base-image.sh")
    build = ["buildah", "build", "--runtime=runc", "--network=host", "--build-arg=BASE=localhost/nnservice-base"]
    run(*build, *LIMITS, "--file", DEPLOY / "Dockerfile", "--tag", IMAGE, REPOSITORY)


def test_it_is_under_500_mb():
    size = int(run("podman", "image", "inspect", "--format={{.Size}}", IMAGE))
    print(f"the image has {size / 1e6:.0f} MB")

    assert size < 500e6


def test_it_serves_through_shared_memory_without_root_or_a_writable_file_system():
    folder = Path(tempfile.mkdtemp(prefix="nn-"))
    folder.chmod(0o777)
    name, start = f"nnservice-test-{os.getpid()}", time.monotonic()
    with running(*RUN, "--name", name, f"--volume={folder}:/run/nnservice", IMAGE) as container:
        try:
            with Client(folder / "nn.sock", wait=60) as client:
                for engine in (None, "auto"):
                    model = client.prepare(graphs.add(1), engine=engine)
                    assert model.run([graphs.f32(1, 2)])["y"].tolist() == [2, 3]
                print(f"it answered {time.monotonic() - start:.1f} s after podman began")
                assert client.shared_memory and client.status().pid == 1
                assert (folder / "nn.sock").stat().st_uid == 10001
        finally:
            run("podman", "--runtime=runc", "stop", "--ignore", name)
            code = container.wait(60)
            shutil.rmtree(folder)

    assert code == 0
