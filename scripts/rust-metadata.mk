# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# The goal of scripts/rust-metadata, which has make read this file after the kernel's Makefile. The
# kernel's own goals would first rebuild the generated headers, whose sources are not there.

PHONY += rust-metadata
.PHONY: rust-metadata
# On x86 rustc needs a generated description of its target. Elsewhere there is nothing to generate,
# so the goal in place of target.json is scripts/Makefile, which exists. The objects are empty and
# never linked, so the steps that would process them are turned off.
rust-metadata:
	$(Q)$(MAKE) $(build)=scripts $(if $(CONFIG_X86),scripts/target.json,scripts/Makefile)
	$(Q)$(MAKE) $(build)=rust OBJCOPY=true cmd_objtool= cmd_gen_objtooldep= cmd_gendwarfksyms= \
		rust/kernel.o
