# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases with which tools/tests/src/leak_check.rs tests the leak check of run.sh.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh. The
# leak check fails a case that leaves RDMA objects or pinned pages behind.

case_leaves_nothing() { ibv_devinfo; }

server_has_a_qp() { rdma resource show qp | grep ibv_ud_pingpong; }

# This case must fail. Its server is in a session of its own, and so outlasts it with all its
# objects.
case_leaves_objects() {
	setsid ibv_ud_pingpong -g 0 >/dev/null &
	eventually server_has_a_qp
}
