#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck disable=SC2016 # the inner shells expand them
#
# nobody.sh BUNDLE SCRIPT: runs SCRIPT as nobody, with no user namespaces, no network and an empty
# home. Of the host it sees only the system's directories, and BUNDLE, read-only, at $bundle.
set -eu

# Every restriction is made inside a user namespace, so none of them touches the host.
if [ "$(id -u)" = 0 ]; then
	# unshare maps several ids only from /etc/subuid, where root has no range.
	coproc { exec unshare --user sh -c 'echo; read -r _'; }
	read -r -u "${COPROC[0]}"
	for map in uid_map gid_map; do
		echo '0 0 65536' >"/proc/$COPROC_PID/$map"
	done
	enter=(nsenter --user --target "$COPROC_PID")
else
	enter=(unshare --map-auto --map-root-user)
fi

place="/opt/a bundle"
sandbox=(--die-with-parent --unshare-pid --unshare-net --unshare-ipc --cap-add ALL)
for dir in /bin /etc /lib /lib64 /sbin /sys /usr; do
	sandbox+=(--ro-bind-try "$dir" "$dir")
done
sandbox+=(--dev /dev --proc /proc --perms 1777 --tmpfs /tmp --tmpfs /home --tmpfs /work --chdir /work)
sandbox+=(--dir /opt --ro-bind "$1" "$place" --remount-ro /)
sandbox+=(--clearenv --setenv HOME /home --setenv bundle "$place" --setenv PATH "$place/bin:/usr/bin:/bin")

become_nobody='
	chown 65534:65534 /home /work
	exec setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps -all --bounding-set -all "$@"'

check_restrictions='
	trap '\''echo "this failed: $BASH_COMMAND" >&2'\'' ERR
	[ "$(id -u)" = 65534 ]
	grep -q "^CapEff:.0*$" /proc/self/status
	[ "$(cat /proc/sys/user/max_user_namespaces)" = 0 ]
	unshare --user true 2>&1 | grep -q "No space left on device"
	[ "$(grep -c : /proc/net/dev)" = 1 ]
	[ -z "$(ls -A "$HOME")" ]
	touch "$bundle/new" 2>&1 | grep -q "Read-only file system"
'

"${enter[@]}" sh -ec 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"' sh \
	"$(dirname "$0")/bwrap" "${sandbox[@]}" sh -ec "$become_nobody" sh bash -euc "$check_restrictions$2" </dev/null
