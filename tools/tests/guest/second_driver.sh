#!/bin/sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Hands the first of a guest's two RoCE NICs from ferry to the sample driver, and lists the RDMA
# devices. The kernel has Ferry's patches, so both drivers share the rdma crate.
set -eu

address=$(basename "$(readlink /sys/class/infiniband/ferry_0/device)")
modprobe rdma_minimal
echo "$address" >/sys/bus/pci/drivers/ferry/unbind
echo "$address" >/sys/bus/pci/drivers/rdma_minimal/bind
echo /sys/class/infiniband/*
