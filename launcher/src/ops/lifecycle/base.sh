#!/bin/bash
# The steps in the guest while its disk becomes a base layer: ACTION DATA_DISK.
set -euo pipefail
state=/run/slipway-base
cd "$2"

case $1 in
check)
    # The supervisor watches the engine's clients. The other ways in are SSH and the local registry.
    [[ $(systemctl show --property NAccepted --value slipway-ssh.socket) == 0 ]]
    written=$(find var/lib/docker-registry ! -type d -print -quit)
    [[ -z $written ]]
    ;;
hide-identity)
    # Docker, containerd and BuildKit each make a new ID if they start without one.
    mkdir -p $state
    find var/lib/docker var/lib/containerd -maxdepth 2 \( -name engine-id -o -name uuid -o -name workerid \) |
        tar --create --remove-files --file $state/identity.tar --files-from -
    ;;
restore-identity) tar --extract --file $state/identity.tar ;;
esac
