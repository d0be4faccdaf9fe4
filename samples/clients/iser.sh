# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# iSCSI over RDMA. It needs --package open-iscsi.

NAME=iqn.2003-01.org.example:disk

serve() {
	group=$TARGET/iscsi/$NAME/tpgt_1
	modprobe ib_isert
	mkdir -p "$group/np/$SERVER:3260"
	add_disk "$group"
	echo 0 | tee "$group/attrib/authentication" >"$group/attrib/demo_mode_write_protect"
	echo 1 | tee "$group/attrib/generate_node_acls" "$group/np/$SERVER:3260/iser" >"$group/enable"
}

node() { iscsiadm --mode node --targetname $NAME --portal "$SERVER" --interface iser "$@" >/dev/null; }

attach() {
	modprobe -a ib_iser sd_mod
	echo InitiatorName=iqn.2003-01.org.example:guest >/etc/iscsi/initiatorname.iscsi
	pidof -q iscsid || iscsid
	node --op new
	node --login
}

transfer() { verify "$(find_disk)" --allow_file_create 0; }

detach() { node --logout; }
