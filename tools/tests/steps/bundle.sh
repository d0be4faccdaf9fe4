# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/bundle.rs. prelude.sh runs before
# each step. $SCRATCH is the test's temporary directory.
#
# The bundle is the self-contained build of Ferry that `make bundle` makes. The toolchain is the
# Debian root file system in which Ferry keeps its compilers and QEMU.

# unpack ARCHIVE: this uses the toolchain's tar, since the host may have no zstd.
unpack() {
	local archive=$1
	rm -rf "$SCRATCH"
	mkdir -p "$SCRATCH"
	build/ferry toolchain --offline -- tar -xf "$archive" -C "$SCRATCH"
}

print_versions_of_the_parts() {
	build/ferry prepare -- -s kernelversion
	build/ferry toolchain --offline -- qemu-system-x86_64 --version | awk '{ print $4; exit }'
	build/ferry toolchain --offline -- rustc --version | cut -d' ' -f2
}

# copy_with_format_999 BUNDLE
# Copies the program and its manifest, and gives the manifest a format that no Ferry knows.
copy_with_format_999() {
	local bundle=$1
	mkdir -p "$SCRATCH/bin" "$SCRATCH/lib/ferry"
	cp "$bundle/bin/ferry" "$SCRATCH/bin"
	sed '/format/s/[0-9]\+/999/' "$bundle/lib/ferry/manifest" >"$SCRATCH/lib/ferry/manifest"
	chmod -R a+rX "$SCRATCH"
}

# demo_in_an_empty_root BUNDLE DESTINATION: runs the demo in a root file system that has nothing but
# the bundle, at DESTINATION.
demo_in_an_empty_root() {
	local bundle=$1 destination=$2
	cp samples/demo.sh "$SCRATCH"
	tools/tests/bwrap --die-with-parent --unshare-all --unshare-user \
		--uid 0 --gid 0 --cap-drop ALL \
		--dev /dev --proc /proc --tmpfs /tmp \
		--ro-bind "$bundle" "$destination" --bind "$SCRATCH" /work --chdir /work \
		--clearenv --setenv PATH /usr/local/bin \
		ferry run --guests 2 --share . -- sh demo.sh
}

# The steps below run in the sandbox of tools/tests/nobody.sh, where `ferry` is the program of
# $BUNDLE.

EXAMPLES=${BUNDLE-}/share/doc/ferry/examples

print_version() { ferry --version; }
run_true() { exec ferry run -- true; }

srd_transfer() {
	cp "$EXAMPLES/srd_transfer.c" .
	ferry exec -- cc -O2 -o srd_transfer srd_transfer.c -lefa -libverbs
	# The file that the guest has written belongs to this user.
	[ -O srd_transfer ]
	ferry run --guests 2 --share . -- ./srd_transfer
}

rc_transfer() {
	ferry run --device roce --guests 2 --share "$EXAMPLES:ro" -- \
		sh -ec 'cc -o /tmp/transfer direct_transfer.c -lferry -libverbs; /tmp/transfer'
}

check_reused_buffer() {
	ferry run --check --share "$EXAMPLES:ro" -- \
		sh -ec 'cc -o /tmp/reused_buffer reused_buffer.c -lefa -libverbs; /tmp/reused_buffer' ||
		echo "status $?"
}

other_drivers() {
	ferry run --device rxe -- rdma link
	ferry run --device siw -- rdma link
	ferry run --driver efa -- sh -c 'rdma link; readlink /sys/class/infiniband/*/device/driver'
}

# A cluster is the guests that `ferry up` leaves running until `ferry down`.
compile_cxx_in_a_cluster() {
	cat >devices.cpp <<-'END'
		#include <infiniband/verbs.h>
		#include <stdexcept>
		#include <cstdio>
		int main()
		{
		    try {
		        throw std::runtime_error(ibv_get_device_name(*ibv_get_device_list(nullptr)));
		    } catch (const std::exception &thrown) {
		        std::printf("caught %s\n", thrown.what());
		    }
		}
	END
	ferry up --share .
	ferry on guest0 -- c++ -o devices devices.cpp -libverbs
	ferry on guest0 -- ./devices
	ferry down
	if ! ferry on guest0 -- true 2>/dev/null; then
		echo "the cluster is down"
	fi
}

# Prints how many IP packets have been sent in the sandbox, or have had no route. Of the two lines
# that start with "Ip:", the first line names the columns, and the second has their values.
count_packets() {
	awk '$1 == "Ip:" && !named { for (i = 2; i <= NF; i++) column[$i] = i; named = 1; next }
		$1 == "Ip:" { print $column["OutRequests"] + $column["OutNoRoutes"] }' /proc/net/snmp
}

# run_and_count_packets OPTION...: exits with the status of the run.
run_and_count_packets() {
	local status=0
	ferry run "$@" -- true || status=$?
	echo "packets: $(count_packets)"
	# A connection to a closed port of the sandbox shows that an attempt would have been
	# counted.
	if ! (: </dev/tcp/127.0.0.1/9) 2>/dev/null && [ "$(count_packets)" != 0 ]; then
		echo "the count works"
	fi
	exit $status
}
