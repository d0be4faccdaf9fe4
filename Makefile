# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# scripts/root builds the ferry command. Everything else but `make KDIR=... modules` is built in the
# Debian roots that the ferry command sets up.

MAKEFLAGS += --no-print-directory --no-builtin-rules
.DELETE_ON_ERROR:

KDIR ?= /lib/modules/$(shell uname -r)/build

TOOLCHAIN := build/ferry toolchain --
# Programs for the guests are built with the guests' own compilers and libraries.
GUEST_TOOLS := build/ferry toolchain --offline --guest-root --
CARGO := $(TOOLCHAIN) env -C tools cargo
CARGO_OUT := build/cargo/x86_64-unknown-linux-gnu/release
FERRY_SOURCES := $(wildcard scripts/packages/*.txt) \
	$(shell find tools drivers/infiniband/hw/ferry/abi -type f ! -path 'tools/tests/*' ! -path 'tools/fuzz/*' 2>/dev/null)
BUNDLE = build/ferry-$(shell scripts/version)-x86_64

# The tests lay the user ABI's structs over byte buffers.
GUEST_CFLAGS := -O2 -g -std=gnu17 -fno-strict-aliasing -D_GNU_SOURCE -Wall -Wextra -Wshadow -Wformat=2
GUEST_CFLAGS += -Iinclude -Iinclude/uapi
GUEST_LIBS := -lferry -lefa -libverbs -lpthread
SAMPLES := $(patsubst samples/%.c,build/samples/%,$(wildcard samples/*.c))
TEST_OBJECTS := $(patsubst tools/tests/verbs/%.c,build/tests/%.o,$(wildcard tools/tests/verbs/*.c))
MPI_TESTS := $(patsubst tools/tests/mpi/%.c,build/tests/%,$(wildcard tools/tests/mpi/*.c))
MINIMAL := build/ferry module --output build/minimal samples/minimal -- -s

all: parts $(SAMPLES) ## Build build/ferry, and set up the guests' root, their kernel, ferry.ko and libferry

# cargo is asked only if a source has changed, since on some hosts that takes sudo.
build/ferry: $(FERRY_SOURCES)
	@scripts/root ferry

parts: build/ferry
	@build/ferry prepare

build/samples/%: samples/%.c $(wildcard samples/*.h) | parts
	@mkdir -p $(@D)
	@$(GUEST_TOOLS) gcc $(GUEST_CFLAGS) -o $@ $< $(GUEST_LIBS)

build/tests/%.o: tools/tests/verbs/%.c $(wildcard tools/tests/verbs/*.h) Makefile | parts
	@mkdir -p $(@D)
	@$(GUEST_TOOLS) gcc $(GUEST_CFLAGS) -c -o $@ $<

build/tests/verbs: $(TEST_OBJECTS) | parts
	@$(GUEST_TOOLS) gcc -o $@ $^ $(GUEST_LIBS)

# For scripts/efa-report, with the host's tools, and for arm64. They have no libferry, and run no
# test that calls it.
build/arm64/verbs: CC := $(TOOLCHAIN) clang --target=aarch64-linux-gnu --sysroot=build/arm64/root -fuse-ld=lld -w
build/host/verbs build/arm64/verbs: $(wildcard tools/tests/verbs/*.[ch])
	@mkdir -p $(@D)
	@grep -o 'ferrydv_[a-z_]*' include/infiniband/ferrydv.h | sed 's/^/#pragma weak /' >$@.h
	@$(CC) $(GUEST_CFLAGS) -O0 -include $@.h -o $@ $(filter %.c,$^) -lefa -libverbs -lpthread

$(MPI_TESTS): build/tests/%: tools/tests/mpi/%.c | parts
	@mkdir -p $(@D)
	@$(GUEST_TOOLS) mpicc $(GUEST_CFLAGS) -o $@ $<

build/bench/verbs: $(wildcard tools/bench/guest/*.[ch]) | parts
	@mkdir -p $(@D)
	@$(GUEST_TOOLS) gcc $(GUEST_CFLAGS) -o $@ $(filter %.c,$^) $(GUEST_LIBS)

test-programs: all build/tests/verbs $(MPI_TESTS)
	@ln -sfn "$$(build/ferry path toolchain)" build/tests/toolchain
	@$(CARGO) build --locked --release --quiet --package ferry-tests

demo: all ## Boot two guests and measure SRD latency between them
	@build/ferry run --guests 2 --timeout 300 --share samples -- sh demo.sh

# With no source, a test that asks for a built kernel fails, even if the cache has that kernel.
NO_KERNEL := FERRY_KERNEL_SOURCE=/dev/null/this-test-belongs-in-make-test-debug

quick: test-programs ## Run the host's tests and a few boots on both devices; for before a commit
	@$(NO_KERNEL) $(CARGO_OUT)/ferry-tests --quick $(TEST)

test: test-programs ## Run the tests that build no kernel; TEST=word picks by name, DOORBELL=trap traps doorbells
	@$(NO_KERNEL) $(CARGO_OUT)/ferry-tests $(TEST)

test-debug: test-programs ## Build the debug kernel, and run KUnit, its checkers and the fault tests
	@build/ferry prepare --kernel debug
	@$(CARGO_OUT)/ferry-tests --debug $(TEST)

stress: test-programs ## Run the long tests, which take hours; PART=name runs one part, in under 30 minutes
	@$(CARGO_OUT)/ferry-tests --stress$(if $(PART),=$(PART)) $(TEST)

test-arm64: test-programs ## Build arm64 kernels with pages of 4 and 64 KiB, and run KUnit and EFA's verbs
	@$(CARGO_OUT)/ferry-tests --arm64 $(TEST)

test-cfi: test-programs ## Build a kernel with CONFIG_CFI, and run KUnit and both devices' verbs
	@$(CARGO_OUT)/ferry-tests --cfi $(TEST)

test-patches: test-programs patches ## Build the kernel after each patch, and test it built in and as a module
	@$(CARGO_OUT)/ferry-tests --patches $(TEST)

compare-faults: test-programs ## Run the fault tests under the kernel's C driver; some may fail
	@$(CARGO_OUT)/ferry-tests --c-driver $(TEST)

bench: all build/bench/verbs ## Measure speed into build/bench; BENCH=word picks measurements
	@$(CARGO) build --locked --release --quiet --package ferry-bench
	@$(CARGO_OUT)/ferry-bench $(BENCH)

minimal: build/ferry ## Build the sample driver, build/minimal/rdma_minimal.ko, for the guests
	@$(MINIMAL)

doc: build/ferry ## Build the manual and the rdma crate's documentation into build/doc
	@rm -rf build/doc && mkdir -p build/doc
	@$(TOOLCHAIN) scripts/build-manual build/doc
	@$(MINIMAL) RDMA_RUSTDOC=/run/output/doc
	@mv build/minimal/doc build/doc/rust
	@echo "ferry: built build/doc/*.html and build/doc/rust/rdma/index.html" >&2

lint: all ## Run rustfmt, clippy and the other linters, with warnings as errors
	@scripts/lint

fmt: build/ferry ## Format the Rust and C sources
	@scripts/lint --fix

bundle-files: parts
	@rm -rf $(BUNDLE)
	@build/ferry bundle $(BUNDLE)

# A long window finds the code that the kernel's many modules have in common.
bundle: bundle-files ## Make build/ferry-VERSION-x86_64.tar.zst, which runs on any x86-64 Linux
	@echo "ferry: compressing $(BUNDLE).tar.zst" >&2
	@$(TOOLCHAIN) tar -C build --sort=name --owner=0 --group=0 --numeric-owner \
		-I 'zstd -T0 -3 --long=27' -cf $(BUNDLE).tar.zst $(notdir $(BUNDLE))
	@cd build && sha256sum $(notdir $(BUNDLE)).tar.zst >../$(BUNDLE).tar.zst.sha256
	@echo "ferry: built $(BUNDLE).tar.zst" >&2

# Under sudo nothing is built, since that would set up a second cache for root.
install: $(if $(SUDO_USER),,bundle-files) ## Install the ferry command by PREFIX and DESTDIR
	@scripts/install install

uninstall: ## Remove what install put there; the cache stays
	@scripts/install uninstall

deb: bundle-files ## Make build/ferry_VERSION_amd64.deb and build/ferry-dkms_VERSION_all.deb
	@$(TOOLCHAIN) scripts/build-deb

modules: ## Build build/module/ferry.ko for the kernel in KDIR, with the host's tools
	@scripts/build-module "$(KDIR)" $(MAKE) modules

modules_install: ## Install the ferry.ko that modules built, by KDIR and INSTALL_MOD_PATH
	@test -f build/module/ferry.ko || { echo "ferry: run 'make modules' first" >&2; exit 1; }
	@scripts/build-module "$(KDIR)" $(MAKE) modules_install

check-arm64: build/ferry ## Compile the module for arm64
	@scripts/check-arm64

patches: build/ferry ## Write build/patches, a series for the kernel's source
	@scripts/patches/make

provider-install: $(if $(RDMA_CORE),,parts) ## Install libferry by PREFIX and DESTDIR; RDMA_CORE=source builds it on the host
	$(if $(RDMA_CORE),@scripts/provider build build/provider-host)
	@scripts/provider install build/provider$(if $(RDMA_CORE),-host)

rust-analyzer: all ## Write rust-project.json for the kernel crates
	@build/ferry prepare --rust-analyzer

clean: ## Remove build/; the cache stays
	rm -rf build rust-project.json

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

.PHONY: bundle bundle-files provider-install install uninstall deb minimal doc modules_install check-arm64
.PHONY: patches test-debug test-arm64 test-cfi test-patches
.PHONY: all parts test-programs demo quick test stress compare-faults bench lint fmt modules rust-analyzer clean help
