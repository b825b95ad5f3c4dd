#!/bin/bash
# Each flag of `docker run`.
# shellcheck disable=SC2016 # The containers expand their own variables.

add_host() { script --add-host db.test:192.0.2.7 --add-host six.test:2001:db8::7 'grep test /etc/hosts | sort'; }
annotation() { create --annotation team=shop image true && field HostConfig.Annotations.team; }
attach() { script --attach stderr 'echo out; echo err >&2' 2>&1 | grep -x 'out\|err'; }
blkio_weight() { script --blkio-weight 300 'cat /sys/fs/cgroup/io.weight' 2>&1 | tail -n 1; }
blkio_weight_device() { create --blkio-weight-device /dev/loop0:200 image true 2>/dev/null && field HostConfig.BlkioWeightDevice; }
cap_add() { script --cap-add NET_ADMIN 'ip link add extra type dummy && grep CapEff /proc/1/status'; }
cap_drop() { script --cap-drop ALL 'grep CapEff /proc/1/status; chown 1 /tmp'; }
cgroup_parent() { script --cgroup-parent shop.slice --cgroupns host 'cut -d / -f 2 /proc/1/cgroup'; }
cgroupns_private() { script --cgroupns private 'cat /proc/1/cgroup'; }
cgroupns_host() { script --cgroupns host 'cut -d / -f 2 /proc/1/cgroup'; }
cidfile() { start --cidfile id image true && [[ \"$(<id)\" == "$(field Id)" ]] && echo same; }
cpu_count_and_percent() { outcome -- run --cpu-count 1 --cpu-percent 50 image true; }
cpu_period_and_quota() { script --cpu-period 50000 --cpu-quota 40000 'cat /sys/fs/cgroup/cpu.max'; }
cpu_real_time() { outcome real-time -- run --cpu-rt-period 1000000 --cpu-rt-runtime 900000 image true; }
cpu_shares() { script --cpu-shares 512 'cat /sys/fs/cgroup/cpu.weight'; }
cpus() { script --cpus 0.9 'cat /sys/fs/cgroup/cpu.max'; }
cpuset() { script --cpuset-cpus 0 --cpuset-mems 0 'nproc; cat /sys/fs/cgroup/cpuset.mems'; }
detach() { start image sleep 1d && field State.Status; }
detach_keys() { outcome 'invalid' -- run --interactive --detach-keys nonsense image true; }
device() { script --device /dev/fuse:/dev/renamed:r 'stat -c "%t:%T" /dev/renamed'; }
device_cgroup_rule() { script --cap-add MKNOD --device-cgroup-rule 'c 10:229 rwm' 'mknod /dev/made c 10 229 && exec 3<>/dev/made && echo opened'; }
device_bytes() {
    start --device-read-bps /dev/loop0:1mb --device-write-bps /dev/loop0:2mb image cat /sys/fs/cgroup/io.max
    docker wait box && docker logs box && field HostConfig.BlkioDeviceWriteBps
}
device_operations() {
    start --device-read-iops /dev/loop0:10 --device-write-iops /dev/loop0:20 image cat /sys/fs/cgroup/io.max
    docker wait box && docker logs box && field HostConfig.BlkioDeviceWriteIOps
}
disable_content_trust() { run --disable-content-trust image echo runs; }
dns() { script --dns 192.0.2.53 --dns-option ndots:3 --dns-search shop.test 'grep "^[a-z]" /etc/resolv.conf | sort'; }
domainname() { script --hostname web --domainname shop.test 'cat /proc/sys/kernel/domainname'; }
entrypoint() { run --entrypoint echo image one two; }
environment() { PASSED=on script --env 'TEXT=a b=c' --env PASSED --env HOSTNAME=fixed 'env | sort'; }
env_file() { printf 'A=1\r\n# comment\nB=two words\n' >vars && script --env-file vars 'echo "$A,$B"'; }
expose() { start --expose 80-81 image sleep 1d && field NetworkSettings.Ports; }
gpus() { outcome 'could not select device driver' -- run --gpus all image true; }
group_add() { run --user ada --group-add staff --group-add 777 image id; }
healthy() {
    start --health-cmd 'echo fine' --health-interval 1s --health-timeout 60s image sleep 1d
    until_true is State.Health.Status '"healthy"'
    docker inspect --format '{{(index .State.Health.Log 0).Output}}' box
}
unhealthy() {
    start --health-cmd false --health-interval 1s --health-retries 1 --health-start-period 1ms --health-start-interval 1s image sleep 1d &&
        until_true is State.Health.Status '"unhealthy"' && field State.Health.Status
}
no_healthcheck() { create --no-healthcheck image true && field Config.Healthcheck.Test; }
help_text() { docker run --help | grep -c '^Usage'; }
host_name() { script --hostname web 'hostname; cat /etc/hostname'; }
init() { script --init '[ $$ != 1 ] && kill -TERM $$'; echo "status $?"; }
interactive() { head -c 3000000 /dev/zero | run --interactive image wc -c; }
io_limits() { outcome 'not supported' 'does not support' -- run --io-maxbandwidth 1m --io-maxiops 9 image true; }
ip_address() { network --subnet 10.77.0.0/24 net && script --network net --ip 10.77.0.9 'ip -o -4 address show eth0 | grep -o "10[^ ]*/24"'; }
ip6_address() { network --ipv6 --subnet fd00:77::/64 net && script --network net --ip6 fd00:77::9 'ip -o -6 address show eth0 | grep -o "fd00[^ ]*"'; }
ipc_of_a_container() { start --ipc shareable image sh -c 'echo shared >/dev/shm/file; sleep 1d' && script --ipc container:box 'until cat /dev/shm/file 2>/dev/null; do sleep 1; done'; }
ipc_none() { script --ipc none 'grep -c /dev/shm /proc/mounts'; }
isolation() { outcome 'invalid isolation' -- run --isolation hyperv image true; }
kernel_memory() { outcome -- run --kernel-memory 64m image true; }
label() { echo from=file >labels && create --label 'say=a "b"' --label-file labels image true && field Config.Labels; }
link_by_name() { start image probe greet 0.0.0.0:80 linked && run --link box:other image probe ask other:80; }
link_local_ip() { network net && script --network net --link-local-ip 169.254.7.7 'ip -o -4 address | grep -o "169[^ ]*"'; }
log_driver_none() { start --log-driver none image echo lost && outcome 'does not support reading' -- docker logs box; }
log_driver_local() { start --log-driver local --log-opt max-size=1m image echo kept && docker wait box && docker logs box; }
log_defaults() { create image true && field HostConfig.LogConfig; }
mac_address() { run --mac-address 02:00:00:00:00:07 image cat /sys/class/net/eth0/address; }
memory() { script --memory 64m --memory-reservation 32m --memory-swap 96m 'cd /sys/fs/cgroup; cat memory.max memory.low memory.swap.max'; }
memory_runs_out() {
    start --memory 16m --memory-swap 16m image sh -c 'exec dd if=/dev/zero of=/dev/null bs=64M count=1'
    docker wait box
}
memory_swappiness() { outcome discarded -- run --memory 64m --memory-swappiness 0 image true; }
mount_bind() { echo given >file && script --mount "type=bind,source=$PWD,target=/w,readonly" 'cat /w/file; touch /w/new'; }
mount_tmpfs() { script --mount type=tmpfs,target=/t,tmpfs-size=1m,tmpfs-mode=700 'stat -c %a /t; df -k /t | awk "END {print \$2}"'; }
mount_volume_subpath() {
    volume data && script --volume data:/d 'mkdir /d/inner; echo deep >/d/inner/file'
    run --mount source=data,target=/d,volume-subpath=inner image cat /d/file
}
name_in_use() { create image true && outcome 'already in use' -- run --name box image true; }
network_none() { script --network none 'ip -o link | wc -l'; }
network_of_a_container() { start image probe greet 127.0.0.1:80 near && run --network container:box image probe ask 127.0.0.1:80; }
network_alias() { network net && start --network net --network-alias db image probe greet 0.0.0.0:80 aliased && run --network net image probe ask db:80; }
network_mtu() { run image cat /sys/class/net/eth0/mtu; }
oom_kill_disable() { outcome discarded -- run --memory 64m --oom-kill-disable image true; }
oom_score_adj() { run --oom-score-adj 500 image cat /proc/self/oom_score_adj && run image cat /proc/self/oom_score_adj; }
pid_of_the_host() { run --pid host image cat /proc/1/comm; }
pid_of_a_container() { start image sleep 1d && run --pid container:box image cat /proc/1/comm; }
pids_limit() { run --pids-limit 50 image cat /sys/fs/cgroup/pids.max; }
platform() { outcome -- run --pull never --platform "linux/$(docker version --format '{{.Server.Arch}}')" image true; }
privileged() { script --privileged 'grep CapEff /proc/1/status; mount -t tmpfs none /tmp && echo mounted'; }
publish() { start --publish 7080:80 image probe greet 0.0.0.0:80 hello && probe ask 127.0.0.1:7080 && docker port box; }
publish_all() { start --publish-all --expose 80 image probe greet 0.0.0.0:80 hello && probe ask "127.0.0.1:$(port_of 80)"; }
pull_never() { outcome 'no such image' 'not known' -- run --quiet --pull never absent true; }
read_only() { script --read-only 'touch /file; touch /dev/shm/file && echo written'; }
restart_on_failure() { start --restart on-failure:1 image false && until_true is RestartCount 1 && until_true is State.Status '"exited"' && field RestartCount; }
removal() { script --rm --name gone 'exit 7'; echo "status $?" && outcome 'no such' -- docker inspect gone; }
runtime() { outcome runtime -- run --runtime absent image true; }
security_no_new_privileges() { script --security-opt no-new-privileges 'grep -E "NoNewPrivs|Seccomp:" /proc/1/status'; }
security_seccomp_profile() {
    echo '{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}' >profile.json
    run --security-opt seccomp=profile.json image mkdir /new
}
shm_size() { script --shm-size 128m 'df -k /dev/shm | awk "END {print \$2}"'; }
sig_proxy() {
    docker run --rm --sig-proxy image sh -c 'trap "echo caught; exit 3" USR1; echo ready; while sleep 1; do :; done' >said &
    until_true grep -q ready said
    kill -USR1 $! && wait $!
    echo "status $?" && cat said
}
stop_signal() {
    start --stop-signal USR2 image sh -c 'trap "exit 5" USR2; echo ready; while sleep 1; do :; done'
    until_true sh -c 'docker logs box | grep ready' && docker stop box && field State.ExitCode
}
stop_timeout() { start --stop-signal TERM --stop-timeout 1 image sleep 1d && docker stop box && field State.ExitCode; }
storage_opt() { outcome -- run --storage-opt size=1G image true; }
kernel_variable() { run --sysctl net.core.somaxconn=777 image cat /proc/sys/net/core/somaxconn; }
default_kernel_variables() { script 'cd /proc/sys/net/ipv4; cat ip_local_port_range ip_unprivileged_port_start ping_group_range'; }
tmpfs() { script --tmpfs /t:noexec,size=1m 'cp /bin/busybox /t/true 2>/dev/null; grep " /t " /proc/mounts | grep -o "noexec\|size=[0-9]*k"'; }
terminal() { script --tty 'tty; echo "$TERM"'; }
limits() { script --ulimit nofile=100:200 --ulimit core=0 'ulimit -n; ulimit -Hn; ulimit -c'; }
default_limits() { script 'ulimit -n; ulimit -Hn; ulimit -l; umask'; }
user() { run --user ada image id && script --user 4321:8765 'id; echo "$HOME"'; }
userns() { run --userns host image cat /proc/self/uid_map; }
uts() { [[ $(run --uts host image hostname) == "$(docker info --format '{{.Name}}')" ]] && echo same; }
volume_bind() { script --volume "$PWD/made:/w" 'echo written >/w/file' && cat made/file; }
volume_file() { echo before >file && script --volume "$PWD/file:/file" 'echo after >>/file' && cat file; }
volume_takes_the_images_files() { volume data && run --volume data:/etc image true && run --volume data:/d image grep ada /d/passwd; }
volume_driver() { outcome -- run --volume-driver local --volume /anonymous image true; }
volumes_from() { echo passed >file && create --volume "$PWD:/w" image true && run --volumes-from box:ro image cat /w/file; }
workdir() { run --workdir /made/here image pwd; }
missing_program() { outcome 'not found' -- run image absent; }
