#!/usr/bin/sh
# shellcheck shell=dash
# Stands for each iptables command of kube-proxy until the first is called. As in Kubernetes' own
# image, they then become the kind in which the kubelet has left its hint.
mode=nft
if /usr/sbin/iptables-legacy-save -t mangle 2>/dev/null | busybox grep -q KUBE-IPTABLES-HINT; then
    mode=legacy
fi
for name in iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore; do
    busybox ln -s "xtables-$mode-multi" "/usr/sbin/$name.$$"
    busybox mv "/usr/sbin/$name.$$" "/usr/sbin/$name"
done
exec "$0" "$@"
