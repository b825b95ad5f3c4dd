#!/bin/bash
# Imports the node's images, and gives each the name that this node's kubeadm will ask for.
set -euo pipefail
export CONTAINERD_NAMESPACE=k8s.io

import() {
    # Unpacked now: later, the pods that wait for an image would leave no CPU to unpack it.
    ctr --connect-timeout 10m images import "/kind/$1.tar"
}

import every-node
[[ $HOSTNAME != *control-plane* ]] || import control-plane

present=$(ctr images list --quiet)
kubeadm config images list --kubernetes-version "$(</kind/version)" | while read -r wanted; do
    name=${wanted##*/}
    own=slipway.local/${name%:*}:node
    [[ $present != *"$own"* ]] || ctr images tag --force "$own" "$wanted"
done
touch /var/lib/containerd/imported
