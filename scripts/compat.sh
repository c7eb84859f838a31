#!/bin/sh
# Builds the tests, examples and benchmarks of the last release against this tree, and runs the tests.
# With --check it only checks their types. They come from git's history, so a shallow clone or an
# archive cannot do this: that is an error, or with --if-possible a notice.
set -eu
cd "$(dirname "$0")/.."
RELEASE=dec386b
# These assert that we lack MMDS, and refuse track_dirty_pages, a program's wipe, a snapshot with
# --publish, and Ed25519, P-384 and OpenSSH keys. Their successors have the same names.
SUPERSEDED="devices::linux_uses_each_device_and_shuts_down_when_asked
exec::behaviour::the_api_counts_resizes_and_seals_every_process_and_ends_with_the_last
firecracker::bad_flags_variables_and_files_are_named
firecracker::before_the_boot_a_request_is_kept_whole_or_refused_by_name
openapi::the_server_is_as_the_openapi_file_says
signer::what_is_no_usable_key_is_refused_by_name_and_nothing_is_overwritten"
LIBRARIES="control lab memory-backend process signer virtio-devices vmm"

only_check=false is_optional=false
for argument in "$@"; do
    case $argument in
    --check) only_check=true ;;
    --if-possible) is_optional=true ;;
    *) echo "usage: $0 [--check] [--if-possible]" >&2 && exit 2 ;;
    esac
done
if ! git cat-file -e "$RELEASE^{commit}" 2>/dev/null; then
    echo "NOT CHECKED: compatibility with $RELEASE, since git cannot find that commit here." \
        "A full clone has it; so does this one after git fetch --unshallow." >&2
    $is_optional && exit 0
    exit 1
fi

tree=$PWD
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
old=$CARGO_TARGET_DIR/compat
rm -rf "$old"
mkdir -p "$old"
git archive "$RELEASE" | tar --extract -C "$old"
cd "$old"

# Of each library only the tests and examples stay, in a package that depends on this tree's.
for library in $LIBRARIES; do
    sed -i "s|^$library = { path = .*|$library = { path = \"tree/$library\" }|" Cargo.toml
    rm -rf "$library/src" "$library/build.rs"
    mkdir "$library/src"
    echo "//! The released tests of $library." >"$library/src/lib.rs"
    sed -i -e "s/^name = .*/name = \"released-$library\"/" \
        -e "s/^\[dependencies\]/&\n$library.workspace = true/" "$library/Cargo.toml"
done
sed -i -e '/^ *"\(cli\|process\/.*\|signer\/.*\)",$/d' -e 's/^exclude = \[/&"tree", /' Cargo.toml
ln -s "$tree" tree
# It leads back up to here, which would trap whatever follows links.
trap 'rm "$old/tree"' EXIT
cp "$tree/Cargo.lock" .
# What the tests take from the product besides its code.
for part in contrib docs lab/guest; do
    rm -r "$part"
    ln -s "$tree/$part" "$part"
done

if $only_check; then
    cargo check --workspace --all-targets
    echo "The tests, examples and benchmarks of $RELEASE compile against this tree."
    exit
fi
(cd "$tree" && cargo build --release --locked --package cryptvmm)
export CRYPTVMM_TEST_BINARY="$CARGO_TARGET_DIR/release/cryptvmm"
cargo check --workspace --all-targets
cargo test --release --no-fail-fast --workspace --exclude integration
# shellcheck disable=SC2046 # a flag and a name for each
cargo test --release --package integration -- --exact $(echo "$SUPERSEDED" | sed 's/^/--skip /')
printf 'The tests of %s pass against this tree, but for these, which were not run:\n%s\n' \
    "$RELEASE" "$SUPERSEDED"
