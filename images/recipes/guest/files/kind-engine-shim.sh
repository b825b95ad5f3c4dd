#!/bin/bash
# Stands in for the engine's client when Slipway runs kind, to change how a node is started: at an
# address that it keeps, with ports that the host can forward, and with no limit on its boot's time.
# It also repeats a call of kubectl that a busy API server has left unanswered.
set -euo pipefail
engine=$(PATH=/usr/bin:/usr/local/bin type -P "${0##*/}")
# The network gets the first of these that is free. All but the first lie outside the engines' pools.
prefixes=(172.30 172.16 10.87 10.86)
pins=$HOME/.local/state/slipway/node-addresses

# Prints the number that the node $1 keeps for life.
pinned_number() {
    mkdir -p "${pins%/*}"
    exec 9>>"$pins"
    flock 9
    grep -qxF -- "$1" "$pins" || echo "$1" >&9
    grep -nxF -- "$1" "$pins" | cut -d: -f1
}

create_network() {
    local prefix answer
    for prefix in "${prefixes[@]}"; do
        answer=$("$engine" network create --subnet "$prefix.0.0/16" "$@" 2>&1) && return
        [[ ${answer,,} =~ overlap|already\ used ]] || break
    done
    echo "$answer" >&2
    return 1
}

# Engines hand out addresses from the bottom of the network, so its upper half is for pinned ones.
pin_address() {
    local number prefix subnet subnets
    number=$(pinned_number "$1")
    subnets=$("$engine" network inspect kind | grep -i '"subnet"' | cut -d'"' -f4)
    for prefix in "${prefixes[@]}" ''; do
        [[ $subnets != *"$prefix.0.0/16"* ]] || break
    done
    # The user's own kind may have made the network.
    [[ -n $prefix ]] || return 0
    options+=(--ip "$prefix.$((128 + number / 256)).$((number % 256))")
    for subnet in $subnets; do
        [[ $subnet != *::/64 ]] || options+=(--ip6 "$(printf '%s1:%x' "${subnet%/64}" "$number")")
    done
}

# An address that only the host has becomes one of the loopback, and a label tells the host of it.
publish() {
    local address=$1 port=$2 rest=$3 inside
    case $address in
    0.0.0.0 | 127.* | '[::]' | '[::1]') inside=$address ;;
    \[*) inside='[::1]' ;;
    *) inside=127.${address#*.} ;;
    esac
    [[ $inside == "$address" ]] || options+=(--label "dev.slipway.listen.$inside:$port=$address:$port")
    arguments+=("--publish=$inside:$port:$rest")
}

run_node() {
    local name=$3 word options=() arguments=() is_balancer=false
    pin_address "$name"
    options+=(--volume /etc/slipway/certificates.pem:/etc/ssl/certs/slipway.pem:ro)
    for word in "${@:2}"; do
        if [[ $word =~ ^--publish=(.+):([0-9]+):([0-9]+/[A-Za-z]+)$ ]]; then
            publish "${BASH_REMATCH[@]:1}"
            continue
        fi
        case $word in
        *role=external-load-balancer)
            is_balancer=true
            # Its first process is a shell that ignores every other signal.
            options+=(--stop-signal KILL)
            ;;
        docker.io/envoyproxy/envoy:*) word=${SLIPWAY_BALANCER_IMAGE:-$word} ;;
        esac
        arguments+=("$word")
    done
    "$engine" run "${options[@]}" "${arguments[@]}"
    ! $is_balancer || return 0

    # Ends by itself if the node dies, and kind then reports that.
    exec 8< <(exec "$engine" logs --follow "$name" 2>&1)
    grep -q 'Reached target .*Multi-User System' <&8 || true
    kill $! 2>/dev/null || true
    [[ -z ${SLIPWAY_NODE_SCRIPT:-} ]] || "$engine" exec "$name" sh -ec "$SLIPWAY_NODE_SCRIPT" || true
}

ask_patiently() {
    local input='' answer attempt
    local unanswered='TLS handshake timeout|failed to download openapi|Unable to connect to the server'
    [[ $3 != -i ]] || input=$(cat)
    for attempt in {1..20}; do
        if answer=$("$engine" "$@" <<<"$input" 2>&1); then
            printf '%s' "$answer"
            return
        fi
        [[ $answer =~ $unanswered ]] || break
        sleep "$attempt"
    done
    echo "$answer" >&2
    return 1
}

case "${1:-} ${2:-} ${4:-} ${5:-}" in
"exec --privileged kubectl "* | "exec --privileged "*" kubectl") ask_patiently "$@" ;;
"network create "*) create_network "${@:3}" ;;
"run --name "*) run_node "$@" ;;
*) exec "$engine" "$@" ;;
esac
