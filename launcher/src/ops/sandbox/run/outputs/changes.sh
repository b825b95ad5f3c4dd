#!/bin/bash
# Reports what a run has changed in its working copy: ACTION PATH UPPER, where UPPER is the overlay's upper directory.
set -euo pipefail
path=$2
[[ ! -e $path ]] || path=$(realpath "$path")

case $1 in
list)
    # Three lists, each ended by an empty record. A path follows the letter of its type in the second,
    # and its time of change in the third.
    printf '%s\0\0' "$path"
    [[ ! -e $path && ! -L $path ]] || find "$path" -ignore_readdir_race -printf '%y%P\0'
    printf '\0'
    cd "$3"
    find . -ignore_readdir_race -mindepth 1 -printf '%C@ %P\0'
    printf '\0'
    # An attribute marks each renamed directory, and the guest has no getfattr. Status 1 means that one is being written.
    find . -ignore_readdir_race -type d -print0 |
        { tar --create --xattrs --xattrs-include=trusted.overlay.redirect --no-recursion --null --files-from - || (($? == 1)); }
    ;;
pack)
    # The input names the entries of a directory that are wanted.
    pack=(tar --create --transform 's|^[^/]*|item|S' --no-recursion)
    if [[ -d $path ]]; then
        "${pack[@]}" --directory "$path" --null --files-from -
    else
        "${pack[@]}" --directory "${path%/*}/" -- "${path##*/}"
    fi
    ;;
esac
