#!/bin/sh
# Builds the stock guest in the working directory. It is only given a network, a port for docker, and
# a port at which it runs a script. The arguments are its further packages, and so is all in ./debs.
set -eu
PATH=$PATH:/usr/sbin:/sbin
units=root/etc/systemd/system
mkdir -p debs root/etc/modules-load.d $units/docker.socket.d root/etc/systemd/network
printf '[Match]\nName=en*\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' >root/etc/systemd/network/all.network
printf '[Socket]\nListenStream=0.0.0.0:2375\n' >$units/docker.socket.d/port.conf
printf '[Socket]\nListenStream=0.0.0.0:2376\nAccept=yes\n[Install]\nWantedBy=sockets.target\n' >$units/script.socket
printf '[Service]\nStandardInput=socket\nUser=root\nExecStart=sh -e\n' >$units/script@.service
# Ubuntu's kernel has it built in.
echo loop >root/etc/modules-load.d/loop.conf
echo '/dev/vda / ext4 defaults 0 1' >root/etc/fstab

# shellcheck disable=SC2016 # The hook's own argument.
mmdebstrap --quiet --variant=minbase --components=main \
    --include="systemd-sysv udev dbus $*" \
    --customize-hook='copy-in debs /' \
    --customize-hook='chroot "$1" sh -c "apt-get install -qqy \$(find /debs -type f) && rm -r /debs"' \
    --customize-hook='sync-in root/etc /etc' \
    --customize-hook='chroot "$1" systemctl enable systemd-networkd script.socket' \
    trixie root.tar
fakeroot sh -ec 'tar -x -f root.tar -C root; mke2fs -q -t ext4 -d root root.img 8G'
cp root/boot/vmlinuz-* vmlinuz
cp root/boot/initrd.img-* initrd.img
rm -rf debs root root.tar
