# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/hostile.rs. The modules' parameter
# "hole" selects what the driver attempts: `enum Hole` in tools/tests/hostile/hostile.rs has the
# values. prelude.sh runs before each step. A function named guest_... runs in each guest.

# attempt_with_client HOLE: the holes 1 to 6 are aimed at a kernel client, hostile_client.ko.
attempt_with_client() {
	local hole=$1
	insmod rdma_hostile.ko "hole=$hole"
	if ! insmod hostile_client.ko "hole=$hole"; then
		dmesg | tail
		exit 1
	fi
	rmmod hostile_client
	rmmod rdma_hostile
	# This calls any netdev notifier that the driver has left registered, which hole 4 attempts
	# by leaking a `Builder`. The MTU is arbitrary, but must differ from the last one.
	ip link set eth0 mtu "150$hole"
}

# With hole 7, the driver keeps a process's pinned page and a page of its own, and drops them at its
# next probe. By then the device has a new IOMMU domain, which warns if they are unmapped from it.
attempt_late_dma_unmap() {
	local register_mr=$1 driver=/sys/bus/pci/drivers/rdma_hostile device
	insmod rdma_hostile.ko hole=7
	perl -e "$register_mr"
	device=$(realpath $driver/0000:*)
	# The DMA API's checker would report the leak at this unbind, but safe code may leak. So the
	# checker is told to report only a driver named "none".
	echo none >/sys/kernel/debug/dma-api/driver_filter
	basename "$device" >$driver/unbind
	echo >/sys/kernel/debug/dma-api/driver_filter
	# Changing the type and changing it back gives the device a new IOMMU domain.
	echo identity >"$device"/iommu_group/type
	echo DMA >"$device"/iommu_group/type
	basename "$device" >$driver/bind
}

# guest_loads_hostile_driver CODE: the argument is the text of register_mr.pl.
guest_loads_hostile_driver() {
	local register_mr=$1 hole
	# This frees the device for the hostile driver.
	rmmod ferry
	for hole in 1 2 3 4 5 6; do
		attempt_with_client $hole
	done
	attempt_late_dma_unmap "$register_mr"
}
