#!/bin/bash
# Imports the node's images, and gives each the name that this node will ask for.
set -euo pipefail
export CONTAINERD_NAMESPACE=k8s.io

# kind restarts containerd when it has patched its settings.
ctr() {
    local attempt
    for attempt in 1 2 3 4; do
        command ctr --connect-timeout 10m "$@" && return
        sleep "$attempt"
    done
    return 1
}

# Unpacked now: later, the pods that wait for an image would leave no CPU to unpack it.
ctr images import --local /kind/every-node.tar
[[ $HOSTNAME != *control-plane* ]] || ctr images import --local /kind/control-plane.tar

present=$(ctr images list --quiet)
{
    kubeadm config images list --kubernetes-version "$(</kind/version)"
    awk -F '"' '/sandbox_image/ { print $2 }' /etc/containerd/config.toml
} | while read -r wanted; do
    name=${wanted##*/}
    imported=slipway.local/${name%:*}:node
    [[ $present != *"$imported"* || $imported == "$wanted" ]] || ctr images tag --local --force "$imported" "$wanted"
done
touch /var/lib/containerd/imported
