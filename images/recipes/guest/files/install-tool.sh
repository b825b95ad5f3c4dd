#!/bin/bash
# Puts the programs of the archive on standard input into /usr/local/bin. $1 is the archive's hash.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
gzip -dcf | tar -x --no-same-owner -C "$scratch"
mkdir -p /usr/local/bin
find "$scratch" -type f -executable -exec mv -f -t /usr/local/bin {} +
sync -f /usr/local
echo "$1" >>/usr/local/slipway-tools
