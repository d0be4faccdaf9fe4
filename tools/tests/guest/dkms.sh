# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# A stock system: Debian's kernel, its packages and ferry-dkms.

case_dkms_installs_a_driver_that_works() {
	rmmod ferry
	rm -r "/lib/modules/$(uname -r)/updates"
	# Its script runs dkms build and dkms install.
	dpkg --install build/ferry-dkms_*_all.deb ||
		die "$(tail -n 30 /var/lib/dkms/ferry/*/build/make.log)"
	dkms status | grep '^ferry/.*: installed'
	modinfo -n ferry | grep /updates/dkms/
	modprobe ferry
	verbs send_write_and_read
	ib_send_lat -c SRD -x 0 -F -n 200 &
	eventually ib_send_lat -c SRD -x 0 -F -n 200 localhost
	wait $!
	(($(counter 0 recv_wrs) >= 400))
	dpkg --purge ferry-dkms
	! modinfo ferry || die "the module outlasts its package"
}
