# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/mirrors.rs. prelude.sh runs before
# each step. $SCRATCH is the test's temporary directory.
#
# The toolchain is the Debian root file system in which Ferry keeps its compilers and QEMU. The
# cache is the directory in which Ferry keeps its downloads.

locked_date() { sed -n 's/^date=//p' debian.lock; }

# Prints the kernel's release, and makes these in $SCRATCH out of the real cache:
#
#   cache/      a cache that has all but the kernel's packages
#   mirror/     a signed archive that has those packages
#   snapshots/  the same archive, under the date of debian.lock
#   my debs/    the same packages, named as a browser might save them
copy_kernel_packages() {
	local cache release debs deb name file
	local suite=$SCRATCH/mirror/dists/trixie-backports
	local index=$suite/main/binary-amd64/Packages
	cache=$(build/ferry path cache)
	release=$(build/ferry prepare -- -s kernelrelease)
	# shellcheck disable=SC2012 # the newest is wanted
	debs=$(dirname "$(ls -t "$cache"/debs-*/lists/*InRelease | head -n 1)")/..

	mkdir -p "$SCRATCH/cache" "$SCRATCH/my debs" "${index%/*}" "$SCRATCH/snapshots"
	ln -s "$(build/ferry path toolchain)" "$cache"/debian-????????????/ "$SCRATCH/cache"
	cp "$debs"/lists/*InRelease "$suite/InRelease"
	build/ferry toolchain --read-only "$debs/lists" /mnt -- \
		sh -c '/usr/lib/apt/apt-helper cat-file /mnt/*_Packages*' >"$index"
	for deb in "$debs"/*.deb; do
		name=$(basename "$deb" .deb)
		ln -s "$deb" "$SCRATCH/my debs/$name (1).DEB"
		sed -n "s|^Filename: \(.*/${name}_.*\)|\1|p" "$index" | while read -r file; do
			mkdir -p "$SCRATCH/mirror/${file%/*}"
			ln -s "$deb" "$SCRATCH/mirror/$file"
		done
	done
	ln -s ../mirror "$SCRATCH/snapshots/$(locked_date)"
	echo "$release"
}

# list_cached_files_that_contain TEXT
list_cached_files_that_contain() {
	local text=$1
	grep -rlI "$text" "$SCRATCH"/cache/debs-* || true
}

remove_kbuild_package() { rm "$SCRATCH/my debs"/linux-kbuild*; }

# Makes a copy of Ferry that wants a kernel which no archive has.
copy_ferry_for_linux_5_1() {
	cp -a scripts debian.lock build/ferry "$SCRATCH"
	echo 5.1 >"$SCRATCH/scripts/kernel-series"
}

# make_archive NAME SERIES: an unsigned archive whose only package is the source of Linux SERIES,
# such as 7.3.
make_archive() {
	local dists=$SCRATCH/$1/dists series=$2
	mkdir -p "$dists"/{trixie,trixie-backports}/main/binary-amd64
	touch "$dists/trixie/main/binary-amd64/Packages"
	printf 'Package: linux-source-%s\nVersion: 1\nArchitecture: all\nFilename: a.deb\nSize: 1\n' "$series" \
		>"$dists/trixie-backports/main/binary-amd64/Packages"
}

make_small_archives() {
	make_archive current 7.3
	make_archive later 7.30
	make_archive closed 7.3
	rm -r "$SCRATCH/closed/dists/trixie-backports"
	make_archive "snapshots/$(locked_date)" 7.3
}

# run_hook ADDRESS MIRROR: runs in the toolchain. It calls scripts/choose-archive as mmdebstrap
# does, and then prints the URL from which apt would take the kernel.
run_hook() {
	local server=http://$1 mirror=$2 root
	root=$(mktemp -d)
	mkdir -p "$root"/{etc/apt/sources.list.d,var/lib/apt/lists,var/cache/apt}
	echo "deb $server/$mirror trixie main" >"$root/etc/apt/sources.list"
	printf 'Dir "%s"; Acquire::AllowInsecureRepositories "1"; APT::Sandbox::User "root";' "$root" >"$root/conf"
	export MMDEBSTRAP_APT_CONFIG=$root/conf APT_CONFIG=$root/conf
	# The login must show neither in the hook's notice nor in apt's URL.
	export FERRY_SNAPSHOT=http://me:secret@$1/snapshots
	scripts/choose-archive "$root" 2>&1
	apt-get --print-uris --allow-unauthenticated download linux-source-7.3 | cut -d"'" -f2
}

# choose_archive ADDRESS MIRROR
choose_archive() {
	exec build/ferry toolchain -- bash -ec "$(as_script run_hook)" bash "$@"
}

make_demo_in_a_copy() {
	git ls-files -z --cached --others --exclude-standard | xargs -0 cp -a --parents -t "$SCRATCH"
	export FERRY_CACHE=$SCRATCH/cache
	make -C "$SCRATCH" demo
}
