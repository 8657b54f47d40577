#!/bin/sh
# Make localhost/nnservice-base from Debian's packages, for building deploy/Dockerfile where no image can be pulled.
set -eu
command -v podman >/dev/null && podman image exists localhost/nnservice-base && exit

apt-get update -qq
apt-get install -y -qq --no-install-recommends buildah podman runc debootstrap
root="$(mktemp -d)"
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$root"
(cd "$root" && rm -rf var/cache/apt/archives/*.deb var/lib/apt/lists/* usr/share/doc usr/share/man usr/share/locale)
# So that pip, inside, trusts what this machine trusts.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$root/etc/pip.conf"
tar -C "$root" -c . | podman import --change "ENV PATH=/usr/local/bin:/usr/bin:/bin" - localhost/nnservice-base
