#!/bin/bash
# Where the proxy of Docker's API, or the shim of the OCI runtime, steps in.

mount_of_a_temporary_directory() {
    local place
    place=$(mktemp -d -p /tmp) && chmod 755 "$place" && echo temporary >"$place/file"
    start -v "$place:/a" --mount "type=bind,source=$place/file,target=/b" image cat /a/file /b && docker wait box && docker logs box
    {
        docker inspect --format '{{.HostConfig.Binds}}{{range .Mounts}}{{println}}{{.Source}}{{end}}' box | grep -o '/[^:]*tmp\.[^:]*' | sort -u
        docker ps --all --no-trunc --format '{{.Mounts}}' | grep -c host_mnt
    } | sed "s|$place|PLACE|"
    docker cp box:/a/file - | tar -xO
    rm -r "$place"
}
volume_of_a_temporary_directory() {
    local place
    place=$(mktemp -d -p /tmp) && echo temporary >"$place/file"
    volume --opt type=none --opt o=bind --opt "device=$place" bound && run -v bound:/a image cat /a/file
    docker volume inspect --format '{{.Options.device}}' bound | sed "s|$place|PLACE|"
    rm -r "$place"
}
missing_source() {
    for source in "$PWD/absent" /tmp/absent-source /opt/absent-source; do
        outcome "bind source path does not exist: $source" -- run --mount "type=bind,source=$source,target=/a" image true
    done
    # Podman makes the directories.
    rmdir /tmp/absent-source /opt/absent-source 2>/dev/null
}
directory_outside_the_home() { outcome -- run -v /usr/share:/a:ro image test -d /a/doc; }
public_files_of_the_host() { run -v /etc/passwd:/a:ro -v /etc/group:/b:ro image cat /a /b | cmp - <(cat /etc/passwd /etc/group) && echo same; }
engine_socket() {
    start -v "$(socket):/engine" image probe get /engine /_ping && docker wait box && docker logs box
    [[ $(docker inspect --format '{{(index .Mounts 0).Source}}' box) == "$(socket)" ]] && echo 'as given'
}
engine_socket_by_its_group() {
    for group in "$(stat -L -c %g "$(socket)")" 4321; do
        run --user 4321:4321 --group-add "$group" -v "$(socket):/engine" image probe get /engine /_ping
    done
}
socket_of_the_host() {
    serve "$PWD/db.sock" host
    start -v "$PWD/db.sock:/db" image probe ask /db && docker wait box && docker logs box
    docker inspect --format '{{(index .Mounts 0).Source}}' box
}
socket_of_the_host_outside_the_home() {
    local place
    place=$(mktemp -d -p /var/tmp) && serve "$place/agent.sock" host
    run --mount "type=bind,source=$place/agent.sock,target=/agent" image probe ask /agent
    rm -r "$place"
}
socket_of_the_host_in_a_mounted_directory() { serve "$PWD/db.sock" host && run -v "$PWD:/w" image probe ask-once /w/db.sock; }
socket_of_a_container() {
    start -v "$PWD:/w" image sh -c 'umask 0; probe greet /w/app.sock container'
    probe ask "$PWD/app.sock" && run -v "$PWD/app.sock:/app" image probe ask /app && stat -c %a app.sock
}
loop_device() {
    truncate -s 8M disk.img && run --device /dev/loop0 image test -b /dev/loop0
    script --privileged -v "$PWD:/w" 'mkdosfs /w/disk.img && losetup -f /w/disk.img && echo attached; losetup -a | cut -d : -f 1 | xargs losetup -d'
}
loop_mount() {
    truncate -s 8M disk.img
    script --privileged -v "$PWD:/w" 'mke2fs -F /w/disk.img >/dev/null && mkdir /m && mount -o loop /w/disk.img /m && echo kept >/m/file &&
        umount -d /m && mount -o loop,ro /w/disk.img /m && cat /m/file && umount -d /m'
}
devices_for_tunnels() { script --cap-add NET_ADMIN --device /dev/net/tun 'exec 3<>/dev/net/tun && ip link add tunnel type wireguard && echo works'; }
ppp_and_vcan() {
    outcome -- script --cap-add NET_ADMIN --device /dev/ppp 'exec 3<>/dev/ppp'
    outcome -- run --cap-add NET_ADMIN image ip link add can type vcan
}
network_file_systems() {
    volume --opt type=nfs --opt o=addr=127.0.0.1,vers=4,soft,timeo=1,retrans=0 --opt device=:/share nfs
    volume --opt type=cifs --opt o=addr=127.0.0.1,vers=3.0 --opt device=//127.0.0.1/share cifs
    for kind in nfs cifs; do outcome 'no such device' 'connection refused' -- run -v "$kind:/a" image true; done
}
exec_with_input_and_status() {
    start image sleep 1d
    echo typed | docker exec --interactive box sh -c 'cat; sleep 1; echo after the end of the input; exit 4'
    echo "status $?"
}
large_output() { run image head -c 20000000 /dev/zero | wc -c; }
reader_that_leaves_early() { start image sh -c 'seq 200000; sleep 1d' && docker logs --follow box | head -n 2 && field State.Status; }
copy_in_and_out() {
    mkdir given && head -c 5000000 /dev/urandom >given/file && ln -s file given/link
    create image true && docker cp --quiet given box:/tmp && docker cp --quiet box:/tmp/given taken && diff -r given taken && readlink taken/link
}
build_and_save() {
    printf 'FROM image\nCOPY file /\nRUN cp /file /built\n' >Dockerfile && echo contents >file
    docker build --quiet --tag built . >/dev/null 2>&1 && docker save --output saved.tar built && docker rmi built >/dev/null
    docker load --quiet --input saved.tar >/dev/null && run built cat /built && docker rmi built >/dev/null
}
events() {
    docker events --since "$(date +%s)" --filter container=watched --format '{{.Action}}' >seen &
    run --name watched image true && until_true grep -E 'destroy|remove' seen && grep -xE 'create|start|die' seen
}
pause_and_wait() {
    start image sleep 1d && docker pause box && field State.Status && docker unpause box && docker kill box && docker wait box
}
requests_on_one_connection() {
    curl --silent --unix-socket "$(socket)" --output /dev/null --output /dev/null --output /dev/null \
        --write-out '%{http_code} %{num_connects}\n' http://engine/{_ping,containers/json,containers/absent/json}
    curl --silent --http1.0 --unix-socket "$(socket)" http://engine/containers/json
}
description_in_chunks() {
    touch .containers
    echo '{"image": "image", "cmd": ["true"]}' | curl --silent --unix-socket "$(socket)" --output /dev/null --write-out '%{http_code}\n' \
        --header 'Content-Type: application/json' --request POST --upload-file - http://engine/containers/create
}
