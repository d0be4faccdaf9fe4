# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for what ordinary programs, which use no RDMA, expect of a guest on the default kernel.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.

case_kernel_is_debians() { grep -E '^Linux version .*-amd64 \(debian-kernel@' /proc/version; }

case_namespaces() {
	expect_equal "the first process" "$(unshare --user --map-root-user --pid --net --fork sh -c 'echo $$')" 1
}

case_cgroups() {
	mkdir /sys/fs/cgroup/test
	echo +memory >/sys/fs/cgroup/cgroup.subtree_control
	echo 64M >/sys/fs/cgroup/test/memory.max
	rmdir /sys/fs/cgroup/test
}

case_packet_sockets_and_io_uring() {
	# The ring has 4 entries, and struct io_uring_params has 120 bytes.
	python3 -S - <<-'END'
		import _socket, ctypes
		_socket.socket(_socket.AF_PACKET, _socket.SOCK_RAW).bind(("eth0", 0))
		IO_URING_SETUP = 425
		assert ctypes.CDLL(None).syscall(IO_URING_SETUP, 4, ctypes.create_string_buffer(120)) > 0
	END
}

# The kernel loads the module for VLANs by itself, and the one for ext4 is found by its alias.
case_vlans_and_ext4() {
	ip link add link eth0 name eth0.5 type vlan id 5
	ip link delete eth0.5
	modprobe fs-ext4
	grep -w ext4 /proc/filesystems
}

case_cpus() {
	# A guest has two CPUs by default.
	expect_equal "the CPUs" "$(nproc)" 2
	/lib64/ld-linux-x86-64.so.2 --help | grep 'x86-64-v3 (supported'
	# The clock rate must be plausible: from 500 MHz to 10 GHz.
	awk '/^cpu MHz/ && ($4 < 500 || $4 > 10000) { exit 1 }' /proc/cpuinfo
	# libfabric loads libpsm2, whose constructor depends on the instruction set and on the clock
	# rate.
	fi_info -l | grep efa
}

# Opening each node has the kernel load its module.
case_loop_and_tun_need_no_modprobe() {
	truncate -s 1M /tmp/image
	losetup --detach "$(losetup --find --show /tmp/image)"
	ip tuntap add tap0 mode tap
	ip link delete tap0
	# Any user may open /dev/net/tun. The user's id is arbitrary.
	setpriv --reuid 1234 sh -c ': <>/dev/net/tun'
}
