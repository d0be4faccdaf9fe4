# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/install.rs. prelude.sh runs before
# each step. A function named guest_... runs in each guest. $SCRATCH is the test's temporary
# directory.
#
# The bundle is the self-contained build of Ferry that `make bundle` makes. The toolchain is the
# Debian root file system in which Ferry keeps its compilers and QEMU. The cache is the directory in
# which Ferry keeps what it has downloaded and built.

PREFIX_DIR="${SCRATCH-}/a prefix"

# Other tests are reading the bundle's files, so make must not write them again.
make_with_bundle() { make --assume-old bundle-files "$@"; }

# install_run_and_uninstall BUNDLE
install_run_and_uninstall() {
	local bundle=$1
	# An earlier install, which has files that the bundle lacks, among another program's files.
	mkdir -p "$PREFIX_DIR"/{bin,lib/ferry,share/doc/ferry,share/man/man1}
	touch "$PREFIX_DIR"/{bin/ferry,lib/ferry/{manifest,root.erofs,stale},share/doc/ferry/old.rst}
	touch "$PREFIX_DIR"/{bin/other,share/man/man1/other.1}

	make_with_bundle install PREFIX="$PREFIX_DIR"
	diff --recursive --no-dereference --exclude 'other*' "$bundle" "$PREFIX_DIR"
	# This installs to the same place again, by way of DESTDIR.
	make_with_bundle install DESTDIR="$SCRATCH" PREFIX="/a prefix"

	FERRY_CACHE=$SCRATCH/cache "$PREFIX_DIR/bin/ferry" run --timeout 900 -- rdma link
	# The run must have built nothing.
	if [ -e "$SCRATCH/cache" ]; then
		[ -z "$(ls -A "$SCRATCH/cache")" ]
	fi

	make uninstall PREFIX="$PREFIX_DIR"
	[ "$(find "$PREFIX_DIR" ! -type d -printf '%f\n' | sort | xargs)" = 'other other.1' ]
}

# build_and_extract_package BUNDLE
build_and_extract_package() {
	local bundle=$1 package
	make_with_bundle deb
	test -s build/ferry-dkms_*_all.deb
	package=$(echo build/ferry_*_amd64.deb)
	[ -z "$(dpkg-deb --field "$package" Depends)" ]

	build/ferry toolchain --offline --writable "$SCRATCH" /mnt -- dpkg-deb --extract "$package" /mnt
	diff --recursive --no-dereference --exclude share "$bundle" "$SCRATCH/usr"
	test -s "$SCRATCH/usr/share/man/man1/ferry-run.1.gz"
	test -s "$SCRATCH/usr/share/zsh/vendor-completions/_ferry"
	FERRY_CACHE=$SCRATCH/cache "$SCRATCH/usr/bin/ferry" doctor
}

# Runs the installed program with an empty directory over the checkout.
installed_ferry() {
	"$checkout/tools/tests/bwrap" --dev-bind / / --tmpfs "$checkout" "$PREFIX_DIR/bin/ferry" "$@"
}

# guest_loads_the_minimal_driver [DIR]
guest_loads_the_minimal_driver() {
	local dir=${1-.}
	rmmod ferry
	insmod "$dir/rdma_minimal.ko"
	rdma dev
	rdma link
	rmmod rdma_minimal
}

guest_loads_both_modules() {
	insmod hello/build/hello.ko
	guest_loads_the_minimal_driver minimal/build
}

