# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# The steps of run.sh for iSER, which is iSCSI over RDMA. They need
# `ferry run --package open-iscsi`. run.sh sets $SERVER, and storage.sh has $TARGET_CONFIGFS and
# the helpers for disks.

# The target's name is arbitrary. 3260 is iSCSI's standard port.
TARGET_IQN=iqn.2003-01.org.example:disk
ISCSI_PORT=3260

serve() {
	portal_group=$TARGET_CONFIGFS/iscsi/$TARGET_IQN/tpgt_1
	portal=$portal_group/np/$SERVER:$ISCSI_PORT

	modprobe ib_isert
	mkdir -p "$portal"
	add_disk "$portal_group"
	# Any initiator may log in without a password, and may write.
	echo 0 >"$portal_group/attrib/authentication"
	echo 0 >"$portal_group/attrib/demo_mode_write_protect"
	echo 1 >"$portal_group/attrib/generate_node_acls"
	echo 1 >"$portal/iser"
	echo 1 >"$portal_group/enable"
}

# iscsi_node OPTION...: runs iscsiadm on the initiator's record of the target.
iscsi_node() {
	iscsiadm --mode node --targetname $TARGET_IQN --portal "$SERVER" --interface iser "$@" >/dev/null
}

attach() {
	modprobe -a ib_iser sd_mod
	echo InitiatorName=iqn.2003-01.org.example:guest >/etc/iscsi/initiatorname.iscsi
	if ! pidof -q iscsid; then
		iscsid
	fi
	iscsi_node --op new
	iscsi_node --login
}

transfer() {
	write_and_verify_disk
}

detach() {
	iscsi_node --logout
}
