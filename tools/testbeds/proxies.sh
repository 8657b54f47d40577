#!/bin/sh
# nginx and h2load, for tests/transport. deploy.sh provides haproxy.
set -eu
home="$(cd "$(dirname "$0")/../.." && pwd)/.testbeds"
mkdir -p "$home"

# nginx is unpacked and not installed, since installing would start it as a system service.
if [ ! -d "$home/nginx" ]; then
    work="$(mktemp -d)"
    trap 'rm -rf "$work"' EXIT
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends --no-upgrade nghttp2-client
    (cd "$work" && apt-get download -qq nginx)
    dpkg-deb -x "$work"/*.deb "$work/root"
    mv "$work/root" "$home/nginx"
fi
