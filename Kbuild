# SPDX-License-Identifier: GPL-2.0
#
# Builds ferry.ko outside the kernel's tree. The module holds the driver, the ferry_abi crate, and
# the rdma crate with its C helpers. These variables can be set on make's command line:
#
#   CONFIG_FERRY_KUNIT_TEST=y   adds the KUnit suites of the driver and of the rdma crate
#   CONFIG_FERRY_CLIENTS=m      also builds the modules in samples/kernel and tools/tests/kernel
#   CONFIG_FERRY_WERROR=y       makes the compilers' warnings errors

rdma := drivers/infiniband/rust
driver := drivers/infiniband/hw/ferry
tests := tools/tests/kernel

ccflags-y += -I$(src)/include
ccflags-$(CONFIG_FERRY_WERROR) += -Werror
rustflags-$(CONFIG_FERRY_WERROR) += -Dwarnings

# The sources select their tests by the Kconfig options of a build in the kernel's tree. Outside the
# tree there are no such options, so they are set here.
ifdef CONFIG_FERRY_KUNIT_TEST
ifneq ($(CONFIG_KUNIT),y)
$(error CONFIG_FERRY_KUNIT_TEST needs a kernel with CONFIG_KUNIT=y)
endif
CONFIG_RUST_RDMA_KUNIT_TEST := y
RUSTFLAGS_$(driver)/ferry.o += --cfg CONFIG_INFINIBAND_FERRY_KUNIT_TEST
endif

# This defines rdma-objects, rdma-crate, rdma-rustflags and bindgen-cflags.
include $(src)/$(rdma)/Kbuild.include

obj-m += ferry.o
ferry-y := $(rdma-objects) $(driver)/abi/ferry_abi.o $(driver)/ferry.o scripts/check_abi.o

abi-crate := $(obj)/$(driver)/abi/ferry_abi.o
abi-rustflags := -L $(obj)/$(driver)/abi --extern ferry_abi
RUSTFLAGS_$(driver)/abi/ferry_abi.o += --emit=metadata=$(obj)/$(driver)/abi/libferry_abi.rmeta
clean-files += $(driver)/abi/libferry_abi.rmeta

RUSTFLAGS_$(driver)/ferry.o += $(rdma-rustflags) $(abi-rustflags)
$(obj)/$(driver)/ferry.o: $(rdma-crate) $(abi-crate)

# scripts/check_abi.rs adds no code to the module. It fails to compile if ferry-abi.h, as bindgen
# translates it here, differs from the layouts in the ferry_abi crate.
quiet_cmd_abi_bindgen = BINDGEN $@
      cmd_abi_bindgen = $(BINDGEN) $< -o $@ --use-core --no-layout-tests --no-doc-comments \
	--allowlist-item '(ferry|FERRY)_.*' -- $(bindgen-cflags)

targets += scripts/abi_generated.rs
$(obj)/scripts/abi_generated.rs: $(src)/include/uapi/rdma/ferry-abi.h FORCE
	$(call if_changed_dep,abi_bindgen)

export FERRY_ABI_BINDINGS := $(abspath $(obj)/scripts/abi_generated.rs)
RUSTFLAGS_scripts/check_abi.o += $(abi-rustflags)
$(obj)/scripts/check_abi.o: $(obj)/scripts/abi_generated.rs $(abi-crate)

obj-$(CONFIG_FERRY_CLIENTS) += samples/kernel/ferry_client.o
obj-$(CONFIG_FERRY_CLIENTS) += $(tests)/ferry_kverbs_test.o $(tests)/ferry_misbehave.o
$(tests)/ferry_kverbs_test-y := $(addprefix $(tests)/,main.o cases.o rig.o roce.o)
