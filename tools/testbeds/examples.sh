#!/bin/sh
# grpcurl, and the Node example's packages, for tests/examples.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)"
home="$root/.testbeds"
mkdir -p "$home/node"

if [ ! -x "$home/grpcurl/bin/grpcurl" ]; then
    micromamba create -qy -p "$home/grpcurl" -c conda-forge grpcurl
fi

if ! command -v npm >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends nodejs npm
fi
cp "$root/examples/node/package.json" "$home/node/"
npm install --prefix "$home/node" --no-package-lock --no-audit --no-fund --ignore-scripts --loglevel=error