use_installed_ferry() {
	local checkout=$PWD
	make_with_bundle install PREFIX="$PREFIX_DIR"
	export FERRY_CACHE=$SCRATCH/cache
	mkdir -p "$SCRATCH/my work/hello"
	cd "$SCRATCH/my work" || exit
	# The `find` at the end compares the installed files' times with this file's.
	touch started
	cp -R "$PREFIX_DIR"/share/doc/ferry/examples/{direct_transfer.c,minimal} .

	# shellcheck disable=SC2016 # the inner shell expands it
	installed_ferry exec -- sh -c 'cc direct_transfer.c $(pkg-config --cflags --libs libferry libibverbs)'
	installed_ferry run --package jq -- jq -n '"jq says \(6 * 7)"'

	echo 'obj-m += hello.o' >hello/Makefile
	printf '%s\n' '#include <linux/module.h>' 'MODULE_LICENSE("GPL");' >hello/hello.c
	installed_ferry module hello
	installed_ferry module minimal
	installed_ferry run --device roce --share . -- \
		bash -ec "$(as_script guest_loads_both_modules guest_loads_the_minimal_driver)"

	# Nothing has written to the install.
	[ -z "$(find "$PREFIX_DIR" -newer started)" ]
}

# A `ferry run` holds a shared lock on the cache, as flock does here.
fail_to_clean_a_busy_cache() {
	FERRY_CACHE=$SCRATCH expect_failure flock --shared "$SCRATCH" build/ferry cache clean
}

# serve_and_boot QEMU-ARGUMENT...: runs in the toolchain, and boots with the directories /srv/root,
# the guest's root file system, and /srv/mnt. Debian's kernel has virtiofs built in, so it needs no
# initramfs.
serve_and_boot() {
	local tag shares=()
	local init='mount -t devtmpfs dev /dev; mount -t virtiofs mnt /mnt; . /mnt/test/init'
	for tag in root mnt; do
		# As the root user, virtiofsd insists on capabilities that it cannot have here. So
		# it runs in a user namespace with no ids mapped, where it is nobody, 65534.
		unshare --user /usr/libexec/virtiofsd --sandbox none --log-level error \
			--translate-uid map:0:65534:1 --translate-gid map:0:65534:1 \
			--shared-dir /srv/$tag --socket-path /run/$tag &
		until [ -S /run/$tag ]; do
			kill -0 $!
			sleep 0.1
		done
		shares+=(-chardev "socket,id=$tag,path=/run/$tag" -device "vhost-user-fs-pci,chardev=$tag,tag=$tag")
	done
	cd /srv/mnt/ferry/kernel || exit
	timeout 300 qemu-system-x86_64 -nodefaults -display none -serial stdio \
		-cpu qemu64,+popcnt,+ssse3,+sse4.1,+sse4.2 -kernel image \
		-drive file=modules.erofs,format=raw,if=virtio,readonly=on \
		-drive file=debian-modules.erofs,format=raw,if=virtio,readonly=on \
		-append "console=ttyS0 quiet no_timer_check mitigations=off root=root rootfstype=virtiofs \
			init=/bin/sh -- -c \"$init\"" "$@" "${shares[@]}"
}

# boot_in_a_custom_qemu BUNDLE DEVICE LINE: LINE is the arguments for QEMU that `ferry device` has
# printed.
boot_in_a_custom_qemu() {
	local bundle=$1 device=$2 quoted_arguments=$3
	cp build/tests/verbs "$SCRATCH"
	cp tools/tests/steps/custom_qemu_init.sh "$SCRATCH/init"
	echo "$device" >"$SCRATCH/device"
	eval "set -- $quoted_arguments"
	build/ferry toolchain --offline --writable /tmp /tmp --writable "$SCRATCH" /srv/mnt/test \
		--read-only "$(build/ferry path root-files)" /srv/root \
		--read-only "$PWD/$bundle/lib/ferry" /srv/mnt/ferry -- \
		bash -ec "$(as_script serve_and_boot)" bash "$@"
}

guest_switches_drivers_and_reports() {
	# ferry.ko has no PCI alias, and loading it leaves the device to the C driver, which is
	# bound to it.
	[ -z "$(modinfo -F alias ferry)" ]
	modprobe ferry
	test -d /sys/bus/pci/drivers/efa/0000:*

	rmmod ferry efa
	modprobe ferry
	scripts/efa-report /tmp/report
	head -n 1 /tmp/report
}
