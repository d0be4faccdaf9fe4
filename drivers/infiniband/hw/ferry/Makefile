# SPDX-License-Identifier: GPL-2.0
#
# Builds the driver in the kernel's tree. It consists of two crates: ferry_abi and ferry.

obj-$(CONFIG_INFINIBAND_FERRY) += ferry.o
ferry-y := abi/ferry_abi.o ferry_main.o

RUSTFLAGS_abi/ferry_abi.o += --emit=metadata=$(obj)/abi/libferry_abi.rmeta
clean-files += abi/libferry_abi.rmeta

# ferry.o is the whole module, so the object that is compiled from ferry.rs needs another name.
# The rule is a static pattern rule because Kbuild finds an object's module from the stem, $*.
# RDMA_RUSTFLAGS comes from drivers/infiniband/rust/Kbuild.module.
RUSTFLAGS_ferry_main.o += $(RDMA_RUSTFLAGS) -L $(obj)/abi --extern ferry_abi
$(obj)/ferry_main.o: $(obj)/%.o: $(src)/ferry.rs $(obj)/abi/ferry_abi.o FORCE
	$(call if_changed_rule,rustc_o_rs)
