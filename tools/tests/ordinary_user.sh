#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# The test shares/ordinary_user: uses a share as a user who is not the superuser, in a directory
# whose name is not UTF-8. The functions whose names start with guest_ run in the guest.
#
# A share is a host directory that the guests mount (`--share`). `ferry up` boots the guest,
# `ferry on` runs a command in it, and `ferry down` ends it.
set -eu
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
# `ferry on` sends its input to the guest, and would use up that of this script's caller.
exec </dev/null

# In a user namespace with this arbitrary id, ferry has no capabilities and still owns the files
# that it has downloaded and built.
USER_ID=54321
checkout=$PWD
ferry=$checkout/build/ferry

# as_user up|on|down ARGUMENT...
as_user() {
	local subcommand=$1
	shift
	timeout 900 unshare --map-user=$USER_ID --map-group=$USER_ID "$ferry" "$subcommand" --name "share$$" "$@"
}

in_guest() { as_user on guest0 -- "$@"; }

# call_in_guest FUNCTION
call_in_guest() {
	local function=$1
	in_guest bash -euc "$(declare -f "$function"); $function"
}

clean_up() {
	as_user down
	rm -rf "$top"
	# ferry has made this directory for the runs of $USER_ID, and leaves it empty.
	rmdir /tmp/ferry-$USER_ID
}

top=$(mktemp -d)
trap clean_up EXIT
share=$top/$'caf\xe9'
mkdir -p "$share/below"
cd "$share"
# Installing git in the guests' root file system takes the superuser or a range of subordinate ids,
# and $USER_ID has neither. So the real user has Ferry install it first, and `ferry up` then finds
# that file system ready.
"$ferry" exec --package git -- true
as_user up --package git --share "$share"
cd below
[ "$(in_guest bash -c pwd)" = "$PWD" ]

echo "The host's edits are seen at once"
for text in one two three; do
	echo $text >edited
	[ "$(in_guest cat edited)" = $text ]
done
mv edited renamed
in_guest test ! -e edited
in_guest test -e renamed

echo "Archives and copies with other owners, and with a set-group-id directory"
# As the guest's superuser, tar and cp -a give each copy its original's owner, and fail if that is
# refused. A share accepts any owner, but keeps every file the host user's. So both programs must
# succeed, and the modes and the symbolic link are checked, but no owner.
guest_copies_a_tree() {
	mkdir -p /tmp/tree/group
	chmod 2775 /tmp/tree/group
	echo text >/tmp/tree/group/file
	chmod 444 /tmp/tree/group/file
	ln -s group/file /tmp/tree/link
	chown -hR 1234:5678 /tmp/tree
	tar -c -C /tmp tree | tar -x
	cp -a /tmp/tree copy
}
call_in_guest guest_copies_a_tree
for dir in tree copy; do
	[ "$(stat -c %a $dir/group)" = 2775 ]
	[ "$(stat -c %a $dir/group/file)" = 444 ]
	[ "$(cat $dir/link)" = text ]
done

echo "git"
guest_uses_git() {
	git init -q tree
	git -C tree add .
	git -C tree -c user.name=test -c user.email=test@localhost commit -qm first
	git -C tree gc -q
	git clone -q tree clone
	git -C clone fsck
}
call_in_guest guest_uses_git
[ "$(cat clone/link)" = text ]

echo "Another user of the guest"
mkdir -m 777 public
in_guest setpriv --reuid 1234 --regid 5678 --clear-groups sh -c 'cat copy/link >public/file'
[ "$(stat -c %u public/file)" = "$(id -u)" ]
[ "$(cat public/file)" = text ]

echo "No set-id file and no device node"
cp /bin/true existing
chmod 6755 existing
# A write to a set-id file must clear its set-id bits. `program` is the file whose mode
# try_set_id_files.py tries to change.
in_guest sh -ec 'echo changed >>existing; cp /bin/true program'
in_guest python3 -Sc "$(<"$checkout/tools/tests/steps/try_set_id_files.py")"
[ -z "$(find . ! -type d -perm /6000)" ]
