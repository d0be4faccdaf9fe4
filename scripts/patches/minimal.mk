# SPDX-License-Identifier: GPL-2.0
#
# The Makefile that samples/minimal has as a driver in the kernel's tree. scripts/patches/check
# copies it there. With CONFIG_INFINIBAND_FERRY as its option, the sample is built whenever ferry.ko
# is.

obj-$(CONFIG_INFINIBAND_FERRY) += rdma_minimal.o
rdma_minimal-y := minimal.o

RUSTFLAGS_minimal.o += $(RDMA_RUSTFLAGS)
