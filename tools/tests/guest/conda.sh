# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# shellcheck shell=bash
# conda-forge's libraries on EFA, between two guests. tools/tests/src/conda.rs builds the programs.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

OPENMPI=$PWD/build/conda/openmpi
MPICH=$PWD/build/conda/mpich

# fabric NAME DIRECT_DATA_PATH
fabric() {
	moves $((12 << 20)) rx_bytes rx_bytes pair 47600 env FI_EFA_USE_DATA_PATH_DIRECT="$2" \
		"$OPENMPI/bin/libfabric" "$1" | grep -x "libfabric 2.6 verified on $1"
}

case_libfabric_efa() { fabric efa 1; }
case_libfabric_efa_by_rdma_core() { fabric efa 0; }
case_libfabric_efa_direct() { fabric efa-direct 1; }
case_libfabric_efa_direct_by_rdma_core() { fabric efa-direct 0; }

open_mpi() {
	PATH=$OPENMPI/bin:$PATH moves $((2 << 20)) rx_bytes rx_bytes mpi "$OPENMPI/bin/$1" "${@:2}"
}

case_open_mpi() { open_mpi collectives; }
case_open_mpi_one_sided() { open_mpi windows; }
case_ucx_over_srd() {
	open_mpi collectives --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=srd,self
}

# mpich PROGRAM NETMOD [OPTION...]
mpich() {
	PATH=$MPICH/bin:$PATH MPIR_CVAR_CH4_NETMOD=$2 moves $((2 << 20)) rx_bytes rx_bytes \
		mpi "$MPICH/bin/$1" -ppn 2 "${@:3}"
}

case_mpich() { mpich collectives ofi; }
case_mpich_over_ucx() { mpich collectives ucx -genv UCX_TLS srd,self; }
# On libfabric 2.6.0 it would hang: that release does not count injected writes.
case_mpich_one_sided() { mpich windows ucx -genv UCX_TLS srd,self; }
