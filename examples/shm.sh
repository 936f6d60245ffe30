#!/bin/sh
# One job whose tensors stay in shared memory, through a broker that has no logins.
set -eu
broker="${SCHEDD_BROKER:-mqtt://127.0.0.1:1883}"
node="${SCHEDD_NODE:-$(hostname -s)}"
job="steer/shell/$(date +%s%N)/shm"
segment="/dev/shm/schedd.$node.shell.$$"
trap 'rm -f "$segment" "$segment.proof"' EXIT
umask 077 # the daemon runs as this user

# The input is float32 1 and -4, and the output takes its place.
printf '\000\000\200\077\000\000\200\300' > "$segment"
payload='{"inputs": {"goal": {"segment": "'$$'", "dtype": "float32", "shape": [1, 2]}},
          "outputs": {"segment": "'$$'"}}'
# This shows the daemon that the job comes from the segment's owner.
printf '%s\n%s' "schedd/$node/jobs/$job" "$payload" > "$segment.proof"

# The status is retained, so it comes as soon as the subscriptions stand. The reply comes second.
mosquitto_sub -L "$broker/schedd/$node/results/${job%shm}+" -t "schedd/$node/status" -C 2 -W 10 | {
    read -r _status
    mosquitto_pub -L "$broker/schedd/$node/jobs/$job" -m "$payload"
    read -r reply
    printf '%s\n' "$reply" >&2
}
od -An -t f4 "$segment"
