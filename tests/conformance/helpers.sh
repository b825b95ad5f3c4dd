#!/bin/bash
# What the cases share. Each case runs in an empty directory of its own, and the one image is `image`.

trap 'jobs -p | xargs --no-run-if-empty kill 2>/dev/null' EXIT

run() { docker run --rm "$@"; }

# Runs the script of the last argument in a container with the flags before it.
script() { run "${@:1:$#-1}" image sh -c "${*: -1}"; }

# Starts the container `box`, unless the flags name another.
start() {
    touch .containers
    docker run --detach --name box "$@" >/dev/null
}

create() {
    touch .containers
    docker create --name box "$@" >/dev/null
}

network() {
    touch .containers .networks
    docker network create "$@" >/dev/null
}

volume() {
    touch .containers .volumes
    docker volume create "$@" >/dev/null
}

field() { docker inspect --format "{{json .$1}}" "${2:-box}"; }

# Prints a command's exit status, and the first of the words before `--` that its output has.
outcome() {
    local words=() said status word
    while [[ $1 != -- ]]; do words+=("$1") && shift; done
    said=$("${@:2}" 2>&1)
    status=$?
    for word in "${words[@]}"; do
        [[ ${said,,} != *"${word,,}"* ]] || { echo "status $status: $word" && return; }
    done
    echo "status $status"
}

until_true() {
    for _ in {1..150}; do
        ! "$@" >/dev/null 2>&1 || return 0
        sleep 0.4
    done
    echo "never true: $*"
}

is() { [[ $(field "$1" "${3:-box}") == "$2" ]]; }

# The host's number of a port of `box`.
port_of() { docker port box "$1" | sed -n '1s/.*://p'; }

probe() { slipway-probe "$@"; }

# Starts a server on the host, which tells each client the text.
serve() {
    slipway-probe greet "$@" >>heard &
    until_true grep -qF "listens at $1" heard
}

socket() {
    local url=${DOCKER_HOST:-$(docker context inspect --format '{{.Endpoints.docker.Host}}')}
    echo "${url#unix://}"
}

# Writes compose.yaml. Standard input has the keys of the service `app`, and after a line `---` the rest of the file.
project() {
    touch .containers .networks .volumes
    {
        printf 'name: shop\nservices:\n  app:\n    image: image\n'
        sed '0,/^---$/s/^/    /; /^ *---$/d'
    } >compose.yaml
}

compose() { docker compose --progress quiet "$@"; }

# Runs a script in a container of `app`.
in_app() { compose run --rm --no-TTY app sh -c "$1"; }
