#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Runs rdma-core's own tests, as Debian ships them. Their results go to standard output.
set -eu

echo 32 >/proc/sys/vm/nr_hugepages
cd /usr/share/doc/rdma-core/tests
# One process for each module: with all in one, Python crashes as pyverbs is torn down.
for file in test_*.py; do
	[[ $file != *mlx5* && $file != *cuda* ]] || continue
	{ python3 run_tests.py -v "tests.${file%.py}" >/dev/null || echo "$file ... status $?"; } 2>&1
done
