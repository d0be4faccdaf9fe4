#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# bridge.sh SCRIPT [KEY]: runs SCRIPT in two runs of one guest each. Both have the user's join key,
# unless the second is given another.
#
# It joins them as if they were on two machines. Each has a network namespace of its own, whose tap
# leads through a veth pair to a bridge in a third. Nothing there leads to the host's network.
set -eu

# The host need not have iproute2.
root=$(build/ferry path toolchain)
libraries=$root/usr/lib/x86_64-linux-gnu
ip=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/ip")

case $1 in
bridge)
	"${ip[@]}" link add middle up type bridge mcast_snooping 0
	unshare --net "$0" machine 1 $$ &
	unshare --net "$0" machine 0 $$
	wait $!
	;;
machine)
	"${ip[@]}" -batch - <<-END
		link add own up type bridge mcast_snooping 0
		tuntap add tap mode tap user $UID
		link add out type veth peer name to$2 netns $3
		link set tap master own up
		link set out master own up
	END
	nsenter --target "$3" --net "${ip[@]}" link set "to$2" master middle up
	[ "$2" = 0 ] || [ -z "$SECOND_KEY" ] || export FERRY_JOIN_KEY=$SECOND_KEY
	# Using a tap takes no privilege.
	exec setpriv --inh-caps=-all --ambient-caps=-all build/ferry run --device roce \
		--tap tap --first-guest "$2" --total-guests 2 --timeout 800 \
		--share . --share "$EXCHANGE" --env EXCHANGE -- "$SCRIPT" </dev/null
	;;
*)
	EXCHANGE=$(mktemp -d)
	trap 'rm -r "$EXCHANGE"' EXIT
	export EXCHANGE SCRIPT=$1 SECOND_KEY=${2-} XDG_CONFIG_HOME=$EXCHANGE
	unset FERRY_JOIN_KEY
	unshare --map-current-user --keep-caps --net "$0" bridge
	;;
esac
