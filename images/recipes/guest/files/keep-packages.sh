#!/bin/bash
# Makes what dpkg changes outlast the boot. The agent lays `next` over the system disk at the next one.
set -euo pipefail
store=/.slipway/data/packages
changes=/.slipway/changes
state=/run/slipway/packages
# apt's sources and keys are written before dpkg runs.
of_apt=(etc/apt usr/share/keyrings var/lib/apt)

keep() {
    if [[ -e $state/withheld ]]; then
        echo "Slipway: this boot is without your packages, and keeps no change to them. Restart the machine." >&2
        return
    fi
    cd $changes
    { find . -cnewer $state/began -print0; find "${of_apt[@]/#/./}" -print0 2>/dev/null || :; } >>$state/paths
    rm -rf $store/unfinished
    mkdir -p $store/{unfinished,next}/root
    # `current` is mounted, and so must not change.
    [[ ! -d $store/current ]] || cp -al $store/current/root $store/unfinished
    cp /etc/slipway/system-disk $store/unfinished
    sort -zu $state/paths | rsync --archive --hard-links --xattrs --filter='-x trusted.*' --force \
        --from0 --files-from=- --ignore-missing-args --link-dest=$store/next/root . $store/unfinished/root
    sync --file-system $store
    mv --exchange --no-target-directory $store/unfinished $store/next
    sync $store
    rm -rf $store/unfinished
}

reinstall() {
    local names=() file name
    cd $store/outdated/root
    for file in "${of_apt[@]::2}"; do
        [[ ! -d $file ]] || rsync --archive --no-devices --ignore-existing "$file/" "/$file"
    done
    apt-get update --error-on=any
    for file in var/lib/dpkg/info/*.md5sums; do
        [[ -f $file ]] || continue
        name=$(basename "$file" .md5sums)
        if apt-cache show "$name" &>/dev/null; then names+=("$name"); else echo "No source has $name." >&2; fi
    done
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-upgrade --no-install-recommends "${names[@]}"
    rm -r $store/outdated
}

case $1 in
before) mkdir -p $state && touch --date='1 second ago' $state/began ;;
after) keep ;;
reinstall) reinstall ;;
esac
