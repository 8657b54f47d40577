#!/bin/sh
# Runs a command from this folder in an emulated machine whose kernel, Debian's, has vsock loopback.
# The machine sees our files read-only, and has no network. Setting it up needs root and apt.
set -eu
home="$(cd "$(dirname "$0")/.." && pwd)/.testbeds/vsock"
modules="virtio_pci 9pnet_virtio 9p vsock_loopback"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

if [ ! -d "$home" ]; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends qemu-system-x86 busybox-static kmod cpio
    (cd "$work" && apt-get download -qq "$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: //p')")
    dpkg-deb -x "$work"/*.deb "$work/package"
    version="$(ls "$work/package/lib/modules")"
    depmod -b "$work/package" "$version"
    mkdir -p "$work/made/root/modules" "$work/made/root/host" "$(dirname "$home")"
    cp /bin/busybox "$work/made/root/"
    cp "$work/package/boot/vmlinuz-$version" "$work/made/kernel"
    modprobe -d "$work/package" -S "$version" --show-depends -a $modules | awk '!seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$work/made/root/modules/"
            basename "$module" >> "$work/made/root/modules/order"
        done
    mv "$work/made" "$home"
fi

cp -r "$home/root" "$work/root"
printf '%s\0' "$PWD" "$@" > "$work/root/command"
cat > "$work/root/init" <<'INIT'
#!/busybox sh
/busybox mkdir -p /bin
/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs scratch /host/dev/shm
ip link set lo up
PATH=/usr/sbin:/usr/bin:/bin TMPDIR=/dev/shm xargs -0 chroot /host /usr/bin/env -C < /command
echo "the command exited with $?"
poweroff -f
INIT
chmod +x "$work/root/init"
(cd "$work/root" && find . | cpio --quiet -o -H newc) > "$work/initrd"

qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$home/kernel" -initrd "$work/initrd" -append "console=ttyS0 quiet panic=-1" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap < /dev/null | tee "$work/log"
grep -q "^the command exited with 0" "$work/log"
