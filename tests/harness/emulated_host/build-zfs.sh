#!/bin/sh
# Builds ZFS's modules into the directory $1, with the compiler and sources of the packages after it.
# It runs as root in a user and a mount namespace of its own.
set -eu
output=$1
shift
root=$output/root
mkdir "$root"
for package in "$@"; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --no-same-owner -C "$root"
done
ln -s mawk "$root/usr/bin/awk"
mount --rbind /dev "$root/dev"
# shellcheck disable=SC2016 # The inner shell expands these.
env -i PATH=/usr/bin:/usr/sbin chroot "$root" sh -ec '
    cd /usr/src/zfs-*
    headers=$(echo /usr/src/linux-headers-*-cloud-amd64)
    # Debugging information would double the time.
    sed -i /DEBUG_INFO/d "$headers/include/config/auto.conf"
    ./configure --quiet --with-config=kernel --with-linux="${headers%cloud-amd64}common" --with-linux-obj="$headers"
    make --silent --jobs "$(nproc)" -C module' >&2
umount --lazy "$root/dev"
mv "$root"/usr/src/zfs-*/module/*.ko "$output"
rm -rf --one-file-system "$root"
