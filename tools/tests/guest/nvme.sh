# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
#
# Functions for the kernel's NVMe over Fabrics. export_disk and withdraw_disk are for the target.
# They need only sh, so that ferry-rsh can call them in another guest. The others are for the guest
# that uses the disk, the NVMe host, and need lib.sh.

NVMET=/sys/kernel/config/nvmet
DISK=/dev/nvme0n1

# export_disk USE_SRQ [ADDRESS]: makes this guest a target with a disk of 16 MiB in memory. USE_SRQ
# is 0 or 1, and the address is by default the guest's own.
export_disk() (
	set -e
	use_srq=$1
	# Guest N has the address 192.0.2.(N + 1), and $FERRY_RANK is N.
	address=${2:-192.0.2.$((FERRY_RANK + 1))}
	case $address in
	*:*) family=ipv6 ;;
	*) family=ipv4 ;;
	esac

	modprobe nvmet_rdma "use_srq=$use_srq"
	if [ ! -d $NVMET ]; then
		mount -t configfs none /sys/kernel/config
	fi
	truncate -s 16M /dev/shm/disk
	cd $NVMET
	mkdir subsystems/ferry subsystems/ferry/namespaces/1 ports/1
	echo 1 >subsystems/ferry/attr_allow_any_host
	printf /dev/shm/disk >subsystems/ferry/namespaces/1/device_path
	echo 1 >subsystems/ferry/namespaces/1/buffered_io
	echo 1 >subsystems/ferry/namespaces/1/enable
	echo rdma >ports/1/addr_trtype
	echo $family >ports/1/addr_adrfam
	echo "$address" >ports/1/addr_traddr
	# 4420 is the standard port of NVMe over RDMA.
	echo 4420 >ports/1/addr_trsvcid
	ln -s $NVMET/subsystems/ferry ports/1/subsystems/
)

# Undoes export_disk.
withdraw_disk() (
	set -e
	rm $NVMET/ports/1/subsystems/ferry /dev/shm/disk
	rmdir $NVMET/ports/1 $NVMET/subsystems/ferry/namespaces/1 $NVMET/subsystems/ferry
	rmmod nvmet_rdma
)

# connect_disk ADDRESS: makes the target's disk this guest's $DISK.
connect_disk() {
	target_address=$1
	modprobe nvme_rdma
	nvme connect -t rdma -a "$target_address" -s 4420 -n ferry --hostnqn nqn.2014-08.org.example:guest \
		--nr-io-queues 2 --queue-size 16 --reconnect-delay 1 --ctrl-loss-tmo 120
	eventually test -b $DISK
}

disconnect_disk() {
	nvme disconnect -n ferry | grep 'disconnected 1 controller'
	eventually test ! -e $DISK
}

# verify_disk SIZE [FIO-OPTION...]: writes at random and reads back. The small blocks go inline in
# an NVMe command, and the large ones by RDMA.
verify_disk() {
	verified_size=$1
	shift
	fio --name verify --filename $DISK --allow_file_create 0 --direct 1 --ioengine libaio \
		--iodepth 8 --rw randwrite --bsrange 4k-128k --size "$verified_size" --verify crc32c \
		--verify_fatal 1 --verify_state_save 0 --thread "$@"
}
