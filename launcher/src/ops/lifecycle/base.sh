#!/bin/bash
# The steps in the guest while its disk becomes a base layer: ACTION DATA_DISK.
set -euo pipefail
state=/run/slipway-base
cd "$2"

case $1 in
begin) mkdir -p $state && touch $state/began ;;
check)
    # The engine's own directories are checked through its API.
    written=$(find . -xdev \( -path ./var/lib/docker -o -path ./var/lib/containerd -o -name containers \) -prune \
        -o -type f -newer $state/began ! -name 'image-origins.json*' -print -quit)
    [[ -z $written ]]
    ;;
hide-identity)
    # Docker, containerd and BuildKit each make a new ID if they start without one.
    find var/lib/docker var/lib/containerd -maxdepth 2 \( -name engine-id -o -name uuid -o -name workerid \) |
        tar --create --remove-files --file $state/identity.tar --files-from -
    ;;
restore-identity) tar --extract --file $state/identity.tar ;;
esac
