#!/bin/sh
# Locks every VM whose --api-sock is in /run/cryptvmm, all at once. It fails if any was missed.
#
# As a sleep hook:  install packaging/cryptvmm-lock.sh /usr/lib/systemd/system-sleep/cryptvmm-lock
# For udev:         install packaging/cryptvmm-lock.sh /usr/local/sbin/cryptvmm-lock
#                   and see 90-cryptvmm-lock.rules.
CRYPTVMM=${CRYPTVMM:-/usr/local/bin/cryptvmm}

# systemd calls a sleep hook again, with "post", after the host has woken.
[ "${1:-}" != post ] && [ -d /run/cryptvmm ] || exit 0
exec "$CRYPTVMM" ctl --api-sock /run/cryptvmm lock
