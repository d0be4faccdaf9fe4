# SPDX-License-Identifier: GPL-2.0
#
# ferry.ko is three Rust crates and a few C helpers. CONFIG_FERRY_KUNIT_TEST=y adds the KUnit
# suites, and CONFIG_FERRY_CLIENTS=m builds the sample client and the one that tests use.

rdma := drivers/infiniband/rust
driver := drivers/infiniband/hw/ferry
tests := tools/tests/kernel

include $(src)/$(rdma)/Kbuild.include

obj-m += ferry.o
ferry-y := $(rdma-objects) $(driver)/abi/ferry_abi.o $(driver)/ferry.o

obj-$(CONFIG_FERRY_CLIENTS) += samples/kernel/ferry_client.o $(tests)/ferry_kverbs_test.o
$(tests)/ferry_kverbs_test-y := $(addprefix $(tests)/,main.o cases.o rig.o roce.o)
obj-$(CONFIG_FERRY_CLIENTS) += $(tests)/ferry_misbehave.o

ccflags-y += -I$(src)/include
ccflags-$(CONFIG_FERRY_WERROR) += -Werror
rustflags-$(CONFIG_FERRY_WERROR) += -Dwarnings

RUSTFLAGS_$(driver)/abi/ferry_abi.o += --emit=metadata=$(obj)/$(driver)/abi/libferry_abi.rmeta
RUSTFLAGS_$(driver)/ferry.o += $(rdma-rustflags) \
	-L $(obj)/$(driver)/abi --extern ferry_abi \
	$(if $(CONFIG_FERRY_KUNIT_TEST),--cfg CONFIG_FERRY_KUNIT_TEST)
$(obj)/$(driver)/ferry.o: $(rdma-crate) $(obj)/$(driver)/abi/ferry_abi.o

# Rustdoc can test only the kernel crate, so the rdma crate's examples become a KUnit test here.
ifdef CONFIG_FERRY_KUNIT_TEST
RUSTFLAGS_$(rdma)/rdma.o += --cfg CONFIG_FERRY_KUNIT_TEST

quiet_cmd_examples = GEN     $@
      cmd_examples = $(real-prereqs) >$@

targets += scripts/examples_generated.rs
$(obj)/scripts/examples_generated.rs: $(src)/scripts/extract-examples \
		$(sort $(wildcard $(src)/$(rdma)/*.rs $(src)/$(rdma)/*/*.rs)) FORCE
	$(call if_changed,examples)

export RDMA_EXAMPLES := $(abspath $(obj)/scripts/examples_generated.rs)
$(obj)/$(driver)/ferry.o: $(obj)/scripts/examples_generated.rs
endif

ifeq ($(CONFIG_FERRY_KUNIT_TEST):$(filter y,$(CONFIG_KUNIT)),y:)
$(error CONFIG_FERRY_KUNIT_TEST needs a kernel with CONFIG_KUNIT=y)
endif

# The user ABI's header must agree with the Rust layouts. This crate checks that, and has no code.
ferry-y += scripts/check_abi.o
RUSTFLAGS_scripts/check_abi.o += -L $(obj)/$(driver)/abi --extern ferry_abi

quiet_cmd_abi_bindgen = BINDGEN $@
      cmd_abi_bindgen = $(BINDGEN) $< -o $@ --use-core --no-layout-tests --no-doc-comments \
	--allowlist-item '(ferry|FERRY)_.*' -- $(bindgen-cflags)

targets += scripts/abi_generated.rs
$(obj)/scripts/abi_generated.rs: $(src)/include/uapi/rdma/ferry-abi.h FORCE
	$(call if_changed_dep,abi_bindgen)

export FERRY_ABI_BINDINGS := $(abspath $(obj)/scripts/abi_generated.rs)
$(obj)/scripts/check_abi.o: $(obj)/scripts/abi_generated.rs $(obj)/$(driver)/abi/ferry_abi.o

clean-files += $(driver)/abi/libferry_abi.rmeta
