# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# The shell functions (steps) for the tests in tools/tests/src/conda.rs. prelude.sh runs before each
# step.

LIBRARIES=(rdma-core=65.0 libfabric=2.6.0 ucx=1.22.0)
# The two MPIs cannot share an environment, so each has one in build/conda.
MPIS=(openmpi=5.0.11 mpich=5.0.2)

install_and_build() {
	local mpi prefix contents
	for mpi in "${MPIS[@]}"; do
		prefix=$PWD/build/conda/${mpi%=*}
		# The file "made" records what an environment was made from. An environment cannot
		# be moved, so a new path makes it anew too.
		contents="$prefix ${LIBRARIES[*]} $mpi"
		if [ "$(cat "$prefix/made" 2>/dev/null)" != "$contents" ]; then
			rm -rf "$prefix"
			micromamba create -q -y -p "$prefix" -c conda-forge "${LIBRARIES[@]}" "$mpi"
			echo "$contents" >"$prefix/made"
		fi
	done
	# This builds the test programs in the guests' root file system.
	build/ferry toolchain --guest-root -- make -s -f tools/tests/conda/Makefile
}
