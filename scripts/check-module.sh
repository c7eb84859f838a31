#!/bin/sh
# Builds the key module, with warnings as errors, against the headers of a suite of Debian's and with
# that suite's compiler. It installs nothing and loads nothing.
# Usage: check-module.sh [SUITE]    The default is unstable.
set -eu
PATH=$PATH:/usr/sbin
suite=${1:-unstable}
module=$(realpath "$(dirname "$0")/../host/module")
mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Origin: Debian' 'Label: Debian' | head -n 1)
: "${mirror:?apt has no list from Debian: run apt-get update}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir -p lists/partial cache/archives/partial tree/tmp tree/dev tree/proc
touch status
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources
apt_get() {
    apt-get -qq -o "Dir::Etc::SourceList=$work/sources" -o Dir::Etc::SourceParts=- \
        -o "Dir::State::Lists=$work/lists" -o "Dir::State::status=$work/status" \
        -o "Dir::Cache=$work/cache" -o APT::Sandbox::User=root -o Debug::NoLocking=1 "$@"
}
apt_get update
apt_get install --download-only --no-install-recommends \
    linux-headers-amd64 make base-files coreutils dash diffutils findutils grep mawk sed
for package in cache/archives/*.deb; do
    case ${package##*/} in
    linux-image-* | linux-modules-* | linux-binary-*) ;;
    *) dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink -C tree ;;
    esac
done

ln -s mawk tree/usr/bin/awk
cp -r "$module" tree/module
headers=$(cd tree && echo usr/src/linux-headers-*-amd64)
enter='mount --rbind /dev tree/dev && mount --rbind /proc tree/proc && exec chroot tree "$@"'
unshare --map-root-user --mount sh -c "$enter" sh \
    env -i PATH=/usr/bin make -C "/$headers" M=/module KCFLAGS=-Werror \
    CONFIG_DEBUG_INFO_BTF_MODULES= clean modules
echo "The module builds against ${headers##*/}."
