# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# Cases for testing the leak check of run.sh. All but the first must fail it.

case_leaves_nothing() { ibv_devinfo; }

# The server is in a session of its own, and so outlasts the case with all its objects.
case_leaves_objects() {
	setsid ibv_ud_pingpong -g 0 >/dev/null &
	eventually sh -c 'rdma resource show qp | grep ibv_ud_pingpong'
}
