# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=sh
# shellcheck disable=SC2154 # run.sh sets $here
# Reliable Datagram Sockets, with the program in rds.c.

build() {
	modprobe rds_rdma
	[ -e /tmp/rds ] || gcc -O2 -o /tmp/rds "$here/rds.c"
}

serve() {
	build
	/tmp/rds "$SERVER"
}

attach() { build; }

transfer() { /tmp/rds "$CLIENT" "$SERVER" "$(numfmt --from=iec "$SIZE")"; }

# A connection stays for as long as the module does.
detach() { :; }
