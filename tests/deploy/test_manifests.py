"""A real Kubernetes API server judges the manifests, and systemd the unit."""

import contextlib
import json
import subprocess
import sys

import pytest
import yaml

from nnservice import __version__
from tests.daemons import eventually, free_port
from tests.deploy.pods import manifest
from tests.deploy.support import DEPLOY, program, run, running
from tests.security.certificates import Authority

pytestmark = pytest.mark.testbed


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Its command line, for a namespace that enforces the `restricted` standard."""
    folder, tools = tmp_path_factory.mktemp("kubernetes"), program("kubernetes/bin")
    authority = Authority(folder, "ca")
    cert, key = authority.server()
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    (folder / "config").touch()
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
    }
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # which would refuse a loopback address
        "secure-port": port,
        "tls-cert-file": cert,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "test",
        "service-account-key-file": cert,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller runs to make the default one
    }
    client = {
        "kubeconfig": folder / "config",
        "cache-dir": folder / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": authority.cert,
        "token": "secret",
        "namespace": "strict",
    }

    def line(name, flags):
        return [tools / name, *(f"--{flag}={value}" for flag, value in flags.items())]

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(*line("etcd", etcd)))
        stack.enter_context(running(*line("kube-apiserver", server)))
        command = line("kubectl", client)
        eventually(lambda: not subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode, 120)
        run(*command, "create", "namespace", "strict")
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run(*command, "label", "namespace", "strict", *labels)
        yield command


def apply(kubectl, text):
    """Without --warnings-as-errors, a Deployment that could never make a pod would pass."""
    return run(*kubectl, "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-", input=text)


@pytest.mark.parametrize(
    ("base", "kinds"),
    [
        ("sidecar", {"configmap", "deployment"}),
        ("replicas", {"deployment", "service", "horizontalpodautoscaler", "poddisruptionbudget", "networkpolicy"}),
    ],
)
def test_a_base_is_accepted_as_restricted(kubectl, base, kinds):
    built = run(*kubectl, "kustomize", DEPLOY / "kubernetes" / base)

    assert {line.replace(".", "/").split("/")[0] for line in apply(kubectl, built).splitlines()} == kinds
    assert f"image: nnservice:{__version__}" in built
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        apply(kubectl, built.replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true"))


def test_the_kserve_runtimes_pod_is_accepted_as_restricted(kubectl):
    runtime = yaml.safe_load(run(*kubectl, "kustomize", DEPLOY / "kubernetes/kserve"))["spec"]
    spec = {key: runtime[key] for key in ("containers", "volumes")}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kserve"}, "spec": spec}

    assert "pod/kserve created" in apply(kubectl, json.dumps(pod))
    assert spec["containers"][0]["image"] == f"nnservice:{__version__}"


def test_a_replica_has_the_time_to_drain():
    pod = manifest("replicas/deployment.yaml")["spec"]["template"]["spec"]
    drain = [float(flag.split("=")[1]) for flag in pod["containers"][0]["args"] if flag.startswith("--drain")]

    assert len(drain) == 2 and sum(drain) < pod["terminationGracePeriodSeconds"]


def test_systemd_finds_the_unit_valid_and_hardened(tmp_path):
    unit = tmp_path / "nnservice.service"
    unit.write_text((DEPLOY / "systemd/nnservice.service").read_text().replace("/opt/nnservice", sys.prefix))

    assert not run("sh", "-c", f"systemd-analyze verify {unit} 2>&1")
    run("systemd-analyze", "security", "--offline=true", "--threshold=15", unit)  # 1.5 on its scale of 10
