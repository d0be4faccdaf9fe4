# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# The kernel's NVMe over Fabrics target and host.

NVMET=/sys/kernel/config/nvmet
DISK=/dev/nvme0n1

# export_disk 0|1 [ADDRESS]: exports 16 MiB of memory, with an SRQ or without.
export_disk() (
	set -e
	modprobe nvmet_rdma "use_srq=$1"
	[ -d $NVMET ] || mount -t configfs none /sys/kernel/config
	truncate -s 16M /dev/shm/disk
	cd $NVMET
	mkdir subsystems/ferry subsystems/ferry/namespaces/1 ports/1
	echo 1 >subsystems/ferry/attr_allow_any_host
	printf /dev/shm/disk >subsystems/ferry/namespaces/1/device_path
	echo 1 >subsystems/ferry/namespaces/1/buffered_io
	echo 1 >subsystems/ferry/namespaces/1/enable
	echo rdma >ports/1/addr_trtype
	case ${2-} in *:*) echo ipv6 ;; *) echo ipv4 ;; esac >ports/1/addr_adrfam
	echo "${2:-192.0.2.$((FERRY_RANK + 1))}" >ports/1/addr_traddr
	echo 4420 >ports/1/addr_trsvcid
	ln -s $NVMET/subsystems/ferry ports/1/subsystems/
)

withdraw_disk() {
	rm $NVMET/ports/1/subsystems/ferry /dev/shm/disk &&
		rmdir $NVMET/ports/1 $NVMET/subsystems/ferry/namespaces/1 $NVMET/subsystems/ferry &&
		rmmod nvmet_rdma
}

# connect_disk ADDRESS
connect_disk() {
	modprobe nvme_rdma
	nvme connect -t rdma -a "$1" -s 4420 -n ferry --hostnqn nqn.2014-08.org.example:guest \
		--nr-io-queues 2 --queue-size 16 --reconnect-delay 1 --ctrl-loss-tmo 120
	eventually test -b $DISK
}

disconnect_disk() {
	nvme disconnect -n ferry | grep 'disconnected 1 controller'
	eventually test ! -e $DISK
}

# verify_disk SIZE [OPTION...]: writes at random, in sizes that go inline and that do not, and checks.
verify_disk() {
	size=$1
	shift
	fio --name verify --filename $DISK --allow_file_create 0 --direct 1 --ioengine libaio \
		--iodepth 8 --rw randwrite --bsrange 4k-128k --size "$size" --verify crc32c \
		--verify_fatal 1 --verify_state_save 0 --thread "$@"
}
