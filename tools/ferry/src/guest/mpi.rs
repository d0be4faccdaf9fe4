// SPDX-License-Identifier: GPL-2.0

//! The guests' MPI settings.

use crate::{cli::Device, wire::Boot};
use anyhow::Result;
use std::fs;

const HOST_FILE: &str = "/etc/openmpi/ferry-hosts";
const MPI_OVER_LIBFABRIC: &str =
    "pml = cm\nmtl = ofi\nmtl_ofi_provider_include = efa\nbtl = ^uct,openib,ofi\nosc = ^ucx\n";
/// Unless told otherwise, Open MPI takes UCX only for Mellanox's devices.
const MPI_OVER_UCX: &str =
    "pml = ucx\npml_ucx_tls = any\npml_ucx_devices = any\nmtl = ^ofi\nbtl = ^uct,openib,ofi\n";

/// Lets `mpirun` start ranks on every guest and use the RDMA device. Returns the variables for it.
pub(super) fn set_up(boot: &Boot) -> Result<Vec<(&'static str, String)>> {
    let slots = std::thread::available_parallelism()?;
    let hosts = (0..boot.guests)
        .map(|rank| format!("guest{rank} slots={slots}\n"))
        .collect::<Vec<_>>()
        .concat();
    fs::create_dir_all("/etc/openmpi")?;
    fs::write(HOST_FILE, hosts)?;
    // Debian's file turns off libfabric, the only way to an EFA, and UCX, the way to RoCE.
    let settings = match boot.device {
        Device::Efa => Some(MPI_OVER_LIBFABRIC),
        Device::Roce => Some(MPI_OVER_UCX),
        Device::Rxe | Device::Siw => None,
    };
    settings.map(|text| fs::write("/etc/openmpi/openmpi-mca-params.conf", text)).transpose()?;
    let variables = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("PRTE_MCA_plm_ssh_agent", "ferry-rsh"),
        ("PRTE_MCA_prte_default_hostfile", HOST_FILE),
    ];
    Ok(variables.map(|(name, value)| (name, value.into())).into())
}
