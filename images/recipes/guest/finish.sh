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

# The agent has set up the kernel, the disks and the network before systemd starts, and there is no
# udev. Whatever else would run at boot costs time and does nothing for a container host; tmpfiles
# would also make and remove files in /home and /tmp, which may be the host's. D-Bus and logind
# start when they are first asked. Slipway chooses at each boot which engine's units to add.
rm -rf /etc/systemd/system/*.wants /etc/systemd/user/*.wants /usr/lib/systemd/system-generators/* \
    /usr/lib/systemd/user-generators/* /etc/update-motd.d/*
find /usr/lib/systemd/system/*.target.wants -type l ! -name dbus.socket ! -name 'systemd-journald*' -delete
systemctl mask modprobe@.service tmp.mount
ln -sf /usr/lib/systemd/system/multi-user.target /etc/systemd/system/default.target
: >/etc/motd

mkfs.erofs --quiet -b 4096 -T 0 --all-time -U 5119a700-0000-4000-8000-000000000001 "$2" "$1"
