#!/bin/bash
# Runs cases, and prints what each has observed: run.sh [GROUP[/CASE]...]. The reference and Slipway's host
# both run this. It removes every container, network and volume of the engine that `docker` points to.
# It needs `busybox` and `slipway-probe` on the path, and in LAN an address of the host besides the loopback.
set -u
suite=$(cd "$(dirname "$0")" && pwd)

import_image() {
    local root library
    root=$(mktemp -d)
    mkdir -p "$root"/{bin,etc,tmp}
    chmod 755 "$root"
    chmod 1777 "$root/tmp"
    cp "$(command -v busybox)" "$root/bin/busybox"
    busybox --list | grep -vx busybox | xargs -I{} ln -s busybox "$root/bin/{}"
    cp "$(command -v slipway-probe)" "$root/bin/probe"
    for library in $(ldd "$root/bin/probe" | grep -o '/[^ ]*'); do
        install -D "$library" "$root$library"
    done
    printf 'root:x:0:0::/root:/bin/sh\nada:x:1234:1234::/home/ada:/bin/sh\n' >"$root/etc/passwd"
    printf 'root:x:0:\nada:x:1234:\nstaff:x:50:\n' >"$root/etc/group"
    tar -c --owner 0 --group 0 -C "$root" . | docker import --change 'STOPSIGNAL KILL' - image >/dev/null
    rm -rf "$root"
}

remove_leftovers() {
    # Podman may fail to remove a container that a client still follows.
    for _ in 1 2 3; do
        docker ps --all --quiet | xargs --no-run-if-empty docker rm --force --volumes && break
    done
    [[ ! -e $1/.networks ]] || docker network prune --force
    [[ ! -e $1/.volumes ]] || docker volume ls --quiet | xargs --no-run-if-empty docker volume rm
}

run_case() {
    local work
    work=$(mktemp -d "$HOME/case-XXXXXX")
    chmod 755 "$work"
    echo "### $1/$2"
    # shellcheck disable=SC2016 # The inner shell expands them.
    (cd "$work" && timeout --kill-after 5 150 bash -c '. "$0/helpers.sh"; . "$0/cases/$1.sh"; "$2"' "$suite" "$1" "$2") \
        </dev/null >"$work.out" 2>&1
    sed -E "s|$work|WORK|g; s|\\b$LAN\\b|LAN|g; s/\\b[0-9a-f]{64}\\b/ID/g; s/\\b[0-9a-f]{12}\\b/ID/g; s/[[:space:]]+$//; \$a\\" "$work.out"
    [[ ! -e $work/.containers ]] || remove_leftovers "$work" >/dev/null 2>&1
    rm -rf "$work" "$work.out" 2>/dev/null
}

import_image
for choice in "$@"; do
    group=${choice%/*}
    mapfile -t names < <(sed -n 's/^\([a-z0-9_]*\)() {.*/\1/p' "$suite/cases/$group.sh")
    for name in "${names[@]}"; do
        [[ $choice != "$group" && $choice != "$group/$name" ]] || run_case "$group" "$name"
    done
done
