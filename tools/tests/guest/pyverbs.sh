#!/bin/bash
# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# pyverbs.sh [TEST...]: runs rdma-core's own tests as Debian ships them, or only those named, and
# reports in KTAP.
set -eu
runner=$PWD/tools/tests/guest/run_pyverbs.py

# Some of the tests register huge pages. The number 32 is arbitrary.
echo 32 >/proc/sys/vm/nr_hugepages
cd /usr/share/doc/rdma-core/tests
# A program from standard input imports from the present directory, as the tests expect.
exec python3 - "$@" <"$runner"
