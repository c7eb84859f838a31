#!/bin/sh
# Locks every VM whose --api-sock is /run/cryptvmm/*.sock, and returns when all are locked.
#
# As a sleep hook:  install contrib/cryptvmm-lock.sh /usr/lib/systemd/system-sleep/cryptvmm-lock
# For udev:         install contrib/cryptvmm-lock.sh /usr/local/sbin/cryptvmm-lock
#                   and see 90-cryptvmm-lock.rules.
CRYPTVMM=${CRYPTVMM:-/usr/local/bin/cryptvmm}

# systemd calls a sleep hook again, with "post", after the host has woken.
[ "${1:-}" != post ] || exit 0

# All at once, so that none waits for another.
jobs=
for socket in /run/cryptvmm/*.sock; do
    [ -S "$socket" ] || continue
    "$CRYPTVMM" ctl --api-sock "$socket" lock &
    jobs="$jobs $!"
done
status=0
for job in $jobs; do
    wait "$job" || status=1
done
exit $status
