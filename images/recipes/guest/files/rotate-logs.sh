#!/bin/bash
# nerdctl has no setting for the size of all logs. It appends to them, so they can be emptied.
set -eu
shopt -s nullglob
for log in /var/lib/nerdctl/*/containers/*/*/*-json.log; do
    if (($(stat -c %s "$log") > 20 << 20)) && ! grep -qs max-size "${log%/*}/log-config.json"; then
        tail -c 10M "$log" >"$log.old" || rm -f "$log.old"
        : >"$log"
    fi
done
