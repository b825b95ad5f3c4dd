#!/bin/sh
# Runs in the builder machine: turns the installed system at $1 into the system disk $2.
set -eu

for modules in /usr/lib/modules/*; do
    depmod "${modules##*/}"
done

useradd --uid 1000 --user-group --no-create-home --shell /bin/bash --password '*' slipway
if getent group docker >/dev/null; then
    usermod --append --groups docker slipway
fi
mkdir -p /var/lib/systemd/linger
touch /var/lib/systemd/linger/slipway

# The agent has set up the disks and the network before systemd starts, and there is no udev.
# Whatever else would run at boot costs time and does nothing for a container host.
rm -f /etc/systemd/system/*.wants/ssh.* /etc/systemd/system/*.wants/e2scrub* \
    /etc/systemd/system/*.wants/dpkg-db-backup.timer /etc/systemd/system/*.wants/sshd-keygen.service \
    /usr/lib/systemd/system-generators/* /usr/lib/systemd/user-generators/* /etc/update-motd.d/*
# Slipway chooses at each boot which of these to start.
rm -f /etc/systemd/system/*.wants/podman* /etc/systemd/system/*.wants/netavark* \
    /etc/systemd/user/*.wants/* /etc/systemd/system/*.wants/docker-registry.service
systemctl mask getty.target ldconfig.service systemd-binfmt.service systemd-firstboot.service \
    systemd-journal-catalog-update.service systemd-machine-id-commit.service systemd-pstore.service \
    systemd-remount-fs.service systemd-sysusers.service systemd-update-done.service \
    modprobe@.service dev-hugepages.mount sys-kernel-config.mount sys-kernel-debug.mount \
    sys-kernel-tracing.mount sys-fs-fuse-connections.mount tmp.mount
ln -sf /usr/lib/systemd/system/multi-user.target /etc/systemd/system/default.target
: >/etc/motd

mkfs.erofs --quiet -b 4096 -T 0 --all-time -U 5119a700-0000-4000-8000-000000000001 "$2" "$1"
