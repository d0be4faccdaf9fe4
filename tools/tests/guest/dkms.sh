# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The case for the package ferry-dkms, on a stock system: Debian's kernel and Debian's packages.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `counter N NAME` reads a counter of guest N's emulated device.

case_dkms_installs_a_driver_that_works() {
	local perftest=(ib_send_lat -c SRD -x 0 -F -n 200) server
	# These two commands remove the ferry.ko that every guest is given.
	rmmod ferry
	rm -r "/lib/modules/$(uname -r)/updates"

	# The package's script runs dkms build and dkms install.
	dpkg --install build/ferry-dkms_*_all.deb || die "$(tail -n 30 /var/lib/dkms/ferry/*/build/make.log)"
	dkms status | grep '^ferry/.*: installed'
	modinfo -n ferry | grep /updates/dkms/

	modprobe ferry
	verbs send_write_and_read
	"${perftest[@]}" &
	server=$!
	eventually "${perftest[@]}" localhost
	wait $server
	# The client and the server have each received 200 messages.
	(($(counter 0 recv_wrs) >= 400))

	dpkg --purge ferry-dkms
	if modinfo ferry; then
		die "the module outlasts its package"
	fi
}
