#!/bin/sh
# Runs in the builder machine: writes the installed system at $1 to $2 as a container image layer.
set -eu

# A node is a container: the kernel, the devices and the terminal belong to its host.
rm -f /usr/lib/systemd/system-generators/* /etc/systemd/system/*.wants/*.timer \
    /etc/systemd/system/*.wants/haproxy.service
systemctl mask getty.target ldconfig.service systemd-binfmt.service systemd-firstboot.service \
    systemd-journal-catalog-update.service systemd-logind.service systemd-modules-load.service \
    systemd-pstore.service systemd-remount-fs.service systemd-sysctl.service \
    systemd-sysusers.service systemd-update-done.service modprobe@.service dev-hugepages.mount \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    sys-fs-fuse-connections.mount tmp.mount
ln -sf /usr/lib/systemd/system/multi-user.target /etc/systemd/system/default.target

tar -c -b 2048 -f "$2" -C "$1" --sort=name --mtime=@0 --numeric-owner .
