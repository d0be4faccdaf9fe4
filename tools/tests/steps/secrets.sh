# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/secrets.rs. Nothing here connects to
# the proxy, the mirror or the registry. prelude.sh runs before each step. $SCRATCH is the test's
# temporary directory.
#
# The toolchain is the Debian root file system in which Ferry keeps its compilers and QEMU.

# in_toolchain COMMAND-LINE [OPTION...]: runs the command line in the toolchain, where the password
# is in the file /mnt/password.
in_toolchain() {
	local command_line=$1
	shift
	build/ferry toolchain "$@" --read-only "$SCRATCH" /mnt -- sh -c "$command_line"
}

look_for_the_password() {
	local password name root
	# The password is random, since a fixed one would be in this file, whose text is itself on a
	# command line.
	password=$(mktemp -u XXXXXXXXXXXX)
	echo "$password" >"$SCRATCH/password"
	export http_proxy=http://me:$password@127.0.0.1:9
	# %40 is a URL's form of @, which must be decoded for auth.conf.
	export FERRY_MIRROR=http://me:%40$password@127.0.0.1:9/debian
	export FERRY_SNAPSHOT=http://you:$password@127.0.0.1:9/snapshot
	export APT_CONFIG=$SCRATCH/apt.conf
	echo "Acquire::http::Proxy \"$http_proxy\";" >"$APT_CONFIG"

	# The password reaches apt and the environment, but is not on the command line of the
	# sandbox's first process, which any user can read.
	in_toolchain 'grep -q bwrap /proc/1/cmdline && ! grep -f /mnt/password /proc/1/cmdline'
	in_toolchain 'printenv http_proxy | grep -qf /mnt/password'
	in_toolchain 'apt-config dump | grep -qf /mnt/password'
	in_toolchain 'cat /etc/apt/auth.conf' >"$SCRATCH/auth.conf"
	diff - "$SCRATCH/auth.conf" <<-END
		machine http://127.0.0.1:9/debian login me password @$password
		machine http://127.0.0.1:9/snapshot login you password $password
	END

	# A command without a network gets none of these settings.
	in_toolchain '! { env; apt-config dump; cat /etc/apt/auth.conf; } | grep -f /mnt/password' --offline

	# The toolchain's files and the guests' have none of these settings either.
	unset FERRY_MIRROR FERRY_SNAPSHOT
	# root-files is the guests' root file system.
	for name in toolchain root-files; do
		root=$(build/ferry path $name)
		[ -d "$root/etc/apt" ]
		[ ! -s "$root/etc/apt/auth.conf" ]
		expect_failure grep -E '^Acquire::(Check-|Retries|http)' "$root"/etc/apt/apt.conf.d/*
	done
}

print_cargo_configuration_of_the_toolchain() {
	cat >"$SCRATCH/config.toml" <<-'END'
		build.rustc-wrapper = "sccache"
		net.offline = true
		[target.x86_64-unknown-linux-gnu]
		rustflags = [
		    "-Clink-arg=-fuse-ld=mold",
		]
		  [source.crates-io]
		replace-with = "own"
		[network]
		other = 1
		[registries.own]
		index = "sparse+https://127.0.0.1:9/"
	END
	CARGO_HOME=$SCRATCH build/ferry toolchain -- cat /.cargo/config.toml
}
