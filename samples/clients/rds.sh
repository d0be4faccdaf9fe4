# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# shellcheck disable=SC2154 # run.sh sets $script_dir
# The steps of run.sh for RDS (Reliable Datagram Sockets). Both guests run the program in rds.c.
# run.sh sets the addresses $CLIENT and $SERVER, and $SIZE, the bytes to move.

load_and_build() {
	modprobe rds_rdma
	if [ ! -e /tmp/rds ]; then
		gcc -O2 -o /tmp/rds "$script_dir/rds.c"
	fi
}

serve() {
	load_and_build
	/tmp/rds "$SERVER"
}

# RDS connects by itself when the first message is sent.
attach() {
	load_and_build
}

transfer() {
	/tmp/rds "$CLIENT" "$SERVER" "$(numfmt --from=iec "$SIZE")"
}

# There is nothing to do: RDS keeps a connection for as long as its module is loaded.
detach() {
	true
}
