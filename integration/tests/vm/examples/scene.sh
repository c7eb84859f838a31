#!/bin/bash
# Runs a page's script in the lab. It stands in for the reader: it puts what would hold the terminal
# in the background, fills in what the manual leaves open, and answers prompts for passphrases.
set -eux -o pipefail
exec </dev/null

end_all() {
    # shellcheck disable=SC2046 # a list of ids
    kill -9 $(cat started) 2>/dev/null || true
    wait
    : >started
    rm -f ./*.sock
}
: >started
trap 'tail -n 50 ./*.log >&2 || true; end_all' EXIT

# Waits until the command succeeds, unless a process that we started has ended.
await() {
    local deadline=$((SECONDS + ${PATIENCE-900}))
    until "$@"; do
        [ "$SECONDS" -lt "$deadline" ]
        while read -r id; do kill -0 "$id"; done <started
        sleep 0.1
    done
}

start() {
    local log socket previous=
    log=$(wc -l <started).log
    for word; do
        [ "$previous" != --api-sock ] || socket=$word
        previous=$word
    done
    # The tiny guest echoes this letter, after a restore too.
    "$BINARY" "$@" <<<x >"$log" 2>"errors-$log" &
    echo $! >>started
    if [ "$1" = run ]; then await grep -q x "$log"; else await test -S "$socket"; fi
}

cryptvmm() {
    case "$1 ${2-}" in
    'run '* | 'exec '*) start "$@" ;;
    'signer serve') start "$@" --passphrase-file passphrase ;;
    'signer import' | 'signer generate' | 'signer replace') "$BINARY" "$@" --passphrase-file passphrase ;;
    # The manual puts this one in the background itself.
    --api-sock*) echo $BASHPID >>started && exec "$BINARY" "$@" >api.log 2>&1 ;;
    *) "$BINARY" "$@" ;;
    esac
}

curl() {
    [ "$1" != -s ] || shift
    await test -S "$2"
    command curl -sS --fail-with-body "$@"
}

sudo() { "$@"; }

state_of() { curl --unix-socket "$1" http://localhost/ | jq -r .state; }
field() { curl --unix-socket "${2-vm.sock}" http://localhost/clear | jq -r ".$1"; }

# Runs a block, or only the lines of it that `sed -n` selects.
example() {
    # shellcheck disable=SC2016 # it is expanded when the block runs
    sed -n "${2-p}" "block$1" | sed 's/age1…/"$(age-keygen -y key.txt)"/; s/ …$/ --kernel bzImage/' >now
    # shellcheck source=/dev/null
    . ./now
}

# shellcheck source=/dev/null
. "$1"
