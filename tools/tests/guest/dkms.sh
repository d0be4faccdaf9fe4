# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# A stock system: Debian's kernel, its packages and ferry-dkms.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

case_dkms_installs_a_driver_that_works() {
	rmmod ferry
	rm -r "/lib/modules/$(uname -r)/updates"
	dpkg --unpack build/ferry-dkms_*_all.deb
	dkms install "ferry/$(dpkg-query -W -f '${Version}' ferry-dkms)" ||
		die "$(tail -n 30 /var/lib/dkms/ferry/*/build/make.log)"
	dpkg --configure ferry-dkms
	modinfo -n ferry | grep /updates/dkms/
	modprobe ferry
	moves 200 send_wrs recv_wrs pair 18515 ib_send_lat -c SRD -x 0 -F -n 200
	rmmod ferry
	dpkg --purge ferry-dkms
	! modinfo ferry || die "the module outlasts its package"
	# The device is as the next case, or the check for leaks, expects it.
	insmod build/debian/ferry/ferry.ko
}
