#!/bin/bash
# Runs the tests that are marked #[ignore = "TIER"], each in a process of its own, one for each core.
#
#   test-tier.sh TIER [--resume]
#
# With --resume, a test that has passed with this very source is not run again. SHARD=2/3 runs the
# second of every three tests. Each test's output and time stay in the target folder.
set -euo pipefail
cd "$(dirname "$0")/.."
tier=$1 resume=${2-} shard=${SHARD:-1/1}
if ! [[ $shard =~ ^([1-9][0-9]*)/([1-9][0-9]*)$ ]] || ((BASH_REMATCH[1] > BASH_REMATCH[2])); then
    echo "error: SHARD is $shard. Write it like 2/3, for the second of three." >&2
    exit 2
fi
own=${BASH_REMATCH[1]} shards=${BASH_REMATCH[2]}

built() {
    cargo "$@" --release --locked --message-format=json-render-diagnostics |
        jq -r 'select(.executable != null) | .executable' | grep -E '/(cryptvmm|vm-[0-9a-f]+)$'
}
CRYPTVMM_TEST_BINARY=$(built build --package cryptvmm)
tests=$(built test --workspace --test vm --no-run)
source=$({ git rev-parse HEAD && git diff HEAD && cat "$tests" "$CRYPTVMM_TEST_BINARY"; } 2>&1 | sha256sum) || true
results=$(realpath "${CARGO_TARGET_DIR:-target}")/tests/${source:0:12}
mkdir -p "$results"
# The root is the one that .cargo/config.toml chooses for all tests.
export CRYPTVMM_TEST_BINARY CRYPTVMM_KEY_ROOT=memory tests results

# Only a run shows why a test is ignored.
ignored=$("$tests" --list --ignored --format terse | sed 's/: test$//')
reasons=$(xargs "$tests" --exact <<<"$ignored" | sed -n 's/^test \(.*\) \.\.\. ignored,\{0,1\}/\1/p' | sort)
if grep -vE '^[^ ]+ test-(lab|full)(:|$)' <<<"$reasons"; then
    echo 'error: no target runs those tests. Mark each with #[ignore = "test-lab"] or "test-full".' >&2
    exit 1
fi
mapfile -t names < <(grep -E "^[^ ]+ $tier(:|\$)" <<<"$reasons" | cut -d ' ' -f 1 | sed -n "$own~${shards}p")

run() {
    SECONDS=0
    if (cd integration && "$tests" --ignored --exact "$1") >"$results/$1.log" 2>&1 </dev/null; then
        echo "$SECONDS" >"$results/$1.passed"
        echo "ok      $1 ($SECONDS s)"
    else
        echo "FAILED  $1 ($SECONDS s)"
    fi
}
export -f run
echo "${#names[@]} tests of $tier, with their output in $results"
for name in "${names[@]}"; do
    [ "$resume" = --resume ] || rm -f "$results/$name.passed"
    [ -e "$results/$name.passed" ] || echo "$name"
done | xargs --no-run-if-empty --max-args 1 --max-procs "$(nproc)" bash -c 'run "$@"' run

failed=0
for name in "${names[@]}"; do
    if ! [ -e "$results/$name.passed" ]; then
        failed=$((failed + 1))
        cat "$results/$name.log"
    fi
done
echo "$tier: $((${#names[@]} - failed)) passed, $failed failed"
((failed == 0 && ${#names[@]} > 0))
