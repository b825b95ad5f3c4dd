#!/usr/bin/sh
# shellcheck shell=dash
# kubeadm writes flags for etcd 3.6, and Debian has 3.5, where two of them are still experimental.
for argument in "$@"; do
    shift
    case $argument in
    --feature-gates=InitialCorruptCheck=*) argument=--experimental-initial-corrupt-check=${argument##*=} ;;
    --watch-progress-notify-interval=*) argument=--experimental-${argument#--} ;;
    esac
    set -- "$@" "$argument"
done
exec /usr/bin/etcd "$@"
