#!/bin/bash
# Imports the node's images, and gives each the name that this node's kubeadm will ask for.
set -euo pipefail
export CONTAINERD_NAMESPACE=k8s.io

# Left packed: a worker never runs most of them.
ctr --connect-timeout 10m images import --no-unpack /kind/images.tar

kubeadm config images list --kubernetes-version "$(</kind/version)" | while read -r wanted; do
    name=${wanted##*/}
    ctr images tag --force "slipway.local/${name%:*}:node" "$wanted"
done
touch /var/lib/containerd/imported
