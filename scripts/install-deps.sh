#!/bin/sh
# Installs what is missing, on Debian 12 or later: a Rust toolchain, and the packages named.
set -eu

install_missing() {
    missing=
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q ' installed$' ||
            missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing"
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # One broken source need not matter; a package that is missing fails the install.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086 # a list of names
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
}

rust_will_do() {
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
    found=$(cargo --version 2>/dev/null | cut -d ' ' -f 2)
    printf '%s\n' "$needed" "$found" | sort --check=quiet --version-sort &&
        cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

if ! command -v apt-get >/dev/null; then
    echo "error: this installs from Debian's packages, and there is no apt-get here." >&2
    exit 1
fi
install_missing ca-certificates gcc libc6-dev "$@"
if rust_will_do; then
    exit 0
elif ! command -v rustup >/dev/null && grep -q '^VERSION_ID="12"' /etc/os-release; then
    # Debian 12 has no rustup, but keeps a current toolchain under these names.
    install_missing rustc-web cargo-web rust-web-clippy rustfmt-web
else
    command -v rustup >/dev/null || install_missing rustup
    rustup toolchain install stable --component clippy --component rustfmt
    cargo --version >/dev/null 2>&1 || rustup default stable
fi
if ! rust_will_do; then
    echo "error: this needs Rust $needed or later with clippy and rustfmt. Try: rustup default stable" >&2
    exit 1
fi
