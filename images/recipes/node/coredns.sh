#!/usr/bin/sh
# shellcheck shell=dash
# Called as `/coredns -conf FILE`. kubeadm's file tunes the cache with `disable`, which this CoreDNS
# predates, so drop those lines. The pod's root is read-only.
busybox grep -v '^ *disable ' "$2" >/dev/shm/Corefile
exec /usr/bin/coredns -conf /dev/shm/Corefile
