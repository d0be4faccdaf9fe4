# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/robustness.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary
# directory.
#
# The launcher is the `ferry run` process on the host.

# Prints many lines, and then the word that it reads with its uptimes before and after the read.
guest_times_its_wait_for_input() {
	local before after word
	seq 200000
	read -r before _ </proc/uptime
	echo waiting
	read -r word
	read -r after _ </proc/uptime
	# This shows that the device still works.
	ibv_devinfo >/dev/null
	echo "$word $before $after"
}

guest_runs_out_of_memory() {
	# A daemon holds the input open, and does not read it. The run must end all the same.
	exec 3<&0
	setsid sleep 900 <&3 &
	# The launcher must not take the "DEBUG:" in this line for a kernel's "BUG:".
	echo '<3>mine: DEBUG: all is well' >/dev/kmsg
	# tail buffers this endless line until the memory runs out.
	tail /dev/zero
}

free_kilobytes() {
	awk '/^MemFree/ { print $2 }' /proc/meminfo
}

# The kernel's reserve, min_free_kbytes, is raised over what is free, and then no program allocates.
# To the OOM killer that state is the same as an allocation that retries under GFP_NOFS, which
# cannot be caused at will.
guest_raises_its_reserve_over_free_memory() {
	local memory_hog
	# Little memory is to spare in the DMA zone, in the CPUs' own lists or in the caches.
	echo 1 >/proc/sys/vm/lowmem_reserve_ratio
	echo 10000 >/proc/sys/vm/percpu_pagelist_high_fraction
	echo 3 >/proc/sys/vm/drop_caches

	# dd fills a buffer of all but about 60 MB, and then blocks on the pipe.
	mkfifo /tmp/pipe
	dd if=/dev/zero of=/tmp/pipe bs="$(($(free_kilobytes) - 60000))K" count=1 &
	memory_hog=$!
	exec 3</tmp/pipe
	# The first byte shows that the buffer is full.
	head -c 1 <&3 >/dev/null

	# What is left differs by 10 MB from boot to boot, so it is measured again. The reserve must
	# also exceed what the kernel can reclaim, about 7 MB. It must stay under twice what is free, or
	# atomic allocations would fail and the kernel would warn.
	echo $(($(free_kilobytes) + 30000)) >/proc/sys/vm/min_free_kbytes
	wait $memory_hog
}

# In a mount namespace, makes the CPU claim to have KVM, and /dev/kvm a second /dev/null.
fake_kvm_and_run() {
	local name accel
	printf 'processor\t: 0\nflags\t\t: vmx\n' >"$SCRATCH/cpuinfo"
	mkdir "$SCRATCH/proc" "$SCRATCH/dev"
	# A sandbox can mount a new /proc only while one is visible of which no part is covered.
	# /proc/cpuinfo is about to be covered, so this keeps a whole /proc in sight.
	mount --rbind /proc "$SCRATCH/proc"
	mount --bind "$SCRATCH/cpuinfo" /proc/cpuinfo
	mount -t tmpfs tmpfs "$SCRATCH/dev"
	for name in null zero full random urandom tty kvm; do
		touch "$SCRATCH/dev/$name"
		mount --bind "/dev/${name/kvm/null}" "$SCRATCH/dev/$name"
	done
	mount --rbind "$SCRATCH/dev" /dev

	for accel in auto kvm; do
		build/ferry run --timeout 600 --accel $accel -- echo ran 2>&1 || echo "status $?"
	done
	# This counts the lines that give a reason for not using KVM.
	build/ferry run --timeout 2 --accel tcg -- sleep 9 2>&1 | grep -c 'KVM.(' || true
}

run_with_broken_kvm() {
	# The user keeps its id. As a namespace's root user, ferry would try to keep its runs in
	# /tmp/ferry-0, which is the real root user's.
	unshare --mount --map-current-user --keep-caps bash -ec "$(as_script fake_kvm_and_run)"
}

# qemu_with_qtest LINE: becomes a QEMU whose arguments are LINE, as `ferry device` has printed it,
# and that takes commands of its test protocol on standard input.
qemu_with_qtest() {
	local quoted_arguments=$1
	exec build/ferry toolchain --writable /tmp /tmp -- sh -c \
		"exec timeout 60 qemu-system-x86_64 -S -nodefaults -display none -qtest stdio $quoted_arguments"
}
