#!/bin/sh
# Runs the tests of `make test`: all that are not ignored.
set -eu
cd "$(dirname "$0")/.."
cargo build --release --locked --package cryptvmm
cryptvmm=$(realpath "${CARGO_TARGET_DIR:-target}/release/cryptvmm")

# The largest memory that a native test makes is 8 GiB.
if [ -z "${NATIVE_IN_LAB:-}" ] &&
    ! "$cryptvmm" doctor --memory 8G | grep -E '(FAIL|WARN) userfaultfd|FAIL memlock'; then
    exec cargo test --release --locked --workspace
fi
echo "This user cannot have both ways of paging on this kernel, so the native tests run in the lab."
CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$cryptvmm lab --no-key-module --retries 2 --" \
    cargo test --release --locked --workspace --exclude integration
cargo test --release --locked --package integration
