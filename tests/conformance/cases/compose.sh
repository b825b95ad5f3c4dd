#!/bin/bash
# Each key of the Compose specification, at the top of a file and in a service.
# shellcheck disable=SC2016 # The containers expand their own variables.

annotations_and_labels() {
    echo from=file >labels
    project <<<$'annotations: {team: shop}\nlabel_file: [labels]\nlabels: {tier: web}\ncontainer_name: box\ncommand: echo'
    compose create && field HostConfig.Annotations.team && field Config.Labels.tier && field Config.Labels.from
}
attach() {
    project <<<$'attach: false\ncommand: echo unseen\n---\n  other: {image: image, command: sh -c "sleep 3; echo seen"}'
    compose up 2>&1 | grep -ow 'unseen\|seen'
}
blkio_config() { project <<<'blkio_config: {device_read_bps: [{path: /dev/loop0, rate: 1mb}]}' && in_app 'cat /sys/fs/cgroup/io.max'; }
build() {
    printf 'FROM image\nARG WORD\nCOPY file /\nRUN echo $WORD >>/file\n' >Dockerfile && echo copied >file
    project <<<$'---\n  made:\n    build: {context: ., args: {WORD: built}}\n    command: cat /file'
    docker compose build >/dev/null 2>&1 && compose run --rm --no-TTY made && docker rmi shop-made >/dev/null
}
capabilities() { project <<<$'cap_drop: [ALL]\ncap_add: [CHOWN]' && in_app 'grep CapEff /proc/1/status'; }
cgroup() { project <<<$'cgroup: host\ncgroup_parent: shop.slice' && in_app 'cut -d / -f 2 /proc/1/cgroup'; }
command_and_entrypoint() { project <<<$'entrypoint: [echo, first]\ncommand: second "and third"' && compose run --rm --no-TTY app; }
configs_and_secrets() {
    echo 'of a file' >file
    project <<<$'configs: [settings]\nsecrets: [key, token]\n---\nconfigs: {settings: {content: inline}}\nsecrets: {key: {file: file}, token: {environment: TOKEN}}'
    TOKEN=variable in_app 'cat /settings; echo; cat /run/secrets/key /run/secrets/token'
}
processor_limits() { project <<<$'cpu_period: 50000\ncpu_quota: 40000\ncpu_shares: 512\ncpuset: "0"' && in_app 'cd /sys/fs/cgroup; cat cpu.max cpu.weight; nproc'; }
processors() { project <<<'cpus: 0.9' && in_app 'cat /sys/fs/cgroup/cpu.max'; }
real_time() { project <<<$'cpu_rt_period: 1000000\ncpu_rt_runtime: 900000' && outcome real-time -- in_app true; }
keys_for_windows() {
    project <<<$'cpu_count: 1\ncpu_percent: 50\nisolation: default\ncredential_spec: {file: none.json}' && outcome -- in_app true
}
depends_on_a_healthy_service() {
    project <<<$'depends_on: {db: {condition: service_healthy}}\n---\n  db:\n    image: image\n    command: probe greet 0.0.0.0:80 db\n    healthcheck: {test: [CMD, "true"], interval: 1s}'
    in_app 'probe ask db:80'
}
deploy() {
    project <<<$'command: sleep 1d\ndeploy: {replicas: 2, resources: {limits: {memory: 64m}}}' && compose up --detach
    docker ps --format '{{.Names}}' | sort && field HostConfig.Memory shop-app-2
}
scale_with_picked_ports() {
    project <<<$'command: probe greet 0.0.0.0:80 hello\nscale: 2\nports: [80]' && compose up --detach
    for index in 1 2; do probe ask "127.0.0.1:$(compose port --index $index app 80 | sed 's/.*://')"; done
}
develop() {
    mkdir source && printf 'FROM image\n' >Dockerfile
    project <<<$'profiles: [never]\n---\n  made:\n    build: .\n    command: sleep 1d\n    develop: {watch: [{action: sync, path: source, target: /tmp/source}]}'
    docker compose watch >said 2>&1 &
    until_true grep -i 'watch enabled' said
    until_true sh -c 'echo edited >source/file; sleep 1; docker exec shop-made-1 cat /tmp/source/file'
    docker exec shop-made-1 cat /tmp/source/file
}
devices() { project <<<$'devices: [/dev/fuse]\ndevice_cgroup_rules: ["c 10:200 rwm"]' && in_app 'stat -c %t:%T /dev/fuse'; }
dns() { project <<<$'network_mode: bridge\ndns: [192.0.2.53]\ndns_opt: [ndots:3]\ndns_search: [shop.test]' && in_app 'grep "^[a-z]" /etc/resolv.conf | sort'; }
host_and_domain_name() { project <<<$'hostname: web\ndomainname: shop.test' && in_app 'hostname; cat /proc/sys/kernel/domainname'; }
environment() {
    echo A=file >vars && echo FROM_DOT=dot >.env
    project <<<$'env_file: [vars]\nenvironment: {B: "${FROM_DOT}"}' && in_app 'echo "$A $B"'
}
expose() { project <<<$'expose: [80]\ncontainer_name: box\ncommand: echo' && compose create && field Config.ExposedPorts; }
extends_and_include() {
    echo 'services: {base: {image: image, environment: {A: extended}}}' >base.yaml && echo 'services: {included: {image: image}}' >more.yaml
    project <<<$'extends: {file: base.yaml, service: base}\n---\nversion: "3"\ninclude: [more.yaml]'
    in_app 'echo $A' 2>/dev/null && compose config --services 2>/dev/null | sort
}
external_links() {
    start image probe greet 0.0.0.0:80 outside
    project <<<$'network_mode: bridge\nexternal_links: [box:other]' && in_app 'probe ask other:80'
}
extra_hosts() {
    serve 0.0.0.0:7080 host
    project <<<'extra_hosts: ["host.docker.internal:host-gateway"]' && in_app 'probe ask host.docker.internal:7080'
}
gpus() { project <<<'gpus: [{count: 1}]' && outcome 'device driver' 'not allowed' -- in_app true; }
user_and_groups() { project <<<$'user: ada\ngroup_add: [staff]\nuserns_mode: host\nworking_dir: /tmp' && in_app 'id; pwd'; }
init() { project <<<'init: true' && in_app '[ $$ != 1 ] && echo has an init'; }
namespaces_of_a_service() {
    project <<<$'ipc: service:db\npid: service:db\nnetwork_mode: service:db\n---\n  db: {image: image, ipc: shareable, command: probe greet 127.0.0.1:80 near}'
    in_app 'cat /proc/1/comm; probe ask 127.0.0.1:80'
}
links() { project <<<$'links: [db:other]\n---\n  db: {image: image, command: probe greet 0.0.0.0:80 db}' && in_app 'probe ask other:80'; }
logging() {
    project <<<$'command: echo kept\nlogging: {driver: json-file, options: {max-size: 1m}}' && compose up >/dev/null 2>&1
    compose logs --no-log-prefix
}
memory() {
    project <<<$'mem_limit: 64m\nmem_reservation: 32m\nmemswap_limit: 96m\nmem_swappiness: 10\noom_kill_disable: false\noom_score_adj: 500'
    in_app 'cd /sys/fs/cgroup; cat memory.max memory.low memory.swap.max /proc/self/oom_score_adj' 2>/dev/null
}
networks() {
    project <<<$'mac_address: 02:00:00:00:00:07\nnetworks: {front: {ipv4_address: 10.77.0.9}}\n---\nnetworks: {front: {ipam: {config: [{subnet: 10.77.0.0/24}]}}}'
    in_app 'grep -c 02:00:00:00:00:07 /sys/class/net/eth0/address; ip -o -4 address show eth0 | grep -o "10[^ ]*/24"'
}
pids_limit() { project <<<'pids_limit: 50' && in_app 'cat /sys/fs/cgroup/pids.max'; }
platform_and_pull_policy() {
    project <<<"platform: linux/$(docker version --format '{{.Server.Arch}}')"$'\npull_policy: never' && in_app 'echo runs'
}
ports() {
    project <<<$'command: probe name-clients 0.0.0.0:80\nports: ["7080:80", {target: 80, published: 7081, protocol: udp}]' && compose up --detach
    probe ask "$LAN:7080" && probe ask "udp:$LAN:7081"
    compose down && probe ask-once 127.0.0.1:7080
}
unchanged_project_is_not_recreated() {
    project <<<$'command: sleep 1d\nports: ["7000-7015:80-95"]\nvolumes: ["/tmp:/t"]' && compose up --detach
    local first
    first=$(compose ps --quiet) && compose up --detach && [[ $(compose ps --quiet) == "$first" ]] && echo kept
}
privileged() { project <<<'privileged: true' && in_app 'grep CapEff /proc/1/status'; }
profiles() { project <<<'profiles: [debug]' && compose config --services && compose --profile debug config --services; }
read_only_with_tmpfs() { project <<<$'read_only: true\ntmpfs: [/t]\nshm_size: 1m' && in_app 'touch /t/file /file; df -k /dev/shm | awk "END {print \$2}"'; }
restart() {
    project <<<$'command: "false"\nrestart: on-failure:1\ncontainer_name: box' && compose up --detach
    until_true is RestartCount 1 && field HostConfig.RestartPolicy
}
runtime() { project <<<'runtime: absent' && outcome runtime -- in_app true; }
security_opt() { project <<<'security_opt: [no-new-privileges]' && in_app 'grep NoNewPrivs /proc/1/status'; }
terminal() { project <<<$'tty: true\nstdin_open: true\ncommand: tty' && compose up >/dev/null 2>&1 && compose logs --no-log-prefix; }
stopping() {
    project <<<$'command: sleep 1d\nstop_signal: SIGUSR1\nstop_grace_period: 1s\ncontainer_name: box'
    compose up --detach && compose stop && field State.ExitCode
}
# Compose 2.26 accepts these keys, and does not act on them yet.
hooks() {
    project <<<$'command: sleep 1d\nvolumes: [".:/w"]\npost_start: [{command: touch /w/started}]\npre_stop: [{command: touch /w/stopping}]'
    outcome 'not allowed' -- compose up --detach && compose stop 2>/dev/null
    echo st*
}
storage_opt() { project <<<'storage_opt: {size: 1G}' && outcome -- in_app true; }
kernel_variables_and_limits() {
    project <<<$'sysctls: {net.core.somaxconn: 777}\nulimits: {nofile: {soft: 100, hard: 200}}' && in_app 'cat /proc/sys/net/core/somaxconn; ulimit -n'
}
uts() { project <<<'uts: host' && [[ $(in_app hostname) == "$(docker info --format '{{.Name}}')" ]] && echo same; }
volumes() {
    echo bound >file
    project <<<$'volumes: ["./file:/file:ro", "data:/d", {type: bind, source: made, target: /m, bind: {create_host_path: true}}]\n---\nvolumes: {data: {}}'
    in_app 'cp /file /d/; cp /file /m/' && in_app 'cat /d/file' && cat made/file
}
volumes_from() {
    echo passed >file
    project <<<$'volumes_from: [db:ro]\n---\n  db: {image: image, command: sleep 1d, volumes: [".:/w"]}' && in_app 'cat /w/file'
}
