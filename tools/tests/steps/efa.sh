# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/efa.rs. prelude.sh runs before each
# step. A function named guest_... runs in each guest.
#
# $FERRY_RANK is the guest's number.

# load_by_alias DEVICE: loads a PCI device's module as udev does at boot, and prints its driver.
load_by_alias() {
	local device=$1
	modprobe "$(cat "$device/modalias")"
	ibv_devinfo | grep -q PORT_ACTIVE
	basename "$(readlink "$device/driver")"
}

guest_loads_drivers_as_udev_does() {
	local device
	mkdir -p /etc/modprobe.d
	# The softdep line is taken from the manual, so that the manual's advice is what is tested.
	sed -n 's/^ \+\(softdep .*\)/\1/p' Documentation/infiniband/ferry.rst >/etc/modprobe.d/ferry.conf
	device=$(realpath /sys/class/infiniband/efa_0/device)
	rmmod efa
	load_by_alias "$device"

	rmmod efa ferry
	rm "$(modinfo -n ferry)"
	load_by_alias "$device"
}

guest_runs_32_ranks() {
	if [ "$FERRY_RANK" != 0 ]; then
		return
	fi
	# An MPI rank that waits has to sleep. By yielding it would give up its guest's CPU, but not
	# the host's. The sleep is 20 ms, and 4096 is the size in bytes of the program's largest
	# message.
	mpirun -n 32 --mca mpi_yield_when_idle 1 \
		--mca threads_pthreads_yield_strategy nanosleep \
		--mca threads_pthreads_nanosleep_time 20000000 \
		build/tests/collectives 4096 </dev/null
}
