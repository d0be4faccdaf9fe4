# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# Helpers for the storage protocols: iser.sh, srp.sh and nfs.sh. run.sh sources this file.

# The kernel's SCSI target (LIO) is configured through this directory.
TARGET_CONFIGFS=/sys/kernel/config/target

# add_disk PORTAL_GROUP: creates a disk of 64 MiB in memory, and exports it as LUN 0 of the target
# portal group whose configfs directory is PORTAL_GROUP.
add_disk() {
	lun=$1/lun/lun_0
	backstore=$TARGET_CONFIGFS/core/fileio_0/disk
	disk_size=$((64 * 1024 * 1024))

	modprobe target_core_file
	mkdir -p $backstore "$lun"
	echo "fd_dev_name=/dev/shm/disk,fd_dev_size=$disk_size,fd_buffered_io=1" >$backstore/control
	echo 1 >$backstore/enable
	ln -s $backstore "$lun/disk"
}

# Waits up to 60 seconds for a SCSI disk to appear, and prints its path. The guests have no disk of
# their own, so any disk is the target's. They also have no udev to give it a stable name.
wait_for_disk() {
	timeout 60 sh -c 'until ls /dev/sd? 2>/dev/null; do sleep 0.2; done'
}

# write_and_verify FILE [FIO_OPTION...]: writes $SIZE bytes in random order, bypassing the page
# cache, and then reads them back and checks them.
write_and_verify() {
	file=$1
	shift
	fio --name verify --size "$SIZE" --direct 1 --ioengine libaio --iodepth 8 --rw randwrite \
		--bsrange 4k-256k --randrepeat 0 --verify crc32c --verify_fatal 1 --verify_state_save 0 \
		--thread --output /tmp/fio --filename "$file" "$@"
}

# Runs write_and_verify on the target's disk. If the disk has gone, fio must not create a file in
# its place.
write_and_verify_disk() {
	write_and_verify "$(wait_for_disk)" --allow_file_create 0
}
