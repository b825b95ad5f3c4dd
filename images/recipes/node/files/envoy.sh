#!/bin/bash
# kind starts `envoy` as its load balancer, and later writes the control planes into a file of
# Envoy's. Debian has no Envoy, so this hands them to haproxy.
set -euo pipefail
endpoints=/home/envoy/cds.yaml

servers() {
    awk '$1 == "address:" && NF == 2 { host = $2 }
        $1 == "port_value:" { print "  server", host, host ":" $2 }' "$endpoints"
}

until servers=$(servers) && [[ -n $servers ]]; do sleep 1; done
family=ipv4
! grep -q 'dns_lookup_family: *AUTO' "$endpoints" || family=ipv6
# Docker and Podman name containers by DNS, and nerdctl in the hosts file.
lookup="resolvers engine resolve-prefer $family init-addr none"
! grep -q control-plane2 /etc/hosts || lookup='init-addr libc'

cat >/run/haproxy.cfg <<END
global
  maxconn 10000
  nbthread 1
resolvers engine
  parse-resolv-conf
  hold nx 1h
  hold timeout 1h
  timeout resolve 10s
# haproxy drops the time of a wait in which the date has jumped, as that of a slowed clock keeps
# doing. This check keeps each wait short, so that the other timers still come due.
backend ticks
  server nobody 127.0.0.1:1 check inter 100ms
listen apiservers
  mode tcp
  bind :::6443 v4v6
  timeout connect 30s
  timeout check 60s
  timeout client 4h
  timeout server 4h
  option redispatch
  option httpchk GET /healthz
  default-server check check-ssl verify none inter 10s downinter 2s rise 1 fall 3
  default-server $lookup
$servers
END
exec haproxy -db -f /run/haproxy.cfg
