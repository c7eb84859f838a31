#!/bin/sh
# Runs each fuzz target for the given number of seconds. Findings land in fuzz/artifacts.
set -eu
cd "$(dirname "$0")/.."
cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
for target in $(cargo fuzz list); do
    # With no sanitizer it needs no nightly compiler; the parsers have no unsafe code.
    cargo fuzz run --sanitizer none "$target" -- \
        -max_total_time="$1" -timeout=20 -max_len=2048 -len_control=0 -dict=fuzz/words.dict
done
