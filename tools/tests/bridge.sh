#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# bridge.sh SCRIPT [KEY]: runs SCRIPT in two runs of one guest each, as if on two machines. Both
# runs have the same join key, unless KEY is given, which guest1's run then has in its place.
#
# Each run has a network namespace of its own, and the bridge between them is in a third. Nothing
# there leads to the host's network. A frame takes this path from one guest to the other:
#
#     tap - inner bridge - veth pair - middle bridge - veth pair - inner bridge - tap
#
# The script calls itself in each namespace, with --middle or --machine.
#
# A run is one `ferry run`, and its join key is the secret by which it authenticates other runs. The
# toolchain is the Debian root file system in which Ferry keeps its compilers and QEMU.
set -eu

# The host need not have iproute2, so this is the toolchain's.
root=$(build/ferry path toolchain)
libraries=$root/usr/lib/x86_64-linux-gnu
ip=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/ip")

be_the_middle() {
	local second_machine
	"${ip[@]}" link add middle up type bridge mcast_snooping 0
	unshare --net "$0" --machine 1 $$ &
	second_machine=$!
	unshare --net "$0" --machine 0 $$
	wait $second_machine
}

# be_a_machine RANK PID: RANK is the number of the machine's guest, and PID is a process in the
# middle bridge's namespace.
be_a_machine() {
	local rank=$1 middle=$2
	"${ip[@]}" -batch - <<-END
		link add inner up type bridge mcast_snooping 0
		tuntap add tap mode tap user $UID
		link add out type veth peer name to$rank netns $middle
		link set tap master inner up
		link set out master inner up
	END
	nsenter --target "$middle" --net "${ip[@]}" link set "to$rank" master middle up
	if [ "$rank" = 1 ] && [ -n "$SECOND_KEY" ]; then
		export FERRY_JOIN_KEY=$SECOND_KEY
	fi
	# Using a tap takes no privilege.
	exec setpriv --inh-caps=-all --ambient-caps=-all build/ferry run --device roce \
		--tap tap --first-guest "$rank" --total-guests 2 --timeout 800 \
		--share . --share "$EXCHANGE" --env EXCHANGE -- "$SCRIPT" </dev/null
}

case $1 in
--middle) be_the_middle ;;
--machine) be_a_machine "${@:2}" ;;
*)
	# Both guests share this directory. It is also $XDG_CONFIG_HOME, so Ferry makes a new join
	# key there, and leaves the user's own alone.
	EXCHANGE=$(mktemp -d)
	trap 'rm -r "$EXCHANGE"' EXIT
	export EXCHANGE SCRIPT=$1 SECOND_KEY=${2-} XDG_CONFIG_HOME=$EXCHANGE
	unset FERRY_JOIN_KEY
	unshare --map-current-user --keep-caps --net "$0" --middle
	;;
esac
