# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
#
# Cases for conda-forge's libraries on EFA, between two guests. tools/tests/src/conda.rs builds the
# programs.
#
# Each function case_NAME is a test, which run.sh runs on guest0 with the functions of lib.sh.
# `expect_bytes_both_ways BYTES COMMAND...` runs the command, and checks that each guest's device
# has received at least BYTES. The numbers here are loose lower bounds, which show that the device
# was used. `server_and_client PORT COMMAND...` runs a server on guest1 and its client here, and
# `run_mpi PROGRAM [OPTION...]` runs a program of tools/tests/mpi with four ranks.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

OPENMPI=$PWD/build/conda/openmpi
MPICH=$PWD/build/conda/mpich
# The TCP port on which tools/tests/conda/libfabric.c listens.
LIBFABRIC_PORT=47600

# libfabric FABRIC DIRECT: with DIRECT=1 libfabric writes WQEs itself, and with 0 rdma-core does.
libfabric() {
	local fabric=$1 direct=$2
	expect_bytes_both_ways $((12 << 20)) server_and_client $LIBFABRIC_PORT \
		env FI_EFA_USE_DATA_PATH_DIRECT="$direct" "$OPENMPI/bin/libfabric" "$fabric" |
		grep -x "libfabric 2.6 verified on $fabric"
}

case_libfabric_efa() { libfabric efa 1; }
case_libfabric_efa_by_rdma_core() { libfabric efa 0; }
case_libfabric_efa_direct() { libfabric efa-direct 1; }
case_libfabric_efa_direct_by_rdma_core() { libfabric efa-direct 0; }

# open_mpi PROGRAM [OPTION...]
open_mpi() {
	local program=$1
	shift
	PATH=$OPENMPI/bin:$PATH expect_bytes_both_ways $((2 << 20)) run_mpi "$OPENMPI/bin/$program" "$@"
}

case_open_mpi() { open_mpi collectives; }
case_open_mpi_one_sided() { open_mpi windows; }

case_ucx_over_srd() {
	open_mpi collectives --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=srd,self
}

# mpich PROGRAM ofi|ucx [OPTION...]
mpich() {
	local program=$1 netmod=$2
	shift 2
	PATH=$MPICH/bin:$PATH MPIR_CVAR_CH4_NETMOD=$netmod \
		expect_bytes_both_ways $((2 << 20)) run_mpi "$MPICH/bin/$program" -ppn 2 "$@"
}

case_mpich() { mpich collectives ofi; }
case_mpich_over_ucx() { mpich collectives ucx -genv UCX_TLS srd,self; }
# This case uses UCX. Over libfabric 2.6.0 it would hang, since that release does not count the
# writes that use its `inject` feature, and MPICH waits for that count.
case_mpich_one_sided() { mpich windows ucx -genv UCX_TLS srd,self; }
