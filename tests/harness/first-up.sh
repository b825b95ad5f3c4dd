#!/bin/sh
# shellcheck shell=dash
# Runs in an emulated host, as an unprivileged user: from a release archive and nothing else to
# a container, and then through each device. $1 is the processor that /work/foreign-busybox is for.
set -eu

started=$(date +%s)
expect() {
    if [ "$2" != "$3" ]; then
        printf 'FAILED: %s\nwanted: %s\nfound: %s\n' "$1" "$2" "$3"
        slipway logs | tail -n 30
        exit 1
    fi
    echo "ok after $(($(date +%s) - started)) s: $1"
}

eventually() {
    for _ in $(seq 300); do
        ! "$@" 2>/dev/null || return 0
        sleep 1
    done
    echo "never succeeded: $*" >&2
    return 1
}

system=$(cat /system)
home_file_system=$(awk -v home="$HOME" '$2 == home { print $3 }' /proc/mounts)
[ "$system" = zfs ] ||
    expect "no glibc, bash or systemd" "" "$(find /usr -name 'ld-linux*' -o -name bash -o -name 'systemd*')"
case $system in
bare)
    expect "cgroup v1" cgroup "$(awk '$3 ~ /^cgroup/ { print $3 }' /proc/mounts | uniq)"
    expect "a home without attributes" ramfs "$home_file_system"
    ;;
alpine)
    expect "OpenRC's cgroups" 0::/openrc.sshd "$(cat /proc/self/cgroup)"
    expect "4,096 descriptors, and no io_uring" "4096 1" "$(ulimit -Hn) $(cat /proc/sys/kernel/io_uring_disabled)"
    ;;
zfs) expect "a home on ZFS" zfs "$home_file_system" ;;
esac
expect "no root" "tester kvm" "$(id -Gn)"

tar -x -z -f /work/release.tar.gz
mv slipway-*/slipway /work/bin
httpd -p 8080 -h /work/mirror
echo "mirrors: {debian: 'http://server.test:8080'}" >slipway.yaml
slipway allow
[ "$system" != alpine ] || expect "doctor names musl" 1 "$(slipway doctor | grep -c '^  - glibc-resolver')"
[ "$system" != zfs ] || expect "doctor names ZFS" 1 "$(slipway doctor | grep -c '^  - .* is on ZFS')"
expect "doctor names the cgroups" 1 "$(slipway doctor | grep -c -m 1 '^  - \(cgroup-v2\|delegation\)')"
# ramfs does not tell where a file's holes are, so a save reads the whole disk.
slipway up --cpus 2 --memory 5GiB --disk 2GiB
expect "docker answers" "slipway overlayfs 2" "$(docker info -f '{{.Name}} {{.Driver}} {{.NCPU}}')"
expect "on KVM" 1 "$(slipway status --json | grep -c '"backend": "kvm"')"
docker import /work/busybox.tar busybox
expect "a container runs" hello "$(docker run --rm busybox echo hello)"
expect "the guest keeps the contract" "" "$(slipway doctor --guest | grep -v -e '^ok' -e '^The guest has all')"

if [ "$(uname -m)" = aarch64 ]; then
    expect "the guest has SVE" sve "$(slipway ssh -- grep -m 1 -ow sve /proc/cpuinfo)"
    expect "and a PMU" 1 "$(slipway ssh -- ls /sys/bus/event_source/devices | grep -c pmuv3)"
fi

slipway down --suspend
slipway up
expect "both CPUs go on" "0 1" "$(slipway ssh -- sh -c 'taskset 1 echo -n "0 "; taskset 2 echo 1')"

# One CPU is faster on a host that has one.
slipway restart --cpus 1
expect "it has powered off" 1 "$(grep -c 'reboot: Power down' .local/share/slipway/machines/default/console.log.old)"
expect "it booted with the right date" "$(date -u +%F)" "$(slipway ssh -- date -u -r /proc/1 +%F)"
cp /work/foreign-busybox busybox
expect "another processor's program runs" "$1" "$(slipway ssh -- "$PWD/busybox" uname -m)"

echo served >/work/mirror/page
docker run -d -p 127.0.0.1:8000:80 -v "$PWD/shared:/srv" --stop-signal KILL busybox sh -c \
    'cd /srv; busybox wget http://server.test:8080/page; busybox chown 9 page; exec busybox httpd -f'
expect "names, the network, a share and a port" served "$(eventually wget -qO- http://127.0.0.1:8000/page)"
expect "an owner that only the guest sees" "9 1000" "$(slipway ssh -- stat -c %u "$PWD/shared/page") $(stat -c %u shared/page)"

if [ "$system" = alpine ]; then
    mkdir many
    # shellcheck disable=SC2016 # Perl expands these.
    slipway ssh -- sudo prlimit --nofile=30000 perl -e '
        open $all[$_], ">", "many/$_" or die $! for 0 .. 19999; syswrite $_, "x" or die $! for @all'
    expect "20,000 open files" 20000 "$(find many -size 1c | wc -l)"
fi

slipway ssh -- sudo systemctl reboot || :
eventually grep -q 'Restarting system' .local/share/slipway/machines/default/console.log.old
slipway up
expect "it reboots, and keeps its data" busybox "$(docker images --format '{{.Repository}}')"

boot=$(slipway ssh -- cat /proc/sys/kernel/random/boot_id)
slipway snapshot save
docker rmi -f busybox
slipway snapshot restore
expect "a snapshot has the memory" "$boot" "$(slipway ssh -- cat /proc/sys/kernel/random/boot_id)"
expect "and the disk" hello "$(docker run --rm --network none busybox echo hello)"
expect "and new random numbers" 1 "$(slipway ssh -- sudo dmesg | grep -c 'reseeded due to virtual machine fork')"

# A VMM that refuses the memory must cost neither the running machine, nor the suspended one.
machine=.local/share/slipway/machines/default
mv $machine/snapshots/latest/memory memory
expect "a restore is refused" 1 "$(slipway snapshot restore 2>&1 | grep -c -e --cold)"
slipway down --suspend
mv $machine/suspended/memory memory
expect "a resume is refused" 1 "$(slipway up 2>&1 | grep -c 'cannot be resumed')"
mv memory $machine/suspended/memory
slipway up
expect "and neither loses anything" "$boot" "$(slipway ssh -- cat /proc/sys/kernel/random/boot_id)"
slipway delete --force

slipway doctor --selftest --cpus 1 --disk 2GiB >report || :
cat report
expect "the self-test passes whole" 7 "$(grep -c '^ok  ' report)"
expect "nothing is left" "" "$(pidof slipway slipway-vmm || :)"
