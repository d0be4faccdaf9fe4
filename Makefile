# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# `make help` lists the targets, from the comments that begin with ##.
#
# scripts/root makes the toolchain, a Debian root file system with the compilers, in ~/.cache/ferry.
# With the toolchain it builds the ferry command. That command sets up the guests' root file system,
# or "root", and their kernel. It runs every other compiler with one of those two file systems as
# its /. Only `make modules`, `make provider-install RDMA_CORE=...` and build/host/verbs use the
# host's own compilers.

MAKEFLAGS += --no-print-directory --no-builtin-rules
.DELETE_ON_ERROR:

KDIR ?= /lib/modules/$(shell uname -r)/build

# Runs a command in the toolchain, with the checkout as its working directory.
TOOLCHAIN := build/ferry toolchain --
# Runs a command in the guests' root, whose compilers and libraries build the guests' programs.
GUEST_TOOLS := build/ferry toolchain --offline --guest-root --
CARGO := $(TOOLCHAIN) env -C tools cargo
CARGO_OUT := build/cargo/x86_64-unknown-linux-gnu/release
# A change to any of these files may change build/ferry.
FERRY_SOURCES := $(wildcard scripts/packages/*.txt) \
	$(shell find tools drivers/infiniband/hw/ferry/abi -type f ! -path 'tools/tests/*' ! -path 'tools/fuzz/*' 2>/dev/null)
BUNDLE = build/ferry-$(shell scripts/version)-x86_64
BUNDLE_DOC = $(BUNDLE)/share/doc/ferry

# Strict aliasing is off because the tests cast byte buffers to the structs of the user ABI.
GUEST_CFLAGS := -O2 -g -std=gnu17 -fno-strict-aliasing -D_GNU_SOURCE -Wall -Wextra -Wshadow -Wformat=2
GUEST_CFLAGS += -Iinclude -Iinclude/uapi
GUEST_LIBS := -lferry -lefa -libverbs -lpthread
SAMPLES := $(patsubst samples/%.c,build/samples/%,$(wildcard samples/*.c))
TEST_OBJECTS := $(patsubst tools/tests/verbs/%.c,build/tests/%.o,$(wildcard tools/tests/verbs/*.c))
MPI_TESTS := $(patsubst tools/tests/mpi/%.c,build/tests/%,$(wildcard tools/tests/mpi/*.c))
BUILD_MINIMAL := build/ferry module --output build/minimal samples/minimal -- -s

all: parts $(SAMPLES) ## Build build/ferry, and set up the guests' root, their kernel, ferry.ko and libferry

# cargo runs only if a source has changed, because on some hosts running it takes sudo.
build/ferry: $(FERRY_SOURCES)
	@scripts/root ferry

# The parts of a run: the guests' root, their kernel, ferry.ko and libferry.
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

# Two more builds of the program in tools/tests/verbs. build/host/verbs is for scripts/efa-report,
# and is built by the host's compiler. build/arm64/verbs is for the arm64 guests, whose root
# tools/tests/arm64/prepare has unpacked in build/arm64/root. Neither build has libferry, or runs a
# test that calls it, so libferry's functions are declared weak.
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

# tools/tests/bwrap runs the toolchain's bubblewrap through the symbolic link build/tests/toolchain.
test-programs: all build/tests/verbs $(MPI_TESTS)
	@ln -sfn "$$(build/ferry path toolchain)" build/tests/toolchain
	@$(CARGO) build --locked --release --quiet --package ferry-tests

demo: all ## Boot two guests and measure SRD latency between them
	@build/ferry run --guests 2 --timeout 300 --share samples -- sh demo.sh

# With a kernel source that does not exist, a test that asks for --kernel fast or debug fails, even
# if the cache has that kernel. This keeps the build of a kernel out of `make quick` and
# `make test`.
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
	@$(BUILD_MINIMAL)

doc: build/ferry ## Build the manual and the rdma crate's documentation into build/doc
	@rm -rf build/doc
	@$(TOOLCHAIN) scripts/build-manual build/doc
	@$(BUILD_MINIMAL) RDMA_RUSTDOC=/run/output/doc
	@mv build/minimal/doc build/doc/rust
	@echo "ferry: built build/doc/index.html and build/doc/rust/rdma/index.html" >&2

lint: all ## Run rustfmt, clippy and the other linters, with warnings as errors
	@scripts/lint

fmt: build/ferry ## Format the Rust and C sources
	@scripts/lint --fix

# The bundle, a ready-built copy of Ferry, as a directory. The targets bundle, install and deb pack
# or copy that directory.
bundle-files: parts
	@rm -rf $(BUNDLE)
	@build/ferry bundle $(BUNDLE)
	@$(CARGO) run --locked --release --quiet --package ferry-licenses -- \
		notices ../$(BUNDLE_DOC)/third-party
	@$(TOOLCHAIN) scripts/build-manual $(BUNDLE_DOC)/html
	@chmod -R u+w,go=rX $(BUNDLE_DOC)

# With a window of 2^27 bytes, zstd finds the code that the kernel's many modules have in common.
bundle: bundle-files ## Make build/ferry-VERSION-x86_64.tar.zst, which runs on any x86-64 Linux
	@echo "ferry: compressing $(BUNDLE).tar.zst" >&2
	@$(TOOLCHAIN) tar -C build --sort=name --owner=0 --group=0 --numeric-owner \
		-I 'zstd -T0 -3 --long=27' -cf $(BUNDLE).tar.zst $(notdir $(BUNDLE))
	@cd build && sha256sum $(notdir $(BUNDLE)).tar.zst >../$(BUNDLE).tar.zst.sha256
	@echo "ferry: built $(BUNDLE).tar.zst" >&2

# Under sudo nothing is built, since that would set up a second cache for the superuser.
install: $(if $(SUDO_USER),,bundle-files) ## Install the ferry command under DESTDIR and PREFIX
	@scripts/install install

uninstall: ## Remove the files that install has copied; the cache stays
	@scripts/install uninstall

deb: bundle-files ## Make build/ferry_VERSION_amd64.deb and build/ferry-dkms_VERSION_all.deb
	@$(TOOLCHAIN) scripts/build-deb

modules: ## Build build/module/ferry.ko for the kernel in KDIR, with the host's tools
	@scripts/build-module "$(KDIR)" $(MAKE) modules

modules_install: ## Install build/module/ferry.ko for the kernel in KDIR, under INSTALL_MOD_PATH
	@test -f build/module/ferry.ko || { echo "ferry: run 'make modules' first" >&2; exit 1; }
	@scripts/build-module "$(KDIR)" $(MAKE) modules_install

check-arm64: build/ferry ## Compile the module for arm64
	@scripts/check-arm64

patches: build/ferry ## Write build/patches, a series for the kernel's source
	@scripts/patches/make

# Without RDMA_CORE, this installs the libferry that was built for the guests.
provider-install: $(if $(RDMA_CORE),,parts) ## Install libferry under DESTDIR and PREFIX; RDMA_CORE=source builds it on the host
ifdef RDMA_CORE
	@scripts/provider build-and-install build/provider-host
else
	@scripts/provider install build/provider
endif

rust-analyzer: all ## Write rust-project.json for the kernel crates
	@build/ferry prepare --rust-analyzer

clean: ## Remove build/; the cache stays
	rm -rf build rust-project.json

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

.PHONY: all parts demo minimal doc lint fmt bench rust-analyzer clean help
.PHONY: test-programs quick test test-debug test-arm64 test-cfi test-patches stress compare-faults
.PHONY: bundle-files bundle install uninstall deb provider-install
.PHONY: modules modules_install check-arm64 patches
