# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# The SCSI RDMA Protocol, through the RDMA connection manager.

PORT=5555
# It names the target, and would else be the GUID of its first device.
GUID=0200000000000001

serve() {
	modprobe ib_srpt srpt_service_guid=0x$GUID
	# A target is named by its port's GUID, and an initiator by the address that it connects to.
	group=$TARGET/srpt/$(cut -d: -f5- /sys/class/infiniband/*/ports/1/gids/0)/tpgt_1
	mkdir -p "$group"
	add_disk "$group"
	mkdir -p "$group/acls/$SERVER/lun_0"
	ln -s "$group/lun/lun_0" "$group/acls/$SERVER/lun_0/disk"
	echo 1 >"$group/enable"
	echo $PORT >"$TARGET/srpt/discovery_auth/rdma_cm_port"
}

attach() {
	modprobe ib_srp reconnect_delay=2
	modprobe sd_mod
	echo "id_ext=$GUID,ioc_guid=$GUID,dest=$SERVER:$PORT" | tee /sys/class/infiniband_srp/*/add_target >/dev/null
}

transfer() { verify "$(find_disk)" --allow_file_create 0; }

detach() {
	echo 1 | tee /sys/class/srp_remote_ports/*/delete >/dev/null
	timeout 60 sh -c 'while ls /dev/sd? >/dev/null 2>&1; do sleep 0.2; done'
}
