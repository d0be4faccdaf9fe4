#!/bin/sh
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# Runs one of the kernel's RDMA clients on guest0, with its server on guest1, and verifies its data:
#
#	ferry run --device roce --guests 2 --share samples/clients -- ./run.sh srp
#
# With --device roce,rxe or rxe,roce the other end is Soft-RoCE. The script of each client says what
# else it needs. It has the steps serve, attach, transfer and detach, and a further argument runs one.
set -eu

here=$(dirname "$(realpath "$0")")
client=${1:?name a client: nfs, iser, srp or rds}
export SERVER=192.0.2.2 CLIENT=192.0.2.1 SIZE="${SIZE:-8M}"
# shellcheck source=storage.sh
. "$here/storage.sh"
# shellcheck source=/dev/null
. "$here/$client.sh"

if [ $# = 2 ]; then
	"$2"
elif [ "$FERRY_RANK" = 1 ]; then
	serve
	ferry-barrier
else
	ferry-barrier
	attach
	transfer
	detach
	echo "$client: verified"
fi
