#!/bin/bash
# Pauses the containers that can write a volume, until its input ends: CLIENT VOLUME LOCK.
set -euo pipefail
client=$1 volume=$2
paused=()

unpause() {
    for container in "${paused[@]}"; do
        "$client" unpause "$container" &>/dev/null || true
    done
}

running_users() {
    "$client" ps --quiet --filter "volume=$volume" --filter status=running
}

# The reader of the output may be gone, which must not prevent the unpausing.
trap '' PIPE
trap unpause EXIT
# Without the lock, one export could unpause a container that another needs paused.
exec 9>"$3"
flock 9

containers=$(running_users)
for container in $containers; do
    format='{{range .Mounts}}{{if .RW}},{{.Name}},{{end}}{{end}}'
    if writable=$("$client" container inspect --format "$format" "$container"); then
        [[ $writable == *",$volume,"* ]] || continue
    fi
    if "$client" pause "$container" >/dev/null; then
        paused+=("$container")
    else
        # A container that has ended meanwhile is no failure.
        still_running=$(running_users)
        [[ $still_running != *"$container"* ]] || exit 1
    fi
done
echo paused
read -r _ || true
