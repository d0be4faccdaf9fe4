# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) that tools/tests/src/hosts/private.rs calls. They make a copy of the
# host that a test may change. prelude.sh runs before each step. $SCRATCH is the test's temporary
# directory.
#
# Setup is Ferry's download and build, on first use, of all that its guests need.

# copy_checkout DIR: copies the checkout's files as they are, committed or not.
copy_checkout() {
	local copy=$1
	mkdir -p "$copy"
	git ls-files -z --cached --others --exclude-standard |
		tar -c --null -T - --ignore-failed-read 2>/dev/null | tar -x --no-same-owner -C "$copy"
}

make_testers_home() {
	local home=$SCRATCH/home/tester cargo_config=${CARGO_HOME:-$HOME/.cargo}/config.toml
	copy_checkout "$home/ferry"
	chmod 755 "$SCRATCH/home"
	# Cargo must find its registry as it does on the real host. The table [build] is left out,
	# since write_broken_cargo_configuration in hosts.sh adds one.
	mkdir "$home/.cargo"
	if [ -e "$cargo_config" ]; then
		sed '/^\[build\]/,/^$/d' "$cargo_config" >"$home/.cargo/config.toml"
	fi
}

# The steps below must run only in a private mount namespace.

# Starts in the test's directory. Afterwards nothing that a setup writes reaches the real host.
cover_the_host() {
	local top
	# resolv.conf and hosts may be mounts or links into /run, which the mounts below would hide.
	# So they are copied now, and put back afterwards.
	cp -L /etc/resolv.conf /etc/hosts .
	for top in etc usr var; do
		mkdir -p upper/$top work/$top
		mount -t overlay -o lowerdir=/$top,upperdir=upper/$top,workdir=work/$top overlay /$top
	done
	cp --remove-destination resolv.conf hosts /etc
	mount -t tmpfs -o mode=755 tmpfs /run
	mkdir -m 1777 /run/lock tmp
	# This becomes /root, the root user's home.
	mkdir -m 700 root
	for top in home root tmp; do
		mount --no-canonicalize --bind $top /$top
	done

	# The id is arbitrary.
	useradd --uid 54321 --user-group --no-create-home --no-log-init tester
	git init -q /home/tester/ferry
	git -C /home/tester/ferry add .
	cp -R /home/tester/.cargo /root
	chown -R tester: /home/tester
	chmod -R go= /home/tester
}

# Gives /dev, /proc/sys and /sys the form that they have in a container. There is no /dev/kvm.
mount_as_docker_does() {
	mount -t tmpfs -o mode=755,size=64m tmpfs /dev
	cd /dev || exit
	mknod -m 666 null c 1 3
	mknod -m 666 zero c 1 5
	mknod -m 666 full c 1 7
	mknod -m 666 random c 1 8
	mknod -m 666 urandom c 1 9
	mknod -m 666 tty c 5 0
	mkdir pts shm
	mount -t devpts -o newinstance,ptmxmode=666 devpts pts
	mount -t tmpfs -o size=64m,nosuid,nodev,noexec shm shm
	ln -s pts/ptmx /proc/self/fd .
	ln -s fd/0 stdin
	ln -s fd/1 stdout
	ln -s fd/2 stderr
	mount --bind -o ro /proc/sys /proc/sys
	mount -o remount,bind,ro /sys
}
