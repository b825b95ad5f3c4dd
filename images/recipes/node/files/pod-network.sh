#!/bin/bash
# Gives this node's pods addresses, and routes to the pods of every other node.
set -euo pipefail
export KUBECONFIG=/etc/kubernetes/kubelet.conf

# Asking is costly on a slow host, and it may never succeed if the cluster brings its own network.
delay=3
# The kubelet has a certificate of its own once the API server has answered it.
until [[ -e /var/lib/kubelet/pki/kubelet-client-current.pem ]]; do sleep 2; done
until subnets=$(kubectl get configmap -n kube-system slipway-pod-network -o 'jsonpath={.data.podSubnet}'); do
    sleep "$delay"
    delay=$((delay < 30 ? delay + 1 : delay))
done

family() {
    if [[ $1 == *:* ]]; then echo 6; else echo 4; fi
}

# Adds a rule for the subnet $1 to the table $2, unless it is there.
add_rule() {
    local tables=iptables
    [[ $(family "$1") == 4 ]] || tables=ip6tables
    $tables -w -t "$2" -C "${@:3}" 2>/dev/null || $tables -w -t "$2" -A "${@:3}"
}

for subnet in ${subnets//,/ }; do
    add_rule "$subnet" nat POSTROUTING -s "$subnet" ! -d "$subnet" -j MASQUERADE
done
# Until kube-proxy has claimed them, a Service's packets would leave for the host's network.
services=$(awk '$1 == "serviceSubnet:" { gsub(/[",]/, " ", $2); print $2 }' /kind/kubeadm.conf)
for subnet in $services; do
    add_rule "$subnet" filter FORWARD -d "$subnet" -j DROP
done

configure_own_pods() {
    local range ranges='' routes='' default
    for range in "$@"; do
        default=0.0.0.0/0
        [[ $(family "$range") == 4 ]] || default=::/0
        ranges+="[{\"subnet\": \"$range\"}],"
        routes+="{\"dst\": \"$default\"},"
    done
    mkdir -p /etc/cni/net.d
    # In the same directory: containerd reloads on a rename there, but not when a file only appears.
    cat >/etc/cni/net.d/slipway.new <<END
{"cniVersion": "0.4.0", "name": "slipway", "plugins": [
  {"type": "ptp", "mtu": $(</sys/class/net/eth0/mtu), "ipam": {"type": "host-local",
    "dataDir": "/run/pod-addresses", "ranges": [${ranges%,}], "routes": [${routes%,}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
    mv /etc/cni/net.d/slipway.new /etc/cni/net.d/10-slipway.conflist
}

declare -A known
kubectl get nodes --watch -o 'jsonpath={.metadata.name};{.spec.podCIDRs[*]};{.status.addresses[?(@.type=="InternalIP")].address}{"\n"}' |
    while IFS=';' read -r name ranges addresses; do
        [[ -n $ranges && ${known[$name]:-} != "$ranges$addresses" ]] || continue
        known[$name]=$ranges$addresses
        read -ra ranges <<<"$ranges"
        if [[ $name == "$HOSTNAME" ]]; then
            configure_own_pods "${ranges[@]}"
            continue
        fi
        for range in "${ranges[@]}"; do
            for address in $addresses; do
                [[ $(family "$range") != "$(family "$address")" ]] || ip route replace "$range" via "$address"
            done
        done
    done
