# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# The steps of run.sh for NFS over RDMA. They need `ferry run --package nfs-kernel-server`.
# run.sh sets $CLIENT and $SERVER, and storage.sh has write_and_verify.
# The NFS version is 4.2, unless --env VERSION=3 or the like picks another.

NFS_RDMA_PORT=20049

serve() {
	modprobe -a nfsd rpcrdma
	mkdir -p /srv/export
	mount -t tmpfs tmpfs /srv/export
	mount -t nfsd nfsd /proc/fs/nfsd
	rpcbind
	exportfs -o rw,fsid=0,no_root_squash,insecure "$CLIENT:/srv/export"
	# A new server refuses to open files during its grace time, so that time is cut to 10
	# seconds.
	rpc.nfsd --rdma=$NFS_RDMA_PORT --grace-time 10 --lease-time 10
	rpc.mountd
}

attach() {
	version=${VERSION:-4.2}
	options=proto=rdma,port=$NFS_RDMA_PORT,vers=$version

	modprobe rpcrdma
	if [ "$version" = 3 ]; then
		mount -o "$options,nolock" "$SERVER:/srv/export" /mnt
	else
		# In version 4, the export with fsid=0 is the root directory of all that the server
		# exports.
		mount -o "$options" "$SERVER:/" /mnt
	fi
}

transfer() {
	write_and_verify /mnt/file
}

detach() {
	umount /mnt
}
