#!/bin/bash
# Moves files in the guest: ACTION ROOT PATH [NAME], where ROOT is a volume's directory, or /.
set -euo pipefail
root=$(realpath "$2") name=${4:-}
root=${root%/}

fail() {
    echo "$1" >&2
    exit 1
}

# A container may have left a link that leads to the host's files.
check() {
    [[ $(realpath --canonicalize-missing "$1")/ == "$root"/* ]] || fail "the path leads out of the volume"
}

# Gives each file in the directory $1 the owner of its counterpart in $2, or else that of its parent.
# All of $1 starts out with the owner $3.
match_owners() {
    local -A owners=([.]=$3)
    local record entry parent
    while IFS= read -r -d '' record; do
        entry=${record#* }
        parent=${entry%/*}
        owners[$entry]=${record%% *}
        [[ ${owners[$entry]} == "${owners[$parent]}" ]] || chown -hR "${owners[$entry]}" "$1/$entry"
    done < <(cd "$1" && find . -mindepth 1 -print0 | (cd "$2" && xargs -0r stat --printf '%u:%g %n\0' 2>/dev/null))
}

path=$root/$3
check "$path"
path=$(realpath --canonicalize-missing "$path")
[[ $1 == put || -e $path ]] || fail "there is no such path"
keep=(--numeric-owner --xattrs --xattrs-include='*' --xattrs-exclude='trusted.*')

case $1 in
list)
    [[ -d $path ]] && depth=1 || depth=0
    find "$path" -mindepth "$depth" -maxdepth "$depth" -printf '%M %U %G %s %f\0'
    ;;
get) tar --create --directory "${path%/*}/" --transform 's|^[^/]*|item|S' -- "${path##*/}" ;;
put)
    if [[ -d $path || $3 == */ ]]; then
        path=$path/$name
        check "$path"
    fi
    nearest=$path missing=
    until [[ -e $nearest ]]; do
        missing=$nearest
        nearest=$(dirname "$nearest")
    done
    owner=$(stat --dereference --format %u:%g "$nearest")
    mkdir -p "${path%/*}/"
    [[ ! -d $missing ]] || chown -hR "$owner" "$missing"
    # It is unpacked beside its place, so that a broken stream replaces nothing.
    scratch=$(mktemp -d "${root:-/var/tmp}/.slipway-XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    tar --extract --no-same-owner --directory "$scratch"
    chown -hR "$owner" "$scratch/item"
    [[ -d $scratch/item && ! -L $scratch/item ]] && slash=/ || slash=
    [[ -z $slash || ! -d $path ]] || match_owners "$scratch/item" "$path" "$owner"
    rsync --archive --ignore-times --no-perms "$scratch/item$slash" "$path"
    ;;
export)
    # A container that starts meanwhile is not paused, and a write changes some file's ctime.
    fingerprint() { find "$root" -printf '%C@ %i\n' | cksum; }
    before=$(fingerprint)
    tar --create --sparse "${keep[@]}" --directory "$root" . | if [[ $name == gzip ]]; then gzip; else cat; fi ||
        has_failed=yes
    [[ $(fingerprint) == "$before" ]] || fail "it was written meanwhile; stop the containers that use it, and try again"
    [[ -z ${has_failed-} ]]
    ;;
import)
    [[ -z $(ls -A "$root") ]] || fail "it is not empty; remove it, or name a new one"
    gzip -dcf | tar --extract --same-permissions --same-owner "${keep[@]}" --directory "$root" ||
        { find "$root" -mindepth 1 -delete && fail "the file must be a tar archive, plain or gzipped"; }
    ;;
esac
