#!/bin/bash
# Runs tests that build.sh has built: run.sh SUITE [PACKAGE/TEST...]. The reference and Slipway's host both run
# this, in build.sh's target. It removes every container, network and volume of the engine that `docker` points to.
set -u
suite=$1
shift
cd "$suite" || exit
# It compresses 8 GiB.
too_slow=TestBuildWithHugeFile
[[ $# -gt 0 ]] || mapfile -t all < <(grep --with-filename . ./*/names | sed "s|^\./||; s|names:||; /$too_slow/d")

DOCKER_CONTEXT=$(docker context show)
DOCKER_HOST=$(docker context inspect --format '{{.Endpoints.docker.Host}}')
# Compose's tests copy their program twice for each test, so they get a small one. It leaves the fetching of tokens
# to the engine, since Slipway's host cannot resolve the mock of the hub.
printf '#!/bin/sh\nBUILDKIT_NO_CLIENT_TOKEN=1 exec "%s" "$@"\n' "$PWD/../docker-compose" >compose.sh
chmod +x compose.sh
export DOCKER_CONTEXT DOCKER_HOST COMPOSE_E2E_BIN_PATH=$PWD/compose.sh
# Otherwise Moby's tests would look for the daemon's files and processes here, and change them.
export DOCKER_REMOTE_DAEMON=1

if [[ $suite == moby ]]; then
    for image in busybox:latest busybox:glibc debian:bookworm-slim hello-world; do docker pull --quiet $image; done
    docker tag hello-world hello-world:frozen
    docker rmi hello-world
fi

# Moby's tests do this themselves.
remove_leftovers() {
    docker ps --all --quiet | xargs --no-run-if-empty docker rm --force --volumes
    docker network prune --force
    docker volume prune --all --force
}

# A process for each test, so that one that hangs or panics ends no other.
for test in "$@" "${all[@]}"; do
    echo "### $test"
    (cd "${test%/*}" && timeout --kill-after 5 900 ./test -test.v -test.parallel 1 -test.run "^${test#*/}\$") </dev/null 2>&1
    [[ $suite == moby ]] || remove_leftovers >/dev/null 2>&1
done
