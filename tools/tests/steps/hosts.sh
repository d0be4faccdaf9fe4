# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/hosts.rs. They change the host, and
# so run only on a private host, a throwaway overlay of the real one, which
# tools/tests/src/hosts/private.rs makes. They start in the checkout of the user "tester".
# prelude.sh runs before each step.
#
# Setup is Ferry's download and build, on first use, of all that its guests need.

apt_install() {
	local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends)
	"${apt[@]}" update
	"${apt[@]}" install "$@"
}

# Removes mmdebstrap and uidmap, so that setup has to install them or do without.
remove_setup_tools() {
	dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' mmdebstrap uidmap 2>/dev/null |
		sed -n 's/^installed //p' | xargs -r apt-get -qq -y remove
	[ -z "$(type -p mmdebstrap newuidmap)" ]
}

set_up_host_with_namespaces() {
	remove_setup_tools
	apt_install ca-certificates debian-archive-keyring mmdebstrap uidmap
	# This gives the tester the usual range of subordinate ids, for user namespaces.
	echo tester:100000:65536 | tee /etc/subuid /etc/subgid
	mount -t tmpfs -o size=16m,mode=1777 tmpfs /tmp
}

# Writes settings that would break any build of Ferry that read them.
write_broken_cargo_configuration() {
	printf '#!/bin/sh\nexit 1\n' >~/wrapper
	chmod +x ~/wrapper
	cat >>~/.cargo/config.toml <<-END

		[build]
		rustc-wrapper = "$HOME/wrapper"
		rustflags = ["-Clink-arg=-fuse-ld=mold"]

		[target.x86_64-unknown-linux-gnu]
		rustflags = ["-Ctarget-cpu=native", "-Clink-arg=-fuse-ld=mold"]
	END
}

check_no_sudo() { [ "$(sudo -n id -u 2>/dev/null)" != 0 ]; }

check_host_with_namespaces() {
	unshare --map-auto --map-root-user true
	check_no_sudo
	# /tmp must have only the 16 MiB that it was mounted with.
	{ head -c 17M /dev/zero >/tmp/large; } 2>&1 | grep -q 'No space left'
	rm /tmp/large
}

set_up_host_with_sudo() {
	apt_install sudo
	remove_setup_tools
	echo 'tester ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester
}

take_sudo_away() { rm /etc/sudoers.d/tester; }

check_host_with_sudo() {
	unshare --user true 2>&1 | grep -q 'Operation not permitted'
	[ "$(sudo -n id -u)" = 0 ]
}

check_container() {
	local namespace
	# This is the mask of Docker's default capabilities.
	grep -q '^CapEff:.00000000a80425fb$' /proc/self/status
	for namespace in --user --mount --pid --net; do
		unshare $namespace true 2>&1 | grep -q 'Operation not permitted'
	done
	mount -t tmpfs tmpfs /tmp 2>&1 | grep -q 'permission denied'
	[ ! -e /dev/kvm ]
	# Docker's default size of /dev/shm is 64 MiB.
	[ "$(df --block-size 1M --output=size /dev/shm | tail -n 1)" -eq 64 ]
	[ "$(stat -c '%U %a' .)" = 'tester 700' ]
}

make_demo() { make demo; }

build_and_run_a_sample() {
	rm -f srd_transfer
	build/ferry exec -- cc -O2 -o srd_transfer samples/srd_transfer.c -lefa -libverbs
	build/ferry run --guests 2 --timeout 600 --share . -- ./srd_transfer
}

use_jq() {
	build/ferry run --timeout 600 --package jq -- jq -n '6 * 7'
	build/ferry exec --package jq -- jq -n '6 * 8'
}

# Appends an empty line to the command's source and to the driver's, so that both are built again.
change_sources() {
	echo | tee -a tools/ferry/src/main.rs drivers/infiniband/hw/ferry/ferry.rs
}

list_files_of_other_owners() {
	find /home/tester /tmp -mindepth 1 ! '(' -user tester -group tester ')' | head
}

PRIVATE_DIR=/home/tester/share

make_private_file() {
	umask 077
	mkdir -p $PRIVATE_DIR
	echo host >$PRIVATE_DIR/file
}

change_private_file_in_a_guest() {
	build/ferry run --timeout 600 --share $PRIVATE_DIR -- sh -c 'sed -i s/host/read/ file; echo written >>file'
}

print_and_remove_private_file() {
	cat $PRIVATE_DIR/file
	rm $PRIVATE_DIR/file
}
