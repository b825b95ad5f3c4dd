#!/usr/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the emulated host: runs /command as an unprivileged user, and reports its exit code.
/usr/bin/busybox --install -s /usr/bin
export PATH=/work/bin:/usr/bin HOME=/work/home TMPDIR=/work/tmp USER=tester TERM=dumb
mkdir -p /etc /proc /sys /work /small /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts
mount -t devpts devpts /dev/pts
stty -onlcr
echo 3 >/proc/sys/kernel/printk
for module in /modules/*.ko; do
    insmod "$module"
done
[ ! -e /dev/vda ] || mount -t ext4 /dev/vda /work
mkdir -p "$HOME" "$TMPDIR" /var/tmp
chmod 1777 /var/tmp
case $(cat /system) in
bare)
    mount -t ramfs home "$HOME"
    mount -t tmpfs cgroups /sys/fs/cgroup
    for controller in cpu pids; do
        mkdir /sys/fs/cgroup/$controller
        mount -t cgroup -o $controller $controller /sys/fs/cgroup/$controller
    done
    ;;
alpine)
    mkdir -p /run /etc/runlevels/sysinit
    touch /etc/fstab /etc/insserv.conf
    ln -s /etc/init.d/cgroups /etc/runlevels/sysinit
    /usr/sbin/openrc sysinit
    # OpenRC gives each service a cgroup of root's, and a login stays in that of sshd.
    mkdir /sys/fs/cgroup/openrc.sshd
    echo $$ >/sys/fs/cgroup/openrc.sshd/cgroup.procs
    # Only Debian's build of OpenRC has needed glibc.
    rm -r /usr/lib/*-linux-gnu /usr/lib64/*
    touch /etc/alpine-release
    echo 1 >/proc/sys/kernel/io_uring_disabled
    ulimit -Sn 1024
    ulimit -Hn 4096
    ;;
zfs)
    truncate -s 16G /work/pool
    /usr/sbin/zpool create -m "$HOME" home /work/pool
    ;;
esac
chown -R 1000:1000 /work

printf 'root:x:0:0::/:/bin/sh\ntester:x:1000:1000::%s:/bin/sh\n' "$HOME" >/etc/passwd
printf 'root:x:0:\nkvm:x:36:tester\ntester:x:1000:\n' >/etc/group
chgrp kvm /dev/kvm
chmod 660 /dev/kvm

# There is no network card. What tests take for another machine is an address of this one.
ip link set lo up
ip address add 192.0.2.10/32 dev lo
ip address add 2001:db8::10/128 dev lo
printf '%s\n' '127.0.0.1 localhost' '192.0.2.10 server.test' '2001:db8::10 six.test' '2001:db8::11 unrouted.test' >/etc/hosts
touch /etc/resolv.conf
chown tester /etc/hosts /etc/resolv.conf
echo 53 >/proc/sys/net/ipv4/ip_unprivileged_port_start
echo '1000 1000' >/proc/sys/net/ipv4/ping_group_range
mount -t tmpfs -o size=8m,mode=1777 small /small
export SLIPWAY_TEST_KIT=/work SLIPWAY_TEST_SERVER=server.test SLIPWAY_TEST_SMALL_DISK=/small

cd "$HOME" || exit
setsid -c su -p tester -c '. /command'
echo "emulated-host: exit $?"
poweroff -f
