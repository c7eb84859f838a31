# Each target first installs what it lacks, from Debian's packages.
.PHONY: build demo demo-container test test-lab test-full lint fuzz fuzz-briefly soak replay reproduce dist deb
.PHONY: bench bench-container bench-cpu-root bench-density bench-disk bench-exec bench-faults bench-guest bench-host bench-idle bench-keys bench-lock bench-memeater bench-nginx bench-placement bench-servers bench-signer bench-startup bench-upkeep

export PATH := $(HOME)/.cargo/bin:$(PATH):/usr/sbin:/usr/local/go/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
BINARY := $(TARGET)/release/cryptvmm
TRIPLE := x86_64-unknown-linux-gnu
STAGE := $(TARGET)/stage
DIST ?= dist
FUZZ_SECONDS ?= 60
NAME := cryptvmm-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-x86_64
NEED := scripts/install-deps.sh
# A shell's background job ignores SIGINT and SIGQUIT, and so would the programs that tests send them to.
WITH_SIGNALS := env --default-signal
GO := $(shell PATH="$(PATH)"; command -v go >/dev/null || echo golang-go)
FOR_SIGNER := age openssl libengine-pkcs11-openssl opensc openssh-client rsakeyfind
FOR_EXEC := apache2-utils curl openssl pkgconf python3 redis-tools sqlite3 strace xz-utils
FOR_TESTS := $(FOR_EXEC) $(FOR_SIGNER) qemu-system-x86 iproute2 zstd git swtpm aeskeyfind cryptsetup-bin fdisk btrfs-progs jq e2fsprogs erofs-utils passt $(GO)
FOR_GUEST_BENCHES := qemu-system-x86 iproute2 apache2-utils openssl sqlite3 bzip2

build:
	$(NEED)
	cargo build --release --locked --package cryptvmm

demo: build
	$(NEED) qemu-system-x86
	$(BINARY) demo

demo-container:
	$(NEED) qemu-system-x86 curl
	cargo run --release --locked --package integration --example demo-container

test:
	$(NEED) $(FOR_TESTS)
	$(WITH_SIGNALS) scripts/test.sh

test-lab:
	$(NEED) $(FOR_TESTS)
	$(WITH_SIGNALS) scripts/test-tier.sh test-lab

# It goes on from where it stopped. SHARD=2/3 runs the second of every three tests.
test-full:
	$(NEED) $(FOR_TESTS) debootstrap default-jre-headless lintian
	$(WITH_SIGNALS) scripts/test-tier.sh test-full --resume

