#!/bin/bash
# Saves or restores the files of a cluster's nodes: a node's writable layer, and its volume at /var.
#     save DIRECTORY RECORDS CLIENT [NODE PID VOLUME]...
#     restore DIRECTORY RECORDS
# RECORDS is where the agent notes what it has installed in each node.
set -euo pipefail
shopt -s inherit_errexit
action=$1 saved=$2 records=$3
mkdir -p "${saved%/*}"
# An interrupted save goes on in the background.
exec 9>"${saved%/*}/.lock"
flock 9

mirror() {
    rsync --archive --hard-links --acls --xattrs --sparse --numeric-ids --one-file-system --modify-window=-1 --delete "$@"
}

# A node keeps its images and logs. etcd's .tmp file is only space that it has reserved.
mirror_volume() {
    mirror --exclude=/lib/containerd --exclude=/log --exclude='/lib/etcd/member/wal/*.tmp' "$@"
}

writable_layer() {
    local root
    root=$(grep -m1 -E '^(\S+ ){4}/ ' "/proc/$1/mountinfo")
    if [[ ! $root =~ ,upperdir=(/[^,]+) || ! -d ${BASH_REMATCH[1]} ]]; then
        echo "the engine does not keep the nodes on overlayfs; remove storage-driver from its settings" >&2
        exit 1
    fi
    echo "${BASH_REMATCH[1]}"
}

save() {
    local new=$saved.new node layer
    client=$1 nodes=()
    shift
    rm -rf "$new"
    trap 'rm -rf "$saved.new"' EXIT
    while (($#)); do
        nodes+=("$1")
        layer=$(writable_layer "$2")
        mkdir -p "$new/$1" "$records/$1"
        ln -s "$layer" "$new/$1/layer-place"
        ln -s "$3" "$new/$1/volume-place"
        shift 3
    done
    trap '"$client" unpause "${nodes[@]}" >/dev/null 2>&1 || :; rm -rf "$saved.new"' EXIT
    "$client" pause "${nodes[@]}" >/dev/null
    for node in "${nodes[@]}"; do
        mirror "$new/$node/layer-place/" "$new/$node/layer"
        mirror_volume "$new/$node/volume-place/" "$new/$node/volume"
        mirror "$records/$node/" "$new/$node/records"
    done
    "$client" unpause "${nodes[@]}" >/dev/null
    trap 'rm -rf "$saved.new"' EXIT
    sync --file-system "$new"
    mkdir -p "$saved"
    mv --exchange --no-target-directory "$new" "$saved"
    sync "${saved%/*}"
}

# The nodes are stopped. etcd's files may change without a new size, so times are compared exactly.
restore() {
    local node
    for node in "$saved"/*; do
        mirror "$node/layer/" "$node/layer-place/"
        mirror_volume "$node/volume/" "$node/volume-place/"
        mirror "$node/records/" "$records/${node##*/}"
    done
    sync --file-system "$saved"
}

case $action in
save) save "${@:4}" ;;
restore) restore ;;
esac
