# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/roots.rs. prelude.sh runs before each
# step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary directory.
#
# A root here is always a root file system for the guests, and never the superuser. `ferry exec`
# runs a command in one, without a guest.

# Runs in the guests' root, and lays a few of its files out in ./root as another distribution has
# them. There is no ip, modprobe, env or bash, and the symbolic links are of the kinds that
# container images have.
lay_out_small_root() {
	local lib=/usr/lib/x86_64-linux-gnu
	mkdir -p root/usr/bin root/usr/lib64 root/etc/libibverbs.d
	cd root || exit
	ln -s usr/bin bin
	ln -s /usr/lib64 lib64
	ln -s usr/lib64 lib
	ln -s /run/nowhere etc/resolv.conf
	echo 'hosts: files' >etc/nsswitch.conf
	echo 'driver efa' >etc/libibverbs.d/efa.driver
	cp /usr/bin/sh /usr/bin/sleep /usr/bin/ibv_devices usr/bin
	# The libraries that the providers for EFA and for Ferry's RoCE device need. libibverbs is
	# copied with its symbolic link, since Ferry reads rdma-core's version from the name of that
	# link's target.
	ldd $lib/libefa.so.1 /opt/ferry$lib/libferry.so.1 | grep -o '/.* (' | tr -d '(' | sort -u |
		grep -v libibverbs | xargs cp -t usr/lib64 $lib/libefa.so.1
	cp -P $lib/libibverbs.so.1* usr/lib64
	# libibverbs loads a provider by this name, in which 34 is the version of its private ABI.
	ln -s libefa.so.1 usr/lib64/libefa-rdmav34.so
}

make_small_root() {
	cd "$SCRATCH" || exit
	"$FERRY" exec -- bash -ec "$(as_script lay_out_small_root)"
}

make_small_root_and_archive() {
	make_small_root
	tar -czf root.tar.gz -C root .
	# list_programs_and_changed_files looks for files that are newer than this one.
	touch made
}

list_programs_and_changed_files() {
	build/ferry exec --root "$SCRATCH/root.tar.gz" -- sh -c 'echo /usr/bin/*'
	find "$SCRATCH/root" -cnewer "$SCRATCH/made"
}

# The cache keeps an unpacked archive under the start of its hash.
remove_archives_from_the_cache() {
	local archive unpacked
	for archive in "$SCRATCH"/root.tar*; do
		unpacked=$(build/ferry path cache)/archive-$(sha256sum <"$archive" | cut -c-12)
		rm -rf "$unpacked" "$unpacked.lock"
	done
}

# copy_root_with_defect DEFECT: makes $SCRATCH/copy of the small root.
copy_root_with_defect() {
	local defect=$1 copy=$SCRATCH/copy
	rm -rf "$copy"
	cp -a "$SCRATCH/root" "$copy"
	case $defect in
	no_shell) rm "$copy/usr/bin/sh" ;;
	# The link's target exists on the host, but not in the root.
	dangling_shell) ln -sf /usr/bin/dash "$copy/usr/bin/sh" ;;
	# `docker save` writes an image's layers and a manifest, and not its files.
	docker_save)
		rm "$copy/bin"
		touch "$copy/manifest.json"
		;;
	# This sets the ELF header's e_machine, at offset 18, to EM_AARCH64, which is octal 267.
	arm64_shell) printf '\267' | dd of="$copy/usr/bin/sh" bs=1 seek=18 conv=notrunc ;;
	no_libibverbs) rm "$copy"/usr/lib64/libibverbs* ;;
	# The library's file name has the version of rdma-core, here 44.
	old_libibverbs)
		mv "$copy"/usr/lib64/libibverbs.so.1.* "$copy/usr/lib64/libibverbs.so.1.14.44.0"
		ln -sf libibverbs.so.1.14.44.0 "$copy/usr/lib64/libibverbs.so.1"
		;;
	text_file)
		rm -r "$copy"
		echo text >"$copy"
		;;
	*) return 1 ;;
	esac
}

# mount_and_run ROOT COMMAND-LINE: runs in a mount namespace.
mount_and_run() {
	local root=$1 command_line=$2
	mount -t tmpfs tmpfs "$root/srv"
	echo mounted >"$root/srv/file"
	build/ferry run --timeout 600 --cpus 1 --root "$root" -- sh -ec "cat /srv/file; $command_line"
}

count_files_on_host_and_in_guest() {
	local count='find /usr/include /usr/share/man -type f -size +0 | wc -l' root
	root=$(build/ferry path root-files)
	build/ferry exec -- sh -c "$count"
	# There are over 4000 files, so with this limit virtiofsd cannot keep them all open.
	ulimit -n 3000
	unshare --map-current-user --keep-caps --mount bash -ec "$(as_script mount_and_run)" bash "$root" "$count"
}

use_escaping_archive() {
	local cache
	cache=$(build/ferry path cache)
	cp tools/tests/steps/make_escaping_archive.py "$SCRATCH"
	cd "$SCRATCH" || exit
	echo kept >kept
	"$FERRY" exec -- python3 make_escaping_archive.py "$SCRATCH"

	"$FERRY" exec --root root.tar -- true || echo "status $?"
	# find fails if another test removes its entry of the cache during the search. It searches the
	# other entries all the same, and the test looks at what it prints.
	find "$SCRATCH" "$cache" -maxdepth 2 -name escaped || true
	cat kept
}

# guest_uses_its_suite SUITE
guest_uses_its_suite() {
	local suite=$1
	./direct_transfer
	grep -q -e "$suite" /etc/apt/sources.list
	jq --version
	env -C /usr/share/doc/rdma-core/tests python3 run_tests.py tests.test_pd
}

# make_debian_archive SUITE: a root with nothing but rdma-core and what that needs.
make_debian_archive() {
	local suite=$1 apt_options
	# mmdebstrap gets the host's settings for the network, or an empty comment if there are
	# none.
	apt_options=$(apt-config dump | grep -E '^Acquire::(Check-|Retries|https?::)' || echo //)
	mmdebstrap --quiet --variant=essential --include=ibverbs-providers,ibverbs-utils \
		--keyring="$(build/ferry path toolchain)/usr/share/keyrings/debian-archive-keyring.gpg" \
		--aptopt="$apt_options" "$suite" "$SCRATCH/root.tar" ${FERRY_MIRROR:+"$FERRY_MIRROR"}
}
