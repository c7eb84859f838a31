#!/bin/sh
# What `make deb` runs: stages the files of the package, and has debhelper do the rest.
# Usage: build-deb.sh BINARY WORK_FOLDER OUTPUT_FOLDER
set -eu
umask 022
cryptvmm=$(realpath "$1")
mkdir -p "$2" "$3"
work=$(realpath "$2") out=$(realpath "$3")
cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
source=$work/cryptvmm tree=$work/cryptvmm/tree
rm -rf "$source" "$work"/cryptvmm_*
mkdir -p "$tree"
cp -r packaging/debian "$source"

put() {
    install -D -m 644 "$1" "$tree/$2"
}
print_to() {
    file=$1
    shift
    "$cryptvmm" "$@" | put /dev/stdin "$file"
}

install -D "$cryptvmm" "$tree/usr/bin/cryptvmm"
ln -s cryptvmm "$tree/usr/bin/cryptvmm-oci"
ln -s cryptvmm "$tree/usr/bin/containerd-shim-cryptvmm-v2"
"$cryptvmm" library --prefix "$tree/usr"
mkdir -p "$tree/usr/lib/pkcs11"
"$cryptvmm" signer module --out "$tree/usr/lib/pkcs11/cryptvmm-pkcs11.so"
"$cryptvmm" key-module --out "$tree/usr/src/cryptvmm-key-$version"
"$cryptvmm" man --out "$tree/usr/share/man/man1"
print_to usr/share/bash-completion/completions/cryptvmm completions bash
print_to usr/share/fish/vendor_completions.d/cryptvmm.fish completions fish
print_to usr/share/zsh/vendor-completions/_cryptvmm completions zsh

units=usr/lib/systemd/system
for unit in packaging/*.service packaging/*.timer; do
    put "$unit" "$units/${unit##*/}"
done
# Until `cryptvmm setup`, their conditions make them do nothing.
for link in multi-user.target.wants/cryptvmm-keyring.service sleep.target.requires/cryptvmm-lock.service \
    timers.target.wants/cryptvmm-guest.timer; do
    mkdir -p "$tree/$units/${link%/*}"
    ln -s "../${link#*/}" "$tree/$units/$link"
done
put packaging/70-cryptvmm.rules usr/lib/udev/rules.d/70-cryptvmm.rules
put packaging/cryptvmm.tmpfiles usr/lib/tmpfiles.d/cryptvmm.conf
put packaging/debian/cryptvmm.sysusers usr/lib/sysusers.d/cryptvmm.conf
put packaging/needrestart.conf etc/needrestart/conf.d/cryptvmm.conf
put packaging/podman.conf etc/containers/containers.conf.d/cryptvmm.conf
put packaging/containerd.toml etc/containerd/conf.d/cryptvmm.toml
for file in README.md CHANGELOG.md docs/* packaging/*.rules packaging/*.yaml packaging/*.toml packaging/*.sh; do
    put "$file" "usr/share/doc/cryptvmm/$file"
done

cat >"$source/debian/changelog" <<END
cryptvmm ($version) unstable; urgency=medium

  * CHANGELOG.md says what has changed.

 -- $(sed -n 's/^Maintainer: //p' packaging/debian/control)  $(git log -1 --format=%cD 2>/dev/null || date -R)
END
cd "$source"
# The variables of the make that runs this are not for debian/rules.
env -u MAKEFLAGS -u MAKELEVEL -u MFLAGS dpkg-buildpackage --build=binary --no-sign
mv "$work"/cryptvmm_*.deb "$out"
