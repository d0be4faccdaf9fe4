// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Configures Open MPI and MPICH, so that a plain `mpirun` starts ranks on every guest and uses the
//! RDMA device.

use anyhow::Result;
use ferry_protocol::wire::{Boot, Device};
use std::{fs, io, thread};

const OPEN_MPI_HOST_FILE: &str = "/etc/openmpi/ferry-hosts";
/// The host file of Hydra, the process manager of MPICH and its derivatives.
const HYDRA_HOST_FILE: &str = "/etc/ferry-hosts";

/// Open MPI's parameters for an EFA, which it can reach only through libfabric.
///
/// Each line selects the components of one of Open MPI's frameworks, and `^` excludes those that
/// follow. Messages go through the PML (point-to-point layer) `cm` and its MTL `ofi`. One-sided
/// operations need the BTLs (byte transports), which start only if the PML `ob1` is tried, so `ob1`
/// is not excluded. Without the `tcp` BTL, nothing falls back to Ethernet unnoticed.
const MCA_PARAMS_LIBFABRIC: &str = "\
pml = ^ucx
mtl = ofi
mtl_ofi_provider_include = efa
btl = self,sm,ofi
osc = ^ucx
";

/// Open MPI's parameters for the RoCE device. Without the two `any`, Open MPI uses UCX only on
/// Mellanox devices.
const MCA_PARAMS_UCX: &str = "\
pml = ucx
pml_ucx_tls = any
pml_ucx_devices = any
mtl = ^ofi
btl = ^uct,openib,ofi
";

/// Writes the lists of guests, which let `mpirun` start one rank for each CPU.
fn write_host_files(total_guests: usize) -> io::Result<()> {
    let slots = thread::available_parallelism()?;
    let mut open_mpi_hosts = String::new();
    let mut hydra_hosts = String::new();
    // This `rank` is the number in a guest's name, and not an MPI rank.
    for rank in 0..total_guests {
        open_mpi_hosts += &format!("guest{rank} slots={slots}\n");
        hydra_hosts += &format!("guest{rank}:{slots}\n");
    }
    fs::create_dir_all("/etc/openmpi")?;
    fs::write(OPEN_MPI_HOST_FILE, open_mpi_hosts)?;
    fs::write(HYDRA_HOST_FILE, hydra_hosts)
}

/// Replaces Debian's parameters for Open MPI, which turn both libfabric and UCX off.
fn write_mca_params(device: Device) -> io::Result<()> {
    let params = match device {
        Device::Efa => MCA_PARAMS_LIBFABRIC,
        Device::Roce => MCA_PARAMS_UCX,
        Device::Rxe | Device::Siw => return Ok(()),
    };
    fs::write("/etc/openmpi/openmpi-mca-params.conf", params)?;
    // An Open MPI that is installed under another prefix reads only the user's file.
    fs::create_dir_all("/root/.openmpi")?;
    fs::write("/root/.openmpi/mca-params.conf", params)
}

/// Writes the configuration files, and returns the environment variables that go with them.
pub(crate) fn set_up(boot: &Boot) -> Result<Vec<(&'static str, &'static str)>> {
    write_host_files(boot.total_guests)?;
    write_mca_params(boot.device)?;

    let mut variables = vec![
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("PRTE_MCA_plm_ssh_agent", "ferry-rsh"),
        ("PRTE_MCA_prte_default_hostfile", OPEN_MPI_HOST_FILE),
        ("HYDRA_HOST_FILE", HYDRA_HOST_FILE),
        ("HYDRA_LAUNCHER", "rsh"),
        ("HYDRA_LAUNCHER_EXEC", "ferry-rsh"),
        // A guest has no GPU or display, and each rank would load libraries to look for one.
        (
            "HWLOC_PLUGINS_BLACKLIST",
            "hwloc_gl,hwloc_levelzero,hwloc_opencl",
        ),
    ];
    if boot.device == Device::Roce {
        // UCX's strong fence, which one-sided operations would use, works only on Mellanox devices.
        variables.push(("UCX_FENCE_MODE", "weak"));
    }
    if boot.total_guests > 1 {
        // A lock on a shared file holds only within one guest. So MPI-IO must neither rewrite the
        // gaps between a rank's own bytes ("data sieving") nor lock a shared file pointer.
        variables.push(("OMPI_MCA_fbtl_posix_write_datasieving", "0"));
        variables.push(("OMPI_MCA_sharedfp", "^lockedfile"));
        // ROMIO is MPICH's MPI-IO, and reads this file by default.
        fs::write("/etc/romio-hints", "romio_ds_write disable\n")?;
    }
    Ok(variables)
}
