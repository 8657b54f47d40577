"""Enough of a kubelet to run the manifests' containers as they are written, with this Python in place of the image.

Each container has its own uid, its own mount, pid and ipc namespaces, and a read-only root that holds only the
programs and its volumes. The pod has a network of its own, so nothing outside can reach its ports.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from tests.daemons import eventually
from tests.deploy.support import DEPLOY, REPOSITORY, running

_IMAGE = ["/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix, REPOSITORY / "nnservice"]
_starts = itertools.count()
_GET = "import http.client as h, sys; c = h.HTTPConnection(sys.argv[1]); c.request('GET', sys.argv[2]); print(c.getresponse().status)"  # noqa: E501


def manifest(path):
    return yaml.safe_load((DEPLOY / "kubernetes" / path).read_text())


class Pod(contextlib.ExitStack):
    ADDRESS = "192.0.2.1"

    def __init__(self, spec):
        super().__init__()
        self.group = spec.get("securityContext", {}).get("fsGroup")
        self.containers = {each["name"]: each for each in (*spec.get("initContainers", ()), *spec["containers"])}
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        setup = f"ip link set lo up; ip addr add {self.ADDRESS}/32 dev lo; echo; exec sleep infinity"
        holder = self.enter_context(running("unshare", "--net", "sh", "-ec", setup, stdout=subprocess.PIPE))
        assert holder.stdout.readline(), "this needs root, to make namespaces"
        self.network = ["nsenter", "--net", "--target", holder.pid]
        self.volumes = {}
        for volume in spec.get("volumes", ()):
            self.add_volume(volume["name"])

    def add_volume(self, name):
        """With the owner and mode that the kubelet gives an emptyDir."""
        self.volumes[name] = folder = self._folder / name
        folder.mkdir()
        os.chown(folder, 0, self.group or 0)
        folder.chmod(0o2777)

    def fill(self, volume, name, content, mode=0o644):
        (file := self.volumes[volume] / name).write_bytes(content)
        file.chmod(mode)

    def start(self, name, command=None, in_group=True):
        spec = self.containers[name]
        box = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--dev", "/dev", "--proc", "/proc"]
        for mount in spec["volumeMounts"]:
            how, path = "--ro-bind" if mount.get("readOnly") else "--bind", Path(mount["mountPath"])
            box += ["--dir", path.parent, how, self.volumes[mount["name"]], path]
        for path in _IMAGE:  # after the volumes, since a checkout may lie beneath /tmp
            box += ["--dir", Path(path).parent, "--ro-bind-try", path, path]
        box += ["--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/"]
        uid, gid = (spec["securityContext"][key] for key in ("runAsUser", "runAsGroup"))
        groups = f"--groups={self.group}" if in_group and self.group else "--clear-groups"
        user = ["setpriv", f"--reuid={uid}", f"--regid={gid}", groups, "--no-new-privs", "--bounding-set=-all"]
        env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"} | {
            each["name"]: each["value"] for each in spec.get("env", ())
        }
        command = command or [*spec.get("command", ["nnservice"]), *spec.get("args", ())]
        log = self.enter_context((self._folder / f"{name}.{next(_starts)}.log").open("w"))
        process = self.enter_context(running(*self.network, *box, *user, *command, env=env, stdout=log, stderr=log))
        container = Container(process, Path(log.name))
        self.callback(container.stop, signal.SIGKILL)
        return container

    def probe(self, name, kind):
        """From the pod's address, as the kubelet does."""
        spec = self.containers[name]
        get = spec[kind]["httpGet"]
        port = {each["name"]: each["containerPort"] for each in spec["ports"]}.get(get["port"], get["port"])
        command = [*self.network, sys.executable, "-S", "-c", _GET, f"{self.ADDRESS}:{port}", get["path"]]
        return subprocess.run(list(map(str, command)), capture_output=True).stdout == b"200\n"

    def start_daemon(self, name):
        """Once all its probes pass."""
        container = self.start(name)
        container.wait_for("listening on")
        for kind in [key for key in self.containers[name] if key.endswith("Probe")]:
            eventually(lambda: self.probe(name, kind), 60)  # noqa: B023
        return container


class Container:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def first_process(self):
        (first,) = psutil.Process(self.process.pid).children()
        return first

    def wait_for(self, text):
        eventually(lambda: text in self.log or self.process.poll() is not None, 60)
        assert text in self.log

    def stop(self, how):
        """Its exit code."""
        if self.process.poll() is None:
            self.first_process.send_signal(how)
        return self.process.wait(60)
