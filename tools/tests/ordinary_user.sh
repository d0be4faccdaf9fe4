#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck disable=SC2016 # the guest expands them
#
# Uses a share as a user who is not root, in a directory whose name is not UTF-8.
set -eu
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR
exec </dev/null

# In a user namespace with this id, ferry has no capabilities and still owns the cache.
user=54321
ferry=$PWD/build/ferry
as_user() {
	timeout 900 unshare --map-user=$user --map-group=$user "$ferry" "$1" --name "share$$" "${@:2}"
}
in_guest() { as_user on guest0 -- bash -euc "$1"; }

top=$(mktemp -d)
trap 'as_user down; rm -rf "$top"; rmdir /tmp/ferry-$user' EXIT
share=$top/$'caf\xe9'
mkdir -p "$share/below"
cd "$share"
"$ferry" exec --package git -- true
as_user up --package git --share "$share"
cd below
[ "$(in_guest pwd)" = "$PWD" ]

echo "The host's edits are seen at once"
for text in one two three; do
	echo $text >edited
	[ "$(in_guest 'cat edited')" = $text ]
done
mv edited renamed
in_guest '[ ! -e edited ] && [ -e renamed ]'

echo "Archives and copies with other owners, and with a set-group-id directory"
in_guest '
	mkdir -p /tmp/tree/group
	chmod 2775 /tmp/tree/group
	echo text >/tmp/tree/group/file
	chmod 444 /tmp/tree/group/file
	ln -s group/file /tmp/tree/link
	chown -hR 1234:5678 /tmp/tree
	tar -c -C /tmp tree | tar -x
	cp -a /tmp/tree copy'
for dir in tree copy; do
	[ "$(stat -c %a $dir/group $dir/group/file | xargs) $(cat $dir/link)" = "2775 444 text" ]
done

echo "git"
in_guest '
	git init -q tree && cd tree && git add .
	git -c user.name=test -c user.email=test@localhost commit -qm first
	git gc -q && git clone -q . ../clone && git -C ../clone fsck'
[ "$(cat clone/link)" = text ]

echo "Another user of the guest"
mkdir -m 777 public
in_guest 'setpriv --reuid 1234 --regid 5678 --clear-groups sh -c "cat copy/link >public/file"'
[ "$(stat -c %u public/file) $(cat public/file)" = "$(id -u) text" ]

echo "No set-id file and no device node"
cp /bin/true existing
chmod 6755 existing
in_guest '
	echo changed >>existing
	cp /bin/true program
	python3 -S - <<END
import os, stat
file = os.open("program", os.O_RDONLY)
for bit in stat.S_ISUID, stat.S_ISGID:
    for attempt in (
        lambda: os.chmod("program", bit | 0o755),
        lambda: os.fchmod(file, bit | 0o755),
        lambda: os.open("created", os.O_CREAT | os.O_WRONLY, bit | 0o755),
        lambda: os.mknod("node", stat.S_IFREG | bit | 0o755),
        lambda: os.mknod("device", stat.S_IFCHR | 0o666, os.makedev(1, 3)),
    ):
        try:
            attempt()
        except PermissionError:
            continue
        raise SystemExit(f"line {attempt.__code__.co_firstlineno} was allowed")
END'
[ -z "$(find . ! -type d -perm /6000)" ]
