#!/bin/sh
# Builds other projects' tests: build.sh PACKAGES COMPOSE MOBY TARGET. The first three are archives of the set `go`
# in fixtures/suites.toml, and of the two sources. Each Go package becomes TARGET/SUITE/PACKAGE, which holds the
# program `test`, its data, and the names of its tests in `names`.
set -eu
target=$4
root=$(mktemp -d "$target/root-XXXXXX")
trap 'rm -rf "$root"' EXIT
tar -x -f "$1" -C "$root"
GOROOT=$(echo "$root"/usr/lib/go-1.*)
export GOROOT GOPATH="$root/usr/share/gocode" GOCACHE="$root/cache" GO111MODULE=off CGO_ENABLED=0
compose=$GOPATH/src/github.com/docker/compose
moby=$GOPATH/src/github.com/docker/docker

mkdir "$compose"
tar -x -f "$2" -C "$compose" --strip-components 1 --exclude '*/cmd/compose/*'
# The tests need only this name of Compose's command, which would not compile without Debian's patches.
printf 'package compose\nconst PluginName = "compose"\n' >"$compose/cmd/compose/name.go"

# Debian's libraries are patched to fit each other, so the source only adds what they lack.
tar -x -f "$3" -C "$moby" --strip-components 3 --skip-old-files \
    --exclude '*/vendor/github.com/moby/buildkit' --exclude '*/vendor/github.com/tonistiigi/fsutil'
cp "$moby/vendor.mod" "$moby/go.mod"

build() {
    mkdir -p "$target/$1"
    cd "$2"
    "$GOROOT/bin/go" test -c -vet off -ldflags -s -tags standalone -o "$target/$1/test"
    find . -maxdepth 1 \( -name fixtures -o -name testdata \) -exec cp -R {} "$target/$1" \;
    # A test that starts a daemon of its own does not use the engine under test.
    awk '/^func / { name = $2 ~ /^Test.*\(t$/ ? substr($2, 1, length($2) - 2) : "" }
        /daemon\.New\(|swarm\.NewSwarm\(/ { name = "" }
        /^}/ && name != "" { print name; name = "" }' ./*_test.go >"$target/$1/names"
}

build compose/e2e "$compose/pkg/e2e"
for package in build capabilities container image network system volume; do
    build "moby/$package" "$moby/integration/$package"
done
