#!/bin/sh
# Runs in a node. Installs the agent, which is on standard input, as the kubelet's image service.
set -eu
program=/usr/local/libexec/slipway-agent
socket=/run/slipway-images.sock
settings=/var/lib/kubelet/config.yaml
units=/etc/systemd/system

# Before Kubernetes 1.31 the kubelet sends a socket's path as HTTP/2's authority, which the service must refuse.
if grep -qE '^v1\.([12]?[0-9]|30)\.' /kind/version; then
    cat >/dev/null
    exit 0
fi

mkdir -p "${program%/*}" "$units/kubelet.service.d"
cat >"$program.new"
chmod 755 "$program.new"
sync "$program.new"
mv "$program.new" "$program"

cat >"$units/slipway-images.socket" <<END
[Unit]
Description=The kubelet's image service
DefaultDependencies=no

[Socket]
ListenStream=$socket
SocketMode=0600
END
cat >"$units/slipway-images.service" <<END
[Unit]
Description=The kubelet's image service
DefaultDependencies=no
Requires=slipway-images.socket
After=slipway-images.socket
StartLimitIntervalSec=0

[Service]
ExecStart=$program node-images
StandardInput=socket
StandardOutput=journal
END
sync "$units/slipway-images.socket" "$units/slipway-images.service"
# kubeadm writes the kubelet's settings later, and may write them again.
cat >"$units/kubelet.service.d/slipway-images.conf" <<END
[Unit]
Wants=slipway-images.socket slipway-images.service
After=slipway-images.socket

[Service]
ExecStartPre=/bin/sh -c 'grep -q ^imageServiceEndpoint: $settings || echo "imageServiceEndpoint: unix://$socket" >>$settings'
END
sync "$units/kubelet.service.d/slipway-images.conf"

systemctl daemon-reload
# In a new node the kubelet does not run yet.
[ -e "$settings" ] || exit 0
systemctl try-restart slipway-images.service
grep -q ^imageServiceEndpoint: "$settings" || systemctl try-restart kubelet.service
