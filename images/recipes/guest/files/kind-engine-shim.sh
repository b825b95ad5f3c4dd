#!/bin/bash
# Stands in for the engine's client when Slipway runs kind, to cure two things that kind cannot:
# nodes that come back from a restart with other addresses, and its fixed wait for a node to boot.
set -euo pipefail
engine=/usr/bin/${0##*/}
# The engine hands out the upper half of the network; the lower half is for pinned addresses.
prefix=172.30
pins=${XDG_STATE_HOME:-$HOME/.local/state}/slipway/node-addresses

# Prints the number that the node $1 keeps for life.
pinned_number() {
    mkdir -p "${pins%/*}"
    exec 9>>"$pins"
    flock 9
    grep -qxF -- "$1" "$pins" || echo "$1" >&9
    grep -nxF -- "$1" "$pins" | cut -d: -f1
}

run_node() {
    local name=$3 number subnet subnets pin=()
    number=$(($(pinned_number "$name") + 1))
    subnets=$("$engine" network inspect kind | grep -i '"subnet"' | cut -d'"' -f4)
    if [[ $subnets == *"$prefix.0.0/16"* ]]; then
        pin=(--ip "$prefix.$((number / 256)).$((number % 256))")
        for subnet in $subnets; do
            [[ $subnet != *::/64 ]] || pin+=(--ip6 "$(printf '%s1:%x' "${subnet%/64}" "$number")")
        done
    fi
    "$engine" run "${pin[@]}" "${@:2}"
    [[ $* != *role=external-load-balancer* ]] || return 0

    # Ends by itself if the node dies, and kind then reports that.
    exec 8< <(exec "$engine" logs --follow "$name" 2>&1)
    grep -q 'Reached target .*Multi-User System' <&8 || true
    kill $! 2>/dev/null || true
}

case "${1:-} ${2:-}" in
"network create") exec "$engine" network create --subnet "$prefix.0.0/16" --ip-range "$prefix.128.0/17" "${@:3}" ;;
"run --name") run_node "$@" ;;
*) exec "$engine" "$@" ;;
esac
