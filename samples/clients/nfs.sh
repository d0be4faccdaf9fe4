# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# NFS over RDMA. It needs --package nfs-kernel-server; --env VERSION=3 picks that version.

serve() {
	modprobe -a nfsd rpcrdma
	mkdir -p /srv/export
	mount -t tmpfs tmpfs /srv/export
	mount -t nfsd nfsd /proc/fs/nfsd
	rpcbind
	exportfs -o rw,fsid=0,no_root_squash,insecure "$CLIENT:/srv/export"
	rpc.nfsd --rdma=20049 --grace-time 10 --lease-time 10
	rpc.mountd
}

attach() {
	modprobe rpcrdma
	# Version 4 names the export by its fsid.
	case ${VERSION:=4.2} in
	3) mount -o proto=rdma,port=20049,vers=3,nolock "$SERVER:/srv/export" /mnt ;;
	*) mount -o "proto=rdma,port=20049,vers=$VERSION" "$SERVER:/" /mnt ;;
	esac
}

transfer() { verify /mnt/file; }

detach() { umount /mnt; }
