#!/bin/sh
# haproxy, Prometheus and a Kubernetes API server, for tests/deploy.
set -eu
home="$(cd "$(dirname "$0")/../.." && pwd)/.testbeds"
mkdir -p "$home"

# Unpacked and not installed, since installing would start them as system services.
if [ ! -d "$home/debian" ]; then
    work="$(mktemp -d)"
    trap 'rm -rf "$work"' EXIT
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends --no-upgrade bubblewrap iproute2 systemd liblua5.3-0 libopentracing-c-wrapper0
    (cd "$work" && apt-get download -qq haproxy prometheus)
    for package in "$work"/*.deb; do dpkg-deb -x "$package" "$work/root"; done
    mv "$work/root" "$home/debian"
fi

if [ ! -x "$home/kubernetes/bin/kube-apiserver" ]; then
    micromamba create -qy -p "$home/kubernetes" -c conda-forge kubernetes-server kubernetes-client etcd
fi
