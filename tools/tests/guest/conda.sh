# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# conda-forge's libraries on EFA, between two guests. tools/tests/src/conda.rs builds the programs.

# shellcheck source=peers.sh
. tools/tests/guest/peers.sh

OPENMPI=$PWD/build/conda/openmpi
MPICH=$PWD/build/conda/mpich

# fabric NAME DIRECT_DATA_PATH [VARIABLE=VALUE...]
fabric() {
	moves $((12 << 20)) rx_bytes rx_bytes pair 47600 env FI_EFA_USE_DATA_PATH_DIRECT="$2" "${@:3}" \
		"$OPENMPI/bin/libfabric" "$1" | grep -x "libfabric 2.6 verified on $1"
}

case_libfabric_efa() { fabric efa 1; }
case_libfabric_efa_by_rdma_core() { fabric efa 0; }
case_libfabric_efa_direct() { fabric efa-direct 1; }
case_libfabric_efa_direct_by_rdma_core() { fabric efa-direct 0; }
case_libfabric_wide_descriptors() {
	fabric efa-direct 1 INJECT_SIZE=80
	fabric efa-direct 0 INJECT_SIZE=80
}

# Its own settings are in its own directory, and Ferry's are Debian's.
open_mpi() {
	PATH=$OPENMPI/bin:$PATH moves $((2 << 20)) rx_bytes rx_bytes mpi "$OPENMPI/bin/$1" "${@:2}"
}

case_open_mpi() { open_mpi collectives --tune /etc/openmpi/openmpi-mca-params.conf; }
case_open_mpi_one_sided() { open_mpi windows --tune /etc/openmpi/openmpi-mca-params.conf; }
case_ucx_over_srd() {
	open_mpi collectives --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=srd,self
}

# mpich PROGRAM NETMOD [OPTION...]
mpich() {
	PATH=$MPICH/bin:$PATH MPIR_CVAR_CH4_NETMOD=$2 moves $((2 << 20)) rx_bytes rx_bytes \
		mpi "$MPICH/bin/$1" -ppn 2 "${@:3}"
}

case_mpich() { mpich collectives ofi; }
case_mpich_one_sided() { mpich windows ofi; }
case_mpich_over_ucx() { mpich collectives ucx -genv UCX_TLS srd,self; }
