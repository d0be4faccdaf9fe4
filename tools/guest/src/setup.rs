// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes a freshly booted guest ready for commands: its modules, network, RDMA devices, shares and
//! environment. The agent does this once, when the launcher has sent it the guest's settings, a
//! [`Boot`].
//!
//! The *launcher* is the `ferry` process on the host that supervises the guests, and the *agent* is
//! the process that runs commands for it in each guest. A *share* is a directory of the host that
//! `--share` mounts in the guests.

use crate::{
    check, commands, cpus, device_nodes, inode_cache, job::JobContext, modules, mounts, mpi,
    netlink, network, provider, retry::retry_on,
};
use anyhow::{Context, Result, anyhow, ensure};
use ferry_protocol::wire::{Boot, PATH};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    thread,
};

const RDMA_DEVICES_DIR: &str = "/sys/class/infiniband";
/// The console log level that shows everything but `KERN_DEBUG`.
const CONSOLE_LOG_LEVEL: &str = "7";
const UNLIMITED: Rlimit = Rlimit {
    current: None,
    maximum: None,
};

/// Fails with `NotConnected` until the first port of the RDMA device in sysfs at `device` is
/// active.
fn check_port_active(device: &Path) -> io::Result<()> {
    let state = fs::read_to_string(device.join("ports/1/state"))?;
    if !state.contains("ACTIVE") {
        return Err(io::ErrorKind::NotConnected.into());
    }
    Ok(())
}

/// Loads the RDMA driver, and waits until each of its devices has an active port.
fn set_up_rdma_devices(boot: &Boot) -> Result<()> {
    modules::load(&boot.driver_module)?;
    // An rxe or siw device has to be created on top of an Ethernet interface.
    if !boot.device.is_emulated() {
        let link_type = boot.device.name();
        for unit in 0..boot.nics {
            let name = format!("{link_type}{unit}");
            netlink::rdma::add_link(&name, link_type, &format!("eth{unit}"))
                .with_context(|| format!("cannot add {name}"))?;
        }
    }

    let entries = fs::read_dir(RDMA_DEVICES_DIR)?.flatten();
    let devices: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    ensure!(!devices.is_empty(), "the driver made no RDMA device");
    ensure!(
        devices.len() >= boot.nics,
        "the driver made only {} of {} RDMA devices",
        devices.len(),
        boot.nics
    );
    for device in devices {
        retry_on(io::ErrorKind::NotConnected, || check_port_active(&device))
            .context("the RDMA port did not become active")?;
    }
    Ok(())
}

/// Returns the default environment of a command. Of two entries with one name, the later one
/// counts.
fn environment(boot: &Boot, mpi_variables: &[(&str, &str)]) -> Vec<(OsString, OsString)> {
    let path = format!("{PATH}:{}", commands::FALLBACK_DIR);
    let rank = boot.rank.to_string();
    let total_guests = boot.total_guests.to_string();

    let mut variables = mpi_variables.to_vec();
    if boot.is_checked {
        variables.push(check::ASAN_OPTIONS);
    }
    variables.extend([
        ("PATH", path.as_str()),
        ("HOME", "/root"),
        ("USER", "root"),
        ("LANG", "C.UTF-8"),
        ("FERRY_RANK", &rank),
        ("FERRY_GUESTS", &total_guests),
    ]);
    if !boot.has_kvm {
        // On an emulated CPU, glibc's AVX2 string functions are slower than its SSE ones.
        let prefer_sse = "glibc.cpu.hwcaps=-AVX_Fast_Unaligned_Load";
        variables.push(("GLIBC_TUNABLES", prefer_sse));
    }

    let defaults = variables
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()));
    defaults.chain(boot.environment.iter().cloned()).collect()
}

/// Sets the guest up, and returns what every command in it starts with.
pub(crate) fn set_up(boot: &Boot) -> Result<JobContext> {
    // The kernel has booted with `loglevel=5`, since the serial console is slow. From here on the
    // console shows more, since the launcher prints its last lines if the guest fails.
    fs::write("/proc/sys/kernel/printk", CONSOLE_LOG_LEVEL)?;
    // MRs count against this limit, so it is lifted. Every command inherits it.
    setrlimit(Resource::Memlock, UNLIMITED)?;
    // These are the modules for the virtual machine's own devices, such as `virtio_net`.
    modules::load_all(&boot.machine_modules)?;

    // Both the RDMA core and the network spend time waiting, so they are set up side by side.
    let rdma_modules = boot.rdma_modules.clone();
    let libibverbs = boot.libibverbs.clone();
    let rdma_core = thread::spawn(move || {
        modules::load_all(&rdma_modules)?;
        // These add Ferry's commands, such as `ferry-rsh`, and its libibverbs provider.
        commands::install()?;
        provider::install(&libibverbs)
    });
    // If the root file system is virtiofs, each cached inode costs the host an open file.
    if let Some(max_open_files) = boot.root_max_open_files {
        inode_cache::start_limiter(max_open_files);
    }
    mounts::mount_optional()?;
    device_nodes::create_all()?;
    network::set_up(boot)?;
    let rdma_core_result = rdma_core
        .join()
        .map_err(|_| anyhow!("cannot load the RDMA core"))?;
    rdma_core_result?;

    // The other CPUs start as late as possible: loading a module waits many times for every CPU,
    // which is slow on a busy host. But the driver must see them all, since it allocates at most
    // one completion vector for each CPU that is online.
    cpus::bring_online()?;
    set_up_rdma_devices(boot)?;

    fs::create_dir_all("/root")?;
    let mpi_variables = mpi::set_up(boot)?;
    if boot.is_checked {
        check::start().context("cannot set --check up")?;
    }
    // The shares come last, so that none of the files that the setup writes ends up on the host.
    mounts::mount_shares(&boot.shares)?;

    Ok(JobContext {
        environment: environment(boot, &mpi_variables),
        shares: boot.shares.clone(),
        main_command_failed: false.into(),
    })
}
