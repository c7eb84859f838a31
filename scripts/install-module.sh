#!/bin/sh
# What `cryptvmm key-module --install` runs, once it has written the source to /usr/src.
# Usage: install-module.sh VERSION
set -eu
PATH=$PATH:/usr/sbin:/sbin
module=cryptvmm-key/$1
release=$(uname -r)

fail() {
    echo "$1" >&2
    exit 1
}

if ! command -v dkms >/dev/null || [ ! -e "/lib/modules/$release/build" ]; then
    command -v apt-get >/dev/null || fail "Install DKMS and the headers of Linux $release first."
    # One broken source need not matter; a package that is missing fails the install.
    apt-get update || true
    apt-get install -y dkms "linux-headers-$release"
fi
# DKMS would keep a build of older source.
[ -z "$(dkms status "$module")" ] || dkms remove "$module" --all
dkms install "$module"

mkdir -p /etc/modules-load.d /etc/udev/rules.d
echo cryptvmm_key >/etc/modules-load.d/cryptvmm-key.conf
echo 'KERNEL=="cryptvmm-key", GROUP="kvm", MODE="0660"' >/etc/udev/rules.d/70-cryptvmm-cryptvmm-key.rules
if [ -d /sys/module/cryptvmm_key ]; then
    modprobe --remove cryptvmm_key || fail "The loaded module is in use. End what uses it, and try again."
fi
modprobe cryptvmm_key || fail "The kernel refused the module: see dmesg. Under Secure Boot, enrol DKMS's key first."
