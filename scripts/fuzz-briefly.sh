#!/bin/sh
# Builds each fuzz target, and runs it on a thousand inputs from a fixed seed. The build is not
# optimised and does without cargo-fuzz, since either would take longer than the runs.
set -eu
cd "$(dirname "$0")/.."
TRIPLE=x86_64-unknown-linux-gnu
RUNS=${1:-1000}
target=${CARGO_TARGET_DIR:-target}

coverage="-Cpasses=sancov-module"
for option in level=4 inline-8bit-counters pc-table; do
    coverage="$coverage -Cllvm-args=-sanitizer-coverage-$option"
done
# With --target, build scripts and macros get none of the flags.
RUSTFLAGS="--cfg fuzzing $coverage" CARGO_PROFILE_DEV_DEBUG=0 CARGO_INCREMENTAL=0 \
    cargo build --locked --manifest-path fuzz/Cargo.toml --target $TRIPLE --target-dir "$target"
for source in fuzz/fuzz_targets/*.rs; do
    name=$(basename "$source" .rs)
    echo "Fuzzing $name"
    mkdir -p "fuzz/artifacts/$name"
    "$target/$TRIPLE/debug/$name" -seed=1 -runs="$RUNS" -max_len=2048 -len_control=0 \
        -dict=fuzz/words.dict -artifact_prefix="fuzz/artifacts/$name/" -verbosity=0 -print_final_stats=1
done
