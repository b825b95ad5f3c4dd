#!/bin/sh
# Runs in a node whose pod or Service range covers the machine's own network, which $1 names. Pods would
# reach the host from addresses to which the guest has no route.
set -eu
cat >/etc/systemd/system/slipway-host-route.service <<END
[Unit]
Description=The route to Slipway's host
DefaultDependencies=no

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c 'ip route replace $1 via \$\$(ip -4 route show default | cut -d " " -f 3)'
ExecStart=iptables --wait --table nat --insert POSTROUTING --destination $1 --jump MASQUERADE

[Install]
WantedBy=kubelet.service
END
systemctl enable --now slipway-host-route.service
