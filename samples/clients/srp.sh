# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# The steps of run.sh for SRP (the SCSI RDMA Protocol), connected through the RDMA CM.
# run.sh sets $SERVER, and storage.sh has $TARGET_CONFIGFS and the helpers for disks.

# The RDMA CM's port number for the target. Any free one will do.
RDMA_CM_PORT=5555
# The initiator names the target by this arbitrary GUID. By default the target would have the GUID
# of the server's first device, which the client does not know.
SERVICE_GUID=0200000000000001

serve() {
	modprobe ib_srpt srpt_service_guid=0x$SERVICE_GUID

	# In configfs a target is named by its RDMA port's GUID: the second half of the first GID.
	port_guid=$(cut -d: -f5- /sys/class/infiniband/*/ports/1/gids/0)
	portal_group=$TARGET_CONFIGFS/srpt/$port_guid/tpgt_1
	mkdir -p "$portal_group"
	add_disk "$portal_group"

	# An initiator's ACL is named by the address that the initiator connects to.
	acl=$portal_group/acls/$SERVER
	mkdir -p "$acl/lun_0"
	ln -s "$portal_group/lun/lun_0" "$acl/lun_0/disk"

	echo 1 >"$portal_group/enable"
	echo $RDMA_CM_PORT >"$TARGET_CONFIGFS/srpt/discovery_auth/rdma_cm_port"
}

# Here and in detach, tee takes the place of a redirection, which would not expand the wildcard.
attach() {
	target="id_ext=$SERVICE_GUID,ioc_guid=$SERVICE_GUID,dest=$SERVER:$RDMA_CM_PORT"

	# After a lost connection, the initiator tries again every 2 seconds.
	modprobe ib_srp reconnect_delay=2
	modprobe sd_mod
	echo "$target" | tee /sys/class/infiniband_srp/*/add_target >/dev/null
}

transfer() {
	write_and_verify_disk
}

detach() {
	echo 1 | tee /sys/class/srp_remote_ports/*/delete >/dev/null
	# Wait up to 60 seconds for the disk to disappear.
	timeout 60 sh -c 'while ls /dev/sd? >/dev/null 2>&1; do sleep 0.2; done'
}
