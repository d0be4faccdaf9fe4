# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
#
# The init of a guest in a user's own QEMU, for tools/tests/src/install.rs. boot_in_a_custom_qemu in
# tools/tests/steps/install.sh boots that guest. Init must not end, or the kernel panics.
#
# /mnt/ferry is the bundle's lib/ferry, and /mnt/test is the test's directory on the host, in which
# that step has put `verbs` and `device`. The bundle has the kernel's modules in two images, so
# there are two disks: vda is modules.erofs, with Ferry's modules, and vdb is debian-modules.erofs,
# with Debian's. An overlay joins them.
#
# The bundle is the self-contained build of Ferry that `make bundle` makes.
LOG=/mnt/test/log

mount_modules() {
	mount -t proc proc /proc
	mount -t sysfs sysfs /sys
	mount -t tmpfs tmpfs /run
	for module in /mnt/ferry/kernel/initramfs-modules/*; do
		insmod "$module"
	done
	mkdir -p /run/vda /run/vdb /run/lib/modules
	mount -t erofs -o ro /dev/vda /run/vda
	mount -t erofs -o ro /dev/vdb /run/vdb
	mount -t overlay -o lowerdir=/run/vda:/run/vdb overlay /run/lib/modules
	export MODPROBE_OPTIONS='--dirname /run'
}

# The commands of reboot(2).
RB_AUTOBOOT=0x01234567
RB_POWER_OFF=0x4321fedc

call_reboot() { python3 -c "import ctypes; ctypes.CDLL(None).reboot($1)"; }

# The first boot ends with a hard reset of the machine, which gives the driver no chance to stop the
# device. The second boot ends with an orderly reboot, and the third powers off.
use_efa_and_reboot() {
	modprobe -a ib_uverbs ferry
	# This is an arbitrary test of tools/tests/verbs, which shows that the device moves data.
	if /mnt/test/verbs immediate_data; then
		echo worked >>$LOG
	fi
	echo booted >>$LOG
	case $(grep -c booted $LOG) in
	1) echo b >/proc/sysrq-trigger ;;
	2) call_reboot $RB_AUTOBOOT ;;
	*) call_reboot $RB_POWER_OFF ;;
	esac
}

wait_for_roce_port() {
	modprobe -a virtio_net ferry
	ip link set eth0 up
	for _ in $(seq 300); do
		if grep ACTIVE /sys/class/infiniband/*/ports/1/state >$LOG; then
			break
		fi
		sleep 0.1
	done
	echo o >/proc/sysrq-trigger
	# The power-off takes a moment, and init must not end meanwhile. It spins, because `sleep`
	# could not be loaded once the root file system's device is shut down.
	while :; do :; done
}

export PATH=/usr/sbin:/usr/bin LD_LIBRARY_PATH=/mnt/ferry/provider/usr/lib/x86_64-linux-gnu
mount_modules
read -r device </mnt/test/device
case $device in
efa) use_efa_and_reboot ;;
roce) wait_for_roce_port ;;
esac
