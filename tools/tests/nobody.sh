#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# nobody.sh BUNDLE COMMAND...: runs COMMAND as the user nobody, with no user namespaces, no network
# and an empty home. Of the host it sees only the system's directories, and the bundle, read-only,
# at $BUNDLE.
#
# The sandbox is built in stages, each a function that executes the next. All restrictions are made
# inside a user namespace, so none of them touches the host.
#
# The bundle is the self-contained build of Ferry that `make bundle` makes.
set -eu
host_bundle=$1
shift

forbid_user_namespaces() {
	echo 0 >/proc/sys/user/max_user_namespaces
	exec "$@"
}

become_nobody() {
	# 65534 is the id of the user nobody, and of its group.
	chown 65534:65534 /home /work
	exec setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps -all --bounding-set -all "$@"
}

check_restrictions() {
	trap 'echo "this failed: $BASH_COMMAND" >&2' ERR
	[ "$(id -u)" = 65534 ]
	grep -q '^CapEff:.0*$' /proc/self/status
	[ "$(cat /proc/sys/user/max_user_namespaces)" = 0 ]
	# This is the error once max_user_namespaces is reached.
	unshare --user true 2>&1 | grep -q 'No space left on device'
	# The loopback interface is the only one.
	[ "$(grep -c : /proc/net/dev)" = 1 ]
	[ -z "$(ls -A "$HOME")" ]
	touch "$BUNDLE/new" 2>&1 | grep -q 'Read-only file system'
	exec "$@"
}

# add_stage FUNCTION: appends to $command a shell that calls the function with all later words.
add_stage() {
	local function=$1
	command+=(bash -ec "$(declare -f "$function"); $function \"\$@\"" bash)
}

if [ "$(id -u)" = 0 ]; then
	# unshare maps several ids only from /etc/subuid, where the root user has no range. So a
	# process holds a namespace open, and this script writes its maps, which leave the first
	# 65536 ids as they are.
	coproc { exec unshare --user sh -c 'echo; read -r _'; }
	read -r -u "${COPROC[0]}"
	for map in uid_map gid_map; do
		echo '0 0 65536' >"/proc/$COPROC_PID/$map"
	done
	command=(nsenter --user --target "$COPROC_PID")
else
	command=(unshare --map-auto --map-root-user)
fi
add_stage forbid_user_namespaces

mount_point="/opt/a bundle"
command+=("$(dirname "$0")/bwrap" --die-with-parent --unshare-pid --unshare-net --unshare-ipc --cap-add ALL)
for dir in /bin /etc /lib /lib64 /sbin /sys /usr; do
	command+=(--ro-bind-try "$dir" "$dir")
done
command+=(--dev /dev --proc /proc --perms 1777 --tmpfs /tmp --tmpfs /home --tmpfs /work --chdir /work)
command+=(--dir /opt --ro-bind "$host_bundle" "$mount_point" --remount-ro /)
command+=(--clearenv --setenv HOME /home --setenv BUNDLE "$mount_point" --setenv PATH "$mount_point/bin:/usr/bin:/bin")
add_stage become_nobody
add_stage check_restrictions

"${command[@]}" "$@" </dev/null
