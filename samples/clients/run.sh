#!/bin/sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# run.sh PROTOCOL [STEP]
#
# Runs one of the kernel's protocols over RDMA, with its client on guest0 and its server on guest1,
# and verifies the data:
#
#	ferry run --device roce --guests 2 --share samples/clients -- ./run.sh srp
#
# guest0 and guest1 are the two QEMU machines that `ferry run` starts. Both run this script, each
# with its number in FERRY_RANK. --share shows them this directory of the host.
#
# With --device roce,rxe or rxe,roce, one of the two guests uses Soft-RoCE.
#
# PROTOCOL is nfs, iser, srp or rds. PROTOCOL.sh names any --package that it needs, and defines four
# steps as functions. With STEP, only that step is run, on every guest that runs this script.
#
#	serve      starts the server
#	attach     connects the client to the server
#	transfer   moves $SIZE bytes (8M unless --env SIZE=... is given), and checks them
#	detach     disconnects the client
set -eu

script_dir=$(dirname "$(realpath "$0")")
protocol=${1:?name a client: nfs, iser, srp or rds}
step=${2-}

# These are the addresses that Ferry gives guest0 and guest1.
export CLIENT=192.0.2.1
export SERVER=192.0.2.2
export SIZE="${SIZE:-8M}"

# shellcheck source=storage.sh
. "$script_dir/storage.sh"
# shellcheck source=/dev/null
. "$script_dir/$protocol.sh"

# ferry-barrier returns once both guests have called it, so the client waits for the server.
if [ -n "$step" ]; then
	"$step"
elif [ "$FERRY_RANK" = 1 ]; then
	serve
	ferry-barrier
else
	ferry-barrier
	attach
	transfer
	detach
	echo "$protocol: verified"
fi
