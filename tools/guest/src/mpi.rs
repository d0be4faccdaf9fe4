// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guests' MPI settings.

use anyhow::Result;
use ferry_protocol::wire::{Boot, Device};
use std::fs;

const HOST_FILE: &str = "/etc/openmpi/ferry-hosts";
/// For MPICH, and the MPIs that are made from it.
const HYDRA_HOST_FILE: &str = "/etc/ferry-hosts";
/// One-sided calls need the BTLs, which start only if the PML `ob1` is tried, though `cm` wins.
/// Without the BTL `tcp`, nothing can fall back to Ethernet in silence.
const MPI_OVER_LIBFABRIC: &str =
    "pml = ^ucx\nmtl = ofi\nmtl_ofi_provider_include = efa\nbtl = self,sm,ofi\nosc = ^ucx\n";
/// UCX's strong fence, which one-sided calls would use, works only on Mellanox's devices.
const UCX_FENCE: (&str, &str) = ("UCX_FENCE_MODE", "weak");
/// Unless told otherwise, Open MPI takes UCX only for Mellanox's devices.
const MPI_OVER_UCX: &str =
    "pml = ucx\npml_ucx_tls = any\npml_ucx_devices = any\nmtl = ^ofi\nbtl = ^uct,openib,ofi\n";

/// A lock on a shared file holds only within one guest. So MPI-IO must neither rewrite the gaps
/// between a rank's own bytes ("data sieving") nor keep a shared file pointer under a lock.
const OMPIO_WITHOUT_LOCKS: [(&str, &str); 2] = [
    ("OMPI_MCA_fbtl_posix_write_datasieving", "0"),
    ("OMPI_MCA_sharedfp", "^lockedfile"),
];
/// The same for ROMIO, which is MPICH's MPI-IO and reads this file by default.
const ROMIO_HINTS_FILE: &str = "/etc/romio-hints";
const ROMIO_WITHOUT_LOCKS: &str = "romio_ds_write disable\n";

/// A guest has no GPU or display, and every MPI process would load the libraries to look for one.
const NO_GPUS: (&str, &str) = (
    "HWLOC_PLUGINS_BLACKLIST",
    "hwloc_gl,hwloc_levelzero,hwloc_opencl",
);

/// Lets `mpirun` start ranks on every guest and use the RDMA device. Returns the variables for it.
pub(super) fn set_up(boot: &Boot) -> Result<Vec<(&'static str, String)>> {
    let slots = std::thread::available_parallelism()?;
    let hosts = |between| {
        Vec::from_iter((0..boot.guests).map(|rank| format!("guest{rank}{between}{slots}\n")))
            .concat()
    };
    fs::create_dir_all("/etc/openmpi")?;
    fs::write(HOST_FILE, hosts(" slots="))?;
    // Debian's file turns off libfabric, the only way to an EFA, and UCX, the way to RoCE.
    let settings = match boot.device {
        Device::Efa => Some(MPI_OVER_LIBFABRIC),
        Device::Roce => Some(MPI_OVER_UCX),
        Device::Rxe | Device::Siw => None,
    };
    if let Some(text) = settings {
        fs::write("/etc/openmpi/openmpi-mca-params.conf", text)?;
        // An Open MPI under another prefix reads only this one.
        fs::create_dir_all("/root/.openmpi")?;
        fs::write("/root/.openmpi/mca-params.conf", text)?;
    }
    fs::write(HYDRA_HOST_FILE, hosts(":"))?;
    let mut variables = vec![
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("PRTE_MCA_plm_ssh_agent", "ferry-rsh"),
        ("PRTE_MCA_prte_default_hostfile", HOST_FILE),
        ("HYDRA_HOST_FILE", HYDRA_HOST_FILE),
        ("HYDRA_LAUNCHER", "rsh"),
        ("HYDRA_LAUNCHER_EXEC", "ferry-rsh"),
        NO_GPUS,
    ];
    if boot.device == Device::Roce {
        variables.push(UCX_FENCE);
    }
    if boot.guests > 1 {
        variables.extend(OMPIO_WITHOUT_LOCKS);
        fs::write(ROMIO_HINTS_FILE, ROMIO_WITHOUT_LOCKS)?;
    }
    Ok(variables
        .into_iter()
        .map(|(name, value)| (name, value.into()))
        .collect())
}
