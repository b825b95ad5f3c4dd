#!/bin/bash
# Forwarded ports, and the ways between a container and the host.

both_families() {
    start -p 7080:80 image probe greet 0.0.0.0:80 hello
    probe ask 127.0.0.1:7080 && probe ask-once '[::1]:7080' && probe ask-once "$LAN:7080"
}
only_the_loopback() {
    start -p 127.0.0.1:7080:80 image probe greet 0.0.0.0:80 hello
    probe ask 127.0.0.1:7080 && probe ask-once "$LAN:7080" && probe ask-once 127.0.0.2:7080
}
only_an_address_of_the_host() {
    start -p "$LAN:7080:80" image probe greet 0.0.0.0:80 hello
    probe ask "$LAN:7080" && probe ask-once 127.0.0.1:7080
    docker port box && field HostConfig.PortBindings && field Config.Labels
}
address_of_a_client() {
    network --subnet 10.77.0.0/24 net && start --network net -p 7080:80 -p 7080:80/udp image probe name-clients 0.0.0.0:80
    for protocol in '' udp:; do probe ask "${protocol}127.0.0.1:7080" && probe ask "$protocol$LAN:7080"; done
}
address_of_a_client_of_a_range() {
    network --subnet 10.77.0.0/24 net && start --network net -p 7000-7015:80-95 image probe name-clients 0.0.0.0:95
    probe ask 127.0.0.1:7015 && probe ask "$LAN:7015"
}
picked_port_that_the_host_holds() {
    start --name first -p 127.0.0.1::80 image sleep 1d
    local port step
    port=$(docker port first 80 | sed 's/.*://')
    for step in 1 2 3; do serve "127.0.0.1:$((port + step))" 'another program'; done
    start -p 127.0.0.1::80 image probe greet 0.0.0.0:80 container
    probe ask "127.0.0.1:$(port_of 80)"
    docker ps --filter name=box --format '{{.Ports}}' | sed "s/$(port_of 80)/PORT/"
    field HostConfig.PortBindings | sed "s/$(port_of 80)/PORT/"
}
first_free_port_of_a_range() {
    serve 127.0.0.1:7070 'another program'
    start -p 127.0.0.1:7070-7071:80 image probe greet 0.0.0.0:80 container && port_of 80 && probe ask 127.0.0.1:7071
}
fixed_port_that_the_host_holds() {
    serve 127.0.0.1:7080 'another program'
    outcome -- start -p 127.0.0.1:7080:80 image sleep 1d && field State.Status
}
port_of_another_container() { start -p 7080:80 image sleep 1d && outcome 'already' -- run -p 7080:80 image true; }
port_is_free_after_a_stop() {
    start -p 7080:80 image probe greet 0.0.0.0:80 hello && probe ask 127.0.0.1:7080
    docker stop box && probe ask-once 127.0.0.1:7080
    docker start box && probe ask 127.0.0.1:7080
}
burst_of_datagrams() {
    start -p 127.0.0.1:7080:80/udp image probe count-datagrams 0.0.0.0:80
    probe ask udp:127.0.0.1:7080
    for size in 9 9; do probe burst 127.0.0.1:7080 100 $size; done
    probe burst 127.0.0.1:7080 1 9000
}
range_is_shown() {
    start -p 127.0.0.1:7000-7015:80-95 image sleep 1d
    docker port box | sort | sed -n '1p; $p; $='
    docker inspect --format '{{len .HostConfig.PortBindings}} {{len .NetworkSettings.Ports}}' box
    docker ps --format '{{.Ports}}'
}
range_through_the_mounted_socket() {
    start -p 127.0.0.1:7000-7015:80-95 image sleep 1d
    for path in box/json json; do
        run -v "$(socket):/engine" image probe get /engine "/v1.41/containers/$path" | grep -oE '"(Host|Public)Port":"?70' | wc -l
    done
}
range_from_another_container() {
    network --subnet 10.77.0.0/24 net && start --network net -p 7000-7015:80-95 image probe greet 0.0.0.0:95 hello
    probe ask 127.0.0.1:7015 && run --network net image probe ask-once 10.77.0.1:7015
}
range_from_another_network_until_it_stops() {
    network --subnet 10.77.0.0/24 net
    start --network net -p 7000-7015:80-95/udp -p 7000-7015:80-95 image probe name-clients 0.0.0.0:90
    probe ask 127.0.0.1:7010 && network --subnet 10.78.0.0/24 other
    run --network other image sh -c 'probe ask-once 10.78.0.1:7010; probe ask-once udp:10.78.0.1:7010'
    run --network host image probe ask-once 10.77.0.1:7010
    docker stop box && run --network other image probe ask-once 10.78.0.1:7010
}
range_from_an_internal_network() {
    network --internal --subnet 10.78.0.0/24 inner && start -p 7000-7015:80-95 image probe greet 0.0.0.0:90 hello
    probe ask 127.0.0.1:7010 && run --network inner image probe ask-once 10.78.0.1:7010 | grep -c hello
}
range_over_a_server_on_the_hosts_network() {
    start --network host image probe greet 0.0.0.0:7005 first && probe ask 127.0.0.1:7005
    outcome 'already in use' -- run -p 7000-7015:80-95 image true
}
server_on_the_hosts_network() {
    start --network host image probe name-clients 0.0.0.0:7080
    probe ask 127.0.0.1:7080 && probe ask udp:127.0.0.1:7080
}
server_on_the_hosts_network_from_the_lan() {
    start --network host image probe name-clients 0.0.0.0:7080
    probe ask 127.0.0.1:7080 && probe ask-once "$LAN:7080"
}
server_on_the_hosts_loopback_at_a_high_port() {
    start --network host image probe name-clients 127.0.0.1:51820
    probe ask 127.0.0.1:51820 && probe ask udp:127.0.0.1:51820
}
server_of_both_families_on_the_hosts_network() {
    start --network host image probe name-clients '[::]:7080'
    for address in 127.0.0.1 '[::1]' udp:127.0.0.1 'udp:[::1]'; do probe ask "$address:7080"; done
}
client_on_the_hosts_network() {
    serve 127.0.0.1:7080 host
    script --network host 'probe ask-once 127.0.0.1:7080; probe ask-once 127.0.0.1:7081'
}
log_driver_dials_the_host() {
    serve 127.0.0.1:7514 ''
    run --log-driver syslog --log-opt syslog-address=tcp://127.0.0.1:7514 image echo logged-line && until_true grep logged-line heard
}
pull_dials_the_host() {
    serve 127.0.0.1:7500 'no registry'
    docker pull 127.0.0.1:7500/none >/dev/null 2>&1 &
    until_true grep 'a client' heard
}
host_gateway() {
    serve 0.0.0.0:7080 host
    script --add-host the-host:host-gateway 'grep the-host /etc/hosts | sed "s/[0-9][0-9]*/N/g"; probe ask the-host:7080'
}
host_gateway_to_a_published_port() {
    start -p 7080:80 image probe greet 0.0.0.0:80 hello && run --add-host the-host:host-gateway image probe ask the-host:7080
}
host_gateway_to_the_loopback() {
    serve 127.0.0.1:7080 host && run --add-host the-host:host-gateway image probe ask-once the-host:7080
}
network_that_covers_the_machines() {
    serve 0.0.0.0:7080 host && network --subnet 192.168.0.0/16 wide
    run --network wide --add-host the-host:host-gateway image probe ask the-host:7080
}
joining_a_network_that_covers_the_machines() {
    serve 0.0.0.0:7080 host && start --add-host the-host:host-gateway image sleep 1d
    network --subnet 192.168.0.0/16 wide && docker network connect wide box && docker exec box probe ask the-host:7080
}
network_that_is_the_machines() { outcome -- network --subnet 192.168.211.0/24 same; }
internal_network() {
    serve 0.0.0.0:7080 host && network --internal closed
    run --network closed image probe ask-once "$LAN:7080"
}
