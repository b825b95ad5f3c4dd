#!/bin/bash
# PID 1 of a node, until it becomes systemd.
set -euo pipefail

# Given a command, as kind gives one to the load balancer, the image is not a node.
(($# == 1)) || exec "${@:2}"

if [[ ! -f /sys/fs/cgroup/cgroup.controllers ]]; then
    echo "This node image needs cgroup v2. Run it in a Slipway machine." >&2
    exit 1
fi

in_user_namespace() {
    local count
    read -r _ _ count </proc/self/uid_map
    [[ $count != 4294967295 ]]
}

if in_user_namespace; then
    # Only real root may lower an OOM score.
    sed -i 's/restrict_oom_score_adj = false/restrict_oom_score_adj = true/' /etc/containerd/config.toml
else
    # A read-only /sys tells systemd that the devices are not its own.
    mount -o remount,ro /sys
fi
mount --make-rshared /

[[ -s /etc/machine-id ]] || tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

for name in HTTP_PROXY HTTPS_PROXY NO_PROXY; do
    printf '%s=%s\n' "$name" "${!name:-}"
done >/run/proxy.env
mkdir -p /run/systemd/system/containerd.service.d
printf '[Service]\nEnvironmentFile=/run/proxy.env\n' >/run/systemd/system/containerd.service.d/proxy.conf

# Docker's resolver listens on this node's loopback, which pods cannot reach. Give them the
# gateway's address in its place, and send what they ask of that address to the resolver.
cp /etc/resolv.conf /run/pod-resolv.conf
if grep -q '^nameserver 127\.0\.0\.11$' /etc/resolv.conf; then
    read -r _ _ gateway _ < <(ip -4 route show default)
    echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
    iptables -t nat -S DOCKER_OUTPUT | while read -r rule; do
        [[ $rule =~ -p\ (tcp|udp).*--to-destination\ ([0-9.:]+) ]] || continue
        for chain in PREROUTING OUTPUT; do
            iptables -t nat -A "$chain" -d "$gateway" -p "${BASH_REMATCH[1]}" --dport 53 \
                -j DNAT --to-destination "${BASH_REMATCH[2]}"
        done
    done
    sed -i "s/127\.0\.0\.11/$gateway/" /run/pod-resolv.conf
fi
if [[ -v KIND_DNS_SEARCH ]]; then
    sed -i '/^search /d' /run/pod-resolv.conf
    [[ -z $KIND_DNS_SEARCH ]] || echo "search $KIND_DNS_SEARCH" >>/run/pod-resolv.conf
fi

exec "$@"
