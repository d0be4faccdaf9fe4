# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for servers from --package. Each server has a user of its own, whose files must keep their
# owner.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `ferry run --package` adds a Debian package to the guests' root file system.

case_valkey() {
	expect_equal "the owner" "$(stat -c %U:%G /var/lib/valkey)" valkey:valkey
	service valkey-server start
	eventually valkey-cli set key value
	expect_equal "the value" "$(valkey-cli get key)" value
	expect_equal "saving" "$(valkey-cli save)" OK
	service valkey-server stop
}

case_postgresql() {
	service postgresql start
	expect_equal "the answer" "$(runuser -u postgres -- psql -Atc 'create table t as select 42; table t' | tail -n 1)" 42
	service postgresql stop
}

case_nfs() {
	expect_equal "the owner" "$(stat -c %U /var/lib/nfs/sm)" statd
	mkdir /tmp/export
	echo text >/tmp/export/file
	echo '/tmp/export guest0(ro,fsid=0,no_subtree_check)' >/etc/exports
	service rpcbind start
	service nfs-kernel-server start
	# NFS version 4 would wait out the grace period first.
	mount -o vers=3,nolock guest0:/tmp/export /mnt
	expect_equal "the file" "$(cat /mnt/file)" text
	umount /mnt
}
