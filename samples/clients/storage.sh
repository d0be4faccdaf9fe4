# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# What the storage clients share.

TARGET=/sys/kernel/config/target

# Makes a disk of 64 MiB in memory, and puts it at LUN 0 of the target's portal group in $1.
add_disk() {
	modprobe target_core_file
	mkdir -p $TARGET/core/fileio_0/disk "$1/lun/lun_0"
	echo fd_dev_name=/dev/shm/disk,fd_dev_size=67108864,fd_buffered_io=1 >$TARGET/core/fileio_0/disk/control
	echo 1 >$TARGET/core/fileio_0/disk/enable
	ln -s $TARGET/core/fileio_0/disk "$1/lun/lun_0/disk"
}

# Prints the SCSI disk, once there is one. The guests have no udev, and no disk of their own.
find_disk() {
	timeout 60 sh -c 'until ls /dev/sd? 2>/dev/null; do sleep 0.2; done'
}

# verify FILE [OPTION...]: writes at random past the page cache, reads back, and checks.
verify() {
	fio --name verify --size "$SIZE" --direct 1 --ioengine libaio --iodepth 8 --rw randwrite \
		--bsrange 4k-256k --randrepeat 0 --verify crc32c --verify_fatal 1 --verify_state_save 0 \
		--thread --output /tmp/fio --filename "$@"
}