lint:
	$(NEED) shellcheck g++ $(GO)
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir $(TARGET) -- -D warnings
	shellcheck .ci/run packaging/*.sh packaging/debian/p*rm packaging/debian/postinst scripts/*.sh images/*/*.sh lab/*/*.sh integration/src/*.sh integration/src/*/*.sh integration/tests/vm/*/*.sh integration/tests/vm/*/*/*.sh integration/go-sdk/*/*.sh
	cc -fsyntax-only -Wall -Wextra -Werror -Iprocess/capi/include process/capi/examples/*.c integration/programs/*.c
	cd integration/go-sdk && go vet ./... && test -z "$$(gofmt -l .)"

fuzz-briefly:
	$(NEED) g++
	scripts/fuzz-briefly.sh

fuzz:
	$(NEED) g++
	scripts/fuzz.sh $(FUZZ_SECONDS)

# It goes on from where it stopped, until it reaches its targets or SOAK_SECONDS are up.
soak:
	$(NEED)
	cargo run --release --locked --package memory-backend --example soak -- \
		"$(TARGET)/soak.txt" "$$(git describe --always --dirty 2>/dev/null || echo unknown)" $(SOAK_SECONDS)

# Each writes JSON to $RESULTS, which is bench/ in the target folder by default.
bench: bench-memeater bench-faults bench-placement bench-disk bench-keys bench-lock bench-host bench-guest bench-startup bench-signer bench-exec bench-container bench-servers bench-idle bench-density bench-upkeep

# PARTS="start fio tree" chooses the parts.
bench-container:
	$(NEED) qemu-system-x86 age e2fsprogs fio
	cargo bench --locked --package benches --bench container -- $(PARTS)

# PARTS="nginx redis postgres" chooses the servers.
bench-servers:
	$(NEED) qemu-system-x86 apache2-utils redis-tools
	cargo bench --locked --package benches --bench servers -- $(PARTS)

# On hardware KVM it needs the key module. PARTS="faults nginx" chooses the parts.
bench-cpu-root:
	$(NEED) $(FOR_GUEST_BENCHES)
	cargo bench --locked --package benches --bench cpu_root -- $(PARTS)

# It needs micromamba, as the test of Kubernetes does.
bench-density:
	$(NEED) qemu-system-x86 age curl openssl
	cargo bench --locked --package benches --bench density

bench-disk:
	$(NEED) fio
	cargo bench --locked --package benches --bench disk

# It needs 10 GiB in the folder for results.
bench-upkeep:
	$(NEED) qemu-system-x86 qemu-utils age cryptsetup-bin
	cargo bench --locked --package benches --bench upkeep

bench-placement:
	$(NEED)
	cargo bench --locked --package benches --bench placement

bench-exec:
	$(NEED) $(FOR_EXEC) argon2 zstd
	cargo bench --locked --package benches --bench exec -- $(PARTS)

bench-faults:
	$(NEED)
	cargo bench --locked --package benches --bench faults

bench-host:
	$(NEED) qemu-system-x86 age python3
	cargo bench --locked --package benches --bench host

bench-idle:
	$(NEED) qemu-system-x86 iproute2
	cargo bench --locked --package benches --bench idle

# TPM=/dev/tpmrm0 measures a real one.
bench-keys:
	$(NEED) swtpm
	cargo bench --locked --package benches --bench keys

bench-lock:
	$(NEED) qemu-system-x86 age openssl python3
	cargo bench --locked --package benches --bench lock

bench-memeater:
	$(NEED)
	cargo bench --locked --package benches --bench memeater

# PARTS="nginx qemu advice work boot" chooses the parts, and SIZES="1024 512" nginx's sizes of Clear.
bench-guest:
	$(NEED) $(FOR_GUEST_BENCHES)
	cargo bench --locked --package benches --bench guest -- $(PARTS) $(SIZES)

bench-nginx: PARTS := nginx
bench-nginx: bench-guest

# MODE=full takes the paper's counts.
reproduce:
	$(NEED) $(FOR_GUEST_BENCHES)
	cargo bench --locked --package benches --bench reproduce -- $(MODE)

bench-signer:
	$(NEED) $(FOR_SIGNER) qemu-system-x86 apache2-utils
	cargo bench --locked --package benches --bench signer -- $(PARTS)

bench-startup:
	$(NEED) qemu-system-x86 age
	cargo bench --locked --package benches --bench startup

# TRACES="FILE…" are from `cryptvmm run --trace`.
replay:
	$(NEED)
	cargo bench --locked --package benches --bench replay -- $(abspath $(TRACES)) $(SIZES)

# The jailer copies one file into an empty chroot, so that one is static. Without the --cfg, getrandom
# looks for its system call with dlsym, finds none in a static program, and needs /dev/urandom.
dist: build
	RUSTFLAGS="$(RUSTFLAGS) -C target-feature=+crt-static --cfg getrandom_backend=\"linux_getrandom\"" \
		cargo build --release --locked --package cryptvmm --target $(TRIPLE)
	rm -rf "$(STAGE)"
	mkdir -p "$(DIST)" "$(STAGE)/completions"
	cp -r README.md CHANGELOG.md docs packaging "$(BINARY)" "$(STAGE)"
	cp "$(TARGET)/$(TRIPLE)/release/cryptvmm" "$(STAGE)/firecracker-cryptvmm"
	cp "$(STAGE)/firecracker-cryptvmm" "$(STAGE)/firecracker"
	ln -s cryptvmm "$(STAGE)/cryptvmm-oci"
	ln -s cryptvmm "$(STAGE)/containerd-shim-cryptvmm-v2"
	"$(BINARY)" library --prefix "$(STAGE)"
	"$(BINARY)" key-module --out "$(STAGE)/module"
	"$(BINARY)" man --out "$(STAGE)/man/man1"
	"$(BINARY)" completions bash >"$(STAGE)/completions/cryptvmm.bash"
	"$(BINARY)" completions fish >"$(STAGE)/completions/cryptvmm.fish"
	"$(BINARY)" completions zsh >"$(STAGE)/completions/_cryptvmm"
	tar --create --gzip --file "$(DIST)/$(NAME).tar.gz" --owner=0 --group=0 \
		--transform 's,^\.,$(NAME),' -C "$(STAGE)" .

deb: build
	$(NEED) build-essential debhelper dh-dkms
	scripts/build-deb.sh "$(BINARY)" "$(TARGET)/deb" "$(DIST)"
