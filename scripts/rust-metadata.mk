# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Read after the kernel's Makefile. Its own goals would first rebuild what a headers package brings.

PHONY += rust-metadata
.PHONY: rust-metadata
rust-metadata:
	$(Q)$(MAKE) $(build)=scripts $(if $(CONFIG_X86),scripts/target.json,scripts/Makefile)
	$(Q)$(MAKE) $(build)=rust OBJCOPY=true cmd_objtool= cmd_gen_objtooldep= cmd_gendwarfksyms= \
		rust/kernel.o
