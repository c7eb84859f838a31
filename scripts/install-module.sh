#!/bin/sh
# What `cryptvmm key-module --install` runs, once it has written the source to /usr/src.
# Usage: install-module.sh VERSION SOURCE LOADED
# SOURCE is "new" if that folder has changed. LOADED is "stale" if the module in the kernel must go.
set -eu
PATH=$PATH:/usr/sbin:/sbin
module=cryptvmm-key/$1
release=$(uname -r)

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# Secure Boot has the kernel do so, by way of its lockdown.
takes_only_signed_modules() {
    grep -qsx Y /sys/module/module/parameters/sig_enforce ||
        grep -qsE '\[(integrity|confidentiality)\]' /sys/kernel/security/lockdown
}

if ! command -v dkms >/dev/null || [ ! -e "/lib/modules/$release/build" ]; then
    command -v apt-get >/dev/null || fail "Install DKMS and the headers of Linux $release first."
    # One broken source need not matter; a package that is missing fails the install.
    apt-get update || true
    apt-get install -y dkms "linux-headers-$release" openssl ||
        fail "The headers of Linux $release are not to be had. Boot the newest kernel, and try again."
fi
# DKMS would keep a build of older source.
if [ "$2" = new ] && [ -n "$(dkms status "$module")" ]; then
    dkms remove "$module" --all
fi
dkms status "$module" -k "$release" | grep -q installed || dkms install "$module"

if [ "$3" = stale ] && [ -d /sys/module/cryptvmm_key ]; then
    modprobe --remove cryptvmm_key ||
        fail "The loaded module is in use. Run \`cryptvmm lock\`, or end what uses it, and try again."
fi
if ! modprobe cryptvmm_key; then
    takes_only_signed_modules || fail "The kernel refused the module. dmesg says why."
    [ -n "$(modinfo -F signer cryptvmm_key)" ] ||
        fail "This kernel loads only signed modules, as under Secure Boot, and DKMS has not signed ours." \
            "Install openssl, run \`sudo dkms remove $module --all\`, and then \`sudo cryptvmm setup\` again."
    fail "This kernel loads only modules that are signed with a key that it trusts, as under Secure Boot." \
        "DKMS has signed ours with a key of this host's, which you must enrol once:" \
        "  1. sudo mokutil --import /var/lib/dkms/mok.pub    (it asks you to choose a password)" \
        "  2. Reboot. On the blue screen choose \"Enroll MOK\", and give that password." \
        "  3. Run \`sudo cryptvmm setup\` again." \
        "That needs the machine's console. Without one, \`setup --key-root tpm\` is weaker but needs no module."
fi
mkdir -p /etc/modules-load.d
echo cryptvmm_key >/etc/modules-load.d/cryptvmm-key.conf
